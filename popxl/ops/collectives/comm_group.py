"""The older way to describe groups of replicas. Programs import it, but every op takes a ReplicaGrouping."""

from __future__ import annotations

from dataclasses import dataclass

from popxl._base.enums import PascalCaseEnum


class CommGroupType(PascalCaseEnum):
    """How replicas form groups: all together, as neighbours, at a stride, or each alone."""

    All = 0
    Consecutive = 1
    Orthogonal = 2
    Ungrouped = 3


@dataclass
class CommGroup:
    """A kind of grouping and a size. Use `Ir.replica_grouping` for a grouping that ops accept."""

    type: CommGroupType = CommGroupType.All
    replicaGroupSize: int = 0
