"""Runs forward ops a second time for their values alone: nothing is printed, stored or loaded again."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from popxl._ir import (
    Context,
    Graph,
    Op,
    OpKind,
    ReplacedContext,
    Rule,
    Tensor,
    draft_graph,
    get_current_context,
    mutation,
)
from popxl._ir.graph import ops_under
from popxl._ir.tensor.creation import graph_input
from popxl.editing.cloning import clone_inputs, clone_with, counterpart, same_definition
from popxl.errors import GradientError
from popxl.ops.composite import expand


def needed_ops(ops: Sequence[Op], results: Iterable[Tensor], must_run: Callable[[Op], bool]) -> list[Op]:
    """In their order, the ops that must run, and those that they or the results depend on."""
    live, needed = set(results), []
    for op in reversed(ops):
        if must_run(op) or not live.isdisjoint(op.outputs):
            needed.append(op)
            live.update(op.inputs)
    return needed[::-1]


def must_run(op: Op) -> bool:
    """Whether an op matters even if its results are unused."""
    return bool(op.definition.effect or op.modified_inputs)


def _transfers_or_prints(op: Op) -> bool:
    return op.definition.effect or op.definition.channel is not None


def without_effects(graph: Graph) -> Graph:
    """A graph that computes the same outputs, but prints and stores nothing. It is `graph` if that never does.

    Remote loads stay. If an output depends on a host load, it raises GradientError.
    """
    return Replayer(functools.partial(mutation.add_graph, graph.ir), lambda op: op.definition.effect).graph(
        graph
    )


class Replayer:
    """Makes forms of ops and graphs that have no effects. `new_graph` makes an empty graph from an id."""

    def __init__(
        self, new_graph: Callable[[str], Graph], is_effectful: Callable[[Op], bool] = _transfers_or_prints
    ) -> None:
        self._new_graph, self._is_effectful = new_graph, is_effectful
        self._graphs: dict[Graph, Graph] = {}

    def definition_for(self, op: Op) -> tuple[OpKind, dict[str, Any]]:
        """The kind and attributes of an op's form that has no effects."""
        kind, attributes = same_definition(op)
        for attribute, _ in kind.sites:
            callee = attributes[attribute]
            attributes[attribute] = callee.with_graph(self.graph(callee.graph))
        if not self._is_effectful(op):
            return kind, attributes
        if kind.channel or kind.expansion is None:
            raise GradientError(
                f"the gradient needs the result of the {op.kind} at {op.source}, which cannot be run again. "
                "Pass that value in as an input"
            )
        expansion = Rule(lambda **arguments: _expand_without_effects(op, arguments))
        pure = dataclasses.replace(kind, name=f"silent_{kind.name}", effect=False, expansion=expansion)
        return pure, attributes

    def graph(self, original: Graph) -> Graph:
        """A graph with the same inputs and outputs. It is `original` if that has no effects."""
        if original not in self._graphs:
            effectful = any(map(self._is_effectful, ops_under(original)))
            self._graphs[original] = self._copy_of(original) if effectful else original
        return self._graphs[original]

    def replay(self, original: Graph, arguments: Iterable[Tensor]) -> list[Tensor]:
        """Add what computes a graph's outputs to the current graph, and return them."""
        mapping = dict(zip(original.inputs, arguments, strict=True))
        needed = needed_ops(original.ops, original.outputs, lambda op: bool(op.modified_inputs))
        clone_with(needed, mapping, self.definition_for)
        return [counterpart(t, mapping) for t in original.outputs]

    def _copy_of(self, original: Graph) -> Graph:
        copy = self._new_graph(f"{original.id}_silent")
        with ReplacedContext(Context((copy,))):
            copy.add_outputs(self.replay(original, clone_inputs(original)))
        return copy


def _expand_without_effects(op: Op, arguments: dict[str, Any]) -> list[Tensor]:
    context, kind = get_current_context(), op.definition
    ir, given = context.graph.ir, [arguments[name] for name in dict.fromkeys(op.input_names)]
    operands = [t for value in given for t in ([value] if isinstance(value, Tensor) else value)]
    effectful = draft_graph(ir, kind.name)
    with ReplacedContext(context._replace(graphs=(effectful,))):
        inputs = kind.group(op.input_names, [graph_input(**t.spec) for t in operands])
        effectful.add_outputs(expand(kind, arguments | inputs, [t.dtype for t in op.outputs]))
    return Replayer(functools.partial(draft_graph, ir)).replay(effectful, operands)
