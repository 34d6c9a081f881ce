"""Whether a program fits, how sure that is, and what takes the room."""

from __future__ import annotations

from collections.abc import Iterable

from popxl._ir import Buffer, Placement
from popxl._ir.display.listing import printable
from popxl.compiler.program import Instruction
from popxl.model.code import Code
from popxl.model.memory import Frame, Memory
from popxl.model.results import Finding, LiveTensor, MemoryKind, format_bytes

_LISTED = 5

_ADVICE = {
    "variable": "keep weights and optimiser state in remote buffers (popxl.remote_variable), shard them over "
    "replicas, use float16, or spread the layers over more IPUs",
    "constant": "spread the constants over more IPUs, or stream them in",
    "temporary": "use a smaller micro-batch and accumulate gradients, recompute activations, use float16, or "
    "spread the layers over more IPUs",
    "scratch": "lower that op's available_memory_proportion, use float16 partials, or split the op",
    "code": "call one graph from several places or use ops.repeat instead of unrolling, or load code when it is "
    "needed with ops.remote_code_load",
}


def described(buffer: Buffer, place: Placement, user: Instruction | None = None) -> LiveTensor:
    """A buffer as the user knows it. One that stands for no tensor is named after the instruction that uses it."""
    if isinstance(buffer, Code):
        return LiveTensor(f"code of {buffer.graph}", "code", buffer.nbytes, tile_set=place.tile_set)
    if buffer.tensor is not None:
        name, source = buffer.tensor.id, str(buffer.tensor.source)
    elif user is not None:
        name, source = f"inside {user.origin.kind}", str(user.origin.source)
    else:
        name, source = "a copy", ""
    role, spec = buffer.role, f"{buffer.dtype.name}{list(buffer.shape)}"
    kind: MemoryKind = role if role == "variable" or role == "constant" else "temporary"
    return LiveTensor(name, kind, buffer.nbytes, source, place.tile_set, spec)


def _temporary(frame: Frame, buffer: Buffer, place: Placement) -> LiveTensor:
    return described(buffer, place, frame.function.body[max(frame.lives[buffer][0], 0)])


def largest_first(tensors: Iterable[LiveTensor]) -> list[LiveTensor]:
    """Those that take any memory, sorted."""
    return sorted((t for t in tensors if t.nbytes), key=lambda t: -t.nbytes)


def live_at_peak(memory: Memory, place: Placement) -> list[LiveTensor]:
    """Everything that makes up a place's peak."""
    live = [described(buffer, place) for buffer in memory.stored[place]]
    live.append(LiveTensor("code", "code", memory.code.resident[place], tile_set=place.tile_set))
    for frame, position in memory.main.path_to_peak(place, "nbytes"):
        live += [_temporary(frame, buffer, place) for buffer in frame.live_at(position, place)]
        priced = memory.layout.functions[frame.function][position]
        if place in priced.places[:1]:
            origin = priced.instruction.origin
            name = f"scratch of {origin.kind}"
            live.append(LiveTensor(name, "scratch", priced.cost.scratch, str(origin.source), place.tile_set))
    return largest_first(live)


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
    live = [described(buffer, place) for buffer in memory.stored[place] if buffer.tensor is not None]
    for frame, position in memory.main.path_to_peak(place, "tensor_bytes"):
        spanning = _spanning(frame, position)
        buffers = [b for b in frame.live_at(position, place) if b in spanning and b.tensor is not None]
        live += [_temporary(frame, buffer, place) for buffer in buffers]
    return largest_first(live)


def _explained(
    headline: str, live: list[LiveTensor], place: Placement, overshoot: int, certain: bool
) -> Finding:
    lines = [headline, "The largest are:"]
    for t in live[:_LISTED]:
        spec, source = t.spec and f": {t.spec}", t.source and f", made at {t.source}"
        lines.append(f"  {format_bytes(t.nbytes):>10}  {printable(t.name)}{spec} ({t.kind}{source})")
    totals = {kind: sum(t.nbytes for t in live if t.kind == kind) for kind in _ADVICE}
    largest, second = sorted(totals, key=totals.__getitem__, reverse=True)[:2]
    kinds = [largest] + [kind for kind in (second, "scratch") if totals[kind] > max(overshoot, 0)]
    advice = ". Or ".join(_ADVICE[kind] for kind in dict.fromkeys(kinds))
    if place.tile_set == "io":
        advice = "raise ir.options.numIOTiles, or transfer less at a time"
    lines.append(f"To make room, {advice}.")
    return Finding("memory", "warning", "\n".join(lines), place.ipu, live[0].source if live else "", certain)


def overflows(memory: Memory) -> list[Finding]:
    """The explanation for each place whose fullest tile is too full."""
    found, chip = [], memory.layout.chip
    for place in memory.layout.places:
        peak, capacity = memory.peak(place), memory.layout.tiles(place).number * chip.tile_bytes
        if peak.tile_bytes <= chip.tile_bytes:
            continue
        live = unavoidable(memory, place) if peak.tensor_bytes > capacity else []
        needed = sum(t.nbytes for t in live)
        if needed > capacity:
            headline = (
                f"{place} is out of memory by {format_bytes(needed - capacity)}: the tensors that must be live at "
                f"once take {format_bytes(needed)}, and on the {chip.name} it has {format_bytes(capacity)}."
            )
        else:
            live = live_at_peak(memory, place)
            headline = (
                f"{place} probably does not fit the {chip.name}: with code and scratch memory its fullest tile needs "
                f"about {format_bytes(peak.tile_bytes)}, which is {format_bytes(peak.tile_bytes - chip.tile_bytes)} "
                f"more than it has. In all it needs {format_bytes(peak.nbytes)} of {format_bytes(capacity)}."
            )
        overshoot = sum(t.nbytes for t in live) - capacity
        found.append(_explained(headline, live, place, overshoot, needed > capacity))
    return found
