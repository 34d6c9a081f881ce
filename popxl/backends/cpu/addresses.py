"""Where each buffer lives in the engine's memory."""

from __future__ import annotations

import mmap
import os
import sys
from collections.abc import Iterable, Sequence

import _popxl_engine
import numpy as np

from popxl import dtypes
from popxl._base import pages
from popxl._ir import Buffer, Constant, View
from popxl.compiler import Function, Program
from popxl.compiler.memory import ALIGNMENT, aligned
from popxl.compiler.remote_memory import LOAD_ENTRY, OWN_ENTRY
from popxl.utils import Array

Operand = tuple[int, int, str, tuple[int, ...], tuple[int, ...]]

_POOLED_BYTES = 4096  # constants up to this size share one array
# Follows each large variable, so that a weight and its moments do not compete for the same cache sets.
_STAGGER_BYTES = 5 * ALIGNMENT
# Lets a mapping exceed the machine's memory. Python names the flag only from 3.13.
_NO_RESERVE = 0x4000 if sys.platform == "linux" else 0


def sparse_zeros(nbytes: int) -> Array:
    """Bytes of which few may ever be written. The system provides them as they are, in small pages, unreserved."""
    if not nbytes or sys.platform == "win32":
        return pages.zeros((nbytes,))
    try:
        return np.frombuffer(mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE | _NO_RESERVE), np.uint8)
    except (OSError, OverflowError):
        raise MemoryError(
            f"this machine cannot provide {nbytes:,} bytes of variables or remote buffers"
        ) from None


def could_provide(nbytes: int) -> bool:
    """Whether the system would back so many bytes, which it never judges while they come as several arrays."""
    if nbytes <= os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"):
        return True
    try:
        mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE).close()  # there may be swap space
    except (OSError, OverflowError):
        return False
    return True


def element_alignment(buffer: Buffer) -> int:
    """What the engine needs of the buffer's address."""
    return min(buffer.dtype.itemsize, 8)


class Addresses:
    """The slot and byte offset of every buffer.

    Attributes:
        unwritten: With `shares`, the variables that only the host writes. Each has a slot of its own.
        state: The slot that holds one replica's other variables.
        state_bytes: Its size.
        remote: The slot that holds one replica's remote buffers.
        remote_bytes: Its size.
        sources: For each lent table, the buffer in that slot which says where each entry is.
        zero: An int32 operand of one element, which is 0.
        shared: The read-only array behind each slot of constants.
    """

    def __init__(
        self, plan: _popxl_engine.Plan, functions: Sequence[Function], program: Program, shares: bool
    ) -> None:
        self.places: dict[Buffer, tuple[int, int]] = {}
        self.shared: dict[int, Array] = {}
        used = {view.buffer: None for function in functions for i in function.body for view in i.operands}
        self._place_constants(plan, [buffer for buffer in used if buffer.role == "constant"])
        body = [instruction for function in functions for instruction in function.body]
        written = {program.noise_key, *(view.buffer for instruction in body for view in instruction.written)}
        self.unwritten = [b for b in program.variables.values() if shares and b.size and b not in written]
        for buffer in self.unwritten:
            slot = plan.add_slot(buffer.nbytes, element_alignment(buffer), writable=False, external=True)
            self.places[buffer] = slot, 0
        others = [buffer for buffer in program.variables.values() if buffer not in self.places]
        self.state, self.state_bytes = self._place_persistent(plan, others)
        lent = {i.attributes["remote_buffer"] for i in body if i.kind in (LOAD_ENTRY, OWN_ENTRY)}
        self.sources = {
            table: Buffer(dtypes.int32, table.shape[:1], "remote")
            for remote, table in program.remote_buffers.items()
            if remote in lent
        }
        remote = [*program.remote_buffers.values(), *self.sources.values()]
        self.remote, self.remote_bytes = self._place_persistent(plan, remote)

    def _place_persistent(self, plan: _popxl_engine.Plan, buffers: Iterable[Buffer]) -> tuple[int, int]:
        """Lay the buffers out in a new slot, and return it with its size."""
        offsets, nbytes = {}, 0
        for buffer in buffers:
            offsets[buffer] = nbytes
            nbytes += aligned(buffer.nbytes) + (_STAGGER_BYTES if buffer.nbytes >= 4096 else 0)
        slot = plan.add_slot(nbytes, ALIGNMENT, writable=True, external=True)
        self.places.update((buffer, (slot, offset)) for buffer, offset in offsets.items())
        return slot, nbytes

    def _place_constants(self, plan: _popxl_engine.Plan, constants: list[Buffer]) -> None:
        pool = pages.zeros(
            (ALIGNMENT + sum(aligned(b.nbytes) for b in constants if b.nbytes <= _POOLED_BYTES),)
        )
        pool_slot, used = plan.add_slot(pool.nbytes, ALIGNMENT, writable=False, external=True), ALIGNMENT
        self.shared[pool_slot] = pool
        self.zero: Operand = pool_slot, 0, "int32", (1,), (1,)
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
        place = (
            (_popxl_engine.INDEX_SLOT, view.offset) if view.buffer.role == "positions" else self.address(view)
        )
        return *place, view.buffer.dtype.name, view.shape, view.strides
