"""The values of `retrieval_mode="all_replicas"` variables whose replicas lie in several processes."""

from __future__ import annotations

import zlib
from collections.abc import Iterable

import numpy as np

from popxl._ir import Variable
from popxl.distributed.job import peers_holding
from popxl.distributed.peers import Peers
from popxl.utils import Array


def _peers_of(variable: Variable) -> Peers | None:
    """The other instances, if they hold rows of the variable that this one lacks."""
    if not variable._keeps_every_replica:
        return None
    return peers_holding(variable.ir.instance_replicas, variable.ir.options)


def gather_replicas(variables: Iterable[Variable], again: bool = True) -> dict[Variable, Array]:
    """The host's rows for the replicas of all instances, for those variables whose reads give only this one's.

    All instances must call this together, unless `again` is False and nothing has changed since they last did.
    """
    gathered = {}
    for variable in dict.fromkeys(variables):
        if peers := _peers_of(variable):
            if again or variable._gathered is None:
                variable._gathered = _all_rows(variable, peers)
            gathered[variable] = variable._gathered
    return gathered


def _all_rows(variable: Variable, peers: Peers) -> Array:
    others = [other for other in range(peers.instances) if other != peers.instance]
    with peers.together():
        own = variable._replica_rows().reshape(-1)
        rows = np.empty((peers.instances, own.size), own.dtype)
        rows[peers.instance] = own
        peers.meet(
            ("replica rows", variable.dtype.name, own.size),
            f"waits for every instance's values of {variable.name}, to save them. Save on all instances, "
            "or after the block of a TaskSession",
        )
        peers.transfer([(other, own) for other in others], [(other, rows[other]) for other in others])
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
        own = [zlib.crc32(row.tobytes()) for row in stored.reshape(variable._replica_rows().shape)]
        everyones = peers.meet("stored rows", f"is loading {variable.name}", own)
    return all(theirs == own for theirs in everyones) and not (has_one_group and len(set(own)) == 1)
