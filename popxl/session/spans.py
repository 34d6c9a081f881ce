"""Moves one span of a variable from the device to its host copy, with little memory besides."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import numpy as np

from popxl._base import pages
from popxl._base.file_backing import write_to_disk
from popxl.utils import Array

Read = Callable[[int, Array], None]  # fills an array from the device, from an element of the span on

_STEP_BYTES = 4 * pages.PIECE_BYTES


def _staged(read: Read, span: Array, step: int) -> Iterator[tuple[slice, Array]]:
    stage = np.empty(min(step, span.size), span.dtype)
    for start in range(0, span.size, step):
        values = stage[: span.size - start]
        read(start, values)
        yield slice(start, start + values.size), values


def fetch_to_disk(read: Read, span: Array) -> None:
    """Fill a span of paged memory, leaving it on disk."""
    for part, values in _staged(read, span, _STEP_BYTES // span.itemsize):
        write_to_disk(span[part], values)


def fetch_changes(read: Read, span: Array, writable: Callable[[], Array], in_pieces: bool) -> None:
    """Write only the pieces that differ, so that the rest stay shared or on disk. `writable` gives the target."""
    step = pages.PIECE_BYTES // span.itemsize if in_pieces else max(1, span.size)
    for part, values in _staged(read, span, step):
        if not np.array_equal(values.view(np.uint8), span[part].view(np.uint8)):
            pages.copy_into(writable()[part], values)
        pages.release_pages(span[part])
