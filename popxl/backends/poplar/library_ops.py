"""Ops that are one PopLibs call each, with its limits. The back end's own expansions end in them."""

from __future__ import annotations

from popxl import dtypes
from popxl._base.arguments import Shape
from popxl._ir import Tensor, TensorSpec
from popxl.ops.define import Result, op
from popxl.ops.reductions import reduced_shape


@op()
def extreme_of_numbers(t: Tensor, axis: Shape, keepdims: bool, operation: str) -> Result:
    """The "max" or the "min" along some axes. Not defined with a NaN, or with only the infinity that loses."""
    return Result(TensorSpec(reduced_shape(t.shape, axis, keepdims), t.dtype), axis=axis, operation=operation)


@op()
def multi_slice(table: Tensor, offsets: Tensor) -> Result:
    """The rows at some uint32 offsets, all in range, on the table's axis that is the offsets' last.

    The axes before it count groups, each with rows and offsets of its own. The last of them may be 1 in the table.
    """
    return Result(TensorSpec(offsets.shape + table.shape[offsets.rank :], table.dtype))


@op(writes="table")
def multi_update_(table: Tensor, offsets: Tensor, rows: Tensor, combine: str) -> Result:
    """The inverse of `multi_slice`, by "assign", "sum" or "max". Rows at one offset combine in any order."""
    return Result(table.spec, combine=combine)


@op()
def ascending_order(keys: Tensor, k: int) -> Result:
    """The int32 positions of the `k` least integers along the last axis. Ties keep their order."""
    return Result(TensorSpec((*keys.shape[:-1], k), dtypes.int32), k=k)
