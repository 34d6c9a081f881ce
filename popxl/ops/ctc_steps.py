"""What the CTC loss and decoder share: a loop over time, and arithmetic on log-probabilities."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from popxl import dtypes, ops
from popxl._base.arguments import as_int
from popxl._ir import Tensor
from popxl._ir.context import get_ir
from popxl._ir.graph import draft_graph
from popxl._ir.tensor.base import as_constant
from popxl._ir.tensor.creation import graph_input
from popxl.dtype_sets import FLOATS, INTEGERS
from popxl.errors import ShapeError
from popxl.ops.checks import check_dtype
from popxl.ops.composite import keep_where, scalar
from popxl.ops.indexing import iota_along
from popxl.ops.utils import cast_if_needed


def over_time(
    step: Callable[..., Sequence[Tensor]], rows: Tensor, state: Sequence[Tensor], *fixed: Tensor
) -> Sequence[Tensor]:
    """The last state of a loop that computes `state = step(time, rows[time], *state, *fixed)`."""
    if not rows.shape[0]:
        return state
    arguments = [as_constant(0, dtypes.int32), *state, rows, *fixed]
    with draft_graph(get_ir(), "time_step") as body:
        time, *inputs = (graph_input(t.shape, t.dtype) for t in arguments)
        row = ops.gather(inputs.pop(len(state)), time, zero_OOR=True)
        body.add_outputs([time + 1, *step(time, row, *inputs)])
    return ops.repeat(body, rows.shape[0], *arguments)[1:]


def log_add(first: Tensor, *others: Tensor) -> Tensor:
    """The logarithm of a sum of probabilities that are given as logarithms, any of which may be -inf."""
    peak = first
    for t in others:
        peak = ops.maximum(peak, t)
    peak = keep_where(ops.isfinite(peak), peak)
    return peak + ops.log(sum((ops.exp(t - peak) for t in others), ops.exp(first - peak)))


def only_where(condition: Tensor, log_probs: Tensor) -> Tensor:
    """The log-probabilities where the condition holds, and -inf elsewhere."""
    return ops.where(condition, log_probs, scalar(-math.inf, log_probs))


def certain_where(condition: Tensor, like: Tensor) -> Tensor:
    """0 where the condition holds, and -inf elsewhere, in another tensor's dtype."""
    return only_where(condition, scalar(0, like))


def until_lengths(log_probs: Tensor, lengths: Tensor, is_blank: Tensor) -> Tensor:
    """After a sequence ends a blank is certain, which changes the probability of no labelling."""
    return ops.where(is_within(log_probs, lengths), log_probs, certain_where(is_blank, log_probs))


def is_within(log_probs: Tensor, lengths: Tensor) -> Tensor:
    """Whether each time step is within each sequence."""
    return ops.less(iota_along(log_probs.shape, 0), as_column(lengths))


def as_column(t: Tensor) -> Tensor:
    """Lengths as an int32 column."""
    return cast_if_needed(t, dtypes.int32).reshape_((t.nelms, 1))


def checked_blank(log_probs: Tensor, blank: int, **lengths: Tensor) -> int:
    """The blank's class. The other operands are checked too."""
    check_dtype(log_probs, FLOATS, "log_probs")
    if log_probs.rank != 3:
        raise ShapeError(
            f"log_probs must have the axes (time, batch, classes), not the shape {log_probs.shape}"
        )
    for name, t in lengths.items():
        check_dtype(t, INTEGERS, name)
        if t.shape != log_probs.shape[1:2]:
            raise ShapeError(f"{name} must have the shape {log_probs.shape[1:2]}, not {t.shape}")
    blank = as_int(blank, "blank")
    if not 0 <= blank < log_probs.shape[2]:
        raise ValueError(f"blank must be one of the {log_probs.shape[2]} classes, not {blank}")
    return blank
