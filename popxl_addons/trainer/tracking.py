"""Counts the large elements of a backward pass's float16 gradients, for automatic loss scaling."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from functools import partial

import popxl
from popxl import Op, Tensor, editing, ops
from popxl.errors import CoreError
from popxl.tensor import Constant
from popxl_addons.optimizers.loss_scaling import AutomaticLossScaling, LargeGradients
from popxl_addons.trainer.micro_batch import MicroBatch
from popxl_addons.trainer.plan import StepPlan
from popxl_addons.trainer.stages import Stages, StageWriter

_PRODUCTS = (editing.Family.MATMUL, editing.Family.CONVOLUTION)
_COPIED_VIEWS = (
    ops.broadcast_to,
    ops.concat,
    ops.identity,
    ops.reshape,
    ops.slice,
    ops.squeeze,
    ops.transpose,
)


def _ops_after(t: Tensor) -> list[Op]:
    """In order, the ops that depend on a tensor. After the loss's gradient, that leaves out what is recomputed."""
    found, varying = [], {t}
    for op in t.graph.ops:
        if not varying.isdisjoint(op.inputs):
            found.append(op)
            varying.update(op.outputs)
    return found


def _of_all(backward: list[Op], results: Collection[Tensor]) -> list[Tensor]:
    """A view counts only if it spreads or passes on the loss's own gradient, which no other op has given."""
    found: list[Tensor] = []
    seen: set[Tensor] = set()
    for op in backward:
        if not (op.is_view or op.is_a(*_COPIED_VIEWS)):
            found += op.outputs
        elif seen.isdisjoint(op.inputs):
            if not (spread := [t for t in op.outputs if t.nelms > 1 or t in results]):
                continue
            found += spread
        seen.update(op.outputs)
    return found


def _of_products(backward: list[Op]) -> list[Tensor]:
    """A product that is computed in float32 counts where it is rounded, and one in a called graph at the call."""
    found: list[Tensor] = []
    wide: set[Tensor] = set()
    for op in backward:
        below = (each for g in op.called_graphs for graph in editing.callees_first(g) for each in graph.ops)
        is_product = any(each.family in _PRODUCTS for each in (op, *below))
        if is_product or all(t in wide or isinstance(t, Constant) for t in op.inputs):
            found += op.outputs
            wide.update(t for t in op.outputs if t.dtype is not popxl.float16)
    return found


class GradientTracker:
    """Does nothing unless the plan's `loss_scaling` is an `AutomaticLossScaling`.

    Attributes:
        named: The tensors whose gradients the backward pass must give.
    """

    def __init__(self, batch: MicroBatch, plan: StepPlan, stages: Stages, writer: StageWriter) -> None:
        self._rule = plan.loss_scaling if isinstance(plan.loss_scaling, AutomaticLossScaling) else None
        self._accumulation, self._stages, self._writer = plan.accumulation, stages, writer
        self._names = {batch.tensor(name): name for name in (self._rule.names if self._rule else ())}
        self._tracked: list[Tensor] = []
        self._counts: dict[
            int, Tensor
        ] = {}  # by stage, since the stages of a pipeline share nothing they write
        self.named = list(self._names)

    def choose(self, loss_gradient: Tensor, gradients: Mapping[Tensor, Tensor]) -> None:
        """Pick the gradients to track, once the backward pass is built."""
        if self._rule is None:
            return
        if unreached := [name for t, name in self._names.items() if t not in gradients]:
            raise CoreError(f"automatic loss scaling tracks {unreached[0]!r}, but no gradient reaches it")
        if self.named:
            found = [gradients[t] for t in self.named]
        elif self._rule.tracked == "products":
            found = _of_products(_ops_after(loss_gradient))
        else:
            found = _of_all(_ops_after(loss_gradient), set(gradients.values()))
        self._tracked = [t for t in found if t.dtype is popxl.float16 and t.nelms]
        if not self._tracked:
            raise CoreError(
                "automatic loss scaling has no float16 gradient to track. Turn it off, or track other tensors"
            )

    def start(self) -> None:
        """Add the counts of one batch, before its micro-batches are written."""
        for t in self._tracked:
            stage = self._stages.first(t)
            if stage not in self._counts:
                with popxl.ipu(self._stages.ipus[stage]):
                    self._counts[stage] = ops.init((), popxl.float32, "large_gradients")
            self._writer.when_ready(t, stage, partial(self._add_to, self._counts[stage]))

    def counted(self) -> LargeGradients | None:
        """What the batch's micro-batches have found, for the optimiser's `step`."""
        counts = [(count, self._stages.ipus[stage]) for stage, count in self._counts.items()]
        total = self._accumulation * sum(t.nelms for t in self._tracked)
        return LargeGradients(counts, total) if counts else None

    def _add_to(self, count: Tensor, gradient: Tensor) -> None:
        assert self._rule is not None
        ops.var_updates.accumulate_(count, self._rule.count_large(gradient))
