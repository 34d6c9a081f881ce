"""Converts the markers: branches, and results whose gradient a model's own code computes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from popxl import dtypes, ops
from popxl.context import get_ir
from popxl.errors import GradientError
from popxl.importers.torch import markers
from popxl.importers.torch.converters.table import Declined, as_tensor
from popxl.importers.torch.draws import may_draw
from popxl.importers.torch.gradients import Backward, Tensors, is_ours, with_backward
from popxl.importers.torch.nesting import replaced
from popxl.tensor import Tensor

if TYPE_CHECKING:
    from popxl.importers.torch.translating import Translator, Values

_UNCHANGED = Backward("unchanged", lambda g, y, saved: g)


class _Region:
    """What a region takes from outside.

    Attributes:
        inputs: The tensors of the current graph among that.
    """

    def __init__(self, translator: Translator, owner: Any, values: Values) -> None:
        self._translator, self._graph = translator, translator.shared.dependencies
        self._inside, captured = self._graph.region(owner)
        self._captured = {node: values[node] for node in captured}
        self.inputs = [translator.placer.fetch(t) for t in self._captured.values() if is_ours(t)]
        self._draws = self._may_draw(self._inside)
        if self._draws:
            self.inputs.append(translator.replica_seed())

    def _may_draw(self, nodes: Sequence[Any]) -> bool:
        owners = [node for node in nodes if node.target in (markers.cond, markers.with_backward)]
        return any(may_draw(node.target, node.args, node.kwargs) for node in nodes) or any(
            self._may_draw(self._graph.region(owner)[0]) for owner in owners
        )

    def computed(
        self, wanted: Sequence[Any], inputs: Tensors, known: Callable[[Any], Any] | None = None
    ) -> list[Any]:
        """Add the ops for some of its nodes to the current graph, where `inputs` are at hand."""
        inner = self._translator.inner(inputs[-1] if self._draws else None)
        values = dict(zip(self._captured, replaced(self._captured.values(), is_ours, inputs), strict=True))
        values |= known(self._inside) if known else {}
        return [inner.placer.fetch(value) for value in inner.evaluate(self._graph, wanted, values)]


def _conditional(translator: Translator, node: Any, values: Values) -> list[Any]:
    condition, then, otherwise = values[node.args[0]], node.args[1], node.args[2]
    if not is_ours(condition):
        return translator.evaluate(
            translator.shared.dependencies, then if condition else otherwise, dict(values)
        )
    region = _Region(translator, node, values)

    def branch(results: Sequence[Any], inputs: list[Tensor]) -> list[Tensor]:
        return region.computed(results, inputs)

    first, second = (get_ir().create_graph(branch, results, region.inputs) for results in (then, otherwise))
    taken = ops.reshape(as_tensor(translator.placer.fetch(condition), dtypes.bool), ())
    return list(ops.conditional(taken, first, second, region.inputs, region.inputs))


def _with_backward(translator: Translator, node: Any, values: Values) -> list[Any]:
    results, sources = ([values[t] for t in nodes] for nodes in node.args[:2])
    gradients = translator.shared.dependencies.gradients[node.args[2]]
    slopes = [gradients] * len(sources) if isinstance(gradients, str) else gradients
    pairs = [(t, slope) for t, slope in zip(sources, slopes, strict=True) if is_ours(t) and slope is not None]
    region, fetch = _Region(translator, node, values), translator.placer.fetch

    def build(g: Tensors, y: Tensors, saved: Tensors) -> list[Any]:
        if isinstance(gradients, str):
            raise GradientError(gradients)

        def known(inside: Sequence[Any]) -> Values:
            starts = [
                t for t in inside if t.target is markers.incoming_gradients and t.args[1] == node.args[2]
            ]
            return {node: list(y)} | {start: list(g) for start in starts}

        try:
            return region.computed([slope for _, slope in pairs], saved, known)
        except Declined as declined:
            raise GradientError(
                f"the backward code for {y[0].source} cannot be imported: {declined}"
            ) from None

    backward = Backward("the model's backward code", build)
    return with_backward(list(map(fetch, results)), [fetch(t) for t, _ in pairs], region.inputs, backward)


def _pass_gradient(translator: Translator, node: Any, values: Values) -> Any:
    value, source = (values[t] for t in node.args)
    if not is_ours(source):
        return ops.detach(translator.placer.fetch(value)) if is_ours(value) else value
    return with_backward([translator.placer.fetch(value)], [translator.placer.fetch(source)], [], _UNCHANGED)[
        0
    ]


CONVERTERS: dict[Any, Callable[..., Any]] = {
    markers.branch_on: lambda translator, node, values: values[node.args[0]],
    markers.cond: _conditional,
    markers.with_backward: _with_backward,
    markers.pass_gradient: _pass_gradient,
}
