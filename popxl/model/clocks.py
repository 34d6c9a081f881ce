"""A clock for each set of tiles.

A step only takes the latest of some clocks and adds to them. So a whole function is a matrix in max-plus algebra,
which is worked out once, and a loop is a power of its body's matrix.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from popxl._ir import Placement
from popxl.compiler.program import Function
from popxl.model.code import CodeLoads
from popxl.model.layout import Layout
from popxl.model.steps import Step, steps_of
from popxl.utils import Array


def _times(later: Array, earlier: Array) -> Array:
    product: Array = (later[:, :, None] + earlier).max(axis=1, initial=-np.inf)
    return product


def _identity(size: int) -> Array:
    return np.where(np.eye(size, dtype=bool), 0.0, -np.inf)


class Effect(NamedTuple):
    """Place i ends no sooner than `delays[i, j]` after place j began. Other places are left alone."""

    places: tuple[Placement, ...]
    delays: Array

    @property
    def cycles(self) -> float:
        """The duration if all begin together."""
        return float(self.delays.max(initial=0))

    def repeated(self, count: int) -> Effect:
        """The effect of so many runs in a row, by squaring."""
        if count == 1:
            return self
        total, power = _identity(len(self.places)), self.delays
        while count:
            if count % 2:
                total = _times(power, total)
            power, count = _times(power, power), count // 2
        return Effect(self.places, total)


class Clocks:
    """A row per place. With one column these are times, and with a column per place the delays of an Effect."""

    def __init__(self, places: Iterable[Placement], rows: Array) -> None:
        self._index, self.rows = {place: index for index, place in enumerate(places)}, rows

    def now(self, place: Placement) -> int:
        """A place's time."""
        return int(self.rows[self._index[place], 0])

    def meet(self, places: Iterable[Placement]) -> None:
        """Make places wait for the last of them."""
        if indices := [self._index[place] for place in places]:
            self.rows[indices] = self.rows[indices].max(axis=0)

    def advance(self, place: Placement, cycles: int) -> None:
        """Keep a place busy."""
        self.rows[self._index[place]] += float(cycles)

    def apply(self, effect: Effect) -> None:
        """Run a function."""
        indices = [self._index[place] for place in effect.places]
        self.rows[indices] = _times(effect.delays, self.rows[indices])


class Site(NamedTuple):
    """What a call, loop or conditional runs. A conditional takes its slower branch, once all its places meet."""

    callee: Function
    repeats: int
    meet: tuple[Placement, ...]


class Timing:
    """The steps and the effect of each function, and how often it runs."""

    def __init__(self, layout: Layout, code: CodeLoads) -> None:
        self.layout = layout
        self.steps: dict[Function, list[Step]] = {}
        self.sites: dict[Function, dict[int, Site]] = {}
        self.effects: dict[Function, Effect] = {}
        functions = layout.program.functions
        for function in functions:
            steps = self.steps[function] = steps_of(function, layout, code)
            self.sites[function] = {s.position: self._site(function, s.position) for s in steps if s.is_site}
            self.effects[function] = self._effect(function)
        self.runs = Counter({layout.program.main: 1})
        for function in reversed(functions):
            for site in self.sites[function].values():
                self.runs[site.callee] += self.runs[function] * site.repeats
        self.cycles = int(self.effects[layout.program.main].cycles)

    def _site(self, function: Function, position: int) -> Site:
        instruction = function.body[position]
        callee = max(instruction.callees, key=lambda f: self.effects[f].cycles)
        meet: dict[Placement, None] = {}
        if len(instruction.callees) > 1:
            meet = {place: None for f in instruction.callees for place in self.effects[f].places}
            if home := self.layout.functions[function].homes.get(instruction.operands[0].buffer):
                meet[home] = None
        return Site(callee, instruction.attributes.get("count", 1), tuple(meet))

    def _effect(self, function: Function) -> Effect:
        steps, sites = self.steps[function], self.sites[function]
        used = {work.place for step in steps for work in step.works}
        used.update(*{step.meet for step in steps})
        used.update(*{site.meet + self.effects[site.callee].places for site in sites.values()})
        places = tuple(sorted(used))
        clocks = Clocks(places, _identity(len(places)))
        for step in steps:
            if step.is_site:
                site = sites[step.position]
                clocks.meet(site.meet)
                clocks.apply(self.effects[site.callee].repeated(site.repeats))
            clocks.meet(step.meet)
            for work in step.works:
                clocks.advance(work.place, work.cycles)
            if step.holds:
                clocks.meet(step.meet)
        return Effect(places, clocks.rows)
