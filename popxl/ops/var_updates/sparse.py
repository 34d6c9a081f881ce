"""Updates of some slices of a tensor, at the cost of those slices alone."""

from __future__ import annotations

from popxl import dtypes, ops
from popxl._ir import Tensor
from popxl.dtype_sets import INTEGERS, REALS
from popxl.errors import ShapeError
from popxl.ops.checks import check_axis, check_dtype, check_in_graph
from popxl.ops.define import Result, op
from popxl.ops.index_checks import IndexBounds
from popxl.ops.indexing import gathered_shape, put_along_axis_, sum_along_axis, take_or_zero, with_size
from popxl.ops.scale_factors import Factor, check_factor, in_exact_dtype, scaled
from popxl.ops.var_updates.accumulators import UPDATE


@op(**UPDATE)
def sparse_accumulate_(
    t: Tensor, X: Tensor, indices: Tensor, axis: int = 0, f: Factor | None = None, W: Tensor | None = None
) -> Result:
    """Add `f * X` to the slices of `t` that `gather(t, indices, axis)` reads. `X` has that gather's shape.

    Repeated indices add up, and those out of range are skipped. `W` is a hint for an IPU's layout, and unused.
    """
    axis = check_axis(axis, t.rank)
    check_dtype(t, REALS)
    check_dtype(X, REALS)
    check_dtype(indices, INTEGERS, "indices")
    if W is not None:
        check_in_graph(t.graph, W=W)
    gathered = gathered_shape(t.shape, axis, indices.shape)
    if X.shape != gathered:
        raise ShapeError(f"X must have the shape {gathered} of the slices that it updates, not {X.shape}")
    return Result(t.spec, axis=axis, f=check_factor(1 if f is None else f, "f", t))


sparse_accumulate_.bounds(lambda t, indices, axis: IndexBounds(indices, t.shape[axis], skips=True))


def _group_numbers(indices: Tensor) -> Tensor:
    """For a vector, numbers below its length that are equal just where its elements are."""
    order = ops.argsort(indices)
    ordered = take_or_zero(indices, order, 0)
    previous = ops.concat_([ops.slice_(ordered, 0, 1), ops.slice_(ordered, 0, -1)])
    numbers = ops.cumsum(ops.cast(ops.not_equal(ordered, previous), dtypes.int32))
    return put_along_axis_(ops.init(indices.shape, dtypes.int32), order, numbers, 0)


@sparse_accumulate_.expansion
def _(t: Tensor, X: Tensor, indices: Tensor, axis: int, f: Factor) -> Tensor:
    count = indices.nelms
    shape, line = with_size(t.shape, axis, count), indices.reshape_(with_size((1,) * t.rank, axis, count))
    gains = scaled(*in_exact_dtype(t, f, X)).reshape_(shape)
    if gains.dtype is t.dtype:
        return put_along_axis_(t, line, gains, axis, "sum")
    # To round once, total the gains of equal indices first. Each of them then writes the same slice.
    groups = _group_numbers(indices.flatten_()).reshape_(line.shape)
    totals = take_or_zero(sum_along_axis(gains, groups, axis, count), groups, axis)
    updated = ops.cast(take_or_zero(t, line, axis), totals.dtype) + totals
    return put_along_axis_(t, line, ops.cast(updated, t.dtype), axis)
