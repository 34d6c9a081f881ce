"""Completes the host copies of variables whose groups or shards lie in several processes."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from popxl._ir import Variable
from popxl._ir.tensor.remote_variables import shard_count
from popxl.distributed.peers import Message, Peers


class Part(NamedTuple):
    """A run of one group's flat value, and the instance of the lowest replica that holds it."""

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
    others = [other for other in range(peers.instances) if other != peers.instance]
    with peers.together():
        messages = [
            _messages(variable, parts, peers.instance, others) for variable, parts in variables.items()
        ]
        doing = f"waits to read back variables that span instances ({names})"
        read_only = peers.meet(task, doing, [variable._is_read_only for variable in variables])
        for (sends, receives), *flags in zip(messages, *read_only, strict=True):
            if not any(flags):
                peers.transfer(sends, receives)


def _messages(
    variable: Variable, parts: list[Part], own: int, others: list[int]
) -> tuple[list[Message], list[Message]]:
    values = variable._group_rows()
    runs = [(part.instance, values[part.group, part.start : part.stop]) for part in parts]
    sends = [(other, run) for holder, run in runs if holder == own for other in others]
    return sends, [(holder, run) for holder, run in runs if holder != own]
