"""Edits to calls, repeats and conditionals."""

from __future__ import annotations

from popxl import ops
from popxl._base.traversal import reachable
from popxl._ir import Op, Tensor, mutation
from popxl._ir.context import in_sequence
from popxl._ir.graph import recording, storage_of
from popxl.editing.cloning import beside, clone_graph_body
from popxl.editing.ordering import add_constraint, in_order, inserting, on_behalf_of, order_accesses
from popxl.editing.rewiring import replace_op
from popxl.ops.binding import check_complete
from popxl.ops.call import CALL, CallSiteInfo
from popxl.ops.conditional import CONDITIONAL, ConditionalSiteInfo
from popxl.ops.repeat import REPEAT, RepeatSiteInfo
from popxl.ops.while_loop import WHILE

_INFOS = {CALL: CallSiteInfo, REPEAT: RepeatSiteInfo, CONDITIONAL: ConditionalSiteInfo, WHILE: CallSiteInfo}


def site_info(site: Op) -> CallSiteInfo:
    """For an existing call, repeat or conditional, what its `_with_info` function returns.

    That of a while loop describes the graph that calls its body and its condition.
    """
    in_order(site)
    if site.definition not in _INFOS:
        raise ValueError(f"{site} is not a call, repeat or conditional")
    return _INFOS[site.definition](site)


def inline_call(call: Op) -> list[Op]:
    """Replace a call by a copy of its callee's ops, with the same results. Returns the new ops.

    They run in sequence, and take the call's tags beside their own.
    """
    in_order(call)
    if call.definition is not CALL:
        raise ValueError(f"only a call can be inlined, not {call}")
    check_complete(call.called_graphs[0], call.sites[0][0].inputs)
    _order_uses(call.modified_inputs)
    with inserting(before=call), on_behalf_of(call), in_sequence(), recording(call.graph) as added:
        results = _add_callee(call)
    if added:
        add_constraint(call.predecessors, added[0])
        mutation.set_constraints(call, [added[-1]])
    for op in added:
        op.tags.update(call.tags | op.tags)
    replace_op(call, results)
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
            ops.var_updates.copy_var_update_(given[inner], own[inner])
    return results


def _copy_beside(t: Tensor) -> Tensor:
    with beside(t):
        return ops.identity(t)


def _order_uses(written: tuple[Tensor, ...]) -> None:
    """Constrain the uses of some storage to their present order, since inlining makes a hidden write visible."""
    aliases = reachable(
        storage_of(written), lambda t: [op.outputs[0] for op in t.consumers if t in op.aliased_inputs]
    )
    seen = set(aliases)
    uses = in_order(op for t in aliases for op in t.consumers if not op.is_view)
    order_accesses(uses, lambda op: not seen.isdisjoint(op.modified_inputs))
