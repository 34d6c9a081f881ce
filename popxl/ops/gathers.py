"""Lookups beyond the plain `gather`. An index out of range, negative ones included, is an error."""

from __future__ import annotations

import functools
import math
import operator

from popxl import dtypes, ops
from popxl._base.arguments import as_int
from popxl._ir import Tensor, TensorSpec
from popxl.dtype_sets import INTEGERS
from popxl.errors import ShapeError
from popxl.ops.checks import check_axis, check_dtype, check_proportion
from popxl.ops.composite import scalar
from popxl.ops.define import Result, constructor, op, variant
from popxl.ops.index_checks import ZERO_OOR_ADVICE, IndexBounds
from popxl.ops.indexing import axis_bounds, gather, gathered_shape, take_or_zero, with_size
from popxl.ops.utils import cast_if_needed

__all__ = ["gather_nd", "groupedgather", "tied_gather"]

tied_gather = variant(
    gather, "tied_gather", "`gather` from a table that a matmul also uses. Only its layout on an IPU differs."
)


@constructor(gather)
def gather_ids(t: Tensor, indices: Tensor, axis: int, ids: range) -> Result:
    """`gather` from part of a table: an index outside the axis gives zeros, and one outside `ids` stops the run."""
    axis = check_axis(axis, t.rank)
    check_dtype(indices, INTEGERS, "indices")
    spec = TensorSpec(gathered_shape(t.shape, axis, indices.shape), t.dtype)
    return Result(spec, axis=axis, available_memory_proportion=None, zero_OOR=True, ids=ids)


def check_groups(group_size: int, axis: int, *tensors: Tensor) -> int:
    """The group size. If it is above 1, it is the size of each tensor's axis 0, which `axis` is not."""
    groups = as_int(group_size, "group_size")
    if groups < 1:
        raise ShapeError(f"group_size must be at least 1, not {groups}")
    if groups > 1 and axis == 0:
        raise ShapeError("axis 0 holds the groups, so it cannot be the indexed one")
    if groups > 1 and any(t.shape[:1] != (groups,) for t in tensors):
        raise ShapeError(f"axis 0 of each operand must have size {groups}, the group_size")
    return groups


@op()
def groupedgather(
    t: Tensor,
    indices: Tensor,
    axis: int = 0,
    group_size: int = 1,
    available_memory_proportion: float | None = None,
    zero_OOR: bool = False,
) -> Result | Tensor:
    """A `gather` for each position of axis 0, whose size in both operands is `group_size`.

    `axis` counts that axis too. A `group_size` of 1 means no such axis, and a plain `gather`.
    """
    axis = check_axis(axis, t.rank)
    check_dtype(indices, INTEGERS, "indices")
    groups = check_groups(group_size, axis, t, indices)
    if groups == 1:
        return gather(t, indices, axis, available_memory_proportion, zero_OOR)
    return Result(
        TensorSpec(gathered_shape(t.shape, axis, indices.shape[1:]), t.dtype),
        axis=axis,
        group_size=groups,
        available_memory_proportion=check_proportion(available_memory_proportion),
        zero_OOR=bool(zero_OOR),
    )


groupedgather.bounds(axis_bounds)


@groupedgather.expansion
def _(t: Tensor, indices: Tensor, axis: int, group_size: int) -> Tensor:
    lines = indices.reshape_(with_size((group_size, *[1] * (t.rank - 1)), axis, indices.nelms // group_size))
    return take_or_zero(t, lines, axis).reshape_(gathered_shape(t.shape, axis, indices.shape[1:]))


@op()
def gather_nd(t: Tensor, indices: Tensor, zero_OOR: bool = False) -> Result:
    """Index several axes at once, as ONNX's GatherND: the last axis of `indices` holds leading coordinates.

    For two coordinates it is NumPy's `t[indices[..., 0], indices[..., 1]]`. `zero_OOR` is as in `gather`.
    """
    check_dtype(indices, INTEGERS, "indices")
    if not indices.rank or not 1 <= indices.shape[-1] <= t.rank:
        raise ShapeError(f"the last axis of {indices.shape} must hold from 1 to {t.rank} coordinates")
    return Result(
        TensorSpec(indices.shape[:-1] + t.shape[indices.shape[-1] :], t.dtype), zero_OOR=bool(zero_OOR)
    )


@gather_nd.bounds
def _(t: Tensor, indices: Tensor, zero_OOR: bool) -> list[IndexBounds]:
    if zero_OOR:
        return []
    return [
        IndexBounds(indices[..., axis], size, what=f"an index for axis {axis}", advice=ZERO_OOR_ADVICE)
        for axis, size in enumerate(t.shape[: indices.shape[-1]])
    ]


@gather_nd.expansion
def _(t: Tensor, indices: Tensor) -> Tensor:
    count = indices.shape[-1]
    sizes, total = t.shape[:count], math.prod(t.shape[:count])
    coordinates = ops.split(cast_if_needed(indices, dtypes.uint64), count, -1)  # negative ones become huge
    inside = functools.reduce(
        operator.and_, [ops.less(c, scalar(size, c)) for c, size in zip(coordinates, sizes, strict=True)]
    )
    row = functools.reduce(operator.add, [c * math.prod(sizes[i + 1 :]) for i, c in enumerate(coordinates)])
    row = ops.where(inside, row, scalar(total, row))
    return gather(t.reshape_((total, *t.shape[count:])), row.reshape_(indices.shape[:-1]), zero_OOR=True)
