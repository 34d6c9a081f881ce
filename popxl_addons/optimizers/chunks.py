"""Goes through a large tensor in flat chunks, by a loop."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import popxl
from popxl import Tensor, ops
from popxl_addons.transforms.repeat_graph import repeating_in_sequence


def chunk_size(length: int, rows: int, bound: int) -> int:
    """How many of each row's `length` elements to take at a time, for about `bound` at most from all the rows.

    The number of chunks is a power of two, which divides most lengths and which many tensors have in common.
    """
    count = 1 << (max(length * rows - 1, 0) // bound).bit_length()
    return -(-length // count)


@dataclass(frozen=True)
class Chunk:
    """Number `index` of `count` runs of `size` elements, which begin at element `start` of each row of a tensor.

    Attributes:
        entry: Its number among all the tensor's chunks.
    """

    start: int
    count: int
    size: int
    index: Tensor
    entry: Tensor | int

    @classmethod
    def first(cls, length: int, size: int) -> Chunk:
        """The first of those that are full. `advance` makes it the next."""
        cursor = ops.init((), popxl.uint32, "chunk")
        return cls(0, length // size, size, cursor, cursor)

    @classmethod
    def rest(cls, length: int, size: int) -> Chunk:
        """What the full ones leave."""
        count, rest = divmod(length, size)
        return cls(count * size, 1, rest, popxl.constant(0, popxl.uint32), count)

    def advance(self) -> None:
        """Add the op that moves on to the next."""
        ops.add_(self.index, popxl.constant(1, popxl.uint32))

    def take(self, t: Tensor, rows: int = 1) -> Tensor:
        """A flat copy of this part of each row."""
        return ops.dynamic_slice(self._table(t, rows), self.index, [1], [1], True, zero_OOR=True).flatten_()

    def put(self, t: Tensor, part: Tensor, rows: int = 1) -> None:
        """Overwrite what `take` reads."""
        part = part.reshape_((rows, 1, self.size))
        ops.dynamic_update_(self._table(t, rows), self.index, part, [1], [1], True, skip_OOR=True)

    def _table(self, t: Tensor, rows: int) -> Tensor:
        stop = self.start + self.count * self.size
        runs = ops.slice_(t.reshape_((rows, t.nelms // rows)), self.start, stop, axis=1)
        return runs.reshape_((rows, self.count, self.size))


def for_each_chunk(length: int, size: int, body: Callable[[Chunk], object]) -> None:
    """Add a loop over the full chunks, and then the same ops for the rest."""
    chunk = Chunk.first(length, size)
    with repeating_in_sequence(chunk.count, "chunks"):
        body(chunk)
        chunk.advance()
    if length % size:
        body(Chunk.rest(length, size))
