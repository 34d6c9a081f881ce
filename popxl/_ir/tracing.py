"""Runs a Python function or a Module once to fill a graph."""

from __future__ import annotations

import inspect
import re
import typing
from collections.abc import Callable, Iterable
from typing import Any, ParamSpec, Protocol, TypeVar

from popxl._base.arguments import is_listed, signature_of
from popxl._ir.graph import Graph
from popxl._ir.tensor.base import Tensor, TensorByRef
from popxl._ir.tensor.creation import graph_input
from popxl._ir.tensor.spec import TensorSpec
from popxl._ir.tensor.tiled import mark_tiled, tiles_of

P = ParamSpec("P")
R = TypeVar("R", covariant=True)


class _Builds(Protocol[P, R]):
    """Lets a type checker give a module's call the signature of its `build`."""

    def build(self, *args: P.args, **kwargs: P.kwargs) -> R:
        """As `Module.build`."""


class Module:
    """Subclass it and write `build`. `Ir.create_graph` takes an instance as it takes a function.

    Tensors that `build` makes with `graph_input` can be kept as attributes, to be bound at each call.
    """

    def __call__(self: _Builds[P, R], *args: P.args, **kwargs: P.kwargs) -> R:
        """Run `build` in the current graph."""
        return self.build(*args, **kwargs)

    def build(self, *args: Any, **kwargs: Any) -> Any:
        """Add the module's ops to the current graph, and return its outputs."""
        raise NotImplementedError(f"{type(self).__name__} must define `build`")


def base_name(fn: Callable[..., Any]) -> str:
    """The name that a graph traced from `fn` starts with."""
    named = type(fn) if isinstance(fn, Module) or not hasattr(fn, "__qualname__") else fn
    return named.__qualname__.replace(".<locals>", "")


def bind_arguments(
    fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> inspect.BoundArguments:
    """The arguments by parameter, with defaults filled in."""
    if not callable(fn):
        raise TypeError(f"create_graph needs a function or a Module, not {type(fn).__name__}")
    signature = signature_of(fn.build if isinstance(fn, Module) else fn)
    try:
        bound = signature.bind(*args, **kwargs)
    except TypeError as error:
        raise ValueError(f"the arguments do not fit {base_name(fn)}{signature}: {error}") from None
    bound.apply_defaults()
    return bound


def trace(graph: Graph, fn: Callable[..., Any], bound: inspect.BoundArguments) -> None:
    """Call `fn` inside `graph`, with an input for each tensor or spec, and make its results the outputs."""
    with graph:
        make_inputs(bound)
        add_outputs(graph, fn, fn(*bound.args, **bound.kwargs))


def make_inputs(bound: inspect.BoundArguments) -> None:
    """Replace each tensor or spec among the arguments by a new input of the current graph."""
    for name, value in bound.arguments.items():
        bound.arguments[name] = _as_inputs(bound.signature.parameters[name], value)


def add_outputs(graph: Graph, fn: Callable[..., Any], returned: Any) -> None:
    """Append what `fn` returned to the graph's outputs."""
    outputs = () if returned is None else [returned] if isinstance(returned, Tensor) else returned
    if not is_listed(outputs) or isinstance(outputs, str):
        raise ValueError(f"{base_name(fn)} must return None, a tensor or tensors, not {returned!r}")
    graph.add_outputs(list(outputs))


def _is_by_ref(annotation: Any) -> bool:
    if isinstance(annotation, typing.ForwardRef):
        annotation = annotation.__forward_arg__
    if isinstance(annotation, str):
        return re.search(r"\bTensorByRef\b", annotation) is not None
    return annotation is TensorByRef or any(map(_is_by_ref, typing.get_args(annotation)))


def _as_inputs(parameter: inspect.Parameter, value: Any) -> Any:
    def new_input(name: str, like: Tensor | TensorSpec) -> Tensor:
        t = graph_input(like.shape, like.dtype, name, _is_by_ref(parameter.annotation), like.meta_shape)
        return mark_tiled(t, tiles_of(like))

    if isinstance(value, Tensor | TensorSpec):
        return new_input(parameter.name, value)
    if parameter.kind is parameter.VAR_KEYWORD:
        if not _holds_tensors(parameter, value.values()):
            return value
        return {key: new_input(key, item) for key, item in value.items()}
    if isinstance(value, list | tuple) and _holds_tensors(parameter, value):
        return [new_input(f"{parameter.name}_{index}", item) for index, item in enumerate(value)]
    return value


def _holds_tensors(parameter: inspect.Parameter, items: Iterable[Any]) -> bool:
    kinds = {isinstance(item, Tensor | TensorSpec) for item in items}
    if len(kinds) > 1:
        raise TypeError(f"`{parameter.name}` mixes tensors with other values: pass them separately")
    return kinds == {True}
