"""Moves ops down a graph's list without changing what any of them reads."""

from __future__ import annotations

from popxl._ir.graph import ops_under, storage_of
from popxl._ir.op import Op
from popxl.errors import CoreError


class Footprint:
    """The storage, streams and buffers that some ops may touch. Views count as all of their base."""

    def __init__(self, op: Op) -> None:
        self.touched: set[object] = set() if op.definition.aliases else set(storage_of(op.inputs))
        self.written: set[object] = set(storage_of(op.modified_inputs))
        below = [inner for callee in op.called_graphs for inner in ops_under(callee)]
        for actor in (op, *below):
            if actor.definition.channel or actor.definition.effect:
                self.written.add("host" if actor.channel is None else actor.channel)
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
    while between is not anchor and between.next_op is not None:
        between = between.next_op
        touched = Footprint(between)
        follows = any(earlier in delayed for earlier in between.predecessors)
        if follows or (between is not anchor and touched.conflicts_with(footprint)):
            delayed[between] = None
            footprint.include(touched)
    if anchor in delayed:
        raise CoreError(f"{op} cannot run after {anchor}, which depends on it: the ordering would be a cycle")
    graph, end = op.graph, anchor.next_op
    for moved in delayed:
        graph._link(moved._previous, moved.next_op)
        graph._insert(moved, end)
