"""PyTorch's own definitions of ops in terms of simpler ones, and its own gradients of them."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._decomp import decomposition_table
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils import _pytree as pytree

from popxl.importers.torch.aten_ops import aten, is_aten, is_float
from popxl.importers.torch.converters.registry import Unsupported
from popxl.importers.torch.pytrees import replaced

# PyTorch has only kernels for their backward ops, so their decompositions are differentiated.
_KERNEL_ONLY_BACKWARD = re.compile(
    r"_?upsample_|replication_pad|_weight_norm_interface|(hard|soft)shrink|multi(label)?_margin_loss"
)


def definition_of(op: Any) -> Callable[..., Any] | None:
    """A function that computes an op with other ops, if PyTorch has one."""
    if op.namespace == "prims":
        return getattr(op, "impl_aten", None)
    if op is aten._scaled_dot_product_flash_attention_for_cpu.default:
        return None  # its decomposition gives the attention weights in place of their logsumexp
    is_kernel = op._opname.endswith("_backward") and op in decomposition_table  # `decompose` may just call it
    if op._can_decompose() and not is_kernel:
        return op.decompose  # type: ignore[no-any-return]
    return decomposition_table.get(op)  # type: ignore[no-any-return]


def has_own_derivative(op: Any) -> bool:
    """False if an op's gradient is to be that of its parts."""
    return not (op.namespace == "prims" or op._can_decompose() or _KERNEL_ONLY_BACKWARD.match(op._opname))


class Signature:
    """An op with its arguments. Of a tensor argument, only the shape and dtype count.

    Attributes:
        key: Equal for equal signatures.
    """

    def __init__(self, op: Any, args: Any, kwargs: Any) -> None:
        self.op = op
        self._leaves, self._nesting = pytree.tree_flatten((args, kwargs))
        self._tensors = [t for t in self._leaves if isinstance(t, torch.Tensor)]
        types = [(t.shape, t.dtype) if isinstance(t, torch.Tensor) else t for t in self._leaves]
        self.key = repr((op, self._nesting, types))

    def _called(self, function: Callable[..., Any], tensors: Sequence[Any]) -> Any:
        leaves = replaced(self._leaves, torch.is_tensor, tensors)
        args, kwargs = pytree.tree_unflatten(leaves, self._nesting)
        result = function(
            *(list(a) if isinstance(a, list) else a for a in args), **kwargs
        )  # fx's are immutable
        return tuple(result) if isinstance(result, tuple) else result  # fx makes a namedtuple a node

    def decomposition(self) -> Any:
        """A graph that takes the tensors among the arguments, and returns what the op does."""
        if (definition := definition_of(self.op)) is None:
            raise Unsupported
        module = _traced(lambda *tensors: self._called(definition, tensors), self._tensors)
        match_kernel_gradients(module.graph, self.op._opname)
        return module

    def backward(self, wanted: Sequence[int], results: Sequence[Any]) -> Any:
        """A graph of autograd's backward pass. It returns a gradient or None for each wanted tensor argument.

        It takes those tensors, and then a gradient for each float among the op's results.
        """

        def gradients(*given: Any) -> list[Any]:
            tensors, incoming = given[: len(self._tensors)], given[len(self._tensors) :]
            sources = [tensors[index].requires_grad_() for index in wanted]
            made = pytree.tree_leaves(self._called(self.op, tensors))
            floats = filter(is_float, made)
            pairs = [pair for pair in zip(floats, incoming, strict=True) if pair[0].requires_grad]
            if not pairs:
                return [None] * len(sources)
            outputs, incoming = zip(*pairs, strict=True)
            return list(torch.autograd.grad(outputs, sources, incoming, allow_unused=True))

        try:
            module = _traced(gradients, [*self._tensors, *filter(is_float, results)])
        except Unsupported as reason:
            raise Unsupported(str(reason.__cause__).partition("\n")[0]) from reason
        # Autograd detaches the results that it saves, which would hide them from a second derivative.
        for node in module.graph.find_nodes(op="call_function", target=aten.detach.default):
            node.replace_all_uses_with(node.args[0])
        return module


def match_kernel_gradients(graph: Any, op_name: str = "") -> None:
    """The kernels pass no gradient at a margin, so their `clamp` becomes a `hardtanh`.

    The graph is the decomposition of the named op, or else a model's, in which export has decomposed some ops.
    """
    for node in graph.nodes:
        if node.target in (aten.clamp.default, aten.clamp_min.default) and is_float(node.meta["val"]):
            called, _ = node.meta.get("torch_fn") or ("", "")
            if _KERNEL_ONLY_BACKWARD.match(op_name or called):
                t, low, high = [*node.args, None, None][:3]
                node.target = aten.hardtanh.default
                node.args = t, -math.inf if low is None else low, math.inf if high is None else high


def _traced(function: Callable[..., Any], examples: Sequence[Any]) -> Any:
    """A graph of what a function does to tensors of these types, with no writes."""

    def trace(traced: Callable[..., Any]) -> Any:
        with FakeTensorMode():
            fakes = [torch.empty(t.shape, dtype=t.dtype) for t in examples]
        return make_fx(traced, tracing_mode="fake")(*fakes)

    try:
        with torch.inference_mode(False), torch.enable_grad():
            module = trace(function)
            if any(is_aten(node.target) and node.target._schema.is_mutable for node in module.graph.nodes):
                module = trace(torch.func.functionalize(module))
    except Exception as error:
        raise Unsupported from error
    return module
