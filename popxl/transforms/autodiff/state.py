"""What the parts of one `autodiff` share."""

from __future__ import annotations

import abc
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from typing import TYPE_CHECKING

from popxl import editing
from popxl._ir import Graph, Ir, Op, Tensor, mutation
from popxl._ir.graph import tagging
from popxl._ir.op import GRADIENT_TAG
from popxl.errors import GradientError
from popxl.transforms.autodiff.info import GradGraphInfo
from popxl.transforms.autodiff.remote_paths import Reloads
from popxl.transforms.autodiff.replay import Replayer

if TYPE_CHECKING:
    from popxl.transforms.autodiff.gradient_graph import GradientDraft

ValueOf = Callable[[Tensor], Tensor]  # gives the current graph's stand-in for a forward tensor
Gradients = list[Tensor | None]
# An error stands for a gradient that is unknown. It is raised only if a required gradient needs that one.
Outcomes = Sequence[Tensor | GradientError | None]

DETACH_ADVICE = "If no gradient should flow there, stop it with ops.detach"

# What the ops that only sum or return gradients are tagged with.
GRADIENT_SUM = "gradient"


def gradient_ops_of(forward_kind: str) -> AbstractContextManager[list[Op]]:
    """A block that notes on its new ops which kind of forward op they serve. The outermost block wins."""
    return tagging(GRADIENT_TAG, forward_kind, override=True)


class AutodiffState(abc.ABC):
    """Makes all of one autodiff's changes to the Ir, and pushes the undoing of each onto `undo`."""

    def __init__(self, ir: Ir, undo: ExitStack) -> None:
        self._ir, self._undo = ir, undo
        self._narrowed: dict[object, GradGraphInfo] = {}
        self.replayer = Replayer(self.new_graph)
        self.reloads = Reloads()

    @abc.abstractmethod
    def info_for(self, graph: Graph) -> GradGraphInfo:
        """A callee's gradient graph."""

    @abc.abstractmethod
    def has_own_gradient(self, graph: Graph) -> bool:
        """Whether a graph's gradient is to come from the user, and not from its ops."""

    @abc.abstractmethod
    def draft(self, graph: Graph, provided: Sequence[Tensor], wanted: Sequence[Tensor]) -> GradientDraft:
        """Gradients that recompute from the graph's inputs, so that it gains no outputs."""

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
