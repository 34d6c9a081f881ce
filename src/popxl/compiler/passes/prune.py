"""Removes instructions whose results nobody sees."""

from __future__ import annotations

from popxl.compiler.program import READ, WRITE, Instruction
from popxl.storage.view import Buffer


def prune(body: list[Instruction]) -> list[Instruction]:
    """Keep what has an effect, or writes storage that outlives the function or is read later."""
    live: set[Buffer] = set()
    kept = []
    for instruction in reversed(body):
        accesses = list(zip(instruction.operands, instruction.modes, strict=True))
        for view, mode in accesses:
            if mode != READ and (view.buffer in live or view.buffer.role != "temporary"):
                break
        else:
            if not instruction.has_effect:
                continue
        kept.append(instruction)
        live.difference_update([view.buffer for view, mode in accesses if mode == WRITE and view.is_whole])
        live.update([view.buffer for view, mode in accesses if mode != WRITE])
    kept.reverse()
    return kept
