"""Copying ops from one graph to another."""

from __future__ import annotations

from collections.abc import Callable, Iterable, MutableMapping
from typing import Any

from popxl._base.traversal import post_order
from popxl._ir import Constant, Graph, Op, OpKind, ReplacedContext, Tensor, get_current_context, mutation
from popxl._ir.graph import is_draft
from popxl._ir.op import EXCHANGE_TAG, create_op
from popxl._ir.placement import placement_of
from popxl._ir.tensor.base import constant_in
from popxl._ir.tensor.creation import graph_input
from popxl.editing.ordering import in_order
from popxl.editing.rewiring import check_same_spec, check_unused, erase_ops

TensorMap = MutableMapping[Tensor, Tensor]

# Gives the kind and attributes of an op's copy.
Redefine = Callable[[Op], tuple[OpKind, dict[str, Any]]]


def counterpart(t: Tensor, mapping: TensorMap) -> Tensor:
    """What stands for `t` in the current graph. A constant is made again there."""
    graph, found = get_current_context().graph, mapping.get(t, t)
    if isinstance(t, Constant) and isinstance(found, Constant) and found.graph is not graph:
        found = mapping[t] = constant_in(graph, found.name, found.data, found.spec, found.source)
    if found not in graph:
        raise ValueError(f"{t.name} needs an entry in the mapping that is a tensor of {graph.title}")
    check_same_spec(t, found)
    return found


def _cloned_constraints(op: Op, first: Op, standing_for: dict[Op, tuple[Op, ...]]) -> tuple[Op, ...]:
    """The clones that an op's clone must follow, even through ops that are not cloned."""

    def unknown(later: Op) -> list[Op]:
        return [c for c in later.constraints if c not in standing_for and not c.precedes(first)]

    for later in post_order(op, unknown):
        clones = (clone for earlier in later.constraints for clone in standing_for.get(earlier, ()))
        standing_for[later] = tuple(dict.fromkeys(clones))
    return standing_for[op]


def clone_ops(ops: Op | Iterable[Op], mapping: TensorMap) -> list[Op]:
    """Copy ops into the current graph, in their order, and return the copies.

    `mapping` gives a tensor of the current graph for each operand that is neither a constant nor made by
    these ops, and gains an entry for each result. The copies keep their placement, name scopes, source
    lines, tags and the constraints among them, and also join an open `in_sequence`.
    """
    return clone_with(in_order(ops), mapping, same_definition)


def same_definition(op: Op) -> tuple[OpKind, dict[str, Any]]:
    """The kind and attributes of an exact copy."""
    return op.definition, dict(op.attributes)


def clone_with(originals: list[Op], mapping: TensorMap, definition_for: Redefine) -> list[Op]:
    """As `clone_ops`, for ops that are in order. `definition_for` gives each copy's kind and attributes."""
    if not originals:
        return []
    context = get_current_context()
    if originals[0].graph.ir is not context.graph.ir:
        raise ValueError(f"ops of {originals[0].graph.ir} cannot be copied into {context.graph.ir}")
    made = {t for op in originals for t in op.outputs}
    for t in [t for op in originals for t in op.inputs if t not in made]:
        counterpart(t, mapping)  # fail before any op is added
    clones, standing_for, exchanges = [], dict[Op, tuple[Op, ...]](), dict[int, int]()
    prefix, keeps_names = "/".join((*context.name_scopes, "")), not is_draft(originals[0].graph)
    for op in originals:
        kind, attributes = definition_for(op)
        is_in_scope = op.name_scopes[: len(context.name_scopes)] == context.name_scopes
        clone = create_op(
            context._replace(
                placement=op.placement,
                name_scopes=op.name_scopes if is_in_scope else context.name_scopes + op.name_scopes,
                label=op.label,
                source=op.source,
            ),
            kind,
            (op.input_names, [mapping.get(t, t) for t in op.inputs]),
            attributes,
            [t.spec for t in op.outputs],
            op.result_name,
            op.tags,
        )
        if EXCHANGE_TAG in op.tags:  # the copies form an exchange of their own
            clone.tags[EXCHANGE_TAG] = exchanges.setdefault(op.tags[EXCHANGE_TAG], clone.id)
        earlier = _cloned_constraints(op, originals[0], standing_for) if op.constraints else ()
        mutation.set_constraints(clone, (*clone.constraints, *earlier))
        standing_for[op] = (clone,)
        for old, new in zip(op.outputs, clone.outputs, strict=True) if keeps_names else ():
            new.former_names = tuple([prefix + name for name in (*old.former_names, old.plain_name)])
        mapping.update(zip(op.outputs, clone.outputs, strict=True))
        clones.append(clone)
    return clones


def move_ops(ops: Op | Iterable[Op], mapping: TensorMap) -> list[Op]:
    """As `clone_ops`, then erase the originals, whose results nothing that stays behind may use."""
    originals = in_order(ops)
    check_unused((t for op in originals for t in op.outputs), set(originals))
    clones = clone_ops(originals, mapping)
    erase_ops(originals)
    return clones


def clone_inputs(graph: Graph) -> list[Tensor]:
    """Give the current graph inputs like another's."""
    return [graph_input(name=t.name, by_ref=graph.is_by_ref(t), **t.spec) for t in graph.inputs]


def clone_graph_body(graph: Graph, arguments: Iterable[Tensor]) -> list[Tensor]:
    """Copy all of a graph's ops into the current graph, on these arguments, and return its outputs there."""
    mapping = dict(zip(graph.inputs, arguments, strict=True))
    clone_ops(graph.ops, mapping)
    return [counterpart(t, mapping) for t in graph.outputs]


def beside(*tensors: Tensor) -> ReplacedContext:
    """A block whose ops go where the first of the tensors with a known place is."""
    context = get_current_context()
    return ReplacedContext(
        context._replace(placement=next(filter(None, map(placement_of, tensors)), context.placement))
    )
