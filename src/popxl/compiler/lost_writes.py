"""Finds updates that are made to a copy, which is then thrown away."""

from __future__ import annotations

from collections.abc import Iterable

from popxl.errors import CoreError
from popxl.graph import Graph, storage_of
from popxl.op import LASTING_TAG, Op
from popxl.tensor import Tensor


def check_lasting_writes(graphs: Iterable[Graph]) -> None:
    """Raise CoreError if a write under `editing.lasting_writes` can never be seen. Callees come first."""
    owed: dict[Tensor, Op] = {}  # for an input, the write that only its callers can keep
    for graph in graphs:
        unread: dict[Tensor, Op] = {}
        for op in graph.ops:
            if op._tags and LASTING_TAG in op._tags:
                unread.update(dict.fromkeys(storage_of(op.modified_inputs), op))
                continue
            passed = _passed_on(op, owed) if owed else {}
            if unread and not op.is_view:
                for t in storage_of(t for t in op.inputs if t not in passed):
                    unread.pop(t, None)
            for outer, write in passed.items():
                unread.update(dict.fromkeys(storage_of([outer]), write))
        if unread:
            returned = storage_of(graph.outputs)
            owed.update((t, unread[t]) for t in graph.inputs if t in unread and t not in returned)


def _passed_on(site: Op, owed: dict[Tensor, Op]) -> dict[Tensor, Op]:
    """The arguments that a site's callees make lasting writes to."""
    passed = {}
    for callee, arguments in site.sites:
        for inner, outer in zip(callee.inputs, arguments, strict=True):
            if inner not in owed:
                continue
            write = owed[inner]
            if not callee.by_ref(inner):
                raise CoreError(
                    f"{write.tags[LASTING_TAG]} at {write.source} is lost: the {site.kind} at {site.source} passes "
                    f"{outer.name} by value to {callee.graph._title}, which updates it and does not return it. "
                    f"Annotate {inner.name} with popxl.TensorByRef, or make it with by_ref=True"
                )
            passed[outer] = write
    return passed
