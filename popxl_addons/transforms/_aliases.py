"""Which storage the tensors of a graph name."""

from __future__ import annotations

from collections.abc import Iterable

from popxl import Op, Tensor, editing
from popxl.tensor import Constant


def overwritten(op: Op) -> Iterable[Tensor]:
    """`op.modified_inputs`, without what a call takes by reference and only reads."""
    if op.family is not editing.Family.CALL or not op.modified_inputs:
        return op.modified_inputs
    site = editing.site_info(op)
    return set(op.modified_inputs).intersection(map(site.graph_to_parent, site.called_graph.modified_inputs))


class Aliases:
    """Follows views and in-place results back to their *roots*: the tensors that have storage of their own.

    A tensor that none of the given ops makes counts as a root.
    """

    def __init__(self, graph_ops: Iterable[Op]) -> None:
        self._roots: dict[Tensor, frozenset[Tensor]] = {}
        self._targets: dict[Tensor, Tensor] = {}
        self._repeating: set[Tensor] = set()
        for op in graph_ops:
            bases = op.aliased_inputs
            if not bases or (not op.is_view and not self._is_writable(bases[0])):
                continue  # a write that cannot reach its target gives a new tensor
            result = op.outputs[0]
            self._roots[result] = frozenset().union(*map(self.roots, bases))
            if not op.is_view:
                self._targets[result] = self.target(bases[0])
            elif result.nelms > sum(t.nelms for t in bases) or not self._repeating.isdisjoint(bases):
                self._repeating.add(result)

    def _is_writable(self, t: Tensor) -> bool:
        return t not in self._repeating and not any(isinstance(root, Constant) for root in self.roots(t))

    def roots(self, t: Tensor) -> frozenset[Tensor]:
        """The tensors whose storage this one names."""
        return self._roots.get(t) or frozenset([t])

    def is_root(self, t: Tensor) -> bool:
        """Whether the tensor has storage of its own."""
        return t not in self._roots

    def target(self, t: Tensor) -> Tensor:
        """The root or view that a chain of in-place writes started from."""
        return self._targets.get(t, t)

    def written_by(self, writers: Iterable[Op]) -> set[Tensor]:
        """The roots that these ops may overwrite."""
        targets = (t for op in writers for t in op.modified_inputs if self._is_writable(t))
        return {root for t in targets for root in self.roots(t)}
