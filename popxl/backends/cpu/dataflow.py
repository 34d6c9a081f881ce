"""Follows values through a function's instructions, for passes that put one kernel in the place of several."""

from __future__ import annotations

import bisect
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from popxl import dtypes, ops
from popxl._ir import Buffer, View
from popxl._ir.storage.overlap import may_overlap
from popxl.backends.cpu.kernel_call import VECTOR_FLOATS
from popxl.compiler import Instruction
from popxl.compiler.passes.prune import prune
from popxl.compiler.program import COPY, READ, WRITE


class Access(NamedTuple):
    """A view, and the position of the instruction that reads or writes it."""

    view: View
    position: int


class Dataflow:
    """A value is known by the position of the instruction that writes it, as its last operand."""

    def __init__(self, body: list[Instruction]) -> None:
        self.body = body
        self._uses: dict[Buffer, list[int]] = defaultdict(list)
        self._writes: dict[Buffer, list[int]] = defaultdict(list)
        self._replaced: dict[int, Instruction | None] = {}
        for position, instruction in enumerate(body):
            for buffer in {view.buffer for view in instruction.operands}:
                self._uses[buffer].append(position)
            for buffer in {view.buffer for view in instruction.written}:
                self._writes[buffer].append(position)

    def definer(self, view: View, position: int) -> int | None:
        """The instruction that last wrote the view's buffer, if that is a temporary and it wrote all of it."""
        writes = self._writes[view.buffer]
        index = bisect.bisect_left(writes, position)
        if not index or view.buffer.role != "temporary":
            return None
        writer = self.body[writes[index - 1]]
        result = writer.operands[-1]
        defines = result.buffer is view.buffer and result.is_whole and writer.modes[-1] == WRITE
        return writes[index - 1] if defines else None

    def users(self, position: int) -> list[int] | None:
        """What reads an instruction's result, or None unless that is a whole temporary."""
        result = self.body[position].operands[-1]
        if self.definer(result, position + 1) != position:
            return None
        found = []
        for later in self.uses_after(result, position):
            user = self.body[later]
            ends = self.definer(result, later + 1) == later
            if not ends or any(view.buffer is result.buffer for view in user.operands[:-1]):
                found.append(later)
            if ends:
                break
        return found

    def uses_after(self, view: View, position: int) -> list[int]:
        """The later instructions that touch the view's buffer."""
        return self._between(self._uses, view, position, len(self.body))

    def original(self, read: Access) -> Access:
        """The source of a copy or of a cast to float32, for a kernel that takes any strides and widens."""
        view, position = read
        definer = self.definer(view, position)
        if definer is None:
            return read
        kind, source = self.body[definer].kind, self.body[definer].operands[0]
        if not (kind is COPY or (kind is ops.cast.kind and view.dtype is dtypes.float32)):
            return read
        earlier = source.select(view.offset, view.shape, view.strides)
        if earlier is None or source.dtype not in VECTOR_FLOATS:
            return read
        return (
            read
            if self.is_written(Access(earlier, definer), len(self.body))
            else self.original(Access(earlier, definer))
        )

    def is_written(self, read: Access, last: int) -> bool:
        """Whether anything overwrites what was read, up to and including position `last`."""
        writers = self._between(self._writes, read.view, read.position, last)
        return any(may_overlap(read.view, view) for later in writers for view in self.body[later].written)

    def is_written_once(self, view: View) -> bool:
        """Whether only one instruction writes the view's buffer."""
        return len(self._writes[view.buffer]) == 1

    def can_hoist(self, write: Access, first: int) -> bool:
        """Whether a write may happen at an earlier position."""
        return write.view.buffer.role == "temporary" and not self._is_used(
            write.view, first - 1, write.position - 1
        )

    def _is_used(self, view: View, after: int, last: int) -> bool:
        users = self._between(self._uses, view, after, last)
        return any(may_overlap(view, other) for later in users for other in self.body[later].operands)

    def can_gather(self, reads: Sequence[Access], writes: Sequence[Access]) -> bool:
        """Whether one instruction can make all these accesses, in the place of the last write."""
        last = max(position for _, position in writes)
        if any(self.is_written(read, last) for read in reads):
            return False
        if any(self._is_used(view, position, last) for view, position in writes):
            return False
        views = [view for view, _ in (*writes, *reads)]
        return all(position <= last for _, position in reads) and not any(
            may_overlap(views[index], other) for index in range(len(writes)) for other in views[index + 1 :]
        )

    def are_free(self, positions: Iterable[int]) -> bool:
        """Whether none of the instructions has been replaced."""
        return self._replaced.keys().isdisjoint(positions)

    def replace(self, members: Iterable[int], kernels: dict[int, Instruction]) -> None:
        """Drop some instructions, and put kernels at some of their positions."""
        self._replaced |= {**dict.fromkeys(members), **kernels}

    def finish(self) -> list[Instruction]:
        """The new body."""
        if not self._replaced:
            return self.body
        body = (self._replaced.get(position, old) for position, old in enumerate(self.body))
        return prune([instruction for instruction in body if instruction is not None])

    @staticmethod
    def _between(positions: dict[Buffer, list[int]], view: View, after: int, last: int) -> list[int]:
        own = positions[view.buffer]
        return own[bisect.bisect_right(own, after) : bisect.bisect_right(own, last)]


def modes(reads: Sequence[object], writes: Sequence[object]) -> str:
    """Those of a kernel whose reads come first."""
    return READ * len(reads) + WRITE * len(writes)
