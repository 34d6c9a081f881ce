"""Where ops go in a graph's list, and the constraints between them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from popxl.context import changed_context
from popxl.errors import CoreError
from popxl.graph import callees_first, storage_of
from popxl.op import Op
from popxl.source import names_user_line, user_line


def as_ops(ops: Op | Iterable[Op]) -> list[Op]:
    """Distinct live ops of one graph, in the graph's order."""
    listed = [ops] if isinstance(ops, Op) else list(dict.fromkeys(ops))
    for op in listed:
        if not isinstance(op, Op):
            raise TypeError(f"expected an op, such as `tensor.producer`, not {op!r}")
        if op._erased:
            raise ValueError(f"{op} has been erased")
        if op.graph is not listed[0].graph:
            raise ValueError(f"{listed[0]} and {op} are in different graphs")
    return sorted(listed, key=lambda op: op._position)


@contextmanager
def inserting(*, before: Op | None = None, after: Op | None = None) -> Iterator[None]:
    """Make an op's graph current, and put the block's new ops just before or just after that op."""
    anchors = as_ops(op for op in (before, after) if op is not None)
    if (before is None) == (after is None):
        raise ValueError(f"give either `before` or `after`\n  at {user_line()}")
    with anchors[0].graph, changed_context(insert_before=before or anchors[0]._next):
        yield


class Footprint:
    """The storage, streams and buffers that some ops may touch. Views count as all of their base."""

    def __init__(self, op: Op) -> None:
        self.touched: set[object] = set() if op.definition.aliases else set(storage_of(op.inputs))
        self.written: set[object] = set(storage_of(op.modified_inputs))
        below = [
            inner for callee in op.called_graphs for graph in callees_first(callee) for inner in graph.ops
        ]
        for actor in (op, *below):
            if actor.definition.channel or actor.definition.effect:
                self.written.add(actor.channel or "host")
        self.touched |= self.written

    def conflicts_with(self, other: Footprint) -> bool:
        """Whether swapping the two could change a value."""
        return not (self.written.isdisjoint(other.touched) and self.touched.isdisjoint(other.written))

    def include(self, other: Footprint) -> None:
        """Grow to cover another."""
        self.touched |= other.touched
        self.written |= other.written


def delay_until_after(op: Op, anchor: Op) -> None:
    """Move `op` behind `anchor` if it is ahead, along with every op between that must follow it."""
    if anchor.precedes(op):
        return
    delayed, footprint, between = {op: None}, Footprint(op), op
    while between is not anchor and between._next is not None:
        between = between._next
        touched = Footprint(between)
        follows = any(earlier in delayed for earlier in between.predecessors)
        if follows or (between is not anchor and touched.conflicts_with(footprint)):
            delayed[between] = None
            footprint.include(touched)
    if anchor in delayed:
        raise CoreError(f"{op} cannot run after {anchor}, which depends on it: the ordering would be a cycle")
    graph, end = op.graph, anchor._next
    for moved in delayed:
        graph._link(moved._previous, moved._next)
        graph._insert(moved, end)


@names_user_line
def add_constraint(first: Op | Iterable[Op], second: Op | Iterable[Op]) -> None:
    """Make each op of `first` run before each of `second`, as `in_sequence` would.

    An op of `second` that is ahead in the list moves back. So do the ops that depend on it, or that touch
    what it writes or write what it reads, so all other accesses keep their order.
    """
    earlier, later = as_ops(first), as_ops(second)
    as_ops(earlier + later)
    for op in later:
        for anchor in earlier:
            delay_until_after(op, anchor)
        op._after = tuple(dict.fromkeys((*op._after, *earlier)))
