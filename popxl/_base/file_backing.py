"""Arrays whose pages files back: moving memory to disk, copies that share pages, and the user's mapped files.

The files that are made here have no name, are written once, and go when nothing maps them.
"""

from __future__ import annotations

import contextlib
import ctypes
import mmap
import os
import signal
import sys
import tempfile
import time
from collections.abc import Iterator
from typing import IO

import numpy as np

from popxl._base.host_data import Array
from popxl._base.pages import (
    PAGED_BYTES,
    PIECE_BYTES,
    Pages,
    as_bytes,
    bases_of,
    copy_into,
    is_zero,
    libc,
    owner_of,
    private_share,
    release_pages,
    zeros,
)

LEAST_ON_DISK = 4 << 20  # bytes. For a program that writes less, the old values stay in memory

_MAP_FIXED = 0x10  # on Linux, macOS and the BSDs
_FREE_TRANSFERS = 8
_SHARE_OF_TIME = 0.1


class DiskAllowance:
    """Limits the time that a Session spends on moving old values to disk, should it have new ones very often."""

    def __init__(self) -> None:
        self._since, self._seconds, self._transfers = time.monotonic(), 0.0, 0.0

    @property
    def is_open(self) -> bool:
        """Whether the next transfer may use the disk."""
        is_cheap = self._seconds <= _SHARE_OF_TIME * (time.monotonic() - self._since)
        return self._transfers < _FREE_TRANSFERS or is_cheap

    def count(self, seconds: float, share: float) -> None:
        """Count some share of a whole transfer."""
        self._seconds += seconds
        self._transfers += share

    @contextlib.contextmanager
    def spent(self, share: float) -> Iterator[None]:
        """`count` the time of a block."""
        start = time.monotonic()
        yield
        self.count(time.monotonic() - start, share)


def _new_file(on_disk: bool) -> IO[bytes]:
    if sys.platform == "linux" and not on_disk and hasattr(os, "memfd_create"):
        return open(os.memfd_create("popxl"), "r+b", buffering=0)
    return tempfile.TemporaryFile(buffering=0)


def _map_over(target: Array, descriptor: int, offset: int) -> None:
    """Replace whole pages, in one step, by a private mapping of a file, or by zeros if the descriptor is -1."""
    owner_of(target).has_files = True
    access, address = mmap.PROT_READ | mmap.PROT_WRITE, target.ctypes.data
    flags = mmap.MAP_PRIVATE | _MAP_FIXED | (mmap.MAP_ANON if descriptor < 0 else 0)
    if libc().mmap(address, target.nbytes, access, flags, descriptor, offset) != address:
        raise OSError(ctypes.get_errno(), "mmap failed")


def _fill_through_file(targets: list[Array], source: Array, on_disk: bool) -> bool:
    """Give contiguous parts of `Pages` the source's bytes, from one new file. The source may be one of them.

    If the file cannot be had, as when the disk is full, the rest is copied and the result is False.
    """
    others = [as_bytes(target) for target in targets if target is not source]
    targets, source = list(map(as_bytes, targets)), as_bytes(source)
    done = head = min(source.size, -targets[0].ctypes.data % mmap.PAGESIZE)
    end = source.size - (source.size - head) % mmap.PAGESIZE
    with contextlib.suppress(OSError), _new_file(on_disk) as file:
        while done < end:
            piece = source[done : min(done + PIECE_BYTES, end)]
            descriptor, offset = (-1, 0) if is_zero(piece) else (file.fileno(), done - head)
            if descriptor >= 0 and os.pwrite(descriptor, piece.data, offset) < piece.size:
                break
            os.close(os.dup(file.fileno()))  # a network file system reports a full disk only now
            for target in targets:
                _map_over(target[done : done + piece.size], descriptor, offset)
            release_pages(piece)
            done += piece.size
    for target in others:
        target[:head] = source[:head]
        copy_into(target[done:], source[done:])
    return done == end


def is_paged(array: Array) -> bool:
    """Whether it is part of a large array from `zeros`."""
    return isinstance(owner_of(array), Pages)


def has_files(array: Array) -> bool:
    """Whether it `is_paged`, and files that were made here back some of that memory."""
    return isinstance(owner := owner_of(array), Pages) and owner.has_files


def note_overwritten(array: Array) -> None:
    """Call this if all of an array from `zeros` is being written in memory, to save looking for its files' pages."""
    if has_files(array):
        owner_of(array).has_files = False


def move_to_disk(array: Array) -> None:
    """Have a file on disk hold an array that `is_paged`, in place, unless little of it takes memory."""
    if private_share(array) > 1 / 16:
        _fill_through_file([array], array, on_disk=True)


def write_to_disk(target: Array, source: Array) -> None:
    """`target[...] = source` and `move_to_disk(target)` in one, for contiguous arrays."""
    _fill_through_file([target], source, on_disk=True)


def copy_on_disk(array: Array, is_snapshot: bool = False) -> Array:
    """A copy that a file on disk holds, if it is large. One that `is_snapshot` must never be written."""
    copy = zeros(array.shape, array.dtype)
    if not is_paged(copy):
        copy_into(copy, array)
        return copy
    parts = [(copy, array)] if array.flags.c_contiguous else zip(copy, array, strict=True)
    succeeded = [_fill_through_file([target], source, on_disk=True) for target, source in parts]
    owner_of(copy).is_snapshot = is_snapshot and succeeded == [True]
    return copy


def spilled(array: Array) -> Array:
    """A writable, C-ordered copy. A large one waits in an unnamed file, and takes memory only as it is read."""
    return (
        np.array(array, order="C")
        if array.nbytes < PAGED_BYTES
        else copy_on_disk(np.asarray(array, order="C"))
    )


def mapped_bytes(file: IO[bytes], offset: int, size: int) -> Array:
    """Bytes that a file has, to be read before it changes. Unlike an np.memmap, they keep no descriptor open."""
    if size >= PAGED_BYTES:
        head = offset % mmap.PAGESIZE
        region = zeros((head + size + -(head + size) % mmap.PAGESIZE,))
        with contextlib.suppress(OSError):  # some file systems cannot map
            _map_over(region, file.fileno(), offset - head)
            return region[head : head + size]
    file.seek(offset)
    return np.frombuffer(file.read(size), np.uint8)


def twin_of(array: Array) -> Array:
    """A copy of all of an array from `zeros`. If that is large, the two share each page until one writes it."""
    twin = zeros(array.shape, array.dtype)
    if is_paged(array):
        _fill_through_file([twin, array], array, on_disk=False)
    else:
        copy_into(twin, array)
    return twin


def unwritten_mapping(array: Array) -> Array | None:
    """The bytes of the mapping that holds an array, if any page of it can be dropped and read again."""
    owner = owner_of(array)
    if isinstance(owner, Pages):
        whole = [base for base in bases_of(array) if isinstance(base, np.ndarray)][-1]
        return whole if owner.is_snapshot else None
    is_read_only = isinstance(owner, mmap.mmap) and memoryview(owner).readonly
    return np.frombuffer(owner, np.uint8) if is_read_only else None


def _is_open_for_writing(path: str | os.PathLike[str]) -> bool:
    """Linux refuses a lease on a file that any process has open to write, or mapped so. False if it cannot say."""
    if sys.platform == "linux":
        import fcntl

        try:
            with open(path, "rb", buffering=0) as file:
                # A writer just now would send SIGIO by default, which is fatal.
                fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)
                fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_RDLCK)
                fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_UNLCK)
        except OSError as error:
            return isinstance(error, BlockingIOError)
    return False


class MappedFile:
    """The file behind an np.memmap, as it was when this was made.

    Attributes:
        path: Its name, if it had one.
    """

    def __init__(self, whole: np.memmap, mapping: mmap.mmap) -> None:
        self.path, self._mapping = whole.filename, mapping
        self._end = whole.offset + whole.nbytes
        self._status = self._stat()

    @classmethod
    def behind(cls, array: Array) -> MappedFile | None:
        """None unless the array is a view of an np.memmap."""
        *_, whole, owner = None, *bases_of(array)
        return cls(whole, owner) if isinstance(whole, np.memmap) and isinstance(owner, mmap.mmap) else None

    def _stat(self) -> os.stat_result | None:
        try:
            return None if self.path is None else os.stat(self.path)
        except OSError:
            return None

    def is_steady(self) -> bool:
        """Whether it is at rest, and any change from now on will show in `has_changed`.

        Writes through a mapping that is already open need not change a file's time.
        """
        if self.path is None or self._status is None or not memoryview(self._mapping).readonly:
            return False
        tick = 0.02 if self._status.st_mtime_ns % 10**9 else 2  # of the file system's clock
        if 0 <= (age := time.time() - self._status.st_mtime) < tick:
            time.sleep(tick - age)
        return not _is_open_for_writing(self.path)

    @property
    def key(self) -> int:
        """Equal for the views of one mapping."""
        return id(self._mapping)

    @property
    def is_cut_short(self) -> bool:
        """Whether it now ends before its mapping does, so that a read could end the process."""
        return self._mapping.size() < self._end

    @property
    def has_changed(self) -> bool:
        """Whether it was written, cut short or unmapped. A mapping keeps a file that was only replaced or removed."""
        if self._mapping.closed:
            return True
        then, now = self._status, self._stat()
        if then is not None and now is not None and os.path.samestat(then, now):
            return (then.st_mtime_ns, then.st_size) != (now.st_mtime_ns, now.st_size)
        return self.is_cut_short
