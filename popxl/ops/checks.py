"""The checks that op definitions share."""

from __future__ import annotations

import itertools
import numbers
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from popxl import dtypes
from popxl._base.arguments import Shape, as_int, as_ints, is_listed
from popxl._base.hints import not_a_tensor
from popxl._ir import Tensor, TensorSpec, get_current_context
from popxl._ir.option_values import proportion
from popxl._ir.placement import placement_of
from popxl.dtype_sets import FLOATS, DTypes
from popxl.errors import DTypeError, ShapeError
from popxl.utils import to_numpy

if TYPE_CHECKING:
    from popxl._ir import Graph

# The tag that holds, on an erased op, the advice for whoever still uses its results.
ERASED_TAG = "erased because"

_DESCRIBED_OPERANDS = 8


def flatten_operands(operands: Mapping[str, Any]) -> tuple[list[str], list[Any]]:
    """The names and values of operands, with each tuple's items under the tuple's name."""
    names, values = [], []
    for name, value in operands.items():
        for item in value if type(value) is tuple else (value,):
            names.append(name)
            values.append(item)
    return names, values


def describe_operands(operands: Mapping[str, Any]) -> str:
    """A line per operand for an error message: its name, type and origin."""
    lines = [
        f"\n  {name}: {t.name}, {t.spec}, made at {t.source.short}"
        for name, t in zip(*flatten_operands(operands), strict=True)
        if isinstance(t, Tensor)
    ]
    return "".join(lines[:_DESCRIBED_OPERANDS])


def _capture_advice(t: Tensor) -> str:
    between = itertools.takewhile(lambda graph: graph is not t.graph, reversed(get_current_context().graphs))
    own = (graph.capture_advice for graph in between if graph.capture_advice)
    return next(own, "A graph cannot capture another's tensors: pass it in as an input")


def check_in_graph(graph: Graph, /, **tensors: Any) -> None:
    """Raise TypeError for an argument that is not a tensor, and ValueError for one of another graph."""
    for name, value in tensors.items():
        for t in value if type(value) is tuple else (value,):
            if not isinstance(t, Tensor):
                raise not_a_tensor(f"`{name}` must be a tensor", t)
            if t.graph is not graph:
                raise ValueError(
                    f"`{name}` ({t.name}) is in {t.graph.title}, but the current graph is {graph.title}. "
                    + _capture_advice(t)
                )
            if t.erased:
                advice = t.producer.tag(ERASED_TAG) if t.producer else None
                message = f"`{name}` ({t.name}) has been erased from its graph"
                raise ValueError(f"{message}: {advice}" if advice else message)


def check_tensor_ipu_and_tile_set(**tensors: Any) -> None:
    """Raise ValueError if two tensors are known to be on different IPUs or tile sets."""
    first = None
    for name, t in zip(*flatten_operands(tensors), strict=True):
        placement = placement_of(t)
        if placement is None:
            continue
        first = first or (name, placement)
        if placement != first[1]:
            move = "ops.ipu_copy" if placement.ipu != first[1].ipu else "ops.io_tile_copy"
            raise ValueError(
                f"`{first[0]}` is on {first[1]} but `{name}` is on {placement}. Move one with {move}"
            )


def check_dtype(t: Tensor, allowed: DTypes, role: str = "") -> None:
    """Raise DTypeError unless the tensor's dtype is one of these."""
    if t.dtype not in allowed:
        names = ", ".join(sorted(dtype.name for dtype in allowed))
        raise DTypeError(
            f"{role or t.name} is {t.dtype.name}, but must be one of {names}. ops.cast converts it"
        )


def at_least_one(tensors: Iterable[Tensor]) -> list[Tensor]:
    """The tensors as a list, which must not be empty."""
    listed = list(tensors)
    if not listed:
        raise ValueError("at least one tensor is needed")
    return listed


def common_dtype(tensors: Iterable[Tensor], allowed: DTypes) -> dtypes.dtype:
    """The one dtype that the tensors must share."""
    first, *others = tensors
    for other in others:
        if other.dtype is not first.dtype:
            raise DTypeError(
                f"the operands must share a dtype, but {first.dtype.name} != {other.dtype.name}. "
                "Nothing is promoted: convert one with ops.cast"
            )
    check_dtype(first, allowed)
    return first.dtype


def broadcast_shapes(*shapes: Shape) -> Shape:
    """The shape that NumPy's rules give."""
    result = shapes[0]
    for shape in shapes[1:]:
        if shape == result or not shape:
            continue
        rank = max(len(shape), len(result))
        pairs = list(
            zip((1,) * (rank - len(result)) + result, (1,) * (rank - len(shape)) + shape, strict=True)
        )
        if any(a != b and 1 not in (a, b) for a, b in pairs):
            raise ShapeError(f"the shapes {result} and {shape} do not broadcast")
        result = tuple(b if a == 1 else a for a, b in pairs)
    return result


def broadcast_spec(tensors: Iterable[Tensor], dtype: dtypes.dtype) -> TensorSpec:
    """The type of an elementwise result. It is a shard if an operand of its full shape is."""
    specs = [t.spec for t in tensors]
    shape = broadcast_shapes(*[spec.shape for spec in specs])
    full = [spec for spec in specs if spec.shape == shape]
    model = next((spec for spec in full if spec.meta_shape), full[0] if full else None)
    if model is not None and model.dtype is dtype:
        return model
    return TensorSpec(shape, dtype, model.meta_shape if model is not None else ())


def elementwise_spec(allowed: DTypes, *tensors: Tensor) -> TensorSpec:
    """The type of an elementwise result whose operands share its dtype."""
    dtype = common_dtype(tensors, allowed)
    return tensors[0].spec if len(tensors) == 1 else broadcast_spec(tensors, dtype)


def check_axis(axis: Any, rank: int) -> int:
    """A non-negative axis."""
    index = as_int(axis, "an axis")
    if not -rank <= index < rank:
        raise ShapeError(f"axis {index} is out of range for a tensor of rank {rank}")
    return index % rank


def check_positions(t: Tensor, axis: int) -> None:
    """Refuse an axis whose positions do not all fit in int32."""
    if t.shape[axis] >= 2**31:
        raise ShapeError(
            f"positions are int32, so axis {axis} can have at most 2**31 - 1 elements, not {t.shape[axis]:,}. "
            "Reshape it into two axes"
        )


def check_axes(axes: Any, rank: int) -> tuple[int, ...]:
    """Distinct non-negative axes in ascending order. None means all."""
    if axes is None:
        return tuple(range(rank))
    return tuple(sorted({check_axis(axis, rank) for axis in as_ints(axes, "axis")}))


def as_number(value: Any, what: str) -> int | float:
    """A Python number from any real scalar."""
    number = value.item() if getattr(value, "shape", None) in ((), (1,)) and hasattr(value, "item") else value
    if not isinstance(number, numbers.Real):
        raise TypeError(f"{what} must be a number, not {value!r}")
    return int(number) if isinstance(number, numbers.Integral) else float(number)


def check_proportion(value: Any) -> float | None:
    """An `available_memory_proportion`: None, or a Python float from 0 to 1."""
    what = "available_memory_proportion"
    return None if value is None else proportion(as_number(value, what), what)


def check_fill(value: Any, dtype: dtypes.dtype, what: str) -> int | float:
    """A Python number to store in a tensor. An integer dtype must hold it exactly, and others round it."""
    number = as_number(value, what)
    if not dtype.is_int:
        if dtype in FLOATS:
            to_numpy(float(number), dtype)  # warns if the number is lost
        return number
    limits = np.iinfo(dtype.as_numpy())
    if not limits.min <= number <= limits.max or number % 1:
        raise ValueError(f"{what} must be a number that {dtype.name} can hold, not {number}")
    return int(number)


def _entries(values: Any) -> list[Any]:
    if values is None:
        return []
    return list(values) if is_listed(values) and not isinstance(values, str) else [values]


def check_convolution_hints(
    proportions: Any, partials_types: Any
) -> tuple[float | None, dtypes.dtype | None]:
    """A convolution's memory proportion and partials type: the first of each list, if it has one."""
    shares = [check_proportion(share) for share in _entries(proportions)]
    known = {"half": dtypes.float16, "float": dtypes.float32}
    partials = [known[check_choice(name, known, "a partials type")] for name in _entries(partials_types)]
    return next(iter(shares), None), next(iter(partials), None)


def check_choice(value: Any, choices: Iterable[str], what: str) -> str:
    """Raise ValueError unless `value` is one of the strings."""
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{what} must be one of {', '.join(map(repr, choices))}, not {value!r}")
    return value
