"""Pieces that the transforms build their graphs from."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence

import popxl
from popxl import Op, Tensor, editing, ops


def input_like(t: Tensor, by_ref: bool = False) -> Tensor:
    """A new input of the current graph with a tensor's name and type."""
    own = popxl.graph_input(name=t.name, by_ref=by_ref, **t.spec)
    own.former_names = (t.plain_name,)
    return own


def nbytes_of(tensors: Iterable[Tensor]) -> int:
    """The size of these tensors together."""
    return sum(t.nelms * t.dtype.itemsize for t in tensors)


def loop(
    name: str,
    count: int,
    carried: Sequence[Tensor],
    shared: Collection[Tensor],
    written: Collection[Tensor],
    body: Callable[[list[Tensor], dict[Tensor, Tensor]], Iterable[Tensor]],
) -> list[Tensor]:
    """Repeat `body(carried, stand-ins for shared)`, whose ops run in sequence, and return its last results.

    The shared tensors that are `written` are passed by reference.
    """
    if count < 1:
        return list(carried)
    graph = popxl.gir().create_empty_graph(name)
    with graph, popxl.in_sequence():
        for t in body([input_like(t) for t in carried], {t: input_like(t, t in written) for t in shared}):
            popxl.graph_output(t)
    return list(ops.repeat(graph, count, *carried, *shared))


def fence(first: Op, last: Op) -> None:
    """Order a run of ops after the rest of their graph so far, and before all that follows, now or later."""
    graph = first.graph
    editing.add_constraint([op for op in graph.ops if op.precedes(first)], first)
    editing.add_constraint(last, graph.ops_from(last)[1:])

    def follow(op: Op) -> None:
        if not last.erased and last.precedes(op):
            editing.add_constraint(last, op)

    graph.register_op_created_hook(follow)
