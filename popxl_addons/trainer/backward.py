"""Appends the backward pass to a micro-batch."""

from __future__ import annotations

import math
from collections.abc import Collection

import popxl
from popxl import Op, Tensor, editing
from popxl.errors import CoreError
from popxl.extending import has_effects, recording
from popxl_addons.trainer.micro_batch import MicroBatch
from popxl_addons.trainer.stages import Stages
from popxl_addons.transforms.backprop import Backprop
from popxl_addons.transforms.recomputation import recompute_operands


def add_backward_pass(
    batch: MicroBatch, stages: Stages, loss: Tensor, wanted: Collection[Tensor], recompute: str | None
) -> tuple[Tensor, dict[Tensor, Tensor]]:
    """Returns a new input of the graph for the loss's gradient, and the wanted gradients that the loss has."""
    # A gradient op goes on its forward op's IPU, which must therefore tell its stage.
    ipus = list(stages.ipus if len(set(stages.ipus)) == len(stages.ipus) else range(len(stages.ipus)))
    _check_unmoved(batch, stages, ipus)
    stages.move_ops(ipus)
    recomputed = _recomputed_ops(batch, stages, recompute)
    with batch.graph, editing.unchecked_placement(), recording(batch.graph) as added:
        loss_gradient = popxl.graph_input(loss.shape, loss.dtype, "loss_gradient")
        floats = [t for t in wanted if t.dtype.is_floating_point]
        gradients = Backprop(floats, batch.gradient_graphs).reached_gradients(loss, loss_gradient)
        recompute_operands(list(added) if recomputed else [], recomputed)
    if stages.overlap:
        stages.ipus += stages.ipus[-2::-1]
    for op in editing.in_order(added):
        stages.assign(op, stages.mirror(ipus.index(op.ipu)))
    return loss_gradient, gradients


def _check_unmoved(batch: MicroBatch, stages: Stages, ipus: list[int]) -> None:
    """A call that moves runs a copy of its graph, which has no hand-written gradient."""
    for op, stage in stages.of_op.items():
        below = (graph for callee in op.called_graphs for graph in editing.callees_first(callee))
        if op.ipu != ipus[stage] and any(graph in batch.gradient_graphs for graph in below):
            raise CoreError(
                f"the {op.kind} at {op.source} has a gradient graph of its own, so it cannot leave IPU {op.ipu}. "
                "Build the model with each stage on a different IPU, and leave the plan's `stages` out"
            )


def _recomputed_ops(batch: MicroBatch, stages: Stages, mode: str | None) -> set[Op]:
    forward = batch.graph.ops
    chosen = {
        op for op in forward if op.tag("recompute") or (mode == "norms" and op.family is editing.Family.NORM)
    }
    if mode in ("stage", "segments"):  # only what crosses from one segment to another is kept
        length = len(forward) if mode == "stage" else math.isqrt(len(forward))
        segments = {op: (stages.of_op[op], position // length) for position, op in enumerate(forward)}
        chosen.update(
            op
            for op in forward
            if all(segments[user] == segments[op] for t in op.outputs for user in t.consumers)
        )
    changing = editing.storage_of(t for op in forward for t in op.modified_inputs)
    changing.update(batch.weights[name] for name in batch.updates)
    return {
        op
        for op in chosen
        if not op.has_effect
        and not any(map(has_effects, op.called_graphs))
        and changing.isdisjoint(op.inputs)
    }
