"""Defines ops. A decorated function is the public op: its body checks the arguments and gives the type."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ParamSpec, Protocol, TypeVar, cast

from popxl._base.hints import not_a_tensor
from popxl._base.source import locate
from popxl._ir import Context, OpKind, Rule, Tensor, TensorSpec, get_current_context
from popxl._ir.op import create_op
from popxl.ops.checks import (
    check_in_graph,
    check_tensor_ipu_and_tile_set,
    describe_operands,
    flatten_operands,
)

P = ParamSpec("P")
R = TypeVar("R", covariant=True)
F = TypeVar("F", bound=Callable[..., Any])

_RULES = ("expansion", "gradient", "bounds", "view")
_LISTS = ("Iterable[Tensor]", "Sequence[Tensor]")
_ADMITS_TENSOR = re.compile("Tensor|Factor|Any")  # in an annotation


class Result:
    """What an op's body returns: the results' types, and the node's arguments in their checked form.

    Parameters annotated as tensors are operands already. Of `arguments`, tensors are further operands, `name`
    names the result, and the rest are the attributes, which should be hashable.
    """

    def __init__(self, specs: TensorSpec | Sequence[TensorSpec] | None, /, **arguments: Any) -> None:
        self.specs = specs
        self.arguments = arguments


class OpFunction(Protocol[P, R]):
    """An op, with decorators that attach its rules. A rule takes, by name, the arguments that it needs."""

    kind: OpKind
    __name__: str

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        """Add the op to the current graph."""

    def expansion(self, rule: F) -> F:
        """Make the op a composite: `rule` computes it from other ops. Results are cast to their dtypes."""

    def gradient(self, rule: F) -> F:
        """`rule` also takes the result `y` and its gradient `g`, which are tuples if there are several.

        It returns the first operand's gradient, or gradients by operand name. Autodiff sums each over
        broadcast axes, casts it, and drops whatever turns out not to be needed. None means zero. To need the
        gradient of a float operand that the rule leaves out is a GradientError.
        """

    def bounds(self, rule: F) -> F:
        """`rule` gives the IndexBounds of the op's run-time indices, a list of them, or None if any is meant.

        It may take `strict`, which `debug="index"` sets.
        """

    def view(self, rule: F) -> F:
        """`rule` maps the operands' storage views to the result's."""


class _Builder:
    """Checks a call, runs the op's body and adds the node."""

    def __init__(self, body: Callable[..., Any], kind: OpKind) -> None:
        self.body, self.kind = body, kind
        self.operands: list[tuple[int | slice, str]] = []
        for position, parameter in enumerate(inspect.signature(body).parameters.values()):
            starred = parameter.kind is parameter.VAR_POSITIONAL
            if parameter.annotation == "Tensor" or parameter.annotation in _LISTS:
                self.operands.append((slice(position, None) if starred else position, parameter.name))
                if starred or parameter.annotation in _LISTS:
                    kind.variadic |= {parameter.name}

    def build(self, args: list[Any], kwargs: dict[str, Any]) -> Any:
        operands: dict[str, Any] = {}
        try:
            context = get_current_context()
            self._find_operands(args, kwargs, operands)
            check_in_graph(context.graph, **operands)
            result = self.body(*args, **kwargs)
            if not isinstance(result, Result):
                return result
            attributes = self._sort_arguments(context, result.arguments, operands)
        except Exception as error:
            self._explain(error, operands)
            raise
        name, specs = attributes.pop("name", None), result.specs
        flat = flatten_operands(operands)
        if isinstance(specs, TensorSpec):
            return create_op(context, self.kind, flat, attributes, (specs,), name).outputs[0]
        outputs = create_op(context, self.kind, flat, attributes, specs or (), name).outputs
        return None if specs is None else list(outputs) if isinstance(specs, list) else outputs

    def _find_operands(self, args: list[Any], kwargs: dict[str, Any], operands: dict[str, Any]) -> None:
        for position, name in self.operands:
            if isinstance(position, slice):
                operands[name] = tuple(args[position])
                continue
            holder, key = cast(Any, (args, position) if position < len(args) else (kwargs, name))
            if holder is kwargs and name not in kwargs:
                continue  # the body's own signature reports it
            if name in self.kind.variadic:
                if not isinstance(holder[key], Iterable):
                    raise TypeError(f"`{name}` must be a list of tensors, not {type(holder[key]).__name__}")
                holder[key] = tuple(holder[key])
            elif not isinstance(holder[key], Tensor):
                raise not_a_tensor(f"`{name}` must be a tensor", holder[key], self._order_hint(args))
            operands[name] = holder[key]

    def _order_hint(self, args: list[Any]) -> str:
        """Advice for a call that has a tensor in the place of something else."""
        parameters = inspect.signature(self.body).parameters.values()
        for parameter, value in zip(parameters, args, strict=False):
            if isinstance(value, Tensor) and not _ADMITS_TENSOR.search(str(parameter.annotation)):
                return f"Are the arguments swapped? The order is {self._usage()}"
        return ""

    def _usage(self) -> str:
        """As in `softmax(t, axis)`."""
        signature = inspect.signature(self.body)
        bare = [parameter.replace(annotation=parameter.empty) for parameter in signature.parameters.values()]
        return f"{self.kind.name}{inspect.Signature(bare)}"

    def _explain(self, error: Exception, operands: dict[str, Any]) -> None:
        """Add the op's name, its operands and the user's line to an error."""
        details = describe_operands(operands)
        body_name = f"{self.body.__qualname__}() "  # how Python starts on arguments that do not fit
        if type(error) is TypeError and str(error).startswith(body_name):
            error.args = (str(error).removeprefix(body_name),)
            details = f"\n  usage: {self._usage()}{details}"
        locate(error, f"{self.kind.name}: ", details)

    def _sort_arguments(
        self, context: Context, arguments: Mapping[str, Any], operands: dict[str, Any]
    ) -> dict[str, Any]:
        """Move the tensors among `arguments` to `operands`, and return the rest."""
        given = dict(operands)  # a body may replace these by casts, made in the context's place
        attributes = {}
        for name, value in arguments.items():
            if isinstance(value, Tensor) or name in self.kind.variadic:
                check_in_graph(context.graph, **{name: value})
                operands[name] = value
            else:
                attributes[name] = value
        colocated = self.kind.colocated
        if colocated and context.checks_placement and (len(operands) > 1 or self.kind.variadic):
            chosen = {n: t for n, t in (operands | given).items() if colocated is True or n in colocated}
            check_tensor_ipu_and_tile_set(**chosen)
        return attributes


def _op_function(body: Callable[..., Any], kind: OpKind) -> Any:
    builder = _Builder(body, kind)

    @functools.wraps(body, updated=())
    def function(*args: Any, **kwargs: Any) -> Any:
        return builder.build(list(args), kwargs)

    def attach(field: str, rule: F) -> F:
        setattr(kind, field, Rule(rule))
        return rule

    function.__name__ = function.__qualname__ = kind.name
    rules = {field: functools.partial(attach, field) for field in _RULES}
    vars(function).update(rules, kind=kind)
    return function


def _definer(facts: dict[str, Any]) -> Any:
    return lambda body: _op_function(body, OpKind(**{"name": body.__name__.lstrip("_"), **facts}))


def op(**facts: Any) -> Callable[[Callable[P, Result | Tensor]], OpFunction[P, Tensor]]:
    """Define an op with one result. `facts` are fields of OpKind. A body that returns a tensor adds no node."""
    return _definer(facts)  # type: ignore[no-any-return]


def multi_op(**facts: Any) -> Callable[[Callable[P, Result]], OpFunction[P, Sequence[Tensor]]]:
    """Define an op that returns a tuple of results, or a list if its body gives a list of types."""
    return _definer({**facts, "returns_sequence": True})  # type: ignore[no-any-return]


def statement(**facts: Any) -> Callable[[Callable[P, Result]], OpFunction[P, None]]:
    """Define an op with no result."""
    return _definer(facts)  # type: ignore[no-any-return]


def variant(original: OpFunction[P, R], name: str, doc: str, /, **facts: Any) -> OpFunction[P, R]:
    """Another op with the same parameters and checks, and the rules attached so far, except as `facts` say."""
    function = _op_function(
        cast(Any, original).__wrapped__, dataclasses.replace(original.kind, name=name, **facts)
    )
    function.__doc__ = doc
    return cast("OpFunction[P, R]", function)


def typed_like(original: OpFunction[P, R], name: str, doc: str) -> OpFunction[P, R]:
    """Another op with the same parameters, checks, result type and traits, but none of the rules."""
    return variant(original, name, doc, **dict.fromkeys(_RULES))


def constructor(of: OpFunction[..., Tensor]) -> Callable[[Callable[P, Result]], Callable[P, Tensor]]:
    """Define another way to add a node of an existing op, with parameters and checks of its own."""
    return lambda body: cast("Callable[P, Tensor]", _op_function(body, of.kind))


def copying(view: OpFunction[P, Tensor]) -> OpFunction[P, Tensor]:
    """The form of a view op, such as `reshape_`, whose result has storage of its own."""
    doc = f"{inspect.getdoc(view)}\n\nThe result is a copy; `{view.__name__}` gives a view."
    view.__doc__ = f"{inspect.getdoc(view)}\n\nThe result is a view, so writes to it go through."
    return variant(view, view.__name__.removesuffix("_"), doc, copies=True)
