"""Divides the replicas into groups, for variables and collectives. Every replica index here is global."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from popxl._base.arguments import as_int, as_ints
from popxl._base.handle import Handle
from popxl._base.source import names_user_line

if TYPE_CHECKING:
    from popxl._ir.ir import Ir

Groups = tuple[tuple[int, ...], ...]


class ReplicaGrouping(Handle):
    """Equal groups that cover the replicas. Make one with `Ir.replica_grouping`.

    A grouping is *constant* if one stride separates the neighbours in every group.

    Attributes:
        ir: The Ir whose replicas these are.
        groups: The replicas of each group, in ascending order. A replica's place in its group is its rank.
    """

    ir: Ir
    groups: Groups

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        raise RuntimeError(
            "a ReplicaGrouping comes from ir.replica_grouping() or ir.replica_grouping_from_assignments()"
        )

    @classmethod
    def _of(cls, ir: Ir, groups: Iterable[Iterable[int]]) -> ReplicaGrouping:
        grouping = cls.__new__(cls)
        grouping.ir = ir
        grouping.groups = tuple(sorted(tuple(sorted(group)) for group in groups))
        return grouping

    @classmethod
    def _strided(
        cls, ir: Ir, replicas: int, stride: int = 1, group_size: int | None = None
    ) -> ReplicaGrouping:
        stride = as_int(stride, "stride")
        if not 1 <= stride <= replicas or replicas % stride:
            raise ValueError(f"stride must divide the replication factor, {replicas}, but is {stride}")
        size = replicas // stride if group_size is None else as_int(group_size, "group_size")
        if not 1 <= size <= replicas:
            raise ValueError(f"group_size must be from 1 to the replication factor, {replicas}, not {size}")
        span = stride * size
        if replicas % span:
            raise ValueError(
                f"stride times group_size ({stride} * {size}) must divide the replication factor, {replicas}"
            )
        firsts = (block + offset for block in range(0, replicas, span) for offset in range(stride))
        return cls._of(ir, (range(first, first + span, stride) for first in firsts))

    @classmethod
    def _assigned(cls, ir: Ir, assignment: Iterable[int]) -> ReplicaGrouping:
        labels = as_ints(assignment, "assignment")
        if len(labels) != ir.replication_factor:
            raise ValueError(
                f"assignment needs an entry for each of {ir.replication_factor} replicas, but has {len(labels)}"
            )
        members: dict[int, list[int]] = {}
        for replica, label in enumerate(labels):
            members.setdefault(label, []).append(replica)
        if list(members) != list(range(len(members))):
            raise ValueError(f"groups must be numbered 0, 1, 2... as they first appear, not {list(members)}")
        sizes = [len(group) for group in members.values()]
        if len(set(sizes)) > 1:
            raise ValueError(f"all groups must have the same size, but the sizes are {sizes}")
        return cls._of(ir, members.values())

    @property
    def num_replicas(self) -> int:
        """The replication factor when the grouping was made."""
        return self.num_groups * self.group_size

    @property
    def num_groups(self) -> int:
        """The number of groups."""
        return len(self.groups)

    @property
    def group_size(self) -> int:
        """The number of replicas in each group."""
        return len(self.groups[0])

    @property
    def assignment(self) -> list[int]:
        """The group of each replica."""
        labels = [0] * self.num_replicas
        for label, group in enumerate(self.groups):
            for replica in group:
                labels[replica] = label
        return labels

    @functools.cached_property
    def _gaps(self) -> frozenset[int]:
        return frozenset(b - a for group in self.groups for a, b in itertools.pairwise(group))

    @property
    def is_const(self) -> bool:
        """Whether one stride describes the grouping."""
        return len(self._gaps) <= 1

    @property
    @names_user_line
    def stride(self) -> int:
        """The distance between neighbours in a group."""
        if not self.is_const:
            raise NotImplementedError(f"{self!r} has no constant stride")
        return min(self._gaps, default=1)

    @functools.cached_property
    def const_rg(self) -> ReplicaGrouping:
        """A constant grouping whose groups each lie inside one of these. A constant grouping gives itself."""
        if self.is_const:
            return self
        stride, size = min(self._gaps), self.group_size
        for group in self.groups:
            cuts = (rank for rank in range(1, len(group)) if group[rank] - group[rank - 1] > stride)
            size = math.gcd(size, *cuts)
        return self._strided(self.ir, self.num_replicas, stride if size > 1 else 1, size)

    @property
    def to_device_map(self) -> list[int] | None:
        """For each group of `const_rg`, the group that contains it. None if the grouping is constant."""
        return None if self.is_const else self._labels_of_leaders(self.const_rg)

    @property
    def to_host_map(self) -> list[int] | None:
        """For each group, the group of `const_rg` with its first replica. None if the grouping is constant."""
        return None if self.is_const else self.const_rg._labels_of_leaders(self)

    def _labels_of_leaders(self, other: ReplicaGrouping) -> list[int]:
        labels = self.assignment
        return [labels[group[0]] for group in other.groups]

    def transpose(self) -> ReplicaGrouping:
        """The grouping whose group i holds the replicas of rank i in this one."""
        return self._of(self.ir, zip(*self.groups, strict=True))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ReplicaGrouping) and self.ir is other.ir and self.groups == other.groups

    def __hash__(self) -> int:
        return hash((self.ir.id, self.num_groups, self.groups[0][-1]))

    def __repr__(self) -> str:
        if not self.is_const:
            return f"ReplicaGrouping(assignment={self.assignment})"
        return (
            f"ReplicaGrouping(num_replicas={self.num_replicas}, stride={self.stride}, "
            f"group_size={self.group_size}, num_groups={self.num_groups})"
        )
