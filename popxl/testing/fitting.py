"""Checks that a program fits a chip with room to spare."""

from __future__ import annotations

import numbers

from popxl._ir import Ir
from popxl._ir.display.listing import printable
from popxl.errors import UnsupportedOpError
from popxl.model import Chip, IpuProfile
from popxl.model.results import format_bytes
from popxl.report.profile import Profile, estimate

_LISTED = 5


def _overshoot(ipu: IpuProfile, chip: Chip, margin: float) -> str:
    allowed, allowed_in_all = chip.tile_bytes * (1 - margin), ipu.capacity_bytes * (1 - margin)
    in_all = ipu.peak_bytes > allowed_in_all
    over = format_bytes(ipu.peak_bytes - allowed_in_all if in_all else ipu.max_tile_bytes - allowed)
    lines = [
        f"IPU {ipu.index} is over by {over}{'' if in_all else ' on its fullest tile'}. It needs "
        f"{format_bytes(ipu.peak_bytes)} and may use {format_bytes(allowed_in_all)}; its fullest tile needs "
        f"{format_bytes(ipu.max_tile_bytes)} and may use {format_bytes(allowed)}. The largest at its peak are:"
    ]
    for t in ipu.live_at_peak[:_LISTED]:
        spec, source = t.spec and f": {t.spec}", t.source and f", made at {t.source}"
        lines.append(f"  {format_bytes(t.nbytes):>10}  {printable(t.name)}{spec} ({t.kind}{source})")
    return "\n".join(lines)


def assert_fits(ir: Ir, margin: float = 0.0, *, chip: str | Chip | None = None) -> Profile:
    """Raise AssertionError unless the IPU model expects a program to fit, and return the estimate. It runs nothing.

    A program that uses a dtype that the chip lacks, such as bfloat16, does not fit.

    Args:
        ir: The program.
        margin: The share of memory that must stay free on every tile of every IPU, such as 0.1 for a tenth.
        chip: As in `popxl.estimate`.
    """
    __tracebackhide__ = True
    if not isinstance(ir, Ir):
        raise TypeError(f"assert_fits needs an Ir, not {type(ir).__name__}")
    if isinstance(margin, bool) or not isinstance(margin, numbers.Real):
        raise TypeError(f"margin must be a number, not {margin!r}")
    if not 0 <= margin < 1:
        raise ValueError(f"margin is the share of memory to keep free, from 0 to below 1, not {margin}")
    if not ir.main_graph.ops:
        raise ValueError("the Ir's main graph has no ops, so there is nothing to fit")
    try:
        profile = estimate(ir, chip)
    except UnsupportedOpError as error:
        raise AssertionError(f"the program cannot run on the chip: {error}") from None
    allowed = profile.chip.tile_bytes * (1 - margin)
    faults = [finding.message for finding in profile.findings if finding.topic == "dtype"]
    faults += [_overshoot(ipu, profile.chip, margin) for ipu in profile.ipus if ipu.max_tile_bytes > allowed]
    if faults:
        room = f" with {100 * margin:g}% of its memory free" if margin else ""
        raise AssertionError("\n".join([f"the program does not fit the {profile.chip.name}{room}.", *faults]))
    return profile
