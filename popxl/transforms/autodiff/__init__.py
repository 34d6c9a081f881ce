"""Reverse-mode automatic differentiation."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any, Literal, overload

from popxl._base.collector import collector_paused
from popxl._base.hints import not_a_graph
from popxl._base.log import logger
from popxl._base.source import SourceLine, user_line
from popxl._ir import Graph, Ir, Tensor, get_current_context
from popxl._ir.graph import callees_first
from popxl.errors import GradientError
from popxl.ops.conditional import CONDITIONAL
from popxl.ops.repeat import REPEAT
from popxl.transforms.autodiff.gradient_graph import GradientDraft
from popxl.transforms.autodiff.info import ExpectedConnection, ExpectedConnectionType, GradGraphInfo
from popxl.transforms.autodiff.state import AutodiffState
from popxl.transforms.autodiff.writes import check_no_writes

__all__ = ["ExpectedConnection", "ExpectedConnectionType", "GradGraphInfo", "autodiff"]

Tensors = Iterable[Tensor] | None
Infos = Mapping[Graph, GradGraphInfo] | None


class _CalleeGradients(AutodiffState):
    """The gradient graphs of the graphs below the one being differentiated."""

    def __init__(self, ir: Ir, supplied: Infos, undo: ExitStack) -> None:
        super().__init__(ir, undo)
        if not isinstance(supplied, Mapping | None):
            raise TypeError(f"called_graphs_grad_info must be a dict, not {type(supplied).__name__}")
        self._supplied = supplied or {}
        self.infos = dict(self._supplied)
        for graph, info in self.infos.items():
            if not isinstance(info, GradGraphInfo) or info.forward_graph is not graph:
                raise GradientError(
                    f"called_graphs_grad_info must map {graph!r} to a GradGraphInfo of that graph"
                )

    def differentiate_below(self, root: Graph, recompute: bool = False) -> None:
        """Check `root` and all below it before changing any, then differentiate those below."""
        graphs = callees_first(root, self._missing)
        for graph in graphs:
            check_no_writes(graph.ops, graph.title)
        for graph in graphs[:-1]:
            self._differentiate(graph, recompute)

    def draft(
        self, graph: Graph, provided: Sequence[Tensor], wanted: Sequence[Tensor], recompute: bool = True
    ) -> GradientDraft:
        """A conditional's branch cannot gain outputs, so its gradient always recomputes."""
        is_branch = any(site.definition is CONDITIONAL for site in graph.call_sites)
        return GradientDraft(graph, provided, wanted, self, recompute or is_branch)

    def has_own_gradient(self, graph: Graph) -> bool:
        """Whether a graph's gradient is to come from the user, and not from its ops."""
        return graph in self._supplied or not graph.differentiable

    def info_for(self, graph: Graph) -> GradGraphInfo:
        """A callee's gradient graph."""
        if graph not in self.infos:  # called from a loop body or a custom op, which cannot gain results
            _check_differentiable(graph, get_current_context().source)
            self.differentiate_below(graph, recompute=True)
            self._differentiate(graph, recompute=True)
        return self.infos[graph]

    def _missing(self, graph: Graph) -> list[Graph]:
        sites = [op for op in graph.ops if op.differentiable and op.definition is not REPEAT]
        missing = {callee: op for op in sites for callee in op.called_graphs if callee not in self.infos}
        for callee, op in missing.items():
            _check_differentiable(callee, op.source)
        return list(missing)

    def _differentiate(self, graph: Graph, recompute: bool) -> None:
        draft = self.draft(graph, graph.outputs, graph.inputs, recompute)
        self.infos[graph] = draft.finish(list(draft.gradients))


def _check_differentiable(callee: Graph, site: SourceLine | None) -> None:
    if not callee.differentiable:
        raise GradientError(
            f"{callee.title}, called at {site}, is marked as not differentiable. "
            "Supply its gradient graph in called_graphs_grad_info"
        )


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
        callees = _CalleeGradients(graph.ir, called_graphs_grad_info, undo)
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
