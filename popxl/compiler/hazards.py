"""Finds in-place writes that nothing orders against other uses of the same elements.

Results here are always those of creation order. Graphcore's PopXL schedules freely and rejects such programs,
so this check does too, and a program that passes it also builds there.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from popxl._ir import Buffer, Constant, Graph, Op, Tensor, View
from popxl._ir.storage.overlap import certain_regions, is_writable, overlap
from popxl.compiler.reachability import unordered_pairs
from popxl.errors import InplaceAmbiguityError

# An access is compared with this many other recent regions of its buffer, and as many reads of each. That keeps
# the check linear when a tensor is cut into thousands of views, and can only make it stay silent.
_MAX_COMPARED = 128

# Gives the operands that count as read, and those that count as written.
Accesses = Callable[[Op], tuple[Iterable[Tensor], Iterable[Tensor]]]


class Hazard(NamedTuple):
    """Two unordered ops that touch the same elements of `tensor`. At least `writer` writes them."""

    tensor: Tensor
    writer: Op
    other: Op


class _Region:
    def __init__(self, view: View) -> None:
        self.view = view
        self.writer: Op | None = None
        self.readers: list[Op] = []  # since the last write


class _History:
    """The accesses to one buffer so far, by region."""

    def __init__(self) -> None:
        self.regions: dict[View, _Region] = {}

    def access(self, op: Op, view: View, writes: bool) -> Iterator[tuple[Op, Op]]:
        """Record an access, and yield (writer, other) for each earlier one that it must be ordered against."""
        whole = view.buffer.whole()
        view = whole if view.size == whole.size and not view.broadcasts else view
        own = self.regions[view] = self.regions.pop(view, _Region(view))
        recent = list(itertools.islice(reversed(self.regions.values()), _MAX_COMPARED))
        if whole in self.regions and self.regions[whole] not in recent:
            recent.append(self.regions[whole])
        for region in recent:
            if (writes or region.writer) and overlap(view, region.view):
                if region.writer:
                    yield region.writer, op
                if writes:
                    yield from ((op, reader) for reader in self._unchecked_readers(region, own))
        if writes and view is whole:
            self.regions = {whole: own}
        if writes:
            own.writer, own.readers = op, []
        else:
            own.readers.append(op)

    @staticmethod
    def _unchecked_readers(region: _Region, own: _Region) -> Iterable[Op]:
        if region is own:
            return region.readers
        latest = itertools.islice(reversed(region.readers), _MAX_COMPARED)
        return itertools.takewhile(lambda reader: not own.writer or own.writer.precedes(reader), latest)


class Aliases(dict[Tensor, View]):
    """The storage that each tensor names. A tensor that is no alias gets a buffer when first looked up."""

    def __missing__(self, t: Tensor) -> View:
        self[t] = Buffer(t.dtype, t.shape, "constant" if isinstance(t, Constant) else "temporary", t).whole()
        return self[t]

    def follow(self, op: Op) -> None:
        """Record the storage of an op's result, if that is an alias."""
        kind = op.definition
        if kind.view is not None and kind.aliases:
            views = kind.group(op.input_names, [self[t] for t in op.inputs])
            self[op.outputs[0]] = kind.view({**op.attributes, **views})
        elif kind.returns_target and is_writable(target := self[op.modified_inputs[0]]):
            self[op.outputs[0]] = target


def find_hazards(graph: Graph, accesses: Accesses) -> Iterator[Hazard]:
    """The unordered conflicts among a graph's own ops."""
    ops, aliases = graph.ops, Aliases()
    for op in ops:
        aliases.follow(op)
    uses = [(op, *accesses(op)) for op in ops if not op.definition.aliases]
    written = {root for _, _, targets in uses for t in targets for root in aliases[t].roots}
    histories: dict[Buffer, _History] = defaultdict(_History)
    conflicts: dict[tuple[Op, Op], Hazard] = {}
    for op, reads, targets in uses:
        for t, writes in (*((t, False) for t in reads), *((t, True) for t in targets)):
            view = aliases.get(t)
            if view is None or written.isdisjoint(view.roots):
                continue
            writes = writes and is_writable(view)
            for region in certain_regions(view):
                for writer, other in histories[region.buffer].access(op, region, writes):
                    if writer is not other:
                        earlier = other if writer is op else writer
                        owner = region.buffer.tensor
                        conflicts[earlier, op] = Hazard(t if owner is None else owner, writer, other)
    return (conflicts[pair] for pair in unordered_pairs(ops, list(conflicts)))


def _visible_accesses(op: Op) -> tuple[Iterable[Tensor], Iterable[Tensor]]:
    """What Graphcore's check sees: hidden writes as reads, and only some operands of some ops."""
    seen = op.definition.checked_operands
    reads = [t for name, t in zip(op.input_names, op.inputs, strict=True) if seen is None or name in seen]
    return reads, op.modified_inputs if op.definition.returns_target else ()


def check_unambiguous(graph: Graph) -> None:
    """Raise InplaceAmbiguityError for the graph's first hazard that Graphcore's PopXL would reject."""
    if not any(op.definition.returns_target for op in graph.ops):
        return
    for tensor, writer, other in find_hazards(graph, _visible_accesses):
        raise InplaceAmbiguityError(
            f"{tensor.name} is written in place, and nothing says whether another use comes before or after.\n"
            f"  written by {writer.kind} at {writer.source}\n"
            f"  used by {other.kind} at {other.source}\n"
            f"Put both inside one `with popxl.in_sequence():`, or use the tensor that {writer.kind} returns."
        )
