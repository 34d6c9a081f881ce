"""Fuses steps, so that their intermediates never reach memory.

First a value is moved to where it is read. A temporary that was filled in pieces, as by a concatenation or a padding,
cuts its reader into boxes that each see one piece. Then neighbouring maps of one shape share their loops.
"""

from __future__ import annotations

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping

import numpy as np
from numpy.lib.stride_tricks import as_strided

from popxl import dtypes, ops
from popxl._ir import Buffer, Constant, View
from popxl._ir.storage.overlap import may_overlap
from popxl.compiler.program import READ
from popxl.dtype_sets import numeric_dtype
from popxl.loop_ir.nests import nested
from popxl.loop_ir.steps import (
    Fold,
    Lookup,
    Map,
    Operation,
    Step,
    Value,
    Whole,
    accesses,
    moved,
    parts_of,
)
from popxl.utils import Array

_MAX_BOXES = 32  # that one map is cut into
_MAX_BLENDED, _BLENDED_WIDTHS = 5, range(8, 257)  # the boxes across a row that stays whole, and its elements
_MAX_PARTS = 48  # of a value that moves
_MAX_TRACKED = 2**22  # elements of a temporary whose pieces are followed

Box = tuple[range, ...]
MayOverread = Callable[[Buffer], bool]  # whether all of a buffer is the tile's own


def number_in(value: Value) -> float | None:
    """The number that a value repeats, if it is one element of a constant."""
    if not isinstance(value, View) or value.buffer.role != "constant" or any(value.strides):
        return None
    assert isinstance(value.buffer.tensor, Constant)
    number: float = value.buffer.tensor.data.view(numeric_dtype(value.dtype)).flat[value.offset].item()
    return number


def all_accesses(steps: Iterable[Step]) -> Iterator[tuple[View, str]]:
    """As `accesses`, at any depth."""
    for step in steps:
        yield from accesses(step)
        for body in step.bodies if isinstance(step, Whole) else ():
            yield from all_accesses(body)


def _reads(steps: Iterable[Step]) -> Counter[Buffer]:
    """How often each buffer is read. All that control flow is given counts, since it outlasts the bodies."""
    counts = Counter[Buffer]()
    for step in steps:
        counts.update(view.buffer for view, mode in accesses(step) if mode == READ or isinstance(step, Whole))
        for body in step.bodies if isinstance(step, Whole) else ():
            counts.update(_reads(body))
    return counts


def _in_box(view: View, box: Box) -> View:
    for axis, positions in enumerate(box):
        view = view.slice(axis, positions)
    return view


def _window(table: Array, view: View) -> Array:
    """A view of a table, with size 1 on the axes that repeat."""
    shape = [size if stride else 1 for size, stride in zip(view.shape, view.strides, strict=True)]
    return as_strided(table[view.offset :], shape, [stride * table.itemsize for stride in view.strides])


class _Contents:
    """The maps that a temporary holds the values of. Later ones overwrite earlier ones."""

    def __init__(self) -> None:
        self.pieces: list[Map] = []
        self._entered = 0
        self._owners = self._positions = np.zeros(0, np.int32)

    @property
    def are_copies(self) -> bool:
        return all(isinstance(piece.value, View) for piece in self.pieces)

    def _tables(self, view: View) -> tuple[Array, Array]:
        """For each element of a view, the number of its piece or -1, and its row-major position in that."""
        if not self._entered:
            self._owners, self._positions = np.full((2, view.buffer.size), -1, np.int32)
        for number, (target, _) in enumerate(self.pieces[self._entered :], self._entered):
            _window(self._owners, target)[...] = number
            _window(self._positions, target)[...] = np.arange(target.size).reshape(target.shape)
        self._entered = len(self.pieces)
        return _window(self._owners, view), _window(self._positions, view)

    def cuts(self, view: View) -> list[set[int]]:
        """For each axis of a view, the positions at which another piece starts."""
        cuts: list[set[int]] = [set() for _ in view.shape]
        for axis, stride in enumerate(() if self.pieces[-1].target.is_whole else view.strides):
            if stride:
                changes = np.moveaxis(np.diff(self._tables(view)[0], axis=axis), axis, 0)
                cuts[axis].update((np.flatnonzero(changes.reshape(len(changes), -1).any(1)) + 1).tolist())
        return cuts

    def value_of(self, view: View) -> Value | None:
        """What a view with no cuts holds, if strides can express that."""
        piece, offset, strides = self.pieces[-1], view.offset, view.strides
        if not piece.target.is_whole:
            owners, positions = self._tables(view)
            steps = [np.diff(positions, axis=axis) for axis in range(len(view.shape))]
            if owners.flat[0] < 0 or any(step.size and np.ptp(step) for step in steps):
                return None
            piece, offset = self.pieces[owners.flat[0]], int(positions.flat[0])
            strides = tuple(int(step.flat[0]) if step.size else 0 for step in steps)
        return moved(piece.value, lambda inner: inner.select(offset, view.shape, strides))


def _replaced(value: Value, box: Box, value_in: Callable[[View, View], Value]) -> Value:
    """A value within a box. `value_in` is given each view, and its part in the box."""
    if isinstance(value, View):
        return value_in(value, _in_box(value, box))
    if isinstance(value, Lookup):
        return value._replace(
            first=_in_box(value.first, box), position=_replaced(value.position, box, value_in)
        )
    arguments = tuple(_replaced(argument, box, value_in) for argument in value.arguments)
    if value.kind is ops.where.kind and (condition := number_in(arguments[0])) is not None:
        return arguments[1 if condition else 2]
    return value._replace(arguments=arguments)


def _ranges(cuts: Iterable[int]) -> list[range]:
    return [range(*ends) for ends in itertools.pairwise(sorted(cuts))]


def _blended(view: View, contents: _Contents, may_overread: MayOverread) -> Value | None:
    """What a view holds, if it is cut only on its last axis and each piece could be read along all of that.

    A choice in each lane keeps a short row in whole vectors, where a cut would leave its ends to scalar code.
    """
    axis, size = len(view.shape) - 1, view.shape[-1]
    places = View(Buffer(dtypes.int32, (size + 1,), "positions"), 0, (size,), (1,)).broadcast(view.shape)
    blend: Value | None = None
    if not (cuts := contents.cuts(view)[axis]):
        return contents.value_of(view)
    for part in reversed(_ranges({0, size} | cuts)):
        piece = contents.value_of(view.slice(axis, part))
        if not isinstance(piece, View):
            return None
        wide = piece._replace(offset=piece.offset - part.start * piece.strides[axis], shape=view.shape)
        low, high = wide.extent()
        if piece.strides[axis] and not (
            may_overread(piece.buffer) and low >= 0 and high <= piece.buffer.size
        ):
            return None
        end = places._replace(offset=part.stop, strides=(0,) * len(view.shape))
        is_before = Operation(ops.greater.kind, (end, places), dtypes.bool)
        blend = Operation(ops.where.kind, (is_before, wide, blend), view.dtype) if blend else wide
    return blend


def _with_values(
    step: Map | Fold, contents_of: Callable[[View], _Contents | None], may_overread: MayOverread | None
) -> list[Map | Fold]:
    """A step that computes what it would read from temporaries, in as many boxes as that takes."""
    shape = step.shape if isinstance(step, Fold) else step.target.shape
    cuts, chosen = [{0, size} for size in shape], {}
    for view in parts_of(step.value):
        if isinstance(view, View) and view.size and (contents := contents_of(view)):
            more = [old | new for old, new in zip(cuts, contents.cuts(view), strict=True)]
            if math.prod(len(found) - 1 for found in more) <= (1 if isinstance(step, Fold) else _MAX_BOXES):
                cuts, chosen[view] = more, contents
    if not chosen:
        return [step]

    def held(view: View, part: View) -> Value:
        return (chosen[view].value_of(part) if view in chosen else None) or part

    boxes: list[tuple[Box, Value]] = []
    ranges = [_ranges(found) for found in cuts]
    blends = len(shape) > 1 and 1 < len(ranges[-1]) <= _MAX_BLENDED and shape[-1] in _BLENDED_WIDTHS
    # A copy, or a choice that may become one, is cut, since its pieces can then move on to all their readers.
    blends &= isinstance(step.value, Operation) and step.value.kind is not ops.where.kind
    for outer in itertools.product(*ranges[:-1]):
        if may_overread and blends and step.target.strides[-1] == 1:
            rows = (*outer, range(shape[-1]))
            found = {view: _blended(_in_box(view, rows), chosen[view], may_overread) for view in chosen}
            if all(found.values()):
                boxes.append((rows, _replaced(step.value, rows, lambda v, part: found.get(v) or part)))  # noqa: B023
                continue
        for inner in itertools.product(*ranges[-1:]):
            boxes.append((outer + inner, _replaced(step.value, outer + inner, held)))
    parts = []
    for box, value in boxes:
        target = step.target if isinstance(step, Fold) else _in_box(step.target, box)
        parts.append(part := step._replace(target=target, value=value))
        reads = (view for view, mode in accesses(part) if mode == READ)
        if any(may_overlap(view, step.target) for view in reads if view != target or isinstance(step, Fold)):
            return [step]
    return parts


def _with_values_moved(
    steps: list[Step], reads: Mapping[Buffer, int], may_overread: MayOverread | None
) -> list[Step]:
    """A copy moves to all its readers, and a computed value only to a lone one. The old steps stay."""
    known: dict[Buffer, _Contents] = {}
    dependants: dict[Buffer, set[Buffer]] = defaultdict(set)

    def contents_of(view: View) -> _Contents | None:
        contents = known.get(view.buffer)
        is_lone = reads[view.buffer] == 1 and view.size <= view.buffer.size and not view.broadcasts
        return contents if contents and (is_lone or contents.are_copies) else None

    result: list[Step] = []
    for old in steps:
        if isinstance(old, Whole):
            old = old._replace(
                bodies=tuple(_with_values_moved(body, reads, may_overread) for body in old.bodies)
            )
        for step in _with_values(old, contents_of, may_overread) if isinstance(old, Map | Fold) else [old]:
            result.append(step)
            is_known = False
            if isinstance(step, Map) and (is_known := _can_move(step)):
                buffer = step.target.buffer
                if step.target.is_whole or buffer not in known:
                    known[buffer] = _Contents()
                known[buffer].pieces.append(step)
                for view, mode in accesses(step):
                    dependants[view.buffer].update([buffer] * (mode == READ))
            for view, mode in accesses(step):
                if mode != READ:
                    for stale in (*dependants.pop(view.buffer, ()), *[view.buffer] * (not is_known)):
                        known.pop(stale, None)
    return result


def _can_move(step: Map) -> bool:
    buffer = step.target.buffer
    is_followed = step.target.is_whole or buffer.size <= _MAX_TRACKED
    return buffer.role == "temporary" and is_followed and len(parts_of(step.value)) <= _MAX_PARTS


def _pruned(steps: list[Step], reads: Counter[Buffer]) -> list[Step]:
    kept = []
    for step in reversed(steps):
        if isinstance(step, Whole):
            step = step._replace(bodies=tuple(_pruned(body, reads) for body in step.bodies))
        elif (
            isinstance(step, Map) and step.target.buffer.role == "temporary" and not reads[step.target.buffer]
        ):
            reads.subtract(view.buffer for view, mode in accesses(step) if mode == READ)
            continue
        kept.append(step)
    return kept[::-1]


def fuse(steps: list[Step], may_overread: MayOverread | None) -> list[Step]:
    """Steps that give the same values with fewer passes over memory. Without vectors, nothing is overread."""
    steps = _with_values_moved(steps, _reads(steps), may_overread)
    return nested(_pruned(steps, _reads(steps)))
