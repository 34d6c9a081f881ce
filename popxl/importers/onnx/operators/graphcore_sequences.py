"""The operators of `ai.graphcore` on sequences whose lengths are known only at run time."""

from __future__ import annotations

import math
from typing import Any, Literal

import popxl
from popxl import Tensor, ops
from popxl.extending import check_indices
from popxl.importers.onnx.node import Node
from popxl.importers.onnx.operators.graphcore import Reduction, standard
from popxl.importers.onnx.operators.indexing import in_range
from popxl.importers.onnx.registry import operator
from popxl.importers.onnx.values import along, cast, filled, picked
from popxl.ops.composite import keep_where, scalar
from popxl.ops.utils import widened


@operator("ai.graphcore.Ctc")
def _ctc_loss(
    node: Node,
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Tensor,
    target_lengths: Tensor,
    *,
    reduction: Reduction = "Mean",
    blank: int = 0,
    outDataType: Literal[0, 1, 10] = 0,
    zeroInfinity: int = 0,
) -> Tensor:
    """`outDataType` is ONNX's number for float or float16, or 0 for the input's type."""
    lengths, dtype = (
        (input_lengths, target_lengths),
        node.dtype(outDataType) if outDataType else log_probs.dtype,
    )
    wide = log_probs if dtype is log_probs.dtype else widened(log_probs)
    return cast(ops.ctc_loss(wide, targets, *lengths, blank, reduction.lower(), bool(zeroInfinity)), dtype)


@operator("ai.graphcore.CtcBeamSearchDecoder")
def _ctc_decoder(
    node: Node,
    log_probs: Tensor,
    lengths: Tensor,
    *,
    blank: int = 0,
    beam_width: int = 100,
    top_paths: int = 1,
) -> tuple[Tensor, ...]:
    scores, *paths = ops.ctc_beam_search_decoder(log_probs, lengths, blank, beam_width, top_paths)
    return scores, *(ops.cast(t, popxl.uint32) for t in paths)


@operator("ai.graphcore.LSTM", in_float32=True)
def _lstm(
    node: Node,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    state: Tensor | None = None,
    lengths: Tensor | None = None,
    *,
    outputFullSequence: int = 1,
) -> tuple[Tensor, Tensor]:
    if x.rank != 3 or weight.rank != 3:
        raise ValueError(
            f"its input and weights must have rank 3, but have the shapes {x.shape} and {weight.shape}"
        )
    (_, batch, width), size = x.shape, weight.shape[2]
    shapes = {
        "weights": (4, width + size, size),
        "biases": (4, size),
        "state": (2, batch, size),
        "lengths": (batch,),
    }
    for (name, shape), t in zip(shapes.items(), (weight, bias, state, lengths), strict=True):
        if t is not None and t.shape != shape:
            raise ValueError(f"its {name} must have the shape {shape}, not {t.shape}")

    def in_onnx_order(gates: Tensor) -> Tensor:
        forget, admit, candidate, output = ops.split(gates, 4)
        return ops.concat([admit, output, forget, candidate], -1)

    weights = ops.split(in_onnx_order(weight).transpose((0, 2, 1)), [width, size], 2)
    biases = None if bias is None else ops.pad(in_onnx_order(bias), [(0, 0), (0, 4 * size)])
    states = () if state is None else ops.split(state, 2)
    lengths = None if lengths is None else cast(lengths, popxl.int32)
    every, last, memory = standard("LSTM")(node, x, *weights, biases, lengths, *states)
    return picked(every, 1, 0) if outputFullSequence else picked(last, 0, 0), picked(memory, 0, 0)


def _checked_spans(
    node: Node, offsets: Tensor, lengths: Tensor, rows: int, longest: int
) -> tuple[Tensor, Tensor]:
    """Offsets and lengths as int32 vectors. A run stops at a sequence that is not within so many rows."""
    if offsets.rank != 1 or offsets.shape != lengths.shape:
        raise ValueError(
            f"offsets and lengths must be vectors of one size, but have the shapes {offsets.shape} and {lengths.shape}"
        )
    lengths = cast(in_range(node, lengths, longest + 1, what="a length"), popxl.int32)
    offsets = cast(in_range(node, keep_where(lengths, offsets), rows, what="an offset"), popxl.int32)
    advice = f"A sequence of {node.title} goes beyond the last row"
    return check_indices(offsets + lengths, rows + 1, what="an end", advice=advice) - lengths, lengths


def _placed(source: Tensor, starts: Tensor, target: Tensor, offsets: Tensor, lengths: Tensor) -> Tensor:
    """`target` with `lengths[i]` rows of `source`, from `starts[i]`, at `offsets[i]`. A later span wins."""
    if not lengths.nelms:
        return target
    rows = ops.arange(target.shape[0])
    steps = along(rows, 0, 2) - offsets
    is_inside = ops.greater_equal(steps, scalar(0, steps)) & ops.less(steps, lengths)
    spans = ops.max(ops.where(is_inside, ops.arange(lengths.nelms), scalar(-1, steps)), 1)
    moved = ops.gather(source, rows + ops.gather(starts - offsets, spans, zero_OOR=True), zero_OOR=True)
    is_written = along(ops.greater_equal(spans, scalar(0, spans)), 0, target.rank)
    return ops.where(is_written, moved.reshape(target.shape), target)


@operator("ai.graphcore.SequenceSlice")
def _sequence_slice(
    node: Node,
    source: Tensor,
    target: Tensor,
    counts: Tensor,
    starts: Tensor,
    offsets: Tensor,
    *,
    zeroUnused: int = 0,
) -> Tensor:
    if min(source.rank, target.rank) < 2 or math.prod(source.shape[1:]) != math.prod(target.shape[1:]):
        raise ValueError(
            f"its source and destination need rows of one size, but have the shapes {source.shape} and {target.shape}"
        )
    starts, _ = _checked_spans(node, starts, counts, source.shape[0], source.shape[0])
    spans = _checked_spans(node, offsets, counts, target.shape[0], target.shape[0])
    return _placed(source, starts, filled(target.shape, 0, target) if zeroUnused else target, *spans)


def _unpacked(node: Node, data: Tensor, offsets: Tensor, lengths: Tensor, longest: int) -> Tensor:
    """Each sequence, followed by zeros."""
    offsets, lengths = (
        along(t, 0, 2) for t in _checked_spans(node, offsets, lengths, data.shape[0], longest)
    )
    steps = ops.arange(longest)
    return ops.gather(
        data, ops.where(ops.less(steps, lengths), offsets + steps, scalar(-1, steps)), zero_OOR=True
    )


@operator("ai.graphcore.PackedDataBlock")
def _packed_data_block(
    node: Node,
    *inputs: Tensor,
    maxSequenceLengths: list[int],
    resultSize: int,
    callbackBatchSize: int,
    callback: Any,
) -> Tensor:
    if not maxSequenceLengths or len(inputs) != 3 * len(maxSequenceLengths) + 2:
        raise ValueError(
            f"it has {len(inputs)} inputs, but needs 3 for each of its {len(maxSequenceLengths)} maximum lengths, "
            "and then the result's offsets and lengths"
        )
    *packed, offsets, lengths = inputs
    triples = zip(packed[::3], packed[1::3], packed[2::3], maxSequenceLengths, strict=True)
    padded, count = [_unpacked(node, *each) for each in triples], lengths.nelms
    if any(t.shape[0] != count for t in padded):
        raise ValueError(
            f"its result has {count} sequences, but its inputs have {[t.shape[0] for t in padded]}"
        )
    if not 1 <= callbackBatchSize <= count or count % callbackBatchSize:
        raise ValueError(f"its callbackBatchSize, {callbackBatchSize}, does not divide its {count} sequences")
    if len(callback.output) != 1:
        raise ValueError(f"its callback must have one output, not {len(callback.output)}")
    batches = zip(*(ops.split(t, count // callbackBatchSize) for t in padded), strict=True)
    results = [node.tensor(node.scope.run(callback, batch)[0]) for batch in batches]
    if len(shape := results[0].shape) < 2 or shape[0] != callbackBatchSize:
        raise ValueError(f"its callback must give {callbackBatchSize} sequences, but gives the shape {shape}")
    rows = ops.concat(results).reshape((count * shape[1], *shape[2:]))
    spans = _checked_spans(node, offsets, lengths, resultSize, shape[1])
    return _placed(rows, ops.arange(count) * shape[1], filled((resultSize, *shape[2:]), 0, rows), *spans)
