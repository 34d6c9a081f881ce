"""Tensors that cross between IPUs with no `ipu_copy`."""

from __future__ import annotations

from collections.abc import Iterator

from popxl._ir import Constant, Graph, Op, Tensor
from popxl._ir.placement import placement_of
from popxl.linting.finding import Finding


def _expected_ipus(op: Op) -> Iterator[tuple[Tensor, int]]:
    """Each operand with the IPU on which the op needs it."""
    if op.definition.placements:
        yield from (
            (t, place.ipu) for t, place in zip(op.inputs, op.definition.placements(op)[0], strict=True)
        )
    elif not op.definition.sites:
        yield from ((t, op.ipu) for t in op.inputs)
    for callee, arguments in op.sites:
        # An input takes its IPU from the first call site, so the callee's own findings cover that call.
        for inner, outer in zip(callee.inputs, arguments, strict=True):
            place = placement_of(inner)
            if place is not None and inner.consumers:
                yield outer, place.ipu


def implicit_moves(graph: Graph) -> Iterator[Finding]:
    """One finding per op and operand."""
    for op in graph.ops:
        for t, ipu in dict.fromkeys(_expected_ipus(op)):
            place = None if isinstance(t, Constant) else placement_of(t)
            if place is not None and place.ipu != ipu:
                message = f"this {op.kind} needs {t.name} on IPU {ipu}, but it is on IPU {place.ipu}"
                yield Finding("placement", f"{message}. Move it with ops.ipu_copy", op.source)
