"""The tiles of an IPU as a grid, shaded by memory or by cycles."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

from popxl.model.results import ComputeSet, IpuProfile, ProfileData, format_bytes

COLUMNS = 46  # so that 1,472 tiles fill 32 rows

_COUNTS = {
    None: "",
    "run": "the last run",
    "argument": "the argument",
    "default": "the default",
}


class TileMap(NamedTuple):
    """One figure of each tile of an IPU."""

    ipu: int
    is_memory: bool
    values: tuple[int, ...]
    limit: float  # beyond which a tile is overfull

    @property
    def title(self) -> str:
        """What is shown."""
        return f"IPU {self.ipu}: {'peak memory' if self.is_memory else 'busy cycles'}"

    def text(self, value: float) -> str:
        """A value with its unit."""
        return format_bytes(value) if self.is_memory else f"{round(value):,} cycles"

    @property
    def caption(self) -> str:
        """The extreme and the mean."""
        most = max(self.values)
        mean = self.text(sum(self.values) / len(self.values)).removesuffix(" cycles")
        return f"tile {self.values.index(most)} has {self.text(most)}, mean {mean}"

    def shades(self, steps: int) -> list[int]:
        """For each tile, from 0 for nothing to `steps` for the most."""
        most = max(self.values) or 1
        return [math.ceil(steps * value / most) for value in self.values]


def tile_maps(profile: ProfileData, ipu: IpuProfile) -> Iterator[TileMap]:
    """An IPU's two maps. A program that does not use `popxl.tiles` has none."""
    if ipu.tile_bytes and ipu.tile_cycles:
        yield TileMap(ipu.index, True, ipu.tile_bytes, profile.chip.tile_bytes)
        yield TileMap(ipu.index, False, ipu.tile_cycles, math.inf)


def counts_from(compute_set: ComputeSet) -> str:
    """Where the counts of a kernel's loops and branches came from."""
    return _COUNTS[compute_set.basis]
