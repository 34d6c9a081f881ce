"""Runs the parts of the model in order, and gathers what they find."""

from __future__ import annotations

import linecache
from collections import Counter
from collections.abc import Iterable
from typing import TypeVar

from popxl._ir import Placement
from popxl.model import capacity, fit, tile_profiles
from popxl.model.advice import overlap, pipelines
from popxl.model.advice.ordering import Reordering
from popxl.model.advice.sketch import Sketch
from popxl.model.clocks import Timing
from popxl.model.layout import Layout
from popxl.model.memory import Memory
from popxl.model.results import Finding, IpuProfile, ProfileData, verdict_of
from popxl.model.shares import Breakdown, Totals, busy_cycles, graph_name, totals_by_function
from popxl.model.timeline import Timeline

P = TypeVar("P", bound=ProfileData)

_LONGEST_QUOTE = 200


def analyse(layout: Layout, result_type: type[P]) -> P:
    """The whole estimate of one run."""
    memory = Memory(layout)
    timing = Timing(layout, memory.code)
    totals = totals_by_function(timing)
    timeline, breakdown = Timeline(timing, memory, totals), Breakdown(timing)
    program, main_totals = layout.program, totals[layout.program.main]
    overflows = capacity.overflows(memory)
    sketch = Sketch(timing)
    reordering, streams = Reordering(sketch, memory.code), overlap.streams_of(sketch)
    compute_sets = tile_profiles.compute_sets(timing)
    found = [
        *fit.dtype_findings(program, layout.chip),
        *capacity.overflow_findings(memory, overflows),
        *pipelines.pipeline(sketch, memory, reordering),
        *pipelines.implicit_moves(sketch),
        *overlap.blocking_transfers(sketch, memory, streams),
        *overlap.io_overlaps(sketch, timeline.overlaps, streams),
        *reordering.merging(),
        *tile_profiles.imbalances(compute_sets, timing.cycles),
        *(Finding("program", "note", note) for note in layout.notes),
        *layout.trips.findings(),
    ]
    ipus = tuple(_ipu(i, timing, main_totals, memory, timeline, overflows) for i in range(program.ipus))
    by_line = breakdown.by(lambda _, origin: str(origin.source))
    spans = timeline.spans()
    sources = [share.name for share in by_line] + [span.source for span in spans]
    return result_type(
        chip=layout.chip,
        cycles=timing.cycles,
        seconds=timing.cycles / layout.chip.clock_hz,
        replicas=program.replicas,
        io_tiles=layout.io_tiles,
        ipus=ipus,
        by_op=breakdown.by(lambda _, origin: origin.kind),
        by_line=by_line,
        by_scope=breakdown.by(lambda _, origin: "/".join(origin.name_scopes)),
        by_graph=breakdown.by(lambda function, _: graph_name(function)),
        timeline=spans,
        findings=tuple(sorted(found, key=lambda finding: finding.severity != "warning")),
        quotes=_quotes([*sources, *(t.source for ipu in ipus for t in ipu.live_at_peak)]),
        loops=layout.trips.assumed(),
        compute_sets=compute_sets,
    )


def _quotes(sources: Iterable[str]) -> dict[str, str]:
    places = {source: source.rpartition(":") for source in dict.fromkeys(sources) if source}
    texts = {source: linecache.getline(file, int(line)).strip() for source, (file, _, line) in places.items()}
    return {source: text[:_LONGEST_QUOTE] for source, text in texts.items() if text}


def _ipu(
    index: int,
    timing: Timing,
    totals: Totals,
    memory: Memory,
    timeline: Timeline,
    overflows: list[capacity.Overflow],
) -> IpuProfile:
    chip, both = memory.layout.chip, (Placement(index), Placement(index, "io"))
    compute, io = (totals.get(place, Counter()) for place in both)
    places = [place for place in both if place in memory.always_live]
    live = capacity.shortened([t for place in places for t in capacity.live_at_peak(memory, place)])
    over = [overflow for overflow in overflows if overflow.place in places]
    max_tile_bytes = max((memory.peak(place).tile_bytes for place in places), default=0)
    return IpuProfile(
        index=index,
        compute_cycles=compute["compute"],
        exchange_cycles=compute["exchange"],
        host_cycles=compute["host"],
        remote_cycles=compute["remote"],
        collective_cycles=compute["collective"],
        sync_cycles=compute["sync"],
        idle_cycles=max(timing.cycles - busy_cycles(compute), 0),
        io_cycles=busy_cycles(io),
        flops=compute["flops"] + io["flops"],
        capacity_bytes=chip.memory_bytes,
        peak_bytes=sum(memory.peak(place).nbytes for place in places),
        always_live_bytes=sum(memory.always_live[place].nbytes for place in places),
        code_bytes=sum(memory.code.resident[place] for place in places),
        max_tile_bytes=max_tile_bytes,
        fits=max_tile_bytes <= chip.tile_bytes,
        memory=timeline.memory(index),
        live_at_peak=tuple(live),
        verdict=verdict_of(max_tile_bytes, chip, any(overflow.unavoidable_bytes for overflow in over)),
        overshoot_bytes=sum(overflow.nbytes for overflow in over),
        tile_bytes=tile_profiles.tile_bytes(memory, index),
        tile_cycles=tile_profiles.tile_cycles(timing, memory, index),
    )
