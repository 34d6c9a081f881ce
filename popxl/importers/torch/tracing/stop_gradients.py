"""Makes a graph's data flow say where gradients stop, so that removing its writes keeps them as PyTorch has them.

In PyTorch a write changes the value of every alias, but the gradient only of those that no `detach` separates
from its target. Functionalisation knows no such difference.
"""

from __future__ import annotations

import operator
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from popxl.importers.torch import marker_ops
from popxl.importers.torch.aten_ops import aten, is_float, storages, written_nodes


def _add_node(origin: Any, like: Any, op: Any, *args: Any) -> Any:
    """A new node at the graph's insertion point, with the submodule and line of one node and the type of another."""
    node = origin.graph.call_function(op, args)
    node.meta.update(origin.meta, val=like.meta["val"])
    node.meta.pop("unbacked_bindings", None)
    return node


def detach_operands(graph: Any, blocks: Mapping[Any, int]) -> None:
    """Detach what the nodes made under `no_grad` read. `blocks` numbers each unbroken run of such nodes."""
    detached: dict[Any, Any] = {}
    made_in: dict[Any, int | None] = {}
    for node in list(graph.nodes):
        if node.target is aten.detach_.default:
            node.target = aten.detach.default
        block = blocks.get(node)
        for storage in storages(node):
            made_in.setdefault(storage, block)
        if block is None or node.target is aten.detach.default or torch.Tag.inplace_view in node.target.tags:
            continue
        targets = written_nodes(node)
        for operand in node.all_input_nodes:
            if not is_float(operand.meta.get("val")) or all(made_in[s] == block for s in storages(operand)):
                continue
            if operand not in detached:
                with graph.inserting_before(node):
                    detached[operand] = _add_node(node, operand, aten.detach.default, operand)
            node.replace_input_with(operand, detached[operand])
            if operand in targets and storages(operand) == storages(node):
                node.replace_all_uses_with(operand)  # an in-place op's target keeps its gradient


@dataclass(eq=False)
class _AliasGroup:
    """The aliases of `root` that share their gradients. `source` is the alias of the parent that it came from."""

    root: Any
    source: Any = None
    parent: _AliasGroup | None = None
    children: list[_AliasGroup] = field(default_factory=list)
    last_use: int = 0  # by this group or those below it
    is_written: bool = False  # only the topmost group's counts

    def ancestors(self) -> list[_AliasGroup]:
        """This group, and those above it."""
        chain = [self]
        while chain[-1].parent is not None:
            chain.append(chain[-1].parent)
        return chain


def _source_of(node: Any) -> Any:
    """The alias that a node has its value from, if its gradient goes another way."""
    if node.target in (aten.detach.default, marker_ops.pass_gradient):
        return node.args[0]
    if node.target is operator.getitem and node.args[0].target is marker_ops.with_backward:
        return node.args[0].args[0][node.args[1]]
    return None


def _alias_groups(nodes: list[Any]) -> dict[Any, _AliasGroup]:
    groups: dict[Any, _AliasGroup] = {}
    for position, node in enumerate(nodes):
        if (source := _source_of(node)) is not None:
            groups[node] = _AliasGroup(node, source, groups[source])
            groups[source].children.append(groups[node])
        else:
            own = storages(node)
            aliases = (groups[t] for t in node.all_input_nodes if not own.isdisjoint(storages(t)))
            groups[node] = next(aliases, None) or _AliasGroup(node)
        for operand in node.all_input_nodes:
            for group in groups[operand].ancestors():
                group.last_use = position
        for target in written_nodes(node):
            groups[target].ancestors()[-1].is_written = True
    return groups


def separate_aliases(graph: Any) -> None:
    """Give each group of written aliases its own storage, and after a write copy the value to the others."""
    nodes = list(graph.nodes)
    groups = _alias_groups(nodes)
    written = {node: [groups[target] for target in written_nodes(node)] for node in nodes}
    for position, node in enumerate(nodes):
        group = groups[node]
        with graph.inserting_before(node.next):
            if group.root is node and group.parent is not None and group.ancestors()[-1].is_written:
                # These two keep their shapes, whatever `t_` and the like do to the model's own tensors.
                users = list(node.users)
                group.source = _add_node(node, node, aten.alias.default, _source_of(node))
                group.root = _add_node(node, node, aten.clone.default, node)
                alias = _add_node(node, node, aten.alias.default, group.root)
                for user in users:
                    user.replace_input_with(node, alias)
            for target in written[node]:
                _propagate(node, position, target)


def _propagate(write: Any, position: int, written: _AliasGroup) -> None:
    """Copy a written value up to the root of the tree, and from there down to each group that is used later."""

    def copy(target: Any, value: Any, with_gradient: bool = False) -> None:
        if is_float(target.meta.get("val")) and not with_gradient:
            value = _add_node(write, target, marker_ops.pass_gradient, value, target)
        _add_node(write, target, aten.copy_.default, target, value)

    chain = written.ancestors()
    for group in chain[:-1]:
        is_hooked = group.root.args[0].target is operator.getitem
        copy(group.source, group.root, with_gradient=is_hooked)
    stale = [child for group in chain for child in group.children if child not in chain]
    for group in stale:
        exists = group.root.target is aten.clone.default
        if exists and group.last_use > position:
            copy(group.root, group.source)
            stale.extend(group.children)
