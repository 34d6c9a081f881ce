"""Takes tensors out of nested values, and puts others in their places."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch.utils import _pytree as pytree

from popxl.extending import signature_of

_TENSOR = object()


def replaced(values: Iterable[Any], is_chosen: Callable[[Any], bool], others: Iterable[Any]) -> list[Any]:
    """The values, with each chosen one replaced by the next of `others`."""
    remaining = iter(others)
    return [next(remaining) if is_chosen(value) else value for value in values]


class Nesting:
    """How tensors sit among the other values of nested tuples, lists and dicts."""

    def __init__(self, value: Any) -> None:
        leaves, self._spec = pytree.tree_flatten_with_path(value)
        self._leaves = [_TENSOR if isinstance(leaf, torch.Tensor) else leaf for _, leaf in leaves]
        self.paths = [_dotted(path) for path, leaf in leaves if isinstance(leaf, torch.Tensor)]
        self.fixed = {_dotted(path): leaf for path, leaf in leaves if not isinstance(leaf, torch.Tensor)}

    def filled(self, tensors: Iterable[Any]) -> Any:
        """The value, with each of its tensors replaced by the next of these."""
        return pytree.tree_unflatten(
            replaced(self._leaves, lambda leaf: leaf is _TENSOR, tensors), self._spec
        )


def leaves_by_path(value: Any) -> dict[str, Any]:
    """What nested tuples, lists and dicts hold, by paths such as "state.0"."""
    return {_dotted(path): leaf for path, leaf in pytree.tree_flatten_with_path(value)[0]}


def arguments_by_name(module: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Arguments by the name that `forward` has for each, in its order."""
    try:
        bound = signature_of(module.forward).bind_partial(*args, **kwargs)
    except TypeError as error:
        raise TypeError(f"the arguments do not fit {type(module).__name__}.forward: {error}") from None
    named: dict[str, Any] = {}
    for name, value in bound.arguments.items():
        is_keywords = bound.signature.parameters[name].kind is inspect.Parameter.VAR_KEYWORD
        named.update(value if is_keywords else {name: value})
    return named


def _dotted(path: Any) -> str:
    return ".".join(str(getattr(key, "key", getattr(key, "idx", getattr(key, "name", key)))) for key in path)
