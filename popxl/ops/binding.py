"""Binds a call site's arguments to the inputs of the graph that it runs."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from popxl import dtypes, ops
from popxl._base.hints import not_a_graph
from popxl._ir import Callee, Graph, ReplacedContext, Tensor, get_current_context, get_current_graph
from popxl._ir.placement import placement_of
from popxl._ir.tensor.base import as_constant
from popxl._ir.tensor.tiled import Tiled
from popxl.errors import CoreError
from popxl.ops.checks import check_in_graph

_LONGER = {dtypes.int32: dtypes.int64, dtypes.uint32: dtypes.uint64}


def bind(
    graph: Graph, positional: Iterable[Any], by_input: Mapping[Tensor, Any] | None, complete: bool
) -> tuple[Callee, tuple[Tensor, ...]]:
    """The callee, with all its outputs, and its arguments in the order of its inputs."""
    parent = get_current_graph()
    if not isinstance(graph, Graph):
        raise not_a_graph("expected a graph from Ir.create_graph", graph)
    if graph.ir is not parent.ir:
        raise ValueError(f"{graph.title} belongs to {graph.ir}, not to {parent.ir}")
    if graph is parent or graph is parent.main_graph:
        raise CoreError(f"{graph.title} cannot be called from {parent.title}: graphs cannot be recursive")
    if by_input is not None and not hasattr(by_input, "items"):
        raise TypeError(f"inputs_dict must map inputs to their arguments, but is a {type(by_input).__name__}")
    inputs, values = graph.inputs, _flattened(positional, graph.inputs)
    if len(values) > len(inputs):
        raise ValueError(f"{graph.title} has {len(inputs)} inputs, but was given {len(values)} arguments")
    given = dict(zip(inputs, values, strict=False))
    for inner, value in (by_input or {}).items():
        check_unbound_input(graph, inner, given)
        given[inner] = value
    if complete:
        check_complete(graph, given)
    bound = tuple(inner for inner in inputs if inner in given)
    arguments = tuple(as_argument(parent, inner, _as_64_bit(given[inner], inner)) for inner in bound)
    return Callee(graph, bound, tuple(range(len(graph.outputs)))), arguments


def check_unbound_input(graph: Graph, inner: Any, bound: Iterable[Tensor]) -> None:
    """Raise ValueError unless `inner` is an input of the graph that has no argument yet."""
    if not graph.has_input(inner):
        raise ValueError(f"{inner!r} is not an input of {graph.title}")
    if inner in bound:
        raise ValueError(f"the input {inner.name} of {graph.title} is given twice")


def check_complete(graph: Graph, bound: Iterable[Tensor]) -> None:
    """Raise ValueError if an input has no argument."""
    given = set(bound)
    if missing := [inner.name for inner in graph.inputs if inner not in given]:
        raise ValueError(f"{graph.title} gets no argument for its inputs {', '.join(missing)}")


def as_argument(parent: Graph, inner: Tensor, value: Any) -> Tensor:
    """A tensor of the parent with the input's spec. Host data becomes a constant."""
    if not isinstance(value, Tensor):
        with parent:
            value = as_constant(value, inner.dtype)
    check_in_graph(parent, **{inner.name: value})
    if value.spec != inner.spec:
        raise CoreError(
            f"the input {inner.name} of {inner.graph.title} is {inner.spec}, but its argument {value.name} "
            f"(made at {value.source.short}) is {value.spec}. Arguments are neither broadcast nor cast"
        )
    assert isinstance(value, Tensor)
    check_same_tiles(inner, value)
    return value


def check_same_tiles(inner: Tensor, value: Tensor) -> None:
    """Raise ValueError if a graph's input and what it is given are both Tiled, and lie on different tiles."""
    if isinstance(inner, Tiled) and isinstance(value, Tiled) and inner.tiles != value.tiles:
        raise ValueError(
            f"the input {inner.name} of {inner.graph.title} is on the tiles {inner.tiles}, but it is given "
            f"{value.name}, which is on {value.tiles}. Insert the exchange tiles.put(t, tiles)"
        )


def _as_64_bit(value: Any, inner: Tensor) -> Any:
    """32-bit integers will do for a 64-bit input that is passed by value, as an imported model's ids are.

    Floats will not: a call site would then pair a gradient with the copy, and an update of that would be lost.
    """
    context = get_current_context()
    if not isinstance(value, Tensor) or _LONGER.get(value.dtype) is not inner.dtype:
        return value
    if value.graph is not context.graph or value.shape != inner.shape or inner.graph.is_by_ref(inner):
        return value
    place = placement_of(value) or placement_of(inner) or context.placement
    with ReplacedContext(context._replace(placement=place)):
        return ops.cast(value, inner.dtype)


def _flattened(positional: Iterable[Any], inputs: tuple[Tensor, ...]) -> list[Any]:
    """Spread each list over the next inputs. An array of its input's shape stays whole."""
    values: list[Any] = []
    for value in positional:
        shape = getattr(value, "shape", None)
        fits = shape is not None and (
            not shape or (len(values) < len(inputs) and shape == inputs[len(values)].shape)
        )
        if fits or isinstance(value, str | bytes) or not isinstance(value, Iterable):
            values.append(value)
        else:
            values.extend(value)
    return values
