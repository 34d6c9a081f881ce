"""The objects that session options hold: tensor locations, and the groups of settings."""

from __future__ import annotations

import copy
import dataclasses
import difflib
import functools
from collections.abc import Sequence
from enum import Enum
from typing import TYPE_CHECKING, Any

from popart import enums
from popart.removed import no_attribute
from popxl import ReplicatedTensorSharding, TensorStorage, TileSet
from popxl.extending import as_int, names_user_line
from popxl.ops.collectives import CommGroup, CommGroupType


def field_of(default: Any) -> Any:
    """A dataclass field that starts as a copy of its own of `default`."""
    return dataclasses.field(default_factory=functools.partial(copy.deepcopy, default))


def _conformed(name: str, value: Any, default: Any) -> Any:
    """What to store in a field, which keeps the type of its default. An object is copied, as PopART copies it."""
    if isinstance(default, TensorLocation) and isinstance(value, TensorStorage):
        return TensorLocation(value)
    if isinstance(default, Enum | Fields | CommGroup):
        if not isinstance(value, type(default)):
            raise TypeError(f"{name} must be a popart.{type(default).__name__}, not {value!r}")
        return copy.deepcopy(value)
    if isinstance(default, bool | float | list | set | dict) and isinstance(value, str):
        kind = "True or False" if isinstance(default, bool) else f"a {type(default).__name__}"
        raise TypeError(f"{name} must be {kind}, not {value!r}")
    return as_int(value, name) if type(default) is int and not isinstance(value, float) else value


class Fields:
    """The base of a dataclass that refuses unknown names, and values of the wrong kind."""

    __dataclass_fields__: dict[str, Any]

    def _no_field(self, name: str) -> AttributeError:
        similar = difflib.get_close_matches(name, self.__dataclass_fields__, 1)
        return no_attribute(type(self).__name__, name, f". Use {similar[0]}" if similar else "")

    if not TYPE_CHECKING:  # a type checker would take any name for a field

        @names_user_line
        def __setattr__(self, name, value):
            if (field := self.__dataclass_fields__.get(name)) is None:
                raise self._no_field(name)
            default = field.default_factory() if field.default is dataclasses.MISSING else field.default
            super().__setattr__(name, _conformed(name, value, default))

        def __getattr__(self, name):
            raise self._no_field(name)


@dataclasses.dataclass(init=False)
class TensorLocation(Fields):
    """Where a tensor is kept. It changes the IPU model's estimate, and no result.

    It takes its fields in order or by name, or `(storage, replicatedTensorSharding, [shardingDomain])`.
    """

    storage: TensorStorage = TensorStorage.OnChip
    loadTileSet: TileSet = TileSet.Compute
    storageTileSet: TileSet = TileSet.Compute
    replicatedTensorSharding: ReplicatedTensorSharding = ReplicatedTensorSharding.Off
    shardingDomain: CommGroup = dataclasses.field(default_factory=CommGroup)

    def __init__(self, *args: Any, **fields: Any) -> None:
        names = list(self.__dataclass_fields__)
        if len(args) > 1 and isinstance(args[1], ReplicatedTensorSharding):
            del names[1:3]
        given = dict(zip(names, args, strict=False))
        if len(given) < len(args) or given.keys() & fields or fields.keys() - self.__dataclass_fields__:
            raise TypeError(f"TensorLocation takes each of {', '.join(names)} at most once, and nothing else")
        for name, value in {"shardingDomain": CommGroup(), **given, **fields}.items():
            setattr(self, name, value)

    def serialize(self) -> list[int]:
        """The fields as six numbers, which is how a node's attribute holds them."""
        *kinds, (domain, size) = dataclasses.astuple(self)
        return [*map(int, kinds), int(domain), size]

    @classmethod
    def deserialize(cls, numbers: Sequence[int]) -> TensorLocation:
        """The inverse of `serialize`."""
        storage, load, store, sharding, domain, size = numbers
        kinds = TensorStorage(storage), TileSet(load), TileSet(store), ReplicatedTensorSharding(sharding)
        return cls(*kinds, CommGroup(CommGroupType(domain), size))


def _group(name: str, **defaults: Any) -> Any:
    fields = [(key, type(default), field_of(default)) for key, default in defaults.items()]
    group = dataclasses.make_dataclass(name, fields, bases=(Fields,))
    group.__module__ = __name__  # for pickle
    return group


TensorLocationSettings = _group(
    "TensorLocationSettings",
    location=TensorLocation(),
    minElementsForOffChip=2,
    minElementsForReplicatedTensorSharding=8192,
)
"""Where one kind of tensor is kept. Those with too few elements stay whole, and on the chip."""

AutomaticLossScalingSettings = _group(
    "AutomaticLossScalingSettings",
    enabled=False,
    toTrackTensors=None,
    binEdgeLocation=0.125,
    thresholdUpperCountProportion=1e-7,
    updatePeriod=1,
    gradientTensorTrackingMethod=enums.GradientTensorTrackingMethod.AllNonViewChangingGradientTensors,
)
"""Halves or doubles the loss scale, by the share of float16 gradients that come near to overflow."""

ExecutionPhaseSettings = _group(
    "ExecutionPhaseSettings",
    phases=0,
    stages=2,
    weightIOSchedule=enums.ExecutionPhaseIOSchedule.Preload,
    activationIOSchedule=enums.ExecutionPhaseIOSchedule.Preload,
    optimizerStateIOSchedule=enums.ExecutionPhaseIOSchedule.OnDemand,
    accumulatorIOSchedule=enums.ExecutionPhaseIOSchedule.Preload,
    schedule=enums.ExecutionPhaseSchedule.Interleaving,
)
"""How phases take turns on the IPUs. A node with a phase and no virtual graph is on IPU `phase % stages`."""

BatchSerializationSettings = _group(
    "BatchSerializationSettings",
    factor=0,
    concatOnVirtualGraphChange=True,
    concatOnExecutionPhaseChange=True,
    concatOnPipelineStageChange=True,
    transformContext=enums.BatchSerializationTransformContext.Fwd,
    method=enums.BatchSerializationMethod.UnrollDynamic,
    batchSchedule=enums.BatchSerializationBatchSchedule.Isomorphic,
)
"""How PopART would split a micro-batch. It changes nothing here."""

AccumulateOuterFragmentSettings = _group(
    "AccumulateOuterFragmentSettings",
    schedule=enums.AccumulateOuterFragmentSchedule.Serial,
    excludedVirtualGraphs=[],
)
"""How PopART would order the weight updates. It changes nothing here."""

ReplicatedCollectivesSettings = _group(
    "ReplicatedCollectivesSettings",
    prepareScheduleForMergingCollectives=False,
    mergeAllReduceCollectives=False,
    mergeReduceScatterCollectives=False,
    mergeAllGatherCollectives=False,
)
"""Which collectives PopART would merge. It changes nothing here."""

ExperimentalSettings = _group(
    "ExperimentalSettings",
    createHostTransferableTensorWithOffset=False,
)
"""How PopART would lay out streamed tensors. It changes nothing here."""
