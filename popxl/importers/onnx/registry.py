"""The rule for each operator.

A rule takes the `Node`, then its inputs, then its attributes as keyword-only parameters. The annotations say
what it can handle, so a node is checked without being converted:

    Tensor      an input that becomes a tensor
    Array       an input that must be known at import. An attribute of the same name, in old opsets, fills it
    Operand     either, as it comes
    Value       anything, sequences included
    Literal     the values that an attribute may have
    NamedTuple  a group of attributes that several rules share

A node with an attribute that its rule does not name is refused. A rule returns a tuple for several outputs.
"""

from __future__ import annotations

import functools
import inspect
import itertools
import keyword
import typing
from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple, TypeVar

from onnx import defs

F = TypeVar("F", bound=Callable[..., Any])

NEWEST_OPSET = 29  # the rules follow ONNX's definitions up to this one


class Slot(NamedTuple):
    """One of a rule's input parameters."""

    name: str
    kind: str
    is_required: bool


class Rule:
    """How to convert one operator."""

    def __init__(
        self, convert: Callable[..., Any], fold: Callable[..., Any] | None, in_float32: bool
    ) -> None:
        self.convert, self.fold, self.in_float32 = convert, fold, in_float32
        self.slots: list[Slot] = []
        self.rest: Slot | None = None
        self.attributes: dict[str, inspect.Parameter] = {}
        self._groups: dict[str, Any] = {}
        for parameter in list(inspect.signature(convert).parameters.values())[1:]:
            annotation, is_variadic = parameter.annotation, parameter.kind is parameter.VAR_POSITIONAL
            is_required = parameter.default is parameter.empty and not is_variadic
            kind = annotation.removesuffix(" | None")
            slot = Slot(parameter.name, kind, is_required and kind == annotation)
            if hasattr(group := convert.__globals__.get(annotation, object), "_fields"):
                self._groups[parameter.name] = group
                self.attributes.update(inspect.signature(group).parameters)
            elif parameter.kind is parameter.KEYWORD_ONLY:
                self.attributes[parameter.name] = parameter
            elif is_variadic:
                self.rest = slot
            else:
                self.slots.append(slot)

    def keywords(self, attributes: Mapping[str, Any]) -> dict[str, Any]:
        """The rule's keyword arguments for a node's attributes."""
        given = dict(attributes)
        for name, group in self._groups.items():
            given[name] = group(**{field: given.pop(field) for field in group._fields if field in given})
        return given

    def slot(self, position: int) -> Slot | None:
        """The parameter that takes an input, if there is one."""
        return self.slots[position] if position < len(self.slots) else self.rest

    @functools.cached_property
    def choices(self) -> dict[str, tuple[Any, ...]]:
        """The values that the enumerated attributes may have."""
        hints = (typing.get_type_hints(owner).items() for owner in (self.convert, *self._groups.values()))
        return {n: typing.get_args(h) for n, h in itertools.chain(*hints) if typing.get_origin(h) is Literal}

    def refusal(self, inputs: list[str], attributes: Mapping[str, Any]) -> str | None:
        """Why a node with these input names and attributes cannot be converted, whatever its inputs hold."""
        if self.rest is None and any(inputs[len(self.slots) :]):
            return f"it has {len(inputs)} inputs, but takes at most {len(self.slots)}"
        for position, slot in enumerate(self.slots):
            if slot.is_required and not any(inputs[position : position + 1]) and slot.name not in attributes:
                return f"its input `{slot.name}` is missing"
        for name, value in attributes.items():
            if name not in self.attributes and all(slot.name != name for slot in self.slots):
                return f"its attribute `{name}` is not supported"
            if name in self.choices and value not in self.choices[name]:
                return f"`{name}` is {value!r}, but can be only {' or '.join(map(repr, self.choices[name]))}"
        for name, parameter in self.attributes.items():
            if parameter.default is parameter.empty and name not in attributes:
                return f"its attribute `{name}` is missing"
        return None


RULES: dict[tuple[str, str], Rule] = {}

# The operators that run as the function body in ONNX's definition, with the positions of the inputs that must
# be known at import. Bodies that are not listed, from a later onnx, are tried too.
FUNCTION_BODIES: dict[str, tuple[int, ...]] = {
    "AffineGrid": (1,),
    "Attention": (),
    "BlackmanWindow": (0,),
    "CausalConvWithState": (),
    "CenterCropPad": (1,),
    "DynamicQuantizeLinear": (),
    "GeGLU": (),
    "GroupedMatMul": (),
    "HammingWindow": (0,),
    "HannWindow": (0,),
    "LinearAttention": (),
    "Pack": (),
    "RotaryEmbedding": (),
    "SequenceMap": (),
    "Shrink": (),
    "SwiGLU": (),
    "Unpack": (1,),
    "ai.onnx.preview.FlexAttention": (),
}


def _key(qualified: str) -> tuple[str, str]:
    domain, _, op_type = qualified.rpartition(".")
    return domain, op_type


def operator(
    *names: str, fold: Callable[..., Any] | None = None, in_float32: bool = False
) -> Callable[[F], F]:
    """Register a rule for these op types, each after its domain unless that is ONNX's own.

    `fold` computes the result with NumPy from the inputs and attributes. It is a short cut for small constants,
    which are otherwise folded by running the rule's ops. A rule of several steps sets `in_float32`. If the node's
    first input is a narrower float, the rule then gets float32, and only its results are rounded.
    """

    def register(convert: F) -> F:
        RULES.update(dict.fromkeys(map(_key, names), Rule(convert, fold, in_float32)))
        return convert

    return register


def standard(op_type: str, node: Any, /, *inputs: Any, **attributes: Any) -> Any:
    """What the rule for one of ONNX's own operators gives, as a step of another rule."""
    rule = RULES["", op_type]
    return rule.convert(node, *inputs, **rule.keywords(attributes))


def parameter_name(attribute: str) -> str:
    """The keyword under which a rule gets an attribute."""
    return f"{attribute}_" if keyword.iskeyword(attribute) else attribute


@functools.cache
def constant_positions(domain: str, op_type: str) -> tuple[int, ...]:
    """The inputs of an operator that must be known at import."""
    rule = RULES.get((domain, op_type))
    if rule is None:
        return FUNCTION_BODIES.get(f"{domain}.{op_type}".lstrip("."), ())
    return tuple(position for position, slot in enumerate(rule.slots) if slot.kind == "Array")


@functools.cache
def schema_of(domain: str, op_type: str, version: int) -> defs.OpSchema | None:
    """ONNX's definition of an operator in an opset, if the installed package has one."""
    try:
        return defs.get_schema(op_type, version, domain)
    except (defs.SchemaError, TypeError):
        return None


def supported_operators() -> dict[str, tuple[str, ...]]:
    """Each operator that can be imported, with the names of its inputs that must be known at import.

    Operators outside ONNX's own domain are listed after theirs, as in `"ai.graphcore.Gelu"`.
    """
    found = {}
    for key in sorted({*RULES, *map(_key, FUNCTION_BODIES)}):
        schema = schema_of(*key, NEWEST_OPSET)
        if schema is not None or key in RULES:
            names = [each.name for each in (RULES[key].slots if schema is None else schema.inputs)]
            found[".".join(key).lstrip(".")] = tuple(names[position] for position in constant_positions(*key))
    return found
