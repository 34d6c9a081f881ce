"""Runs a step on arrays by name."""

from __future__ import annotations

import math
from typing import Any

from popxl.extending import DeviceInfo, plain_array
from popxl.utils import Array
from popxl_addons.named_tensors import NamedTensors
from popxl_addons.task_session import TaskSession
from popxl_addons.trainer.step import Step


class StepSession(TaskSession):
    """A `TaskSession` whose state is a step's weights, optimiser state and seed. Call it to run the step."""

    def __init__(self, step: Step, device_desc: str | DeviceInfo = "cpu", **options: Any) -> None:
        if not isinstance(step, Step):
            raise TypeError(f"a StepSession needs a Step, not {type(step).__name__}")
        self.step = step
        state = {"<optimizer>": step.optimizer and step.optimizer.state, "<random seed>": step.seed}
        tree = NamedTensors.from_dict(step.variables | {k: v for k, v in state.items() if v is not None})
        options.setdefault("warn_unused_slots", False)  # an output need not be returned for every micro-batch
        outputs = [output.stream for output in step.outputs.values()]
        super().__init__(step.inputs.values(), outputs, tree, ir=step.ir, device_desc=device_desc, **options)

    def __call__(self, /, *inputs: Any, **named: Any) -> dict[str, Array]:
        """Run the step on the model's inputs, in order or by name, and return its outputs by name.

        An input holds all of the run's micro-batches, in the order (iterations, accumulation, replicas). They are
        either joined along its first axis, or stacked on any axes in front.
        """
        streams, outputs = self.step.inputs, {} if self.step.plan.synthetic_data else self.step.outputs
        names = self.step.input_names
        given = dict(zip(names, inputs, strict=False), **named)
        if not streams.keys() <= given.keys() <= set(names) or len(inputs) + len(named) != len(given):
            raise TypeError(
                f"the step's inputs are {names}, but it was given {len(inputs)} in order and {list(named)}"
            )
        found = self.run({s: self._split(name, plain_array(given[name])) for name, s in streams.items()})
        return {
            name: found[output.stream].ravel()[: math.prod(output.shape)].reshape(output.shape)
            for name, output in outputs.items()
        }

    def weights(self) -> dict[str, Array]:
        """A copy of each weight's value, by name."""
        data = self.get_tensors_data(self.step.variables.values())
        return {name: data[variable].copy() for name, variable in self.step.variables.items()}

    def _split(self, name: str, array: Array) -> Array:
        shape = self.step.inputs[name].shape
        counts = self.step.plan.micro_batches, self.ir.instance_replication_factor
        count = math.prod(counts)
        joined = (count * shape[0], *shape[1:]) if shape else (count,)
        is_stacked = array.shape[array.ndim - len(shape) :] == shape and array.size == count * math.prod(
            shape
        )
        if array.shape != joined and not is_stacked:
            raise ValueError(
                f"a run takes {count} micro-batches of {name}, so its shape must be {joined} or "
                f"{(count, *shape)}, not {array.shape}"
            )
        return array.reshape((*(size for size in counts if size > 1), *shape))
