"""Connectionist temporal classification: the loss, and decoding. Each is one loop over the time steps."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from popxl import dtypes, ops
from popxl._base.arguments import as_int
from popxl._ir import Tensor, TensorSpec
from popxl._ir.context import get_ir
from popxl._ir.graph import draft_graph
from popxl._ir.tensor.base import as_constant
from popxl._ir.tensor.creation import graph_input
from popxl.dtype_sets import FLOATS, INTEGERS
from popxl.errors import ShapeError
from popxl.ops.checks import check_choice, check_dtype
from popxl.ops.composite import in_float32, keep_where, scalar
from popxl.ops.define import Result, multi_op, op
from popxl.ops.index_checks import IndexBounds
from popxl.ops.indexing import iota, iota_along, sum_along_axis, take_or_zero
from popxl.ops.utils import cast_if_needed

__all__ = ["ctc_beam_search_decoder", "ctc_loss"]


def _over_time(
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


def _log_add(first: Tensor, *others: Tensor) -> Tensor:
    """The logarithm of a sum of probabilities that are given as logarithms, any of which may be -inf."""
    peak = first
    for t in others:
        peak = ops.maximum(peak, t)
    peak = keep_where(ops.isfinite(peak), peak)
    return peak + ops.log(sum((ops.exp(t - peak) for t in others), ops.exp(first - peak)))


def _only_where(condition: Tensor, log_probs: Tensor) -> Tensor:
    return ops.where(condition, log_probs, scalar(-math.inf, log_probs))


def _certain_where(condition: Tensor, like: Tensor) -> Tensor:
    return _only_where(condition, scalar(0, like))


def _until_lengths(log_probs: Tensor, lengths: Tensor, is_blank: Tensor) -> Tensor:
    """After a sequence ends a blank is certain, which changes the probability of no labelling."""
    return ops.where(_is_within(log_probs, lengths), log_probs, _certain_where(is_blank, log_probs))


def _is_within(log_probs: Tensor, lengths: Tensor) -> Tensor:
    return ops.less(iota_along(log_probs.shape, 0), _as_column(lengths))


def _as_column(t: Tensor) -> Tensor:
    return cast_if_needed(t, dtypes.int32).reshape_((t.nelms, 1))


def _checked_blank(log_probs: Tensor, blank: int, **lengths: Tensor) -> int:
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
    blank = _checked_blank(log_probs, blank, input_lengths=input_lengths, target_lengths=target_lengths)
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
    lengths = _as_column(lengths)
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
        bounds.append(IndexBounds(ops.sum(_as_column(target_lengths)), room, what="a sum of target lengths"))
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
        self.emissions = _until_lengths(emitted, input_lengths, is_blank)
        self._from_last = _as_column(target_lengths) * 2 - states
        at_zero = (ops.equal(t, scalar(0, t)) for t in (states, self._from_last))
        self.first, self.last = (
            ops.broadcast_to(_certain_where(t, log_probs), self.classes.shape) for t in at_zero
        )

    def losses(self, final: Tensor) -> Tensor:
        """An alignment ends on the last label, or on the blank after it."""
        on_blank, on_label = (ops.equal(self._from_last, scalar(n, self._from_last)) for n in (0, 1))
        return 0 - ops.logsumexp(_only_where(on_blank | on_label, final), 1)


def _shifted(t: Tensor, count: int, fill: float) -> Tensor:
    return ops.slice_(ops.pad(t, [(0, 0), (count, 0)], constant_values=fill), 0, t.shape[1], axis=1)


def _advanced(log_probs: Tensor, may_skip: Tensor) -> Tensor:
    """An alignment stays in its state, moves to the next, or skips the blank between two different labels."""
    skipping = _only_where(may_skip, _shifted(log_probs, 2, -math.inf))
    return _log_add(log_probs, _shifted(log_probs, 1, -math.inf), skipping)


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
    (final,) = _over_time(step, lattice.emissions, [lattice.first], _may_skip(lattice.classes))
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
    final, table = _over_time(step, emissions, start, may_skip)
    losses = lattice.losses(final[:batch]).reshape_((batch, 1))
    visits = ops.exp(table[:, :batch] + mirrored(table[:, batch:]) + lattice.emissions + losses)
    emitted = sum_along_axis(visits, ops.unsqueeze(lattice.classes, 0), 2, log_probs.shape[2])
    gradient = (ops.exp(log_probs) - emitted) * g.reshape_((batch, 1))
    gradient = ops.masked_fill(gradient, ops.isinf(losses), 0 if zero_infinity else math.nan)
    return keep_where(_is_within(log_probs, input_lengths), gradient)


@multi_op()
def ctc_beam_search_decoder(
    log_probs: Tensor, lengths: Tensor, blank: int = 0, beam_width: int = 100, top_paths: int = 1
) -> Result:
    """The likeliest labellings of `(time, batch, classes)` log-probabilities, by a prefix beam search.

    `lengths` says how many time steps each sequence has. The search keeps `beam_width` prefixes at each step,
    so it is exact if no more are possible. It has no gradient.

    Returns:
        For the `top_paths` best, in order: log-probabilities and int32 lengths, both `(batch, top_paths)`, and
        int32 labels `(batch, top_paths, time)`, padded with the blank. A path too many is empty, with -inf.
    """
    blank = _checked_blank(log_probs, blank, lengths=lengths)
    width, paths = as_int(beam_width, "beam_width"), as_int(top_paths, "top_paths")
    if not 1 <= paths <= width:
        raise ValueError(f"top_paths must be from 1 to the beam_width, {width}, not {paths}")
    steps, batch, _ = log_probs.shape
    specs = (
        TensorSpec((batch, paths), log_probs.dtype),
        TensorSpec((batch, paths), dtypes.int32),
        TensorSpec((batch, paths, steps), dtypes.int32),
    )
    return Result(specs, blank=blank, beam_width=width, top_paths=paths)


ctc_beam_search_decoder.bounds(
    lambda log_probs, lengths: IndexBounds(lengths, log_probs.shape[0] + 1, what="a length")
)
ctc_beam_search_decoder.gradient(lambda: {})


def _beam_step(
    log_probs: Tensor,
    blank: Tensor,
    on_blank: Tensor,
    on_label: Tensor,
    last: Tensor,
    length: Tensor,
    labels: Tensor,
    begins: Tensor,
) -> list[Tensor]:
    """The next beams, best first, which the arguments after `blank` describe.

    A beam's probability is in two parts, by whether its alignments end on a blank or on its `last` label.
    `begins[n, i, j]` says that beam i is a prefix of beam j, which saves comparing their labels.
    """

    def down(t: Tensor) -> Tensor:
        return ops.unsqueeze(t, 2)

    def across(t: Tensor) -> Tensor:
        return ops.unsqueeze(t, 1)

    (batch, width), count = last.shape, log_probs.shape[1]
    classes, total = iota((1, 1, count)), _log_add(on_blank, on_label)
    is_blank, is_live = ops.equal(classes, blank), ops.greater(total, scalar(-math.inf, total))
    grown = ops.where(ops.equal(classes, down(last)), down(on_blank), down(total)) + across(log_probs)
    grown = _only_where(~is_blank, grown).reshape((batch, width * count))

    # A beam that grows into another adds to that one. The rest are pointed at a blank, which holds -inf.
    is_parent = begins & ops.equal(down(length) + 1, across(length)) & down(is_live) & across(is_live)
    slots = ops.where(ops.max(is_parent, 1), ops.argmax(is_parent, 1) * count + last, blank)
    on_label = _log_add(on_label + take_or_zero(log_probs, last, 1), take_or_zero(grown, slots, 1))
    on_blank = total + ops.gather(log_probs, blank.reshape_((1,)), 1, zero_OOR=True)
    grown = ops.scatter(grown, slots, ops.broadcast_to(scalar(-math.inf, grown), slots.shape), 1)

    # In the blank's place, a beam stays as it is.
    scores = ops.where(is_blank, down(_log_add(on_blank, on_label)), grown.reshape_((batch, width, count)))
    best, chosen = ops.topk(scores.reshape_(grown.shape), width, 1, True, True)
    source, label = chosen / count, chosen % count
    stays = ops.equal(label, blank)
    on_blank, on_label, last, length = (
        take_or_zero(t, source, 1) for t in (on_blank, on_label, last, length)
    )
    labels = take_or_zero(labels, down(source), 1)
    labels = ops.where(ops.equal(iota_along(labels.shape, 2), down(length)), down(label), labels)
    last, length = ops.where(stays, last, label), ops.where(stays, length, length + 1)
    begins = take_or_zero(take_or_zero(begins, down(source), 1), across(source), 2)
    at_ends = take_or_zero(labels, across(length - 1), 2).transpose_((0, 2, 1))
    begins = begins & (down(stays) | ops.equal(at_ends, down(label)))
    return [_only_where(stays, on_blank), ops.where(stays, on_label, best), last, length, labels, begins]


@ctc_beam_search_decoder.expansion
@in_float32
def _(log_probs: Tensor, lengths: Tensor, blank: int, beam_width: int, top_paths: int) -> list[Tensor]:
    def step(_: Tensor, row: Tensor, *beams: Tensor) -> list[Tensor]:
        return _beam_step(row, as_constant(blank, dtypes.int32), *beams)

    steps, batch, _ = log_probs.shape
    shape, blank_class, zero = (batch, beam_width), *(as_constant(n, dtypes.int32) for n in (blank, 0))
    start = [
        ops.broadcast_to(_certain_where(ops.equal(iota_along(shape, 1), zero), log_probs), shape),
        ops.broadcast_to(scalar(-math.inf, log_probs), shape),
        ops.broadcast_to(blank_class, shape),
        ops.broadcast_to(zero, shape),
        ops.broadcast_to(blank_class, (*shape, steps)),
        ops.broadcast_to(as_constant(True, dtypes.bool), (*shape, beam_width)),
    ]
    rows = _until_lengths(log_probs, lengths, ops.equal(iota_along(log_probs.shape, 2), blank_class))
    on_blank, on_label, _, length, labels, _ = (t[:, :top_paths] for t in _over_time(step, rows, start))
    total = _log_add(on_blank, on_label)
    is_dead = ops.isinf(total)
    return [
        total,
        ops.masked_fill(length, is_dead, 0),
        ops.masked_fill(labels, ops.unsqueeze(is_dead, 2), blank),
    ]
