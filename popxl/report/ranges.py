"""How the float16 values of a run sit in that type's range."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from popxl._base.source import SourceLine
from popxl.compiler.exponents import HIGHEST, LOWEST, LOWEST_NORMAL
from popxl.report.wording import counted, legible, percent

_MOST_ROWS = 10

# A suggested scale keeps the gradients below 2 to this power, so that they can grow four times before overflowing.
_CEILING = 14

# Each count that the tables show, with its heading.
COLUMNS = {
    "underflows": "To zero",
    "subnormals": "Subnormal",
    "near_max": "Near max",
    "overflows": "Overflow",
    "non_finite": "Inf/NaN",
}


@dataclass(frozen=True)
class LineRange:
    """The float16 results of one kind of op on one line, over all executions and replicas, before they were rounded.

    Attributes:
        source: The user's line. A gradient has that of its forward op.
        op: The kind of op.
        is_gradient: Whether the values grow with the loss scale.
        zeros: How many were exactly zero.
        non_finite: How many were infinite or NaN even in float32, as when an operand was.
        histogram: For each exponent `e`, how many of the rest had a magnitude from `2**e` up to `2**(e + 1)`.
    """

    source: SourceLine
    op: str
    is_gradient: bool
    zeros: int
    non_finite: int
    histogram: Mapping[int, int] = field(repr=False)

    @property
    def elements(self) -> int:
        """How many values there were."""
        return self.zeros + self.nonzero

    @property
    def nonzero(self) -> int:
        """How many were not exactly zero. The tables give shares of this."""
        return self.non_finite + sum(self.histogram.values())

    @property
    def underflows(self) -> int:
        """How many are not zero, but round to it."""
        return self._between(-math.inf, LOWEST)

    @property
    def subnormals(self) -> int:
        """How many round to a subnormal number, which has lost precision."""
        return self._between(LOWEST, LOWEST_NORMAL)

    @property
    def near_max(self) -> int:
        """How many fit, but would not if they doubled."""
        return self._between(HIGHEST, HIGHEST + 1)

    @property
    def overflows(self) -> int:
        """How many are finite, but too large for float16."""
        return self._between(HIGHEST + 1, math.inf)

    @property
    def title(self) -> str:
        """The op, marked if it is part of a backward pass."""
        return legible(self.op) + " (gradient)" * self.is_gradient

    def _between(self, start: float, stop: float) -> int:
        return sum(count for exponent, count in self.histogram.items() if start <= exponent < stop)


def severity(line: LineRange) -> tuple[bool, float, float]:
    """A key under which worse lines are greater. Causes outrank the lines that only pass an infinity on."""
    harm = line.overflows + line.underflows + line.near_max / 2 + line.subnormals / 10
    return line.overflows > 0, harm / (line.nonzero or 1), line.non_finite / (line.nonzero or 1)


@dataclass(frozen=True, repr=False)
class Ranges:
    """How much of each float16 tensor underflowed or neared the maximum in one run. It prints as a table.

    Attributes:
        lines: The worst first.
        loss_scale: The scale that was in use, or None if no single number seeded the backward pass.
        scale_is_float16: Whether that number is float16 itself, and so has to fit.
    """

    lines: tuple[LineRange, ...] = ()
    loss_scale: float | None = None
    scale_is_float16: bool = False

    @property
    def loss_scale_factor(self) -> float | None:
        """The power of two to multiply the loss scale by, or None if there were no float16 gradients to go by."""
        exponents = [max(line.histogram) for line in self.lines if line.is_gradient and line.histogram]
        if not exponents:
            return None
        room = _CEILING - 1 - max(exponents)
        if self.loss_scale and self.scale_is_float16:
            room = min(room, HIGHEST - math.floor(math.log2(self.loss_scale)))
        return 2.0**room

    @property
    def suggested_loss_scale(self) -> float | None:
        """The scale that would suit the gradients. If the one in use is not known, this takes it to be 1."""
        factor = self.loss_scale_factor
        return None if factor is None else factor * (self.loss_scale or 1)

    @property
    def advice(self) -> str:
        """What loss scale would suit, in words."""
        factor = self.loss_scale_factor
        if factor is None:
            return "There were no float16 gradients to choose a loss scale by."
        if self.loss_scale:
            text = f"A loss scale of {self.suggested_loss_scale:.15g} would suit."
            text += f" The one in use is {self.loss_scale:.15g}."
        else:
            text = f"A loss scale of {factor:.15g} times the one in use would suit."
        gradients = [line for line in self.lines if line.is_gradient]
        if any(line.non_finite for line in gradients):
            return f"{text} Some gradients were infinite or NaN, so measure again once they are not."
        total, shift = sum(line.nonzero for line in gradients), math.log2(factor)
        now, then = (sum(line._between(-math.inf, LOWEST - s) for line in gradients) for s in (0, shift))
        if now or then:
            text += (
                f" Of the gradients, {percent(now, total)} round to zero, and {percent(then, total)} would."
            )
        return text

    def table(self, rows: int | None = _MOST_ROWS) -> str:
        """The worst lines, or all of them for None, and the advice."""
        if not self.lines:
            return "No float16 values have been computed."
        cells = [["Line", "Op", "Nonzero", *COLUMNS.values()]]
        for line in self.lines[:rows]:
            shares = (percent(getattr(line, name), line.nonzero) for name in COLUMNS)
            cells.append([legible(line.source.short), line.title, f"{line.nonzero:,}", *shares])
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        text = [
            "  ".join(
                cell.ljust(width) if i < 2 else cell.rjust(width)
                for i, (cell, width) in enumerate(zip(row, widths, strict=True))
            )
            for row in cells
        ]
        if others := len(self.lines) - len(self.lines[:rows]):
            text.append(f"and {counted(others, 'more row')}")
        return "\n".join([*text, "", self.advice])

    def to_dict(self) -> dict[str, Any]:
        """Everything, as the dicts, lists, strings and numbers that `json.dump` takes."""
        counts = ("op", "is_gradient", "elements", "zeros", *COLUMNS)
        lines = [
            {"source": str(line.source), "histogram": [list(pair) for pair in line.histogram.items()]}
            | {name: getattr(line, name) for name in counts}
            for line in self.lines
        ]
        return {
            "loss_scale": self.loss_scale,
            "scale_is_float16": self.scale_is_float16,
            "suggested_loss_scale": self.suggested_loss_scale,
            "lines": lines,
        }

    def __repr__(self) -> str:
        return self.table()
