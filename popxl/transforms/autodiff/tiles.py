"""The gradient of a map over tiles: a map on the same tiles, whose kernel recomputes what it needs."""

from __future__ import annotations

from collections.abc import Container

from popxl._ir import Context, Op, ReplacedContext, Tensor, draft_graph
from popxl._ir.op import GRADIENT_PREFIX
from popxl._ir.tensor.creation import graph_input
from popxl.errors import GradientError
from popxl.ops.tiles import Kernel, tile_map
from popxl.transforms.autodiff.state import (
    DETACH_ADVICE,
    AutodiffState,
    Gradients,
    Outcomes,
    ValueOf,
    gradient_ops_of,
)
from popxl.transforms.autodiff.writes import check_no_writes, clone_out_of_place


def map_gradients(
    op: Op, state: AutodiffState, value_of: ValueOf, incoming: Gradients, varying: Container[Tensor]
) -> Outcomes:
    """A gradient, None or an error for each operand."""
    body = op.attributes["kernel"].body
    forward = draft_graph(body.ir, body.id)
    try:
        with ReplacedContext(Context((forward,), op.placement, source=op.source, checks_placement=False)):
            inputs = [graph_input(name=t.name, **t.spec) for t in body.inputs]
            forward.add_outputs(clone_out_of_place(body, inputs))
        check_no_writes(forward.ops, f"the kernel {body.name}")
    except GradientError as error:
        raise GradientError(
            f"a gradient reaches the tiles.map at {op.source}, but {error}. {DETACH_ADVICE}"
        ) from None
    operands = dict(zip(inputs, op.inputs, strict=True))
    seeds = [(t, g) for t, g in zip(forward.outputs, incoming, strict=True) if g is not None]
    draft = state.draft(forward, [t for t, _ in seeds], [t for t in inputs if operands[t] in varying])
    found: dict[Tensor, Tensor] = {}
    if required := list(draft.gradients):
        saved, backward = draft.activations(required), state.new_graph(f"{body.id}_bwd")
        inside = Context((backward,), op.placement, source=op.source, checks_placement=False)
        with ReplacedContext(inside), gradient_ops_of(op.kind):
            given = [graph_input(name=GRADIENT_PREFIX + t.name, **t.spec) for t, _ in seeds]
            values = {t: graph_input(name=t.name, **t.spec) for t in saved}
            backward.add_outputs(draft.add(required, given, values))
        arguments = [*(g for _, g in seeds), *(value_of(operands[t]) for t in saved)]
        found = dict(
            zip(required, tile_map(arguments, Kernel(backward), op.attributes["tiles"]), strict=True)
        )
    return [draft.errors.get(t) or found.get(t) for t in inputs]
