"""Checks a session's options against each other and against its device."""

from __future__ import annotations

import copy
import dataclasses
from typing import Any, NamedTuple

import popxl
from popart.enums import MeanReductionStrategy, RecomputationType, ReductionType, SyntheticDataMode
from popart.option_groups import TensorLocation
from popart.options import SessionOptions
from popart.variable_settings import VariableSettings
from popxl import extending
from popxl.errors import CoreError
from popxl.extending import DeviceInfo, VirtualGraphMode
from popxl_addons.optimizers import Location

_SYNTHETIC_DATA = {
    SyntheticDataMode.Zeros: "zeros",
    SyntheticDataMode.RandomNormal: "normal",
    SyntheticDataMode.RandomUniform: "uniform",
}


def trainer_location(
    location: TensorLocation, replicas: int, min_elements_off_chip: int = 0, min_elements_sharded: int = 0
) -> Location:
    """A location in the trainer's terms, for so many replicas in all."""
    is_sharded = location.replicatedTensorSharding is popxl.ReplicatedTensorSharding.On
    return Location(
        off_chip=location.storage is popxl.TensorStorage.OffChip,
        sharded=is_sharded,
        shard_over=len(VariableSettings(location.shardingDomain).groups(replicas)[0]) if is_sharded else None,
        load_on_io_tiles=location.loadTileSet is popxl.TileSet.IO,
        store_on_io_tiles=location.storageTileSet is popxl.TileSet.IO,
        min_elements_off_chip=min_elements_off_chip,
        min_elements_sharded=min_elements_sharded,
    )


class Settings(NamedTuple):
    """A session's options, as they were when it was made.

    Attributes:
        options: A copy of the user's.
        device: The user's device.
        training: Whether it is a TrainingSession.
        batches: The batches in a run.
        accumulation: The micro-batches in a batch, on each replica.
        replicas: The number of replicas in this process.
    """

    options: SessionOptions
    device: DeviceInfo
    training: bool
    batches: int
    accumulation: int
    replicas: int

    @property
    def micro_batches(self) -> int:
        """How many each replica handles in a run."""
        return self.batches * self.accumulation

    @property
    def all_replicas(self) -> int:
        """The number of replicas in all processes."""
        is_distributed = self.options.enableDistributedReplicatedGraphs
        return self.options.globalReplicationFactor if is_distributed else self.replicas

    @property
    def is_synthetic(self) -> bool:
        """Whether the device makes up its inputs, and nothing is transferred."""
        return self.options.syntheticDataMode is not SyntheticDataMode.Off

    @property
    def ipus_per_replica(self) -> int | None:
        """None on a CPU device, which holds any number."""
        return None if self.device.holds(self.device.numIpus + 1) else self.device.numIpus // self.replicas

    def new_ir(self) -> popxl.Ir:
        """An empty Ir with the options that popxl shares."""
        ir = popxl.Ir(self.replicas)
        for field in dataclasses.fields(extending.SessionOptions):
            if field.name != "virtualGraphMode":
                setattr(ir.options, field.name, getattr(self.options, field.name))
        return ir

    def location_of(self, kind: Any) -> Location:
        """A `TensorLocationSettings` in the trainer's terms."""
        least = kind.minElementsForOffChip, kind.minElementsForReplicatedTensorSharding
        return trainer_location(kind.location, self.all_replicas, *least)

    def plan_options(self) -> dict[str, Any]:
        """The fields of a `StepPlan` that depend on the options alone."""
        options = self.options
        is_pipeline = options.enablePipelining and self.accumulation > 1
        recompute = {
            RecomputationType.Standard: "segments",
            RecomputationType.NormOnly: "norms",
            RecomputationType.Pipeline: "stage" if is_pipeline else None,
            RecomputationType.RecomputeAll: "stage" if is_pipeline else "segments",
        }
        is_sum = options.accumulationAndReplicationReductionType is ReductionType.Sum
        is_running = options.meanAccumulationAndReplicationReductionStrategy is MeanReductionStrategy.Running
        return {
            "device_iterations": self.batches,
            "accumulation": self.accumulation,
            "recompute": recompute.get(options.autoRecomputation),
            "reduction": "sum" if is_sum else "running_mean" if is_running else "mean",
            "synthetic_data": _SYNTHETIC_DATA.get(options.syntheticDataMode),
        }


def _check_instances(options: SessionOptions, replicas: int) -> None:
    total, offset = options.globalReplicationFactor, options.globalReplicaOffset
    if total % replicas or offset not in range(0, total, replicas):
        raise CoreError(
            f"this process has {replicas} replicas, which must divide globalReplicationFactor, {total}, and "
            f"globalReplicaOffset, {offset}, which must be the smaller. Use popdist.popart.configureSessionOptions"
        )


def checked_settings(options: SessionOptions, device: DeviceInfo, batches: int, training: bool) -> Settings:
    """Raises CoreError for options that cannot work, whatever the model."""
    accumulation = options.accumulationFactor
    if options.enableGradientAccumulation and not training:
        raise CoreError("enableGradientAccumulation is for training only. Inference has batchesPerStep")
    if accumulation > 1 and not options.enableGradientAccumulation:
        raise CoreError(
            f"accumulationFactor is {accumulation}, which needs enableGradientAccumulation = True"
        )
    if options.accumulationAndReplicationReductionType is ReductionType.NoReduction:
        raise CoreError("accumulationAndReplicationReductionType must be ReductionType.Sum or Mean")
    is_sharded = options.virtualGraphMode is not VirtualGraphMode.Off
    if options.enablePipelining and not is_sharded:
        raise CoreError("pipelining needs virtual graphs: set virtualGraphMode to Manual or Auto")
    replicas = options.replicatedGraphCount if options.enableReplicatedGraphs else 1
    settings = Settings(copy.deepcopy(options), device, training, batches, accumulation, replicas)
    if options.enableDistributedReplicatedGraphs:
        _check_instances(options, replicas)
    if settings.ipus_per_replica is not None and device.numIpus % replicas:
        raise CoreError(f"the {replicas} replicas must divide the device's number of IPUs, {device.numIpus}")
    if not is_sharded and settings.ipus_per_replica not in (None, 1):
        raise CoreError(
            f"the device has {device.numIpus} IPUs, but without virtual graphs only {replicas} would be used, one "
            "for each replica. Set virtualGraphMode, or change the number of IPUs or of replicas"
        )
    return settings
