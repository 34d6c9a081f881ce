"""Removes instructions whose results are unused."""

from __future__ import annotations

from popxl._ir import Buffer
from popxl.compiler.program import READ, WRITE, Instruction


def prune(body: list[Instruction]) -> list[Instruction]:
    """Keep what has an effect, or writes storage that outlives the function or is read later."""
    live: set[Buffer] = set()
    kept = []
    for instruction in reversed(body):
        operands, modes = instruction.operands, instruction.modes
        for index, mode in enumerate(modes):
            if mode != READ and (
                operands[index].buffer in live or operands[index].buffer.role != "temporary"
            ):
                break
        else:
            if not instruction.has_effect:
                continue
        kept.append(instruction)
        for index, mode in enumerate(modes):
            if mode == WRITE and operands[index].is_whole:
                live.discard(operands[index].buffer)
        for index, mode in enumerate(modes):
            if mode != WRITE:
                live.add(operands[index].buffer)
    kept.reverse()
    return kept
