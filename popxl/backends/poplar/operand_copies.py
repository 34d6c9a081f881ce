"""Copies operands to where their op runs, since a PopLibs call needs them on its own virtual graph's tiles."""

from __future__ import annotations

from popxl import ops
from popxl._ir import Family, View
from popxl.compiler import Function, Instruction
from popxl.compiler.emitter import temporary
from popxl.compiler.placement import BufferPlacement
from popxl.compiler.program import COPY, READ, WRITE, copy_instruction, rewrite_functions
from popxl.ops.transfers import call_host

_REACH_ANY_TILE = (COPY, ops.bitcast.kind, call_host.kind)


def with_operand_copies(main: Function, placement: BufferPlacement) -> Function:
    """The functions with copies that bring each operand to where it is needed, and results back."""
    return rewrite_functions(main, lambda body: [step for i in body for step in _with_copies(i, placement)])


def _with_copies(instruction: Instruction, placement: BufferPlacement) -> list[Instruction]:
    if (
        instruction.callees
        or instruction.kind in _REACH_ANY_TILE
        or instruction.kind.family is Family.DEVICE_COPY
    ):
        return [instruction]
    before, after, local, place = [], [], dict[View, View](), placement.actual(instruction.placement)
    for view, mode in zip(instruction.operands, instruction.modes, strict=True):
        if placement.get(view.buffer, place) == place:
            continue
        if view not in local:
            local[view] = temporary(view.dtype, view.shape, view.buffer.tensor)
            placement[local[view].buffer] = place
        if mode != WRITE:
            before.append(copy_instruction(local[view], view, instruction.origin, place))
        if mode != READ:
            after.append(copy_instruction(view, local[view], instruction.origin, place))
    return [*before, instruction.with_operands(local.get(v, v) for v in instruction.operands), *after]
