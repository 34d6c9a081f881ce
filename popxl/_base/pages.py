"""Large arrays as pages of memory: allocating them, walking them a piece at a time, and giving pages back."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import math
import mmap
import pickle
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from popxl._base.host_data import Array

PAGED_BYTES = 1 << 18  # from this size, `zeros` gives an array a mapping of its own
PIECE_BYTES = 1 << 21  # also the size of a huge page, and the most that one page fault maps

_CACHE_LINE = 64
_LEAST_RELEASED = 1 << 14
# Bits of an entry of Linux's /proc/self/pagemap, counted from the 61st.
_FILE, _SWAPPED, _PRESENT = 1, 2, 4


class Pages(mmap.mmap):
    """A private mapping that popxl made, and so may replace parts of.

    Attributes:
        has_files: Whether files back any of it.
        is_snapshot: Whether it is never written, and all its whole pages can be read again from files.
    """

    has_files = is_snapshot = False


@functools.cache
def libc() -> ctypes.CDLL:
    """For the calls that Python's mmap module makes only on a whole mapping of its own."""
    library, size, number = ctypes.CDLL(None, use_errno=True), ctypes.c_size_t, ctypes.c_int
    library.mmap.argtypes = [size, size, number, number, number, ctypes.c_int64]
    library.mmap.restype = size
    library.madvise.argtypes = [size, size, number]
    return library


def zeros(shape: tuple[int, ...], dtype: Any = np.uint8) -> Array:
    """An array that starts on a cache line. The system provides a large one's pages only as they are written."""
    nbytes = math.prod(shape) * np.dtype(dtype).itemsize
    if nbytes < PAGED_BYTES:
        memory = np.zeros(nbytes + _CACHE_LINE, np.uint8)
        return np.ndarray(shape, dtype, memory.data, -memory.ctypes.data % _CACHE_LINE)
    huge = nbytes // PIECE_BYTES * PIECE_BYTES
    try:
        pages = Pages(-1, nbytes + PIECE_BYTES * bool(huge), mmap.MAP_PRIVATE)
    except (OSError, OverflowError):
        raise MemoryError(f"this machine cannot allocate {nbytes:,} bytes") from None
    start = -np.frombuffer(pages, np.uint8).ctypes.data % PIECE_BYTES if huge else 0
    if huge and sys.platform == "linux":
        with contextlib.suppress(
            OSError, AttributeError
        ):  # the kernel, or Python's build, may lack huge pages
            pages.madvise(mmap.MADV_NOHUGEPAGE)  # the last one would be mostly waste
            pages.madvise(mmap.MADV_HUGEPAGE, start, huge)
    array: Array = np.frombuffer(pages, np.uint8, nbytes, start).view(dtype)
    return array.reshape(shape)


def discard(array: Array) -> None:
    """Give up the contents of all of an array from `zeros`, and with them its memory if it is large."""
    if isinstance(pages := owner_of(array), Pages):
        pages.madvise(mmap.MADV_DONTNEED)


def trim_heap() -> None:
    """Give back the pages that glibc's allocator has kept for reuse, which `zeros` cannot use."""
    if hasattr(libc(), "malloc_trim"):
        libc().malloc_trim(0)


def bases_of(array: Array) -> Iterator[Any]:
    """The array, then each object that the last one takes its memory from."""
    item: Any = array
    while item is not None:
        yield item
        is_buffer = isinstance(item, memoryview | pickle.PickleBuffer)
        item = memoryview(item).obj if is_buffer else getattr(item, "base", None)


def owner_of(array: Array) -> Any:
    """The object that holds an array's memory."""
    *_, owner = bases_of(array)
    return owner


def as_bytes(array: Array) -> Array:
    """A flat view of the bytes of a contiguous array."""
    return np.asarray(array).reshape(-1).view(np.uint8)


def byte_range(array: Array) -> tuple[int, int]:
    """The address of an array's lowest byte, and that after its highest."""
    reaches = [(size - 1) * stride for size, stride in zip(array.shape, array.strides, strict=True) if size]
    start = array.ctypes.data + sum(reach for reach in reaches if reach < 0)
    return start, start + sum(map(abs, reaches)) + array.itemsize


def _page_states(start: int, end: int) -> Array:
    """The pagemap's bits for each page between two page boundaries. Empty if the system does not say."""
    try:
        with open("/proc/self/pagemap", "rb", buffering=0) as table:
            table.seek(start // mmap.PAGESIZE * 8)
            return np.frombuffer(
                table.read(max(0, end - start) // mmap.PAGESIZE * 8), np.uint64
            ) >> np.uint64(61)
    except OSError:
        return np.zeros(0, np.uint64)


def _is_private(states: Array) -> Array:
    """Which pages hold what no file has."""
    return np.asarray((states == _PRESENT) | (states & _SWAPPED != 0))


def _whole_pages(start: int, end: int) -> tuple[int, int]:
    return start + -start % mmap.PAGESIZE, end - end % mmap.PAGESIZE


def private_share(array: Array) -> float:
    """The share of a large array's pages that no file has and that take memory, or 1 if that is unknown."""
    states = _page_states(*_whole_pages(*byte_range(array)))
    return float(_is_private(states).mean()) if states.size else 1.0


def _may_have_file(array: Array) -> bool:
    """Whether it could have enough pages of a file to be worth giving back."""
    if array.nbytes < _LEAST_RELEASED:
        return False
    owner = owner_of(array)
    return owner.has_files if isinstance(owner, Pages) else not isinstance(owner, np.ndarray)


def release_pages(array: Array) -> None:
    """Leave in their file those pages of an array that a mapped file has, until they are next read.

    No value changes, whatever the array. It does nothing to ordinary memory, or on systems other than Linux.
    """
    if not _may_have_file(array):
        return
    owner = owner_of(array)
    start, end = byte_range(array)
    # Reading it has also mapped the pages around it. But another thread's write to one of those could be lost.
    if isinstance(owner, Pages) or (
        isinstance(owner, mmap.mmap) and (memoryview(owner).readonly or threading.active_count() == 1)
    ):
        first, last = byte_range(np.frombuffer(owner, np.uint8))
        start, end = max(first, start - start % PIECE_BYTES), min(last, end + -end % PIECE_BYTES)
    start, end = _whole_pages(start, end)
    states = _page_states(start, end)
    if (states == _PRESENT | _FILE).any():
        edges = np.flatnonzero(np.diff(np.concatenate([[True], _is_private(states), [True]])))
        for first, last in (edges * mmap.PAGESIZE).reshape(-1, 2).tolist():
            libc().madvise(start + first, last - first, mmap.MADV_DONTNEED)


def piece_indices(array: Array) -> Iterator[tuple[Any, ...]]:
    """Indices that cut an array, in C order, into views of at most `PIECE_BYTES`."""
    if array.nbytes <= PIECE_BYTES:
        yield (...,)
        return
    axis, inner = 0, array.nbytes // len(array)
    while inner > PIECE_BYTES:
        axis += 1
        inner //= array.shape[axis]
    step = PIECE_BYTES // inner
    for outer in np.ndindex(array.shape[:axis]):
        yield from ((*outer, slice(start, start + step)) for start in range(0, array.shape[axis], step))


def in_pieces(array: Array) -> Iterator[Array]:
    """Views that cut an array, in C order, into pieces of a few MB. Each gets `release_pages` after its turn."""
    for index in piece_indices(array):
        yield array[index]
        release_pages(array[index])


def is_zero(array: Array) -> bool:
    """Whether an array is contiguous, and every bit of it is 0."""
    return array.flags.c_contiguous and not any(
        piece[:_CACHE_LINE].any() or piece.max(initial=0) for piece in in_pieces(as_bytes(array))
    )


def copy_into(
    target: Array, source: Array, convert: Callable[[Array], Array] | None = None, is_blank: bool = False
) -> None:
    """`target[...] = convert(source)`, a piece at a time, so that no mapped file is ever in memory whole.

    If the target `is_blank`, zeros are not written to it, and so take no memory.
    """
    is_plain = not (convert or is_blank or _may_have_file(source) or _may_have_file(target))
    if is_plain or source.nbytes < _LEAST_RELEASED or np.may_share_memory(target, source):
        target[...] = convert(source) if convert else source
        return
    order = np.argsort([-abs(stride) for stride in source.strides], kind="stable")  # to read each page once
    target, source = np.asarray(target).transpose(order), np.asarray(source).transpose(order)
    for index in piece_indices(source):
        piece = convert(source[index]) if convert else source[index]
        if not (is_blank and is_zero(piece)):
            target[index] = piece
            release_pages(target[index])
        release_pages(source[index])


def copy_of(array: Array) -> Array:
    """A C-ordered copy, in memory from `zeros`."""
    copy = zeros(array.shape, array.dtype)
    copy_into(copy, array, is_blank=True)
    return copy
