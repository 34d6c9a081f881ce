"""Ops that stand for other ops: defining one, and looking inside one."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from popxl._ir import (
    Context,
    Family,
    Graph,
    Op,
    OpKind,
    Placement,
    ReplacedContext,
    Rule,
    Tensor,
    draft_graph,
    get_current_context,
    get_current_graph,
    tracing,
)
from popxl._ir.graph import callees_first, has_effects, ops_under, recording, storage_of
from popxl._ir.op import create_op
from popxl._ir.op_kind import Omitted
from popxl._ir.placement import placement_of
from popxl._ir.tensor.creation import graph_input
from popxl._ir.tensor.tiled import mark_tiled, tiles_of
from popxl.editing.cloning import clone_graph_body
from popxl.editing.ordering import in_order
from popxl.errors import CoreError, GradientError
from popxl.ops.casts import with_meta_shape_
from popxl.ops.checks import check_in_graph
from popxl.ops.composite import expand


def _tensors_in(value: Any) -> list[Tensor]:
    """The tensors in an argument, looking inside lists, tuples and dicts."""
    if isinstance(value, Tensor):
        return [value]
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ()
    return [t for item in items for t in _tensors_in(item)]


def _with_tensors(value: Any, tensors: Iterator[Tensor]) -> Any:
    """An argument with its tensors replaced by the next ones."""
    if isinstance(value, Tensor):
        return next(tensors)
    if not _tensors_in(value):
        return value
    if isinstance(value, dict):
        return {key: _with_tensors(item, tensors) for key, item in value.items()}
    return getattr(value, "_make", type(value))([_with_tensors(item, tensors) for item in value])


def _gradients_in(returned: Any, argument: Any) -> list[Any]:
    """One entry per tensor of an argument, from gradients that are arranged as it is. None covers them all."""
    if returned is None or returned is Omitted or not _tensors_in(argument):
        return [returned] * len(_tensors_in(argument))
    if isinstance(argument, Tensor):
        return [returned]
    if isinstance(argument, dict) and isinstance(returned, dict) and returned.keys() <= argument.keys():
        return [g for key, item in argument.items() for g in _gradients_in(returned.get(key, Omitted), item)]
    if isinstance(argument, dict) or not isinstance(returned, list | tuple) or len(returned) != len(argument):
        raise GradientError(f"{returned!r} is not arranged as {argument!r} is")
    return [g for pair in zip(returned, argument, strict=True) for g in _gradients_in(*pair)]


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class _Call:
    """One use of a custom op: its traced body, and the arguments that it was traced with."""

    body: Graph
    traced: inspect.BoundArguments
    single: bool  # whether the function returned a lone tensor

    def with_body(self, body: Graph) -> _Call:
        """The same use, with a copy of the body."""
        return dataclasses.replace(self, body=body)

    def __repr__(self) -> str:
        settings = {name: value for name, value in self.traced.arguments.items() if not _tensors_in(value)}
        return repr(settings)


def _rebound(bound: inspect.BoundArguments, tensors: Sequence[Tensor]) -> inspect.BoundArguments:
    return inspect.BoundArguments(bound.signature, _with_tensors(bound.arguments, iter(tensors)))


def _expansion(call: _Call, operands: Sequence[Tensor]) -> list[Tensor]:
    # The compiler's operands have no meta_shape.
    arguments = [
        t if t.meta_shape == inner.meta_shape else with_meta_shape_(t, inner.meta_shape)
        for t, inner in zip(operands, call.body.inputs, strict=True)
    ]
    return clone_graph_body(call.body, arguments)


def _placements(op: Op) -> tuple[list[Placement], list[Placement]]:
    """Operands and results are where the body has them."""
    body = op.attributes["call"].body
    inputs, outputs = ([placement_of(t) or op.placement for t in ts] for ts in (body.inputs, body.outputs))
    return inputs, outputs


def _check_body(body: Graph, parent: Graph) -> None:
    if body.modified_inputs:
        raise CoreError(
            f"the op {body.name} writes its argument {body.modified_inputs[0].name}. "
            "Write to a copy made with ops.identity, or use a graph with a by-reference input"
        )
    if parent in callees_first(body):
        raise CoreError(
            f"the op {body.name} calls {parent.title}, which it is in: graphs cannot be recursive"
        )
    for op in ops_under(body):
        if op.definition.channel:
            raise CoreError(
                f"the op {body.name} has a {op.kind} at {op.source}, but a custom op cannot transfer data. "
                "Load its arguments and store its results outside it"
            )


def _carried_operand(op: Op, index: int) -> Tensor | None:
    """The operand that a result would be named after if the op's body stood in its place."""
    body: Graph = op.attributes["call"].body
    t: Tensor | None = body.outputs[index]
    while t is not None and t.producer is not None:
        named_after = t.producer.definition.named_after
        t = named_after(t.producer, t.producer.outputs.index(t)) if named_after else None
    return dict(zip(body.inputs, op.inputs, strict=False)).get(t) if t is not None else None


class CustomOp:
    """An op made by `custom_op`. Call it as you would the function."""

    def __init__(self, function: Callable[..., Any]) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function = function
        self._name = f"custom.{tracing.base_name(function)}"
        pure = OpKind(
            self._name,
            Family.CUSTOM,
            expansion=Rule(_expansion),
            placements=_placements,
            named_after=_carried_operand,
            variadic=frozenset({"operands"}),
        )
        self._kinds = {False: pure, True: dataclasses.replace(pure, effect=True)}

    def gradient(self, rule: Callable[..., Any]) -> Callable[..., Any]:
        """Decorate the op's gradient, which then hides the op's body from autodiff.

        It is called as `rule(g, y, *args)`, with the result's gradient, the result (tuples, if the op returns
        a sequence) and the op's own arguments. It returns an entry for each argument that holds tensors, in
        order or in a dict by name. An entry is None for zero, or gradients arranged as the argument's tensors
        are. To need the gradient of a float that a dict leaves out is a GradientError.
        """
        if not callable(rule):
            raise TypeError(f"the gradient of {self._name} must be a function, not {rule!r}")
        self._gradient = rule
        for kind in self._kinds.values():
            kind.gradient = Rule(self._apply_gradient)
        return rule

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Add the op to the current graph."""
        context = get_current_context()
        bound = tracing.bind_arguments(self._function, args, kwargs)
        for name, value in bound.arguments.items():
            check_in_graph(context.graph, **{name: tuple(_tensors_in(value))})
        tensors = _tensors_in(bound.arguments)
        call = self._trace(bound, context)
        kind, specs = self._kinds[has_effects(call.body)], [t.spec for t in call.body.outputs]
        op = create_op(context, kind, (["operands"] * len(tensors), tensors), {"call": call}, specs)
        for result, inner in zip(op.outputs, call.body.outputs, strict=True):
            mark_tiled(result, tiles_of(inner))
        return op.outputs[0] if call.single else op.outputs or None

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        """Bind `self`, so that a method can be an op."""
        return self if instance is None else types.MethodType(self, instance)

    def _trace(self, bound: inspect.BoundArguments, context: Context) -> _Call:
        body = draft_graph(context.graph.ir, self._name)
        with ReplacedContext(Context((body,), context.placement, checks_placement=False)):
            tensors = [
                mark_tiled(graph_input(name=t.name, **t.spec), tiles_of(t))
                for t in _tensors_in(bound.arguments)
            ]
            traced = _rebound(bound, tensors)
            given = _rebound(bound, tensors)  # the function may change its lists
            returned = self._function(*given.args, **given.kwargs)
            if len(body.inputs) > len(tensors):
                raise CoreError(f"the op {body.name} calls graph_input. Take each input as an argument")
            if body.outputs and isinstance(returned, Tensor):
                raise CoreError(
                    f"the op {body.name} calls graph_output, which would replace the one tensor that it returns. "
                    "Return all of its outputs"
                )
            tracing.add_outputs(body, self._function, returned)
        _check_body(body, context.graph)
        for op in body.ops:
            for callee in op.called_graphs:
                callee.sites_in_custom_ops.append(op)
        return _Call(body, traced, isinstance(returned, Tensor))

    def _apply_gradient(self, g: Any, y: Any, call: _Call, operands: tuple[Tensor, ...]) -> dict[str, Any]:
        if not call.single and isinstance(g, Tensor):
            g, y = (g,), (y,)
        given = _rebound(call.traced, operands)
        with recording(get_current_graph()) as added:
            returned = self._gradient(g, y, *given.args, **given.kwargs)
        written = storage_of(t for op in added for t in op.modified_inputs)
        if not written.isdisjoint(_tensors_in([g, y, operands])):
            raise GradientError(
                f"the gradient of {self._name} overwrites one of its arguments, which other gradients may need. "
                "Write to a copy made with ops.identity"
            )
        return {"operands": self._flat_gradients(returned, call)}

    def _flat_gradients(self, returned: Any, call: _Call) -> list[Any]:
        arguments = {name: value for name, value in call.traced.arguments.items() if _tensors_in(value)}
        if isinstance(returned, dict) and returned.keys() <= call.traced.arguments.keys():
            entries = [returned.get(name, Omitted) for name in arguments]
        elif len(arguments) == 1 and not _is_one_entry(returned, *arguments.values()):
            entries = [returned]
        else:
            entries = list(returned) if isinstance(returned, list | tuple) else [returned]
        try:
            if len(entries) != len(arguments):
                raise GradientError(f"it gave {len(entries)}")
            return _gradients_in(entries, list(arguments.values()))
        except GradientError as error:
            raise GradientError(
                f"the gradient of {self._name} must give an entry for each of {', '.join(arguments)}, but {error}"
            ) from None


def _is_one_entry(returned: Any, argument: Any) -> bool:
    """Whether the gradient of an op's only tensor argument came wrapped in a sequence."""
    if not isinstance(returned, list | tuple) or len(returned) != 1:
        return False
    return isinstance(argument, Tensor) or not isinstance(returned[0], Tensor)


def custom_op(function: Callable[..., Any]) -> CustomOp:
    """Make a function of other ops into one op, which stays one node of the graph.

    Autodiff differentiates the function, unless a rule is attached with `@op.gradient`.
    """
    if not callable(function):
        raise TypeError(f"custom_op decorates a function, not {function!r}")
    return CustomOp(function)


def expansion_of(op: Op) -> Graph | None:
    """A composite or custom op spelt out in simpler ops, or None for a primitive, a view or control flow.

    The graph's inputs and outputs stand for the op's. It is not added to the Ir: read it, or clone its ops.
    """
    in_order(op)
    kind = op.definition
    if kind.expansion is None:
        return None
    graph = draft_graph(op.graph.ir, op.kind)
    with ReplacedContext(Context((graph,), op.placement, source=op.source, checks_placement=False)):
        operands = [graph_input(name=t.name, **t.spec) for t in op.inputs]
        arguments = {**op.attributes, **kind.group(op.input_names, operands)}
        graph.add_outputs(expand(kind, arguments, [t.dtype for t in op.outputs]))
    return graph
