"""Searches the settings of a program for the fastest that fits, with the IPU model as its only judge."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from popxl._base.arguments import as_int
from popxl._ir import Ir
from popxl.hardware.chips import Chip, as_chip
from popxl.model.trips import TripCounts
from popxl.tuning.choices import Setting, Split, checked_choices
from popxl.tuning.result import Trial, Tuning

__all__ = ["Split", "Trial", "Tuning", "tune"]


def tune(
    build: Callable[..., Ir],
    choices: Mapping[str, Iterable[Any] | Split],
    samples: Callable[[Setting], float] | None = None,
    *,
    chip: str | Chip | None = None,
    max_trials: int = 200,
    fit_proportions: bool = True,
    allow_marginal: bool = True,
    trips: TripCounts | None = None,
) -> Tuning:
    """Find the fastest setting of a program that fits on IPUs. It runs nothing, and reads no variable's data.

    Each trial builds and estimates one setting, and teaches the search what the others would need, so it tries few.
    The same arguments give the same trials. Ctrl-C ends the search, and returns what it has found.

    Args:
        build: Takes a setting as keyword arguments, and returns a new Ir. If it raises, that trial has failed.
        choices: For each argument, a list of values or a `Split`. The search starts from the first of each list
            and the even split.
        samples: Gives the work in one run of a setting, so that batch sizes compare. Without it, the shortest run wins.
        chip: As for `popxl.estimate`.
        max_trials: The most settings to build.
        fit_proportions: Whether to lower the memory proportion on each IPU that would overflow.
        allow_marginal: Whether a setting may win if it fits, but within the model's error of the limit.
        trips: As for `popxl.estimate`. Each trial has graphs of its own, so name a loop by its body's id or its line.

    Returns:
        The best setting, its profile and the trials. If nothing fits, those of the nearest miss.

    Raises:
        Exception: What `build` raised first, if it raised in every trial.
    """
    from popxl.tuning.search import search  # `import popxl` leaves out the model's analysis, and rich
    from popxl.tuning.trials import Trials

    if not callable(build):
        raise TypeError(f"build must be a function that returns an Ir, not {type(build).__name__}")
    if samples is not None and not callable(samples):
        raise TypeError(
            f"samples must be a function of the setting, as in `lambda s: s['batch']`, not {samples!r}"
        )
    if as_int(max_trials, "max_trials") < 1:
        raise ValueError(f"max_trials must be at least 1, not {max_trials}")
    checked, named = checked_choices(choices), None if chip is None else as_chip(chip)
    trials = Trials(build, checked, samples, named, max_trials, fit_proportions, allow_marginal, trips)
    return trials.conduct(search)
