"""Notices instances that start one replica group from different values, as an unseeded generator makes them."""

from __future__ import annotations

import warnings
import zlib
from collections.abc import Iterable

import numpy as np

from popxl._base.source import user_line
from popxl._ir import Variable
from popxl.distributed.peers import Peers
from popxl.session.gathering import name_some
from popxl.utils import Array

Run = tuple[Variable, int, int, Array]  # a group and a shard that this instance holds, and their flat data


def warn_of_unequal_starts(runs: Iterable[Run], peers: Peers) -> None:
    """Compare checksums with the other instances. Averaged gradients would never bring the values together."""
    with peers.together():
        own = {(v.name, group, shard): zlib.crc32(data.view(np.uint8).data) for v, group, shard, data in runs}
        everyones = peers.meet("start", "is starting the first run of a session", own)
    first: dict[tuple[str, int, int], int] = {}
    unequal = {
        part[0]: None
        for checksums in everyones
        for part, checksum in checksums.items()
        if first.setdefault(part, checksum) != checksum
    }
    if unequal:
        line = user_line()
        message = (
            f"the instances start from different values of {name_some(list(unequal))}, although the replicas of a "
            "group should start equal. Seed the initialiser alike on every instance, or give the variable a "
            "replica_grouping"
        )
        warnings.warn_explicit(message, RuntimeWarning, line.file, line.line)
