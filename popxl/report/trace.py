"""The timeline in the Trace Event format, which Perfetto opens."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from popxl.model.results import FORMAT_VERSION, ProfileData
from popxl.report.lanes import blocks, lanes

_TRACKS = {"stages": "Stages", "compute": "Compute tiles", "io": "IO tiles"}

Event = dict[str, Any]


def trace(profile: ProfileData) -> dict[str, Any]:
    """A process per IPU, with tracks for its stages, its tile sets and its memory."""
    about = {"format_version": FORMAT_VERSION, "chip": profile.chip.name, "clock_hz": profile.chip.clock_hz}
    return {"traceEvents": list(_events(profile)), "displayTimeUnit": "ns", "otherData": about}


def _track(ipu: int, track: str) -> Event:
    """Perfetto keeps the id 0 for the kernel, and expects no two processes to share a thread id."""
    first = 1 + ipu * len(_TRACKS)
    return {"pid": first, "tid": first + list(_TRACKS).index(track)}


def _events(profile: ProfileData) -> Iterator[Event]:
    def nanoseconds(cycle: int) -> int:
        return round(cycle * 1e9 / profile.chip.clock_hz)

    def during(start: int, end: int) -> Event:
        # Viewers count whole nanoseconds. Rounding both ends keeps neighbours from overlapping there.
        first, last = nanoseconds(start), nanoseconds(end)
        return {"ph": "X", "ts": first / 1e3, "dur": (last - first) / 1e3}

    for ipu in profile.ipus:
        process = {"pid": _track(ipu.index, "stages")["pid"]}
        yield {"ph": "M", "name": "process_name", **process, "args": {"name": f"IPU {ipu.index}"}}
        for sample in ipu.memory:
            time = nanoseconds(sample.cycle) / 1e3
            yield {"ph": "C", "name": "Memory", **process, "ts": time, "args": {"bytes": sample.nbytes}}
    for place, spans in lanes(profile).items():
        for name in ("io",) if place.tile_set == "io" else ("stages", "compute"):
            track = _track(place.ipu, name)
            yield {"ph": "M", "name": "thread_name", **track, "args": {"name": _TRACKS[name]}}
        track = _track(place.ipu, place.tile_set)
        for span in spans:
            details = {
                "source": span.source,
                "graph": span.graph,
                "cycles": span.cycles,
                "folded": span.folded,
            }
            timing = during(span.start, span.start + span.cycles)
            yield {"name": span.name, "cat": span.kind, **track, **timing, "args": details}
        track = _track(place.ipu, "stages")
        for block in blocks(spans) if place.tile_set == "compute" else ():
            if block.stage is not None:
                numbers = {"call": block.call, "iterations": block.iterations or None}
                given = {key: number for key, number in numbers.items() if number is not None}
                timing = during(block.start, block.end)
                yield {"name": block.stage, "cat": "stage", **track, **timing, "args": given}
