"""Decides which virtual graph holds each buffer. A PopLibs call needs its operands on its own graph's tiles."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator

from popxl._ir import Buffer, Placement, View
from popxl.compiler import Function, Instruction
from popxl.compiler.emitter import temporary
from popxl.compiler.program import READ, WRITE, copy_instruction, functions_under, rewrite_functions

_ANYWHERE = frozenset({"copy", "bitcast", "call_host"})


class Homes:
    """The place of every buffer but the constants, of which each place gets its own copy."""

    def __init__(self, main: Function, has_io_tiles: bool) -> None:
        self._has_io_tiles = has_io_tiles
        instructions = [i for function in functions_under(main) for i in function.body]
        written: dict[Buffer, Placement] = {}
        read: dict[Buffer, Placement] = {}
        self._copied: dict[Buffer, list[Buffer]] = defaultdict(list)
        for instruction in instructions:
            for view, mode, place in self._needs(instruction):
                (read if mode == READ else written).setdefault(view.buffer, place)
            for first, second in _copied_pairs(instruction):
                self._copied[first].append(second)
                self._copied[second].append(first)
        self._places = read | written
        self._spread(self._places)
        for instruction in instructions:
            parameters = (parameter for callee in instruction.callees for parameter in callee.parameters)
            for buffer in (*(view.buffer for view in instruction.operands), *parameters):
                if buffer not in self._places and buffer.role != "constant":
                    self._places[buffer] = self.actual(instruction.placement)
                    self._spread([buffer])

    def get(self, buffer: Buffer, default: Placement) -> Placement:
        """Where a buffer lives, or `default` for a constant."""
        return self._places.get(buffer, default)

    def actual(self, place: Placement) -> Placement:
        """With no IO tiles set aside, the compute tiles do their work."""
        return place if self._has_io_tiles else Placement(place.ipu)

    def localised(self, main: Function) -> Function:
        """The functions with copies that bring each operand to where it is needed, and results back."""
        return rewrite_functions(main, lambda body: [step for i in body for step in self._staged(i)])

    def _needs(self, instruction: Instruction) -> Iterator[tuple[View, str, Placement]]:
        if instruction.callees or instruction.kind.name in _ANYWHERE:
            return
        given = instruction.attributes
        for view, mode in zip(instruction.operands, instruction.modes, strict=True):
            place = instruction.placement
            if instruction.kind.placements is not None:  # a copy between IPUs or tile sets
                place = given["source"] if mode == READ else given["destination"]
            if view.buffer.role != "constant":
                yield view, mode, self.actual(place)

    def _spread(self, placed: Iterable[Buffer]) -> None:
        """A buffer that is only copied lives with what it is copied to or from."""
        reached = list(placed)
        for buffer in reached:
            for other in self._copied.get(buffer, ()):
                if other not in self._places:
                    self._places[other] = self._places[buffer]
                    reached.append(other)

    def _staged(self, instruction: Instruction) -> list[Instruction]:
        before, after, stand_ins = [], [], dict[View, View]()
        for view, mode, place in self._needs(instruction):
            if self._places[view.buffer] == place or instruction.kind.placements is not None:
                continue
            if view not in stand_ins:
                stand_ins[view] = temporary(view.dtype, view.shape, view.buffer.tensor)
                self._places[stand_ins[view].buffer] = place
            if mode != WRITE:
                before.append(copy_instruction(stand_ins[view], view, instruction.origin, place))
            if mode != READ:
                after.append(copy_instruction(view, stand_ins[view], instruction.origin, place))
        if not stand_ins:
            return [instruction]
        return [*before, instruction.with_operands(stand_ins.get(v, v) for v in instruction.operands), *after]


def _copied_pairs(instruction: Instruction) -> Iterator[tuple[Buffer, Buffer]]:
    pairs = [
        (argument.buffer, parameter)
        for callee, arguments in instruction.calls()
        for argument, parameter in zip(arguments, callee.parameters, strict=True)
    ]
    if instruction.kind.name in ("copy", "bitcast"):
        pairs.append((instruction.operands[0].buffer, instruction.operands[1].buffer))
    return (pair for pair in pairs if pair[0].role != "constant")
