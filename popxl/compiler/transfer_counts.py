"""How many transfers each stream makes in a run, against the slots that the host's arrays have."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Sequence

from popxl._ir import Graph, Stream
from popxl._ir.op import MOST_TRIPS
from popxl.errors import RunError


def count_transfers(graphs: Sequence[Graph], choose: Callable[[int, int], int]) -> Counter[Stream]:
    """Transfers per stream in one run. Callees come first.

    `choose` picks between a conditional's branches, and between no trips of a while loop and MOST_TRIPS.
    """
    counts: dict[Graph, Counter[Stream]] = {}
    for graph in graphs:
        total = counts[graph] = Counter()
        for op in graph.ops:
            if isinstance(op.channel, Stream):
                total[op.channel] += 1
            elif op.called_graphs:
                first, last = counts[op.called_graphs[0]], counts[op.called_graphs[-1]]
                trips = choose(0, MOST_TRIPS) if op.definition.unbounded else op.most_trips
                for stream in {**first, **last}:
                    total[stream] += choose(first[stream], last[stream]) * trips
    return counts[graphs[-1]]


def check_transfers(streams: Iterable[Stream], counts: Iterable[int], slots: int) -> None:
    """Raise RunError if a stream needs more transfers than there are slots."""
    stream, count = max(zip(streams, counts, strict=True), key=lambda pair: pair[1], default=(None, 0))
    if stream is not None and count > slots:
        raise RunError(
            f"the stream {stream.tensor_id} (made at {stream.source.short}) makes at least {count} transfers in "
            f"a run, but the host's arrays have room for {slots}. Set ir.num_host_transfers = {count}"
        )
