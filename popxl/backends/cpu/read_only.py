"""Finds the buffers that only the host can change, of which the engine may keep packed copies."""

from __future__ import annotations

from collections.abc import Sequence

from popxl._ir import Buffer
from popxl.compiler import Function
from popxl.compiler.program import READ


def read_only_buffers(functions: Sequence[Function]) -> set[Buffer]:
    """Constants, unwritten variables, and the parameters that are given nothing else. Callees come first."""
    read_only: set[Buffer] = set()
    written: set[Buffer] = set()
    for function in functions:
        for instruction in function.body:
            for view, mode in zip(instruction.operands, instruction.modes, strict=True):
                if mode != READ:
                    written.add(view.buffer)
                elif view.buffer.role in ("constant", "variable"):
                    read_only.add(view.buffer)
    read_only -= written
    for function in reversed(functions):
        read_only.update(parameter for parameter in function.parameters if parameter not in written)
        for instruction in function.body:
            for callee, arguments in instruction.calls() if instruction.callees else ():
                given = zip(callee.parameters, arguments, strict=True)
                written.update(parameter for parameter, view in given if view.buffer not in read_only)
    return read_only
