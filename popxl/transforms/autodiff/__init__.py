"""Reverse-mode automatic differentiation."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any, Literal, overload

from popxl._base.collector import collector_paused
from popxl._base.hints import not_a_graph
from popxl._base.log import logger
from popxl._base.source import user_line
from popxl._ir import Graph, Tensor
from popxl.errors import GradientError
from popxl.transforms.autodiff.gradient_graph import GradientDraft
from popxl.transforms.autodiff.info import ExpectedConnection, ExpectedConnectionType, GradGraphInfo
from popxl.transforms.autodiff.state import AutodiffState, Infos

__all__ = ["ExpectedConnection", "ExpectedConnectionType", "GradGraphInfo", "autodiff"]

Tensors = Iterable[Tensor] | None


def _listed(tensors: Tensors, default: Iterable[Tensor], graph: Graph, what: str) -> list[Tensor]:
    if not isinstance(tensors, Tensor | Iterable | None):
        raise TypeError(f"{what} must be a list of the graph's tensors, not {tensors!r}")
    listed = [tensors] if isinstance(tensors, Tensor) else list(default if tensors is None else tensors)
    for t in listed:
        if t not in graph:
            raise GradientError(
                f"{what} lists {t.name}, which is in {t.graph.title} and not in {graph.title}"
            )
    return listed


def _warn_of_intermediates(graph: Graph, provided: list[Tensor]) -> None:
    outputs = set(graph.outputs)
    if names := [t.name for t in provided if t not in outputs]:
        logger.warning(
            "the autodiff at %s is provided gradients for tensors that are not outputs of %s: %s",
            user_line(),
            graph.title,
            ", ".join(names),
        )


def _check_reached(graph: Graph, required: list[Tensor], draft: GradientDraft) -> None:
    for t in required:
        if t not in draft.gradients:
            raise GradientError(
                f"no gradient reaches {t.name} (made at {t.source}) in {graph.title}: it is unused, detached, "
                "under no_backprop, or only an index, label, seed or condition. Leave it out of grads_required"
            )


@overload
def autodiff(
    graph: Graph,
    grads_provided: Tensors = None,
    grads_required: Tensors = None,
    called_graphs_grad_info: Infos = None,
    return_all_grad_graphs: Literal[False] = False,
    *,
    allow_unused: bool = False,
) -> GradGraphInfo: ...


@overload
def autodiff(
    graph: Graph,
    grads_provided: Tensors = None,
    grads_required: Tensors = None,
    called_graphs_grad_info: Infos = None,
    *,
    return_all_grad_graphs: Literal[True],
    allow_unused: bool = False,
) -> dict[Graph, GradGraphInfo]: ...


def autodiff(
    graph: Graph,
    grads_provided: Tensors = None,
    grads_required: Tensors = None,
    called_graphs_grad_info: Infos = None,
    return_all_grad_graphs: bool = False,
    *,
    allow_unused: bool = False,
) -> Any:
    """Build a graph that computes the gradients of `graph`.

    The new graph takes a gradient for each of `grads_provided` (by default the outputs), then the forward
    values that it needs, and returns a gradient for each of `grads_required` (by default the inputs). Values
    that are not yet inputs or outputs of `graph` are **appended to its outputs**.

    Called graphs are differentiated too, unless `called_graphs_grad_info` supplies their gradient graphs.
    With `return_all_grad_graphs`, the result is a dict that covers them as well.

    A required tensor that no gradient reaches is an error. With `allow_unused` it is left out of the outputs.
    It is always an error if a required gradient passes through an op that has none: `ops.detach` stops it.

    If it fails, every graph is left as it was.
    """
    if not isinstance(graph, Graph):
        raise not_a_graph("autodiff needs a graph from Ir.create_graph", graph)
    provided = _listed(grads_provided, graph.outputs, graph, "grads_provided")
    required = _listed(grads_required, graph.inputs, graph, "grads_required")
    if not required:
        raise GradientError(f"no gradient of {graph.title} is asked for: grads_required is empty")
    _warn_of_intermediates(graph, provided)
    with collector_paused(), ExitStack() as undo:
        callees = AutodiffState(graph.ir, called_graphs_grad_info, undo, GradientDraft)
        callees.differentiate_below(graph)
        draft = callees.draft(graph, provided, required, recompute=False)
        for error in draft.errors.values():
            raise error
        if allow_unused:
            required = [t for t in required if t in draft.gradients]
        _check_reached(graph, required, draft)
        info = draft.finish(required)
        undo.pop_all()
    return {**callees.infos, graph: info} if return_all_grad_graphs else info
