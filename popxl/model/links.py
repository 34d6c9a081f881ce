"""What transfers and collectives cost on their links."""

from __future__ import annotations

import math
from typing import NamedTuple

from popxl._ir import Placement
from popxl._ir.tensor.spec import nbytes_of
from popxl.compiler.target import OpQuery
from popxl.model.chips import Chip
from popxl.model.costs import Tiles
from popxl.model.results import Activity

_HOST = {"host_load", "host_store", "print_tensor", "call_host"}
_REMOTE = {"remote_load", "remote_load_", "remote_store", "remote_code_load"}
_COPIES = {"ipu_copy", "io_tile_copy"}

# How many times each collective's data goes round the ring.
LAPS = {
    "all_reduce": 2,
    "all_reduce_identical_grad_inputs": 2,
    "all_reduce_identical_inputs": 0,
    "replicated_all_reduce": 2,
    "replicated_all_reduce_": 2,
    "replicated_all_gather": 1,
    "replicated_reduce_scatter": 1,
    "all_gather_rows": 1,
    "all_to_all_rows": 1,
}


class Transfer(NamedTuple):
    """The cycles that a transfer takes alone. Merged transfers pay only the longest `sync`."""

    activity: Activity
    sync: float
    cycles: float


def activity_of(query: OpQuery) -> Activity | None:
    """The kind of transfer that an op is, if it is one. A check that calls the host only on failure is not."""
    if query.kind in _HOST:
        return None if "when" in query.operands else "host"
    if query.kind in _REMOTE:
        return "remote"
    if query.kind in LAPS:
        return "collective" if LAPS[query.kind] and len(_members(query, 1)) > 1 else None
    return "exchange" if query.kind in _COPIES else None


def _hops(first: int, second: int) -> int:
    """IPU-Links form a ladder, whose rungs are the pairs 0 and 1, 2 and 3, and so on."""
    return abs(first // 2 - second // 2) + (first % 2 != second % 2)


def _link(chip: Chip, first: int, last: int) -> tuple[float, float]:
    """The latency between two IPUs in cycles, and the cycles per byte."""
    latency = chip.link_latency_seconds + chip.hop_latency_seconds * max(_hops(first, last) - 1, 0)
    in_one_rack = first // chip.ipus_per_rack == last // chip.ipus_per_rack
    rate = chip.link_bytes_per_second if in_one_rack else chip.gateway_bytes_per_second
    return chip.sync_cycles + latency * chip.clock_hz, chip.clock_hz / rate


def _on_tiles(nbytes: int, tiles: Tiles) -> float:
    """No link is faster than the tiles at its end."""
    return tiles.share(nbytes) / tiles.chip.exchange_bytes_per_cycle


def copy(nbytes: int, source: Placement, destination: Placement, tiles: Tiles) -> Transfer:
    """A copy between two places, of which `tiles` is the one with fewer."""
    if source.ipu == destination.ipu:
        return Transfer("exchange", tiles.chip.sync_cycles, _on_tiles(nbytes, tiles))
    latency, per_byte = _link(tiles.chip, source.ipu, destination.ipu)
    return Transfer("exchange", latency, max(nbytes * per_byte, _on_tiles(nbytes, tiles)))


def stream(activity: Activity, nbytes: int, tiles: Tiles) -> Transfer:
    """A transfer with the host or with remote memory."""
    chip = tiles.chip
    if activity == "host":
        latency, rate = chip.host_latency_seconds, chip.host_bytes_per_second
    else:
        latency, rate = chip.remote_latency_seconds, chip.remote_bytes_per_second
    cycles = max(nbytes / rate * chip.clock_hz, _on_tiles(nbytes, tiles))
    return Transfer(activity, chip.sync_cycles + latency * chip.clock_hz, cycles)


def payload(query: OpQuery) -> int:
    """The bytes that a transfer moves: its largest tensor, since any other is an offset or a part."""
    return max(map(nbytes_of, query.specs), default=0)


def _members(query: OpQuery, ipus: int) -> list[int]:
    """The IPUs of a collective's first group, where each replica has so many."""
    if "ipus" in query.attributes:
        return sorted(set(query.attributes["ipus"]))
    group = query.attributes["group"]
    return [0] if group is None else [rank * group.stride * ipus for rank in range(group.group_size)]


def _collective(query: OpQuery, tiles: Tiles, ipus: int) -> Transfer:
    """A ring in which each of n members passes on 1/n of the data, n - 1 times a lap."""
    members = _members(query, ipus)
    nbytes = payload(query)
    latency, _ = _link(tiles.chip, members[0], members[1])
    _, per_byte = _link(tiles.chip, members[0], members[-1])
    part = math.ceil(nbytes / len(members))
    steps = LAPS[query.kind] * (len(members) - 1)
    return Transfer("collective", steps * latency, steps * max(part * per_byte, _on_tiles(part, tiles)))


def transfer(query: OpQuery, activity: Activity, tiles: Tiles, ipus: int) -> Transfer:
    """What a transfer op takes in a program whose replicas each have so many IPUs."""
    if activity == "collective":
        return _collective(query, tiles, ipus)
    if activity == "exchange":
        return copy(payload(query), query.attributes["source"], query.attributes["destination"], tiles)
    return stream(activity, payload(query), tiles)
