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
from popxl.report.ranges import Ranges

if TYPE_CHECKING:
    from rich.console import RenderableType


class Profile(ProfileData):
    """The memory and cycles of one run, from `popxl.estimate` or `Session.profile`. Only `ranges` is measured.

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

    def summary(self) -> str:
        """The time, each IPU's memory, the costliest lines and the findings. `rich.print(profile)` adds colour."""
        from popxl.report.terminal import summary_text

        return summary_text(self)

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
        from popxl.report.page import embedded

        return embedded(self, self.ranges)


@collector_paused()
def profile_of(program: Program, ir: Ir, chip: Chip | None) -> Profile:
    """The estimate of a Program whose ops are whole."""
    from popxl.model.analysis import analyse  # most programs never ask, so `import popxl` leaves it out

    return analyse(Layout(program, ir, chip or default_chip(dtypes_of(program))), Profile)


def estimate(ir: Ir, chip: str | Chip | None = None) -> Profile:
    """What one run of a program would need on IPUs. It runs nothing, and reads no variable's data.

    A program that does not fit is no error here: see the Profile's `fits` and `findings`.

    Args:
        ir: The program.
        chip: `"gc200"`, `"bow"`, `"c600"` or a `Chip`. The default is the first, or the last for float8.
    """
    if not isinstance(ir, Ir):
        raise TypeError(f"estimate needs an Ir, not {type(ir).__name__}")
    named = None if chip is None else as_chip(chip)
    return profile_of(compiler.compile(ir), ir, named)
