"""Builds and estimates settings, and keeps what each has shown."""

from __future__ import annotations

import contextlib
import math
import numbers
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

from popxl import compiler
from popxl._base.collector import collector_paused
from popxl._ir import Ir
from popxl.editing.rewiring import set_default_proportions
from popxl.hardware.chips import Chip, default_chip
from popxl.model.analysis import analyse
from popxl.model.clocks import Timing
from popxl.model.code import CodeLoads
from popxl.model.layout import Layout, dtypes_of
from popxl.model.memory import Memory
from popxl.model.results import MEMORY_ERROR
from popxl.model.trips import TripCounts, Trips
from popxl.report.profile import Profile
from popxl.tuning.choices import Choices, Setting, Split
from popxl.tuning.phases import Phases
from popxl.tuning.proportions import Fitter, tile_bytes
from popxl.tuning.result import Trial, Tuning
from popxl.tuning.table import progress_line
from popxl.utils import Array

# A setting: for each choice, the counts of a Split or the position in a list. Values need not be hashable.
Key = tuple[Any, ...]

_NEAR = 1.01  # a setting with room to spare wins over a marginal one that is up to this much faster


@dataclass(frozen=True)
class Observation:
    """What a trial that was built tells the search. Memory is an IPU's fullest tile as a share of its limit.

    Attributes:
        trial: The trial.
        phases: Its run with the default proportions.
        memory: Its memory with those.
        least: Its memory with the lowest proportions, or NaN where they were not tried.
        slowdown: How much longer each IPU works with its fitted proportion, or NaN where none was fitted.
        scale: Samples per second are this over the cycles.
        is_usable: Whether its memory is within the limit.
    """

    trial: Trial
    phases: Phases
    memory: Array
    least: Array
    slowdown: Array
    scale: float
    is_usable: bool

    @property
    def need(self) -> float:
        """The memory of the fullest IPU, as far as it is known to shrink."""
        return float(np.fmin(self.memory, self.least).max())


class _LimitReached(Exception):
    pass


class Trials:
    """The trials of one search.

    Attributes:
        choices: What it chooses from.
        seen: What each setting has shown, or None if it failed.
        fits_proportions: Whether an IPU that overflows may still be made to fit.
        rate: The highest speed of a setting that may win, or 0.
    """

    def __init__(
        self,
        build: Callable[..., Ir],
        choices: Choices,
        samples: Callable[[Setting], float] | None,
        chip: Chip | None,
        limit: int,
        fits_proportions: bool,
        allows_marginal: bool,
        trips: TripCounts | None = None,
    ) -> None:
        Trips(trips)  # a bad count is no failed trial
        self._trips = trips
        self.choices, self.fits_proportions, self.rate = choices, fits_proportions, 0.0
        self.seen: dict[Key, Observation | None] = {}
        self._build, self._samples, self._chip, self._limit = build, samples, chip, limit
        self._room = 1 if allows_marginal else 1 - MEMORY_ERROR
        self._trials: list[Trial] = []
        self._show: Callable[[str], object] = lambda _: None

    def conduct(self, search: Callable[[Trials], None]) -> Tuning:
        """Run a search, with a line of progress if there is a terminal to show it."""
        console, stopped = Console(stderr=True), ""
        columns = SpinnerColumn(), TimeElapsedColumn(), TextColumn("{task.description}", markup=False)
        progress = Progress(*columns, console=console, transient=True, redirect_stdout=False)
        task = progress.add_task("")
        self._show = lambda text: progress.update(task, description=text)
        try:
            with progress if console.is_terminal or console.is_jupyter else contextlib.nullcontext():
                search(self)
        except _LimitReached:
            stopped = "max_trials"
        except KeyboardInterrupt:
            if not any(self.seen.values()):
                raise
            stopped = "interrupted"
        if (best := self.best()) is None:
            error = self._trials[0].error
            assert error is not None
            note = (
                f"Every one of the {len(self._trials)} trials failed. This is from {self._trials[0].setting}"
            )
            error.__notes__ = [*getattr(error, "__notes__", ()), note]  # Python 3.10 has no add_note
            raise error
        size = math.prod(c.size if isinstance(c, Split) else len(c) for c in self.choices.values())
        winner = self.seen[best]
        assert winner is not None
        has_samples = self._samples is not None
        fits = winner.is_usable and winner.trial.fits
        return Tuning(winner.trial, tuple(self._trials), fits, stopped, size, has_samples)

    def best(self) -> Key | None:
        """The setting that wins so far, or else the nearest miss, or None if all have failed."""
        built = self._contenders()

        def merit(key: Key) -> tuple[bool, float, float]:
            seen = built[key]
            if not seen.is_usable:
                return False, -seen.need, seen.trial.rate
            return True, seen.trial.rate * (_NEAR if seen.trial.verdict == "fits" else 1), 0

        return max(built, key=merit, default=None)

    def run(self, key: Key) -> None:
        """Try a setting."""
        if len(self._trials) == self._limit:
            raise _LimitReached
        pairs = zip(self.choices.items(), key, strict=True)
        setting = {name: part if isinstance(c, Split) else c[part] for (name, c), part in pairs}
        self._show(progress_line(len(self._trials) + 1, setting, self.rate, self._samples is not None))
        samples, seen = self._samples_of(setting), None
        try:
            with collector_paused():
                ir = self._build(**setting)
                if not isinstance(ir, Ir):
                    raise TypeError(f"build must return an Ir, not {type(ir).__name__}")
                seen = self._measure(ir, setting, samples)
            trial = seen.trial
        except Exception as error:
            traceback.clear_frames(error.__traceback__)  # they would keep the half-built program alive
            trial = Trial(setting, error=error)
        self._trials.append(trial)
        self.seen[key] = seen
        self.rate = max(
            (seen.trial.rate for seen in self._contenders().values() if seen.is_usable), default=0
        )

    def _contenders(self) -> dict[Key, Observation]:
        """A setting that uses a dtype that the chip lacks competes only if all do."""
        built = {key: seen for key, seen in self.seen.items() if seen}
        return {
            k: s for k, s in built.items() if s.trial.profile and not s.trial.profile.missing_dtypes
        } or built

    def _samples_of(self, setting: Setting) -> float:
        samples = 1 if self._samples is None else self._samples(dict(setting))
        if not isinstance(samples, numbers.Real) or not 0 <= float(samples) < math.inf:
            raise ValueError(f"samples must return a number from 0 up, but gave {samples!r} for {setting}")
        return float(samples)

    def _measure(self, ir: Ir, setting: Setting, samples: float) -> Observation:
        program = compiler.compile(ir)
        chip = self._chip or default_chip(dtypes_of(program))
        # An empty last IPU may be missing from the program.
        ipus = max([program.ipus, *(c.ipus for c in self.choices.values() if isinstance(c, Split))])
        memory = Memory(layout := Layout(program, ir, chip, Trips(self._trips)))
        phases, needs = Phases(Timing(layout, memory.code), ipus), tile_bytes(memory, ipus)
        limit = chip.tile_bytes if self._room == 1 else math.ceil(self._room * chip.tile_bytes) - 1
        scale, over = max(samples, 1e-9) * chip.clock_hz, np.flatnonzero(needs > limit).tolist()
        least, slowdown = np.full(ipus, np.nan), np.full(ipus, np.nan)
        proportions: dict[int, float] = {}
        # A lower proportion is never faster, so a setting that is too slow already is left as it is.
        if over and self.fits_proportions and scale / phases.cycles > self.rate:
            fitter = Fitter(program, ir, chip, ipus)
            least[over] = np.minimum(fitter.least(over), needs)[over]
            if (least[over] <= limit).all():
                proportions = fitter.fit(over, limit)
        if proportions:
            set_default_proportions(ir.graphs, proportions)
            layout = Layout(compiler.compile(ir), ir, chip, Trips(self._trips))
            loads = Phases(Timing(layout, CodeLoads(layout)), ipus).loads
            slowdown[over] = loads[over] / np.maximum(phases.loads[over], 1)
        profile = analyse(layout, Profile)
        is_usable = all(ipu.max_tile_bytes <= limit for ipu in profile.ipus)
        rate = samples * chip.clock_hz / max(profile.cycles, 1)
        trial = Trial(setting, profile, rate, proportions, int(np.fmin(needs, least).max()))
        return Observation(trial, phases, needs / limit, least / limit, slowdown, scale, is_usable)
