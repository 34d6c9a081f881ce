"""Copies of a tensor with values sent to run-time positions. An index out of range is skipped."""

from __future__ import annotations

from popxl import ops
from popxl._base.arguments import Shape, as_int
from popxl._ir import Tensor, TensorSpec
from popxl.dtype_sets import EVERY, INTEGERS
from popxl.errors import ShapeError
from popxl.ops.checks import (
    check_axis,
    check_choice,
    check_dtype,
    check_in_graph,
    check_proportion,
    common_dtype,
)
from popxl.ops.composite import keep_where, scalar, zeros_like
from popxl.ops.define import Result, op
from popxl.ops.gathers import check_groups
from popxl.ops.index_checks import IndexBounds
from popxl.ops.indexing import COMBINATIONS, iota_along, put_along_axis_, take_or_zero, with_size
from popxl.ops.slices import select_
from popxl.ops.utils import widened

__all__ = ["grouped_scatter_reduce", "scatter", "scatter_reduce"]

_REDUCTIONS = {
    "sum": "sum",
    "min": "min",
    "max": "max",
    "none": "assign",
    "mul": "sum",
}  # a product takes a sum's dtypes


def _fits(inner: Shape, outer: Shape) -> bool:
    return len(inner) == len(outer) and all(a <= b for a, b in zip(inner, outer, strict=True))


def _leading_block(t: Tensor, shape: Shape) -> Tensor:
    return t if shape == t.shape else select_(t, [range(size) for size in shape])


def _writable_part(t: Tensor, values: Tensor, axis: int) -> Tensor:
    """A view of the part of `t` that `values` can be sent to."""
    return _leading_block(t, with_size(values.shape, axis, t.shape[axis]))


@op()
def put_along_axis(t: Tensor, indices: Tensor, values: Tensor, axis: int, combine: str) -> Result:
    """`put_along_axis_` on a copy of `t`, which may be larger than `values` off the axis."""
    return Result(t.spec, axis=axis, combine=combine)


put_along_axis_.kind.out_of_place = put_along_axis.kind


@put_along_axis.expansion
def _(t: Tensor, indices: Tensor, values: Tensor, axis: int, combine: str) -> Tensor:
    if combine == "sum":
        t, values = widened(t), widened(values)
    result = ops.identity(t)
    put_along_axis_(_writable_part(result, values, axis), indices, values, axis, combine)
    return result


@put_along_axis.gradient
def _(
    g: Tensor, y: Tensor, t: Tensor, indices: Tensor, values: Tensor, axis: int, combine: str
) -> dict[str, Tensor]:
    def read_back(whole: Tensor) -> Tensor:
        return take_or_zero(_writable_part(whole, values, axis), indices, axis)

    if combine == "sum":
        return {"t": g, "values": _per_value(read_back(g), values)}
    if combine == "assign":
        cleared = put_along_axis(g, indices, zeros_like(values), axis, combine)
        return {"t": cleared, "values": _per_value(read_back(g), values)}
    return {
        "t": keep_where(ops.equal(t, y), g),
        "values": keep_where(ops.equal(values, read_back(y)), read_back(g)),
    }


def _per_value(gradient: Tensor, values: Tensor) -> Tensor:
    """One index may serve all the values along the axis."""
    return gradient if gradient.shape == values.shape else ops.broadcast_to(gradient, values.shape)


@op()
def scatter(
    t: Tensor,
    indices: Tensor,
    values: Tensor,
    axis: int = 0,
    available_memory_proportion: float | None = None,
) -> Result:
    """As `torch.scatter`: a copy of `t` in which `values[p]` is written at `p`, with `indices[p]` on `axis`.

    The operands have one rank, and `indices` may be the smallest. Of equal indices, the last wins.
    """
    axis = check_axis(axis, t.rank)
    check_dtype(indices, INTEGERS, "indices")
    common_dtype((t, values), EVERY)
    if indices.rank != t.rank:
        raise ShapeError(f"the indices must have rank {t.rank}, but have the shape {indices.shape}")
    if not _fits(indices.shape, values.shape) or not _fits(with_size(indices.shape, axis, 0), t.shape):
        raise ShapeError(
            f"the indices {indices.shape} must fit within the values {values.shape}, "
            f"and off axis {axis} within {t.shape}"
        )
    return Result(
        t.spec, axis=axis, available_memory_proportion=check_proportion(available_memory_proportion)
    )


scatter.bounds(lambda t, indices, axis: IndexBounds(indices, t.shape[axis], skips=True))


@scatter.expansion
def _(t: Tensor, indices: Tensor, values: Tensor, axis: int) -> Tensor:
    return put_along_axis(t, indices, _leading_block(values, indices.shape), axis, "assign")


def _aligned_shape(data: Tensor, indices: Tensor, axis: int, groups: int, broadcast: bool) -> Shape:
    """The shape of the indices once they have the data's rank."""
    lead = indices.shape[: int(groups > 1)]
    is_vector = indices.rank == len(lead) + 1
    if is_vector and (indices.shape[-1] == data.shape[axis] or not broadcast):
        shape = with_size(lead + (1,) * (data.rank - len(lead)), axis, indices.shape[-1])
    else:
        shape = indices.shape + (1,) * (data.rank - indices.rank)
    if len(shape) != data.rank or not all(
        size in (1, full) if broadcast else size <= full for size, full in zip(shape, data.shape, strict=True)
    ):
        relation = "broadcast to" if broadcast else "fit within"
        raise ShapeError(f"the indices {indices.shape} do not {relation} the data {data.shape}")
    return shape


def _reduction_result(
    data: Tensor,
    indices: Tensor,
    reduction: str,
    initial_values: Tensor | None,
    axis: int,
    axis_size: int | None,
    group_size: int,
    broadcast: bool,
    available_memory_proportion: float | None,
) -> Result:
    allowed = COMBINATIONS[_REDUCTIONS[check_choice(reduction, _REDUCTIONS, "reduction")]]
    if initial_values is None and axis_size is None:
        raise ValueError("either initial_values or axis_size is needed, to give the size of the result")
    axis = check_axis(axis, data.rank)
    check_dtype(data, allowed)
    check_dtype(indices, INTEGERS, "indices")
    groups = check_groups(group_size, axis, data, indices)
    index_shape = _aligned_shape(data, indices, axis, groups, broadcast)
    used = data.shape if broadcast else index_shape
    if initial_values is None:
        spec = TensorSpec(with_size(used, axis, as_int(axis_size, "axis_size")), data.dtype)
    else:
        check_in_graph(data.graph, initial_values=initial_values)
        common_dtype((data, initial_values), allowed)
        spec = initial_values.spec
        if not _fits(with_size(used, axis, 0), spec.shape):
            raise ShapeError(f"off axis {axis}, the data {used} must fit within initial_values {spec.shape}")
    return Result(
        spec,
        reduction=reduction,
        initial_values=initial_values,
        axis=axis,
        axis_size=spec.shape[axis],
        index_shape=index_shape,
        enable_index_broadcast=bool(broadcast),
        available_memory_proportion=check_proportion(available_memory_proportion),
    )


@op()
def scatter_reduce(
    data: Tensor,
    indices: Tensor,
    reduction: str,
    initial_values: Tensor | None = None,
    axis: int = 0,
    axis_size: int | None = None,
    enable_index_broadcast: bool = True,
    available_memory_proportion: float | None = None,
) -> Result:
    """Send `data` where `scatter` would, combining what meets by `"sum"`, `"mul"`, `"min"`, `"max"` or `"none"`.

    `initial_values` give the result's shape and take part. Without them, `axis` gets the size `axis_size`, and
    untouched places are 0, or 1 for `"mul"`. A vector of indices runs along `axis`; other indices gain trailing
    axes of size 1. Then they broadcast to the data, or without `enable_index_broadcast` use only the block that
    they cover.
    """
    options = (enable_index_broadcast, available_memory_proportion)
    return _reduction_result(data, indices, reduction, initial_values, axis, axis_size, 1, *options)


@op()
def grouped_scatter_reduce(
    data: Tensor,
    indices: Tensor,
    reduction: str,
    initial_values: Tensor | None = None,
    axis: int = 0,
    axis_size: int | None = None,
    group_size: int = 1,
    enable_index_broadcast: bool = True,
    available_memory_proportion: float | None = None,
) -> Result:
    """A `scatter_reduce` for each position of axis 0, whose size in every operand is `group_size`.

    `axis` counts that axis too. A `group_size` of 1 means no such axis.
    """
    options = (enable_index_broadcast, available_memory_proportion)
    return _reduction_result(data, indices, reduction, initial_values, axis, axis_size, group_size, *options)


@scatter_reduce.bounds
@grouped_scatter_reduce.bounds
def _(indices: Tensor, axis_size: int) -> IndexBounds:
    return IndexBounds(indices, axis_size, skips=True)


def _products(values: Tensor, indices: Tensor, axis: int, size: int) -> Tensor:
    """The product of the values that go to each of `size` places along an axis.

    Once the values are sorted by place, a scan with doubling steps leaves each product at the end of its run.
    Nothing is divided, so the gradient is right at zeros too.
    """
    count = values.shape[axis]
    indices = ops.broadcast_to(indices, with_size(indices.shape, axis, count))
    order, steps = ops.argsort(indices, axis), iota_along(indices.shape, axis)
    places, running = take_or_zero(indices, order, axis), take_or_zero(values, order, axis)
    for bit in range(max(count - 1, 0).bit_length()):
        earlier = steps - 2**bit
        is_in_run = ops.equal(take_or_zero(places, earlier, axis), places)
        is_in_run = is_in_run & ops.greater_equal(earlier, scalar(0, earlier))
        running = running * ops.where(is_in_run, take_or_zero(running, earlier, axis), scalar(1, running))
    nowhere = ops.broadcast_to(scalar(-1, steps), with_size(indices.shape, axis, size))
    ends = put_along_axis(nowhere, places, ops.broadcast_to(steps, places.shape), axis, "max")
    return ops.where(ops.less(ends, scalar(0, ends)), scalar(1, running), take_or_zero(running, ends, axis))


@scatter_reduce.expansion
@grouped_scatter_reduce.expansion
def _(
    data: Tensor,
    indices: Tensor,
    reduction: str,
    initial_values: Tensor | None,
    axis: int,
    axis_size: int,
    index_shape: Shape,
    enable_index_broadcast: bool,
) -> Tensor:
    indices = indices.reshape_(index_shape)
    values = data if enable_index_broadcast else _leading_block(data, index_shape)
    if reduction == "mul":
        products = _products(widened(values), indices, axis, axis_size)
        if initial_values is None:
            return products
        gaps = [(0, full - size) for full, size in zip(initial_values.shape, products.shape, strict=True)]
        return widened(initial_values) * ops.pad(products, gaps, constant_values=1)
    if initial_values is None:
        initial_values = ops.init(with_size(values.shape, axis, axis_size), data.dtype)
        if reduction in ("min", "max"):  # start each touched place from one of its own values, not from 0
            initial_values = put_along_axis(initial_values, indices, values.detach_(), axis, "assign")
    return put_along_axis(initial_values, indices, values, axis, _REDUCTIONS[reduction])
