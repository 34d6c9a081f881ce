"""Streams that a run uses more or less often than the host's arrays allow for."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from popxl._ir import Graph
from popxl._ir.op import MOST_TRIPS
from popxl.compiler.transfer_counts import count_transfers
from popxl.linting.finding import Finding


def mismatched_transfers(graphs: Sequence[Graph]) -> Iterator[Finding]:
    """One finding per stream. `graphs` has callees first, and the main graph last."""
    room = graphs[-1].ir.num_host_transfers
    fewest, most = count_transfers(graphs, min), count_transfers(graphs, max)
    for stream, count in most.items():
        is_open = count >= MOST_TRIPS and fewest[stream] < count  # a while loop decides
        if count == room or (is_open and fewest[stream] <= room):
            continue
        made = str(count) if fewest[stream] == count else f"{fewest[stream]} to {count}"
        made = f"at least {fewest[stream]}" if is_open else made
        outcome = "it would run out" if count > room else "its other slots go unused"
        message = (
            f"the stream {stream.tensor_id} makes {made} transfers in a run, but num_host_transfers is {room}"
        )
        yield Finding("transfers", f"{message}, so {outcome}", stream.source)
