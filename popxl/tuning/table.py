"""A search as text. All of it is built from `Text`, so that rich never reads a user's value as markup."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from rich.console import RenderableType, group
from rich.table import Table
from rich.text import Text

from popxl.model.results import MEMORY_ERROR
from popxl.report.wording import counted, duration, legible, percent, trips_sentence
from popxl.tuning.choices import Setting
from popxl.tuning.result import Trial, Tuning

_MOST_ROWS = 12
_STOPS = {"max_trials": " It stopped at max_trials.", "interrupted": " It was interrupted.", "": ""}


def _value(value: Any) -> str:
    is_counts = isinstance(value, tuple) and all(isinstance(n, int) for n in value)
    return (
        ",".join(map(str, value))
        if is_counts
        else legible(getattr(value, "__name__", None) or str(value), 40)
    )


def _arguments(setting: Setting) -> str:
    return ", ".join(f"{legible(name)}={legible(repr(value), 200)}" for name, value in setting.items())


def _speed(rate: float, has_samples: bool) -> str:
    if has_samples:
        return f"{rate:,.0f} samples/s" if rate >= 100 else f"{rate:.3g} samples/s"
    return f"{duration(1 / rate)} a run"


def _fullest(trial: Trial) -> str:
    assert trial.profile is not None
    ipu = max(trial.profile.ipus, key=lambda each: each.max_tile_bytes)
    return f"{percent(ipu.max_tile_bytes, trial.profile.chip.tile_bytes)} on IPU {ipu.index}"


def progress_line(number: int, setting: Setting, rate: float, has_samples: bool) -> str:
    """What a search shows during a trial."""
    best = f"best {_speed(rate, has_samples)}" if rate else "nothing fits yet"
    return f"Trial {number}, {best}: {' '.join(map(_value, setting.values()))}"


@group()
def summary(result: Tuning) -> Iterator[RenderableType]:
    """The winner, the best trials, and what the user must know to use it."""
    winner = result.winner
    speed, setting = _speed(winner.rate, result.has_samples), _arguments(winner.setting)
    if result.fits:
        yield Text(f"Best: {setting}. It is estimated at {speed}.{trips_sentence(result.profile)}", "bold")
    else:
        what = "Nothing fits with room to spare" if winner.fits else "Nothing that was tried fits"
        why = (
            f"it uses {' and '.join(result.profile.missing_dtypes)}"
            if result.profile.missing_dtypes
            else f"its fullest tile is at {_fullest(winner)}"
        )
        yield Text(f"{what}. The nearest miss is {setting}: {why}.", "bold red")
    tried = f"The search tried {len(result.trials):,} of {counted(result.settings, 'setting')}."
    yield Text(tried + _STOPS[result.stopped])
    yield Text()
    yield table(result)
    for note in notes(result):
        yield Text()
        yield Text(note)
    if winner.proportions:
        yield Text()
        yield Text(f"It needs these memory proportions, by IPU: {winner.proportions}.")
        yield Text("Set them with result.apply(build(**result.best)).")


def table(result: Tuning) -> Table:
    """The winner, and then the trials that fit, those that do not and those that failed, each by speed."""
    ranked = sorted(
        enumerate(result.trials, 1), key=lambda p: (p[1] is not result.winner, not p[1].fits, -p[1].rate)
    )
    more = len(ranked) - _MOST_ROWS
    grid = Table(box=None, pad_edge=False, caption_justify="left")
    grid.caption = f"and {more:,} more in `trials`" if more > 0 else None
    grid.add_column("Trial", justify="right")
    for name in result.winner.setting:
        grid.add_column(Text(legible(name)), overflow="fold")
    for heading in ("Samples/s" if result.has_samples else "Run", "Fullest tile"):
        grid.add_column(heading, justify="right", overflow="fold")
    grid.add_column("Verdict")
    for number, trial in ranked[:_MOST_ROWS]:
        figures = ["", "", "failed"]
        if trial.profile is not None:
            speed = _speed(trial.rate, result.has_samples).rsplit(" ", 1 if result.has_samples else 2)[0]
            is_just_over = trial.verdict == "marginal" and not trial.fits
            figures = [speed, _fullest(trial).split()[0], "just over" if is_just_over else trial.verdict]
        cells = [str(number), *map(_value, trial.setting.values()), *figures]
        grid.add_row(*map(Text, cells), style="bold" if trial is result.winner else None)
    return grid


def notes(result: Tuning) -> Iterator[str]:
    """Where the model's error had a say, and why trials failed."""
    winner, fitting = result.winner, [trial for trial in result.trials if trial.fits]
    fastest = max(fitting, key=lambda trial: trial.rate, default=winner)
    if result.fits and winner.verdict == "marginal":
        safe = max((t for t in fitting if t.verdict == "fits"), key=lambda trial: trial.rate, default=None)
        other = (
            ""
            if safe is None
            else f" Trial {_number(result, safe)} has room, at {percent(safe.rate, winner.rate)} of the speed."
        )
        yield (
            f"The best is marginal: its fullest tile, at {_fullest(winner)}, is within the model's error of "
            f"{MEMORY_ERROR:.0%}.{other} allow_marginal=False searches for the best that has room."
        )
    elif result.fits and fastest.rate > winner.rate:
        gain = percent(fastest.rate - winner.rate, winner.rate)
        yield f"Trial {_number(result, fastest)} is {gain} faster, but was passed over because it is marginal."
    elif not result.fits and winner.least_tile_bytes < max(ipu.max_tile_bytes for ipu in result.profile.ipus):
        least = percent(winner.least_tile_bytes, result.profile.chip.tile_bytes)
        yield f"With the lowest memory proportions, the nearest miss would still need {least} of a tile."
    if failed := [trial for trial in result.trials if trial.error is not None]:
        first = failed[0]
        message = legible(str(first.error).partition("\n")[0], 200)
        cause = f"Trial {_number(result, first)} raised {type(first.error).__name__}: {message}"
        yield f"{counted(len(failed), 'trial')} failed. {cause}"


def _number(result: Tuning, trial: Trial) -> int:
    return next(number for number, each in enumerate(result.trials, 1) if each is trial)
