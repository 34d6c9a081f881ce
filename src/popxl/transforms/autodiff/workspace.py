"""What the parts of one `autodiff` share."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

from popxl import editing
from popxl.graph import Graph, recording
from popxl.ir import Ir
from popxl.op import GRADIENT_TAG
from popxl.tensor import Tensor
from popxl.transforms.autodiff.info import GradGraphInfo
from popxl.transforms.autodiff.repeating import Silencer

# What the ops that only sum or return gradients are tagged with.
JOINING = "gradient"


@contextmanager
def tagging(graph: Graph, forward_kind: str) -> Iterator[None]:
    """Note on the block's new ops which kind of forward op they serve. The outermost block wins."""
    with recording(graph) as added:
        yield
    for op in added:
        op.tags[GRADIENT_TAG] = forward_kind


class Workspace:
    """Makes all of one autodiff's changes to the Ir, and pushes the undoing of each onto `undo`.

    Attributes:
        info_for: Gives a callee's gradient graph.
    """

    def __init__(self, ir: Ir, info_for: Callable[[Graph], GradGraphInfo], undo: ExitStack) -> None:
        self._ir, self._undo = ir, undo
        self.info_for = info_for
        self.silencer = Silencer(self.new_graph)

    def new_graph(self, graph_id: str) -> Graph:
        """An empty graph of the Ir."""
        graph = self._ir._add_graph(graph_id)
        self._undo.callback(self._ir._discard_graph, graph)
        return graph

    def add_outputs(self, forward: Graph, activations: Sequence[Tensor]) -> None:
        """Append to a forward graph's outputs."""
        self._undo.callback(_keep_outputs, forward, len(forward.outputs))
        forward._add_outputs(activations)


def _keep_outputs(graph: Graph, count: int) -> None:
    for index in reversed(range(count, len(graph.outputs))):
        editing.remove_output(graph, index)
