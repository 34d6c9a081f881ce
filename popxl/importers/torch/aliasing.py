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
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils import _pytree as pytree

from popxl.importers.torch import markers

aten = torch.ops.aten


def is_aten(op: Any) -> bool:
    """Whether a node's target is an overload of an op, and so has a schema."""
    return isinstance(op, torch._ops.OpOverload)


def by_name(op: Any, args: Any, kwargs: Any) -> dict[str, Any]:
    """The arguments that an op was given, by the names in its schema."""
    return {**dict(zip((a.name for a in op._schema.arguments), args, strict=False)), **kwargs}


def written_operands(op: Any, args: Any, kwargs: Any) -> list[Any]:
    """The operands whose elements an op overwrites. That includes the running statistics of a norm."""
    if not is_aten(op) or torch.Tag.inplace_view in op.tags:
        return []
    if not op._schema.is_mutable and "norm" not in op._schema.name:
        return []
    given = by_name(op, args, kwargs)
    schema = torch._C._SchemaInfo(op._schema)
    schema.add_argument_values({name: value for name, value in given.items() if type(value) is bool})
    names = [name for name, value in given.items() if value is not None and schema.is_mutable(name)]
    return list(pytree.tree_leaves([given[name] for name in names]))


def writes(node: Any) -> list[Any]:
    """The nodes that a node overwrites."""
    return written_operands(node.target, node.args, node.kwargs)


def storage_of(t: Any) -> Any:
    """Equal for tensors that share their elements. Those of `vmap` wrap another, and sparse ones have none."""
    while torch._C._functorch.is_functorch_wrapped_tensor(t):
        t = torch._C._functorch.get_unwrapped(t)
    return StorageWeakRef(t.untyped_storage()) if t.layout is torch.strided else id(t)


def storages(node: Any) -> set[Any]:
    """The storage of a node's result, or of each of them."""
    values = pytree.tree_leaves(node.meta.get("val"))
    return {storage_of(t) for t in values if isinstance(t, torch.Tensor)}


def _is_float(node: Any) -> bool:
    value = node.meta.get("val")
    return isinstance(value, torch.Tensor) and value.is_floating_point()


def _added(like: Any, op: Any, *args: Any) -> Any:
    """A new node at the graph's insertion point, with the result and the origin of another."""
    node = like.graph.call_function(op, args)
    node.meta.update(like.meta)
    return node


def _added_for(user: Any, like: Any, op: Any, *args: Any) -> Any:
    node = _added(user, op, *args)
    node.meta["val"] = like.meta["val"]
    node.meta.pop("unbacked_bindings", None)
    return node


def detach_operands(graph: Any, stretches: Mapping[Any, int]) -> None:
    """Detach what the nodes made under `no_grad` read. `stretches` numbers each unbroken run of such nodes."""
    detached: dict[Any, Any] = {}
    made_in: dict[Any, int | None] = {}
    for node in list(graph.nodes):
        if node.target is aten.detach_.default:
            node.target = aten.detach.default
        stretch = stretches.get(node)
        for storage in storages(node):
            made_in.setdefault(storage, stretch)
        if (
            stretch is None
            or node.target is aten.detach.default
            or torch.Tag.inplace_view in node.target.tags
        ):
            continue
        targets = writes(node)
        for operand in filter(_is_float, node.all_input_nodes):
            if all(made_in[storage] == stretch for storage in storages(operand)):
                continue
            if operand not in detached:
                with graph.inserting_before(node):
                    detached[operand] = _added_for(node, operand, aten.detach.default, operand)
            node.replace_input_with(operand, detached[operand])
            if operand in targets and storages(operand) == storages(node):
                node.replace_all_uses_with(operand)  # an op in place returns its target, gradient and all


@dataclass(eq=False)
class _Family:
    """The aliases of `root` that share their gradients. `source` is the alias of the parent that it came from."""

    root: Any
    source: Any = None
    parent: _Family | None = None
    children: list[_Family] = field(default_factory=list)
    last_use: int = 0  # by this family or those below it
    is_written: bool = False  # only the topmost family's counts

    def ancestry(self) -> list[_Family]:
        """This family, and those above it."""
        chain = [self]
        while chain[-1].parent is not None:
            chain.append(chain[-1].parent)
        return chain


def _source_of(node: Any) -> Any:
    """The alias that a node has its value from, if its gradient goes another way."""
    if node.target in (aten.detach.default, markers.pass_gradient):
        return node.args[0]
    if node.target is operator.getitem and node.args[0].target is markers.with_backward:
        return node.args[0].args[0][node.args[1]]
    return None


def _families(nodes: list[Any]) -> dict[Any, _Family]:
    families: dict[Any, _Family] = {}
    for position, node in enumerate(nodes):
        if (source := _source_of(node)) is not None:
            families[node] = _Family(node, source, families[source])
            families[source].children.append(families[node])
        else:
            own = storages(node)
            aliases = (families[t] for t in node.all_input_nodes if not own.isdisjoint(storages(t)))
            families[node] = next(aliases, None) or _Family(node)
        for operand in node.all_input_nodes:
            for family in families[operand].ancestry():
                family.last_use = position
        for target in writes(node):
            families[target].ancestry()[-1].is_written = True
    return families


def separate_aliases(graph: Any) -> None:
    """Give each family of written aliases its own storage, and after a write copy the value to the others."""
    nodes = list(graph.nodes)
    families = _families(nodes)
    written = {node: [families[target] for target in writes(node)] for node in nodes}
    for position, node in enumerate(nodes):
        family = families[node]
        with graph.inserting_before(node.next):
            if family.root is node and family.parent is not None and family.ancestry()[-1].is_written:
                # These two keep their shapes, whatever `t_` and the like do to the model's own tensors.
                users = list(node.users)
                family.source = _added(node, aten.alias.default, _source_of(node))
                family.root = _added(node, aten.clone.default, node)
                alias = _added(node, aten.alias.default, family.root)
                for user in users:
                    user.replace_input_with(node, alias)
            for target in written[node]:
                _spread(node, position, target)


def _spread(write: Any, position: int, written: _Family) -> None:
    def copy(target: Any, value: Any, with_gradient: bool = False) -> None:
        if _is_float(target) and not with_gradient:
            value = _added_for(write, target, markers.pass_gradient, value, target)
        _added_for(write, target, aten.copy_.default, target, value)

    chain = written.ancestry()
    for family in chain[:-1]:
        is_hooked = family.root.args[0].target is operator.getitem
        copy(family.source, family.root, with_gradient=is_hooked)
    stale = [child for family in chain for child in family.children if child not in chain]
    for family in stale:
        exists = family.root.target is aten.clone.default
        if exists and family.last_use > position:
            copy(family.root, family.source)
            stale.extend(family.children)
