"""Decides which buffers lie on tiles that the user chose. All others are spread evenly."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator

from popxl._ir import Buffer, Family, View
from popxl._ir.tensor.tiled import Indices
from popxl.compiler.placement import BufferPlacement, only_fills
from popxl.compiler.program import READ, Instruction, Program
from popxl.ops.arithmetic import add_n
from popxl.ops.tiles import put

# These write their results wherever they are wanted, at no further cost.
_ARRIVALS = (Family.HOST_TRANSFER, Family.REMOTE_TRANSFER, Family.DEVICE_COPY)


def required_tiles(instruction: Instruction) -> Iterator[tuple[View, str, Indices]]:
    """The operands that an op of `popxl.tiles` needs on certain tiles, with their modes and those tiles."""
    tiles = instruction.attributes["tiles"]
    for view, mode in zip(instruction.operands, instruction.modes, strict=True):
        if mode != READ or instruction.kind is not put.kind:
            yield view, mode, instruction.attributes.get("source_tiles", tiles) if mode == READ else tiles


def varying_reads(instruction: Instruction) -> list[View]:
    """What an instruction reads, apart from single numbers."""
    reads = instruction.operands[: len(instruction.names)]
    return [view for view in reads if any(view.strides)]


def _computes(instruction: Instruction) -> bool:
    """Whether an instruction decides where its results lie. A copy does only if it rearranges."""
    if only_fills(instruction):
        return not all(view.is_whole for view in varying_reads(instruction))
    return not instruction.callees and instruction.kind.family not in _ARRIVALS


class TileMapping(dict[Buffer, Indices]):
    """For a buffer with n tiles, the i-th of its n equal parts is on the i-th of them.

    The results of `popxl.tiles` are where it says. A parameter is with its arguments, which keeps a loop's carried
    values in place, and an elementwise result is with its operands if they all lie alike. What is copied or put
    onto tiles is there from the start, unless an op computes it or it is on another IPU.
    """

    def __init__(self, program: Program, placement: BufferPlacement | None = None) -> None:
        instructions = [instruction for function in program.functions for instruction in function.body]
        on_tiles = [instruction for instruction in instructions if instruction.kind.on_tiles]
        if not on_tiles:
            return
        self._placement = placement or BufferPlacement(program)
        self._computed = {view.buffer for i in instructions if _computes(i) for view in i.written}
        # For each buffer, those that follow it, each with all the buffers that must then lie alike.
        self._followers: dict[Buffer, list[tuple[Buffer, list[Buffer]]]] = defaultdict(list)
        for instruction in instructions:
            self._link(instruction)
        required = [use for instruction in on_tiles for use in required_tiles(instruction)]
        self._settle((view, tiles) for view, mode, tiles in required if mode != READ)
        self._settle((view, tiles) for view, mode, tiles in required if mode == READ)
        puts = (i for i in on_tiles if i.kind is put.kind and self._can_start_there(*i.operands))
        self._settle((i.operands[0], i.attributes["tiles"]) for i in puts)

    def of(self, view: View) -> Indices | None:
        """The tiles of a view that is all of its buffer, in order."""
        return self.get(view.buffer) if view.is_whole else None

    def are_together(self, first: View, second: View) -> bool:
        """Whether two views are on one IPU's compute tiles. Each IPU has its own copy of a constant."""
        places = {self._placement.get(view.buffer) for view in (first, second)} - {None}
        return len(places) < 2

    def _can_start_there(self, source: View, target: View) -> bool:
        return source.buffer not in self._computed and self.are_together(source, target)

    def _follow(self, follower: View, *leaders: View) -> None:
        if all(view.is_whole and view.size == follower.size for view in (follower, *leaders)):
            for leader in leaders:
                if self.are_together(follower, leader):
                    self._followers[leader.buffer].append(
                        (follower.buffer, [view.buffer for view in leaders])
                    )

    def _link(self, instruction: Instruction) -> None:
        for callee, arguments in instruction.calls():
            for parameter, argument in zip(callee.parameters, arguments, strict=True):
                self._follow(parameter.whole(), argument)
                self._follow(argument, parameter.whole())
        if (instruction.kind.elementwise or instruction.kind is add_n.kind) and instruction.results:
            result, reads = instruction.results[0], varying_reads(instruction)
            self._follow(result, *reads)
            if only_fills(instruction) and reads and self._can_start_there(reads[0], result):
                self._follow(reads[0], result)

    def _settle(self, wishes: Iterable[tuple[View, Indices]]) -> None:
        reached = []
        for view, tiles in wishes:
            if view.is_whole and view.buffer not in self:
                self[view.buffer] = tiles
                reached.append(view.buffer)
        for buffer in reached:
            for follower, leaders in self._followers.get(buffer, ()):
                if follower not in self and all(self.get(leader) == self[buffer] for leader in leaders):
                    self[follower] = self[buffer]
                    reached.append(follower)
