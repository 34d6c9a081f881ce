"""Transfers that compute does not hide, and whether hiding them would pay."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from popxl import ops
from popxl._ir import Placement
from popxl._ir.session_options import LEAST_IO_TILES, is_valid_io_tile_count
from popxl.compiler.legalise import query_of
from popxl.compiler.program import Function, Instruction
from popxl.hardware.products import PRODUCTS, product_cost
from popxl.model import links
from popxl.model.advice.room import leaves_room
from popxl.model.advice.sketch import WORTH_SAYING, Item, Lines, Sketch, listed, origin_of, saving
from popxl.model.memory import Memory
from popxl.model.results import Finding
from popxl.model.timeline import Overlap

_IO_TILE_SHARE = 0.3  # of their memory, for one value of each transfer. A loop holds two
_MOST_REPLANNED = 6  # of the costliest products
_LOADS = ops.host_load.kind, ops.remote_load.kind, ops.remote_load_.kind
_STORES = ops.host_store.kind, ops.remote_store.kind


class _Stream(NamedTuple):
    """A transfer with the host or remote memory. Its cycles are those of the whole run."""

    function: Function
    item: Item
    cycles: float
    hideable: float  # behind compute that does not need it


def streams_of(sketch: Sketch) -> list[_Stream]:
    """A load can run during the stretch of compute before it, and a store during the one after."""
    timing, found = sketch.timing, []
    trips = Counter[Function]()  # of the innermost loop around each function
    for function, items in reversed(sketch.items.items()):
        runs, stretches, streams = timing.runs[function], [list[Item]()], []
        for item in items:
            if item.activity == "compute":
                stretches[-1].append(item)
                continue
            if stretches[-1]:
                stretches.append([])
            if item.call:
                trips[item.call.callee] += (
                    item.call.repeats if item.call.repeats > 1 else trips[function] or 1
                )
            elif item.is_stream:
                streams.append((item, len(stretches) - 1))
        free = [sketch.duration(stretch) for stretch in stretches if stretch]
        for item, following in streams:
            instruction, hideable = function.body[item.positions[0]], 0.0
            can_move = instruction.kind in (*_LOADS, *_STORES)
            if free and can_move and (item.activity == "host" or sketch.is_users(instruction.origin)):
                index = following - (instruction.kind in _LOADS)
                # Past the function's end lies the next iteration, which one of them lacks.
                if often := 1 if 0 <= index < len(free) else 1 - 1 / max(trips[function], 1):
                    hidden = min(item.duration, free[index % len(free)])
                    free[index % len(free)] -= hidden
                    hideable = hidden * often * runs
            found.append(_Stream(function, item, item.duration * runs, hideable))
    return found


def _slowdowns(sketch: Sketch, number: int) -> dict[int, float]:
    """How much longer each IPU computes on so many tiles. A product's plan may change by more than their share."""
    layout, totals = sketch.timing.layout, Counter[int]()
    tiles = layout.tiles(Placement(0))
    products: dict[object, Counter[int]] = defaultdict(Counter)
    examples: dict[object, Instruction] = {}
    for function, body in layout.functions.items():
        for instruction, places, cost, *_ in body:
            if places and (cycles := round(cost.cycles) * sketch.timing.runs[function]):
                totals[places[0].ipu] += cycles
                if instruction.kind in PRODUCTS:
                    products[cost][places[0].ipu] += cycles
                    examples[cost] = instruction
    even = tiles.number / number
    factors = dict.fromkeys(totals, even)
    for key in sorted(products, key=lambda key: -products[key].total())[:_MOST_REPLANNED]:
        old, new = (product_cost(query_of(examples[key]), t) for t in (tiles, tiles._replace(number=number)))
        for ipu, cycles in products[key].items():
            factors[ipu] += (new.cycles / old.cycles - even) * cycles / totals[ipu]
    return factors


def _remedy(sketch: Sketch, memory: Memory, streams: list[_Stream], is_written: bool) -> str:
    """How to hide some transfers and what that saves, or else why it does not pay."""
    if not any(s.item.activity == "host" or sketch.is_users(origin_of(s.function, s.item)) for s in streams):
        return ""  # a library places these
    layout, streams = sketch.timing.layout, [stream for stream in streams if stream.hideable]
    gain = sum(stream.hideable for stream in streams)
    if sketch.share(gain) < WORTH_SAYING:
        return "There is too little other compute to hide that behind."
    sizes: dict[int, dict[object, int]] = defaultdict(dict)
    moved = 0.0
    for function, item, _, _ in streams:
        for instruction, places, *_ in (layout.functions[function][at] for at in item.positions):
            query = query_of(instruction)
            channel = instruction.attributes.get("stream") or (instruction.origin.source, query.specs)
            sizes[places[0].ipu][channel] = nbytes = links.payload(query)
            moved += nbytes * sketch.timing.runs[function] * (not is_written)
    held = max(sum(channels.values()) for channels in sizes.values())
    needed = max(2 * math.ceil(held / (2 * _IO_TILE_SHARE * layout.chip.tile_bytes)), LEAST_IO_TILES)
    count = max(needed, layout.io_tiles)
    if count > layout.io_tiles and (count > layout.chip.tiles // 4 or not leaves_room(memory, count)):
        return "There is too little memory to hide that."
    gain -= moved / count / layout.chip.exchange_bytes_per_cycle
    if count > layout.io_tiles and sketch.share(gain) >= WORTH_SAYING:
        gain += sketch.gain_from(_slowdowns(sketch, layout.chip.tiles - count))
    if (share := sketch.share(gain)) < WORTH_SAYING:
        return "Hiding that would cost about as much compute as it saves, or more."
    option = f"ir.options.numIOTiles = {count}"
    if is_written:
        return f"Setting {option} {saving(share)}."
    by_hand = "popxl.io_tile_exchange() ahead of compute that does not need the data"
    is_overlapped = any(item.is_stream and not _blocks(item) for _, item, _ in sketch.transfers())
    repeats = any(s.item.activity == "host" and sketch.timing.runs[s.function] > 1 for s in streams)
    is_staged = any(origin_of(s.function, s.item).micro_batch for s in streams)
    if is_overlapped and is_staged:  # what the pipeline has left cannot move
        return ""
    if count > layout.io_tiles and (layout.io_tiles or not is_staged):
        by_hand = f"{option} and {by_hand}"
    if is_staged:
        wider = f", with {option}," if 0 < layout.io_tiles < count else ""
        return f"Giving the pipeline or the StepPlan overlap_io=True{wider} {saving(share)}."
    shortcut = " A pipeline or a StepPlan does that with overlap_io=True." * (repeats and not is_overlapped)
    return f"Using {by_hand} {saving(share)}.{shortcut}"


def _blocks(item: Item) -> bool:
    return bool(item.step and item.step.blocking)


def blocking_transfers(sketch: Sketch, memory: Memory, streams: list[_Stream]) -> Iterator[Finding]:
    """Transfers that stop the compute tiles, and IO tiles that are missing or that hardware would refuse."""
    io_tiles = sketch.timing.layout.io_tiles
    if not is_valid_io_tile_count(io_tiles):
        message = f"numIOTiles is {io_tiles}, but hardware needs an even number of at least {LEAST_IO_TILES}."
        yield Finding("overlap", "warning", message)
    groups: dict[bool, list[_Stream]] = defaultdict(list)
    for stream in (stream for stream in streams if _blocks(stream.item)):
        meant = any(stream.function.body[at].placement.tile_set == "io" for at in stream.item.positions)
        groups[meant and not io_tiles].append(stream)
    for lacks_tiles, group in groups.items():
        lines = Lines()
        for stream in group:
            lines.add(origin_of(stream.function, stream.item), stream.cycles)
        if not lacks_tiles and sketch.share(lines.total) < WORTH_SAYING:
            continue
        (worst, share), *others = ((origin, sketch.share(cycles)) for origin, cycles in lines.largest())
        reason = "no IO tiles are set aside" if lacks_tiles else "it is on the compute tiles"
        message = (
            f"The {worst.kind} at {worst.source} takes {share:.0%} of the run and did not overlap compute, "
            f"because {reason}. "
        )
        if named := [f"{origin} ({part:.0%})" for origin, part in others if part >= WORTH_SAYING / 5]:
            message += f"The same goes for {listed(named)}. "
        message += _remedy(sketch, memory, group, lacks_tiles)
        yield Finding(
            "overlap", "warning" if lacks_tiles else "note", message.strip(), source=str(worst.source)
        )


def io_overlaps(sketch: Sketch, overlaps: Sequence[Overlap], streams: list[_Stream]) -> Iterator[Finding]:
    """How well compute hid the transfers on IO tiles: a finding each for wholly, partly and not at all."""
    by_line: dict[object, list[Overlap]] = defaultdict(list)
    for overlap in overlaps:
        by_line[overlap.transfer.source].append(overlap)
    groups: dict[int, list[Overlap]] = defaultdict(list)
    for found in by_line.values():
        hidden = _hidden(found)
        groups[(hidden > 0) + (hidden > 1 - WORTH_SAYING)] += found
    for degree, found in sorted(groups.items()):
        lines = Lines()
        for overlap in found:
            lines.add(overlap.transfer, overlap.cycles - overlap.hidden)
        first = lines.largest()[0][0]
        worst = max((o for o in found if o.transfer == first), key=lambda o: o.cycles - o.hidden)
        message, share = f"The {first.kind} at {first.source} ", 0.0
        if degree == 2:
            message += "is on IO tiles, and compute hides it."
        elif degree:
            message += f"is on IO tiles, but there is only enough compute after it to hide {_hidden(found):.0%} of it."
        else:
            why = (
                f"{worst.waiter} waits for it before any compute runs" if worst.waiter else "none follows it"
            )
            message += f"did not overlap compute, because {why}."
            sources = {o.transfer.source for o in found if sketch.is_users(o.transfer)}
            share = sketch.share(sum(s.hideable for s in streams if origin_of(*s[:2]).source in sources))
        message += lines.others()
        if is_mistake := share >= WORTH_SAYING:
            message += f" Starting it just ahead of compute that does not need its data {saving(share)}."
        yield Finding("overlap", "warning" if is_mistake else "note", message, worst.ipu, str(first.source))


def _hidden(overlaps: Sequence[Overlap]) -> float:
    return sum(overlap.hidden for overlap in overlaps) / max(sum(overlap.cycles for overlap in overlaps), 1)
