"""How long a run would take if the IPUs had other amounts of work, under the schedule of one that was estimated."""

from __future__ import annotations

import math
from collections import Counter

import numpy as np

from popxl.compiler.program import Function
from popxl.model.clocks import Timing
from popxl.utils import Array


class Phases:
    """A run, cut wherever all IPUs wait for each other. Each phase lasts as long as its busiest IPU works.

    So a pipeline's ramps, an interleaved schedule and IPUs that take turns need no formula of their own.

    Attributes:
        loads: Each IPU's cycles of work in the whole run.
        cycles: The run's length.
    """

    def __init__(self, timing: Timing, ipus: int) -> None:
        self.cycles = max(timing.cycles, 1)
        counts = _Walk(timing, ipus).phases()
        self._work, self._counts = np.array(list(counts), float), np.array(list(counts.values()), float)
        self.loads: Array = self._counts @ self._work

    def predict(self, loads: Array) -> Array:
        """The cycles for each row of loads. What was not work, such as the transfers, stays as it was."""
        shapes = self._work / np.maximum(self.loads, 1)
        shapes[:, self.loads == 0] = shapes.mean(axis=1, keepdims=True)
        cycles = np.full(len(loads), self.cycles - self._counts @ self._work.max(axis=1))
        for count, shape in zip(self._counts, shapes, strict=True):
            cycles += count * (loads * shape).max(axis=1)
        found: Array = np.maximum(cycles, 1)
        return found


class _Walk:
    def __init__(self, timing: Timing, ipus: int) -> None:
        self._timing, self._ipus = timing, ipus
        self._open, self._counts = np.zeros(ipus), Counter[tuple[float, ...]]()
        self._totals: dict[Function, Array] = {}  # of the functions in which no IPU waits for another
        for function in timing.layout.program.functions:
            steps, calls = timing.steps[function], timing.call_sites[function].values()
            if all(call.callee in self._totals for call in calls) and not any(
                len({place.ipu for place in step.barrier}) > 1 for step in steps
            ):
                self._follow(function, 1)
                self._totals[function], self._open = self._open, np.zeros(ipus)

    def phases(self) -> Counter[tuple[float, ...]]:
        """How often each phase comes, by its work on each IPU."""
        self._follow(self._timing.layout.program.main, 1)
        self._close(1)
        return self._counts

    def _close(self, times: int) -> None:
        self._counts[tuple(self._open)] += times
        self._open = np.zeros(self._ipus)

    def _follow(self, function: Function, times: int) -> None:
        for step in self._timing.steps[function]:
            if step.is_call:
                callee, repeats, _ = self._timing.call_sites[function][step.position]
                if callee in self._totals:
                    self._open += float(repeats) * self._totals[callee]
                else:  # only the first iteration shares a phase with what came before the loop
                    for count in filter(None, (min(repeats, 1), max(repeats - 1, 0))):
                        self._follow(callee, math.ceil(times * count))
            elif len({place.ipu for place in step.barrier}) > 1:
                self._close(times)
            else:
                for work in step.works:
                    self._open[work.place.ipu] += work.cycles * (work.place.tile_set == "compute")
