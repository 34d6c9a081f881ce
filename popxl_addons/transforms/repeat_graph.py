"""Turns ops into the body of a loop or a branch."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import popxl
from popxl import Op, Tensor, editing, ops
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


@contextmanager
def repeating_in_sequence(count: int, name: str) -> Iterator[None]:
    """`repeating`, for a block that gives no result and that an open sequence orders. It adds no fence."""
    with recording(popxl.gcg()) as added:
        yield
    if count > 1:
        moved = editing.in_order(op for op in added if not op.erased)
        body, shared = _as_graph(moved, [], name)
        editing.erase_ops(moved)
        ops.repeat(body, count, *shared)


@contextmanager
def only_if(condition: Tensor, name: str) -> Iterator[None]:
    """Run the block's ops only if a bool is true. They read and write the tensors around them, and give no result."""
    with recording(popxl.gcg()) as added:
        yield
    if moved := editing.in_order(op for op in added if not op.erased):
        body, shared = _as_graph(moved, [], name)
        editing.erase_ops(moved)
        with editing.beside(condition):
            ops.conditional(condition, body, body.ir.create_empty_graph("skip"), shared, [])


def _as_graph(moved: Sequence[Op], results: Sequence[Tensor], name: str) -> tuple[popxl.Graph, list[Tensor]]:
    """A graph of the ops' clones, and the arguments that follow an unused one for each result."""
    made = {t for op in moved for t in op.outputs}
    operands = dict.fromkeys(t for op in moved for t in op.inputs)
    shared = [t for t in operands if t not in made and not isinstance(t, Constant)]
    written = Aliases(moved).written_by(moved)
    body = moved[0].graph.ir.create_empty_graph(name)
    # The ops bring their own constraints, whatever sequence is open.
    with body, popxl.in_sequence("pass"):
        for t in results:
            input_like(t)
        mapping = {t: input_like(t, t in written) for t in shared}
        editing.clone_ops(moved, mapping)
        body.add_outputs([mapping[t] for t in results])
    return body, shared


def _repeat_ops(moved: Sequence[Op], count: int, name: str) -> popxl.Graph:
    made = {t for op in moved for t in op.outputs}
    results = [t for t in dict.fromkeys(moved[0].graph.outputs) if t in made]
    body, shared = _as_graph(moved, results, name)
    with editing.inserting(before=moved[0]), editing.on_behalf_of(moved[0]):
        slots = []
        for t in results:
            with editing.beside(t):
                slots.append(ops.init(init_type="undef", **t.spec))
        site = ops.repeat_with_info(body, count, *slots, *shared)
    site.op.name_scopes = ()  # the first op's would seem to enclose all the others
    for old, new in zip(results, site.outputs, strict=True):
        editing.replace_uses(old, new)
    editing.erase_ops(moved)
    fence(site.op, site.op)
    return body
