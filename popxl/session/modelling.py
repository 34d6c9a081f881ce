"""A Session's use of the IPU model: the fit check when it is made, and a profile on request."""

from __future__ import annotations

from collections.abc import Callable, Hashable

from popxl import compiler
from popxl._ir import Ir
from popxl.compiler.counters import read_counters
from popxl.compiler.program import Program
from popxl.compiler.target import Executable
from popxl.hardware.chips import Chip, as_chip, default_chip
from popxl.model.fit import check_dtypes, check_fit, obviously_fits, uses_tiles
from popxl.model.layout import dtypes_of
from popxl.model.trips import TripCounts, Trips
from popxl.report.profile import Profile, profile_of
from popxl.session.exponent_counts import ExponentCounts
from popxl.utils import Array

_BEFORE_BACK_ENDS = ("prune", "forward_copies", "coalesce_copies")

# Told of each new Session before its fit check, which is how `popxl profile` sees them.
observers: list[Callable[[Modelled], None]] = []


class Modelled:
    """The snapshot that the model reads. `whole` was compiled with `options`, but for no back end."""

    def __init__(
        self,
        ir: Ir,
        whole: Program,
        options: compiler.CompilationOptions,
        chip: str | Chip | None,
        counts: ExponentCounts | None,
    ) -> None:
        self.counts = counts  # what its runs measure, for observers
        self.measured: dict[Hashable, Array] = {}  # the counters of its last run
        self._profile: Profile | None = None
        self._ir, self._chip = ir, None if chip is None else as_chip(chip)
        # A switch for isolating a fault must not change an estimate.
        self._program = whole if all(map(options.enables, _BEFORE_BACK_ENDS)) else compiler.compile(ir)
        for observer in observers:
            observer(self)

    def note_run(self, program: Program, executable: Executable) -> None:
        """Take the counts of the run that has just finished."""
        if program.counters:
            self.measured, self._profile = read_counters(program, executable), None

    @property
    def profile(self) -> Profile:
        """The estimate of one run, with the trips of the last."""
        profile = self._profile = self._profile or self.profile_on(None)
        return profile

    def profile_on(self, chip: Chip | None, trips: TripCounts | None = None) -> Profile:
        """The same for another chip, or other trips."""
        return profile_of(self._program, self._ir, chip or self._chip, Trips(trips, self.measured))

    def check(self, expanded: Program, memory: bool, only_warn: bool) -> None:
        """Refuse what the chip cannot run. `expanded` shows the buffers inside custom ops too."""
        chip = self._chip or default_chip(dtypes_of(self._program))
        check_dtypes(self._program, self._ir, chip)
        if memory and (uses_tiles(self._ir) or not obviously_fits(expanded, chip)):
            check_fit(self._program, self._ir, chip, only_warn)
