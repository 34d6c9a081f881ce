"""Ops that order the elements along an axis."""

from __future__ import annotations

import math

from popxl import dtypes, ops
from popxl._base.arguments import Shape, as_int
from popxl._ir import Family, Tensor, TensorSpec
from popxl.dtype_sets import BOOL, REALS
from popxl.errors import ShapeError
from popxl.ops.checks import check_axis, check_dtype, check_positions, check_proportion
from popxl.ops.define import Result, multi_op, op
from popxl.ops.indexing import sum_along_axis, take_or_zero, with_size
from popxl.ops.reductions import Axes, reduced_shape, reduction

__all__ = ["argsort", "median", "sort", "topk"]


def _checked_selection(t: Tensor, axis: int, k: int | None) -> tuple[int, int]:
    """The non-negative axis, and how many of its elements to keep."""
    check_dtype(t, REALS | BOOL)
    axis = check_axis(axis, t.rank)
    check_positions(t, axis)
    count = t.shape[axis] if k is None else as_int(k, "k")
    if not 0 <= count <= t.shape[axis]:
        raise ShapeError(f"k must be from 0 to {t.shape[axis]}, the size of axis {axis}, not {count}")
    return axis, count


@op()
def argsort(t: Tensor, axis: int = -1, descending: bool = False, k: int | None = None) -> Result:
    """The int32 positions that sort `axis`, or the first `k` of them. Ties keep their order. NaN is greatest."""
    axis, count = _checked_selection(t, axis, k)
    spec = TensorSpec(with_size(t.shape, axis, count), dtypes.int32)
    return Result(spec, axis=axis, descending=bool(descending), k=count)


@op()
def sort(t: Tensor, axis: int = -1, descending: bool = False) -> Result:
    """The values in order along `axis`, with NaN as the greatest. `argsort` gives their positions."""
    axis, _ = _checked_selection(t, axis, None)
    return Result(TensorSpec(t.shape, t.dtype), axis=axis, descending=bool(descending))


sort.expansion(lambda t, axis, descending: take_or_zero(t, argsort(t, axis, descending), axis))


@multi_op()
def topk(
    t: Tensor,
    k: int,
    axis: int,
    largest: bool,
    sorted: bool,
    available_memory_proportion: float | None = None,
) -> Result:
    """The `k` largest or smallest values along `axis`, and their int32 positions.

    Whatever `sorted` says, the most extreme comes first, and of equal values the earliest.
    """
    axis, k = _checked_selection(t, axis, as_int(k, "k"))
    shape = with_size(t.shape, axis, k)
    return Result(
        (TensorSpec(shape, t.dtype), TensorSpec(shape, dtypes.int32)),
        k=k,
        axis=axis,
        largest=bool(largest),
        sorted=bool(sorted),
        available_memory_proportion=check_proportion(available_memory_proportion),
    )


@topk.expansion
def _(t: Tensor, k: int, axis: int, largest: bool) -> tuple[Tensor, Tensor]:
    positions = argsort(t, axis, largest, k)
    return take_or_zero(t, positions, axis), positions


topk.gradient(lambda g, y, t, axis: sum_along_axis(g[0], y[1], axis, t.shape[axis]))


@op(family=Family.REDUCTION)
def median(t: Tensor, axis: Axes = None, keepdims: bool = False) -> Result:
    """The middle value in sorted order. Of two it is the lower, as in PyTorch, and not their mean.

    NaN counts as the greatest value, whereas in PyTorch it propagates.
    """
    result = reduction(t, axis, keepdims, REALS | BOOL)
    if any(not t.shape[i] for i in result.arguments["axis"]):
        raise ShapeError(f"an empty axis of {t.shape} has no median")
    return result


@median.expansion
def _(t: Tensor, axis: Shape, keepdims: bool) -> Tensor:
    count = math.prod(t.shape[i] for i in axis)
    others = [i for i in range(t.rank) if i not in axis]
    lines = t.transpose_((*others, *axis)).reshape_((*reduced_shape(t.shape, axis, keepdims=False), count))
    middle = ops.slice_(argsort(lines, k=(count + 1) // 2), -1, axis=-1)
    return take_or_zero(lines, middle, -1).reshape_(reduced_shape(t.shape, axis, keepdims))
