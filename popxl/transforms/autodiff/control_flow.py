"""The gradients of calls and conditionals."""

from __future__ import annotations

from collections.abc import Container
from contextlib import suppress

from popxl import ops
from popxl._ir import Callee, Graph, Op, Tensor, get_current_graph
from popxl._ir.tensor.creation import graph_input
from popxl.editing.cloning import beside
from popxl.errors import GradientError
from popxl.ops.arithmetic import add_n
from popxl.ops.binding import check_complete
from popxl.ops.composite import zeros_like
from popxl.transforms.autodiff.info import ExpectedConnectionType, GradGraphInfo
from popxl.transforms.autodiff.paths import is_continuous, reached_from
from popxl.transforms.autodiff.state import (
    DETACH_ADVICE,
    AutodiffState,
    Gradients,
    Outcomes,
    ValueOf,
    gradient_ops_of,
)

CallSite = tuple[Callee, tuple[Tensor, ...]]
Errors = dict[Tensor, GradientError]  # by the callee's input


def _sum(parts: list[Tensor], like: Tensor) -> Tensor:
    if len(parts) == 1:
        return parts[0]
    with beside(like):
        return add_n(*parts) if parts else zeros_like(like)


def _gradient_graph_for(
    op: Op, site: CallSite, state: AutodiffState, incoming: Gradients, varying: Container[Tensor]
) -> tuple[GradGraphInfo, Errors]:
    """The gradient graph for one call site, and the inputs that it would give a wrong gradient there."""
    callee, arguments = site
    check_complete(callee.graph, callee.inputs)
    info = state.info_for(callee.graph)
    seeded = list({t: None for t, g in zip(callee.returned, incoming, strict=True) if g is not None})
    wanted = [inner for inner, outer in zip(callee.inputs, arguments, strict=True) if outer in varying]
    if any(map(info._without_gradient.get, wanted)) and not _seeds_of(info) <= set(seeded):
        # The op with no gradient may lie only behind results that get none here.
        with suppress(GradientError):
            info = state.narrowed(callee.graph, tuple(seeded), tuple(wanted))
    errors = {t: error for t in wanted if (error := info._without_gradient.get(t))}
    return info, _uncovered_inputs(op, info, seeded, list(filter(is_continuous, wanted))) | errors


def _seeds_of(info: GradGraphInfo) -> set[Tensor]:
    return {c.fwd_tensor for c in info.expected_inputs if c.connection_type is ExpectedConnectionType.FwdGrad}


def _uncovered_inputs(op: Op, info: GradGraphInfo, seeded: list[Tensor], wanted: list[Tensor]) -> Errors:
    """The inputs whose gradients would be lost, since the gradient graph has no place for theirs or a result's."""

    def lack(what: str, name: str) -> GradientError:
        return GradientError(
            f"a gradient reaches the {op.kind} at {op.source}, but the gradient graph that is given for "
            f"{info.forward_graph.title} {what}. Add that to its {name}. {DETACH_ADVICE}"
        )

    errors, taken, known = {}, _seeds_of(info), {*info.outputs, *info._without_gradient}
    if missing := [t for t in wanted if t not in known]:
        for t in reached_from(seeded).intersection(missing):
            errors[t] = lack(f"returns none for the input {t.name}", "grads_required")
    if dropped := [t for t in seeded if t not in taken and is_continuous(t)]:
        error = lack(f"takes none for the output {', '.join(t.name for t in dropped)}", "grads_provided")
        errors.update(dict.fromkeys(reached_from(dropped).intersection(wanted), error))
    return errors


def _activations(
    op: Op, site: CallSite, info: GradGraphInfo, state: AutodiffState, value_of: ValueOf
) -> dict[Tensor, Tensor]:
    """The callee's values that its gradient graph takes. Those that the call site does not return are recomputed."""
    callee, arguments = site
    needed = [c.fwd_tensor for c in info.expected_inputs if c.connection_type is ExpectedConnectionType.Fwd]
    outer = dict(zip(callee.returned + callee.inputs, op.outputs + arguments, strict=True))
    values = {t: value_of(outer[t]) for t in needed if t in outer}
    if any(t not in values for t in needed):
        again = ops.call(state.replayer.graph(callee.graph), *map(value_of, arguments))
        values = dict(zip(callee.graph.outputs, again, strict=False)) | values
    for t in needed:
        if t not in values:
            raise GradientError(
                f"{info.graph.name} needs {t.name}, which is neither an input nor an output of {callee.graph.title}"
            )
    return values


def _call_gradient_graph(
    op: Op, site: CallSite, info: GradGraphInfo, state: AutodiffState, value_of: ValueOf, incoming: Gradients
) -> Gradients:
    """Call a callee's gradient graph, and return a gradient or None for each argument of the call site."""
    callee = site[0]
    if extra := info.graph.inputs[len(info.expected_inputs) :]:
        raise GradientError(
            f"the input {extra[0].name} of {info.graph.title} stands for nothing in the forward graph, so the "
            f"gradient of the {op.kind} at {op.source} has no argument for it"
        )
    seeds: dict[Tensor, list[Tensor]] = {}
    for output, gradient in zip(callee.returned, incoming, strict=True):
        if gradient is not None:
            seeds.setdefault(output, []).append(gradient)
    values = _activations(op, site, info, state, value_of)
    given = [
        values[t] if connection.connection_type is ExpectedConnectionType.Fwd else _sum(seeds.pop(t, []), t)
        for t, connection in zip(info.inputs, info.expected_inputs, strict=True)
    ]
    gradients = dict(zip(info.outputs, ops.call(info.graph, *given), strict=False))
    return [gradients.get(inner) for inner in callee.inputs]


def call_gradients(
    op: Op, state: AutodiffState, value_of: ValueOf, incoming: Gradients, varying: Container[Tensor]
) -> Outcomes:
    """A call of the callee's gradient graph."""
    (site,) = op.sites
    info, errors = _gradient_graph_for(op, site, state, incoming, varying)
    gradients = _call_gradient_graph(op, site, info, state, value_of, incoming)
    return [errors.get(inner) or g for inner, g in zip(site[0].inputs, gradients, strict=True)]


def conditional_gradients(
    op: Op, state: AutodiffState, value_of: ValueOf, incoming: Gradients, varying: Container[Tensor]
) -> Outcomes:
    """A conditional whose branches both return a gradient for every argument that either has one for."""
    targets, failed, infos = dict[Tensor, None](), dict[Tensor, GradientError](), []
    for site in op.sites:
        info, errors = _gradient_graph_for(op, site, state, incoming, varying)
        infos.append(info)
        outer = dict(zip(site[0].inputs, site[1], strict=True))
        targets.update((outer[inner], None) for inner in info.outputs if inner in outer)
        failed.update((outer[inner], error) for inner, error in errors.items())
    (then_graph, then_arguments), (else_graph, else_arguments) = (
        _branch(op, site, info, state, list(targets), value_of, incoming)
        for site, info in zip(op.sites, infos, strict=True)
    )
    results = ops.conditional(value_of(op.inputs[0]), then_graph, else_graph, then_arguments, else_arguments)
    gradients = dict(zip(targets, results, strict=True))
    return [failed.get(t) or gradients.pop(t, None) for t in op.inputs]


def _branch(
    op: Op,
    site: CallSite,
    info: GradGraphInfo,
    state: AutodiffState,
    targets: list[Tensor],
    value_of: ValueOf,
    incoming: Gradients,
) -> tuple[Graph, list[Tensor]]:
    """One branch of a conditional's gradient, and its arguments."""
    branch, parent = state.new_graph(f"{site[0].graph.id}_bwd_branch"), get_current_graph()
    arguments: list[Tensor] = []

    def passed_in(t: Tensor) -> Tensor:
        arguments.append(t)
        return graph_input(name=t.name, **t.spec)

    def value_inside(t: Tensor) -> Tensor:
        with parent:
            value = value_of(t)
        return passed_in(value)

    with branch, gradient_ops_of(op.kind):
        seeds = [None if gradient is None else passed_in(gradient) for gradient in incoming]
        gradients = _call_gradient_graph(op, site, info, state, value_inside, seeds)
        for target in targets:
            parts = [
                g for outer, g in zip(site[1], gradients, strict=True) if outer is target and g is not None
            ]
            branch.add_output(_sum(parts, target))
    return branch, arguments
