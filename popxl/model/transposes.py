"""Finds the operands of matmuls that lie the wrong way round for the matrix unit."""

from __future__ import annotations

from popxl._ir import Buffer, Family, View
from popxl.compiler.program import WRITE, Instruction, Program
from popxl.model.links import RING_PASSES

_ARRIVALS = (Family.HOST_TRANSFER, Family.REMOTE_TRANSFER)


class Orientations:
    """The matrix unit needs the summed axis of each operand innermost.

    What the chip computes has its last axis innermost. A variable, or what arrives from outside, is laid out for
    the first product that reads it. So `x @ w` and `x @ w.T` cost the same, and a backward pass pays.
    """

    def __init__(self, program: Program) -> None:
        self._parents: dict[Buffer, Buffer] = {}  # an argument is laid out as its parameter is
        instructions = [instruction for function in program.functions for instruction in function.body]
        for call in (instruction for instruction in instructions if instruction.callees):
            for callee, arguments in call.calls():
                for parameter, argument in zip(callee.parameters, arguments, strict=True):
                    if (first := self._root(parameter)) is not (second := self._root(argument.buffer)):
                        self._parents[second] = first
        computed = (
            view.buffer
            for i in instructions
            if not (i.callees or i.kind.family in _ARRIVALS or i.kind in RING_PASSES)
            for view, mode in zip(i.operands, i.modes, strict=True)
            if mode == WRITE
        )
        self._innermost = dict.fromkeys(map(self._root, computed), 1)  # the stride of that axis
        for variable in program.variables.values():
            self._innermost.pop(self._root(variable), None)

    def transposed(self, instruction: Instruction) -> tuple[int, ...]:
        """Which operands an instruction must transpose. Ask in the order in which the instructions run."""
        if instruction.kind.family is not Family.MATMUL:
            return ()
        summed_axes = enumerate((-1, -2))
        return tuple(
            index for index, axis in summed_axes if self._is_across(instruction.operands[index], axis)
        )

    def _is_across(self, view: View, axis: int) -> bool:
        if len(view.shape) < 2 or 1 in view.shape[-2:] or 0 in view.strides[-2:]:
            return False
        return self._innermost.setdefault(self._root(view.buffer), view.strides[axis]) != view.strides[axis]

    def _root(self, buffer: Buffer) -> Buffer:
        while (parent := self._parents.get(buffer)) is not None:
            self._parents[buffer] = buffer = self._parents.get(parent, parent)
        return buffer
