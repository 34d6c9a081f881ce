"""Checks the rules that every pass must keep."""

from __future__ import annotations

from collections.abc import Iterator

from popxl._ir import Buffer
from popxl._ir.storage.overlap import overlap
from popxl.compiler.program import READ, WRITE, Instruction
from popxl.errors import InternalError


def verify_body(body: list[Instruction], after: str) -> None:
    """Raise InternalError, naming the pass that ran last, if an instruction is malformed."""
    defined: set[Buffer] = set()
    for instruction in body:
        for fault in _faults(instruction, defined):
            raise InternalError(
                f"after `{after}`, the {instruction.kind.name} from {instruction.origin} {fault}"
            )
        defined.update(view.buffer for view in instruction.operands)


def _faults(instruction: Instruction, defined: set[Buffer]) -> Iterator[str]:
    accesses = list(zip(instruction.operands, instruction.modes, strict=True))
    for view, mode in accesses:
        low, high = view.extent()
        if view.buffer.role == "joined" or (view.size and (low < 0 or high > view.buffer.size)):
            yield "reaches outside its buffer"
        if mode != READ and (view.buffer.role == "constant" or (view.size and view.broadcasts)):
            yield "writes a constant or a broadcast"
        if mode != WRITE and view.size and view.buffer.role == "temporary" and view.buffer not in defined:
            yield "reads a temporary before it is written"
        if instruction.callees and not view.contiguous:
            yield "passes an argument that is not contiguous"
    if len(instruction.callees) > 1:  # only one branch runs, so the two may share storage
        return
    for index, (view, mode) in enumerate(accesses):
        others = [other for position, (other, _) in enumerate(accesses) if position != index and mode != READ]
        if any(
            overlap(view, other) and not (view == other and instruction.kind.elementwise) for other in others
        ):
            yield "writes what overlaps another operand"
