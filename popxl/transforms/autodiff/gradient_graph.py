"""Builds one graph's gradient graph."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from popxl import ops
from popxl._ir import (
    Constant,
    Context,
    Graph,
    Op,
    OpKind,
    ReplacedContext,
    Tensor,
    draft_graph,
    get_current_graph,
    mutation,
)
from popxl._ir.graph import storage_of
from popxl._ir.op import GRADIENT_PREFIX, GRADIENT_TAG, RECOMPUTED_TAG, SCALED_TAG
from popxl._ir.tensor.base import placeholder
from popxl._ir.tensor.creation import graph_input
from popxl.editing import clone_ops, rename
from popxl.editing.cloning import beside, clone_with, counterpart, same_definition
from popxl.errors import GradientError
from popxl.transforms.autodiff.backward import Backward
from popxl.transforms.autodiff.info import ExpectedConnection, GradGraphInfo
from popxl.transforms.autodiff.replay import must_run, needed_ops
from popxl.transforms.autodiff.state import GRADIENT_SUM, AutodiffState, gradient_ops_of


class GradientDraft:
    """The gradients, first built in a draft where every forward tensor is at hand.

    What the wanted gradients do not use is then left out, which leaves the fewest activations to save. With
    `recompute`, only the forward inputs are at hand, and the rest are computed again.

    Attributes:
        gradients: For each wanted tensor that a gradient reaches, that gradient.
        errors: In place of that, for one whose gradient passes through an op that has none, the error.
    """

    def __init__(
        self,
        forward: Graph,
        provided: Sequence[Tensor],
        wanted: Sequence[Tensor],
        state: AutodiffState,
        recompute: bool,
    ) -> None:
        self._forward, self._provided, self._state = forward, provided, state
        self._graph = draft_graph(forward.ir, f"{forward.id}_bwd")
        self._values: dict[Tensor, Tensor] = {}
        self._backward = Backward(state)
        with ReplacedContext(Context((self._graph,), checks_placement=False)):
            self._seeds = [graph_input(name=GRADIENT_PREFIX + t.name, **t.spec) for t in provided]
            if recompute:
                for t in forward.inputs:
                    self._value_of(t)
                for clone in clone_ops(forward.ops, self._values):
                    clone.tags.update({GRADIENT_TAG: clone.kind, RECOMPUTED_TAG: True})
                    self._backward.recomputed.add(clone)
            found = self._backward.sweep(
                forward.ops, self._value_of, zip(provided, self._seeds, strict=True), wanted
            )
        for op in self._backward.recomputed:
            mutation.set_constraints(op, ())
        self._tag_scaled()
        self._wanted, self._unknown = wanted, self._propagate(self._backward.unknown)
        reached = {t: g for t, g in zip(wanted, found, strict=True) if g is not None}
        self.gradients = {t: g for t, g in reached.items() if g not in self._unknown}
        self.errors = {t: self._unknown[g] for t, g in reached.items() if g in self._unknown}

    def _tag_scaled(self) -> None:
        """Tell the ops that a loss scale reaches from those that only recompute, or work on activations."""
        scaled = set(self._seeds)
        for op in self._graph.ops:
            if not scaled.isdisjoint(op.inputs):
                op.tags[SCALED_TAG] = next(index for index, t in enumerate(op.inputs) if t in scaled)
                scaled.update(op.outputs)

    def _propagate(self, unknown: dict[Tensor, GradientError]) -> dict[Tensor, GradientError]:
        """Add all that is computed from an unknown gradient, or overwritten with one."""
        for op in self._graph.ops if unknown else ():
            if cause := next((unknown[t] for t in op.inputs if t in unknown), None):
                unknown.update(dict.fromkeys([*op.outputs, *storage_of(op.modified_inputs)], cause))
        return unknown

    def _value_of(self, t: Tensor) -> Tensor:
        if t not in self._values and not isinstance(t, Constant):
            self._values[t] = placeholder(self._graph, t)
        return counterpart(t, self._values)

    def activations(self, required: Sequence[Tensor]) -> list[Tensor]:
        """The forward tensors that these gradients need and cannot make, sorted by id."""
        live = {t for op in self._needed(required) for t in op.inputs}.union(
            map(self.gradients.get, required)
        )
        unmade = (t for t, v in self._values.items() if v in live and v.producer is None)
        return sorted((t for t in unmade if not isinstance(t, Constant)), key=lambda t: t.id)

    def add(
        self, required: Sequence[Tensor], seeds: Sequence[Tensor], activations: Mapping[Tensor, Tensor]
    ) -> list[Tensor]:
        """Add what computes these gradients to the current graph, and return them."""
        mapping = dict(zip(self._seeds, seeds, strict=True))
        mapping.update((self._values[t], value) for t, value in activations.items())
        clone_with(self._needed(required), mapping, self._definition_for)
        return [counterpart(self.gradients[t], mapping) for t in required]

    def finish(self, required: Sequence[Tensor]) -> GradGraphInfo:
        """Make the gradient graph, and append the activations that it needs to the forward outputs."""
        forward, saved = self._forward, self.activations(required)
        available = {*forward.inputs, *forward.outputs}
        self._state.add_outputs(forward, [t for t in saved if t not in available])
        graph = self._state.new_graph(self._graph.id)
        with ReplacedContext(Context((graph,), checks_placement=False)):
            seeds = [graph_input(name=t.name, **t.spec) for t in self._seeds]
            gradients = self.add(required, seeds, {t: graph_input(name=t.name, **t.spec) for t in saved})
            with gradient_ops_of(GRADIENT_SUM):
                self._return(required, gradients)
        graph.differentiated_ops = tuple(op for op in self._backward.swept if op.graph is forward)
        inputs = [
            *map(ExpectedConnection.gradient_of, self._provided),
            *map(ExpectedConnection.value_of, saved),
        ]
        info = GradGraphInfo.create(graph, forward, inputs, map(ExpectedConnection.gradient_of, required))
        info._without_gradient = {t: self.errors.get(t) for t in self._wanted if t not in self.gradients}
        return info

    def _needed(self, required: Sequence[Tensor]) -> list[Op]:
        return needed_ops(self._graph.ops, (self.gradients[t] for t in required), self._must_run)

    def _must_run(self, op: Op) -> bool:
        return (
            must_run(op)
            and op not in self._backward.recomputed
            and self._unknown.keys().isdisjoint(op.inputs)
        )

    def _definition_for(self, op: Op) -> tuple[OpKind, dict[str, Any]]:
        return (
            self._state.replayer.definition_for(op)
            if op in self._backward.recomputed
            else same_definition(op)
        )

    def _return(self, required: Sequence[Tensor], gradients: Sequence[Tensor]) -> None:
        """Make each gradient an output of the current graph, under a name of its own."""
        named: set[Tensor] = set()
        for t, gradient in zip(required, gradients, strict=True):
            if gradient.producer is None or gradient in named:
                with beside(t):
                    gradient = ops.identity(gradient)
            rename(gradient, GRADIENT_PREFIX + t.name)
            named.add(gradient)
            get_current_graph().add_output(gradient)
