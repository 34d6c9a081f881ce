"""What transfers and collectives cost on their links."""

from __future__ import annotations

import math
from collections import Counter
from typing import NamedTuple

from popxl._ir import Family, OpKind, Placement
from popxl._ir.tensor.spec import nbytes_of
from popxl.compiler.program import for_ops
from popxl.compiler.target import OpQuery
from popxl.hardware.chips import Chip
from popxl.hardware.costs import Tiles
from popxl.model.results import Activity
from popxl.ops.collectives.across_ipus import (
    all_reduce,
    all_reduce_identical_grad_inputs,
    all_reduce_identical_inputs,
)
from popxl.ops.collectives.across_replicas import (
    replicated_all_gather,
    replicated_all_reduce,
    replicated_all_reduce_,
    replicated_reduce_scatter,
)
from popxl.ops.collectives.neighbours import Pairs, replicated_all_to_all, replicated_permute, rounds_of
from popxl.ops.collectives.primitives import all_gather_rows, all_to_all_rows, receive_from
from popxl.ops.printing import print_tensor
from popxl.ops.remote import remote_code_load
from popxl.ops.transfers import call_host, host_reply

_ACTIVITIES: dict[Family | OpKind, Activity] = {
    **dict.fromkeys((Family.HOST_TRANSFER, print_tensor.kind, call_host.kind, host_reply.kind), "host"),
    **dict.fromkeys((Family.REMOTE_TRANSFER, remote_code_load.kind), "remote"),
    Family.DEVICE_COPY: "exchange",
}

# How many times each collective's data goes round the ring.
RING_PASSES = {
    **for_ops(2, all_reduce, all_reduce_identical_grad_inputs, replicated_all_reduce, replicated_all_reduce_),
    **for_ops(1, replicated_all_gather, replicated_reduce_scatter, all_gather_rows, all_to_all_rows),
    **for_ops(1, replicated_all_to_all, replicated_permute, receive_from),  # the last two take a direct route
    all_reduce_identical_inputs.kind: 0,
}

# A ring runs both ways at once. Each way reaches this much of a link's rate, since a step must also add and pass on.
_RING_EFFICIENCY = 0.7
_RAILS = 2  # of the ladder that IPU-Links form


class Transfer(NamedTuple):
    """The cycles that a transfer takes alone. Merged transfers pay only the longest `sync`."""

    activity: Activity
    sync: float
    cycles: float


def activity_of(query: OpQuery) -> Activity | None:
    """The kind of transfer that an op is, if it is one. A check that calls the host only on failure is not."""
    kind = query.definition
    if kind in RING_PASSES:
        return "collective" if RING_PASSES[kind] and len(_members(query, 1)) > 1 else None
    return None if "when" in query.operands else _ACTIVITIES.get(kind) or _ACTIVITIES.get(kind.family)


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
    """A ring in which each of n members passes on 1/n of the data, half each way, n - 1 times in each pass.

    In an all-to-all each part instead goes the shorter way round to its own target, which is n² / 4 steps in all.
    The rings of groups whose members alternate run at the same time, and share the rails.
    """
    members = _members(query, ipus)
    nbytes = payload(query)
    latency, _ = _link(tiles.chip, members[0], members[1])
    _, per_byte = _link(tiles.chip, members[0], members[-1])
    if members[0] // tiles.chip.ipus_per_rack == members[-1] // tiles.chip.ipus_per_rack:
        group = query.attributes.get("group")
        per_byte *= max(group.stride / _RAILS, 1) if group else 1
    per_byte /= 2 * _RING_EFFICIENCY
    part = math.ceil(nbytes / len(members))
    steps = RING_PASSES[query.definition] * (len(members) - 1)
    is_all_to_all = query.definition in (replicated_all_to_all.kind, all_to_all_rows.kind)
    carried = len(members) ** 2 // 4 if is_all_to_all else steps
    return Transfer(
        "collective", steps * latency, max(carried * (part * per_byte), steps * _on_tiles(part, tiles))
    )


def _permutation(query: OpQuery, pairs: Pairs, tiles: Tiles, ipus: int) -> Transfer:
    """Each source sends straight to its target, all at once. Those that cross a rung the same way share the rails."""
    ends = [(g[s] * ipus, g[t] * ipus) for g in query.attributes["group"].groups for s, t in pairs if s != t]
    crossing = Counter(
        (rung, first < last)
        for first, last in ends
        for rung in range(min(first, last) // 2, max(first, last) // 2)
    )
    routes = [_link(tiles.chip, first, last) for first, last in ends] or [(tiles.chip.sync_cycles, 0.0)]
    latency, per_byte = map(max, zip(*routes, strict=True))
    per_byte *= max(max(crossing.values(), default=0) / _RAILS, 1)
    return Transfer("collective", latency, max(payload(query) * per_byte, _on_tiles(payload(query), tiles)))


def transfer(query: OpQuery, activity: Activity, tiles: Tiles, ipus: int) -> Transfer:
    """What a transfer op takes in a program whose replicas each have so many IPUs."""
    if query.definition is receive_from.kind:
        pairs = tuple((sender, rank) for rank, sender in enumerate(query.attributes["senders"]))
        return _permutation(query, pairs, tiles, ipus)
    if query.definition is replicated_permute.kind:
        rounds = [_permutation(query, pairs, tiles, ipus) for pairs in rounds_of(query.attributes["pairs"])]
        return Transfer(activity, sum(each.sync for each in rounds), sum(each.cycles for each in rounds))
    if activity == "collective":
        return _collective(query, tiles, ipus)
    if activity == "exchange":
        return copy(payload(query), query.attributes["source"], query.attributes["destination"], tiles)
    return stream(activity, payload(query), tiles)
