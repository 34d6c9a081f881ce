"""What a step is to do, whatever the model."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field

import popxl
from popxl.extending import as_int, as_ipu
from popxl.tensor import Variable
from popxl_addons._shared import checked_dtype
from popxl_addons.optimizers import Optimizer
from popxl_addons.optimizers.loss_scaling import LossScaling, checked_loss_scaling
from popxl_addons.trainer.locations import Locations
from popxl_addons.transforms._schedules import SCHEDULES


def _check_choice(name: str, value: object, *choices: object) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")


def _check_count(name: str, value: int) -> None:
    if as_int(value, name) < 1:
        raise ValueError(f"{name} must be at least 1, not {value}")


@dataclass(frozen=True)
class Output:
    """What a run returns under one name. By default that is the model's result, input or weight of that name.

    Attributes:
        mode: The values of `"all"` micro-batches, the `"final"` one, or their `"sum"`.
        every: With `"all"`, return only each so-manyth micro-batch. It must divide the device iterations.
        gradient_of: Return the gradient of this tensor instead, for one micro-batch and with loss scaling.
        state_of: Return part of the optimiser's state instead: a weight's name, and a slot such as `"velocity"`.
        value_of: Return this result, input or weight instead.
        accumulated: With `gradient_of` a weight, return the replica's sum of them over the batch so far.
        after_update: Return a weight or state as the batch's update left it, and not as the micro-batch found it.
        overlap: Send each micro-batch's value through the IO tiles, while the next micro-batch is computed.
    """

    mode: str = "all"
    every: int = 1
    gradient_of: str | None = None
    state_of: tuple[str, str] | None = None
    value_of: str | None = None
    accumulated: bool = False
    after_update: bool = False
    overlap: bool = False

    def __post_init__(self) -> None:
        _check_choice("an output's mode", self.mode, "all", "final", "sum")
        _check_count("every", self.every)
        if self.every > 1 and self.mode != "all":
            raise ValueError(f"every={self.every} needs the mode 'all', not {self.mode!r}")
        if self.gradient_of is not None and self.state_of is not None:
            raise ValueError("an output takes gradient_of or state_of, but not both")
        if self.value_of is not None and (self.gradient_of or self.state_of):
            raise ValueError("an output with value_of takes neither gradient_of nor state_of")
        if self.accumulated and self.gradient_of is None:
            raise ValueError("only a gradient is accumulated, so name a weight in gradient_of")
        if self.after_update and self.gradient_of is not None:
            raise ValueError("after_update is for a weight or the optimiser's state, not for a gradient")
        if self.state_of is not None and (isinstance(self.state_of, str) or len(self.state_of) != 2):
            raise TypeError(f"state_of must be a weight's name and a slot, not {self.state_of!r}")


@dataclass(frozen=True, kw_only=True)
class StepPlan:
    """How one run goes through its micro-batches. With a loss and an optimiser it trains.

    Attributes:
        loss: The name of the scalar result to minimise.
        optimizer: Makes the optimiser from the trained variables by name, as in `lambda w: SGD(w, lr=0.1)`.
        device_iterations: The batches in one run. In training, each ends with an update.
        accumulation: The micro-batches in a batch, on each replica.
        replicas: The replicas in this process, by default the Ir's.
        stages: Another IPU for each of the model's stages.
        pipelined: Whether the stages work on different micro-batches at once. No weight is ever stale.
        schedule: The pipeline's: `"grouped"`, `"interleaved"` with about half the stashes, or `"sequential"`.
        recompute: What the backward pass computes again, besides the ops that are tagged `"recompute"`: each
            `"stage"`, `"segments"` of about √n ops, or just the `"norms"`.
        reduction: The `"mean"` or `"sum"` of the gradients over accumulation and replicas. `"running_mean"`
            divides each gradient before it is added, so that a narrow accumulator does not overflow.
        mean_over: The replicas that a mean divides by: the `"group"` that shares the weight, or `"all"`.
        accumulator_dtype: What gradients are added up in. None means each weight's dtype, and float64 stays.
        master_weights: Replaces the optimiser's: whether 16-bit weights are updated through float32 copies.
        loss_scaling: Replaces the optimiser's: a number, `"dynamic"` or a `DynamicLossScaling`. An
            `AutomaticLossScaling` multiplies it instead.
        outputs: Names, or a dict that gives each a mode or an `Output`. The default is all of the model's results.
        seed: Where the model's random numbers start. Each replica and micro-batch draws its own.
        synthetic_data: `"zeros"`, `"normal"` or `"uniform"` makes up the inputs, and nothing is transferred.
        locations: Which tensors are kept off the chip, in shards or on the IO tiles.
        overlap_io: Whether each micro-batch's inputs and outputs go through the IO tiles, during compute. If the Ir
            has no IO tiles, this sets some aside, unless the transfers are too short to repay them.
        overlapped_inputs: Without `overlap_io`, the inputs that do so, if there are IO tiles.
        memory_proportions: By IPU, the `available_memory_proportion` of the ops that have none of their own.
    """

    loss: str | None = None
    optimizer: Callable[[dict[str, Variable]], Optimizer] | None = None
    device_iterations: int = 1
    accumulation: int = 1
    replicas: int | None = None
    stages: Sequence[int] | None = None
    pipelined: bool = False
    schedule: str = "grouped"
    recompute: str | None = None
    reduction: str = "mean"
    mean_over: str = "group"
    accumulator_dtype: popxl.dtype | None = popxl.float32
    master_weights: bool | None = None
    loss_scaling: LossScaling | None = None
    outputs: Mapping[str, str | Output] | Collection[str] | None = None
    seed: int = 0
    synthetic_data: str | None = None
    locations: Locations = field(default_factory=Locations)
    overlap_io: bool = False
    overlapped_inputs: Collection[str] = ()
    memory_proportions: Mapping[int, float] = field(default_factory=dict)

    def __post_init__(self) -> None:
        _check_count("device_iterations", self.device_iterations)
        _check_count("accumulation", self.accumulation)
        _check_count("replicas", 1 if self.replicas is None else self.replicas)
        _check_choice("pipelined", self.pipelined, False, True)
        _check_choice("schedule", self.schedule, *SCHEDULES)
        if self.schedule == "interleaved" and not self.pipelined:
            raise ValueError("only a pipeline can be interleaved, so add pipelined=True")
        _check_choice("recompute", self.recompute, None, "stage", "segments", "norms")
        _check_choice("reduction", self.reduction, "mean", "sum", "running_mean")
        _check_choice("mean_over", self.mean_over, "group", "all")
        _check_choice("synthetic_data", self.synthetic_data, None, "zeros", "normal", "uniform")
        popxl.create_seeds(self.seed)  # checks it
        if self.accumulator_dtype is not None:
            checked_dtype("accumulator_dtype", self.accumulator_dtype)
        _check_choice("master_weights", self.master_weights, None, False, True)
        if self.loss_scaling is not None:
            checked_loss_scaling(self.loss_scaling)
        if not isinstance(self.stages, Sequence | None):
            raise TypeError(f"stages must list the IPU of each stage, as in [0, 1], not {self.stages!r}")
        for ipu in self.stages or ():
            as_ipu(ipu)
        if self.optimizer is not None and not callable(self.optimizer):
            raise TypeError(
                f"optimizer must be a function such as `lambda w: SGD(w, 0.1)`, not {self.optimizer}"
            )
        if (self.loss is None) != (self.optimizer is None):
            raise ValueError("a plan needs both a loss and an optimizer to train, and neither for inference")
        if self.loss is None and self.accumulation > 1:
            raise ValueError("accumulation is for training only. Inference has device_iterations")
        if self.loss is None and (self.master_weights or self.loss_scaling is not None):
            raise ValueError("master_weights and loss_scaling are for training, but the plan has no loss")
        self._check_memory_and_transfers()
        for name, output in self.outputs_for(()).items():
            if self.device_iterations % output.every:
                raise ValueError(
                    f"every={output.every} of {name!r} must divide device_iterations, {self.device_iterations}"
                )
            if self.loss is None and (output.gradient_of or output.state_of or output.after_update):
                raise ValueError(f"the output {name!r} exists only in training, but the plan has no loss")

    def _check_memory_and_transfers(self) -> None:
        if not isinstance(self.locations, Locations):
            raise TypeError(f"locations must be a Locations, not {self.locations!r}")
        if isinstance(self.overlapped_inputs, str):
            raise TypeError(f"overlapped_inputs must list names: use [{self.overlapped_inputs!r}]")
        _check_choice("overlap_io", self.overlap_io, False, True)
        if not isinstance(self.memory_proportions, Mapping):
            raise TypeError(f"memory_proportions must be a dict by IPU, not {self.memory_proportions!r}")
        for ipu, proportion in self.memory_proportions.items():
            if not 0 <= proportion <= 1:
                raise ValueError(f"the proportion of IPU {as_ipu(ipu)} must be from 0 to 1, not {proportion}")

    @property
    def micro_batches(self) -> int:
        """How many each replica handles in a run."""
        return self.device_iterations * self.accumulation

    def outputs_for(self, results: Collection[str]) -> dict[str, Output]:
        """What a model with these results returns, by name."""
        given = list(results) if self.outputs is None else self.outputs
        if isinstance(given, str):
            raise TypeError(f"outputs must be a list of names or a dict: use [{given!r}]")
        modes = given if isinstance(given, Mapping) else dict.fromkeys(given, "all")
        return {name: mode if isinstance(mode, Output) else Output(mode) for name, mode in modes.items()}
