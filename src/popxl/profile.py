"""Estimates of what a program would need on IPUs."""

from __future__ import annotations

from popxl import compiler
from popxl.collector import collector_paused
from popxl.compiler.program import Program
from popxl.ir import Ir
from popxl.model.chips import Chip, as_chip, default_chip
from popxl.model.layout import Layout, dtypes_of
from popxl.model.results import ProfileData
from popxl.source import names_user_line


class Profile(ProfileData):
    """The memory and cycles of one run, from `popxl.estimate` or `Session.profile`. Nothing in it is measured."""


@collector_paused()
def profile_of(program: Program, ir: Ir, chip: Chip | None) -> Profile:
    """The estimate of a Program whose ops are whole."""
    from popxl.model.analysis import analyse  # most programs never ask, so `import popxl` leaves it out

    return analyse(Layout(program, ir, chip or default_chip(dtypes_of(program))), Profile)


@names_user_line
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
