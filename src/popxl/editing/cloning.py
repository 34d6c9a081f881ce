"""Copying ops from one graph to another."""

from __future__ import annotations

from collections.abc import Iterable, MutableMapping

from popxl import ops as builtin_ops
from popxl.context import Context, ReplacedContext, get_current_context, in_sequence
from popxl.editing.ordering import Footprint, add_constraint, as_ops
from popxl.editing.rewiring import check_unused, erase_ops, replace_uses
from popxl.errors import CoreError
from popxl.graph import Graph, storage_of
from popxl.op import Op, create_op
from popxl.ops.binding import check_complete
from popxl.placement import placement_of
from popxl.source import names_user_line
from popxl.tensor import Constant, Tensor

TensorMap = MutableMapping[Tensor, Tensor]


def counterpart(t: Tensor, mapping: TensorMap) -> Tensor:
    """What stands for `t` in the current graph. A constant is made again there."""
    graph = get_current_context().graph
    if t not in mapping and isinstance(t, Constant) and t.graph is not graph:
        mapping[t] = constant = Constant._create(graph, t.name, t.spec, t.source)
        constant._data = t.data
    found = mapping.get(t, t)
    if found not in graph:
        raise ValueError(f"{t.name} needs an entry in the mapping that is a tensor of {graph._title}")
    if found.spec != t.spec:
        raise CoreError(f"{found.name} ({found.spec}) cannot stand in for {t.name} ({t.spec})")
    return found


class _Constraints:
    """Carries constraints over to clones, even those that ran through ops that are not cloned."""

    def __init__(self, first: Op) -> None:
        self.first = first
        self.standing_for: dict[Op, tuple[Op, ...]] = {}

    def before(self, op: Op) -> tuple[Op, ...]:
        pending = list(op.constraints)
        while pending:
            earlier = pending[-1]
            if earlier.precedes(self.first):
                self.standing_for[earlier] = ()
            unknown = (
                []
                if earlier in self.standing_for
                else [c for c in earlier.constraints if c not in self.standing_for]
            )
            if unknown:
                pending.extend(unknown)
            elif pending.pop() not in self.standing_for:
                self.standing_for[earlier] = self._clones_before(earlier)
        return self._clones_before(op)

    def _clones_before(self, op: Op) -> tuple[Op, ...]:
        return tuple({clone: None for earlier in op.constraints for clone in self.standing_for[earlier]})


@names_user_line
def clone_ops(ops: Op | Iterable[Op], mapping: TensorMap) -> list[Op]:
    """Copy ops into the current graph, in their order, and return the copies.

    `mapping` gives a tensor of the current graph for each operand that is neither a constant nor made by
    these ops, and gains an entry for each result. The copies keep their placement, name scopes, source
    lines, tags and the constraints among them, and also join an open `in_sequence`.
    """
    originals, context = as_ops(ops), get_current_context()
    if not originals:
        return []
    made = {t for op in originals for t in op.outputs}
    for t in [t for op in originals for t in op.inputs if t not in made]:
        counterpart(t, mapping)  # fail before anything is added
    constraints, clones = _Constraints(originals[0]), []
    for op in originals:
        clone = create_op(
            context._replace(
                placement=op.placement,
                name_scopes=context.name_scopes + op.name_scopes,
                label=op.label,
                source=op.source,
            ),
            op.definition,
            (op.input_names, [mapping.get(t, t) for t in op.inputs]),
            dict(op.attributes),
            [t.spec for t in op.outputs],
            op._result_name,
            op._tags,
        )
        clone._after += constraints.before(op)
        constraints.standing_for[op] = (clone,)
        mapping.update(zip(op.outputs, clone.outputs, strict=True))
        clones.append(clone)
    return clones


@names_user_line
def move_ops(ops: Op | Iterable[Op], mapping: TensorMap) -> list[Op]:
    """As `clone_ops`, then erase the originals, whose results nothing that stays behind may use."""
    originals = as_ops(ops)
    if originals:
        check_unused((t for op in originals for t in op.outputs), originals[0].graph, set(originals))
    clones = clone_ops(originals, mapping)
    erase_ops(originals)
    return clones


def clone_graph_body(graph: Graph, arguments: Iterable[Tensor]) -> list[Tensor]:
    """Copy all of a graph's ops into the current graph, on these arguments, and return its outputs there."""
    mapping = dict(zip(graph.inputs, arguments, strict=True))
    clone_ops(graph.ops, mapping)
    return [counterpart(t, mapping) for t in graph.outputs]


@names_user_line
def inline_call(call: Op) -> list[Op]:
    """Replace a call by a copy of its callee's ops, with the same results. Returns the new ops."""
    as_ops(call)
    if call.kind != "call":
        raise ValueError(f"only a call can be inlined, not {call}")
    graph, added = call.graph, list[Op]()
    check_complete(call.called_graphs[0], call.sites[0][0].inputs)
    hook = graph.register_op_created_hook(added.append)
    context = Context((graph,), call.placement, call.name_scopes, source=call.source, insert_before=call)
    try:
        with ReplacedContext(context._replace(checks_placement=False)), in_sequence():
            results = _add_callee(call)
    finally:
        graph.remove_op_created_hook(hook)
    if added:
        rivals = _rivals(call)
        add_constraint([*call.constraints, *(op for op in rivals if op.precedes(added[0]))], added[0])
        add_constraint(added[-1], [call, *(op for op in rivals if call.precedes(op))])
    for old, new in zip(call.outputs, results, strict=True):
        replace_uses(old, new)
    erase_ops(call)
    return added


def _add_callee(call: Op) -> list[Tensor]:
    """A call, spelt out: copy in what is written, run, copy out, copy back. The compiler drops the copies."""
    ((callee, arguments),) = call.sites
    given = dict(zip(callee.inputs, arguments, strict=True))
    written = set(callee.graph.modified_inputs)
    own = {
        inner: _copy_beside(outer) if inner in written or callee.by_ref(inner) else outer
        for inner, outer in given.items()
    }
    outputs = clone_graph_body(callee.graph, own.values())
    results = [_copy_beside(outputs[index]) for index in callee.outputs]
    for inner in filter(callee.by_ref, callee.inputs):
        with beside(given[inner]):
            builtin_ops.var_updates.copy_var_update_(given[inner], own[inner])
    return results


def beside(t: Tensor) -> ReplacedContext:
    """A block whose ops go where `t` is, if that is known."""
    context = get_current_context()
    return ReplacedContext(context._replace(placement=placement_of(t) or context.placement))


def _copy_beside(t: Tensor) -> Tensor:
    with beside(t):
        return builtin_ops.identity(t)


def _rivals(call: Op) -> list[Op]:
    """The other ops whose order against the call matters. Inlining makes its hidden writes visible."""
    footprint = Footprint(call)
    aliases = list(storage_of(call.modified_inputs))
    seen = set(aliases)
    for t in aliases:
        views = [op.outputs[0] for op in t.consumers if t in op.aliased_inputs and op.outputs[0] not in seen]
        aliases.extend(views)
        seen.update(views)
    users = {op for t in (*aliases, *call.inputs) for op in t.consumers if op is not call}
    return [op for op in users if Footprint(op).conflicts_with(footprint)]
