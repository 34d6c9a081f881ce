"""Merges maps that read the same temporary, as the gradient of a gate does, so that it need not be stored."""

from __future__ import annotations

from popxl._ir import View
from popxl._ir.storage.overlap import may_overlap
from popxl.backends.cpu.map_steps import MAP, MapProgram, Step
from popxl.compiler import Instruction
from popxl.compiler.memory import lifetimes
from popxl.compiler.program import READ, WRITE

_LOOKAHEAD = 16  # instructions that a map may be moved up past


def merge_siblings(body: list[Instruction]) -> list[Instruction]:
    """Move the last reader of a temporary into an earlier map that reads it too, if nothing between objects."""
    lives, merged = lifetimes(body), list[Instruction]()
    for position, late in enumerate(body):
        if late.kind is MAP:
            dying = [v for v in _inputs(late) if v.is_whole and lives.get(v.buffer, (0, -1))[1] == position]
            if dying and (index := _sibling(merged, late, dying)) is not None:
                merged[index] = _joined(merged[index], late)
                continue
        merged.append(late)
    return merged


def _inputs(instruction: Instruction) -> tuple[View, ...]:
    return instruction.operands[: instruction.modes.count(READ)]


def _sibling(earlier: list[Instruction], late: Instruction, dying: list[View]) -> int | None:
    buffers = {view.buffer for view in late.operands}
    for index in reversed(range(max(0, len(earlier) - _LOOKAHEAD), len(earlier))):
        other = earlier[index]
        if other.has_effect:
            return None
        if all(view.buffer not in buffers for view in other.operands):
            continue
        for writer, user in ((other, late), (late, other)):
            if any(may_overlap(written, view) for written in writer.written for view in user.operands):
                return None
        if any(view.buffer is other_view.buffer for view in dying for other_view in other.operands):
            return index if other.kind is MAP and not set(dying).isdisjoint(other.operands) else None
    return None


def _joined(*maps: Instruction) -> Instruction:
    """One map for several of one shape, none of which touches what another writes."""
    inputs = list(dict.fromkeys(view for each in maps for view in _inputs(each)))
    steps: list[Step] = []
    results: list[int] = []
    for each in maps:
        program: MapProgram = each.attributes["program"]
        first = len(inputs) + len(steps)
        values = [*map(inputs.index, _inputs(each)), *range(first, first + len(program.steps))]
        steps += [(op, dtype, tuple(values[a] for a in arguments)) for op, dtype, arguments in program.steps]
        results += [values[result] for result in program.results]
    return maps[0]._replace(
        operands=(*inputs, *(view for each in maps for view in each.written)),
        modes=READ * len(inputs) + WRITE * len(results),
        attributes={"program": MapProgram(len(inputs), tuple(steps), tuple(results))},
    )
