"""Passes a tensor down through the calls that lead to a graph."""

from __future__ import annotations

import popxl
from popxl import Graph, Tensor, editing
from popxl.extending import names_user_line

__all__ = ["is_subgraph", "route_tensor_into_graph"]

_ROUTED = "routed"  # on a site, the callee's input for each tensor that was routed through it


def _callers(graph: Graph) -> dict[Graph, None]:
    """The graphs that run this one, at any depth."""
    reached, found = [graph], dict[Graph, None]()
    for callee in reached:
        for site in callee.call_sites:
            if site.graph not in found:
                found[site.graph] = None
                reached.append(site.graph)
    return found


def is_subgraph(parent: Graph, subgraph: Graph) -> bool:
    """Whether `parent` runs `subgraph`, at any depth."""
    return parent in _callers(subgraph)


@names_user_line
def route_tensor_into_graph(tensor: Tensor, graph: Graph | None = None, modified: bool = False) -> Tensor:
    """The stand-in for a tensor in `graph` (by default the current one), which the tensor's graph runs.

    Each graph and each site on the way gains an input, unless the tensor has been routed through it before. With
    `modified`, writes to the stand-in reach the tensor.
    """
    target = graph or popxl.gcg()
    if tensor in target:
        return tensor
    above = _callers(target)
    if tensor.graph not in above:
        raise ValueError(
            f"{tensor.name} cannot be routed into {target.name or 'the main graph'}, because its own graph does "
            "not run that one. Add the call first"
        )
    stand_ins, pending = {tensor.graph: tensor}, [tensor.graph]
    for caller in pending:
        for callee in caller.called_graphs:
            if callee not in stand_ins and (callee is target or callee in above):
                stand_ins[callee] = _input_for(tensor, callee, modified)
                pending.append(callee)
    for callee in pending[1:]:
        for site in callee.call_sites:
            if site.graph in stand_ins:
                _bind(site, stand_ins[callee], stand_ins[site.graph], modified)
                site.tags[_ROUTED] = {**site.tags.get(_ROUTED, {}), (tensor, callee): stand_ins[callee]}
    return stand_ins[target]


def _input_for(tensor: Tensor, graph: Graph, modified: bool) -> Tensor:
    for site in graph.call_sites:
        earlier: Tensor | None = site.tags.get(_ROUTED, {}).get((tensor, graph))
        if earlier is not None:
            return earlier
    with graph:
        return popxl.graph_input(name=tensor.name, by_ref=modified, **tensor.spec)


def _bind(site: popxl.Op, inner: Tensor, outer: Tensor, modified: bool) -> None:
    info = editing.site_info(site)
    if inner in info.unbound_inputs:
        info.bind_input(inner, outer)
    if modified:
        info.set_parent_input_modified(outer)
