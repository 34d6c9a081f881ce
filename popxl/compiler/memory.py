"""Plans a function's temporaries into one arena."""

from __future__ import annotations

import bisect
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import NamedTuple

from popxl._ir import Buffer
from popxl.compiler.program import Instruction

ALIGNMENT = 64
_SMALL_ARENA = 1 << 20  # not worth a second try


def aligned(nbytes: int) -> int:
    """The size rounded up to whole cache lines."""
    return -(-nbytes // ALIGNMENT) * ALIGNMENT


def lifetimes(body: Sequence[Instruction]) -> dict[Buffer, list[int]]:
    """The positions of the first and the last instruction that use each temporary."""
    lives: dict[Buffer, list[int]] = {}
    for position, instruction in enumerate(body):
        for view in instruction.operands:
            if view.buffer in lives:
                lives[view.buffer][1] = position
            elif view.buffer.role == "temporary":
                lives[view.buffer] = [position, position]
    return lives


class Arena(NamedTuple):
    """The byte offset of each temporary, and the size of all."""

    offsets: dict[Buffer, int]
    nbytes: int


class _BestFit:
    """Hands out the smallest gap that fits, and merges neighbouring gaps."""

    def __init__(self) -> None:
        self.top = 0
        self.gaps: list[tuple[int, int]] = []  # (size, start), sorted
        self.size_at: dict[int, int] = {}
        self.start_before: dict[int, int] = {}  # by where the gap ends

    def allocate(self, size: int) -> int:
        index = bisect.bisect_left(self.gaps, (size, 0))
        if index == len(self.gaps):
            start = self.start_before.get(self.top, self.top)
            self._close(start)
            self.top = start + size
            return start
        start = self.gaps[index][1]
        self._open(start + size, self._close(start) - size)
        return start

    def free(self, start: int, size: int) -> None:
        first = self.start_before.get(start, start)
        self._open(first, self._close(first) + size + self._close(start + size))

    def _open(self, start: int, size: int) -> None:
        if size:
            bisect.insort(self.gaps, (size, start))
            self.size_at[start], self.start_before[start + size] = size, start

    def _close(self, start: int) -> int:
        """Remove the gap that starts here, if there is one, and return its size."""
        size = self.size_at.pop(start, 0)
        if size:
            del self.gaps[bisect.bisect_left(self.gaps, (size, start))], self.start_before[start + size]
        return size


def _place(lives: dict[Buffer, tuple[int, int]]) -> Arena:
    """Allocate and free in the order of time."""
    starting: dict[int, list[Buffer]] = defaultdict(list)
    ending: dict[int, list[Buffer]] = defaultdict(list)
    for buffer, (first, last) in lives.items():
        starting[first].append(buffer)
        ending[last].append(buffer)
    space, offsets = _BestFit(), {}
    for time in sorted(starting.keys() | ending.keys()):
        for buffer in starting.get(time, ()):
            offsets[buffer] = space.allocate(aligned(buffer.nbytes or 1))
        for buffer in ending.get(time, ()):
            space.free(offsets[buffer], aligned(buffer.nbytes or 1))
    return Arena(offsets, space.top)


def plan_arena(body: Sequence[Instruction], reuse: bool = True, elsewhere: Collection[Buffer] = ()) -> Arena:
    """Give each temporary an offset, except those kept `elsewhere`. With `reuse`, freed memory is reused."""
    lives = {
        buffer: (first, last if reuse else len(body))
        for buffer, (first, last) in lifetimes(body).items()
        if buffer not in elsewhere
    }
    forwards = _place(lives)
    if forwards.nbytes < _SMALL_ARENA:
        return forwards
    # Small buffers break up the gaps that later, larger ones need. With time reversed, they often come last.
    backwards = _place({buffer: (-last, -first) for buffer, (first, last) in lives.items()})
    return min(forwards, backwards, key=lambda arena: arena.nbytes)
