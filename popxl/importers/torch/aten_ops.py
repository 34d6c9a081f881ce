"""Facts about an ATen op: its arguments, what it writes, which storage it uses, and whether it is random."""

from __future__ import annotations

from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils import _pytree as pytree

aten = torch.ops.aten


def is_aten(op: Any) -> bool:
    """Whether a node's target is an overload of an op, and so has a schema."""
    return isinstance(op, torch._ops.OpOverload)


def is_float(value: Any) -> bool:
    """Whether a value is a torch tensor that can have a gradient."""
    return isinstance(value, torch.Tensor) and value.is_floating_point()


def arguments_of(op: Any, args: Any, kwargs: Any) -> dict[str, Any]:
    """Every argument of an op by name, in the order of its schema and with the defaults filled in."""
    defaults = {a.name: a.default_value for a in op._schema.arguments}
    return {**defaults, **dict(zip(defaults, args, strict=False)), **kwargs}


def written_operands(op: Any, args: Any, kwargs: Any) -> list[Any]:
    """The operands whose elements an op overwrites. That includes the running statistics of a norm."""
    if not is_aten(op) or torch.Tag.inplace_view in op.tags:
        return []
    if not op._schema.is_mutable and "norm" not in op._schema.name:
        return []
    given = arguments_of(op, args, kwargs)
    schema = torch._C._SchemaInfo(op._schema)
    schema.add_argument_values({name: value for name, value in given.items() if type(value) is bool})
    names = [name for name, value in given.items() if value is not None and schema.is_mutable(name)]
    return list(pytree.tree_leaves([given[name] for name in names]))


def written_nodes(node: Any) -> list[Any]:
    """The nodes that a node overwrites."""
    return written_operands(node.target, node.args, node.kwargs)


def storage_of(t: Any) -> Any:
    """Equal for tensors that share their elements. Those of `vmap` wrap another, and sparse ones have none."""
    while torch._C._functorch.is_functorch_wrapped_tensor(t):
        t = torch._C._functorch.get_unwrapped(t)
    return StorageWeakRef(t.untyped_storage()) if t.layout is torch.strided else id(t)


def storages(*nodes: Any) -> set[Any]:
    """The storage of each result of some nodes."""
    values = pytree.tree_leaves([node.meta.get("val") for node in nodes])
    return {storage_of(t) for t in values if isinstance(t, torch.Tensor)}


def is_random(op: Any) -> bool:
    """Whether an op may draw random numbers."""
    return is_aten(op) and (
        torch.Tag.nondeterministic_seeded in op.tags or op._schema.name == "prims::normal"
    )


def may_draw(op: Any, args: Any, kwargs: Any) -> bool:
    """As `is_random`, but False if the arguments switch the randomness off, as `training=False` does."""
    if not is_random(op):
        return False
    given = arguments_of(op, args, kwargs)
    return all(
        given.get(switch) not in (0, False) for switch in ("dropout_p", "dropout", "training", "train")
    )
