"""The gradients of calls and conditionals."""

from __future__ import annotations

from collections.abc import Callable

from popxl import ops
from popxl.context import get_current_graph
from popxl.errors import GradientError
from popxl.graph import Graph
from popxl.op import Callee, Op
from popxl.ops.arithmetic import add_n
from popxl.ops.binding import check_complete
from popxl.ops.composite import zeros_like
from popxl.tensor import Tensor, graph_input
from popxl.transforms.autodiff.info import ExpectedConnectionType, GradGraphInfo

Gradients = list[Tensor | None]
ValueOf = Callable[[Tensor], Tensor]


def _sum(parts: list[Tensor], like: Tensor) -> Tensor:
    return zeros_like(like) if not parts else parts[0] if len(parts) == 1 else add_n(*parts)


def _call_gradient_graph(
    op: Op,
    site: tuple[Callee, tuple[Tensor, ...]],
    info: GradGraphInfo,
    value_of: ValueOf,
    incoming: Gradients,
) -> Gradients:
    """Call a callee's gradient graph, and return a gradient or None for each argument of the site."""
    callee, arguments = site
    check_complete(callee.graph, callee.inputs)
    all_outputs = callee.graph.outputs
    outputs = [all_outputs[index] for index in callee.outputs]
    outer = dict(zip((*outputs, *callee.inputs), (*op.outputs, *arguments), strict=True))
    seeds: dict[Tensor, list[Tensor]] = {}
    for output, gradient in zip(outputs, incoming, strict=True):
        if gradient is not None:
            seeds.setdefault(output, []).append(gradient)
    given = []
    for connection in info.expected_inputs:
        t = connection.fwd_tensor
        if connection.connection_type is ExpectedConnectionType.FwdGrad:
            given.append(_sum(seeds.pop(t, []), t))
        elif t in outer:
            given.append(value_of(outer[t]))
        else:
            raise GradientError(
                f"{info.graph.name} needs {t.name}, which the {op.kind} at {op.source} does not return"
            )
    gradients = dict(zip(info.outputs, ops.call(info.graph, *given), strict=False))
    return [gradients.get(inner) for inner in callee.inputs]


def call_gradients(
    op: Op, info_for: Callable[[Graph], GradGraphInfo], value_of: ValueOf, incoming: Gradients
) -> Gradients:
    """A call of the callee's gradient graph."""
    return _call_gradient_graph(op, op.sites[0], info_for(op.called_graphs[0]), value_of, incoming)


def conditional_gradients(
    op: Op, info_for: Callable[[Graph], GradGraphInfo], value_of: ValueOf, incoming: Gradients
) -> Gradients:
    """A conditional whose branches both return a gradient for every argument that either has one for."""
    infos = [info_for(branch) for branch in op.called_graphs]
    targets = {
        outer: None
        for (callee, arguments), info in zip(op.sites, infos, strict=True)
        for inner, outer in zip(callee.inputs, arguments, strict=True)
        if inner in info.outputs
    }
    (then_graph, then_arguments), (else_graph, else_arguments) = (
        _branch(op, site, info, list(targets), value_of, incoming)
        for site, info in zip(op.sites, infos, strict=True)
    )
    results = ops.conditional(value_of(op.inputs[0]), then_graph, else_graph, then_arguments, else_arguments)
    gradients = dict(zip(targets, results, strict=True))
    return [gradients.pop(t, None) for t in op.inputs]


def _branch(
    op: Op,
    site: tuple[Callee, tuple[Tensor, ...]],
    info: GradGraphInfo,
    targets: list[Tensor],
    value_of: ValueOf,
    incoming: Gradients,
) -> tuple[Graph, list[Tensor]]:
    """One branch of a conditional's gradient, and its arguments."""
    branch, parent = op.graph.ir._add_graph(f"{info.graph.id}_branch"), get_current_graph()
    arguments: list[Tensor] = []

    def passed_in(t: Tensor) -> Tensor:
        arguments.append(t)
        return graph_input(name=t.name, **t.spec)

    def value_inside(t: Tensor) -> Tensor:
        with parent:
            value = value_of(t)
        return passed_in(value)

    with branch:
        seeds = [None if gradient is None else passed_in(gradient) for gradient in incoming]
        gradients = list(zip(site[1], _call_gradient_graph(op, site, info, value_inside, seeds), strict=True))
        for target in targets:
            branch.add_output(
                _sum([g for outer, g in gradients if outer is target and g is not None], target)
            )
    return branch, arguments
