"""PyTorch's own definitions of ops in terms of simpler ones."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch._decomp import decomposition_table
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils import _pytree as pytree

from popxl.importers.torch.converters.table import Declined


def definition_of(op: Any) -> Callable[..., Any] | None:
    """A function that computes an op with other ops, if PyTorch has one."""
    if op.namespace == "prims":
        return getattr(op, "impl_aten", None)
    if op._can_decompose():
        return op.decompose  # type: ignore[no-any-return]
    return decomposition_table.get(op)  # type: ignore[no-any-return]


class Decompositions:
    """Traces each op's definition once for each signature."""

    def __init__(self) -> None:
        self._graphs: dict[str, Any] = {}

    def graph(self, op: Any, args: Any, kwargs: Any) -> Any:
        """A graph that takes the tensors among the example arguments, and returns what the op does."""
        definition = definition_of(op)
        if definition is None:
            raise Declined
        leaves, spec = pytree.tree_flatten((args, kwargs))
        types = [(t.shape, t.dtype) if isinstance(t, torch.Tensor) else t for t in leaves]
        key = repr((op, spec, types))

        def traced(*tensors: Any) -> Any:
            remaining = iter(tensors)
            given = [next(remaining) if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves]
            given_args, given_kwargs = pytree.tree_unflatten(given, spec)
            result = definition(*given_args, **given_kwargs)
            return tuple(result) if isinstance(result, tuple) else result  # a named one would be a node

        if key not in self._graphs:
            with FakeTensorMode():
                fakes = [torch.empty(t.shape, dtype=t.dtype) for t in leaves if isinstance(t, torch.Tensor)]
            try:
                graph = make_fx(traced, tracing_mode="fake")(*fakes)
                if any(_is_write(node) for node in graph.graph.nodes):
                    graph = make_fx(torch.func.functionalize(graph), tracing_mode="fake")(*fakes)
            except Exception as error:
                raise Declined from error
            self._graphs[key] = graph
        return self._graphs[key]


def _is_write(node: Any) -> bool:
    return isinstance(node.target, torch._ops.OpOverload) and node.target._schema.is_mutable
