"""Finds the buffers that only the host can change, of which the engine may keep rearranged copies."""

from __future__ import annotations

from collections.abc import Sequence

from popxl._ir import Buffer
from popxl.compiler import Function
from popxl.compiler.program import READ


def steady_buffers(functions: Sequence[Function]) -> set[Buffer]:
    """Constants, unwritten variables, and the parameters that are given nothing else. Callees come first."""
    steady: set[Buffer] = set()
    changing: set[Buffer] = set()
    for function in functions:
        for instruction in function.body:
            for view, mode in zip(instruction.operands, instruction.modes, strict=True):
                if mode != READ:
                    changing.add(view.buffer)
                elif view.buffer.role in ("constant", "variable"):
                    steady.add(view.buffer)
    steady -= changing
    for function in reversed(functions):
        steady.update(parameter for parameter in function.parameters if parameter not in changing)
        for instruction in function.body:
            for callee, arguments in instruction.calls() if instruction.callees else ():
                given = zip(callee.parameters, arguments, strict=True)
                changing.update(parameter for parameter, view in given if view.buffer not in steady)
    return steady
