"""`builder.aiOnnx`: a method for each operator of an opset, made from ONNX's own definitions."""

from __future__ import annotations

import functools
import inspect
import types
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from onnx import AttributeProto, defs, helper, numpy_helper

from popart.tensor_info import as_dtype
from popxl.errors import CoreError
from popxl.extending import names_user_line, plain_array
from popxl.utils import to_numpy

if TYPE_CHECKING:
    from popart.building.builder import Builder

REQUIRED: Any = inspect.Parameter.empty

_LOGICAL = ("And", "Or", "Not", "Xor", "If")
_LISTS = (AttributeProto.INTS, AttributeProto.FLOATS, AttributeProto.STRINGS)
NAMES_A_TYPE = ("to", "dtype", "data_type")


class Attribute(NamedTuple):
    """A parameter that becomes an attribute. `kind` is one of `AttributeProto`'s types."""

    kind: int
    default: Any = REQUIRED


class Operator(NamedTuple):
    """What a method needs to write a node.

    Attributes:
        op_type: The node's type.
        inputs: The numbers of inputs that it can have.
        attributes: The parameters, in order.
        outputs: The numbers of outputs that it can have. If there are several, the method takes `num_outputs`.
        domain: ONNX's own is `""`.
        named_only: Attributes that have no position.
    """

    op_type: str
    inputs: range
    attributes: Mapping[str, Attribute] = {}
    outputs: range = range(1, 2)
    domain: str = ""
    named_only: tuple[str, ...] = ()


def element_type(value: Any) -> int:
    """ONNX's number for a type, given as that number, a name, a `DataType` or a NumPy dtype."""
    if isinstance(value, int):
        return value
    return int(helper.np_dtype_to_tensor_dtype(as_dtype(value).as_numpy()))


def _integer(value: Any) -> int:
    if int(value) != value:
        raise TypeError
    return int(value)


def _string(value: Any) -> Any:
    if not isinstance(value, str | bytes):
        raise TypeError
    return value


_CONVERSIONS: dict[int, tuple[str, Callable[[Any], Any]]] = {
    AttributeProto.INT: ("an integer", _integer),
    AttributeProto.FLOAT: ("a number", float),
    AttributeProto.STRING: ("a string", _string),
    AttributeProto.INTS: ("a list of integers", lambda values: list(map(_integer, values))),
    AttributeProto.FLOATS: ("a list of numbers", lambda values: list(map(float, values))),
    AttributeProto.STRINGS: ("a list of strings", lambda values: list(map(_string, values))),
    AttributeProto.TENSOR: ("an array", lambda value: numpy_helper.from_array(native_array(value))),
    AttributeProto.GRAPH: ("a builder from createSubgraphBuilder", lambda builder: builder.graph),
}


def native_array(value: Any) -> Any:
    """An array of numbers, in this machine's byte order."""
    array = plain_array(value)
    if array.dtype.type.__module__ == "ml_dtypes":  # such as bfloat16, which widens
        array = to_numpy(array)
    return array.astype(as_dtype(array.dtype).as_numpy(), copy=False)


def attribute_proto(name: str, kind: int, value: Any) -> AttributeProto:
    """An attribute of this type."""
    if name in NAMES_A_TYPE and kind == AttributeProto.INT:
        value = element_type(value)
    description, convert = _CONVERSIONS.get(kind, ("an ONNX message", lambda value: value))
    try:
        return helper.make_attribute(name, convert(value), attr_type=kind)
    except (TypeError, ValueError, AttributeError, OverflowError):
        raise TypeError(f"`{name}` must be {description}, not {value!r}") from None


def _described(counts: range) -> str:
    if len(counts) == 1:
        return str(counts.start)
    return f"at least {counts.start}" if counts.stop > 2**30 else f"{counts.start} to {counts[-1]}"


def _keeps_empty(op_type: str, attribute: str) -> bool:
    """Whether an empty list differs from none: such a reduction is over no axis, rather than over all."""
    return op_type.startswith("Reduce") and attribute == "axes"


def write_node(
    builder: Builder,
    operator: Operator,
    args: Sequence[str],
    values: Mapping[str, Any],
    debug_name: str,
    num_outputs: int | None = None,
) -> Any:
    """Add a node, and return its output's id, or a list of them if the operator can have several."""
    if not isinstance(args, list | tuple) or not all(isinstance(name, str) for name in args):
        raise TypeError(f"the inputs of {operator.op_type} must be a list of tensor ids, not {args!r}")
    count = operator.outputs.start if num_outputs is None else num_outputs
    for what, given, counts in (("inputs", len(args), operator.inputs), ("outputs", count, operator.outputs)):
        if not isinstance(given, int | np.integer) or int(given) not in counts:
            raise CoreError(f"{operator.op_type} has {_described(counts)} {what}, not {given!r}")
    is_sized = operator.op_type == "Resize" and len(args) == 4 and args[0] and args[3]
    if not all(args[: operator.inputs.start]) and operator.op_type not in ("Loop", "Scan") and not is_sized:
        raise CoreError(
            f'the first {operator.inputs.start} inputs of {operator.op_type} cannot be skipped with ""'
        )
    attributes = []
    for name, value in values.items():
        kind, default = operator.attributes[name]
        is_empty = kind in _LISTS and hasattr(value, "__len__") and not len(value)
        is_absent = value is None or (is_empty and not _keeps_empty(operator.op_type, name))
        if default is REQUIRED or not is_absent:
            attributes.append(attribute_proto(name, kind, value))
    outputs = builder.add_node(operator.op_type, args, int(count), attributes, operator.domain, debug_name)
    return outputs[0] if operator.outputs == range(1, 2) else outputs


def method_for(name: str, operator: Operator) -> Callable[..., Any]:
    """The method that writes an operator's nodes. ONNX's own operators leave their defaults unwritten."""
    parameter = functools.partial(inspect.Parameter, kind=inspect.Parameter.POSITIONAL_OR_KEYWORD)
    leading = ["self"]
    if operator.inputs != range(1):
        leading.append("args")
    if len(operator.outputs) > 1:
        leading.append("num_outputs")
    attributes = {key: parameter(key, default=each.default) for key, each in operator.attributes.items()}
    named_only = [
        attributes.pop(key).replace(kind=inspect.Parameter.KEYWORD_ONLY) for key in operator.named_only
    ]
    signature = inspect.Signature(
        [*map(parameter, leading), *attributes.values(), parameter("debugContext", default=""), *named_only]
    )

    def method(*arguments: Any, **keywords: Any) -> Any:
        try:
            bound = signature.bind(*arguments, **keywords)
        except TypeError as error:
            raise TypeError(f"{name}{str(signature).replace('self, ', '')}: {error}") from None
        if operator.domain:
            bound.apply_defaults()
        values = bound.arguments
        builder, args = values.pop("self").builder, values.pop("args", [])
        debug_name, num_outputs = values.pop("debugContext", ""), values.pop("num_outputs", None)
        return write_node(builder, operator, args, values, debug_name, num_outputs)

    method.__name__ = method.__qualname__ = name
    method.__doc__ = f"Add a {operator.op_type} node."
    method.__signature__ = signature  # type: ignore[attr-defined]
    return names_user_line(method)


def _kind_of(attribute: Any) -> int:
    return int(attribute.type)


def _default_of(attribute: defs.OpSchema.Attribute) -> Any:
    if attribute.required:
        return REQUIRED
    if not attribute.default_value.type:
        return [] if _kind_of(attribute) in _LISTS else None
    value = helper.get_attribute_value(attribute.default_value)
    return value.decode() if isinstance(value, bytes) else value


def _operator_of(schema: defs.OpSchema) -> Operator:
    ordered = sorted(schema.attributes.values(), key=lambda each: (not each.required, each.name))
    attributes = {each.name: Attribute(_kind_of(each), _default_of(each)) for each in ordered}
    attributes |= {n: a._replace(default=None) for n, a in attributes.items() if _keeps_empty(schema.name, n)}
    named_only = tuple(name for name in attributes if name == "auto_pad")
    if schema.name == "Constant":  # later opsets added other ways to give the value
        attributes = {"value": Attribute(AttributeProto.TENSOR)}
    inputs = range(schema.min_input, schema.max_input + 1)
    outputs = range(schema.min_output, schema.max_output + 1)
    return Operator(schema.name, inputs, attributes, outputs, named_only=named_only)


@functools.cache
def _op_types() -> dict[str, str]:
    """Each of ONNX's operators, by the name of its method."""
    names = (schema.name for schema in defs.get_all_schemas() if not schema.domain)
    return {f"logical_{name.lower()}" if name in _LOGICAL else name.lower(): name for name in names}


def _refusing_sparse(dense: Callable[..., Any]) -> Callable[..., Any]:
    def constant(self: AiOnnx, value: Any, is_value_sparse: bool = False, debugContext: str = "") -> Any:
        """Add a Constant node."""
        if isinstance(is_value_sparse, str):  # the debug name, where earlier opsets have it
            is_value_sparse, debugContext = False, is_value_sparse
        if is_value_sparse:
            raise CoreError("a constant cannot be sparse. Give its dense value")
        return dense(self, value, debugContext)

    return names_user_line(constant)


@functools.cache
def _onnx_method(name: str, version: int) -> Callable[..., Any] | None:
    try:
        method = method_for(name, _operator_of(defs.get_schema(_op_types()[name], version)))
    except (KeyError, defs.SchemaError):
        return None
    return _refusing_sparse(method) if name == "constant" and version >= 11 else method


class AiOnnx:
    """ONNX's operators in one opset: `<op>(args, [num_outputs], required attributes, others, debugContext)`."""

    def __init__(self, builder: Builder, version: int) -> None:
        self.builder, self.version = builder, version

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name not in _op_types():
            raise AttributeError(f"ONNX has no operator {name!r}. Their names here are in lower case")
        method = _onnx_method(name, self.version)
        if method is None:
            raise AttributeError(
                f'{name} is not in opset {self.version}. Choose a later one with Builder(opsets={{"ai.onnx": n}})'
            )
        return types.MethodType(method, self)

    def __dir__(self) -> list[str]:
        return [name for name in _op_types() if _onnx_method(name, self.version)]
