"""Splitting n-ary sums, so that their operands need not all be live at once."""

from __future__ import annotations

from collections.abc import Collection

from popxl import editing, ops
from popxl._base.hints import not_a_graph
from popxl._ir import Graph, Op, Tensor
from popxl._ir.graph import storage_of
from popxl.ops.arithmetic import add_n


def decompose_sum(graph: Graph) -> Graph:
    """Turn each of autodiff's sums of more than two operands into zeros and a chain of adds, in place.

    Each operand is added as soon as it exists, which lowers the peak of memory. Returns the graph.
    """
    if not isinstance(graph, Graph):
        raise not_a_graph("decompose_sum needs a graph", graph)
    overwritten = storage_of(t for op in graph.ops for t in op.modified_inputs)
    for op in graph.ops:
        if op.is_a(add_n) and len(op.inputs) > 2:
            _decompose(op, overwritten)
    return graph


def _decompose(op: Op, overwritten: Collection[Tensor]) -> None:
    (result,) = op.outputs
    pinned = bool(op.constraints) or any(t in overwritten for t in storage_of(op.inputs))
    producers = editing.in_order(t.producer for t in op.inputs if t.producer)
    turn = {producer: index for index, producer in enumerate(producers)}
    # Operands that no op makes are there from the start, and wait for the first one that is made.
    start = editing.inserting(before=op) if pinned or not producers else editing.inserting(after=producers[0])
    with start, editing.on_behalf_of(op):
        total = ops.init(result.shape, result.dtype, meta_shape=result.meta_shape)
    chain = [_producer(total)]
    for t in sorted(op.inputs, key=lambda t: turn[t.producer] if t.producer else -1):
        anchor = t.producer if t.producer and chain[-1].precedes(t.producer) else chain[-1]
        with editing.inserting(after=anchor), editing.on_behalf_of(op):
            total = total + t
        chain.append(_producer(total))
    for link in chain:
        link.tags.update(op.tags)
    if pinned:
        editing.add_constraint(op.predecessors, chain[0])
    editing.replace_op(op, [total])


def _producer(t: Tensor) -> Op:
    assert t.producer is not None
    return t.producer
