"""Finds the likeliest labellings of a model that was trained with the CTC loss."""

from __future__ import annotations

import math

from popxl import dtypes, ops
from popxl._base.arguments import as_int
from popxl._ir import Tensor, TensorSpec
from popxl._ir.tensor.base import as_constant
from popxl.ops.composite import in_float32, scalar
from popxl.ops.ctc_steps import (
    certain_where,
    checked_blank,
    log_add,
    only_where,
    over_time,
    until_lengths,
)
from popxl.ops.define import Result, multi_op
from popxl.ops.index_checks import IndexBounds
from popxl.ops.indexing import iota, iota_along, take_or_zero

__all__ = ["ctc_beam_search_decoder"]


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
    blank = checked_blank(log_probs, blank, lengths=lengths)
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
    classes, total = iota((1, 1, count)), log_add(on_blank, on_label)
    is_blank, is_live = ops.equal(classes, blank), ops.greater(total, scalar(-math.inf, total))
    grown = ops.where(ops.equal(classes, down(last)), down(on_blank), down(total)) + across(log_probs)
    grown = only_where(~is_blank, grown).reshape((batch, width * count))

    # A beam that grows into another adds to that one. The rest are pointed at a blank, which holds -inf.
    is_parent = begins & ops.equal(down(length) + 1, across(length)) & down(is_live) & across(is_live)
    slots = ops.where(ops.max(is_parent, 1), ops.argmax(is_parent, 1) * count + last, blank)
    on_label = log_add(on_label + take_or_zero(log_probs, last, 1), take_or_zero(grown, slots, 1))
    on_blank = total + ops.gather(log_probs, blank.reshape_((1,)), 1, zero_OOR=True)
    grown = ops.scatter(grown, slots, ops.broadcast_to(scalar(-math.inf, grown), slots.shape), 1)

    # In the blank's place, a beam stays as it is.
    scores = ops.where(is_blank, down(log_add(on_blank, on_label)), grown.reshape_((batch, width, count)))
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
    return [only_where(stays, on_blank), ops.where(stays, on_label, best), last, length, labels, begins]


@ctc_beam_search_decoder.expansion
@in_float32
def _(log_probs: Tensor, lengths: Tensor, blank: int, beam_width: int, top_paths: int) -> list[Tensor]:
    def step(_: Tensor, row: Tensor, *beams: Tensor) -> list[Tensor]:
        return _beam_step(row, as_constant(blank, dtypes.int32), *beams)

    steps, batch, _ = log_probs.shape
    shape, blank_class, zero = (batch, beam_width), *(as_constant(n, dtypes.int32) for n in (blank, 0))
    start = [
        ops.broadcast_to(certain_where(ops.equal(iota_along(shape, 1), zero), log_probs), shape),
        ops.broadcast_to(scalar(-math.inf, log_probs), shape),
        ops.broadcast_to(blank_class, shape),
        ops.broadcast_to(zero, shape),
        ops.broadcast_to(blank_class, (*shape, steps)),
        ops.broadcast_to(as_constant(True, dtypes.bool), (*shape, beam_width)),
    ]
    rows = until_lengths(log_probs, lengths, ops.equal(iota_along(log_probs.shape, 2), blank_class))
    on_blank, on_label, _, length, labels, _ = (t[:, :top_paths] for t in over_time(step, rows, start))
    total = log_add(on_blank, on_label)
    is_dead = ops.isinf(total)
    return [
        total,
        ops.masked_fill(length, is_dead, 0),
        ops.masked_fill(labels, ops.unsqueeze(is_dead, 2), blank),
    ]
