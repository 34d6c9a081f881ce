"""Whether a program fits, how sure that is, and what takes the room."""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

from popxl._ir import Buffer, Placement
from popxl._ir.display.listing import printable
from popxl._ir.roles import Role
from popxl.compiler.program import Instruction
from popxl.model.advice.room import making_room
from popxl.model.code import Code
from popxl.model.memory import Frame, Memory
from popxl.model.results import (
    Finding,
    LiveTensor,
    MemoryKind,
    format_bytes,
    format_ipus,
    grouped_by_line,
    largest_first,
)
from popxl.model.roles import Roles

_LISTED = 5  # lines in a finding
_TILE_ADVICE = "To make room, cut the rows smaller and put them on more tiles, or give that tile fewer rows."
_MOST_TENSORS = 200  # at an IPU's peak, and as many sums of the rest


def described(
    buffer: Buffer, place: Placement, user: Instruction | None = None, roles: Roles | None = None
) -> LiveTensor:
    """A buffer as the user knows it. One that stands for no tensor is named after the instruction that uses it."""
    if isinstance(buffer, Code):
        return LiveTensor(
            f"code of {buffer.graph}", "code", buffer.nbytes, tile_set=place.tile_set, role="code"
        )
    if buffer.tensor is not None:
        name, source = buffer.tensor.id, str(buffer.tensor.source)
    elif user is not None:
        name, source = f"inside {user.origin.kind}", str(user.origin.source)
    else:
        name, source = "a copy", ""
    role, spec = buffer.role, f"{buffer.dtype.name}{list(buffer.shape)}"
    kind: MemoryKind = role if role == "variable" or role == "constant" else "temporary"
    use: Role = "temporaries" if kind == "temporary" else "weights"
    if roles and buffer.tensor is not None and kind != "constant":
        use, activation, line = roles.label(buffer.tensor)
        if activation:
            name, source = f"stash of {activation}", line
        else:
            source = str(roles.source(buffer.tensor))
    return LiveTensor(name, kind, buffer.nbytes, source, place.tile_set, spec, use)


def _temporary(memory: Memory, frame: Frame, buffer: Buffer, place: Placement) -> LiveTensor:
    return described(buffer, place, frame.function.body[max(frame.lives[buffer][0], 0)], memory.roles)


def live_at_peak(memory: Memory, place: Placement) -> list[LiveTensor]:
    """Everything that makes up a place's peak."""
    live = [described(buffer, place, roles=memory.roles) for buffer in memory.stored[place]]
    live.append(LiveTensor("code", "code", memory.code.resident[place], tile_set=place.tile_set, role="code"))
    for frame, position in memory.main.path_to_peak(place, "nbytes"):
        live += [_temporary(memory, frame, buffer, place) for buffer in frame.live_at(position, place)]
        priced = memory.layout.functions[frame.function][position]
        if place in priced.places[:1]:
            origin, nbytes = priced.instruction.origin, priced.cost.scratch
            name, source = f"scratch of {origin.kind}", str(origin.source)
            live.append(LiveTensor(name, "scratch", nbytes, source, place.tile_set, role="temporaries"))
    return largest_first(live)


def shortened(live: list[LiveTensor]) -> list[LiveTensor]:
    """The largest tensors, then the rest summed by line, and only the smallest of those sums by role alone."""
    live = largest_first(live)
    lines = grouped_by_line(live[_MOST_TENSORS:])
    scattered = grouped_by_line(dataclasses.replace(t, name="", source="") for t in lines[_MOST_TENSORS:])
    sums = [
        dataclasses.replace(t, name=f"{t.count:,} smaller tensors", kind="other", spec="")
        if t.count > 1 or not t.name
        else t
        for t in (*lines[:_MOST_TENSORS], *scattered)
    ]
    return largest_first([*live[:_MOST_TENSORS], *sums])


def _spanning(frame: Frame, position: int) -> set[Buffer]:
    """The buffers that every valid order of the ops makes before an instruction and uses after it."""
    body = frame.function.body
    here = body[position]
    before = {view.buffer for view in here.operands}
    after, follows_in_sequence = set(before), here.origin.in_sequence
    for instruction in reversed(body[:position]):
        if follows_in_sequence or not before.isdisjoint(view.buffer for view in instruction.written):
            before.update(view.buffer for view in instruction.operands)
        follows_in_sequence = follows_in_sequence and instruction.origin.in_sequence
    affected: set[Buffer] = set()
    for instruction in body[position:]:
        buffers = [view.buffer for view in instruction.operands]
        if instruction is here or instruction.origin.in_sequence or not affected.isdisjoint(buffers):
            after.update(buffers)
            affected.update(view.buffer for view in instruction.written)
    return {
        buffer
        for buffer, (first, last) in frame.lives.items()
        if (first < 0 or buffer in before) and (last == len(body) or buffer in after)
    }


def unavoidable(memory: Memory, place: Placement) -> list[LiveTensor]:
    """The user's tensors that are live at one time, however a compiler plans and orders the ops."""
    live = [described(b, place, roles=memory.roles) for b in memory.stored[place] if b.tensor is not None]
    for frame, position in memory.main.path_to_peak(place, "tensor_bytes"):
        spanning = _spanning(frame, position)
        buffers = [b for b in frame.live_at(position, place) if b in spanning and b.tensor is not None]
        live += [_temporary(memory, frame, buffer, place) for buffer in buffers]
    return largest_first(live)


class Overflow(NamedTuple):
    """A place whose fullest tile is too full."""

    place: Placement
    nbytes: int  # that tile's excess, on every tile of the place
    unavoidable_bytes: int  # if the user's tensors alone make it certain, and else 0
    tile: int | None = (
        None  # the fullest, if `popxl.tiles` overfills it. `nbytes` then sums each tile's own excess
    )


def _on_tile(memory: Memory, place: Placement, tile: int) -> tuple[list[LiveTensor], int]:
    """What `popxl.tiles` puts on one tile at its peak, and how much of that is tensors that no order can avoid."""
    held = [(b, described(b, place, roles=memory.roles), True) for b in memory.stored[place]]
    live, needed = [], 0
    for frame, position in memory.main.path_to_peak(place, "tile_bytes", tile):
        spanning, priced = _spanning(frame, position), memory.layout.functions[frame.function][position]
        held += [
            (b, _temporary(memory, frame, b, place), b in spanning) for b in frame.live_at(position, place)
        ]
        if priced.by_tile:
            origin, nbytes = priced.instruction.origin, int(priced.by_tile.scratch[tile])
            live.append(
                LiveTensor(
                    f"scratch of {origin.kind}", "scratch", nbytes, str(origin.source), role="temporaries"
                )
            )
    for buffer, tensor, is_needed in held:
        if (sizes := memory.by_tile(buffer, place)) is not None:
            live.append(dataclasses.replace(tensor, nbytes=int(sizes[tile])))
            needed += live[-1].nbytes * (is_needed and buffer.tensor is not None)
    return largest_first(live), needed


def _tile_overflow(memory: Memory, place: Placement) -> Overflow | None:
    """The overflow of a place, unless its evenly spread tensors are mostly to blame."""
    peaks, limit = memory.peak_by_tile(place), memory.layout.chip.tile_bytes
    live, needed = _on_tile(memory, place, tile := int(peaks.argmax()))
    if peaks.min() > limit and 2 * sum(t.nbytes for t in live) < peaks[tile]:
        return None
    return Overflow(place, int((peaks - limit).clip(0).sum()), needed if needed > limit else 0, tile)


def overflows(memory: Memory) -> list[Overflow]:
    """The certain ones first, and then by size."""
    found, chip = [], memory.layout.chip
    for place in memory.layout.places:
        peak, tiles = memory.peak(place), memory.layout.tiles(place).number
        if (excess := peak.tile_bytes - chip.tile_bytes) > 0:
            capacity = tiles * chip.tile_bytes
            needed = sum(t.nbytes for t in unavoidable(memory, place)) if peak.tensor_bytes > capacity else 0
            even = Overflow(place, excess * tiles, needed if needed > capacity else 0)
            own = (
                _tile_overflow(memory, place) if memory.layout.tiled and place.tile_set == "compute" else None
            )
            found.append(own if own and (own.unavoidable_bytes or not even.unavoidable_bytes) else even)
    return sorted(found, key=lambda overflow: (not overflow.unavoidable_bytes, -overflow.nbytes))


def overflow_findings(memory: Memory, found: list[Overflow]) -> list[Finding]:
    """One for all compute tiles and one for all IO tiles. Each explains its worst IPU, and names the others."""
    groups = ([o for o in found if o.place.tile_set == tile_set] for tile_set in ("compute", "io"))
    return [_explained(memory, *group) for group in groups if group]


def _tile_headline(memory: Memory, place: Placement, tile: int, is_certain: bool) -> str:
    peaks, chip = memory.peak_by_tile(place), memory.layout.chip
    verdict = "is out of memory" if is_certain else "probably does not fit"
    headline = (
        f"On {place}, tile {tile} {verdict}: it needs about {format_bytes(peaks[tile])}, and on the {chip.name} a "
        f"tile has {format_bytes(chip.tile_bytes)}."
    )
    if others := [str(other) for other in (peaks > chip.tile_bytes).nonzero()[0] if other != tile]:
        rest = f" and {len(others) - _LISTED:,} more" * (len(others) > _LISTED)
        headline += f" Also overfull: tile{'s' * (len(others) > 1)} {', '.join(others[:_LISTED])}{rest}."
    return headline


def _explained(memory: Memory, worst: Overflow, *others: Overflow) -> Finding:
    (place, overshoot, needed, tile), chip = worst, memory.layout.chip
    capacity = memory.layout.tiles(place).number * chip.tile_bytes
    if tile is not None:
        headline = _tile_headline(memory, place, tile, bool(needed))
    elif needed:
        headline = (
            f"{place} is out of memory by {format_bytes(overshoot)}: the tensors that must be live at once take "
            f"{format_bytes(needed)}, code and the rest {format_bytes(capacity + overshoot - needed)}, and on the "
            f"{chip.name} it has {format_bytes(capacity)}."
        )
    else:
        headline = (
            f"{place} probably does not fit the {chip.name}: with code and scratch memory it needs about "
            f"{format_bytes(overshoot)} more than its {format_bytes(capacity)}."
        )
    if others:
        sizes = dict.fromkeys(format_bytes(pick(o.nbytes for o in others)) for pick in (min, max))
        subject = "IPUs {} are" if others[1:] else "IPU {} is"
        headline += (
            f" {subject.format(format_ipus(o.place.ipu for o in others))} over too, by {' to '.join(sizes)}."
        )
    live = (tile is not None and _on_tile(memory, place, tile)[0]) or live_at_peak(memory, place)
    largest = grouped_by_line(live)[:_LISTED]
    lines = [headline, "The largest are:" if tile is None else "The largest on that tile are:"]
    for t in largest:
        what = f" and {t.count - 1:,} more" if t.count > 1 else t.spec and f": {t.spec}"
        source = t.source and f", made at {t.source}"
        lines.append(f"  {format_bytes(t.nbytes):>10}  {printable(t.name)}{what} ({t.role}{source})")
    lines.append(making_room(memory, place, live, overshoot) if tile is None else _TILE_ADVICE)
    ipus = tuple(sorted(o.place.ipu for o in (worst, *others)))
    return Finding(
        "memory", "warning", "\n".join(lines), place.ipu, largest[0].source, bool(needed), ipus=ipus
    )
