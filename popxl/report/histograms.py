"""The bars of the report's histograms by exponent."""

from __future__ import annotations

import bisect
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from popxl.compiler.exponents import HIGHEST, LOWEST, LOWEST_NORMAL
from popxl.report.ranges import COLUMNS, LineRange

__all__ = ["COLUMNS", "FIRST", "LIMITS", "MOST_ROWS", "WIDTH", "bars"]

FIRST, _LAST = -40, 24  # the bars at the ends also hold all that is beyond them
WIDTH, MOST_ROWS = _LAST + 1 - FIRST, 30

# The exponent at which each of float16's limits lies, with its value and its name.
LIMITS = (
    (LOWEST, "3e-8", "zero below"),
    (LOWEST_NORMAL, "6.1e-5", "least normal"),
    (HIGHEST + 1, "65504", "maximum"),
)

_ZONE_STARTS = (LOWEST, LOWEST_NORMAL, HIGHEST, HIGHEST + 1)
_ZONES = ("underflows", "subnormals", "normal", "near_max", "overflows")
_LEAST_HEIGHT = 6  # so that one overflow in a million shows


class Bar(NamedTuple):
    """One bar. Its height is out of 100."""

    position: int
    height: int
    zone: str
    tip: str


def bars(lines: Iterable[LineRange]) -> list[Bar]:
    """The histogram of these lines together."""
    counts = Counter[int]()
    for line in lines:
        for exponent, count in line.histogram.items():
            counts[min(max(exponent, FIRST), _LAST)] += count
    tallest, beyond = max(counts.values(), default=1), {FIRST: " and below", _LAST: " and above"}
    return [
        Bar(
            exponent - FIRST,
            max(_LEAST_HEIGHT, round(100 * count / tallest)),
            _ZONES[bisect.bisect_right(_ZONE_STARTS, exponent)],
            f"2^{exponent}{beyond.get(exponent, '')}: {count:,}",
        )
        for exponent, count in sorted(counts.items())
    ]
