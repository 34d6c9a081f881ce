"""The groups inside `Options`, and tensor locations."""

from __future__ import annotations

import os
from typing import Any, ClassVar

import torch

from poptorch._logging import logger
from poptorch.enums import MeanReductionStrategy, ReductionType
from poptorch.errors import require
from poptorch.options.base import OptionsDict, flag, typed
from poptorch.options.popart_keys import _PopartOptions


def _warn_obsolete(name: str) -> None:
    logger.warning("%s is obsolete, and has no effect", name)


class _JitOptions(OptionsDict):
    """What is left of the options for `torch.jit.trace`."""

    def traceModel(self, trace_model: bool) -> _JitOptions:
        """Obsolete. Only False is accepted."""
        self.checkIsFrozen()
        if trace_model:
            raise ValueError("Jit.traceModel(True) is not supported: models are never traced by torch.jit")
        _warn_obsolete("Jit.traceModel")
        return self


class _PrecisionOptions(OptionsDict):
    """How floating-point arithmetic is done. The values are kept in `_Popart.options`."""

    def __init__(self, popart_options: _PopartOptions) -> None:
        super().__init__()
        self._popart = popart_options

    def enableFloatingPointExceptions(self, enabled: bool) -> _PrecisionOptions:
        """Make a call fail at a division by zero, an overflow or an invalid operation."""
        self._popart.set("enableFloatingPointChecks", flag("enabled", enabled))
        return self

    def enableStochasticRounding(self, enabled: bool) -> _PrecisionOptions:
        """Round float16 results up or down at random, so that they are right on average."""
        self._popart.set("enableStochasticRounding", flag("enabled", enabled))
        return self

    def setPartialsType(self, dtype: torch.dtype) -> _PrecisionOptions:
        """Choose what products and convolutions accumulate in: `torch.float`, the default, or `torch.half`."""
        if dtype not in (torch.float, torch.half):
            raise ValueError(f"the partials type must be torch.float or torch.half, not {dtype!r}")
        name = "half" if dtype == torch.half else "float"
        self._popart.set("partialsTypeMatMuls", name)._merge("convolutionOptions", {"partialsType": name})
        return self

    def halfFloatCasting(self, half_float_casting: object) -> _PrecisionOptions:
        """Obsolete: mixed floats promote as in PyTorch."""
        self.checkIsFrozen()
        _warn_obsolete("Precision.halfFloatCasting")
        return self

    def runningStatisticsAlwaysFloat(self, value: bool) -> _PrecisionOptions:
        """Obsolete: running statistics keep their own dtype."""
        self.checkIsFrozen()
        _warn_obsolete("Precision.runningStatisticsAlwaysFloat")
        return self


class _TrainingOptions(OptionsDict):
    """How gradients are combined."""

    _DEFAULTS: ClassVar = {
        "gradient_accumulation": 1,
        "accumulation_and_replication_reduction_type": ReductionType.Mean,
        "meanAccumulationAndReplicationReductionStrategy": MeanReductionStrategy.Post,
    }
    _COUNTS = ("gradient_accumulation",)

    def __init__(self, popart_options: _PopartOptions) -> None:
        super().__init__()
        self._popart = popart_options

    def _checked(self, name: str, value: Any) -> Any:
        is_reduction = value is ReductionType.Mean or value is ReductionType.Sum
        if name == "accumulation_and_replication_reduction_type" and not is_reduction:
            raise ValueError(f"the reduction must be poptorch.ReductionType.Mean or Sum, not {value!r}")
        return super()._checked(name, value)

    def gradientAccumulation(self, gradient_accumulation: int) -> _TrainingOptions:
        """Set how many micro-batches each replica handles for one update."""
        return self._store(gradient_accumulation=gradient_accumulation)

    def accumulationAndReplicationReductionType(self, reduction_type: ReductionType) -> _TrainingOptions:
        """Choose between the mean, which is the default, and the sum of an update's gradients."""
        return self._store(accumulation_and_replication_reduction_type=reduction_type)

    def setMeanAccumulationAndReplicationReductionStrategy(
        self, mean_reduction_strategy: MeanReductionStrategy
    ) -> _TrainingOptions:
        """Choose when a mean divides."""
        return self._store(meanAccumulationAndReplicationReductionStrategy=mean_reduction_strategy)

    def setAutomaticLossScaling(self, enabled: bool) -> _TrainingOptions:
        """Adjust the loss scale after each update, to keep float16 gradients finite."""
        self._popart.set("automaticLossScalingSettings.enabled", flag("enabled", enabled))
        return self

    def setConvolutionDithering(self, enabled: bool) -> _TrainingOptions:
        """Only stored: it spreads convolutions over real tiles."""
        self._popart._merge(
            "convolutionOptions", {"enableConvDithering": str(flag("enabled", enabled)).lower()}
        )
        return self


class _DistributedOptions(OptionsDict):
    """This process's place among those of a run. It starts from Open MPI's environment variables."""

    _DEFAULTS: ClassVar = {"num_distributed_processes": 1, "distributed_process_id": 0}
    _COUNTS = ("num_distributed_processes",)

    def __init__(self) -> None:
        super().__init__()
        self._read_environment()

    def _read_environment(self) -> None:
        self.setEnvVarNames("OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK")

    def disable(self) -> _DistributedOptions:
        """Run as the only process, whatever the environment says."""
        return self.configureProcessId(0, 1)

    def setEnvVarNames(self, var_num_processes: str, var_process_id: str) -> _DistributedOptions:
        """Read the number of processes, and this one's number, from these variables."""
        process, count = os.environ.get(var_process_id) or "0", os.environ.get(var_num_processes) or "1"
        if not (process + count).isdecimal():
            raise ValueError(
                f"{var_num_processes} and {var_process_id} must be whole numbers, not {count!r} and {process!r}"
            )
        return self.configureProcessId(int(process), int(count))

    def configureProcessId(self, process_id: int, num_processes: int) -> _DistributedOptions:
        """Give this process's number, from 0, and the number of processes."""
        if not 0 <= typed("process_id", process_id, int) < typed("num_processes", num_processes, int):
            raise ValueError(f"there is no process {process_id} among {num_processes}, which count from 0")
        return self._store(distributed_process_id=process_id, num_distributed_processes=num_processes)

    @property
    def processId(self) -> int:
        """This process's number."""
        return int(self.distributed_process_id)

    @property
    def numProcesses(self) -> int:
        """The number of processes."""
        return int(self.num_distributed_processes)


class TensorLocationSettings(OptionsDict):
    """Where one kind of tensor is kept. It changes the IPU model's estimate, and no result."""

    _DEFAULTS: ClassVar = {
        "onChip": 1,
        "useReplicatedTensorSharding": 0,
        "useIOTilesToLoad": 0,
        "useIOTilesToStore": 0,
        "minElementsForOffChip": 2,
        "minElementsForReplicatedTensorSharding": 8192,
    }

    def _checked(self, name: str, value: Any) -> Any:
        value = super()._checked(name, value if name.startswith("min") else int(flag(name, value)))
        require(value >= 0, f"{name} cannot be negative, but is {value}")
        return value

    def minElementsForOffChip(self, min_elements: int) -> TensorLocationSettings:
        """Keep tensors with fewer elements on the chip."""
        return self._store(minElementsForOffChip=min_elements)

    def minElementsForReplicatedTensorSharding(self, min_elements: int) -> TensorLocationSettings:
        """Keep tensors with fewer elements whole."""
        return self._store(minElementsForReplicatedTensorSharding=min_elements)

    def useOnChipStorage(self, use: bool = True) -> TensorLocationSettings:
        """Keep the tensors on the chip, or else in streaming memory."""
        return self._store(onChip=use)

    def useReplicatedTensorSharding(self, use: bool = True) -> TensorLocationSettings:
        """Give each replica a shard of each tensor."""
        return self._store(useReplicatedTensorSharding=use)

    def useIOTilesToLoad(self, use: bool = True) -> TensorLocationSettings:
        """Load the tensors through the IO tiles."""
        return self._store(useIOTilesToLoad=use)

    def useIOTilesToStore(self, use: bool = True) -> TensorLocationSettings:
        """Keep the tensors on the IO tiles."""
        return self._store(useIOTilesToStore=use)

    def toDict(self) -> dict[str, int]:
        """A copy of the settings."""
        return dict(self._values)


class _TensorLocationOptions(OptionsDict):
    """Where each kind of tensor is kept. A location exists once it is set, as a dict."""

    _DEFAULTS: ClassVar = {
        "numIOTiles": int,
        **{f"location_{kind}": dict for kind in ("activation", "weight", "optimizer", "accumulator")},
    }

    def _locate(self, kind: str, location: TensorLocationSettings) -> _TensorLocationOptions:
        return self._store(
            **{f"location_{kind}": typed("location", location, TensorLocationSettings).toDict()}
        )

    def numIOTiles(self, num_tiles: int) -> _TensorLocationOptions:
        """Set aside an even number of each IPU's tiles, from 32 to 192, for transfers."""
        is_valid = typed("num_tiles", num_tiles, int) in range(32, 193, 2)
        require(is_valid, f"numIOTiles must be an even number from 32 to 192, not {num_tiles}")
        return self._store(numIOTiles=num_tiles)

    def setActivationLocation(self, location: TensorLocationSettings) -> _TensorLocationOptions:
        """Say where values wait for the backward pass."""
        return self._locate("activation", location)

    def setWeightLocation(self, location: TensorLocationSettings) -> _TensorLocationOptions:
        """Say where weights are kept."""
        return self._locate("weight", location)

    def setOptimizerLocation(self, location: TensorLocationSettings) -> _TensorLocationOptions:
        """Say where the optimiser's state is kept."""
        return self._locate("optimizer", location)

    def setAccumulatorLocation(self, location: TensorLocationSettings) -> _TensorLocationOptions:
        """Say where accumulated gradients are kept."""
        return self._locate("accumulator", location)
