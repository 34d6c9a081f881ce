"""Accesses that run in creation order here, and in any order on Graphcore's PopXL."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from popxl.compiler.hazards import find_hazards
from popxl.compiler.reachability import unchained
from popxl.graph import Graph
from popxl.linting.finding import Finding
from popxl.op import Op
from popxl.streams import Stream
from popxl.tensor import Constant, Tensor

_FIX = "Put both inside one `with popxl.in_sequence():`"

# Whether each stream or remote buffer is changed, which using a stream always does.
Channels = dict[Any, bool]


def unordered_accesses(graphs: Sequence[Graph]) -> Iterator[Finding]:
    """Hazards on tensors, streams and remote buffers. `graphs` has callees first."""
    modified: dict[Graph, set[Tensor]] = {}
    channels: dict[Graph, Channels] = {}

    def accesses(op: Op) -> tuple[Iterable[Tensor], Iterable[Tensor]]:
        if not op.definition.sites:
            return op.inputs, op.modified_inputs
        return op.inputs, [
            outer
            for callee, arguments in op.sites
            for inner, outer in zip(callee.inputs, arguments, strict=True)
            if callee.by_ref(inner) and (inner in modified[callee.graph] or inner in callee.carried)
        ]

    for graph in graphs:
        modified[graph] = set(graph.modified_inputs)
        for tensor, writer, other in find_hazards(graph, accesses):
            message = f"this {writer.kind} writes {tensor.name}, unordered against the {other.kind} at {other.source}"
            yield Finding("hazard", f"{message}. {_FIX}", writer.source)
        used = {op: _channels_of(op, channels) for op in graph.ops}
        channels[graph] = _merged(used.values())
        yield from _unordered_transfers(graph, used)


def _merged(parts: Iterable[Channels]) -> Channels:
    merged: Channels = {}
    for part in parts:
        for channel, changes in part.items():
            merged[channel] = merged.get(channel, False) or changes
    return merged


def _channels_of(op: Op, of_graphs: dict[Graph, Channels]) -> Channels:
    if op.channel is None or isinstance(op.channel, Graph):
        return _merged(of_graphs[callee] for callee in op.called_graphs)
    return {op.channel: op.definition.effect}


def _unordered_transfers(graph: Graph, used: dict[Op, Channels]) -> Iterator[Finding]:
    last_change: dict[Any, list[Op]] = {}
    reads_since: dict[Any, list[Op]] = {}
    conflicts: dict[tuple[Op, Op], Any] = {}
    for op, channels in used.items():
        for channel, changes in channels.items():
            rivals = last_change.get(channel, []) + (reads_since.pop(channel, []) if changes else [])
            conflicts.update(((rival, op), channel) for rival in rivals if not _different_entries(rival, op))
            if changes:
                last_change[channel] = [op]
            else:
                reads_since.setdefault(channel, []).append(op)
    for earlier, later in unchained(graph.ops, list(conflicts)):
        channel = conflicts[earlier, later]
        name = f"the stream {channel.tensor_id}" if isinstance(channel, Stream) else repr(channel)
        message = f"this {later.kind} uses {name}, unordered against the {earlier.kind} at {earlier.source}"
        yield Finding("hazard", f"{message}. {_FIX}", later.source)


def _different_entries(a: Op, b: Op) -> bool:
    """Whether two remote transfers have constant offsets that differ."""
    offsets = [op.operands.get("offset") for op in (a, b)]
    return (
        all(isinstance(t, Constant) for t in offsets)
        and len({t.data.item() for t in offsets if t is not None}) == 2
    )
