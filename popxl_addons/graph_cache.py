"""Traces a function once for each kind of arguments."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import popxl
from popxl import Tensor, TensorSpec, ops
from popxl.extending import open_blocks, signature_of
from popxl_addons.dot_tree import DotTree
from popxl_addons.mode import is_training

__all__ = ["GraphCache", "function"]


def _identity(value: Any) -> object:
    """A module that defines `__hash__` but not `__eq__` counts by its class and that hash."""
    kind: Any = type(value)
    by_hash = kind.__eq__ is object.__eq__ and kind.__hash__ is not object.__hash__
    return kind, hash(value), None if by_hash and isinstance(value, popxl.Module) else value


def _described(value: Any) -> object:
    if isinstance(value, Tensor | TensorSpec):
        return TensorSpec, value.shape, value.dtype, value.meta_shape
    if isinstance(value, DotTree):
        value = value.to_dict()
    if isinstance(value, Mapping):
        return dict, tuple((key, _described(item)) for key, item in value.items())
    if isinstance(value, list | tuple):
        return list, tuple(map(_described, value))
    if isinstance(value, set):
        value = frozenset(value)
    try:
        return _identity(value)
    except TypeError:
        raise TypeError(
            f"a cached graph's arguments must be hashable, but one is a {type(value).__name__}"
        ) from None


def _bound(fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """The arguments by parameter. If they do not fit, tracing is left to say so."""
    try:
        bound = signature_of(fn.build if isinstance(fn, popxl.Module) else fn).bind(*args, **kwargs)
    except TypeError:
        return {"": args, **kwargs}
    bound.apply_defaults()
    return dict(bound.arguments)


class GraphCache:
    """Graphs by function, Ir, placement and arguments. Tensors count by their type, and the rest by value."""

    def __init__(self) -> None:
        self._entries: dict[Hashable, Any] = {}

    def create_graph(self, fn: Callable[..., Any], *args: Any, **kwargs: Any) -> popxl.Graph:
        """As `Ir.create_graph` in the current Ir, unless the same graph has been made before."""
        graph: popxl.Graph = self.remember(
            "graph", fn, args, kwargs, lambda: popxl.gir().create_graph(fn, *args, **kwargs)
        )
        return graph

    def remember(
        self, kind: str, fn: Any, args: tuple[Any, ...], kwargs: dict[str, Any], trace: Callable[[], Any]
    ) -> Any:
        """What `trace` gave the first time for this kind of result, function and arguments."""
        blocks = open_blocks()
        settings = (
            blocks.ipu,
            blocks.tile_set,
            blocks.backprop,
            is_training(),
        )  # all that changes what is traced
        key = kind, popxl.gir(), _identity(fn), settings, _described(_bound(fn, args, kwargs))
        if key not in self._entries:
            self._entries[key] = (
                trace(),
                fn,
                args,
                kwargs,
            )  # kept alive, since a hash may come from an address
        return self._entries[key][0]


def tensor_arguments(fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
    """The tensors among the arguments, in the order of the inputs that tracing makes for them."""
    items: list[Any] = []
    for value in _bound(fn, args, kwargs).values():
        value = list(value.values()) if isinstance(value, dict) else value
        items += value if isinstance(value, list | tuple) else [value]
    return [item for item in items if isinstance(item, Tensor)]


def function(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Decorate a function so that each use calls a cached graph. One output comes back bare, and none as None."""

    @functools.wraps(fn)
    def outlined(*args: Any, **kwargs: Any) -> Any:
        # Kept on the Ir. A function lasts as long as the process, and would keep every Ir's weights alive.
        cache = vars(popxl.gir()).setdefault("_addons_caches", defaultdict(GraphCache))[outlined]
        graph = cache.create_graph(fn, *args, **kwargs)
        # Counted at the first use, because autodiff appends more outputs.
        count = cache.remember("outputs", fn, args, kwargs, lambda: len(graph.outputs))
        outputs = ops.call(graph, *tensor_arguments(fn, args, kwargs))[:count]
        return outputs if len(outputs) > 1 else outputs[0] if outputs else None

    return outlined
