"""The older way to describe groups of replicas. Programs import it, but every op takes a ReplicaGrouping."""

from __future__ import annotations

from dataclasses import dataclass

from popxl._base.enums import PascalCaseEnum
from popxl._ir import Ir, ReplicaGrouping


class CommGroupType(PascalCaseEnum):
    """How replicas form groups: all together, as neighbours, at a stride, or each alone."""

    All = 0
    Consecutive = 1
    Orthogonal = 2
    Ungrouped = 3


@dataclass
class CommGroup:
    """A kind of grouping and a size. Ops accept its `grouping`."""

    type: CommGroupType = CommGroupType.All
    replicaGroupSize: int = 0

    def grouping(self, ir: Ir) -> ReplicaGrouping:
        """The same groups among the replicas of an Ir."""
        count, sizes = (
            ir.replication_factor,
            {CommGroupType.All: ir.replication_factor, CommGroupType.Ungrouped: 1},
        )
        size = sizes.get(self.type, self.replicaGroupSize)
        if size < 1 or count % size:
            raise ValueError(f"{count} replicas cannot form groups of {size}")
        return ir.replica_grouping(count // size if self.type is CommGroupType.Orthogonal else 1, size)
