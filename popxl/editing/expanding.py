"""Looking inside composite ops."""

from __future__ import annotations

from popxl._ir import Context, Graph, Op, ReplacedContext, draft_graph
from popxl._ir.tensor.creation import graph_input
from popxl.editing.ordering import in_order
from popxl.ops.composite import expand


def expansion_of(op: Op) -> Graph | None:
    """A composite or custom op spelt out in simpler ops, or None for a primitive, a view or control flow.

    The graph's inputs and outputs stand for the op's. It is not added to the Ir: read it, or clone its ops.
    """
    in_order(op)
    kind = op.definition
    if kind.expansion is None:
        return None
    graph = draft_graph(op.graph.ir, op.kind)
    with ReplacedContext(Context((graph,), op.placement, source=op.source, checks_placement=False)):
        operands = [graph_input(name=t.name, **t.spec) for t in op.inputs]
        arguments = {**op.attributes, **kind.group(op.input_names, operands)}
        graph.add_outputs(expand(kind, arguments, [t.dtype for t in op.outputs]))
    return graph
