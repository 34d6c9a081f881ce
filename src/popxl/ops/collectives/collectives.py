"""The reductions that collectives offer."""

from __future__ import annotations

from typing import Literal, NoReturn, get_args

from popxl import dtypes, ops
from popxl.context import get_current_context
from popxl.dtype_sets import BOOL, NUMBERS, REALS
from popxl.errors import GradientError
from popxl.ops.checks import check_choice, check_dtype
from popxl.ops.composite import widened
from popxl.ops.indexing import put_along_axis_
from popxl.ops.utils import cast_if_needed
from popxl.tensor import Tensor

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


def refuse_gradient(collective: str) -> NoReturn:
    """For a gradient rule: fail, where dropping the path in silence would give a wrong gradient."""
    raise GradientError(
        f"the {collective} at {get_current_context().source} has no gradient. "
        "Move it out of the graph that is differentiated"
    )
