"""Erasing and changing ops, and redirecting tensors."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from typing import Any

from popxl import dtypes
from popxl._base.arguments import as_int
from popxl._base.traversal import reachable
from popxl._ir import Graph, Op, Tensor, mutation
from popxl._ir.reordering import delay_until_after
from popxl.editing.ordering import add_constraint, in_order
from popxl.errors import CoreError
from popxl.ops.checks import check_in_graph, check_proportion


def _graph_of(t: Tensor) -> Graph:
    if not isinstance(t, Tensor):
        raise TypeError(f"expected a tensor, not {t!r}")
    check_in_graph(t.graph, t=t)
    return t.graph


def check_same_spec(old: Tensor, new: Tensor) -> None:
    """Raise CoreError unless the tensors have one spec."""
    if new.spec != old.spec:
        raise CoreError(f"{new.name} ({new.spec}) cannot stand in for {old.name} ({old.spec})")


def _check_replacement(old: Tensor, new: Tensor) -> None:
    if _graph_of(new) is not old.graph:
        raise ValueError(f"{new.name} is not in {old.graph.title}, where {old.name} is")
    check_same_spec(old, new)


def check_unused(results: Iterable[Tensor], apart_from: Collection[Op] = ()) -> None:
    """Raise ValueError if a result is an output of its graph, or an operand of some other op."""
    for t in results:
        user = next((op for op in t.consumers if op not in apart_from), None)
        if user is not None or mutation.output_indices(t):
            use = f"an operand of {user}" if user else f"an output of {t.graph.title}"
            raise ValueError(f"{t.name} is still {use}. Redirect that with replace_uses first")


def erase_ops(ops: Op | Iterable[Op]) -> None:
    """Remove ops whose results nothing else uses. Ops that were ordered through them stay ordered."""
    erased = in_order(ops)
    check_unused((t for op in erased for t in op.outputs), set(erased))
    for op in erased:
        mutation.erase(op)


def erase_graph(graph: Graph) -> None:
    """Remove a graph that nothing runs from its Ir."""
    if not isinstance(graph, Graph) or graph not in graph.ir.graphs or graph is graph.main_graph:
        raise ValueError(f"only a subgraph that is still in its Ir can be erased, not {graph!r}")
    for site in graph.call_sites:
        raise ValueError(f"{graph.title} is still run by the {site.kind} at {site.source}")
    mutation.discard_graph(graph)


def replace_uses(old: Tensor, new: Tensor, ops: Op | Iterable[Op] | None = None) -> None:
    """Make the given ops take `new` for `old`. By default: the graph's outputs, and every op but `new`'s.

    An op that is ahead of `new`'s producer moves behind it, as with `add_constraint`.
    """
    graph = _graph_of(old)
    _check_replacement(old, new)
    users = [op for op in in_order(old.consumers if ops is None else ops) if old in op.inputs]
    if ops is None and new.producer is not None:
        feeding = _ancestors(new.producer, users)
        users = [op for op in users if op not in feeding]
    for op in users:
        if new.producer is not None:
            delay_until_after(op, new.producer)
        mutation.set_operands(op, op.input_names, [new if t is old else t for t in op.inputs])
    if ops is None:
        for index in mutation.output_indices(old):
            mutation.set_output(graph, index, new)


def replace_op(op: Op, results: Iterable[Tensor]) -> None:
    """Erase an op, and let these tensors stand for its results.

    The new ops that make the tensors take its turn in a sequence. A tensor with no name of its own takes that
    of the result that it replaces.
    """
    in_order(op)
    replacements = [results] if isinstance(results, Tensor) else list(results)
    if len(replacements) != len(op.outputs):
        raise ValueError(f"{op} has {len(op.outputs)} results, not {len(replacements)}")
    pairs = list(zip(op.outputs, replacements, strict=True))
    for old, new in pairs:
        _check_replacement(old, new)
    producers = [t.producer for t in replacements if t.producer]
    constraints = op.constraints
    add_constraint(producers, op)
    _move_constraints(constraints, op, producers)
    for old, new in pairs:
        replace_uses(old, new)
    erase_ops(op)
    for old, new in pairs:
        if new.producer and new.plain_name.rpartition("/")[2].startswith(
            f"{new.producer.kind}:{new.producer.id}"
        ):
            mutation.set_name(new, old.name, old.plain_name)


def _move_constraints(constraints: tuple[Op, ...], op: Op, producers: list[Op]) -> None:
    """Move an op's constraints to the first of the ops that were made to replace it."""
    if not constraints:
        return
    last, old = in_order(constraints)[-1], {t.producer for t in op.inputs}

    def new_among(ops: Iterable[Op]) -> list[Op]:
        return [other for other in ops if other.id > op.id and other not in old and last.precedes(other)]

    reached = reachable(new_among(producers), lambda new: new_among(new.predecessors))
    for new in reached:
        if not new_among(new.predecessors):
            add_constraint(constraints, new)
    if reached:  # otherwise each replacement along a sequence would leave the next op a longer list
        mutation.set_constraints(op, producers)


def _ancestors(op: Op, candidates: list[Op]) -> set[Op]:
    """`op` and the ops that its operands come from, as far back as the first candidate."""

    def producers(later: Op) -> list[Op]:
        found = (t.producer for t in later.inputs if candidates)
        return [producer for producer in found if producer and not producer.precedes(candidates[0])]

    return set(reachable([op], producers))


def remove_output(graph: Graph, index: int) -> None:
    """Drop an output, and the matching result of every call site. Those results must be unused.

    A loop stops carrying the value. Later outputs move up one place.
    """
    if not isinstance(graph, Graph):
        raise TypeError(f"expected a graph, not {graph!r}")
    index = as_int(index, "the index")
    if not -len(graph.outputs) <= index < len(graph.outputs):
        raise IndexError(f"{graph.title} has no output at index {index}")
    index %= len(graph.outputs)
    dropped = {
        site: {
            callee.outputs.index(index)
            for callee, _ in site.sites
            if callee.graph is graph and index in callee.outputs
        }
        for site in (*graph.call_sites, *graph.sites_in_custom_ops)
    }
    for site, positions in dropped.items():
        check_unused(site.outputs[position] for position in positions)
    mutation.drop_output(graph, index)
    for site, positions in dropped.items():
        kept = [position for position in range(len(site.outputs)) if position not in positions]
        for attribute, _ in site.definition.sites:
            callee = site.attributes[attribute]
            outputs = [callee.outputs[position] for position in kept]
            callee = callee._replace(
                outputs=tuple(i - (callee.graph is graph and i > index) for i in outputs),
                carried=tuple(t for position, t in enumerate(callee.carried) if position not in positions),
            )
            mutation.set_attributes(site, {attribute: callee})
        mutation.drop_results(site, positions)


def rename(t: Tensor, name: str) -> None:
    """Give a tensor another name. As ever, a name that is taken gets a suffix."""
    _graph_of(t)
    if not isinstance(name, str) or not name:
        raise ValueError(f"a name must be a string that is not empty, not {name!r}")
    mutation.set_name(t, name)


def set_hint(op: Op, name: str, value: Any) -> None:
    """Set a hint of an op. The only one is `available_memory_proportion`, which convolutions have too.

    None restores the default. `name in op.attributes` tells whether an op has the hint.
    """
    in_order(op)
    hints = op.attributes.keys() & {"available_memory_proportion"}
    if name not in hints:
        raise ValueError(f"{op} has no hint {name!r}. Its hints are: {', '.join(hints) or 'none'}")
    mutation.set_attributes(op, {name: check_proportion(value)})


def set_default_proportions(graphs: Iterable[Graph], by_ipu: Mapping[int, float]) -> None:
    """Give their IPU's `available_memory_proportion`, if it has one, to the ops that have none."""
    for op in (op for graph in graphs for op in graph.ops):
        if op.ipu in by_ipu and op.attributes.get("available_memory_proportion", 0) is None:
            set_hint(op, "available_memory_proportion", by_ipu[op.ipu])


def set_partials_type(op: Op, dtype: dtypes.dtype | None) -> None:
    """Set what a float16 product or convolution adds up in: float16, float32, or None to follow the options."""
    in_order(op)
    if "partials_type" not in op.attributes or dtype not in (dtypes.float16, dtypes.float32, None):
        raise ValueError(f"{op} cannot have partials of {dtype}")
    mutation.set_attributes(op, {"partials_type": dtype})
