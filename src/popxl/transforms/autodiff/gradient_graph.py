"""Builds one graph's gradient graph."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from popxl import ops
from popxl.context import Context, ReplacedContext, get_current_graph
from popxl.editing import clone_ops, rename
from popxl.editing.cloning import TensorMap, beside, clone_with, counterpart, same_recipe
from popxl.graph import Graph
from popxl.op import GRADIENT_TAG, Op
from popxl.op_kind import OpKind
from popxl.tensor import Constant, Tensor, graph_input
from popxl.transforms.autodiff.backward import Backward
from popxl.transforms.autodiff.info import ExpectedConnection, GradGraphInfo
from popxl.transforms.autodiff.repeating import needed_ops
from popxl.transforms.autodiff.workspace import JOINING, Workspace, tagging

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
        workspace: Workspace,
        recompute: bool,
    ) -> None:
        self._forward, self._provided, self._workspace = forward, provided, workspace
        self._graph = Graph._create(forward.ir, f"{forward.id}_bwd")
        self._values: dict[Tensor, Tensor] = {}
        self._backward = Backward(workspace)
        with ReplacedContext(Context((self._graph,), checks_placement=False)):
            self._seeds = [graph_input(name=GRADIENT_PREFIX + t.name, **t.spec) for t in provided]
            if recompute:
                for t in forward.inputs:
                    self._value_of(t)
                for clone in clone_ops(forward.ops, self._values):
                    clone.tags[GRADIENT_TAG] = clone.kind
                    self._backward.recomputed.add(clone)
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
        forward, results = self._forward, [self.gradients[t] for t in required]
        for op in self._backward.recomputed:
            op._after = ()
        needed = needed_ops(self._graph.ops, results, self._must_run)
        saved = self._activations({*results, *(t for op in needed for t in op.inputs)})
        at_hand = {*forward.inputs, *forward.outputs}
        self._workspace.add_outputs(forward, [t for t in saved if t not in at_hand])
        graph = self._workspace.new_graph(self._graph.id)
        with ReplacedContext(Context((graph,), checks_placement=False)):
            mapping = {t: graph_input(name=t.name, **t.spec) for t in self._seeds}
            mapping.update((self._values[t], graph_input(name=t.name, **t.spec)) for t in saved)
            clone_with(needed, mapping, self._recipe)
            with tagging(graph, JOINING):
                self._return(required, mapping)
        graph._differentiated_through = tuple(op for op in self._backward.swept if op.graph is forward)
        inputs = [
            *map(ExpectedConnection.gradient_of, self._provided),
            *map(ExpectedConnection.value_of, saved),
        ]
        return GradGraphInfo.create(graph, forward, inputs, map(ExpectedConnection.gradient_of, required))

    def _must_run(self, op: Op) -> bool:
        return op not in self._backward.recomputed and bool(op.definition.effect or op.modified_inputs)

    def _recipe(self, op: Op) -> tuple[OpKind, dict[str, Any]]:
        return self._workspace.silencer.recipe(op) if op in self._backward.recomputed else same_recipe(op)

    def _activations(self, live: set[Tensor]) -> list[Tensor]:
        """The forward tensors that the live ones stand for, and that the gradient graph cannot make."""
        unmade = (t for t, v in self._values.items() if v in live and v.producer is None)
        return sorted((t for t in unmade if not isinstance(t, Constant)), key=lambda t: t.id)

    def _return(self, required: Sequence[Tensor], mapping: TensorMap) -> None:
        """Make each gradient an output of the current graph, under a name of its own."""
        named: set[Tensor] = set()
        for t in required:
            gradient = counterpart(self.gradients[t], mapping)
            if gradient.producer is None or gradient in named:
                with beside(t):
                    gradient = ops.identity(gradient)
            rename(gradient, GRADIENT_PREFIX + t.name)
            named.add(gradient)
            get_current_graph().add_output(gradient)
