"""Converts the marker ops: branches, loops, and results whose gradient a model's own code computes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from popxl import dtypes, ops
from popxl.context import get_ir
from popxl.errors import GradientError
from popxl.importers.torch import marker_ops
from popxl.importers.torch.aten_ops import may_draw
from popxl.importers.torch.converters.registry import Unsupported, as_tensor, dtype_of
from popxl.importers.torch.pytrees import replaced
from popxl.importers.torch.translation.gradients import Backward, Tensors, is_graph_tensor, with_backward
from popxl.tensor import Tensor, constant

if TYPE_CHECKING:
    from popxl.importers.torch.translation.translator import Translator, Values

_UNCHANGED = Backward("unchanged", lambda g, y, saved: g)
_OWN_REGIONS = (marker_ops.cond, marker_ops.loop, marker_ops.with_backward)


class _Region:
    """The nodes of a `cond`'s branches, a loop's body or some backward code, and what they take from outside.

    Attributes:
        inputs: The tensors of the current graph that they read.
        is_random: Whether they may draw random numbers. The last input is then a seed.
    """

    def __init__(self, translator: Translator, owner: Any, values: Values) -> None:
        self._translator, self._graph = translator, translator.shared.dependencies
        self._inside, captured = self._graph.region(owner)
        self._captured = {node: values[node] for node in captured}
        self.inputs = list(filter(is_graph_tensor, self._captured.values()))
        self.is_random = self._may_draw(self._inside)
        if self.is_random:
            self.inputs.append(translator.replica_seed())

    def _may_draw(self, nodes: Sequence[Any]) -> bool:
        owners = [node for node in nodes if node.target in _OWN_REGIONS]
        return any(may_draw(node.target, node.args, node.kwargs) for node in nodes) or any(
            self._may_draw(self._graph.region(owner)[0]) for owner in owners
        )

    def build(
        self, wanted: Sequence[Any], inputs: Tensors, known: Callable[[Any], Any] | None = None
    ) -> list[Any]:
        """Add the ops for some of its nodes to the current graph, which has these tensors for its `inputs`."""
        nested = self._translator.nested(inputs[-1] if self.is_random else None)
        values = dict(
            zip(self._captured, replaced(self._captured.values(), is_graph_tensor, inputs), strict=True)
        )
        values |= known(self._inside) if known else {}
        return [nested.as_graph_tensor(value) for value in nested.evaluate(self._graph, wanted, values)]


def _conditional(translator: Translator, node: Any, values: Values) -> list[Any]:
    condition, then, otherwise = values[node.args[0]], node.args[1], node.args[2]
    if not is_graph_tensor(condition):
        return translator.evaluate(
            translator.shared.dependencies, then if condition else otherwise, dict(values)
        )
    region = _Region(translator, node, values)

    def branch(results: Sequence[Any], inputs: list[Tensor]) -> list[Tensor]:
        return region.build(results, inputs)

    first, second = (get_ir().create_graph(branch, results, region.inputs) for results in (then, otherwise))
    taken = ops.reshape(as_tensor(condition, dtypes.bool), ())
    return list(ops.conditional(taken, first, second, region.inputs, region.inputs))


def _loop(translator: Translator, node: Any, values: Values) -> list[Any]:
    _, following, count, _ = node.args
    carries = {carry: carry.args[2] for carry in translator.shared.dependencies.carries(node)}
    given = {number: translator.as_graph_tensor(values[carry.args[1]]) for carry, number in carries.items()}
    initial = [
        given[number] if number in given else ops.init(tuple(t.shape), dtype_of(t.dtype))
        for number, t in enumerate(node.meta["val"])
    ]
    region = _Region(translator, node, values)
    captured = region.inputs[: -1 if region.is_random else None]
    # Each iteration has its own seed. The first is the loop's own, or a loop inside it would repeat them.
    seeds = [translator.new_seed()] if region.is_random else []

    def loop_body(carried: list[Tensor], seeds: list[Tensor], captured: list[Tensor]) -> list[Tensor]:
        known = {carry: carried[number] for carry, number in carries.items()}
        results = region.build(following, [*captured, *seeds], lambda _: known)
        return [*results, *(ops.create_random_seed(t, constant(2**32 - 1, dtypes.uint32)) for t in seeds)]

    body = get_ir().create_graph(loop_body, initial, seeds, captured)
    if count is None:
        condition = get_ir().create_graph(lambda flag: flag, initial[0])
        return list(ops.while_loop(condition, body, initial, seeds, captured)[: len(initial)])
    return list(ops.repeat(body, count, initial, seeds, captured)[: len(initial)])


def _escaped(translator: Translator, node: Any, values: Values) -> Any:
    raise Unsupported("a tensor of a loop's body is used outside it. Return it from the body")


def _function_call(translator: Translator, node: Any, values: Values) -> list[Any]:
    results = marker_ops.function_of(node)(*(translator.as_graph_tensor(values[t]) for t in node.args[0]))
    return [results] if isinstance(results, Tensor) else list(results)


def _with_backward(translator: Translator, node: Any, values: Values) -> list[Any]:
    results = [translator.as_graph_tensor(values[t]) for t in node.args[0]]
    sources = [values[t] for t in node.args[1]]
    gradients = translator.shared.dependencies.gradients[node.args[2]]
    per_source = [gradients] * len(sources) if isinstance(gradients, str) else gradients
    pairs = [
        (t, gradient)
        for t, gradient in zip(sources, per_source, strict=True)
        if is_graph_tensor(t) and gradient is not None
    ]
    region = _Region(translator, node, values)

    def build(g: Tensors, y: Tensors, saved: Tensors) -> list[Any]:
        if isinstance(gradients, str):
            raise GradientError(gradients)

        def known(inside: Sequence[Any]) -> Values:
            starts = [
                t for t in inside if t.target is marker_ops.incoming_gradients and t.args[1] == node.args[2]
            ]
            return {node: list(y)} | {start: list(g) for start in starts}

        try:
            return region.build([gradient for _, gradient in pairs], saved, known)
        except Unsupported as reason:
            raise GradientError(f"the backward code for {y[0].source} cannot be imported: {reason}") from None

    backward = Backward("the model's backward code", build)
    return with_backward(results, [t for t, _ in pairs], region.inputs, backward)


def _pass_gradient(translator: Translator, node: Any, values: Values) -> Any:
    value, source = (values[t] for t in node.args)
    if not is_graph_tensor(source):
        return ops.detach(value) if is_graph_tensor(value) else value
    return with_backward([translator.as_graph_tensor(value)], [source], [], _UNCHANGED)[0]


CONVERTERS: dict[Any, Callable[..., Any]] = {
    marker_ops.branch_on: lambda translator, node, values: values[node.args[0]],
    marker_ops.cond: _conditional,
    marker_ops.carry: _escaped,
    marker_ops.loop: _loop,
    marker_ops.function_call: _function_call,
    marker_ops.with_backward: _with_backward,
    marker_ops.pass_gradient: _pass_gradient,
}
