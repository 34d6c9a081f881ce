"""Turns a graph's ops into the body of a loop."""

from __future__ import annotations

import popxl
from popxl import editing, ops
from popxl.extending import as_int
from popxl.tensor import Constant
from popxl_addons.transforms._aliases import Aliases
from popxl_addons.transforms._building import fence, input_like

__all__ = ["repeat_graph"]


def repeat_graph(graph: popxl.Graph, repeat_count: int) -> popxl.Graph:
    """Move all of a graph's ops to a new graph, which is returned, and make the graph repeat that.

    Variables and inputs stay where they are, and writes to them carry from one iteration to the next. The graph's
    outputs are those of the last iteration. With a count of 1 or less, nothing changes and `graph` is returned.
    """
    if not isinstance(graph, popxl.Graph):
        raise TypeError(f"repeat_graph needs a graph, not {type(graph).__name__}")
    moved = graph.ops
    if as_int(repeat_count, "repeat_count") <= 1 or not moved:
        return graph
    operands = dict.fromkeys(t for op in moved for t in op.inputs)
    shared = [t for t in operands if t.producer is None and not isinstance(t, Constant)]
    results = [t for t in dict.fromkeys(graph.outputs) if t.producer is not None]
    written = Aliases(moved).written_by(moved)

    body = graph.ir.create_empty_graph(f"{graph.name or 'main'}_repeated")
    # The ops bring their own constraints, whatever sequence is open.
    with body, popxl.in_sequence("pass"):
        for t in results:
            input_like(t)
        mapping = {t: input_like(t, t in written) for t in shared}
        editing.clone_ops(moved, mapping)
        for t in results:
            popxl.graph_output(mapping[t])
    with editing.inserting(before=moved[0]), editing.on_behalf_of(moved[0]):
        slots = []
        for t in results:
            with editing.beside(t):
                slots.append(ops.init(init_type="undef", **t.spec))
        site = ops.repeat_with_info(body, repeat_count, *slots, *shared)
    for old, new in zip(results, site.outputs, strict=True):
        editing.replace_uses(old, new)
    editing.erase_ops(moved)
    fence(site.op, site.op)
    return body
