"""Plays a run in as much detail as a bounded number of spans allows."""

from __future__ import annotations

import dataclasses
import heapq
import itertools
import math
from collections import Counter, defaultdict
from fractions import Fraction
from typing import NamedTuple, get_args

import numpy as np

from popxl._ir import Placement
from popxl.compiler.program import Function, Origin
from popxl.model.clocks import CallSite, Clocks, Timing
from popxl.model.memory import NOTHING, Frame, Memory
from popxl.model.results import Activity, MemorySample, Span
from popxl.model.shares import Totals, graph_name
from popxl.model.steps import Step

_BUDGET = 6000  # the steps to aim for
_LIMIT = 30000  # the steps after which even calls that span several places are folded
_MAX_DEPTH = 40
_FEWEST_ITERATIONS, _MOST_ITERATIONS = 4, 32
_MAX_SPANS = 4000  # per place
_MAX_SAMPLES = 2000  # per IPU

Held = dict[Placement, int]  # the bytes that outer frames hold


class Overlap(NamedTuple):
    """A transfer on IO tiles: how long it took, how much compute ran meanwhile, and what then waited for it."""

    ipu: int
    transfer: Origin
    cycles: int
    hidden: int
    waiter: Origin | None


class Timeline:
    """The spans and memory samples of a run. Calls and later iterations that exceed the budget are folded."""

    def __init__(self, timing: Timing, memory: Memory, totals: dict[Function, Totals]) -> None:
        self._timing, self._totals = timing, totals
        places = timing.layout.places
        self._clocks = Clocks(places, np.zeros((len(places), 1)))
        self._spans: dict[Placement, list[Span]] = {place: [] for place in places}
        always = {place: level.nbytes for place, level in memory.always_live.items()}
        self._samples = {place: [(0, always[place])] for place in places}
        self._sizes: dict[Function, int] = {}
        for function, steps in timing.steps.items():
            self._sizes[function] = len(steps) + sum(map(self._size, timing.call_sites[function].values()))
        self._played = 0
        self._stage: tuple[str, int] | None = None  # the call that is being played, and its number
        self._calls = Counter[str]()
        self._in_flight: dict[Placement, list[tuple[Origin, int, int]]] = defaultdict(list)
        self.overlaps: list[Overlap] = []
        self._play(memory.main, always, _BUDGET, 0)
        self._finish_transfers(places, None)

    def spans(self) -> tuple[Span, ...]:
        """All spans, ordered by place and start."""
        return tuple(span for spans in self._spans.values() for span in _thinned(spans))

    def memory(self, ipu: int) -> tuple[MemorySample, ...]:
        """What both tile sets of an IPU hold over time."""
        places = [place for place in (Placement(ipu), Placement(ipu, "io")) if place in self._samples]
        changes = [(cycle, place, nbytes) for place in places for cycle, nbytes in self._samples[place]]
        held, by_cycle = dict.fromkeys(places, 0), {0: 0}
        for cycle, place, nbytes in sorted(changes, key=lambda change: change[0]):
            held[place] = nbytes
            by_cycle[cycle] = max(by_cycle.get(cycle, 0), sum(held.values()))
        cycles, sizes = list(by_cycle), list(by_cycle.values())
        stride = math.ceil(len(cycles) / _MAX_SAMPLES)
        starts = range(0, len(cycles), stride)
        return tuple(MemorySample(cycles[i], max(sizes[i : i + stride])) for i in starts)

    def _size(self, call: CallSite) -> int:
        return min(self._sizes[call.callee] * min(call.repeats, _MOST_ITERATIONS), 2**60)

    def _play(self, frame: Frame, held: Held, budget: float, depth: int) -> None:
        function = frame.function
        steps = self._timing.steps[function]
        self._played += len(steps)
        detail = max(budget - len(steps), 0) / max(self._sizes[function] - len(steps), 1)
        for step in steps:
            if step.is_call:
                call = self._timing.call_sites[function][step.position]
                self._play_call(frame, step.position, held, detail * self._size(call), depth)
            else:
                self._play_step(frame, step, held)

    def _play_step(self, frame: Frame, step: Step, held: Held) -> None:
        clocks, body, graph = self._clocks, frame.function.body, graph_name(frame.function)
        if step.blocking or any(place.tile_set == "compute" for place in step.barrier):
            self._finish_transfers(step.barrier, body[step.works[0].position].origin)
        clocks.synchronise(step.barrier)
        for work in step.works:
            place, origin, start = work.place, body[work.position].origin, clocks.now(work.place)
            level = frame.levels[work.position].get(place)
            if level is not None:
                self._samples[place].append((start, held[place] + level.nbytes))
            if step.barrier and not step.blocking:
                self._in_flight[place].append((origin, start, start + work.cycles))
            waiting = 0 if work.activity == "compute" else work.sync
            parts: list[tuple[Activity, int, int]] = [
                ("sync", start, waiting),
                (work.activity, start + waiting, work.cycles - waiting),
            ]
            name, source = origin.label or origin.kind, str(origin.source)
            stage, number = self._stage or (origin.name_scopes[0] if origin.name_scopes else graph, None)
            self._spans[place] += [
                Span(*place, kind, begins, cycles, name, graph, source, stage=stage, call=number)
                for kind, begins, cycles in parts
                if cycles
            ]
            clocks.advance(place, work.cycles)
        if step.blocking:
            clocks.synchronise(step.barrier)

    def _finish_transfers(self, places: tuple[Placement, ...], waiter: Origin | None) -> None:
        """Note how much of these places' transfers the compute tiles hid before they had to wait."""
        for place in places if self._in_flight else ():
            for origin, start, end in self._in_flight.pop(place, ()):
                hidden = min(max(self._clocks.now(Placement(place.ipu)), start), end) - start
                self.overlaps.append(Overlap(place.ipu, origin, end - start, hidden, waiter))

    def _play_call(self, frame: Frame, position: int, held: Held, budget: float, depth: int) -> None:
        call = self._timing.call_sites[frame.function][position]
        inner = next(inner for inner in frame.inner[position] if inner.function is call.callee)
        held = held | {place: held[place] + level.nbytes for place, level in frame.levels[position].items()}
        duration, steps = self._timing.durations[call.callee], self._timing.steps[call.callee]
        self._clocks.synchronise(call.barrier)
        if not call.repeats:  # its memory counts all the same
            return
        affordable = int(budget / max(self._sizes[call.callee], 1) + 1e-6)
        shown = min(call.repeats, max(affordable, _FEWEST_ITERATIONS), _MOST_ITERATIONS)
        wanted = len(duration.places) > 1 or budget / shown + 1e-6 >= len(steps)
        opens_stage = self._stage is None and self._is_stage(call)
        if opens_stage:
            self._stage = graph_name(call.callee), self._calls[graph_name(call.callee)]
            self._calls[self._stage[0]] += 1
        played = 0
        while (
            wanted and played < min(shown, int(call.trips)) and depth < _MAX_DEPTH and self._played < _LIMIT
        ):
            self._play(inner, held, budget / shown, depth + 1)
            self._clocks.synchronise(duration.places if call.callee in self._timing.tested else ())
            played += 1
        if left := call.trips - played:
            self._fold(inner, call, left, held, frame.function.body[position].origin)
            if self._stage is None:
                self._skip_calls(call.callee, math.ceil(left))
        if opens_stage:
            self._stage = None

    def _is_stage(self, call: CallSite) -> bool:
        return call.repeats == 1 and len({p.ipu for p in self._timing.durations[call.callee].places}) == 1

    def _skip_calls(self, function: Function, count: int) -> None:
        """Count the calls of stages that so many runs of a folded function make."""
        runs = Counter({function: count})
        while runs:
            callers, runs = runs, Counter()
            for caller, times in callers.items():
                for call in self._timing.call_sites[caller].values():
                    if self._is_stage(call):
                        self._calls[graph_name(call.callee)] += times
                    else:
                        runs[call.callee] += times * call.repeats

    def _fold(self, frame: Frame, call: CallSite, left: int | Fraction, held: Held, origin: Origin) -> None:
        """Draw the runs of a call's callee that are left as one span on each of its places."""
        count = math.ceil(left)
        duration, totals = self._timing.durations[call.callee], self._totals[call.callee]
        name, graph, source = _folded_name(call, count), graph_name(call.callee), str(origin.source)
        stage, number = self._stage or (graph, None)
        iterations = count if call.repeats > 1 else 0
        starts = {place: self._clocks.now(place) for place in duration.places}
        self._clocks.apply(duration.repeated(left))
        for place, start in starts.items():
            self._in_flight.pop(place, None)
            if place in totals and (cycles := self._clocks.now(place) - start):
                kind = max(get_args(Activity), key=totals[place].__getitem__)
                span = Span(*place, kind, start, cycles, name, graph, source, True, stage, number, iterations)
                self._spans[place].append(span)
                self._samples[place].append((start, held[place] + frame.peaks.get(place, NOTHING).nbytes))


def _folded_name(call: CallSite, count: int) -> str:
    if call.repeats == 1:
        return graph_name(call.callee)
    more = "more " if count < call.repeats else ""
    return f"{count:,} {more}{'iteration' if count == 1 else 'iterations'} of {graph_name(call.callee)}"


def _cuts(spans: list[Span]) -> list[int]:
    """Where runs of spans begin. Half go to the edges of loops, the longest waits and changes of stage."""

    def importance(index: int) -> tuple[bool, int, bool]:
        before, after = spans[index - 1 : index + 1]
        wait = after.start - before.start - before.cycles
        is_loop = bool(before.iterations or after.iterations)
        return is_loop, wait, (before.stage, before.call) != (after.stage, after.call)

    half = _MAX_SPANS // 2
    edges = heapq.nlargest(half, (i for i in range(1, len(spans)) if any(importance(i))), key=importance)
    return sorted({*edges, *range(0, len(spans), math.ceil(len(spans) / half))})


def _thinned(spans: list[Span]) -> list[Span]:
    """At most `_MAX_SPANS`, by folding neighbours."""
    if len(spans) <= _MAX_SPANS:
        return spans
    thinned = []
    for first, last in itertools.pairwise([*_cuts(spans), len(spans)]):
        run = spans[first:last]
        longest = max(run, key=lambda span: span.cycles)
        start, end = run[0].start, run[-1].start + run[-1].cycles
        name = f"{longest.name} and {len(run) - 1} more"
        folded = dataclasses.replace(longest, start=start, cycles=end - start, name=name, folded=True)
        thinned.append(folded if len(run) > 1 else longest)
    return thinned
