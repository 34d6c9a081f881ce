"""Which elements views share."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Container, Iterator, Mapping

import numpy as np
import numpy.typing as npt
from numpy.lib.stride_tricks import as_strided

from popxl._base.arguments import Shape
from popxl._ir.storage.view import Buffer, Joined, View

Positions = npt.NDArray[np.int64]

_SOLVER_BUDGET = 10_000
_MAX_INTERLEAVED = 64  # views with crossing extents that are still compared pair by pair


def overlap(a: View, b: View) -> bool | None:
    """Whether two views of memory share an element, or None if that is too hard to tell."""
    if a.buffer is not b.buffer:
        return False
    (a_low, a_high), (b_low, b_high) = a.extent(), b.extent()
    if max(a_low, b_low) >= min(a_high, b_high):
        return False
    if a == b or a.is_whole or b.is_whole or (a.contiguous and b.contiguous):
        return True
    return _solve_overlap(a.shape, a.strides, b.offset - a.offset, b.shape, b.strides)


@functools.lru_cache(maxsize=4096)
def _solve_overlap(
    a_shape: Shape, a_strides: Shape, shift: int, b_shape: Shape, b_strides: Shape
) -> bool | None:
    # NumPy decides from addresses alone, so these arrays need no memory behind them.
    origin = np.zeros(1, np.uint8)
    shifted = as_strided(origin, (2,), (shift,))[1:]
    a, b = as_strided(origin, a_shape, a_strides), as_strided(shifted, b_shape, b_strides)
    try:
        return bool(np.shares_memory(a, b, max_work=_SOLVER_BUDGET))  # type: ignore[arg-type, call-overload, unused-ignore]
    except np.exceptions.TooHardError:
        return None


def may_overlap(a: View, b: View) -> bool:
    """False only if two views certainly share no element."""
    if isinstance(a.buffer, Joined) or isinstance(b.buffer, Joined):
        return not a.roots.isdisjoint(b.roots)
    return a.buffer is b.buffer and overlap(a, b) is not False


def overlapping(views: Mapping[int, View], among: Container[int]) -> set[int]:
    """The keys of the views that may overlap another one, whose key is in `among`."""
    spans: dict[Buffer, list[tuple[int, int, int]]] = defaultdict(list)
    for key, view in views.items():
        for root in view.roots:
            spans[root].append((*(view.extent() if root is view.buffer else (0, root.size)), key))
    found: set[int] = set()
    for sharing in spans.values():
        if len(sharing) == 1 or not any(key in among for _, _, key in sharing):
            continue
        crossing: list[tuple[int, int]] = []
        for low, high, key in sorted(sharing):
            crossing = [(end, other) for end, other in crossing if end > low]
            if len(crossing) > _MAX_INTERLEAVED:
                found.update(key for _, _, key in sharing)
                break
            for _, other in crossing:
                if (key in among or other in among) and may_overlap(views[key], views[other]):
                    found.update(a for a, b in ((key, other), (other, key)) if b in among)
            crossing.append((high, key))
    return found


def certain_regions(view: View) -> Iterator[View]:
    """Views of memory whose every element is in `view`. A piece cut from a Joined is left out."""
    pending, seen = [view], set()
    while pending:
        region = pending.pop()
        if not isinstance(region.buffer, Joined):
            yield region
        elif region.size == region.buffer.size and not region.broadcasts and region.buffer not in seen:
            seen.add(region.buffer)
            pending.extend(region.buffer.parts)


def _positions(view: View, flat: Positions) -> Positions:
    """Where in its buffer the view keeps the elements with these row-major numbers."""
    positions = np.full(flat.shape, view.offset, np.int64)
    for size, stride in zip(reversed(view.shape), reversed(view.strides), strict=True):
        flat, index = np.divmod(flat, max(size, 1))
        positions += index * stride
    return positions


def element_table(view: View) -> Iterator[tuple[Buffer, Positions, Positions]]:
    """Trace each element to memory: a buffer, row-major numbers in `view`, and their positions there."""
    numbers = np.arange(view.size, dtype=np.int64)
    pending = [(view, numbers, numbers)]
    while pending:
        piece, numbers, flat = pending.pop()
        joined, positions = piece.buffer, _positions(piece, flat)
        if not len(numbers):
            continue
        if not isinstance(joined, Joined):
            yield joined, numbers, positions
            continue
        index, start = np.unravel_index(positions, joined.shape), 0
        for part in joined.parts:
            along = index[joined.axis] - start
            inside = (along >= 0) & (along < part.shape[joined.axis])
            local = [(along if axis == joined.axis else i)[inside] for axis, i in enumerate(index)]
            if inside.any():
                pending.append((part, numbers[inside], np.asarray(np.ravel_multi_index(local, part.shape))))
            start += part.shape[joined.axis]


def is_writable(view: View) -> bool:
    """Whether a write can go through: no element is constant or occurs twice."""
    if view.plainly_writable or not isinstance(view.buffer, Joined):
        return view.plainly_writable
    by_buffer: dict[Buffer, list[Positions]] = {}
    for buffer, _, positions in element_table(view):
        by_buffer.setdefault(buffer, []).append(positions)
    distinct = sum(len(np.unique(np.concatenate(pieces))) for pieces in by_buffer.values())
    return distinct == view.size and all(buffer.role != "constant" for buffer in by_buffer)
