"""The loss of connectionist temporal classification. It and its gradient are each one loop over time."""

from __future__ import annotations

import math

from popxl import dtypes, ops
from popxl._ir import Tensor, TensorSpec
from popxl.dtype_sets import INTEGERS
from popxl.errors import ShapeError
from popxl.ops.checks import check_choice, check_dtype
from popxl.ops.composite import in_float32, keep_where, scalar
from popxl.ops.ctc_steps import (
    as_column,
    certain_where,
    checked_blank,
    is_within,
    log_add,
    only_where,
    over_time,
    until_lengths,
)
from popxl.ops.define import Result, op
from popxl.ops.index_checks import IndexBounds
from popxl.ops.indexing import iota, sum_along_axis, take_or_zero

__all__ = ["ctc_loss"]


@op()
def ctc_loss(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Tensor,
    target_lengths: Tensor,
    blank: int = 0,
    reduction: str = "mean",
    zero_infinity: bool = False,
) -> Result:
    """The negative log-likelihood of each target over all its alignments, as PyTorch's `ctc_loss`.

    As in PyTorch, the gradient is right only for the result of a `log_softmax`: it includes a term that this cancels.

    Args:
        log_probs: Of the shape `(time, batch, classes)`.
        targets: A row of labels for each sequence, padded with anything, or all the labels in one vector.
        input_lengths: How many time steps each sequence has.
        target_lengths: How many labels each has.
        blank: The class that stands for no label.
        reduction: `"none"`, `"sum"`, or `"mean"`, which first divides each loss by its target's length, or by 1.
        zero_infinity: A target that no alignment fits has an infinite loss and NaN gradients. This makes both 0.
    """
    blank = checked_blank(log_probs, blank, input_lengths=input_lengths, target_lengths=target_lengths)
    check_dtype(targets, INTEGERS, "targets")
    batch = log_probs.shape[1]
    if targets.rank != 1 and targets.shape[:-1] != (batch,):
        raise ShapeError(
            f"the targets must be a vector or have {batch} rows, but have the shape {targets.shape}"
        )
    check_choice(reduction, ("mean", "sum", "none"), "reduction")
    spec = TensorSpec((batch,) if reduction == "none" else (), log_probs.dtype)
    return Result(spec, blank=blank, reduction=reduction, zero_infinity=bool(zero_infinity))


@op(gradient_of=ctc_loss.kind)
def _ctc_loss_grad(
    g: Tensor,
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Tensor,
    target_lengths: Tensor,
    blank: int,
    zero_infinity: bool,
) -> Result:
    """`g` is the gradient of each sequence's loss."""
    return Result(log_probs.spec, blank=blank, zero_infinity=zero_infinity)


def _padded_targets(targets: Tensor, lengths: Tensor, steps: int, blank: int) -> Tensor:
    """A row for each target, filled up with blanks. One label more than there are steps is already too many."""
    lengths = as_column(lengths)
    places = iota((1, min(targets.shape[-1], steps + 1)))
    if targets.rank == 1:
        rows = ops.gather(targets, ops.cumsum(lengths) - lengths + places, zero_OOR=True)
    else:
        rows = ops.slice_(targets, 0, places.nelms, axis=1)
    rows = rows if rows.dtype.itemsize >= 4 else ops.cast(rows, dtypes.int32)
    return ops.where(ops.less(places, lengths), rows, scalar(blank, rows))


@ctc_loss.bounds
@_ctc_loss_grad.bounds
def _(
    log_probs: Tensor, targets: Tensor, input_lengths: Tensor, target_lengths: Tensor, blank: int
) -> list[IndexBounds]:
    (steps, _, classes), room = log_probs.shape, targets.shape[-1] + 1
    bounds = [
        IndexBounds(input_lengths, steps + 1, what="an input length"),
        IndexBounds(target_lengths, room, what="a target length"),
    ]
    if targets.rank == 1:
        bounds.append(IndexBounds(ops.sum(as_column(target_lengths)), room, what="a sum of target lengths"))
    labels = _padded_targets(targets, target_lengths, steps, blank)
    return [*bounds, IndexBounds(labels, classes, what="a label")]


class _Lattice:
    """The states of the alignments: each target's labels, with a blank before, between and after them.

    Attributes:
        classes: What each state emits, of the shape `(batch, states)`.
        emissions: The log-probability of that, at each time step.
        first, last: The log-probability of each state, if an alignment is certain to be in the first or the last.
    """

    def __init__(
        self, log_probs: Tensor, targets: Tensor, input_lengths: Tensor, target_lengths: Tensor, blank: int
    ) -> None:
        labels = _padded_targets(targets, target_lengths, log_probs.shape[0], blank)
        states = iota((1, 2 * labels.shape[1] + 1))
        is_blank = ops.equal(states % 2, scalar(0, states))
        self.classes = ops.where(is_blank, scalar(blank, labels), take_or_zero(labels, states / 2, 1))
        emitted = take_or_zero(log_probs, ops.unsqueeze(self.classes, 0), 2)
        self.emissions = until_lengths(emitted, input_lengths, is_blank)
        self._from_last = as_column(target_lengths) * 2 - states
        at_zero = (ops.equal(t, scalar(0, t)) for t in (states, self._from_last))
        self.first, self.last = (
            ops.broadcast_to(certain_where(t, log_probs), self.classes.shape) for t in at_zero
        )

    def losses(self, final: Tensor) -> Tensor:
        """An alignment ends on the last label, or on the blank after it."""
        on_blank, on_label = (ops.equal(self._from_last, scalar(n, self._from_last)) for n in (0, 1))
        return 0 - ops.logsumexp(only_where(on_blank | on_label, final), 1)


def _shifted(t: Tensor, count: int, fill: float) -> Tensor:
    return ops.slice_(ops.pad(t, [(0, 0), (count, 0)], constant_values=fill), 0, t.shape[1], axis=1)


def _advanced(log_probs: Tensor, may_skip: Tensor) -> Tensor:
    """An alignment stays in its state, moves to the next, or skips the blank between two different labels."""
    skipping = only_where(may_skip, _shifted(log_probs, 2, -math.inf))
    return log_add(log_probs, _shifted(log_probs, 1, -math.inf), skipping)


def _may_skip(classes: Tensor) -> Tensor:
    return ops.not_equal(classes, _shifted(classes, 2, 0))


def _divisors(target_lengths: Tensor, like: Tensor) -> Tensor:
    return ops.maximum(ops.cast(target_lengths, like.dtype), scalar(1, like))


@ctc_loss.expansion
@in_float32
def _(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Tensor,
    target_lengths: Tensor,
    blank: int,
    reduction: str,
    zero_infinity: bool,
) -> Tensor:
    def step(_: Tensor, emissions: Tensor, state: Tensor, may_skip: Tensor) -> list[Tensor]:
        return [_advanced(state, may_skip) + emissions]

    lattice = _Lattice(log_probs, targets, input_lengths, target_lengths, blank)
    (final,) = over_time(step, lattice.emissions, [lattice.first], _may_skip(lattice.classes))
    losses = lattice.losses(final)
    if zero_infinity:
        losses = ops.masked_fill(losses, ops.isinf(losses), 0)
    if reduction == "mean":
        return ops.mean(losses / _divisors(target_lengths, losses))
    return ops.sum(losses) if reduction == "sum" else losses


@ctc_loss.gradient
def _(
    g: Tensor,
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Tensor,
    target_lengths: Tensor,
    blank: int,
    reduction: str,
    zero_infinity: bool,
) -> Tensor:
    g = ops.broadcast_to(ops.utils.widened(g), target_lengths.shape)
    if reduction == "mean":
        g = g / (_divisors(target_lengths, g) * g.nelms)
    return _ctc_loss_grad(g, log_probs, targets, input_lengths, target_lengths, blank, zero_infinity)


@_ctc_loss_grad.expansion
@in_float32
def _(
    g: Tensor,
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Tensor,
    target_lengths: Tensor,
    blank: int,
    zero_infinity: bool,
) -> Tensor:
    def step(time: Tensor, emissions: Tensor, state: Tensor, table: Tensor, may_skip: Tensor) -> list[Tensor]:
        arrived = _advanced(state, may_skip)
        row = ops.unsqueeze(arrived, 0)
        return [arrived + emissions, ops.dynamic_update_(table, time, row, [0], [1], True, skip_OOR=True)]

    def mirrored(t: Tensor) -> Tensor:
        return t[::-1, :, ::-1] if t.rank == 3 else t[:, ::-1]

    # The backward recursion is the forward one with time and the states reversed, so one loop runs both.
    lattice, batch = _Lattice(log_probs, targets, input_lengths, target_lengths, blank), g.nelms
    emissions = ops.concat([lattice.emissions, mirrored(lattice.emissions)], 1)
    start = [ops.concat([lattice.first, mirrored(lattice.last)]), ops.init(emissions.shape, emissions.dtype)]
    may_skip = _may_skip(ops.concat([lattice.classes, mirrored(lattice.classes)]))
    final, table = over_time(step, emissions, start, may_skip)
    losses = lattice.losses(final[:batch]).reshape_((batch, 1))
    visits = ops.exp(table[:, :batch] + mirrored(table[:, batch:]) + lattice.emissions + losses)
    emitted = sum_along_axis(visits, ops.unsqueeze(lattice.classes, 0), 2, log_probs.shape[2])
    gradient = (ops.exp(log_probs) - emitted) * g.reshape_((batch, 1))
    gradient = ops.masked_fill(gradient, ops.isinf(losses), 0 if zero_infinity else math.nan)
    return keep_where(is_within(log_probs, input_lengths), gradient)
