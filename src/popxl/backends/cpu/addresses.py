"""Where each buffer lives in the engine's memory."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from popxl import _engine
from popxl.compiler import Function
from popxl.compiler.memory import ALIGNMENT, aligned
from popxl.storage.view import Buffer, View
from popxl.tensor import Constant
from popxl.utils import Array

Operand = tuple[int, int, str, tuple[int, ...], tuple[int, ...]]

_POOLED_BYTES = 4096  # constants up to this size share one array
# Follows each large variable, so that a weight and its moments do not compete for the same cache sets.
_STAGGER_BYTES = 5 * ALIGNMENT


def aligned_zeros(nbytes: int) -> Array:
    """Bytes that start on a cache line. The system provides pages only as they are touched."""
    memory = np.zeros(nbytes + ALIGNMENT, np.uint8)
    return memory[-memory.ctypes.data % ALIGNMENT :][:nbytes]


def element_alignment(buffer: Buffer) -> int:
    """What the engine needs of the buffer's address."""
    return min(buffer.dtype.itemsize, 8)


class Addresses:
    """The slot and byte offset of every buffer.

    Attributes:
        state: The slot that holds one replica's variables and other persistent buffers.
        state_bytes: Its size.
        shared: The read-only array behind each slot of constants.
    """

    def __init__(
        self, plan: _engine.Plan, functions: Iterable[Function], persistent: Iterable[Buffer]
    ) -> None:
        self.places: dict[Buffer, tuple[int, int]] = {}
        self.shared: dict[int, Array] = {}
        used = {view.buffer: None for function in functions for i in function.body for view in i.operands}
        self._place_constants(plan, [buffer for buffer in used if buffer.role == "constant"])
        offsets, self.state_bytes = {}, 0
        for buffer in persistent:
            offsets[buffer] = self.state_bytes
            self.state_bytes += aligned(buffer.nbytes) + (_STAGGER_BYTES if buffer.nbytes >= 4096 else 0)
        self.state = plan.add_slot(self.state_bytes, ALIGNMENT, writable=True, external=True)
        self.places.update((buffer, (self.state, offset)) for buffer, offset in offsets.items())

    def _place_constants(self, plan: _engine.Plan, constants: list[Buffer]) -> None:
        pool = aligned_zeros(sum(aligned(b.nbytes) for b in constants if b.nbytes <= _POOLED_BYTES))
        pool_slot, used = plan.add_slot(pool.nbytes, ALIGNMENT, writable=False, external=True), 0
        self.shared[pool_slot] = pool
        for buffer in constants:
            assert isinstance(buffer.tensor, Constant)
            data = buffer.tensor.data.reshape(-1).view(np.uint8)
            if buffer.nbytes <= _POOLED_BYTES:
                pool[used : used + buffer.nbytes] = data
                self.places[buffer] = pool_slot, used
                used += aligned(buffer.nbytes)
            else:
                slot = plan.add_slot(buffer.nbytes, element_alignment(buffer), writable=False, external=True)
                self.shared[slot], self.places[buffer] = data, (slot, 0)

    def address(self, view: View) -> tuple[int, int]:
        """The slot and byte offset of a view's first element."""
        slot, offset = self.places[view.buffer]
        return slot, offset if 0 in view.shape else offset + view.offset * view.buffer.dtype.itemsize

    def operand(self, view: View) -> Operand:
        """A view as the engine takes it."""
        return *self.address(view), view.buffer.dtype.name, view.shape, view.strides
