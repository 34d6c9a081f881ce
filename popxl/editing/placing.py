"""Moving ops, and the graphs that they run, to another IPU."""

from __future__ import annotations

from typing import Any

from popxl._ir import Callee, Context, Graph, Op, Placement, ReplacedContext, draft_graph, mutation
from popxl._ir.context import as_ipu
from popxl.editing.cloning import clone_graph_body, clone_inputs
from popxl.editing.ordering import in_order


def copy_of(graph: Graph) -> Graph:
    """A new graph with the same inputs, ops and outputs. It shares the graphs that those ops run."""
    copy = (mutation.add_graph if graph.is_in_ir else draft_graph)(graph.ir, graph.id)
    with ReplacedContext(Context((copy,), checks_placement=False)):
        copy.add_outputs(clone_graph_body(graph, clone_inputs(graph)))
    return copy


class Mover:
    """Moves ops between IPUs. A graph that they run is copied, once per IPU, so that its other call sites stay put."""

    def __init__(self) -> None:
        self._copies: dict[tuple[Graph, int], Graph] = {}

    def move(self, op: Op, ipu: int) -> None:
        """Run an op, and all that it runs, on an IPU."""
        pending = [op]
        for moved in pending:
            mutation.set_placement(moved, moved.placement._replace(ipu=ipu))
            mutation.set_attributes(
                moved, {k: self._moved(v, ipu, pending) for k, v in moved.attributes.items()}
            )

    def _moved(self, value: Any, ipu: int, pending: list[Op]) -> Any:
        if isinstance(value, Placement):
            return value._replace(ipu=ipu)
        if isinstance(value, Callee):
            return value.with_graph(self._copy(value.graph, ipu, pending))
        if hasattr(value, "with_body"):  # a custom op's traced call
            return value.with_body(self._copy(value.body, ipu, pending))
        return value

    def _copy(self, graph: Graph, ipu: int, pending: list[Op]) -> Graph:
        if (graph, ipu) not in self._copies:
            copy = self._copies[graph, ipu] = copy_of(graph)
            pending.extend(copy.ops)
        return self._copies[graph, ipu]


def set_ipu(ops: Op | list[Op] | tuple[Op, ...], ipu: int) -> None:
    """Run ops on another IPU, on the same tile set. It inserts no `ipu_copy`.

    A call, repeat or conditional then runs a copy of its graph, so other call sites are not affected.
    """
    mover, ipu = Mover(), as_ipu(ipu)
    for op in in_order(ops):
        mover.move(op, ipu)
