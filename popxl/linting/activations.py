"""Activations that are overwritten between a forward call and its gradient call."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping

from popxl._ir import Buffer, Graph, Op, Tensor, View
from popxl._ir.storage.overlap import is_writable, may_overlap
from popxl.compiler.hazards import Aliases
from popxl.linting.finding import Finding
from popxl.linting.ordering import Writes


def overwritten_activations(graph: Graph, written_by: Writes) -> Iterator[Finding]:
    """The writes that change a value before a gradient graph, which is not given a copy, reads it."""
    aliases = Aliases()
    writes: dict[Buffer, list[tuple[Op, View]]] = defaultdict(list)
    latest: dict[tuple[Tensor, Tensor], Op] = {}  # the last call that bound an input to an argument
    for op in graph.ops:
        aliases.follow(op)
        for callee, arguments in op.sites:
            bound = dict(zip(callee.inputs, arguments, strict=True))
            saved = {t: bound[inner] for inner, t in callee.graph.activations.items() if inner in bound}
            forward = _forward_call(saved, latest)
            for t in dict.fromkeys(saved.values()):
                if forward and (writer := _writer_since(forward, aliases[t], writes)):
                    message = (
                        f"this {writer.kind} overwrites {t.name} after the forward call at {forward.source}, so the "
                        f"gradient call at {op.source} sees the new value. Write after that call, or give it a copy"
                    )
                    yield Finding("gradient", message, writer.source)
            latest.update(dict.fromkeys(bound.items(), op))
        for view in filter(is_writable, (aliases[t] for t in written_by(op))):
            for root in view.roots:
                writes[root].append((op, view))


def _forward_call(saved: Mapping[Tensor, Tensor], latest: Mapping[tuple[Tensor, Tensor], Op]) -> Op | None:
    """The call that returned one of the activations, or else the earliest of the last ones that took them."""
    for t, outer in saved.items():
        if t.producer and outer.producer and t.graph in outer.producer.called_graphs:
            return outer.producer
    return min(
        (latest[pair] for pair in saved.items() if pair in latest), key=lambda op: op.position, default=None
    )


def _writer_since(forward: Op, view: View, writes: Mapping[Buffer, list[tuple[Op, View]]]) -> Op | None:
    for root in view.roots:
        for writer, target in reversed(writes.get(root, [])):
            if not forward.precedes(writer):
                break
            if may_overlap(target, view):
                return writer
    return None
