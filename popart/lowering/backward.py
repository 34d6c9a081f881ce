"""Appends the backward pass to a micro-batch."""

from __future__ import annotations

import math
from collections.abc import Collection

import popxl
from popart.enums import RecomputationType
from popart.lowering.micro_batch import MicroBatch
from popart.optimizers import OptimizerValue
from popart.reserved import reservedGradientPrefix
from popxl import Op, Tensor, editing, ops
from popxl.errors import CoreError, GradientError
from popxl.extending import has_effects


def _automatic_choice(batch: MicroBatch, mode: RecomputationType) -> set[Op]:
    forward_ops = batch.graph.ops
    if mode is RecomputationType.NormOnly:
        return {op for op in forward_ops if "norm" in op.kind and "random" not in op.kind}
    if mode is RecomputationType.NoRecompute or (
        mode is RecomputationType.Pipeline and not batch.is_pipelined
    ):
        return set()
    # Only what crosses from one segment to another is kept.
    by_stage = batch.is_pipelined and mode is not RecomputationType.Standard
    length = len(forward_ops) if by_stage else math.isqrt(len(forward_ops))
    segments = {op: (batch.stages[op], position // length) for position, op in enumerate(forward_ops)}
    return {
        op
        for op in forward_ops
        if all(segments[user] == segments[op] for t in op.outputs for user in t.consumers)
    }


class _Activations:
    """Gives the backward ops the forward tensors that they need, either as they are or computed again."""

    def __init__(self, batch: MicroBatch, mode: RecomputationType) -> None:
        chosen = _automatic_choice(batch, mode).union(
            op for op in batch.graph.ops if op.tags.get("recompute")
        )
        self._recomputable = {
            op for op in chosen if not op.has_effect and not any(map(has_effects, op.called_graphs))
        }
        self._batch, self._again = batch, dict[Tensor, Tensor]()

    def get(self, t: Tensor, stage: int) -> Tensor:
        """`t`, for the gradient of an op of this forward stage."""
        needed: dict[Op, None] = {}
        pending = [t]
        while pending:
            source = pending.pop()
            op = source.producer
            if op in self._recomputable and op not in needed and source not in self._again:
                assert op is not None
                if self._batch.stages[op] == stage:
                    needed[op] = None
                    pending += op.inputs
        editing.clone_ops(needed, self._again)
        return self._again[t] if t in self._again and self._batch.home(t) == stage else t


def _loss_gradient(batch: MicroBatch, loss: Tensor, scaling: OptimizerValue) -> Tensor:
    if scaling.const:
        return popxl.constant(scaling.value, loss.dtype).reshape(loss.shape)
    batch.loss_scaling = popxl.graph_input((), popxl.float32, "lossScaling")
    return ops.cast(batch.loss_scaling, loss.dtype).reshape(loss.shape)


def backward_pass(
    batch: MicroBatch,
    loss_id: str,
    anchored: Collection[str],
    scaling: OptimizerValue,
    mode: RecomputationType,
) -> None:
    """Add to the results the gradient of each weight that the loss depends on, and of the anchored tensors."""
    graph, loss, prefix = batch.graph, batch.results[loss_id], reservedGradientPrefix()
    if loss.nelms != 1 or not loss.dtype.is_floating_point:
        raise CoreError(
            f"the loss {loss_id!r} must be a floating-point scalar, but is {loss.spec}. Reduce it, for example with "
            "aiGraphcore.identityloss"
        )
    wanted = {name: t for name, t in batch.weights.items() if name not in batch.statistics}
    wanted.update((name, batch.results[name]) for name in anchored)
    wanted = {name: t for name, t in wanted.items() if t.dtype.is_floating_point}
    # A gradient op goes where its forward op is, so for now each stage is an IPU.
    batch.move_ops(list(range(len(batch.ipus))))
    if batch.is_pipelined:
        batch.ipus += batch.ipus[-2::-1]
    gradients = _gradients(batch, loss, list(dict.fromkeys(wanted.values())), scaling, mode) if wanted else {}
    for op in graph.ops:
        if op not in batch.stages:
            batch.assign(op, batch.mirror(op.ipu))
    for name, t in wanted.items():
        if t in gradients:
            batch.results[prefix + name], batch.specs[prefix + name] = gradients[t], t.spec
    for name in anchored:
        if prefix + name not in batch.results:
            raise GradientError(
                f"{prefix + name!r} is an anchor, but no gradient of the loss reaches {name!r}: it is unused, "
                "detached or not floating-point"
            )


def _gradients(
    batch: MicroBatch, loss: Tensor, wanted: list[Tensor], scaling: OptimizerValue, mode: RecomputationType
) -> dict[Tensor, Tensor]:
    info = popxl.transforms.autodiff(batch.graph, [loss], wanted, allow_unused=True)
    activations, (seed, *saved) = _Activations(batch, mode), info.graph.inputs
    originals = dict(zip(saved, info.inputs[1:], strict=True))
    with batch.graph:
        with popxl.ipu(batch.home(loss)):
            mapping = {seed: _loss_gradient(batch, loss, scaling)}
        for op in info.graph.ops:
            mapping.update((t, activations.get(originals[t], op.ipu)) for t in op.inputs if t in originals)
            editing.clone_ops(op, mapping)
    gradients = {t: mapping[gradient] for t, gradient in zip(info.outputs, info.graph.outputs, strict=True)}
    editing.erase_graph(info.graph)
    return gradients
