"""What a search returns."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from popxl._ir import Ir
from popxl.editing.rewiring import set_default_proportions
from popxl.report.profile import Profile
from popxl.tuning.choices import Setting

if TYPE_CHECKING:
    from rich.console import RenderableType


@dataclass(frozen=True)
class Trial:
    """One setting that a search has built.

    Attributes:
        setting: The arguments of `build`.
        profile: Its estimate, with `proportions`. None if it failed.
        rate: Its samples per second or, without `samples`, its runs per second.
        proportions: The memory proportion of each IPU that needed a lower one.
        least_tile_bytes: The least that its fullest tile is known to need, with lower proportions if they were tried.
        error: What was raised, if it failed.
    """

    setting: Setting
    profile: Profile | None = field(default=None, repr=False)
    rate: float = 0.0
    proportions: dict[int, float] = field(default_factory=dict)
    least_tile_bytes: int = 0
    error: Exception | None = None

    @property
    def fits(self) -> bool:
        """Whether it was built, and is estimated to fit."""
        return self.profile is not None and self.profile.fits

    @property
    def verdict(self) -> str:
        """The profile's, or `"failed"`."""
        return "failed" if self.profile is None else self.profile.verdict


@dataclass(frozen=True, repr=False)
class Tuning:
    """The result of `popxl.tune`. It prints as a table.

    Attributes:
        winner: The trial of the best setting or, if nothing fits, of the nearest miss.
        trials: All of them, in the order that they were made.
        fits: Whether a setting that fits was found.
        stopped: `"max_trials"` or `"interrupted"` if the search was cut short, and otherwise `""`.
        settings: How many settings there are.
        has_samples: Whether rates count samples, and not runs.
    """

    winner: Trial
    trials: tuple[Trial, ...]
    fits: bool
    stopped: str
    settings: int
    has_samples: bool

    @property
    def best(self) -> Setting:
        """The winner's arguments for `build`."""
        return dict(self.winner.setting)

    @property
    def profile(self) -> Profile:
        """The winner's estimate, which is that of `apply(build(**best))`."""
        assert self.winner.profile is not None
        return self.winner.profile

    @property
    def proportions(self) -> dict[int, float]:
        """The winner's memory proportion for each IPU that needs a lower one."""
        return dict(self.winner.proportions)

    def apply(self, ir: Ir) -> Ir:
        """Give `proportions` to those ops of a program that have none of their own, and return the program."""
        if not isinstance(ir, Ir):
            raise TypeError(f"apply needs the Ir that build(**best) returns, not {type(ir).__name__}")
        set_default_proportions(ir.graphs, self.proportions)
        return ir

    def __repr__(self) -> str:
        from popxl.report.terminal import plain_text

        return plain_text(self.__rich__())

    def __rich__(self) -> RenderableType:
        from popxl.tuning.table import summary

        return summary(self)
