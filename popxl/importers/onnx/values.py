"""The values that flow between nodes: tensors, arrays that are known at import, and lists of either."""

from __future__ import annotations

import contextvars
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

import popxl
from popxl import Tensor, ops
from popxl.ops.composite import scalar
from popxl.utils import Array

Operand = Tensor | Array
Value = Any  # an Operand, a list of them for a sequence, or None for an absent input or an empty optional

T = TypeVar("T")

FOLD_LIMIT = 1 << 16  # elements. Larger results are computed by the graph, which keeps constants small

cast = ops.utils.cast_if_needed


def items_of(value: Value) -> list[Value]:
    """The items of a sequence, or else the value alone."""
    return value if isinstance(value, list) else [value]


def map_items(function: Callable[[Value], Value], value: Value) -> Value:
    """A function of each item of a sequence, or else of the value itself."""
    return [map_items(function, item) for item in value] if isinstance(value, list) else function(value)


def ints(array: Any) -> list[int]:
    """The elements of an array or a list, as Python ints."""
    return [int(item) for item in np.ravel(array)]


def size_of(x: Operand) -> int:
    """The number of elements."""
    return math.prod(x.shape)


def numpy_dtype(x: Operand) -> np.dtype[Any]:
    """The dtype that holds the elements."""
    return x.dtype.as_numpy() if isinstance(x, Tensor) else x.dtype


def filled(shape: Sequence[int], value: Any, like: Tensor) -> Tensor:
    """One number everywhere, in another tensor's dtype."""
    return ops.broadcast_to(scalar(value, like), shape)


def is_narrow_float(value: Value) -> bool:
    """Whether this is a tensor or an array of a float type that is computed in float32, such as float16."""
    if not isinstance(value, Tensor | np.ndarray):
        return False
    dtype = popxl.dtype.as_dtype(value.dtype)
    return dtype.compute_dtype is not dtype


def unrounded(value: Value) -> Value:
    """A narrow float tensor or array as float32, and any other value as it is."""
    if not is_narrow_float(value):
        return value
    return ops.utils.widened(value) if isinstance(value, Tensor) else value.astype(np.float32)


def rounded_like(value: Value, like: Operand) -> Value:
    """A float32 tensor or array in another's dtype, and any other value as it is."""
    if not isinstance(value, Tensor | np.ndarray) or numpy_dtype(value) != np.float32:
        return value
    with np.errstate(over="ignore"):
        return ops.cast(value, like.dtype) if isinstance(value, Tensor) else value.astype(numpy_dtype(like))


def along(x: Any, axis: int, rank: int) -> Any:
    """A vector, shaped to broadcast along one axis of a tensor of this rank."""
    return x.reshape((size_of(x),) + (1,) * (rank - 1 - axis))


def sliced(x: Any, axis: int, start: int | None, stop: int | None, step: int = 1) -> Any:
    """A Python slice of one axis."""
    if isinstance(x, Tensor):
        return ops.slice(x, start, stop, step, axis)
    return x[(slice(None),) * (axis % x.ndim) + (slice(start, stop, step),)]


def picked(x: Any, axis: int, index: int) -> Any:
    """One position of a non-negative axis, which is dropped."""
    return sliced(x, axis, index, index + 1).reshape((*x.shape[:axis], *x.shape[axis + 1 :]))


def outside_graphs(function: Callable[[], T]) -> T:
    """Call a function as if no with-block were open, so that it can build in an Ir of its own."""
    return contextvars.Context().run(function)


def evaluate(build: Callable[[], Sequence[Tensor]]) -> list[Array] | None:
    """The values of tensors that are built from constants alone, or None if they are too large to keep."""

    def run() -> list[Array] | None:
        ir = popxl.Ir()
        with ir.main_graph:
            results = build()
            if not all(0 < t.nelms <= FOLD_LIMIT for t in results):
                is_empty = not any(t.nelms for t in results)
                return [np.zeros(t.shape, t.dtype.as_numpy()) for t in results] if is_empty else None
            streams = [popxl.d2h_stream(t.shape, t.dtype) for t in results]
            for stream, t in zip(streams, results, strict=True):
                ops.host_store(stream, t)
        with popxl.Session(ir, "cpu") as session:
            outputs = session.run()
        return [np.asarray(outputs[stream]) for stream in streams]

    return outside_graphs(run)
