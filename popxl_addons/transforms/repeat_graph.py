"""Turns ops into the body of a loop."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import popxl
from popxl import Op, editing, ops
from popxl.extending import as_int, recording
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
    if as_int(repeat_count, "repeat_count") <= 1 or not graph.ops:
        return graph
    return _repeat_ops(graph.ops, repeat_count, f"{graph.name or 'main'}_repeated")


@contextmanager
def repeating(count: int, name: str) -> Iterator[None]:
    """Make the block's ops the body of a loop. They read and write the tensors around them."""
    with recording(popxl.gcg()) as added:
        yield
    if count > 1 and (moved := [op for op in added if not op.erased]):
        _repeat_ops(editing.in_order(moved), count, name)


def _repeat_ops(moved: Sequence[Op], count: int, name: str) -> popxl.Graph:
    graph, made = moved[0].graph, {t for op in moved for t in op.outputs}
    operands = dict.fromkeys(t for op in moved for t in op.inputs)
    shared = [t for t in operands if t not in made and not isinstance(t, Constant)]
    results = [t for t in dict.fromkeys(graph.outputs) if t in made]
    written = Aliases(moved).written_by(moved)

    body = graph.ir.create_empty_graph(name)
    # The ops bring their own constraints, whatever sequence is open.
    with body, popxl.in_sequence("pass"):
        for t in results:
            input_like(t)
        mapping = {t: input_like(t, t in written) for t in shared}
        editing.clone_ops(moved, mapping)
        body.add_outputs([mapping[t] for t in results])
    with editing.inserting(before=moved[0]), editing.on_behalf_of(moved[0]):
        slots = []
        for t in results:
            with editing.beside(t):
                slots.append(ops.init(init_type="undef", **t.spec))
        site = ops.repeat_with_info(body, count, *slots, *shared)
    for old, new in zip(results, site.outputs, strict=True):
        editing.replace_uses(old, new)
    editing.erase_ops(moved)
    fence(site.op, site.op)
    return body
