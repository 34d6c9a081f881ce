"""Gives a stage to each op of a micro-batch and of its backward pass, and clones the ops into the step."""

from __future__ import annotations

import math
from collections import ChainMap, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from itertools import takewhile

import popxl
from popxl import Op, Tensor, editing, ops
from popxl.errors import CoreError
from popxl.extending import add_n, counterpart, has_effects, recording
from popxl.tensor import Constant
from popxl_addons.trainer.micro_batch import CHECKPOINT_TAG, MicroBatch
from popxl_addons.trainer.plan import StepPlan
from popxl_addons.transforms.backprop import Backprop
from popxl_addons.transforms.recomputation import recompute_operands


class Stages:
    """Each op is in a stage, and each stage on one IPU.

    Attributes:
        ipus: The IPU of each stage.
        of_op: The stage of each op.
        backward: The ops of the backward pass, with those that it computes again.
        overlap: Whether this is a pipeline: values flow only to later stages, and backward ops have their own.
    """

    def __init__(self, batch: MicroBatch, plan: StepPlan) -> None:
        # No micro-batch may start before the last update is made.
        self.overlap = plan.pipelined and (plan.accumulation > 1 or plan.loss is None)
        self.of_op: dict[Op, int] = {}
        self.backward: set[Op] = set()
        marked = sorted({(op.stage, op.ipu) for op in batch.graph.ops if op.stage is not None})
        self.ipus = [ipu for _, ipu in marked]
        for op in batch.graph.ops:
            self.assign(op, self._next_on_ipu(op) if op.stage is None else marked.index((op.stage, op.ipu)))
        self.ipus = self.ipus or [0]
        if plan.stages is not None:
            if len(plan.stages) != len(self.ipus):
                raise CoreError(f"the plan has {len(plan.stages)} stages, but the model has {len(self.ipus)}")
            self.ipus = list(plan.stages)
        if plan.pipelined and len(self.ipus) == 1:
            raise CoreError(
                "a pipeline needs several stages, but the model has one. Spread it over IPUs first, with "
                "from_torch's `ipus`, popxl.ipu or popxl.transforms.auto_shard"
            )
        if self.overlap:
            self._keep_state_in_one_stage(batch)

    def first(self, t: Tensor) -> int:
        """The stage that makes a tensor or, for an input of the graph, the first that reads it."""
        if t.producer is not None:
            return self.of_op[t.producer]
        return min((self.of_op[op] for op in t.consumers), default=0)

    def mirror(self, stage: int) -> int:
        """The backward stage of a forward one. The last forward stage is its own."""
        return len(self.ipus) - 1 - stage if self.overlap else stage

    def soonest_beside(self, stage: int, t: Tensor) -> int:
        """In a pipeline, the first stage on this one's IPU in which a tensor is ready."""
        earlier = range(self.first(t), stage) if self.overlap and t.producer else ()
        return next((each for each in earlier if self.ipus[each] == self.ipus[stage]), stage)

    def assign(self, op: Op, stage: int) -> None:
        """Put an op in a stage or, in a pipeline, in a later one if its operands are not ready before."""
        self.of_op[op] = max(stage, self._ready(op)) if self.overlap else stage

    def move_ops(self, ipus: Sequence[int]) -> None:
        """Put each op on the IPU that this list gives for its stage."""
        moved: dict[int, list[Op]] = defaultdict(list)
        for op, stage in self.of_op.items():
            if op.ipu != ipus[stage]:
                moved[ipus[stage]].append(op)
        for ipu, group in moved.items():
            editing.set_ipu(group, ipu)

    def _ready(self, op: Op) -> int:
        return max((self.of_op[t.producer] for t in op.inputs if t.producer), default=0)

    def _next_on_ipu(self, op: Op) -> int:
        """The first stage on an op's IPU in which its operands are ready. It may be a new one."""
        if op.ipu not in self.ipus[(ready := self._ready(op)) :]:
            self.ipus.append(op.ipu)
        return self.ipus.index(op.ipu, ready)

    def _keep_state_in_one_stage(self, batch: MicroBatch) -> None:
        """Read each weight that changes in the stage that writes it, or a micro-batch would get an old value."""
        while late := {
            op: self.first(value)
            for name, value in batch.updates.items()
            for op in batch.weights[name].consumers
            if self.of_op[op] < self.first(value)
        }:
            for op, stage in list(self.of_op.items()):
                self.assign(op, late.get(op, stage))
        written = set(batch.graph.modified_inputs)
        for name, t in batch.weights.items():
            if t in written and len(used_in := sorted({self.of_op[op] for op in t.consumers})) > 1:
                raise CoreError(
                    f"{name} is overwritten, so the stages {used_in} of a pipeline cannot share it"
                )


def add_backward_pass(
    batch: MicroBatch,
    stages: Stages,
    loss: Tensor,
    wanted: Collection[Tensor],
    recompute: str | None,
    fetched: Iterable[Tensor],
) -> tuple[Tensor, dict[Tensor, Tensor]]:
    """Returns a new input of the graph for the loss's gradient, and the wanted gradients that the loss has.

    What comes from the `fetched` weights alone, such as a transpose, is recomputed, or it would stay on the chip.
    """
    # A gradient op goes on its forward op's IPU, which must therefore tell its stage.
    ipus = list(stages.ipus if len(set(stages.ipus)) == len(stages.ipus) else range(len(stages.ipus)))
    _check_unmoved(batch, stages, ipus)
    stages.move_ops(ipus)
    recomputed = _recomputed_ops(batch, stages, recompute, ops_reading_only(batch.graph, fetched))
    calls = (op for op in recomputed if op.family is editing.Family.CALL and recompute == "stage")
    sent = {
        t
        for op in calls
        for t in op.outputs
        if any(stages.of_op[user] != stages.of_op[op] for user in t.consumers)
    }
    with batch.graph, editing.unchecked_placement(), recording(batch.graph) as added:
        loss_gradient = popxl.graph_input(loss.shape, loss.dtype, "loss_gradient")
        floats = [t for t in wanted if t.dtype.is_floating_point]
        gradients = Backprop(floats, batch.gradient_graphs).reached_gradients(loss, loss_gradient)
        recompute_operands(list(added) if recomputed else [], recomputed, sent)
    if stages.overlap:
        stages.ipus += stages.ipus[-2::-1]
    for op in editing.in_order(added):
        stages.assign(op, stages.mirror(ipus.index(op.ipu)))
    stages.backward = set(added)
    return loss_gradient, gradients


def separate_terms(total: Tensor, stages: Stages, kept: set[Tensor]) -> list[Tensor]:
    """Undo the sum of a tied weight's gradients over a pipeline's stages, so that none waits in a stash for another.

    The `kept` tensors are needed whole. The terms join them.
    """
    op = total.producer
    if op and op.is_a(ops.add, add_n) and total not in kept and not total.consumers:
        terms = [t for t in dict.fromkeys(op.inputs) if t.producer and t.spec == total.spec]
        if len(terms) == len(op.inputs) and min(map(stages.first, terms)) < stages.of_op[op]:
            del stages.of_op[op]
            stages.backward.remove(op)
            editing.erase_ops(op)
            return [part for t in terms for part in separate_terms(t, stages, kept)]
    kept.add(total)
    return [total]


def ops_reading_only(graph: popxl.Graph, sources: Iterable[Tensor]) -> set[Op]:
    """The ops that depend on these tensors, and on nothing else but constants."""
    derived, found = set(sources), set()
    for op in graph.ops:
        if (read := [t for t in op.inputs if not isinstance(t, Constant)]) and derived.issuperset(read):
            found.add(op)
            derived.update(op.outputs)
    return found


def _check_unmoved(batch: MicroBatch, stages: Stages, ipus: list[int]) -> None:
    """A call that moves runs a copy of its graph, which has no hand-written gradient."""
    for op, stage in stages.of_op.items():
        below = (graph for callee in op.called_graphs for graph in editing.callees_first(callee))
        if op.ipu != ipus[stage] and any(graph in batch.gradient_graphs for graph in below):
            raise CoreError(
                f"the {op.kind} at {op.source} has a gradient graph of its own, so it cannot leave IPU {op.ipu}. "
                "Build the model with each stage on a different IPU, and leave the plan's `stages` out"
            )


def _recomputed_ops(batch: MicroBatch, stages: Stages, mode: str | None, also: set[Op]) -> set[Op]:
    forward = batch.graph.ops
    chosen = also | {
        op for op in forward if op.tag("recompute") or (mode == "norms" and op.family is editing.Family.NORM)
    }
    if mode in ("stage", "segments"):  # only what crosses from one segment to another is kept
        length = len(forward) if mode == "stage" else math.isqrt(len(forward))
        segments = {op: (stages.of_op[op], position // length) for position, op in enumerate(forward)}
        # The backward pass follows at once on what comes after a pipeline's last checkpoint, so that is kept.
        last = [op for op in forward if stages.overlap and stages.of_op[op] == len(stages.ipus) - 1]
        kept = set(
            takewhile(lambda op: not op.tag(CHECKPOINT_TAG), reversed(last)) if mode == "stage" else ()
        )
        chosen.update(
            op
            for op in set(forward) - kept
            if all(segments[user] == segments[op] for t in op.outputs for user in t.consumers)
            or (mode == "stage" and op.family is editing.Family.CALL)  # for the activations inside it
        )
    changing = editing.storage_of(t for op in forward for t in op.modified_inputs)
    changing.update(batch.weights[name] for name in batch.updates)
    return {
        op
        for op in chosen
        if not op.has_effect
        and not op.tag(CHECKPOINT_TAG)
        and not any(map(has_effects, op.called_graphs))
        and changing.isdisjoint(op.inputs)
    }


class StageWriter:
    """Adds a micro-batch's ops to the current graph, each tagged with its stage."""

    def __init__(self, stages: Stages) -> None:
        self._stages = stages
        self._values: dict[Tensor, Tensor] = {}
        self._readers: dict[Tensor, list[tuple[int, Callable[[Tensor], object]]]] = defaultdict(list)
        self._fetches: dict[Op, dict[Tensor, Callable[[], Tensor]]] = defaultdict(dict)

    @contextmanager
    def at(self, stage: int) -> Iterator[None]:
        """Put the block's ops in a stage, and on its IPU."""
        with popxl.ipu(self._stages.ipus[stage]), editing.tagging(editing.STAGE_TAG, stage):
            yield

    def bind(self, t: Tensor, value: Tensor) -> None:
        """Give one of the micro-batch's inputs its value."""
        self._values[t] = value

    def value(self, t: Tensor) -> Tensor:
        """What stands for one of the micro-batch's tensors."""
        return counterpart(t, self._values)

    def when_ready(self, t: Tensor, stage: int, reader: Callable[[Tensor], object]) -> None:
        """Have `write` call a function in a stage as soon as a tensor has its value, which can then be freed."""
        self._readers[t].append((stage, reader))

    def fetch_for(self, readers: Iterable[Op], t: Tensor, stage: int, fetch: Callable[[], Tensor]) -> None:
        """Have these ops read what a function returns in place of a tensor. It runs in a stage, before the first."""

        @cache
        def fetched() -> Tensor:
            with self.at(stage):
                return fetch()

        for op in readers:
            self._fetches[op][t] = fetched

    def write(self) -> None:
        """Add the micro-batch's ops."""
        for t in [t for t in self._readers if t.producer is None]:
            self._announce(t)
        for op in editing.in_order(self._stages.of_op):
            fetched = {t: fetch() for t, fetch in self._fetches.get(op, {}).items()}
            (clone,) = editing.clone_ops(op, ChainMap(fetched, self._values) if fetched else self._values)
            self._values.update(zip(op.outputs, clone.outputs, strict=True))
            clone.tags[editing.STAGE_TAG] = self._stages.of_op[op]
            for t in op.outputs:
                self._announce(t)

    def _announce(self, t: Tensor) -> None:
        for stage, reader in self._readers.pop(t, ()):
            with self.at(stage):
                reader(self.value(t))
