"""Packs a matrix once before a loop, if each trip multiplies a few rows by it."""

from __future__ import annotations

import functools

from popxl import dtypes, ops
from popxl._ir import Buffer, View
from popxl.backends.cpu.kernel_call import VECTOR_FLOATS
from popxl.backends.cpu.kernels import MATMUL_MAP, PACK_PANELS, matrices
from popxl.compiler import Function, Instruction
from popxl.compiler.program import READ, WRITE

# Fewer rows read the matrix in place as quickly, and more repay packing it as they go.
_ROWS = range(5, 257)
_FEWEST_TRIPS, _FEWEST_COLUMNS = 4, 16
_WIDEST_PANEL = 64
_LOOP_BYTES = 2**24  # more would not stay in cache


def _fixed_factor(instruction: Instruction, fixed: frozenset[Buffer]) -> View | None:
    """The matrix to pack, if the instruction is such a product."""
    if instruction.kind not in (ops.matmul.kind, MATMUL_MAP) or instruction.attributes.get("sums"):
        return None
    a, b = instruction.operands[:2] if instruction.kind is MATMUL_MAP else matrices(instruction)[:2]
    if b.buffer not in fixed or b.dtype not in VECTOR_FLOATS or not b.size or any(b.strides[:-2]):
        return None
    if a.size // a.shape[-1] not in _ROWS or b.shape[-1] < _FEWEST_COLUMNS:
        return None
    return View(b.buffer, b.offset, b.shape[-2:], b.strides[-2:])


def _taking_panels(function: Function, fixed: frozenset[Buffer]) -> tuple[Function, dict[View, Buffer]]:
    """The function with a further parameter for the panels of each matrix."""
    panels: dict[View, Buffer] = {}
    body, room = [], _LOOP_BYTES
    for instruction in function.body:
        matrix = _fixed_factor(instruction, fixed)
        if matrix is not None and matrix not in panels:
            depth, columns = matrix.shape
            buffer = Buffer(dtypes.float32, (depth | 1, columns + -columns % _WIDEST_PANEL), "parameter")
            if buffer.nbytes <= room:
                panels[matrix], room = buffer, room - buffer.nbytes
        if matrix is not None and matrix in panels:
            instruction = instruction._replace(
                operands=(*instruction.operands[:2], panels[matrix].whole(), *instruction.operands[2:]),
                modes=READ + instruction.modes,
                attributes={**instruction.attributes, "panels": True},
            )
        body.append(instruction)
    parameters = {**function.parameters, **dict.fromkeys(panels.values(), READ)}
    return Function(function.name, parameters, body), panels


class LoopPacker:
    """The pass. It runs last, since the others know a product by its two operands."""

    def __init__(self) -> None:
        self._taking_panels = functools.cache(_taking_panels)

    def __call__(self, body: list[Instruction]) -> list[Instruction]:
        """Put the packing before each loop."""
        return [new for i in body for new in (self._packed(i) if i.callees else [i])]

    def _packed(self, loop: Instruction) -> list[Instruction]:
        if loop.most_trips < _FEWEST_TRIPS:
            return [loop]
        ((callee, arguments),) = loop.calls()
        given = dict(zip(callee.parameters, arguments, strict=True))
        fixed = frozenset(
            b for b, mode in callee.parameters.items() if mode == READ and given[b].size == b.size
        )
        callee, panels = self._taking_panels(callee, fixed)
        packing = []
        for matrix, parameter in panels.items():
            argument = given[matrix.buffer]
            source = View(argument.buffer, argument.offset + matrix.offset, matrix.shape, matrix.strides)
            pair = source, Buffer(parameter.dtype, parameter.shape).whole()
            packing.append(Instruction(PACK_PANELS, pair, READ + WRITE, (), {}, loop.origin, loop.placement))
        if not packing:
            return [loop]
        operands = (*loop.operands, *(instruction.operands[1] for instruction in packing))
        return [
            *packing,
            loop._replace(operands=operands, modes=loop.modes + READ * len(packing), callees=(callee,)),
        ]
