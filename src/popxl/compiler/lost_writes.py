"""Finds updates that are made to a copy, which is then thrown away."""

from __future__ import annotations

from collections.abc import Iterable

from popxl.errors import CoreError
from popxl.graph import Graph
from popxl.op import LASTING_TAG, Op
from popxl.tensor import Tensor


def check_lasting_writes(graphs: Iterable[Graph]) -> None:
    """Raise CoreError if a write under `editing.lasting_writes` can never be seen. Callees come first."""
    owed: dict[Tensor, Op] = {}  # for an input, the write that only its callers can keep
    for graph in graphs:
        if owed or any(map(_is_lasting, graph.ops)):
            owed.update(_unread_writes(graph, owed))


def _is_lasting(op: Op) -> bool:
    return op._tags is not None and LASTING_TAG in op._tags


def _unread_writes(graph: Graph, owed: dict[Tensor, Op]) -> dict[Tensor, Op]:
    """The inputs that a lasting write changes, and that the graph then neither reads nor returns."""
    named = {t: {t} for t in graph.inputs}  # the inputs whose storage each tensor shares

    def inputs_behind(tensors: Iterable[Tensor]) -> set[Tensor]:
        return set().union(*(named.get(t, ()) for t in tensors))

    unread: dict[Tensor, Op] = {}
    for op in graph.ops:
        if named and (bases := inputs_behind(op.aliased_inputs)):
            named[op.outputs[0]] = bases
        if _is_lasting(op):
            unread.update(dict.fromkeys(inputs_behind(op.modified_inputs), op))
            continue
        if unread and not op.is_view:
            for t in inputs_behind(op.inputs):
                unread.pop(t, None)
        for outer, write in _passed_on(op, owed).items():
            unread.update(dict.fromkeys(inputs_behind([outer]), write))
    returned = inputs_behind(graph.outputs)
    return {t: write for t, write in unread.items() if t not in returned}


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
