"""A clock for each set of tiles.

A step only takes the latest of some clocks and adds to them. So a whole function is a matrix in max-plus algebra,
which is worked out once, and a loop is a power of its body's matrix.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from popxl._ir import Placement
from popxl.compiler.program import Function
from popxl.model.code import CodeLoads
from popxl.model.layout import Layout
from popxl.model.steps import Step, StepBuilder
from popxl.model.trips import whole
from popxl.utils import Array


def _times(later: Array, earlier: Array) -> Array:
    product: Array = (later[:, :, None] + earlier).max(axis=1, initial=-np.inf)
    return product


def _identity(size: int) -> Array:
    return np.where(np.eye(size, dtype=bool), 0.0, -np.inf)


class Duration(NamedTuple):
    """Place i ends no sooner than `delays[i, j]` after place j began. Other places are left alone."""

    places: tuple[Placement, ...]
    delays: Array

    @property
    def cycles(self) -> float:
        """The duration if all begin together."""
        return float(self.delays.max(initial=0))

    def repeated(self, count: int | Fraction) -> Duration:
        """The duration of so many runs in a row, by squaring."""
        if isinstance(count, Fraction):  # of a while loop, whose places begin and end each trip together
            return Duration(
                self.places, np.full_like(self.delays, float(math.ceil(count * Fraction(self.cycles))))
            )
        if count == 1:
            return self
        total, power = _identity(len(self.places)), self.delays
        while count:
            if count % 2:
                total = _times(power, total)
            power, count = _times(power, power), count // 2
        return Duration(self.places, total)


class Clocks:
    """A row per place. With one column these are times, and with a column per place the delays of a Duration."""

    def __init__(self, places: Iterable[Placement], rows: Array) -> None:
        self._index, self.rows = {place: index for index, place in enumerate(places)}, rows

    def now(self, place: Placement) -> int:
        """A place's time."""
        return int(self.rows[self._index[place], 0])

    def synchronise(self, places: Iterable[Placement]) -> None:
        """Make places wait for the last of them."""
        if indices := [self._index[place] for place in places]:
            self.rows[indices] = self.rows[indices].max(axis=0)

    def advance(self, place: Placement, cycles: int) -> None:
        """Keep a place busy."""
        self.rows[self._index[place]] += float(cycles)

    def apply(self, duration: Duration) -> None:
        """Run a function."""
        indices = [self._index[place] for place in duration.places]
        self.rows[indices] = _times(duration.delays, self.rows[indices])


class CallSite(NamedTuple):
    """What a call, loop or conditional runs. A conditional takes its slower branch, after a barrier."""

    callee: Function
    trips: int | Fraction  # a while loop's are a mean
    barrier: tuple[Placement, ...]

    @property
    def repeats(self) -> int:
        """The trips as a whole number, for advice and for drawing."""
        return whole(self.trips) if isinstance(self.trips, Fraction) else self.trips


class Timing:
    """The steps and the duration of each function, and how often it runs.

    Attributes:
        tested: The trips of while loops. Each ends with all its places waiting for the condition.
    """

    def __init__(self, layout: Layout, code: CodeLoads) -> None:
        self.layout = layout
        self.steps: dict[Function, list[Step]] = {}
        self.call_sites: dict[Function, dict[int, CallSite]] = {}
        self.durations: dict[Function, Duration] = {}
        functions = layout.program.functions
        self.tested = {i.callees[0] for function in functions for i in function.body if i.kind.unbounded}
        for function in functions:
            steps = self.steps[function] = StepBuilder(function, layout, code).build()
            self.call_sites[function] = {
                s.position: self._call_site(function, s.position) for s in steps if s.is_call
            }
            self.durations[function] = self._duration(function)
        self.runs = Counter({layout.program.main: 1})
        for function in reversed(functions):
            for call in self.call_sites[function].values():
                self.runs[call.callee] += math.ceil(self.runs[function] * call.trips)
        self.cycles = int(self.durations[layout.program.main].cycles)

    def _call_site(self, function: Function, position: int) -> CallSite:
        instruction = function.body[position]
        callee = max(instruction.callees, key=lambda f: self.durations[f].cycles)
        barrier: dict[Placement, None] = {}
        if instruction.has_condition:
            barrier = {place: None for f in instruction.callees for place in self.durations[f].places}
            if (condition := instruction.operands[0].buffer).role != "constant":
                barrier[self.layout.placement[condition]] = None
        if instruction.kind.unbounded:
            return CallSite(callee, self.layout.trips.assume(instruction.attributes["loop"]), tuple(barrier))
        return CallSite(callee, instruction.most_trips, tuple(barrier))

    def _duration(self, function: Function) -> Duration:
        steps, calls = self.steps[function], self.call_sites[function]
        used = {work.place for step in steps for work in step.works}
        used.update(*{step.barrier for step in steps})
        used.update(*{call.barrier + self.durations[call.callee].places for call in calls.values()})
        places = tuple(sorted(used))
        clocks = Clocks(places, _identity(len(places)))
        for step in steps:
            if step.is_call:
                call = calls[step.position]
                clocks.synchronise(call.barrier)
                clocks.apply(self.durations[call.callee].repeated(call.trips))
            clocks.synchronise(step.barrier)
            for work in step.works:
                clocks.advance(work.place, work.cycles)
            if step.blocking:
                clocks.synchronise(step.barrier)
        clocks.synchronise(places if function in self.tested else ())
        return Duration(places, clocks.rows)
