"""The reductions that collectives offer."""

from __future__ import annotations

from typing import Literal, get_args

from popxl import dtypes, ops
from popxl._ir import Tensor
from popxl.dtype_sets import BOOL, NUMBERS, REALS
from popxl.ops.checks import check_choice, check_dtype
from popxl.ops.composite import keep_where
from popxl.ops.indexing import put_along_axis_
from popxl.ops.utils import cast_if_needed, widened

CollectiveOps = Literal["add", "mean", "mul", "and", "or", "min", "max", "square_add"]

_ORDERINGS = ("and", "or", "min", "max")


def check_reduction(op: str, t: Tensor) -> str:
    """The name of a reduction that can be applied to `t`."""
    check_choice(op, get_args(CollectiveOps), "op")
    check_dtype(t, REALS | BOOL if op in _ORDERINGS else NUMBERS)
    return op


def reduce_rows(rows: Tensor, op: str) -> Tensor:
    """Reduce a matrix that has a row per participant to a vector of the same dtype, rounding only once."""
    if op in _ORDERINGS:
        compared = cast_if_needed(rows, dtypes.bool) if op in ("and", "or") else rows
        extreme = ops.min if op in ("and", "min") else ops.max
        return cast_if_needed(extreme(compared, 0), rows.dtype)
    wide = widened(rows)
    if op == "mul":
        total = ops.prod(wide, 0)
    elif op == "mean":
        total = ops.mean(rows, 0) if rows.dtype.is_int else _sum_in_order(wide) / rows.shape[0]
    else:
        total = _sum_in_order(wide * wide if op == "square_add" else wide)
    return cast_if_needed(total, rows.dtype)


def _sum_in_order(rows: Tensor) -> Tensor:
    """Add the rows from first to last. `ops.sum` may choose an order that depends on their length."""
    total, others = ops.slice(rows, 0, 1), ops.slice_(rows, 1)
    if others.nelms:
        total = put_along_axis_(total, ops.init((1, 1), dtypes.int32), others, 0, "sum")
    return total.flatten_()


def reduction_gradient(op: str, g: Tensor, t: Tensor, y: Tensor, members: int) -> Tensor | None:
    """The gradient of a participant's `t`, given the whole gradient `g` of the reduction.

    For "min" and "max", `y` is the reduction. For "mul" it is the product of the other participants.
    """
    if op in ("and", "or"):
        return None
    if op in ("min", "max"):
        return keep_where(ops.equal(t, y), g)
    if op == "mean":
        return widened(g) / members
    return g if op == "add" else g * y if op == "mul" else 2 * widened(g) * widened(t)
