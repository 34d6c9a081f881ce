"""Builds the Ir of a session: its variables and streams, and the loops around its micro-batch."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Mapping

import popxl
from popart.dataflow import DataFlow
from popart.enums import SyntheticDataMode
from popart.lowering.anchors import Anchor
from popart.lowering.loops import Loops
from popart.lowering.model import Objective, micro_batch
from popart.lowering.settings import Settings
from popart.lowering.stages import StageWriter
from popart.lowering.updates import Updates, accumulator_dtype, gradient_factors
from popart.optimizers import Optimizer
from popart.reserved import reservedGradientPrefix
from popart.tensor_info import InputShapeInfo
from popxl import HostToDeviceStream, Tensor, editing, ops
from popxl.errors import CoreError
from popxl.importers.onnx import OnnxModel, element_types
from popxl.tensor import Variable
from popxl_addons import pipeline_ops

_RANDOM_DATA = (SyntheticDataMode.RandomNormal, SyntheticDataMode.RandomUniform)


class Program:
    """What a session runs.

    Attributes:
        ir: The program.
        specs: The type of each tensor that it has, by id.
        inputs: The stream of each input that it reads.
        anchors: Its outputs, by id.
        variables: The weights and the optimiser's state, by id.
        seed: Each replica's random state, if anything is random.
    """

    def __init__(
        self,
        model: OnnxModel,
        shapes: InputShapeInfo,
        flow: DataFlow,
        objective: Objective | None,
        settings: Settings,
    ) -> None:
        self.ir, self._settings, self._loops = settings.new_ir(), settings, Loops()
        batch = self._batch = micro_batch(self.ir, model, shapes, flow.anchors(), objective, settings)
        self.specs, self._writer = batch.specs, StageWriter(batch)
        self.inputs: dict[str, HostToDeviceStream] = {}
        self.variables: dict[str, Variable] = {}
        self.seed: Variable | None = None
        self._loss_scaling: Variable | None = None
        self._gradients: dict[str, Tensor] = {}
        self._updates: Updates | None = None
        self._owners: dict[str, str] = {}  # the weight of each part of the state
        with self.ir.main_graph, popxl.in_sequence():
            self._declare_variables(model)
            if objective is not None:
                self._declare_updates(objective.optimizer)
            self.anchors = {name: self._anchor(name, flow) for name in flow.anchors()}
            self._write_run(objective)
            for anchor in self.anchors.values():
                anchor.finish()
        editing.erase_graph(batch.graph)

    def set_optimizer(self, session: popxl.Session, optimizer: Optimizer) -> None:
        """Send the hyperparameters that are not const."""
        if self._updates is not None:
            self._updates.set(session, optimizer)
        if self._loss_scaling is not None:
            session.write_variable_data(self._loss_scaling, optimizer.getLossScalingVal())

    def _declare_variables(self, model: OnnxModel) -> None:
        batch, settings = self._batch, self._settings
        for name, t in batch.weights.items():
            data = element_types.narrowed(model.read(model.initializers[name]), t.dtype)
            self.variables[name] = popxl.variable(data, t.dtype, name)
        if batch.seed.consumers or settings.options.syntheticDataMode in _RANDOM_DATA:
            seeds = popxl.create_seeds(
                0 if batch.has_own_seeds else time.time_ns(), replicas=settings.replicas
            )
            self.seed = popxl.variable(
                seeds, name="seed", replica_grouping=self.ir.replica_grouping(group_size=1)
            )

    def _declare_updates(self, optimizer: Optimizer) -> None:
        batch = self._batch
        if batch.loss_scaling is not None:
            self._loss_scaling = popxl.variable(optimizer.getLossScalingVal(), popxl.float32, "lossScaling")
        for name in self.variables:
            gradient = batch.results.get(reservedGradientPrefix() + name)
            if gradient is not None and name not in batch.statistics:
                self._gradients[name] = gradient
        if self._gradients:
            weights = {name: self.variables[name] for name in self._gradients}
            self._updates = Updates(optimizer, weights, self._settings)
            for name, (variable, owner) in self._updates.state.items():
                self.variables[name], self._owners[name], self.specs[name] = variable, owner, variable.spec

    def _update_stage(self, weight: str) -> int:
        return self._batch.mirror(self._batch.home(self._batch.weights[weight]))

    def _anchor_stage(self, name: str) -> int:
        if name in self._owners:
            return self._update_stage(self._owners[name])
        if name not in self._batch.results:
            raise CoreError(
                f"the anchor {name!r} is neither a tensor of the model nor state of this optimiser"
            )
        return self._batch.home(self._batch.results[name])

    def _anchor(self, name: str, flow: DataFlow) -> Anchor:
        ipu = self._batch.ipus[self._anchor_stage(name)]
        held = self.variables[name] if name in self._owners else self._batch.results[name]
        return Anchor(name, held.spec, self.specs[name].dtype, flow.art(name), ipu, self._settings)

    def _write_run(self, objective: Objective | None) -> None:
        settings, writer = self._settings, self._writer
        if objective is not None and settings.accumulation > 1:
            with self._loops.repeating(settings.batches, "batch"):
                totals = {name: self._accumulator(name, objective.optimizer) for name in self._gradients}
                self._write_micro_batches(
                    settings.accumulation, functools.partial(self._accumulate, totals), None
                )
                if self._updates is not None:
                    self._updates.step(totals, self._loops)
            return

        def update() -> None:
            stages = {name: self._update_stage(name) for name in self._gradients}
            gradients = {name: writer.value(t, stages[name]) for name, t in self._gradients.items()}
            if self._updates is not None:
                with writer.at(next(iter(stages.values()))):
                    self._updates.step(gradients, self._loops)

        self._write_micro_batches(settings.batches, None, update)

    def _accumulator(self, name: str, optimizer: Optimizer) -> Tensor:
        weight = self.variables[name]
        with popxl.ipu(self._batch.ipus[self._update_stage(name)]):
            return ops.init(weight.shape, accumulator_dtype(optimizer, weight), f"Accum___{name}")

    def _accumulate(self, totals: Mapping[str, Tensor], name: str) -> None:
        stage = self._update_stage(name)
        gradient = self._writer.value(self._gradients[name], stage)
        factor = gradient_factors(self._settings)[0]
        with self._writer.at(stage):
            ops.var_updates.accumulate_(self._loops.inside(totals[name]), gradient, factor)

    def _write_micro_batches(
        self, count: int, on_gradient: Callable[[str], None] | None, at_end: Callable[[], None] | None
    ) -> None:
        batch, writer = self._batch, self._writer
        with self._loops.repeating(1 if batch.is_pipelined else count, "micro_batch"):
            self._bind_variables()
            self._bind_inputs()
            for name in self.anchors:
                if name in self._owners:
                    self._record(name)
                else:
                    writer.when_ready(batch.results[name], functools.partial(self._record, name))
            if on_gradient is not None:
                for name, gradient in self._gradients.items():
                    writer.when_ready(gradient, functools.partial(on_gradient, name))
            writer.write()
            self._write_statistics()
            if at_end is not None:
                at_end()
            if batch.is_pipelined:
                pipeline_ops(writer.stages, count)

    def _bind_variables(self) -> None:
        batch, writer, inside = self._batch, self._writer, self._loops.inside
        results = set(batch.results.values())
        for name, t in batch.weights.items():
            if t.consumers or t in results:
                writer.bind(t, inside(self.variables[name]))
                if batch.is_pipelined and name not in batch.statistics:
                    writer.spread(t)
        if batch.loss_scaling is not None and self._loss_scaling is not None:
            writer.bind(batch.loss_scaling, inside(self._loss_scaling))

    def _bind_inputs(self) -> None:
        batch, writer, mode = self._batch, self._writer, self._settings.options.syntheticDataMode
        seed = None
        if self.seed is not None:
            with writer.at(0):
                seed, following = ops.split_random_seed(self._loops.inside(self.seed))
                ops.var_updates.copy_var_update_(self._loops.inside(self.seed), following)
            writer.bind(batch.seed, seed, stage=0)
        results = set(batch.results.values())
        for index, (name, t) in enumerate(batch.inputs.items()):
            if not t.consumers and t not in results:
                continue
            with writer.at(stage := batch.home(t)):
                if mode is SyntheticDataMode.Off:
                    self.inputs[name] = popxl.h2d_stream(t.shape, t.dtype, name)
                    value = ops.host_load(self.inputs[name], name)
                elif mode is SyntheticDataMode.Zeros:
                    value = ops.init(t.shape, t.dtype, name)
                else:
                    value = _random_input(t, writer.value(batch.seed, stage), index, mode)
            writer.bind(t, value)

    def _record(self, name: str) -> None:
        with self._writer.at(stage := self._anchor_stage(name)):
            if name in self._owners:
                value = self._loops.inside(self.variables[name])
            else:
                value = self._writer.value(self._batch.results[name], stage)
            self.anchors[name].record(value, self._loops)

    def _write_statistics(self) -> None:
        batch = self._batch
        for name, t in batch.statistics.items():
            if t.producer is not None:
                with self._writer.at(stage := batch.home(batch.weights[name])):
                    target = self._loops.inside(self.variables[name])
                    ops.var_updates.copy_var_update_(target, self._writer.value(t, stage))


def _random_input(like: Tensor, seed: Tensor, index: int, mode: SyntheticDataMode) -> Tensor:
    """Integers are 0 or 1, which are valid labels and indices."""
    modifier = popxl.constant(2**32 - 1 - index, popxl.uint32)  # the nodes' own count up from 0
    own = ops.create_random_seed(seed, modifier)
    if not like.dtype.is_floating_point:
        return ops.cast(ops.random_uniform(own, like.shape, 0, 1, popxl.int32), like.dtype)
    if mode is SyntheticDataMode.RandomNormal:
        return ops.random_normal(own, like.shape, dtype=like.dtype)
    return ops.random_uniform(own, like.shape, -1, 1, like.dtype)
