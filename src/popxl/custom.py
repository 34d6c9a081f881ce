"""Ops that users define."""

from __future__ import annotations

import dataclasses
import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

from popxl import tracing
from popxl.context import Context, ReplacedContext, get_current_context
from popxl.editing.cloning import clone_graph_body
from popxl.errors import CoreError, GradientError
from popxl.graph import Graph, has_effects
from popxl.op import create_op
from popxl.op_kind import OpKind, Rule
from popxl.ops.checks import check_in_graph, flatten_operands
from popxl.source import names_user_line
from popxl.tensor import Tensor, graph_input


def _is_operand(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return bool(value) and all(isinstance(item, Tensor) for item in value)
    return isinstance(value, Tensor)


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class _Call:
    """One use of a custom op: its traced body, and the arguments that were not tensors."""

    body: Graph
    settings: dict[str, Any]
    operand_lengths: dict[str, int | None]  # None for a lone tensor

    def regroup(self, values: Sequence[Any]) -> dict[str, Any]:
        """One value per tensor, arranged as the tensors were passed."""
        remaining = iter(values)
        return {
            name: next(remaining) if length is None else [next(remaining) for _ in range(length)]
            for name, length in self.operand_lengths.items()
        }

    def __repr__(self) -> str:
        return repr(self.settings)


class CustomOp:
    """An op made by `custom_op`. Call it as you would the function."""

    def __init__(self, function: Callable[..., Any]) -> None:
        functools.update_wrapper(self, function)
        self._function = function
        self._gradient: Callable[..., Any] | None = None
        expansion = Rule(lambda call, operands: clone_graph_body(call.body, operands))
        name = f"custom.{tracing.base_name(function)}"
        self._kinds = [
            OpKind(name, expansion=expansion, effect=effect, variadic=frozenset({"operands"}))
            for effect in (False, True)
        ]

    def gradient(self, rule: Callable[..., Any]) -> Callable[..., Any]:
        """Decorate the op's gradient, which then hides the op's body from autodiff.

        It is called as `rule(g, y, *args)`, with the result's gradient, the result (tuples, if there are
        several) and the op's own arguments. It returns a gradient or None for each tensor argument, in order.
        """
        self._gradient = rule
        for kind in self._kinds:
            kind.gradient = Rule(self._apply_gradient)
        return rule

    @names_user_line
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Add the op to the current graph."""
        context = get_current_context()
        given = tracing.bind_arguments(self._function, args, kwargs).arguments
        operands = {n: v if isinstance(v, Tensor) else tuple(v) for n, v in given.items() if _is_operand(v)}
        check_in_graph(context.graph, **operands)
        call = _Call(
            Graph._create(context.graph.ir, self._kinds[0].name),
            {name: value for name, value in given.items() if name not in operands},
            {name: None if isinstance(value, Tensor) else len(value) for name, value in operands.items()},
        )
        tensors = flatten_operands(operands)[1]
        single = self._trace(call, tensors, context)
        kind, specs = self._kinds[has_effects(call.body)], [t.spec for t in call.body.outputs]
        outputs = create_op(
            context, kind, (["operands"] * len(tensors), tensors), {"call": call}, specs
        ).outputs
        return outputs[0] if single else outputs or None

    def _trace(self, call: _Call, tensors: Sequence[Tensor], context: Context) -> bool:
        """Fill the body, and tell whether it returned a lone tensor."""
        with ReplacedContext(Context((call.body,), context.placement, checks_placement=False)):
            inputs = [graph_input(name=t.name, **t.spec) for t in tensors]
            args, kwargs = self._arguments(call, inputs)
            returned = self._function(*args, **kwargs)
        tracing.add_outputs(call.body, self._function, returned)
        if call.body.modified_inputs:
            raise CoreError(
                f"the custom op {call.body.name} writes its argument {call.body.modified_inputs[0].name}. "
                "Write to a copy made with ops.identity, or use a graph with a by-reference input"
            )
        return isinstance(returned, Tensor)

    def _arguments(self, call: _Call, tensors: Sequence[Tensor]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        bound = inspect.BoundArguments(
            inspect.signature(self._function), {**call.settings, **call.regroup(tensors)}
        )  # type: ignore[arg-type, unused-ignore]
        return bound.args, bound.kwargs

    def _apply_gradient(self, g: Any, y: Any, call: _Call, operands: tuple[Tensor, ...]) -> dict[str, Any]:
        assert self._gradient is not None
        args, kwargs = self._arguments(call, operands)
        returned = self._gradient(g, y, *args, **kwargs)
        entries = [returned] if returned is None or isinstance(returned, Tensor) else list(returned)
        gradients = [
            item for entry in entries for item in (entry if isinstance(entry, list | tuple) else [entry])
        ]
        if len(gradients) != len(operands):
            raise GradientError(
                f"the gradient of {call.body.name} must return {len(operands)} values, a gradient or None for "
                f"each tensor argument, but returned {len(gradients)}"
            )
        return {"operands": gradients}


def custom_op(function: Callable[..., Any]) -> CustomOp:
    """Make a function of other ops into one op, which stays one node of the graph.

    Autodiff differentiates the function, unless a rule is attached with `@op.gradient`.
    """
    return CustomOp(function)
