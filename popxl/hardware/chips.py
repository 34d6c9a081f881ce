"""The chips that the model knows, as data."""

from __future__ import annotations

import dataclasses
import math
import numbers
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from popxl import dtypes
from popxl.dtype_sets import FLOAT8

# The advice wherever a program for IPUs uses bfloat16, which none of them has.
BFLOAT16_ADVICE = (
    "Make the weights and inputs float16 or float32 before they enter the program, "
    "for a PyTorch model with model.half() or model.float()"
)


@dataclass(frozen=True, kw_only=True)
class Chip:
    """One kind of IPU and its links. The defaults describe a GC200, and rates are per direction.

    Start from `Chip.named("bow")` and `replace` what you know better.

    Attributes:
        name: What reports call it.
        tiles: Tiles per IPU.
        tile_bytes: Memory per tile.
        clock_hz: The tile clock.
        float8: Whether it computes on float8.
        exchange_bytes_per_cycle: What a tile can receive from other tiles.
        sync_cycles: One synchronisation of an IPU's tiles.
        link_bytes_per_second: The usable rate between neighbouring IPUs.
        link_latency_seconds: The delay to a neighbouring IPU.
        hop_latency_seconds: The delay that each further hop adds.
        ipus_per_rack: The most IPUs that IPU-Links join.
        gateway_bytes_per_second: An IPU's share of the links between racks.
        host_bytes_per_second: The rate between the host and one IPU.
        host_latency_seconds: The delay of one exchange with the host.
        ipus_per_machine: How many IPUs share a host link.
        machine_bytes_per_second: The rate of that shared link.
        remote_bytes_per_second: The rate between an IPU and its remote buffers.
        remote_latency_seconds: The delay of one exchange with them.
    """

    name: str = "gc200"
    tiles: int = 1472
    tile_bytes: int = 624 * 1024
    clock_hz: float = 1.33e9
    float8: bool = False
    exchange_bytes_per_cycle: float = 4
    sync_cycles: float = 90
    link_bytes_per_second: float = 2 * 16e9 * 0.85
    link_latency_seconds: float = 0.524e-6
    hop_latency_seconds: float = 0.16e-6
    ipus_per_rack: int = 64
    gateway_bytes_per_second: float = 6.25e9
    host_bytes_per_second: float = 8e9
    host_latency_seconds: float = 8.81e-6
    ipus_per_machine: int = 4
    machine_bytes_per_second: float = 12.5e9
    remote_bytes_per_second: float = 5.3e9
    remote_latency_seconds: float = 8.81e-6

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = _checked(field.name, str(field.type), getattr(self, field.name))
            object.__setattr__(self, field.name, value)

    @staticmethod
    def named(name: str) -> Chip:
        """The chip `"gc200"`, `"bow"` or `"c600"`."""
        if not isinstance(name, str):
            raise TypeError(f"a chip is a name or a popxl.Chip, not {name!r}")
        if name.lower() not in CHIPS:
            raise ValueError(f"there is no chip {name!r}: the chips are {', '.join(CHIPS)}")
        return CHIPS[name.lower()]

    def replace(self, **changes: Any) -> Chip:
        """A copy with some fields changed."""
        names = [field.name for field in dataclasses.fields(self)]
        if unknown := changes.keys() - names:
            raise TypeError(f"a Chip has no {', '.join(sorted(unknown))}: its fields are {', '.join(names)}")
        return dataclasses.replace(self, **changes)

    @property
    def memory_bytes(self) -> int:
        """The memory of one IPU."""
        return self.tiles * self.tile_bytes


def _checked(name: str, annotation: str, value: Any) -> Any:
    """A field's value as a plain Python one."""
    accepted = {"str": str, "bool": bool, "int": numbers.Integral, "float": numbers.Real}[annotation]
    if not isinstance(value, accepted):
        raise TypeError(f"a Chip's {name} must be of type {annotation}, not {value!r}")
    if annotation in ("str", "bool"):
        return value
    number: Any = value
    may_be_zero = name == "sync_cycles" or name.endswith("latency_seconds")
    if not math.isfinite(number) or number < 0 or (number == 0 and not may_be_zero):
        bound = "zero or more" if may_be_zero else "positive"
        raise ValueError(f"a Chip's {name} must be finite and {bound}, not {value}")
    return int(number) if annotation == "int" else float(number)


CHIPS = {
    "gc200": Chip(),
    "bow": Chip(name="bow", clock_hz=1.85e9),
    # A PCIe card with a host link of its own. It has no Streaming Memory, so remote buffers are on the host.
    "c600": Chip(
        name="c600",
        clock_hz=1.5e9,
        float8=True,
        ipus_per_rack=8,
        ipus_per_machine=1,
        remote_bytes_per_second=8e9,
    ),
}


def as_chip(chip: str | Chip) -> Chip:
    """The chip that a name stands for, or the chip itself."""
    return chip if isinstance(chip, Chip) else Chip.named(chip)


def default_chip(types: Iterable[dtypes.dtype]) -> Chip:
    """The chip for a program of these types, if none is named."""
    return CHIPS["gc200" if FLOAT8.isdisjoint(types) else "c600"]
