"""The running statistics of batch norms, which are weights that a run of the model replaces."""

from __future__ import annotations

from collections.abc import Sequence

from popxl import Tensor, ops
from popxl.importers.axes import reshaped
from popxl.importers.onnx.node import Node
from popxl.importers.onnx.values import cast


def _source(t: Tensor) -> Tensor:
    """The tensor of which this is a copy, perhaps in another dtype or on another IPU."""
    while t.producer is not None and t.producer.is_a(ops.cast, ops.identity, ops.ipu_copy):
        t = t.producer.inputs[0]
    return t


class RunningStatistic:
    """The mean or the variance that a node is given.

    Attributes:
        value: That tensor or, if an earlier node has updated its weight, the latest value. A weight gets no gradient.
    """

    def __init__(self, node: Node, given: Tensor) -> None:
        self._conversion, self._weight = node.conversion, _source(given)
        self._name = self._conversion.weights.get(self._weight)
        self.value = given if self._name is None else ops.detach_(given)
        if self._name in self._conversion.statistics:
            latest = node.scope.reached(self._conversion.statistics[self._name])
            self.value = cast(latest, given.dtype)
        self._is_nested = node.scope.is_nested

    def update(self, blended: Tensor, learned: Sequence[Tensor]) -> Tensor:
        """The node's output for the next value, which a weight also takes."""
        blended = reshaped(blended, self.value.shape)
        if self._name is None:
            return cast(blended, self.value.dtype)
        if self._is_nested:
            raise ValueError(f"it updates {self._name!r}, which it cannot do under a run-time condition")
        if self._weight in map(_source, learned):
            raise ValueError(f"it updates {self._name!r}, which is also its scale or its bias")
        kept = self._conversion.statistics[self._name] = ops.detach(cast(blended, self._weight.dtype))
        return cast(kept, self.value.dtype)
