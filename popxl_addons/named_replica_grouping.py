"""Trees of replica groupings, and groupings limited to a part of the machine."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable

import popxl
from popxl import ReplicaGrouping
from popxl_addons._shared import group_or_all
from popxl_addons.dot_tree import DotTree

__all__ = [
    "NamedReplicaGrouping",
    "fill_none_group",
    "get_ild_replica_grouping",
    "get_instance_replica_grouping",
]

_LARGEST_LINK_DOMAIN = 64


class NamedReplicaGrouping(DotTree[ReplicaGrouping]):
    """A tree of replica groupings."""

    @classmethod
    def build_groups(cls, names: Iterable[str], value: ReplicaGrouping | None = None) -> NamedReplicaGrouping:
        """Give every name the same grouping, by default that of all replicas."""
        return cls.from_dict(dict.fromkeys(names, group_or_all(value)))


def fill_none_group(rg: ReplicaGrouping | None, none_value: ReplicaGrouping) -> ReplicaGrouping:
    """`rg`, or `none_value` if that is None."""
    return none_value if rg is None else rg


def get_ild_replica_grouping(replica_grouping: ReplicaGrouping | None = None) -> ReplicaGrouping:
    """Cut a grouping (by default of all replicas) so that no group leaves an IPU-link domain.

    A domain's size is `ipuLinkDomainSize` in the JSON of `POPLAR_TARGET_OPTIONS`, or else at most 64.
    """
    text = os.environ.get("POPLAR_TARGET_OPTIONS") or "{}"
    default = min(popxl.gir().replication_factor, _LARGEST_LINK_DOMAIN)
    try:
        size = int(json.loads(text).get("ipuLinkDomainSize", default))
    except (ValueError, TypeError, AttributeError):
        raise ValueError(
            f"POPLAR_TARGET_OPTIONS must be a JSON object whose ipuLinkDomainSize is a number, not {text!r}"
        ) from None
    return _limited(replica_grouping, size, "an IPU-link domain")


def get_instance_replica_grouping(replica_grouping: ReplicaGrouping | None = None) -> ReplicaGrouping:
    """Cut a grouping (by default of all replicas) so that no group leaves a process."""
    return _limited(replica_grouping, popxl.gir().instance_replication_factor, "a process")


def _limited(grouping: ReplicaGrouping | None, span: int, what: str) -> ReplicaGrouping:
    ir = popxl.gir()
    grouping = group_or_all(grouping)
    if grouping.stride > span:
        raise ValueError(f"the stride of {grouping} is larger than the {span} replicas of {what}")
    if grouping.stride * grouping.group_size <= span:
        return grouping
    return ir.replica_grouping(grouping.stride, span // grouping.stride)
