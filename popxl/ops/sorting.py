"""Ops that order the elements along an axis."""

from __future__ import annotations

import math

from popxl import dtypes, ops
from popxl._base.arguments import Shape, as_int
from popxl._ir import Family, Tensor, TensorSpec
from popxl.dtype_sets import BOOL, REALS
from popxl.errors import ShapeError
from popxl.ops.checks import check_axis, check_dtype, check_positions, check_proportion, common_dtype
from popxl.ops.composite import scalar
from popxl.ops.define import Result, multi_op, op
from popxl.ops.indexing import sum_along_axis, take_or_zero, with_size
from popxl.ops.reductions import Axes, reduced_shape, reduction

__all__ = ["argmedian", "argsort", "median", "searchsorted", "sort", "topk"]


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


def _median_result(t: Tensor, axis: Axes, keepdims: bool) -> Result:
    result = reduction(t, axis, keepdims, REALS | BOOL)
    if any(not t.shape[i] for i in result.arguments["axis"]):
        raise ShapeError(f"an empty axis of {t.shape} has no median")
    return result


@op(family=Family.REDUCTION)
def median(t: Tensor, axis: Axes = None, keepdims: bool = False) -> Result:
    """The middle value in sorted order. Of two it is the lower, as in PyTorch, and not their mean.

    NaN counts as the greatest value, whereas in PyTorch it propagates.
    """
    return _median_result(t, axis, keepdims)


@op(family=Family.REDUCTION)
def argmedian(t: Tensor, axis: Axes = None, keepdims: bool = False) -> Result:
    """The int32 position of the element that `median` gives, counted in row-major order over the reduced axes."""
    checked = _median_result(t, axis, keepdims).arguments
    return Result(TensorSpec(reduced_shape(t.shape, checked["axis"], keepdims), dtypes.int32), **checked)


def _lines(t: Tensor, axis: Shape) -> Tensor:
    """A view with the reduced axes merged into the last."""
    others = [i for i in range(t.rank) if i not in axis]
    count = math.prod(t.shape[i] for i in axis)
    return t.transpose_((*others, *axis)).reshape_((*reduced_shape(t.shape, axis, keepdims=False), count))


@argmedian.expansion
def _(t: Tensor, axis: Shape, keepdims: bool) -> Tensor:
    lines = _lines(t, axis)
    middle = ops.slice_(argsort(lines, k=(lines.shape[-1] + 1) // 2), -1, axis=-1)
    return middle.reshape_(reduced_shape(t.shape, axis, keepdims))


@median.expansion
def _(t: Tensor, axis: Shape, keepdims: bool) -> Tensor:
    middle = ops.unsqueeze(argmedian(t, axis), -1)
    return take_or_zero(_lines(t, axis), middle, -1).reshape_(reduced_shape(t.shape, axis, keepdims))


@op()
def searchsorted(edges: Tensor, t: Tensor, right: bool = False) -> Result:
    """How many of the ascending `edges` are below each element of `t`, or with `right` not above it, as int32.

    A vector of edges serves all of `t`, as in `torch.bucketize`. Otherwise each row along the last axis has its
    own, and the other axes must agree. NaN comes after every edge.
    """
    common_dtype((edges, t), REALS)
    if edges.rank != 1 and (not edges.rank or edges.rank != t.rank or edges.shape[:-1] != t.shape[:-1]):
        raise ShapeError(f"the edges {edges.shape} must be a vector, or have a row for each row of {t.shape}")
    check_positions(edges, edges.rank - 1)
    return Result(TensorSpec(t.shape, dtypes.int32), right=bool(right))


@searchsorted.expansion
def _(edges: Tensor, t: Tensor, right: bool) -> Tensor:
    """A binary search, which settles one bit of the count at a time."""
    values, size = t.flatten_() if edges.rank == 1 else t, edges.shape[-1]
    count = ops.init(values.shape, dtypes.int32)
    for bit in reversed(range(size.bit_length())):
        probe = count + (2**bit - 1)
        is_before = (ops.less_equal if right else ops.less)(take_or_zero(edges, probe, -1), values)
        count = ops.where(is_before & ops.less(probe, scalar(size, probe)), probe + 1, count)
    return (ops.masked_fill(count, ops.isnan(values), size) if t.dtype.is_floating_point else count).reshape_(
        t.shape
    )
