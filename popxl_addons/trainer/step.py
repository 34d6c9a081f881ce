"""Builds a step in the main graph: its streams and state, the loops around its micro-batch, and the update."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import NamedTuple

import popxl
from popxl import DeviceToHostStream, HostToDeviceStream, Tensor, TensorSpec, editing, ops
from popxl.errors import CoreError, GradientError
from popxl.extending import collector_paused, create_seed_variable, next_seed, recording
from popxl.importers import ImportedModel
from popxl.tensor import Variable
from popxl_addons._shared import abridged, accumulator_dtype_for
from popxl_addons.optimizers import Optimizer
from popxl_addons.optimizers.parameter import on_ipu
from popxl_addons.trainer.checks import check_plan
from popxl_addons.trainer.micro_batch import MicroBatch
from popxl_addons.trainer.offloading import fetch_weights, stash_activations, store_weights
from popxl_addons.trainer.outputs import OutputStream
from popxl_addons.trainer.plan import Output, StepPlan
from popxl_addons.trainer.stages import Stages, StageWriter, add_backward_pass, separate_terms
from popxl_addons.trainer.tracking import GradientTracker
from popxl_addons.trainer.update import Update
from popxl_addons.transforms.pipelining import pipeline_ops
from popxl_addons.transforms.repeat_graph import repeating


class _Source(NamedTuple):
    """Where an output comes from: a tensor of the micro-batch, or what `read` gives once that, if any, is ready."""

    spec: TensorSpec
    stage: int
    tensor: Tensor | None
    read: Callable[[], Tensor] | None = None


class Step:
    """Fills the main graph of a model's Ir with one run of a plan.

    Attributes:
        ir: The program.
        plan: The plan.
        input_names: The model's inputs, in order. With synthetic data there are none.
        inputs: The stream of each one that is read.
        outputs: The outputs, by name.
        variables: The weights.
        trained: Those that the optimiser updates.
        optimizer: What the plan made. Its `set` changes the learning rate, and its `state` has its variables.
        seed: Each replica's random state, if anything is random.
    """

    @collector_paused()
    def __init__(self, model: ImportedModel | MicroBatch, plan: StepPlan) -> None:
        if not isinstance(plan, StepPlan):
            raise TypeError(f"the plan must be a StepPlan, not {plan!r}")
        batch = self._batch = model if isinstance(model, MicroBatch) else MicroBatch.from_model(model)
        self.ir, self.plan, self.variables = batch.graph.ir, plan, batch.variables
        self.input_names = [] if plan.synthetic_data else list(batch.inputs)
        self.inputs: dict[str, HostToDeviceStream] = {}
        self.trained: dict[str, Variable] = {}
        self.optimizer: Optimizer | None = None
        self.seed: Variable | None = None
        self._loss_gradient: Tensor | None = None
        self._gradients: dict[Tensor, Tensor] = {}
        self._update: Update | None = None
        outputs = self._asked = plan.outputs_for(batch.results)
        check_plan(batch, plan)
        self._stages = Stages(batch, plan)
        self._writer = StageWriter(self._stages)
        self._tracker = GradientTracker(batch, plan, self._stages, self._writer)
        self.ir.num_host_transfers = plan.micro_batches
        replicas = self.ir.instance_replication_factor
        self.ir.replication_factor = plan.replicas or replicas
        try:
            with ExitStack() as undo:  # a corrected plan must not inherit this one's replicas and locations
                undo.callback(setattr, self.ir, "replication_factor", replicas)
                self._weights = store_weights(batch, plan.locations, undo)
                if plan.loss is not None:
                    self._differentiate(batch.tensor(plan.loss), outputs)
                self._stages.move_ops(self._stages.ipus)
                with self.ir.main_graph, popxl.in_sequence():
                    self._declare()
                    self._write_run()
                undo.pop_all()
        finally:
            editing.erase_graph(batch.graph)
        if plan.memory_proportions:
            editing.set_default_proportions(
                editing.callees_first(self.ir.main_graph), plan.memory_proportions
            )

    def _differentiate(self, loss: Tensor, outputs: Mapping[str, Output]) -> None:
        batch = self._batch
        weights = {name: t for name, t in batch.weights.items() if name not in batch.frozen}
        asked = {o.gradient_of: batch.tensor(o.gradient_of) for o in outputs.values() if o.gradient_of}
        wanted = [*weights.values(), *asked.values(), *self._tracker.named]
        fetched = [t for t, storage in self._weights.items() if not storage.is_at_hand]
        self._loss_gradient, self._gradients = add_backward_pass(
            batch, self._stages, loss, wanted, self.plan.recompute, fetched
        )
        for name, t in asked.items():
            if t not in self._gradients:
                raise GradientError(
                    f"no gradient of the loss reaches {name!r}, so it cannot be an output: it is unused, detached "
                    "or not floating-point"
                )
        self.trained = {name: self.variables[name] for name, t in weights.items() if t in self._gradients}
        uses = Counter(self._gradients[t] for t in wanted if t in self._gradients)
        kept = {t for t, count in uses.items() if count > 1 or not self._stages.overlap}
        self._terms = {
            name: separate_terms(self._gradients[weights[name]], self._stages, kept) for name in self.trained
        }
        self._tracker.choose(self._loss_gradient, self._gradients)

    def _declare(self) -> None:
        """Make all that lasts from one micro-batch to the next."""
        batch, plan, ipus = self._batch, self.plan, self._stages.ipus
        if plan.optimizer is not None:
            weights = {name: self._weights[batch.weights[name]] for name in self.trained}
            self._update = Update(plan, self.trained, weights)
            self.optimizer = self._update.optimizer
        self._sources = {name: self._source(name, output) for name, output in self._asked.items()}
        if batch.seed.consumers or plan.synthetic_data in ("normal", "uniform"):
            self.seed = create_seed_variable(plan.seed)
        self.outputs = {
            name: OutputStream(name, source.spec, self._asked[name], ipus[source.stage], plan)
            for name, source in self._sources.items()
        }
        returned = {source.tensor for source in self._sources.values()}.union(batch.updates.values())
        self._used = {name: t for name, t in batch.inputs.items() if t.consumers or t in returned}
        for name, t in () if plan.synthetic_data else self._used.items():
            self.inputs[name] = popxl.h2d_stream(t.shape, t.dtype, name)
        self._overlapped = self._overlapped_streams()
        self._overlaps = bool(self._overlapped) and plan.micro_batches > 1
        stash_activations(batch, plan.locations, self._stages, self._writer)

    def _overlapped_streams(self) -> list[HostToDeviceStream | DeviceToHostStream]:
        plan = self.plan
        if not plan.overlap_io and not self.ir.options.numIOTiles:
            return []
        inputs = (
            stream
            for name, stream in self.inputs.items()
            if plan.overlap_io or name in plan.overlapped_inputs
        )
        names = (
            name for name, o in self._asked.items() if (plan.overlap_io or o.overlap) and not o.after_update
        )
        return [*inputs, *(self.outputs[name].stream for name in names)]

    @contextmanager
    def _repeating(self, count: int, name: str, overlaps: bool) -> Iterator[None]:
        """A loop. One that overlaps its transfers is a pipeline of a single stage."""
        with nullcontext() if overlaps else repeating(count, name), recording(self.ir.main_graph) as added:
            yield
        if overlaps:
            pipeline_ops({op: 0 for op in added if not op.erased}, count, overlap_io=self._overlapped)

    def _source(self, name: str, output: Output) -> _Source:
        update = self._update
        if update is not None and output.state_of is not None:
            weight, slot = output.state_of
            if (storage := update.state.get(weight, {}).get(slot)) is None:
                raise CoreError(
                    f"the output {name!r} is neither a tensor of the model nor state of this optimiser"
                )
            spec = update.optimizer.state[f"params.{weight}.{slot}"].spec
            return _Source(spec, self._update_stage(weight), None, storage.read)
        t = self._batch.tensor(output.gradient_of or output.value_of or name)
        if update is not None and output.accumulated:
            trained = next((key for key in self.trained if self._batch.weights[key] is t), None)
            if trained is None:
                raise CoreError(
                    f"the output {name!r} needs the accumulator of {output.gradient_of!r}, but only these weights are "
                    f"trained: {abridged(self.trained)}"
                )
            if self.plan.accumulation > 1:
                spec = TensorSpec(t.shape, accumulator_dtype_for(t, self.plan.accumulator_dtype))
                stage = self._update_stage(trained)
                return _Source(spec, stage, self._gradients[t], partial(update.sum_so_far, trained))
        t = self._gradients[t] if output.gradient_of else t
        if t in self._weights:
            return _Source(t.spec, self._stages.first(t), None, self._weights[t].read)
        return _Source(t.spec, self._stages.first(t), t)

    def _update_stage(self, weight: str) -> int:
        return self._stages.mirror(self._stages.first(self._batch.weights[weight]))

    def _write_run(self) -> None:
        if self._update is None:
            self._write_micro_batches(self.plan.device_iterations)
        else:
            overlaps = self._overlaps and self.plan.accumulation == 1
            with self._repeating(self.plan.device_iterations, "batch", overlaps):
                self._write_batch(self._update)
        for output in self.outputs.values():
            output.finish()

    def _write_batch(self, update: Update) -> None:
        count, writer, ipus = self.plan.accumulation, self._writer, self._stages.ipus
        gradients = {name: self._gradients[self._batch.weights[name]] for name in self.trained}
        stages = {name: self._update_stage(name) for name in self.trained}
        watched = {self._sources[name].tensor for name, output in self._asked.items() if output.accumulated}
        for name, t in gradients.items() if count > 1 else ():
            with popxl.ipu(ipus[stages[name]]):
                update.clear(name, t in watched)
            for term in self._terms[name]:
                stage = stages[name] if term is t else self._stages.soonest_beside(stages[name], term)
                writer.when_ready(term, stage, partial(update.accumulate, name))
        self._tracker.start()
        self._write_micro_batches(count)
        if self.trained:
            given = {name: writer.value(t) for name, t in gradients.items() if count == 1}
            update.apply(
                given, {name: ipus[stage] for name, stage in stages.items()}, large=self._tracker.counted()
            )
        with repeating(count, "updated"):  # as every output, these have a value for each micro-batch
            for name, source in self._sources.items():
                if self._asked[name].after_update and source.read is not None:
                    with popxl.ipu(ipus[source.stage]):
                        self.outputs[name].record(on_ipu(source.read(), ipus[source.stage]))

    def _write_micro_batches(self, count: int) -> None:
        batch, stages, writer = self._batch, self._stages, self._writer
        is_plain = not stages.overlap and not self._overlaps  # a pipeline numbers its own micro-batches
        numbered = editing.for_micro_batch(0, count > 1, is_scaffold=False) if is_plain else nullcontext()
        loops = 1 if stages.overlap else count
        with self._repeating(loops, "micro_batch", self._overlaps and loops > 1), numbered:
            with editing.unchecked_placement(), recording(self.ir.main_graph) as added:
                self._bind_inputs()
                self._record_outputs()
                writer.write()
                for name, t in batch.updates.items():
                    with writer.at(stages.first(batch.weights[name] if batch.weights[name].consumers else t)):
                        self._weights[batch.weights[name]].write(writer.value(t))
            added = [op for op in added if not op.erased]
            copies = popxl.transforms.insert_ipu_copies(added, stages.ipus if stages.overlap else None)
            if stages.overlap:
                staged = {op: op.stage for op in (*added, *copies) if op.stage is not None}
                pipeline_ops(staged, count, self.plan.schedule, self._overlapped)

    def _record_outputs(self) -> None:
        for name, source in self._sources.items():
            record = partial(_record, self.outputs[name], source)
            if source.tensor is not None:
                self._writer.when_ready(source.tensor, source.stage, record)
            elif not self._asked[name].after_update:
                with self._writer.at(source.stage):
                    record()

    def _bind_inputs(self) -> None:
        batch, writer, mode = self._batch, self._writer, self.plan.synthetic_data
        fetch_weights(self._weights, self._stages, writer)
        if self.seed is not None:
            with writer.at(0):
                writer.bind(batch.seed, next_seed(self.seed)[0])
        if self.optimizer is not None and self._loss_gradient is not None:
            with writer.at(self._stages.first(self._loss_gradient)):
                writer.bind(self._loss_gradient, self.optimizer.loss_gradient(self._loss_gradient))
        for index, (name, t) in enumerate(batch.inputs.items()):
            if name not in self._used:
                continue
            with writer.at(self._stages.first(t)):
                if mode is None:
                    writer.bind(t, ops.host_load(self.inputs[name], name))
                elif mode == "zeros":
                    writer.bind(t, ops.init(t.shape, t.dtype, name))
                else:
                    writer.bind(t, _random_input(t, writer.value(batch.seed), index, mode))


def _record(output: OutputStream, source: _Source, *value: Tensor) -> None:
    output.record(source.read() if source.read else value[0])


def _random_input(like: Tensor, seed: Tensor, index: int, mode: str) -> Tensor:
    """Integers are 0 or 1, which are valid labels and indices."""
    modifier = popxl.constant(2**32 - 1 - index, popxl.uint32)  # a model's own count up from 0
    own = ops.create_random_seed(seed, modifier)
    if not like.dtype.is_floating_point:
        return ops.cast(ops.random_uniform(own, like.shape, 0, 1, popxl.int32), like.dtype)
    if mode == "normal":
        return ops.random_normal(own, like.shape, dtype=like.dtype)
    return ops.random_uniform(own, like.shape, -1, 1, like.dtype)
