"""Decides which IPU and tile set holds each buffer. The IPU model and the Poplar back end both read the answer."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

from popxl._ir import Buffer, Family, Placement
from popxl.compiler.program import COPY, READ, Function, Instruction, Program, functions_under
from popxl.ops.assign import init


def only_fills(instruction: Instruction) -> bool:
    """Whether an instruction is a copy or an `init`. Those run wherever their result is."""
    return instruction.kind is COPY or instruction.kind is init.kind


class BufferPlacement(dict[Buffer, Placement]):
    """The place of every buffer but the constants, of which each place that reads one has its own copy.

    A buffer is where it is first written, or else where it is first read. A call uses each argument where its
    parameter is. A buffer that is only copied is with what it is copied from or to, and failing that where its
    first op was made.

    The Program is placed as it was before any op was decomposed, so its buffers have the same places for every
    back end. What the decompositions added is placed afterwards, by the same rules.
    """

    def __init__(self, program: Program) -> None:
        self._has_io_tiles = bool(program.options.numIOTiles)
        self._copied_with: dict[Buffer, list[Buffer]] = defaultdict(list)
        self._extend(program.lowered_main)
        self._extend(program.main)

    def actual(self, place: Placement) -> Placement:
        """Where work for a place is done. With no IO tiles set aside, the compute tiles do theirs."""
        return place if self._has_io_tiles or place.tile_set == "compute" else Placement(place.ipu)

    def operand_places(self, instruction: Instruction) -> tuple[Placement, ...]:
        """Where an instruction uses each operand. One that is held elsewhere has to be copied."""
        here, operands = self.actual(instruction.placement), instruction.operands
        if only_fills(instruction):
            return (self[operands[-1].buffer],) * len(operands)
        required = zip(operands, self._required(instruction), strict=True)
        return tuple([place or self.get(view.buffer, here) for view, place in required])

    def _extend(self, main: Function) -> None:
        """Place the buffers that have no place yet."""
        instructions: list[Instruction] = []
        for function in functions_under(main):  # callees first, since their parameters place the arguments
            pending = [i for i in function.body if i.callees or any(v.buffer not in self for v in i.operands)]
            self._place_by_use(pending)
            instructions += pending
        self._join(
            (argument.buffer, parameter)
            for instruction in instructions
            for callee, arguments in instruction.calls()
            for argument, parameter in zip(arguments, callee.parameters, strict=True)
        )
        for instruction in instructions:
            parameters = [parameter for callee in instruction.callees for parameter in callee.parameters]
            for buffer in (*(view.buffer for view in instruction.operands), *parameters):
                if buffer not in self and buffer.role != "constant":
                    self[buffer] = self.actual(instruction.placement)
                    self._spread([buffer])

    def _required(self, instruction: Instruction) -> tuple[Placement | None, ...]:
        """Where an instruction must have each operand, or None if any place will do."""
        attributes, count = instruction.attributes, len(instruction.operands)
        if instruction.callees:
            parameters = [self.get(p) for callee in instruction.callees for p in callee.parameters]
            return (*[None] * (count - len(parameters)), *parameters)
        if only_fills(instruction):
            return (None,) * count
        if instruction.kind.family is Family.DEVICE_COPY:
            return self.actual(attributes["source"]), self.actual(attributes["destination"])
        here = self.actual(instruction.placement)
        if instruction.kind.family is Family.COLLECTIVE and "ipus" in attributes:
            return tuple(here._replace(ipu=ipu) for ipu in attributes["ipus"]) * 2
        return (here,) * count

    def _place_by_use(self, instructions: list[Instruction]) -> None:
        written: dict[Buffer, Placement] = {}
        read: dict[Buffer, Placement] = {}
        copies = []
        for instruction in instructions:
            free = []
            uses = zip(instruction.operands, instruction.modes, self._required(instruction), strict=True)
            for view, mode, place in uses:
                if place is None:
                    free.append(view.buffer)
                elif view.buffer not in self and view.buffer.role != "constant":
                    (read if mode == READ else written).setdefault(view.buffer, place)
            if len(free) == 2:  # a copy, or a call that only passes one argument on to another
                copies.append((free[0], free[1]))
        self.update(read | written)
        self._join(copies)

    def _join(self, copies: Iterable[tuple[Buffer, Buffer]]) -> None:
        """Note the two ends of some copies, and give each end that has no place yet the other's."""
        ends: list[Buffer] = []
        for first, second in copies:
            if "constant" not in (first.role, second.role):
                self._copied_with[first].append(second)
                self._copied_with[second].append(first)
                ends += first, second
        self._spread(buffer for buffer in dict.fromkeys(ends) if buffer in self)

    def _spread(self, placed: Iterable[Buffer]) -> None:
        reached = list(placed)
        for buffer in reached:
            for other in self._copied_with.pop(buffer, ()):
                if other not in self:
                    self[other] = self[buffer]
                    reached.append(other)
