"""Passes a tensor down through the calls that lead to a graph."""

from __future__ import annotations

from collections import ChainMap, defaultdict
from collections.abc import Iterable

import popxl
from popxl import Graph, Tensor, editing
from popxl.extending import not_a_tensor, reachable
from popxl_addons.transforms._building import input_like

__all__ = ["is_subgraph", "route_tensor_into_graph", "route_tensors_into_graph"]

_ROUTED = "routed"  # on a call site, the callee's input for each tensor that was routed through it


def _callers(graph: Graph) -> dict[Graph, None]:
    """The graphs that run this one, at any depth."""

    def direct(callee: Graph) -> list[Graph]:
        return [site.graph for site in callee.call_sites]

    return dict.fromkeys(reachable(direct(graph), direct))


def is_subgraph(parent: Graph, subgraph: Graph) -> bool:
    """Whether `parent` runs `subgraph`, at any depth."""
    return parent in _callers(subgraph)


def route_tensor_into_graph(tensor: Tensor, graph: Graph | None = None, modified: bool = False) -> Tensor:
    """The stand-in for a tensor in `graph` (by default the current one), which the tensor's graph runs.

    Each graph and each call site on the way gains an input, unless the tensor has been routed through it before. With
    `modified`, writes to the stand-in reach the tensor.
    """
    return route_tensors_into_graph([tensor], graph, modified)[0]


def route_tensors_into_graph(
    tensors: Iterable[Tensor], graph: Graph | None = None, modified: bool = False
) -> list[Tensor]:
    """`route_tensor_into_graph` for each. It rebuilds every call site once, so for thousands it is much faster."""
    target, listed = graph or popxl.gcg(), list(tensors)
    if not isinstance(target, Graph):
        raise TypeError(f"`graph` must be a popxl.Graph, not {type(target).__name__}")
    above = _callers(target)
    by_graph: dict[Graph, dict[Tensor, None]] = defaultdict(dict)
    for tensor in listed:
        if not isinstance(tensor, Tensor):
            raise not_a_tensor("routing needs a tensor", tensor)
        if tensor not in target and tensor.graph not in above:
            raise ValueError(
                f"{tensor.name} cannot be routed into {target.name or 'the main graph'}, because its own graph "
                "does not run that one. Add the call first"
            )
        by_graph[tensor.graph][tensor] = None
    callees: dict[Graph, list[Graph]] = defaultdict(list)  # only those on the way to the target
    for callee in (target, *above):
        for site in callee.call_sites:
            callees[site.graph].append(callee)
    routed: dict[Tensor, Tensor] = {}
    for source, own in by_graph.items():
        routed.update(zip(own, _route(list(own), source, callees, modified)[target], strict=True))
    return [routed[tensor] for tensor in listed]


def _route(
    tensors: list[Tensor], source: Graph, callees: dict[Graph, list[Graph]], modified: bool
) -> dict[Graph, list[Tensor]]:
    """The tensors' stand-ins in each graph from their own down."""
    below = reachable([source], callees.__getitem__)[1:]
    stand_ins = {source: tensors} | {callee: _inputs_for(tensors, callee, modified) for callee in below}
    for callee in below:
        for site in callee.call_sites:
            if site.graph in stand_ins:
                _bind(site, dict(zip(stand_ins[callee], stand_ins[site.graph], strict=True)), modified)
                marks = {(t, callee): inner for t, inner in zip(tensors, stand_ins[callee], strict=True)}
                site.tags[_ROUTED] = site.tags.get(_ROUTED, {}) | marks
    return stand_ins


def _inputs_for(tensors: list[Tensor], graph: Graph, modified: bool) -> list[Tensor]:
    earlier = ChainMap(*(site.tags[_ROUTED] for site in graph.call_sites if _ROUTED in site.tags))
    with graph:
        return [earlier[t, graph] if (t, graph) in earlier else input_like(t, modified) for t in tensors]


def _bind(site: popxl.Op, arguments: dict[Tensor, Tensor], modified: bool) -> None:
    info = editing.site_info(site)
    unbound = {inner: arguments[inner] for inner in info.unbound_inputs if inner in arguments}
    if unbound:
        info.bind_inputs(unbound, modified)
    for inner, outer in arguments.items():
        if modified and inner not in unbound:
            info.set_parent_input_modified(outer)
