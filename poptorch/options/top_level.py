"""`Options`, which holds the other groups."""

from __future__ import annotations

import copy
import numbers
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import torch

from poptorch.enums import CommGroupType, ConnectionType, OutputMode, SyncPattern
from poptorch.errors import require
from poptorch.options import config_files, groups
from poptorch.options.base import OptionsDict, flag, typed
from poptorch.options.popart_keys import _PopartOptions
from poptorch.strategies import ExecutionStrategy, PipelinedExecution


def _period(mode: OutputMode | None, period: Any) -> int:
    if mode is not OutputMode.EveryN:
        return 1
    is_valid = isinstance(period, numbers.Integral) and int(period) > 0
    require(is_valid, f"OutputMode.EveryN needs a positive output_return_period, not {period!r}")
    return int(period)


def _strings(name: str, values: Any) -> list[str]:
    require(isinstance(values, list | tuple), f"{name} must be a list of strings, not {values!r}")
    return [typed(f"each of {name}", value, str) for value in values]


def _path(name: str, value: Any) -> Any:
    return typed(name, os.fspath(value) if isinstance(value, os.PathLike) else value, str)


class Options(OptionsDict):
    """How a model is compiled and run. Setters chain, and values read and assign as attributes.

    Giving the options to a model or a `DataLoader` freezes them. `clone()` makes a copy that can change.
    """

    _DEFAULTS: ClassVar = {
        "device_iterations": 1,
        "replication_factor": 1,
        "input_group_size": 1,
        "input_cgt": CommGroupType.Consecutive,
        "output_mode": OutputMode.Default,
        "output_return_period": 1,
        "broadcast_buffers": True,
        "auto_round_num_ipus": False,
        "connection_type": ConnectionType.Always,
        "sync_pattern": SyncPattern.Full,
        "log_dir": ".",
        "max_repeat_logs": 4,
        "anchored_tensors": {},
        "available_memory_proportion": {},
        "random_seed": int,
        "use_model": bool,
        "ipu_id": int,
        "ipu_version": int,
        "model_name": str,
    }
    _COUNTS = ("device_iterations", "replication_factor", "input_group_size", "output_return_period")

    def __init__(self) -> None:
        super().__init__()
        self._popart = _PopartOptions()
        self._jit = groups._JitOptions()
        self._precision = groups._PrecisionOptions(self._popart)
        self._training = groups._TrainingOptions(self._popart)
        self._distributed = groups._DistributedOptions()
        self._tensor_locations = groups._TensorLocationOptions()
        self._execution_strategy: ExecutionStrategy = PipelinedExecution()
        self._relax_optimizer_checks = False
        self._module_namescope_enabled = True
        self._show_compilation_progress_bar = True
        self._source_location_excludes: list[str] = []
        if folder := os.environ.get("POPTORCH_CACHE_DIR"):
            self.enableExecutableCaching(folder)
        if defaults := os.environ.get("POPTORCH_DEFAULT_OPTIONS"):
            try:
                self.from_json(defaults)
            except ValueError as error:
                raise ValueError(f"POPTORCH_DEFAULT_OPTIONS cannot be used: {error}") from error

    @property
    def Jit(self) -> groups._JitOptions:
        """Obsolete options."""
        return self._jit

    @property
    def Precision(self) -> groups._PrecisionOptions:
        """How floating-point arithmetic is done."""
        return self._precision

    @property
    def Training(self) -> groups._TrainingOptions:
        """How gradients are combined."""
        return self._training

    @property
    def Distributed(self) -> groups._DistributedOptions:
        """This process's place among those of a run."""
        return self._distributed

    @property
    def TensorLocations(self) -> groups._TensorLocationOptions:
        """Where tensors are kept."""
        return self._tensor_locations

    @property
    def _Popart(self) -> _PopartOptions:
        return self._popart

    @property
    def input_groups(self) -> int:
        """How many groups of this process's replicas get different data."""
        return self._input_groups(self.input_group_size)

    @property
    def micro_batches_per_call(self) -> int:
        """How many micro-batches each argument of a call holds."""
        return int(self.device_iterations * self._training.gradient_accumulation * self.input_groups)

    def _input_groups(self, size: int) -> int:
        if self.replication_factor % size:
            raise ValueError(
                f"the input group size, {size}, must divide the replication factor, {self.replication_factor}"
            )
        return int(self.replication_factor // size)

    def _checked(self, name: str, value: Any) -> Any:
        if name == "max_repeat_logs" and value is None:
            return None
        if name == "input_cgt" and value is CommGroupType.All:
            raise ValueError(
                "inputs cannot be grouped by CommGroupType.All: use Consecutive with all replicas"
            )
        return super()._checked(name, value)

    def deviceIterations(self, device_iterations: int) -> Options:
        """Set how many batches one call runs."""
        return self._store(device_iterations=device_iterations)

    def replicationFactor(self, replication_factor: int) -> Options:
        """Set how many copies of the model this process runs side by side."""
        return self._store(replication_factor=replication_factor)

    def inputReplicaGrouping(self, input_group_size: int, input_group_type: CommGroupType) -> Options:
        """Give the same data to each group of so many replicas. Set the replication factor first."""
        size = 1 if input_group_type is CommGroupType.NoGrouping else input_group_size
        self._input_groups(self._checked("input_group_size", size))
        return self._store(input_group_size=size, input_cgt=input_group_type)

    def broadcastBuffers(self, broadcast_buffers: bool = True) -> Options:
        """With False, each replica may write its own copy of a buffer."""
        return self._store(broadcast_buffers=broadcast_buffers)

    def outputMode(self, output_mode: OutputMode, output_return_period: int | None = None) -> Options:
        """Choose which micro-batches' results a call returns. Only `EveryN` has a period."""
        period = _period(output_mode, output_return_period)
        return self._store(output_mode=output_mode, output_return_period=period)

    def defaultOutputMode(self) -> bool:
        """Whether no output mode has been chosen."""
        return self.output_mode is OutputMode.Default

    def anchorTensor(
        self,
        short_name: str,
        long_name: str,
        output_mode: OutputMode | None = None,
        output_return_period: int = 1,
    ) -> Options:
        """Make `getAnchoredTensor(short_name)` return a tensor, batched by this mode or else the model's."""
        mode = OutputMode.Default if output_mode is None else typed("output_mode", output_mode, OutputMode)
        period = _period(mode, output_return_period)
        anchor = [typed("long_name", long_name, str), mode is OutputMode.Default, output_mode, period]
        return self._store(
            anchored_tensors={**self.anchored_tensors, typed("short_name", short_name, str): anchor}
        )

    def setExecutionStrategy(self, strategy: ExecutionStrategy) -> Options:
        """Choose how blocks become stages, and how those run."""
        require(isinstance(strategy, ExecutionStrategy), f"{strategy!r} is not an execution strategy")
        self._execution_strategy = strategy
        return self

    def autoRoundNumIPUs(self, auto_round_num_ipus: bool = True) -> Options:
        """Accept a number of IPUs that is not a power of two without a warning."""
        return self._store(auto_round_num_ipus=auto_round_num_ipus)

    def setAvailableMemoryProportion(self, available_memory_proportion: Mapping[str, float]) -> Options:
        """Set the share of each IPU's memory that a product may plan with, as in `{"IPU0": 0.3}`."""
        proportions = {}
        for key, share in typed("available_memory_proportion", available_memory_proportion, Mapping).items():
            require(re.fullmatch(r"IPU\d+", str(key)), f"an IPU must be named as in 'IPU0', not {key!r}")
            require(
                isinstance(share, numbers.Real), f"the proportion of {key} must be a number, not {share!r}"
            )
            proportions[int(key[3:])] = float(share)
        return self._store(available_memory_proportion=proportions)

    def randomSeed(self, random_seed: int) -> Options:
        """Seed the device, and also call `torch.manual_seed` now."""
        self._store(random_seed=random_seed)
        torch.manual_seed(random_seed)
        return self

    def useIpuModel(self, use_model: bool) -> Options:
        """Ask for the simulator or for hardware, whatever the environment says."""
        return self._store(use_model=use_model)

    def connectionType(self, connection_type: ConnectionType) -> Options:
        """With `Never`, a model is only compiled."""
        return self._store(connection_type=connection_type)

    def useOfflineIpuTarget(self, ipu_version: int = 2) -> Options:
        """Compile for IPUs of version 1, 2 or 21 without taking a device."""
        return self._store(connection_type=ConnectionType.Never, ipu_version=ipu_version)

    def enableSyntheticData(self, enabled: bool) -> Options:
        """Make the inputs on the device, from normal noise, and transfer nothing. Results are then zeros."""
        return self._store_popart(syntheticDataMode=2 * flag("enabled", enabled))

    def logCycleCount(self, log_cycle_count: bool) -> Options:
        """Allow `cycleCount()`."""
        return self._store_popart(instrumentWithHardwareCycleCounter=flag("log_cycle_count", log_cycle_count))

    def updatableNamedBuffers(self, buffers: Sequence[str]) -> Options:
        """Name the buffers that `copyNamedBuffersToDevice()` uploads."""
        return self._store_popart(updatableNamedBuffers=_strings("buffers", buffers))

    def relaxOptimizerAttributesChecks(self, relax: bool = True) -> Options:
        """Do not warn of attributes that an optimiser gains after wrapping."""
        self._relax_optimizer_checks = flag("relax", relax)
        return self

    def disableModuleNamescope(self) -> Options:
        """Leave the submodules' names out of the names of ops."""
        self._module_namescope_enabled = False
        return self

    def _store_popart(self, **values: Any) -> Options:
        self._popart._store(**values)
        return self

    # These steer Poplar or real hardware.

    def logDir(self, log_dir: str) -> Options:
        """Only stored."""
        return self._store(log_dir=_path("log_dir", log_dir))

    def maxRepeatLogs(self, max_lines: int | None) -> Options:
        """Only stored."""
        return self._store(max_repeat_logs=max_lines)

    def modelName(self, name: str) -> Options:
        """Only stored."""
        return self._store(model_name=name)

    def syncPattern(self, sync_pattern: SyncPattern) -> Options:
        """Only stored."""
        return self._store(sync_pattern=sync_pattern)

    def useIpuId(self, ipu_id: int) -> Options:
        """Only stored."""
        return self._store(ipu_id=ipu_id)

    def enableExecutableCaching(self, path: str | None) -> Options:
        """Only stored: nothing is written."""
        folder = {} if path is None else {"cachePath": _path("path", path)}
        return self._store_popart(enableEngineCaching=path is not None, **folder)

    def enableStableNorm(self, enabled: bool) -> Options:
        """Only stored: norms always use the stable form."""
        return self._store_popart(enableStableNorm=flag("enabled", enabled))

    def enableProfiling(self, profile_dir: str | None = None) -> Options:
        """Only stored. `executor.profile()` gives the IPU model's report."""
        folder = _path("profile_dir", profile_dir or ".")
        self._popart._merge("engineOptions", {"autoReport.all": "true", "autoReport.directory": folder})
        return self

    def showCompilationProgressBar(self, show: bool = True) -> Options:
        """Only stored."""
        self._show_compilation_progress_bar = flag("show", show)
        return self

    def sourceLocationExcludes(self, excludes: Sequence[str]) -> Options:
        """Only stored."""
        self._source_location_excludes = _strings("excludes", excludes)
        return self

    def appendToLocationExcludes(self, *excludes: str) -> Options:
        """Only stored."""
        return self.sourceLocationExcludes([*self._source_location_excludes, *excludes])

    def loadFromFile(self, filepath: str | os.PathLike[str]) -> Options:
        """Run each line of a file as a call on the options, as in `deviceIterations(4)`. It is run as Python."""
        config_files.apply_file(self, filepath)
        return self

    def from_json(self, string: str) -> Options:
        """Call setters, as in `{"Training.gradientAccumulation": 4, "outputMode": ["OutputMode.EveryN", 2]}`."""
        config_files.apply_json(self, string)
        return self

    def clone(self) -> Options:
        """A copy that is not frozen."""
        return copy.deepcopy(self)

    def toDict(self) -> dict[str, Any]:
        """A copy of the values of all groups."""
        merged = self._execution_strategy.backendOptions()
        for group in (*self._groups(), self):
            merged.update(copy.deepcopy(group._values))
        return merged

    def _shown(self) -> dict[str, Any]:
        members = {name: value for name, value in vars(self).items() if name not in ("_values", "_is_frozen")}
        return self._values | {name.lstrip("_"): value for name, value in members.items()}
