"""Builds one graph's gradient graph."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from popxl import ops
from popxl.context import Context, ReplacedContext
from popxl.editing import clone_ops, rename
from popxl.editing.cloning import beside, counterpart
from popxl.errors import GradientError
from popxl.graph import Graph, has_effects
from popxl.op import Op
from popxl.tensor import Constant, Tensor, graph_input
from popxl.transforms.autodiff.backward import Backward
from popxl.transforms.autodiff.info import ExpectedConnection, GradGraphInfo

GRADIENT_PREFIX = "Gradient___"


class GradientDraft:
    """The gradients, first built in a draft where every forward tensor is at hand.

    What the wanted gradients do not use is then left out, which leaves the fewest activations to save. With
    `recompute`, only the forward inputs are at hand, and the rest are computed again.

    Attributes:
        gradients: For each wanted tensor that a gradient reaches, that gradient.
    """

    def __init__(
        self,
        forward: Graph,
        provided: Sequence[Tensor],
        wanted: Sequence[Tensor],
        info_for: Callable[[Graph], GradGraphInfo],
        recompute: bool,
    ) -> None:
        self._forward, self._provided = forward, provided
        self._graph = Graph._create(forward.ir, f"{forward.id}_bwd")
        self._values: dict[Tensor, Tensor] = {}
        self._backward = Backward(info_for)
        with ReplacedContext(Context((self._graph,), checks_placement=False)):
            self._seeds = [graph_input(name=GRADIENT_PREFIX + t.name, **t.spec) for t in provided]
            if recompute:
                self._values.update((t, self._value_of(t)) for t in forward.inputs)
                self._backward.recomputed.update(clone_ops(forward.ops, self._values))
            found = self._backward.sweep(
                forward.ops, self._value_of, zip(provided, self._seeds, strict=True), wanted
            )
        self.gradients = {t: g for t, g in zip(wanted, found, strict=True) if g is not None}

    def _value_of(self, t: Tensor) -> Tensor:
        if t not in self._values and not isinstance(t, Constant):
            self._values[t] = Tensor._create(self._graph, t.name, t.spec, t.source)
        return counterpart(t, self._values)

    def finish(self, required: Sequence[Tensor]) -> GradGraphInfo:
        """Make the gradient graph, and append the activations that it needs to the forward outputs."""
        forward = self._forward
        live_ops, live = self._needed_for([self.gradients[t] for t in required])
        saved = [
            t
            for t, v in self._values.items()
            if v in live and v.producer is None and not isinstance(v, Constant)
        ]
        saved.sort(key=lambda t: t.id)
        at_hand = {*forward.inputs, *forward.outputs}
        for t in saved:
            if t not in at_hand:
                forward.add_output(t)
        graph = forward.ir._add_graph(self._graph.id)
        with ReplacedContext(Context((graph,), checks_placement=False)):
            mapping = {t: graph_input(name=t.name, **t.spec) for t in self._seeds}
            mapping.update((self._values[t], graph_input(name=t.name, **t.spec)) for t in saved)
            clone_ops(live_ops, mapping)
            named: set[Tensor] = set()
            for t in required:
                gradient = counterpart(self.gradients[t], mapping)
                if gradient.producer is None or gradient in named:
                    with beside(t):
                        gradient = ops.identity(gradient)
                rename(gradient, GRADIENT_PREFIX + t.name)
                named.add(gradient)
                graph.add_output(gradient)
        inputs = [
            *map(ExpectedConnection.gradient_of, self._provided),
            *map(ExpectedConnection.value_of, saved),
        ]
        return GradGraphInfo.create(graph, forward, inputs, map(ExpectedConnection.gradient_of, required))

    def _needed_for(self, results: list[Tensor]) -> tuple[list[Op], set[Tensor]]:
        live, needed = set(results), []
        for op in reversed(self._graph.ops):
            again = op in self._backward.recomputed
            acts = op.definition.effect or op.modified_inputs
            if live.isdisjoint(op.outputs) and (again or not acts):
                continue
            if again and (op.definition.effect or any(map(has_effects, op.called_graphs))):
                raise GradientError(
                    f"the gradient of {self._forward.name} would have to run the {op.kind} at {op.source} again, "
                    "and so repeat its transfers. Pass that value in as an input"
                )
            needed.append(op)
            live.update(op.inputs)
        return needed, live
