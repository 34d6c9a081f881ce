"""Accesses that run in creation order here, and in any order on Graphcore's PopXL."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

from popxl._ir import Graph, Op, Stream, Tensor
from popxl.compiler.hazards import find_hazards
from popxl.compiler.reachability import unordered_pairs
from popxl.linting.finding import Finding
from popxl.ops.remote import constant_entry

T = TypeVar("T")

_FIX = "Put both inside one `with popxl.in_sequence():`"

# Whether each stream or remote buffer is changed, which using a stream always does.
Channels = dict[Any, bool]


# Gives the operands that an op really overwrites: a call may pass by reference what its callee only reads.
Writes = Callable[[Op], Iterable[Tensor]]


def real_writes(graphs: Iterable[Graph]) -> Writes:
    """The writes of the ops in these graphs."""
    modified = {graph: set(graph.modified_inputs) for graph in graphs}

    def written_by(op: Op) -> Iterable[Tensor]:
        if not op.definition.sites:
            return op.modified_inputs
        return [
            outer
            for callee, arguments in op.sites
            for inner, outer in zip(callee.inputs, arguments, strict=True)
            if callee.by_ref(inner) and (inner in modified[callee.graph] or inner in callee.carried)
        ]

    return written_by


def unordered_accesses(graphs: Sequence[Graph], written_by: Writes) -> Iterator[Finding]:
    """Hazards on tensors, streams and remote buffers. `graphs` has callees first."""
    channels: dict[Graph, Channels] = {}
    for graph in graphs:
        for tensor, writer, other in find_hazards(graph, lambda op: (op.inputs, written_by(op))):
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
    return {op.channel: op.has_effect}


class _History:
    """The uses of one channel that a later use may conflict with, by entry. None stands for any entry."""

    def __init__(self) -> None:
        self._last_change: dict[int | None, Op] = {}
        self._reads_since: dict[int | None, list[Op]] = {}

    def add(self, op: Op, changes: bool) -> list[Op]:
        """Take in the next use, and return those that it must follow."""
        entry = constant_entry(op)
        earlier = _touching(self._last_change, entry)
        if not changes:
            self._reads_since.setdefault(entry, []).append(op)
            return earlier
        earlier += (read for reads in _touching(self._reads_since, entry) for read in reads)
        if entry is None:
            self._last_change, self._reads_since = {}, {}
        self._last_change[entry] = op
        self._reads_since.pop(entry, None)
        return earlier


def _touching(by_entry: dict[int | None, T], entry: int | None) -> list[T]:
    return [by_entry[key] for key in (by_entry if entry is None else (None, entry)) if key in by_entry]


def _unordered_transfers(graph: Graph, used: dict[Op, Channels]) -> Iterator[Finding]:
    histories: dict[Any, _History] = defaultdict(_History)
    conflicts = {
        (earlier, op): channel
        for op, channels in used.items()
        for channel, changes in channels.items()
        for earlier in histories[channel].add(op, changes)
    }
    for earlier, later in unordered_pairs(graph.ops, list(conflicts)):
        channel = conflicts[earlier, later]
        name = f"the stream {channel.tensor_id}" if isinstance(channel, Stream) else repr(channel)
        message = f"this {later.kind} uses {name}, unordered against the {earlier.kind} at {earlier.source}"
        yield Finding("hazard", f"{message}. {_FIX}", later.source)
