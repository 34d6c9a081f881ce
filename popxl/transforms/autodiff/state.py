"""What the parts of one `autodiff` share."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from typing import TYPE_CHECKING

from popxl import editing
from popxl._base.source import SourceLine
from popxl._ir import Family, Graph, Ir, Op, Tensor, get_current_context, mutation
from popxl._ir.graph import callees_first, tagging
from popxl._ir.op import GRADIENT_TAG
from popxl.errors import GradientError
from popxl.ops.conditional import CONDITIONAL
from popxl.transforms.autodiff.info import GradGraphInfo
from popxl.transforms.autodiff.remote_paths import Reloads
from popxl.transforms.autodiff.replay import Replayer
from popxl.transforms.autodiff.writes import check_no_writes

if TYPE_CHECKING:
    from popxl.transforms.autodiff.gradient_graph import GradientDraft

ValueOf = Callable[[Tensor], Tensor]  # gives the current graph's stand-in for a forward tensor
Infos = Mapping[Graph, GradGraphInfo] | None
Gradients = list[Tensor | None]
# An error stands for a gradient that is unknown. It is raised only if a required gradient needs that one.
Outcomes = Sequence[Tensor | GradientError | None]

DETACH_ADVICE = "If no gradient should flow there, stop it with ops.detach"

# What the ops that only sum or return gradients are tagged with.
GRADIENT_SUM = "gradient"


def gradient_ops_of(forward_kind: str) -> AbstractContextManager[list[Op]]:
    """A block that notes on its new ops which kind of forward op they serve. The outermost block wins."""
    return tagging(GRADIENT_TAG, forward_kind, override=True)


class AutodiffState:
    """Makes all of one autodiff's changes to the Ir, and pushes the undoing of each onto `undo`.

    `infos` holds the gradient graphs of the graphs below the one being differentiated.
    """

    def __init__(self, ir: Ir, supplied: Infos, undo: ExitStack, draft_type: type[GradientDraft]) -> None:
        self._ir, self._undo = ir, undo
        self._draft_type = draft_type  # passed in, since its module imports this one
        self._narrowed: dict[object, GradGraphInfo] = {}
        self.replayer = Replayer(self.new_graph)
        self.reloads = Reloads()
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
        return self._draft_type(graph, provided, wanted, self, recompute or is_branch)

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
        sites = [op for op in graph.ops if op.differentiable and op.family is not Family.REPEAT]
        missing = {callee: op for op in sites for callee in op.called_graphs if callee not in self.infos}
        for callee, op in missing.items():
            _check_differentiable(callee, op.source)
        return list(missing)

    def _differentiate(self, graph: Graph, recompute: bool) -> None:
        draft = self.draft(graph, graph.outputs, graph.inputs, recompute)
        self.infos[graph] = draft.finish(list(draft.gradients))

    def narrowed(
        self, graph: Graph, provided: tuple[Tensor, ...], wanted: tuple[Tensor, ...]
    ) -> GradGraphInfo:
        """A callee's gradient graph for only some of its outputs and inputs."""
        key = graph, provided, wanted
        if key not in self._narrowed:
            draft = self.draft(graph, provided, wanted)
            self._narrowed[key] = draft.finish(list(draft.gradients))
        return self._narrowed[key]

    def new_graph(self, graph_id: str) -> Graph:
        """An empty graph of the Ir."""
        graph = mutation.add_graph(self._ir, graph_id)
        self._undo.callback(mutation.discard_graph, graph)
        return graph

    def add_outputs(self, forward: Graph, activations: Sequence[Tensor]) -> None:
        """Append to a forward graph's outputs."""
        self._undo.callback(_keep_outputs, forward, len(forward.outputs))
        forward.add_outputs(activations)


def _keep_outputs(graph: Graph, count: int) -> None:
    for index in reversed(range(count, len(graph.outputs))):
        editing.remove_output(graph, index)


def _check_differentiable(callee: Graph, site: SourceLine | None) -> None:
    if not callee.differentiable:
        raise GradientError(
            f"{callee.title}, called at {site}, is marked as not differentiable. "
            "Supply its gradient graph in called_graphs_grad_info"
        )
