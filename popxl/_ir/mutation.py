"""The primitive changes to a graph, each of which keeps the IR's links and caches right.

They check nothing: `popxl.editing` has the edits that do.
"""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterable, Mapping
from typing import TYPE_CHECKING, Any

from popxl._ir.context import Placement
from popxl._ir.graph import Graph
from popxl._ir.op import Op
from popxl._ir.tensor.base import Tensor
from popxl._ir.tensor.spec import TensorSpec

if TYPE_CHECKING:
    from popxl._ir.ir import Ir


def edit_count(graph: Graph) -> tuple[int, int]:
    """A value that changes with each edit of the graph or its Ir, for caches to check."""
    return graph._names.edits, graph.ir._names.edits


def set_operands(op: Op, names: Iterable[str], operands: Iterable[Tensor]) -> None:
    """Replace an op's operands."""
    for t in op.inputs:
        t._consumers.pop(op, None)
        t._usage = None
    op.input_names, op.inputs = tuple(names), tuple(operands)
    op._connect()
    op.graph._names.edits += 1


def set_attributes(op: Op, attributes: Mapping[str, Any]) -> None:
    """Replace some attributes, which may name other graphs to run."""
    before = op.called_graphs
    op._attributes.update(attributes)
    if op.called_graphs != before:
        for callee in before:
            callee._call_sites.pop(op, None)
        for callee in op.called_graphs if op.graph.is_in_ir else ():
            callee._call_sites[op] = None
        op.graph._names.edits += 1


def set_constraints(op: Op, earlier: Iterable[Op]) -> None:
    """Replace the ops that an op must directly follow. They must already be ahead of it."""
    op._after = tuple(dict.fromkeys(earlier))


def set_placement(op: Op, placement: Placement) -> None:
    """Put one op, but not the graphs that it runs, somewhere else."""
    op.placement = placement
    op.graph._names.edits += 1
    for t in op.inputs:
        t._usage = None


def add_result(op: Op, spec: TensorSpec) -> Tensor:
    """Append a result to a call site."""
    op.outputs += (op._new_result(spec, len(op.outputs)),)
    return op.outputs[-1]


def drop_results(op: Op, positions: Collection[int]) -> None:
    """Remove the results at these positions, which nothing may use."""
    for position in positions:
        del op.graph._tensors[op.outputs[position].name]
    op.outputs = tuple(t for position, t in enumerate(op.outputs) if position not in positions)


def erase(op: Op) -> None:
    """Remove an op. It remembers what it followed, so that the ops ordered through it stay ordered."""
    op._after = (*op._after, *(t.producer for t in op.inputs if t.producer))
    set_operands(op, (), ())
    op.erased = True
    op.graph._link(op._previous, op.next_op)
    for callee in op.called_graphs:
        callee._call_sites.pop(op, None)
    for t in op.outputs:
        del op.graph._tensors[t.name]


def set_name(t: Tensor, name: str, plain_name: str | None = None) -> None:
    """Rename a tensor. A name that is taken gets a suffix."""
    del t.graph._tensors[t.name]
    t._name, t._plain_name = t.graph._register(t, name), None if plain_name == name else plain_name


def set_spec(t: Tensor, spec: TensorSpec) -> None:
    """Retype a tensor, for a change of its `meta_shape` alone."""
    t.spec = spec


def output_indices(t: Tensor) -> frozenset[int]:
    """Where a tensor is among its graph's outputs."""
    return t._output_at


def set_output(graph: Graph, index: int, t: Tensor) -> None:
    """Return another tensor of the same spec at this index."""
    graph._outputs[index]._output_at -= {index}
    graph._outputs[index] = t
    t._output_at |= {index}
    graph._names.edits += 1


def drop_output(graph: Graph, index: int) -> None:
    """Remove an output from the graph, but not from its call sites."""
    for later in range(index + 1, len(graph._outputs)):
        set_output(graph, later - 1, graph._outputs[later])
    graph._outputs.pop()._output_at -= {len(graph._outputs)}
    graph._names.edits += 1


def add_graph(ir: Ir, graph_id: str) -> Graph:
    """An empty graph of the Ir, whose id gets a suffix if it is taken."""
    candidates = itertools.chain([graph_id], (f"{graph_id}_{n}" for n in itertools.count(1)))
    free = next(candidate for candidate in candidates if candidate not in ir._graphs)
    graph = ir._graphs[free] = Graph._create(ir, free, ir._names)
    return graph


def discard_graph(graph: Graph) -> None:
    """Remove a graph that nothing runs from its Ir."""
    for op in graph.ops:
        for callee in op.called_graphs:
            callee._call_sites.pop(op, None)
    del graph.ir._graphs[graph.id]
