"""Names that existing programs import. None of them changes what a program does."""

from __future__ import annotations

from dataclasses import dataclass

from popxl._base.enums import PascalCaseEnum


class TensorStorage(PascalCaseEnum):
    """On the chip or in remote memory."""

    OnChip = 0
    OffChip = 1


class ReplicatedTensorSharding(PascalCaseEnum):
    """Whether replicas share out a tensor."""

    Off = 0
    On = 1


class TileSet(PascalCaseEnum):
    """One of an IPU's sets of tiles."""

    Compute = 0
    IO = 1
    Undefined = 2


class ExecutionContext(PascalCaseEnum):
    """A part of a PopART program."""

    Normal = 0
    AccumulateOuterFragment = 1
    WeightsFromHostFragment = 2
    WeightsToHostFragment = 3
    OptimizerFromHostFragment = 4
    Subgraph = 5


@dataclass
class TensorLocation:
    """A storage and a sharding mode."""

    storage: TensorStorage = TensorStorage.OnChip
    replicated_tensor_sharding: ReplicatedTensorSharding = ReplicatedTensorSharding.Off
