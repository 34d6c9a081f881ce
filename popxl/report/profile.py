"""Estimates of what a program would need on IPUs."""

from __future__ import annotations

import copy
import json
import os
from typing import TYPE_CHECKING, Any

from popxl import compiler
from popxl._base.collector import collector_paused
from popxl._base.durable import replace_file
from popxl._ir import Ir
from popxl.compiler.program import Program
from popxl.hardware.chips import Chip, as_chip, default_chip
from popxl.model.layout import Layout, dtypes_of
from popxl.model.results import ProfileData
from popxl.model.trips import TripCounts, Trips
from popxl.report.comparison import Comparison
from popxl.report.ranges import Ranges
from popxl.report.wording import headline

if TYPE_CHECKING:
    from rich.console import RenderableType


class Profile(ProfileData):
    """The memory and cycles of one run, from `popxl.estimate` or `Session.profile`.

    Attributes:
        ranges: How the float16 values of the Session's last run sat in that type's range, if it measures them.
    """

    ranges: Ranges | None = None

    # Each method imports its own part of `report`, so that `import popxl` loads neither rich nor Jinja.

    def with_ranges(self, ranges: Ranges | None) -> Profile:
        """The same estimate, with these measurements."""
        if ranges is self.ranges:
            return self
        profile = copy.copy(self)
        vars(profile)["ranges"] = ranges
        return profile

    def to_dict(self) -> dict[str, Any]:
        """Everything, as the dicts, lists, strings and numbers that `json.dump` takes."""
        return super().to_dict() | ({"ranges": self.ranges.to_dict()} if self.ranges else {})

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write `to_dict()` as JSON, for `load` and `popxl diff`. It quotes the program's source lines."""
        replace_file(path, json.dumps(self.to_dict(), separators=(",", ":")))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Profile:
        """The profile in a file from `save` or `popxl profile --json`. Any other contents are a ValueError."""
        from popxl.report.loading import read

        profile, ranges = read(path, cls)
        return profile.with_ranges(ranges)

    def compare(self, other: Profile, labels: tuple[str, str] = ("Before", "After")) -> Comparison:
        """What changed from this profile to the other, which may have other IPUs. `labels` name the two."""
        if not isinstance(other, ProfileData):
            raise TypeError(
                f"compare needs a Profile, not {type(other).__name__}: popxl.estimate and Profile.load give one"
            )
        if isinstance(labels, str) or len(labels) != 2:
            raise ValueError(f"labels must be a name for each of the two profiles, not {labels!r}")
        return Comparison(self, other, (str(labels[0]), str(labels[1])))

    def summary(self) -> str:
        """The time, each IPU's memory, the costliest lines and the findings. `rich.print(profile)` adds colour."""
        from popxl.report.terminal import plain_text

        return plain_text(self.__rich__())

    def save_html(self, path: str | os.PathLike[str], title: str | None = None) -> None:
        """Write the report, as one file that needs no network. It quotes the program's source lines."""
        from popxl.report.page import page

        replace_file(path, page(self, title, self.ranges))

    def save_trace(self, path: str | os.PathLike[str]) -> None:
        """Write the timeline and the memory over time as Trace Event JSON, which Perfetto opens."""
        from popxl.report.trace import trace

        replace_file(path, json.dumps(trace(self), separators=(",", ":")))

    def __str__(self) -> str:
        return self.summary()

    def __rich__(self) -> RenderableType:
        from popxl.report.terminal import summary

        return summary(self)

    def _repr_html_(self) -> str:
        from popxl.report.page import embedded, page

        return embedded(headline(self), page(self, None, self.ranges))


@collector_paused()
def profile_of(program: Program, ir: Ir, chip: Chip | None, trips: Trips | None = None) -> Profile:
    """The estimate of a Program whose ops are whole."""
    from popxl.model.analysis import analyse  # most programs never ask, so `import popxl` leaves it out

    return analyse(Layout(program, ir, chip or default_chip(dtypes_of(program)), trips), Profile)


def estimate(ir: Ir, chip: str | Chip | None = None, *, trips: TripCounts | None = None) -> Profile:
    """What one run of a program would need on IPUs. It runs nothing, and reads no variable's data.

    A program that does not fit is no error here: see the Profile's `fits` and `findings`.

    Args:
        ir: The program.
        chip: `"gc200"`, `"bow"`, `"c600"` or a `Chip`. The default is the first, or the last for float8.
        trips: How many trips each `while_loop` makes: one number for all, or a dict whose keys are body graphs,
            their ids or the loops' `file:line`. Any other loop counts as one trip. The Profile's `loops` lists them.
    """
    if not isinstance(ir, Ir):
        raise TypeError(f"estimate needs an Ir, not {type(ir).__name__}")
    named = None if chip is None else as_chip(chip)
    return profile_of(compiler.compile(ir), ir, named, Trips(trips))
