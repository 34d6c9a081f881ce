"""Edits to calls, repeats and conditionals."""

from __future__ import annotations

from popxl import ops
from popxl.context import in_sequence
from popxl.editing.cloning import beside, clone_graph_body
from popxl.editing.ordering import add_constraint, in_order, inserting, on_behalf_of
from popxl.editing.rewiring import replace_op
from popxl.graph import recording, storage_of
from popxl.op import Op
from popxl.ops.binding import check_complete
from popxl.ops.call import CallSiteInfo
from popxl.ops.conditional import ConditionalSiteInfo
from popxl.ops.repeat import RepeatSiteInfo
from popxl.reordering import Footprint
from popxl.source import names_user_line
from popxl.tensor import Tensor

_INFOS = {"call": CallSiteInfo, "repeat": RepeatSiteInfo, "conditional": ConditionalSiteInfo}


@names_user_line
def site_info(site: Op) -> CallSiteInfo:
    """The window on an existing call, repeat or conditional that its `_with_info` function returns."""
    in_order(site)
    if site.kind not in _INFOS:
        raise ValueError(f"{site} is not a call, repeat or conditional")
    return _INFOS[site.kind](site)


@names_user_line
def inline_call(call: Op) -> list[Op]:
    """Replace a call by a copy of its callee's ops, with the same results. Returns the new ops.

    They run in sequence, and take the call's tags beside their own.
    """
    in_order(call)
    if call.kind != "call":
        raise ValueError(f"only a call can be inlined, not {call}")
    check_complete(call.called_graphs[0], call.sites[0][0].inputs)
    rivals = _rivals(call)
    with inserting(before=call), on_behalf_of(call), in_sequence(), recording(call.graph) as added:
        results = _add_callee(call)
    if added:
        add_constraint([*call.predecessors, *(op for op in rivals if op.precedes(call))], added[0])
        add_constraint(added[-1], [call, *(op for op in rivals if call.precedes(op))])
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


def _rivals(call: Op) -> list[Op]:
    """The other ops whose order against the call matters. Inlining makes its hidden writes visible."""
    footprint = Footprint(call)
    aliases = list(storage_of(call.inputs))
    seen = set(aliases)
    for t in aliases:
        views = [op.outputs[0] for op in t.consumers if t in op.aliased_inputs and op.outputs[0] not in seen]
        aliases.extend(views)
        seen.update(views)
    users = {op for t in aliases for op in t.consumers if op is not call}
    return [op for op in in_order(users) if Footprint(op).conflicts_with(footprint)]
