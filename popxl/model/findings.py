"""Says in words where the time goes: pipelines, overlap and merging."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Literal

from popxl._ir import Buffer, Placement
from popxl._ir.session_options import LEAST_IO_TILES, is_valid_io_tile_count
from popxl.compiler.program import Function, Origin
from popxl.model.clocks import Timing
from popxl.model.results import Finding
from popxl.model.shares import graph_name
from popxl.model.steps import Step
from popxl.model.timeline import Overlap

_WORTH_SAYING = 0.05  # of the run
_MOST_OF_A_KIND = 3
_BALANCED = 1.15  # the busiest IPU's work over the average


def _steps(timing: Timing) -> Iterator[tuple[Function, Step, int]]:
    """Each step that does work, with how often it runs."""
    for function, steps in timing.steps.items():
        if runs := timing.runs[function]:
            yield from ((function, step, runs) for step in steps if step.works)


def _origin(function: Function, step: Step) -> Origin:
    """The op that takes the longest in a step."""
    return function.body[max(step.works, key=lambda work: work.moving).position].origin


def _duration(step: Step) -> int:
    by_place = Counter[Placement]()
    for work in step.works:
        by_place[work.place] += work.cycles
    return max(by_place.values())


def _is_stream(step: Step) -> bool:
    return bool(step.works) and step.works[0].activity in ("host", "remote")


def pipeline(timing: Timing) -> Iterator[Finding]:
    """Whether the IPUs work at the same time, and which holds the others back."""
    work, barriers, copies = Counter[int](), 0, Counter[Origin]()
    graphs: dict[int, Counter[str]] = defaultdict(Counter)
    route_counts = Counter[tuple[Placement, Placement]]()
    for function, step, runs in _steps(timing):
        first = step.works[0]
        if first.activity == "compute" and first.place.tile_set == "compute":
            work[first.place.ipu] += first.cycles * runs
            graphs[first.place.ipu][graph_name(function)] += first.cycles * runs
        elif step.blocking and step.barrier == timing.layout.places:
            barriers += _duration(step) * runs
            if first.activity == "exchange":
                copies[_origin(function, step)] += runs
                route_counts[first.place, step.works[-1].place] += runs
    if len(+work) < 2:
        return
    (busiest, most), total, window = work.most_common(1)[0], work.total(), timing.cycles - barriers
    if copies and total - window < _WORTH_SAYING * (total - most):
        copy = copies.most_common(1)[0][0]
        message = (
            f"The {len(work)} IPUs take turns instead of working at the same time. Each copy between IPUs, such as "
            f"{copy}, and each transfer on compute tiles makes all of them wait. To pipeline, give each IPU another "
            "micro-batch, and order each pipeline step as loads, then every stage's compute, then stores and copies."
        )
        is_repeated = max(route_counts.values()) > 1
        yield Finding("pipeline", "warning" if is_repeated else "note", message, source=str(copy.source))
    else:
        idle = 1 - total / len(work) / max(window, most)
        message = (
            f"The {len(work)} IPUs work at the same time, {total / max(window, most):.1f} on average. They idle for "
            f"{idle:.0%} of the time between transfers, while the pipeline fills and drains or waits for its slowest "
            f"stage. Transfers and copies take another {barriers / timing.cycles:.0%} of the run."
        )
        yield Finding("pipeline", "note", message)
    if most > _BALANCED * total / len(work):
        graph, cycles = graphs[busiest].most_common(1)[0]
        message = (
            f"The stage on IPU {busiest} is the bottleneck: it computes for {most:,} cycles, "
            f"{most * (len(work) - 1) / (total - most):.1f} times the average of the others, and "
            f"{cycles / most:.0%} of that is in the graph {graph}. Move some of its work to IPU "
            f"{min(work, key=work.__getitem__)}, which has the least."
        )
        yield Finding("pipeline", "note", message, busiest)


def implicit_moves(timing: Timing) -> Iterator[Finding]:
    """Ops whose operands are somewhere else."""
    found = {
        _origin(function, step).source: (_origin(function, step), step.works[0].place, step.works[1].place)
        for function, step, _ in _steps(timing)
        if step.implicit
    }
    for origin, source, place in list(found.values())[:_MOST_OF_A_KIND]:
        message = (
            f"The {origin.kind} at {origin.source} runs on {place} but uses a tensor on {source}, so it waits for a "
            "copy. Check its popxl.ipu and popxl.io_tiles blocks, or copy the tensor with the other transfers."
        )
        yield Finding("pipeline", "warning", message, place.ipu, str(origin.source))


def blocking_transfers(timing: Timing) -> Iterator[Finding]:
    """Transfers that stop the compute tiles, and IO tiles that are missing or that hardware would refuse."""
    io_tiles = timing.layout.io_tiles
    if not is_valid_io_tile_count(io_tiles):
        message = f"numIOTiles is {io_tiles}, but hardware needs an even number of at least {LEAST_IO_TILES}."
        yield Finding("overlap", "warning", message)
    cycles, first = Counter[object](), dict[object, tuple[Origin, bool]]()
    for function, step, runs in _steps(timing):
        if step.blocking and _is_stream(step):
            origin = _origin(function, step)
            key = origin.source, origin.kind  # a library's ops all have the line that called it
            cycles[key] += _duration(step) * runs
            meant = any(function.body[work.position].placement.tile_set == "io" for work in step.works)
            first.setdefault(key, (origin, meant and not io_tiles))
    lacking_tiles, on_compute_tiles = [], []
    for found, spent in (+cycles).most_common(_MOST_OF_A_KIND):
        origin, lacks_tiles = first[found]
        if lacks_tiles:
            lacking_tiles.append((origin, spent / timing.cycles))
        elif spent >= _WORTH_SAYING * timing.cycles:
            on_compute_tiles.append((origin, spent / timing.cycles))
    if lacking_tiles:
        reason = f"no IO tiles are set aside. Set ir.options.numIOTiles to {LEAST_IO_TILES} or more."
        yield _unhidden(lacking_tiles, "warning", reason)
    if on_compute_tiles:
        reason = (
            "it is on the compute tiles. Set ir.options.numIOTiles, and start it in popxl.io_tile_exchange() "
            "ahead of compute that does not need it."
        )
        yield _unhidden(on_compute_tiles, "note", reason)


def _unhidden(
    shares: list[tuple[Origin, float]], severity: Literal["warning", "note"], reason: str
) -> Finding:
    """One finding for the transfers that block for one reason, each with its share of the run."""
    (worst, share), *others = shares
    message = (
        f"The {worst.kind} at {worst.source} takes {share:.0%} of the run and did not overlap compute, "
        f"because {reason}"
    )
    if others:
        listed = " and ".join(f"the {origin.kind} at {origin.source} ({part:.0%})" for origin, part in others)
        message += f" The same goes for {listed}."
    return Finding("overlap", severity, message, source=str(worst.source))


def io_overlaps(overlaps: Sequence[Overlap]) -> Iterator[Finding]:
    """How well compute hid each line's transfers on IO tiles."""
    by_line: dict[str, list[Overlap]] = defaultdict(list)
    for overlap in overlaps:
        by_line[str(overlap.transfer.source)].append(overlap)
    exposed = Counter({source: sum(o.cycles - o.hidden for o in found) for source, found in by_line.items()})
    some_hidden = any(overlap.hidden for overlap in overlaps)  # a loop's first load and last store never are
    for source, _ in exposed.most_common(_MOST_OF_A_KIND):
        found = by_line[source]
        hidden = 1 - exposed[source] / max(sum(overlap.cycles for overlap in found), 1)
        worst = max(found, key=lambda overlap: overlap.cycles - overlap.hidden)
        subject = f"The {worst.transfer.kind} at {source}"
        if hidden > 1 - _WORTH_SAYING:
            message = f"{subject} is on IO tiles, and compute hides it."
        elif hidden > 0:
            message = f"{subject} is on IO tiles, but there is only enough compute after it to hide {hidden:.0%} of it."
        elif worst.waiter is None:
            message = f"{subject} did not overlap compute, because none follows it. It must start before the compute."
        else:
            message = (
                f"{subject} did not overlap compute, because {worst.waiter} waits for it before any compute runs. "
                "Put compute that does not need its data between the two."
            )
        yield Finding("overlap", "note" if some_hidden else "warning", message, worst.ipu, source)


def merging(timing: Timing) -> Iterator[Finding]:
    """Adjacent transfers that each pay for a synchronisation."""
    saved, syncs = Counter[str](), Counter[str]()
    for function, steps in timing.steps.items():
        source, arriving = "", set[Buffer]()
        for step in steps if timing.runs[function] else ():
            if not _is_stream(step):
                source = ""
                continue
            buffers = {view.buffer for work in step.works for view in function.body[work.position].operands}
            if source and arriving.isdisjoint(buffers):
                saved[source] += step.works[0].sync * timing.runs[function]
                syncs[source] += timing.runs[function]
                arriving |= buffers
            else:
                source, arriving = str(_origin(function, step).source), buffers
    for source, cycles in (+saved).most_common(_MOST_OF_A_KIND):
        if cycles >= _WORTH_SAYING * timing.cycles:
            message = (
                f"Several adjacent transfers, the first at {source}, synchronise separately. Putting them in "
                f"popxl.merge_exchange() and popxl.in_sequence(False) would save {syncs[source]:,} of those "
                f"synchronisations, or {cycles / timing.cycles:.0%} of the run."
            )
            yield Finding("merging", "note", message, source=source)
