"""Moves a pipeline's host transfers to the IO tiles, where they run while the compute tiles work."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection, Sequence

import popxl
from popxl import Op, Tensor, editing, ops
from popxl.extending import LEAST_IO_TILES, recording
from popxl.model import cost_model
from popxl_addons._shared import place_of
from popxl_addons.transforms._building import nbytes_of
from popxl_addons.transforms._interleaving import cycles_by_ipu
from popxl_addons.transforms._stages import Timetable

Streams = bool | Collection[popxl.HostToDeviceStream | popxl.DeviceToHostStream]

_IO_TILE_SHARE = 0.3  # of their memory, for one value of each stream. A loop holds two


def check_streams(overlap_io: Streams) -> None:
    """Raise TypeError unless this says which transfers to overlap."""
    kinds = popxl.HostToDeviceStream | popxl.DeviceToHostStream
    if isinstance(overlap_io, Collection):
        is_valid = all(isinstance(stream, kinds) for stream in overlap_io)
    else:
        is_valid = overlap_io in (False, True)
    if not is_valid:
        raise TypeError(f"overlap_io must be True, False or a list of streams, not {overlap_io!r}")


def with_overlapped_transfers(table: Timetable, streams: Streams, micro_batches: int) -> Timetable:
    """Load one pipeline step early and store one late, on the IO tiles."""
    listed = editing.in_order(table.steps)
    below = {g for op in listed for callee in op.called_graphs for g in editing.callees_first(callee)}
    stuck = {op.channel for graph in below for op in graph.ops}  # the others must not overtake these
    chosen = [
        op
        for op in listed
        if op.family is editing.Family.HOST_TRANSFER
        and op.channel not in stuck
        and (not isinstance(streams, Collection) or any(op.channel is stream for stream in streams))
    ]
    if not chosen:
        return table
    options = listed[0].graph.ir.options
    options.numIOTiles = options.numIOTiles or _tiles_worth_having(table, listed, chosen, micro_batches)
    if not options.numIOTiles:
        return table
    # A whole period earlier, so that the same values cross the end of the loop's body.
    steps = {op: step + table.period for op, step in table.steps.items()}
    transfers = set()
    for op in chosen:
        step, is_load = steps.pop(op), op.is_a(ops.host_load)
        transfer, *copies = _load(op) if is_load else _store(op)
        steps |= {transfer: step - 1 if is_load else step + 1} | dict.fromkeys(copies, step)
        transfers.add(transfer)
    stages = [table.stages[0]] * table.period + [*table.stages, table.stages[-1]]
    return Timetable(steps, stages, table.period, frozenset(transfers))


def _made(*results: Tensor) -> list[Op]:
    return [t.producer for t in results if t.producer]


def _load(op: Op) -> list[Op]:
    (t,) = op.outputs
    if t.tile_set == "io":
        return [op]
    with editing.inserting(before=op), editing.on_behalf_of(op), popxl.ipu(op.ipu):
        with popxl.io_tiles():
            loaded = ops.host_load(op.channel, t.name)
        arrived = ops.io_tile_copy(loaded)
    editing.replace_op(op, [arrived])
    return _made(loaded, arrived)


def _store(op: Op) -> list[Op]:
    (t,) = op.inputs
    with editing.inserting(before=op), editing.on_behalf_of(op), popxl.ipu(op.ipu):
        ipu, tile_set = place_of(t)
        if tile_set == "io" and len(t.consumers) == 1 and t.producer and t.producer.is_a(ops.io_tile_copy):
            return [op]
        with popxl.ipu(ipu), popxl.io_tiles(), recording(op.graph) as added:
            ops.host_store(op.channel, ops.identity(t) if tile_set == "io" else ops.io_tile_copy(t))
    editing.erase_ops(op)
    return added[::-1]


def _tiles_worth_having(
    table: Timetable, listed: Sequence[Op], transfers: Sequence[Op], micro_batches: int
) -> int:
    """As few IO tiles as hold the transfers' buffers, or none if compute would lose more than they hide."""
    nbytes = Counter[int]()
    for op in transfers:
        nbytes[op.ipu] += nbytes_of((*op.inputs, *op.outputs))
    chip, most = cost_model(listed[0].graph.ir).chip, max(nbytes.values())
    pairs = math.ceil(most / (2 * _IO_TILE_SHARE * chip.tile_bytes))
    tiles = max(LEAST_IO_TILES, 2 * min(pairs, chip.tiles // 8))
    transfer = (chip.host_latency_seconds + most / chip.host_bytes_per_second) * chip.clock_hz
    loads = cycles_by_ipu(listed).values()
    # One micro-batch passes through all the stages. Each later one adds only the slowest, unless they take turns.
    later = sum(loads) if table.period == len(table.stages) else max(loads)
    compute = sum(loads) + (micro_batches - 1) * later
    return tiles if (micro_batches - 1) * transfer * (chip.tiles - tiles) > compute * tiles else 0
