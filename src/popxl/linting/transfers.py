"""Streams that a run uses more or less often than the host's arrays allow for."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Sequence

from popxl.graph import Graph
from popxl.linting.finding import Finding
from popxl.streams import Stream


def _transfers(graphs: Sequence[Graph], choose: Callable[[int, int], int]) -> Counter[Stream]:
    """Transfers per stream in one run, where `choose` picks between a conditional's branches."""
    counts: dict[Graph, Counter[Stream]] = {}
    for graph in graphs:
        total = counts[graph] = Counter()
        for op in graph.ops:
            if isinstance(op.channel, Stream):
                total[op.channel] += 1
            elif op.called_graphs:
                first, last = counts[op.called_graphs[0]], counts[op.called_graphs[-1]]
                for stream in {**first, **last}:
                    total[stream] += choose(first[stream], last[stream]) * op.attributes.get("count", 1)
    return counts[graphs[-1]]


def mismatched_transfers(graphs: Sequence[Graph]) -> Iterator[Finding]:
    """One finding per stream. `graphs` has callees first, and the main graph last."""
    room = graphs[-1].ir.num_host_transfers
    fewest, most = _transfers(graphs, min), _transfers(graphs, max)
    for stream, count in most.items():
        if count == room:
            continue
        made = str(count) if fewest[stream] == count else f"{fewest[stream]} to {count}"
        outcome = "it would run out" if count > room else "its other slots go unused"
        message = (
            f"the stream {stream.tensor_id} makes {made} transfers in a run, but num_host_transfers is {room}"
        )
        yield Finding("transfers", f"{message}, so {outcome}", stream._source)
