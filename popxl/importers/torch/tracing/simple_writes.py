"""Removes a graph's writes without tracing it again, when none of them can be seen through a view.

`run_decompositions` does that for any graph, but takes as long as the first trace. This gives the same ops.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch._subclasses import FakeTensor
from torch.export.graph_signature import InputKind, OutputKind, OutputSpec, TensorArgument
from torch.fx.node import map_arg
from torch.utils import _pytree as pytree

from popxl.importers.torch.aten_ops import arguments_of, aten, is_aten, storages, written_nodes

_OUT_OF_PLACE = {
    aten.add_.Tensor: aten.add.Tensor,
    aten.sub_.Tensor: aten.sub.Tensor,
    aten.mul_.Tensor: aten.mul.Tensor,
    aten.div_.Tensor: aten.div.Tensor,
    aten.relu_.default: aten.relu.default,
    aten.silu_.default: aten.silu.default,
    aten.hardtanh_.default: aten.hardtanh.default,
}


def _added(origin: Any, op: Any, *args: Any, **kwargs: Any) -> Any:
    """A new node before another, with its submodule and line."""
    with origin.graph.inserting_before(origin):
        node = origin.graph.call_function(op, args, kwargs)
    examples, named = map_arg((args, kwargs), lambda t: t.meta["val"])
    node.meta.update(origin.meta, val=op(*examples, **named))
    return node


def _is_view(node: Any) -> bool:
    return storages(node) == storages(node.args[0])


def _reshape(node: Any) -> list[Any]:
    t, shape = node.args[0], list(node.meta["val"].shape)
    if node.target is aten.flatten.using_ints and len(shape) == t.meta["val"].ndim:
        return [t]
    if _is_view(node):
        return [_added(node, aten.view.default, t, shape)]
    return [_added(node, aten._unsafe_view.default, _contiguous(node)[0], shape)]


def _contiguous(node: Any) -> list[Any]:
    t, order = node.args[0], node.kwargs.get("memory_format", torch.contiguous_format)
    return [t if _is_view(node) else _added(node, aten.clone.default, t, memory_format=order)]


def _cast(node: Any) -> list[Any]:
    t, dtype = node.args[0], node.meta["val"].dtype
    return [t if _is_view(node) else _added(node, aten._to_copy.default, t, dtype=dtype)]


def _dropout(node: Any) -> list[Any]:
    t, rate, is_training = arguments_of(node.target, node.args, node.kwargs).values()
    if not (is_training and rate):
        return [_added(node, aten.clone.default, t)]
    return [_added(node, operator.getitem, _added(node, aten.native_dropout.default, t, rate, True), 0)]


def _batch_norm(node: Any) -> list[Any]:
    *tensors, is_training, momentum, eps, _ = arguments_of(node.target, node.args, node.kwargs).values()
    if tensors[-1] is None:
        op, args, results = aten._native_batch_norm_legit.no_stats, [*tensors[:3], is_training], [0]
    elif is_training:
        op, args, results = aten._native_batch_norm_legit_functional.default, [*tensors, True], [0, 3, 4]
    else:
        op, args, results = aten._native_batch_norm_legit_no_training.default, tensors, [0]
    norm = _added(node, op, *args, momentum, eps)
    y, *statistics = (_added(node, operator.getitem, norm, index) for index in results)
    for index, new in enumerate(statistics):
        if new.meta["val"].dtype != (dtype := tensors[3 + index].meta["val"].dtype):
            statistics[index] = _added(node, aten._to_copy.default, new, dtype=dtype)
    return [y, *statistics]


def _out_of_place(node: Any) -> list[Any]:
    return [_added(node, _OUT_OF_PLACE[node.target], *node.args, **node.kwargs)] * 2


# Each gives the node's result, and then the new value of each operand that the node writes.
_REWRITES: dict[Any, Callable[[Any], list[Any]]] = {
    **dict.fromkeys([aten.reshape.default, aten.flatten.using_ints], _reshape),
    **dict.fromkeys([aten.to.dtype, aten.to.device, aten.to.dtype_layout], _cast),
    **dict.fromkeys(_OUT_OF_PLACE, _out_of_place),
    aten.contiguous.default: _contiguous,
    aten.dropout.default: _dropout,
    aten.batch_norm.default: _batch_norm,
}


def _may_alias(node: Any) -> bool:
    """Whether a node's result may be a view of an operand, once it writes nothing."""
    if node.target is operator.getitem:
        return _may_alias(node.args[0])
    if not is_aten(node.target) or node.target in _OUT_OF_PLACE or node.target is aten.batch_norm.default:
        return False
    return torch.Tag.maybe_aliasing_or_mutating in node.target.tags or any(
        argument.alias_info for argument in node.target._schema.arguments
    )


def _is_plain(t: Any) -> bool:
    """Whether it is a dense tensor with elements, of a known shape."""
    return (
        type(t) is FakeTensor
        and t.layout is torch.strided
        and t.is_cpu
        and all(type(size) is int and size for size in t.shape)
    )


def _is_simple(node: Any) -> bool:
    """Whether a node has a rewrite here, or else is one that `run_decompositions` leaves as it is."""
    op, result = node.target, node.meta.get("val")
    if not all(t is None or _is_plain(t) for t in pytree.tree_leaves(result)):
        return False
    if not is_aten(op):
        return node.op == "placeholder" or op is operator.getitem
    if op in _OUT_OF_PLACE:
        return all(t.meta["val"].dtype == result.dtype for t in node.all_input_nodes)
    if op in _REWRITES:
        return _REWRITES[op] is not _cast or result.stride() == node.args[0].meta["val"].stride()
    if op.namespace not in ("aten", "popxl") or op._schema.is_mutable or op is aten.instance_norm.default:
        return False
    if op._can_decompose():
        return not _may_alias(node)
    return torch._C.DispatchKey.Autograd not in op.py_kernels and not written_nodes(node)


def _has_only_simple_writes(nodes: list[Any], buffers: dict[Any, str]) -> bool:
    """Whether each write is to the latest node of a buffer or a result that has had no view yet."""
    writable = set(buffers)
    for node in nodes:
        if not _is_simple(node):
            return False
        written = written_nodes(node)
        if not writable.issuperset(written) or len(set(written)) < len(written):
            return False
        if node.target in _OUT_OF_PLACE:
            writable.remove(written[0])
            if any(user > node for user in written[0].users):
                return False
        if _may_alias(node):
            writable.difference_update(node.all_input_nodes)
        elif node.op != "placeholder":
            writable.add(node)
    return True


def remove_simple_writes(program: Any) -> bool:
    """Edit an exported program as `run_decompositions({})` would. If it cannot, return False and change nothing."""
    graph, signature = program.graph, program.graph_signature
    inputs = zip(graph.find_nodes(op="placeholder"), signature.input_specs, strict=True)
    buffers = {node: spec.target for node, spec in inputs if spec.kind is InputKind.BUFFER}
    *nodes, output = graph.nodes
    if not _has_only_simple_writes(nodes, buffers):
        return False
    latest = {node: node for node in buffers}
    with torch.no_grad():
        for node in (node for node in nodes if node.target in _REWRITES):
            result, *values = _REWRITES[node.target](node)
            for old, new in zip(written_nodes(node), values, strict=True):
                old.replace_all_uses_with(new, node.__lt__)
                latest.update({buffer: new for buffer, value in latest.items() if value is old})
            if result not in node.all_input_nodes:
                result.meta["val"] = node.meta["val"]  # later views share its storage
            node.replace_all_uses_with(result)
            graph.erase_node(node)
    changed = {buffers[buffer]: value for buffer, value in latest.items() if value is not buffer}
    output.args = ((*changed.values(), *output.args[0]),)
    signature.output_specs[:0] = [
        OutputSpec(OutputKind.BUFFER_MUTATION, TensorArgument(value.name), name)
        for name, value in changed.items()
    ]
    graph.eliminate_dead_code()
    return True
