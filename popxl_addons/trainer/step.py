"""Builds a step in the main graph: its streams and state, the loops around its micro-batch, and the update."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import nullcontext

import popxl
from popxl import HostToDeviceStream, Tensor, editing, ops
from popxl.errors import CoreError, GradientError
from popxl.extending import collector_paused, create_seed_variable, next_seed, recording
from popxl.importers import ImportedModel
from popxl.tensor import Variable
from popxl_addons._shared import accumulator_dtype_for
from popxl_addons.optimizers import Optimizer, Parameter, reduce_over_replicas
from popxl_addons.trainer.micro_batch import MicroBatch
from popxl_addons.trainer.outputs import OutputStream
from popxl_addons.trainer.plan import Output, StepPlan
from popxl_addons.trainer.stages import Stages, StageWriter, add_backward_pass
from popxl_addons.transforms.pipelining import pipeline_ops
from popxl_addons.transforms.repeat_graph import repeating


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
        outputs = plan.outputs_for(batch.results)
        self._check(outputs)
        self._stages = Stages(batch, plan)
        self._writer = StageWriter(self._stages)
        self.ir.num_host_transfers = plan.micro_batches
        replicas = self.ir.instance_replication_factor
        self.ir.replication_factor = plan.replicas or replicas
        try:
            if plan.loss is not None:
                self._differentiate(batch.tensor(plan.loss), outputs)
            self._stages.move_ops(self._stages.ipus)
            with self.ir.main_graph, popxl.in_sequence():
                self._declare(outputs)
                self._write_run()
        except Exception:
            self.ir.replication_factor = replicas  # a corrected plan must not inherit this one's
            raise
        finally:
            editing.erase_graph(batch.graph)

    def _check(self, outputs: Mapping[str, Output]) -> None:
        """What can be refused before anything changes."""
        batch, plan = self._batch, self.plan
        if any(op.called_graphs or op.has_effect for op in self.ir.main_graph.ops):
            raise CoreError(
                "the Ir's main graph holds a program already. Import or build the model in a new Ir"
            )
        if batch.graph not in self.ir.graphs:
            raise CoreError("an earlier Step has used this MicroBatch up. Make another")
        for name, output in outputs.items():
            if output.state_of is None:
                batch.tensor(output.gradient_of or name)
        if plan.loss is None and not outputs:
            raise CoreError("inference needs at least one output, or it would compute nothing")
        loss = None if plan.loss is None else batch.tensor(plan.loss)
        if loss is not None and (loss.nelms != 1 or not loss.dtype.is_floating_point):
            raise CoreError(
                f"the loss {plan.loss!r} must be a floating-point scalar, but is {loss.spec}. Take its mean or sum"
            )

    def _differentiate(self, loss: Tensor, outputs: Mapping[str, Output]) -> None:
        batch = self._batch
        weights = {name: t for name, t in batch.weights.items() if name not in batch.frozen}
        asked = {o.gradient_of: batch.tensor(o.gradient_of) for o in outputs.values() if o.gradient_of}
        self._loss_gradient, self._gradients = add_backward_pass(
            batch, self._stages, loss, [*weights.values(), *asked.values()], self.plan.recompute
        )
        for name, t in asked.items():
            if t not in self._gradients:
                raise GradientError(
                    f"no gradient of the loss reaches {name!r}, so it cannot be an output: it is unused, detached "
                    "or not floating-point"
                )
        self.trained = {name: self.variables[name] for name, t in weights.items() if t in self._gradients}

    def _declare(self, outputs: Mapping[str, Output]) -> None:
        """Make all that lasts from one micro-batch to the next."""
        plan, state = self.plan, {}
        if plan.optimizer is not None:
            self.optimizer = plan.optimizer(dict(self.trained))
            if not isinstance(self.optimizer, Optimizer):
                raise TypeError(
                    f"the plan's optimizer must return an addons Optimizer, not {self.optimizer!r}"
                )
            self.optimizer.set_precision(master_weights=plan.master_weights, loss_scaling=plan.loss_scaling)
            state = self.optimizer.state.to_dict()
        self._sources = {name: self._source(name, output, state) for name, output in outputs.items()}
        if self._batch.seed.consumers or plan.synthetic_data in ("normal", "uniform"):
            self.seed = create_seed_variable(plan.seed)
        self.outputs = {
            name: OutputStream(name, t.spec, outputs[name], self._stages.ipus[stage], plan)
            for name, (t, stage) in self._sources.items()
        }

    def _source(self, name: str, output: Output, state: Mapping[str, Tensor]) -> tuple[Tensor, int]:
        """An output's tensor, and the stage that has it."""
        if output.state_of is not None:
            weight, slot = output.state_of
            if (held := state.get(f"params.{weight}.{slot}")) is None:
                raise CoreError(
                    f"the output {name!r} is neither a tensor of the model nor state of this optimiser"
                )
            self._writer.bind(held, held)
            return held, self._update_stage(weight)
        t = self._batch.tensor(output.gradient_of or name)
        t = self._gradients[t] if output.gradient_of else t
        return t, self._stages.first(t)

    def _update_stage(self, weight: str) -> int:
        return self._stages.mirror(self._stages.first(self._batch.weights[weight]))

    def _write_run(self) -> None:
        plan, weights = self.plan, self._batch.weights
        if plan.loss is None:
            self._write_micro_batches(plan.device_iterations)
        else:
            with repeating(plan.device_iterations, "batch"):
                totals = {name: self._accumulator(name) for name in self.trained if plan.accumulation > 1}
                self._write_micro_batches(plan.accumulation)
                self._update(
                    totals or {n: self._writer.value(self._gradients[weights[n]]) for n in self.trained}
                )
        for output in self.outputs.values():
            output.finish()

    def _accumulator(self, name: str) -> Tensor:
        """Zeros that each micro-batch adds a weight's gradient to."""
        plan, weight, stage = self.plan, self._batch.weights[name], self._update_stage(name)
        dtype = accumulator_dtype_for(weight, plan.accumulator_dtype)
        with popxl.ipu(self._stages.ipus[stage]):
            total = ops.init(weight.shape, dtype, f"Accum___{self.variables[name].name}")
        factor = 1 / plan.accumulation if plan.reduction == "running_mean" else 1
        self._writer.when_ready(
            self._gradients[weight], stage, lambda g: ops.var_updates.accumulate_(total, g, factor)
        )
        return total

    def _update(self, gradients: Mapping[str, Tensor]) -> None:
        def average(parameters: Sequence[Parameter]) -> None:
            terms = self.plan.accumulation if self.plan.reduction == "mean" else 1
            for parameter in parameters if self.plan.reduction != "sum" else ():
                parameter.scale_grad(1 / (terms * parameter.layout.replica_grouping.group_size))

        if self.optimizer is not None and gradients:
            self.optimizer.step(gradients, hooks=[reduce_over_replicas("add"), average])

    def _write_micro_batches(self, count: int) -> None:
        batch, stages, writer = self._batch, self._stages, self._writer
        numbered = (
            nullcontext() if stages.overlap else editing.for_micro_batch(0, count > 1, is_scaffold=False)
        )
        with repeating(1 if stages.overlap else count, "micro_batch"), numbered:
            with editing.unchecked_placement(), recording(self.ir.main_graph) as added:
                self._bind_inputs()
                for name, (t, stage) in self._sources.items():
                    writer.when_ready(t, stage, self.outputs[name].record)
                writer.write()
                for name, t in batch.updates.items():
                    with writer.at(stages.first(batch.weights[name] if batch.weights[name].consumers else t)):
                        ops.var_updates.copy_var_update_(self.variables[name], writer.value(t))
            copies = popxl.transforms.insert_ipu_copies(added, stages.ipus if stages.overlap else None)
            if stages.overlap:
                pipeline_ops({op: op.stage for op in (*added, *copies) if op.stage is not None}, count)

    def _bind_inputs(self) -> None:
        batch, writer, mode = self._batch, self._writer, self.plan.synthetic_data
        for name, t in batch.weights.items():
            writer.bind(t, self.variables[name])
        if self.seed is not None:
            with writer.at(0):
                writer.bind(batch.seed, next_seed(self.seed)[0])
        if self.optimizer is not None and self._loss_gradient is not None:
            t, scale = self._loss_gradient, self.optimizer.loss_scaling
            with writer.at(self._stages.first(t)):
                scale = (
                    ops.cast(scale, t.dtype) if isinstance(scale, Tensor) else popxl.constant(scale, t.dtype)
                )
                writer.bind(t, scale.reshape(t.shape))
        returned = {t for t, _ in self._sources.values()}.union(batch.updates.values())
        for index, (name, t) in enumerate(batch.inputs.items()):
            if not t.consumers and t not in returned:
                continue
            with writer.at(self._stages.first(t)):
                if mode is None:
                    self.inputs[name] = popxl.h2d_stream(t.shape, t.dtype, name)
                    writer.bind(t, ops.host_load(self.inputs[name], name))
                elif mode == "zeros":
                    writer.bind(t, ops.init(t.shape, t.dtype, name))
                else:
                    writer.bind(t, _random_input(t, writer.value(batch.seed), index, mode))


def _random_input(like: Tensor, seed: Tensor, index: int, mode: str) -> Tensor:
    """Integers are 0 or 1, which are valid labels and indices."""
    modifier = popxl.constant(2**32 - 1 - index, popxl.uint32)  # a model's own count up from 0
    own = ops.create_random_seed(seed, modifier)
    if not like.dtype.is_floating_point:
        return ops.cast(ops.random_uniform(own, like.shape, 0, 1, popxl.int32), like.dtype)
    if mode == "normal":
        return ops.random_normal(own, like.shape, dtype=like.dtype)
    return ops.random_uniform(own, like.shape, -1, 1, like.dtype)
