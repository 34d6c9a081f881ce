"""Where a tensor is kept."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, TypeAlias

from popxl.extending import as_int


@dataclass(frozen=True, kw_only=True)
class Location:
    """Where a tensor waits between its uses. That changes memory and time, but not what is computed.

    Attributes:
        off_chip: In a remote buffer.
        sharded: Each of the replicas that share the value keeps a part of it.
        shard_over: Into how many parts at most it is cut. The default is one for each of those replicas.
        load_on_io_tiles: A tensor that is off the chip comes and goes through the IO tiles.
        store_on_io_tiles: A tensor that is on the chip is kept on the IO tiles.
        min_elements_off_chip: A smaller tensor stays on the chip.
        min_elements_sharded: A smaller tensor stays whole.
    """

    off_chip: bool = False
    sharded: bool = False
    shard_over: int | None = None
    load_on_io_tiles: bool = False
    store_on_io_tiles: bool = False
    min_elements_off_chip: int = 0
    min_elements_sharded: int = 0

    def __post_init__(self) -> None:
        for name in ("min_elements_off_chip", "min_elements_sharded"):
            as_int(getattr(self, name), name)
        if self.shard_over is not None and as_int(self.shard_over, "shard_over") < 1:
            raise ValueError(f"shard_over must be at least 1, not {self.shard_over}")


Offload: TypeAlias = Location | Literal["remote", "sharded"] | None

_NAMED = {
    None: Location(),
    "remote": Location(off_chip=True),
    "sharded": Location(off_chip=True, sharded=True),
}


def checked_offload(offload: object) -> Location:
    """The location that an optimiser's `offload` stands for."""
    if isinstance(offload, Location):
        return offload
    if isinstance(offload, str | None) and offload in _NAMED:
        return _NAMED[offload]
    error = ValueError if isinstance(offload, str) else TypeError
    raise error(f'offload must be "remote", "sharded", a Location or None, not {offload!r}')
