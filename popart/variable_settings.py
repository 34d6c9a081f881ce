"""Says which replicas share a weight, and keeps that in a model's metadata."""

from __future__ import annotations

import copy
import json
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import popxl
from popart.enums import VariableRetrievalMode
from popxl.errors import CoreError
from popxl.extending import as_int
from popxl.ops.collectives import CommGroup, CommGroupType

if TYPE_CHECKING:
    from onnx import ModelProto

# A model's metadata has this key, followed by a weight's id, if the weight has settings other than the default.
_KEY, _VERSION = "__variable_settings::", 1


class VariableSettings:
    """The groups of replicas that each have their own value of a weight, and which replicas are read back.

    It takes `()`, `(commGroup)`, `(retrievalMode)`, `(commGroup, retrievalMode)` or
    `(stride, groupSize, retrievalMode)`. By default all replicas are one group.
    """

    def __init__(
        self,
        *args: Any,
        commGroup: CommGroup | None = None,
        retrievalMode: VariableRetrievalMode = VariableRetrievalMode.OnePerGroup,
    ) -> None:
        given = list(args)
        self._mode = given.pop() if given and isinstance(given[-1], VariableRetrievalMode) else retrievalMode
        self._stride: int | None = None  # else the domain and the number of replicas decide it
        if len(given) == 2 and commGroup is None:
            self._stride, size = as_int(given.pop(0), "stride"), as_int(given.pop(), "groupSize")
            kind = CommGroupType.Consecutive if self._stride == 1 else CommGroupType.Orthogonal
            commGroup = CommGroup(kind, size)
        domain = commGroup or (given.pop() if given else CommGroup())
        if given or not isinstance(domain, CommGroup) or not isinstance(self._mode, VariableRetrievalMode):
            raise TypeError(
                "VariableSettings takes a CommGroup, or a stride and a group size, and then a "
                f"VariableRetrievalMode, not {args!r}"
            )
        self._domain = copy.copy(domain)

    def getRetrievalMode(self) -> VariableRetrievalMode:
        """Whether `readWeights` gives one replica of each group, or every replica."""
        return self._mode

    def getSharedVariableDomain(self) -> CommGroup:
        """The kind and the size of the groups."""
        return copy.copy(self._domain)

    def verify(self) -> None:
        """Refuse settings that no number of replicas suits."""
        if self._mode is VariableRetrievalMode.AllReduceReplicas:
            raise CoreError("AllReduceReplicas is not supported. Use OnePerGroup or AllReplicas")
        if self.getRealGroupSize(1) < 1 or (self._stride is not None and self._stride < 1):
            raise CoreError(f"a group's size and stride must be at least 1, but the settings are {self}")

    def getRealGroupSize(self, replicaCount: int) -> int:
        """The number of replicas in each group."""
        sizes = {CommGroupType.All: replicaCount, CommGroupType.Ungrouped: 1}
        return sizes.get(self._domain.type, self._domain.replicaGroupSize)

    def getStride(self, replicaCount: int) -> int:
        """The distance between the neighbours in a group."""
        size = self.getRealGroupSize(replicaCount)
        if size < 1 or replicaCount < 1 or replicaCount % size:
            raise CoreError(f"{replicaCount} replicas cannot form groups of {size}")
        if self._stride is not None:
            return self._stride
        return replicaCount // size if self._domain.type is CommGroupType.Orthogonal else 1

    def groups(self, replicaCount: int) -> list[list[int]]:
        """The replicas of each group."""
        stride, size = self.getStride(replicaCount), self.getRealGroupSize(replicaCount)
        try:
            return list(map(list, popxl.Ir(replicaCount).replica_grouping(stride, size).groups))
        except ValueError as error:
            raise CoreError(f"{self} does not suit {replicaCount} replicas: {error}") from None

    def getGroupCount(self, replicaCount: int) -> int:
        """The number of groups."""
        return len(self.groups(replicaCount))

    def numReplicasReturningVariable(self, replicaCount: int) -> int:
        """The number of values that `readWeights` gives."""
        is_all = self._mode is VariableRetrievalMode.AllReplicas
        return replicaCount if is_all else self.getGroupCount(replicaCount)

    def shapeOnHost(self, shape: Sequence[int], replicaCount: int) -> list[int]:
        """The shape of the initializer, which has an axis for the groups if there are several."""
        count = self.getGroupCount(replicaCount)
        return [count, *shape] if count > 1 else list(shape)

    def shapeOnReplica(self, shape: Sequence[int], replicaCount: int, name: str = "") -> list[int]:
        """The inverse of `shapeOnHost`. `name` is the weight's, for the error."""
        count = self.getGroupCount(replicaCount)
        if count > 1 and list(shape[:1]) != [count]:
            raise CoreError(
                f"the weight {name!r} has {count} groups of replicas, so its first axis must be {count}, but its "
                f"shape is {list(shape)}"
            )
        return list(shape[1:] if count > 1 else shape)

    def _record(self) -> dict[str, Any]:
        kind, size = self._domain.type.name, int(self._domain.replicaGroupSize)
        return {"type": kind, "size": size, "stride": self._stride, "mode": self._mode.name}

    def __eq__(self, other: object) -> bool:
        return isinstance(other, VariableSettings) and self._record() == other._record()

    def __hash__(self) -> int:
        return hash(tuple(self._record().values()))

    def __repr__(self) -> str:
        groups = self._domain if self._stride is None else f"{self._stride}, {self._domain.replicaGroupSize}"
        return f"VariableSettings({groups}, {self._mode})"


def store_settings(proto: ModelProto, id: str, settings: VariableSettings) -> None:
    """Record a new weight's settings."""
    if settings != VariableSettings():
        proto.metadata_props.add(key=_KEY + id, value=json.dumps({"version": _VERSION, **settings._record()}))


def stored_settings(proto: ModelProto) -> dict[str, VariableSettings]:
    """The settings of each weight that does not have the default ones, by id."""
    entries = (entry for entry in proto.metadata_props if entry.key.startswith(_KEY))
    return {entry.key.removeprefix(_KEY): _parsed(entry.key, entry.value) for entry in entries}


def _parsed(key: str, text: str) -> VariableSettings:
    try:
        fields = json.loads(text)
        if fields["version"] != _VERSION:
            raise ValueError(f"its version is {fields['version']}, and this popxl reads {_VERSION}")
        size, mode = as_int(fields["size"], "size"), VariableRetrievalMode[fields["mode"]]
        if fields["stride"] is None:
            settings = VariableSettings(CommGroup(CommGroupType[fields["type"]], size), mode)
        else:
            settings = VariableSettings(fields["stride"], size, mode)
    except (ValueError, KeyError, TypeError) as error:
        raise CoreError(f"the model's metadata {key!r} cannot be read: {error!r}") from None
    settings.verify()
    return settings
