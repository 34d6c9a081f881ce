"""Variables whose groups, shards or replicas lie in several processes: gathering them, and comparing them."""

from __future__ import annotations

import warnings
import zlib
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np

from popxl._base.source import user_line
from popxl._ir import Variable
from popxl._ir.tensor.remote_variables import shard_count
from popxl.distributed.job import peers_holding
from popxl.distributed.peers import Message, Peers
from popxl.utils import Array


class Part(NamedTuple):
    """A span of one group's flat value, and the instance of the lowest replica that holds it."""

    group: int
    start: int
    stop: int
    instance: int


def scattered_parts(variable: Variable, length: int, local_replicas: int) -> list[Part]:
    """A variable's parts of `length` elements, or none if every instance holds all that it can be asked for."""
    if variable.retrieval_mode == "all_replicas" and not variable.location_info.sharded:
        return []
    shards, groups = shard_count(variable), variable.replica_grouping.groups
    holders = {
        (group, shard): {replica // local_replicas for replica in members[shard::shards]}
        for group, members in enumerate(groups)
        for shard in range(shards)
    }
    instances = sum(map(len, groups)) // local_replicas
    if all(len(holding) == instances for holding in holders.values()):
        return []
    return [
        Part(group, shard * length, (shard + 1) * length, min(holding))
        for (group, shard), holding in holders.items()
    ]


def name_some(names: list[str]) -> str:
    """The first few, for a message."""
    return ", ".join(names[:3]) + f" and {len(names) - 3} more" * (len(names) > 3)


def gather(variables: Mapping[Variable, list[Part]], peers: Peers) -> None:
    """Send each part from its instance's host copy to those of all the others, unless one of those is read-only."""
    task = tuple((v.dtype.name, v.nelms, tuple(parts)) for v, parts in variables.items())
    names = name_some([variable.name for variable in variables])
    with peers.together():
        doing = f"waits to read back variables that span instances ({names})"
        read_only = peers.meet(task, doing, [variable.host_copy.is_read_only for variable in variables])
        for (variable, parts), *flags in zip(variables.items(), *read_only, strict=True):
            if not any(flags):
                peers.transfer(*_messages(variable, parts, peers))


def _messages(variable: Variable, parts: list[Part], peers: Peers) -> tuple[list[Message], list[Message]]:
    values, own = variable.host_copy.writable_rows(), peers.instance
    spans = [(part.instance, values[part.group, part.start : part.stop]) for part in parts]
    sends = [(other, span) for holder, span in spans if holder == own for other in peers.others]
    return sends, [(holder, span) for holder, span in spans if holder != own]


def _peers_of(variable: Variable) -> Peers | None:
    """The other instances, if they hold rows of the variable that this one lacks."""
    if not variable.host_copy.is_per_replica:
        return None
    return peers_holding(variable.ir.instance_replicas, variable.ir.options)


def gather_replicas(variables: Iterable[Variable], again: bool = True) -> dict[Variable, Array]:
    """The host's rows for the replicas of all instances, for those variables whose reads give only this one's.

    All instances must call this together, unless `again` is False and nothing has changed since they last did.
    """
    gathered = {}
    for variable in dict.fromkeys(variables):
        if peers := _peers_of(variable):
            if again or variable.host_copy.gathered is None:
                variable.host_copy.gathered = _all_rows(variable, peers)
            gathered[variable] = variable.host_copy.gathered
    return gathered


def _all_rows(variable: Variable, peers: Peers) -> Array:
    with peers.together():
        own = variable.host_copy.replica_rows().reshape(-1)
        rows = np.empty((peers.instances, own.size), own.dtype)
        rows[peers.instance] = own
        peers.meet(
            ("replica rows", variable.dtype.name, own.size),
            f"waits for every instance's values of {variable.name}, to save them. Save on all instances, "
            "or after the block of a TaskSession",
        )
        peers.transfer(
            [(other, own) for other in peers.others], [(other, rows[other]) for other in peers.others]
        )
    return rows.reshape(variable.ir.replication_factor, *variable.shape)


def is_one_instances_rows(variable: Variable, stored: Array) -> bool:
    """Whether all instances have read the same rows, which then cannot be each one's own.

    All instances must call this together if `stored` has a row for each of their own replicas.
    """
    has_one_group = variable.replica_grouping.num_groups == 1
    if stored.shape != variable.shape_retrieved or (has_one_group and stored.shape == variable.shape):
        return False
    if (peers := _peers_of(variable)) is None:
        return False
    with peers.together():
        own = [zlib.crc32(row.tobytes()) for row in stored.reshape(variable.host_copy.replica_rows().shape)]
        everyones = peers.meet("stored rows", f"is loading {variable.name}", own)
    return all(theirs == own for theirs in everyones) and not (has_one_group and len(set(own)) == 1)


def warn_of_unequal_starts(spans: Iterable[tuple[Variable, int, int, Array]], peers: Peers) -> None:
    """Compare the data of each group and shard held here with the other instances', by checksum.

    An unseeded generator makes them differ, and averaged gradients would never bring them together.
    """
    with peers.together():
        own = {
            (v.name, group, shard): zlib.crc32(data.view(np.uint8).data) for v, group, shard, data in spans
        }
        everyones = peers.meet("start", "is starting the first run of a session", own)
    first: dict[tuple[str, int, int], int] = {}
    unequal = {
        part[0]: None
        for checksums in everyones
        for part, checksum in checksums.items()
        if first.setdefault(part, checksum) != checksum
    }
    if unequal:
        message = (
            f"the instances start from different values of {name_some(list(unequal))}, although the replicas of a "
            "group should start equal. Seed the initialiser alike on every instance, or give the variable a "
            "replica_grouping"
        )
        warnings.warn_explicit(message, RuntimeWarning, *user_line())
