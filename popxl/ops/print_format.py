"""Lays an array out as text."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from popxl import dtypes
from popxl.utils import Array, to_numpy

FLOAT_FORMATS = ("auto", "fixed", "scientific", "none")

_GAP = "..."
_DEFAULT_DIGITS = 6


class PrintFormat(NamedTuple):
    """The checked options of `print_tensor`."""

    summarise_threshold: int
    edge_items: int
    max_line_width: int
    digits: int
    float_format: str
    separator: str
    open_bracket: str
    close_bracket: str

    @property
    def is_aligned(self) -> bool:
        """Whether the elements share one notation and width."""
        return self.digits > 0 and self.float_format != "none"


def format_array(title: str, array: Array, style: PrintFormat) -> str:
    """`title: `, then the values in nested brackets, with no final newline."""
    is_summary = 0 < style.summarise_threshold < array.size
    has_gap = [is_summary and size > 2 * style.edge_items for size in array.shape]
    for axis in np.flatnonzero(has_gap):
        array = np.take(array, np.r_[: style.edge_items, -style.edge_items : 0], axis)
    writer = _Writer(f"{title}: ", style, has_gap)
    if array.size or is_summary:
        writer.write(_words(array, style))
    else:
        writer.lines[-1] += style.open_bracket + style.close_bracket
    return "\n".join(writer.lines)


def _words(array: Array, style: PrintFormat) -> Array:
    """The text of each element."""
    if array.dtype.kind in "fV":
        array = to_numpy(array, dtypes.float64)
    to_text: Callable[[Any], str] = str
    if array.dtype.kind in "fc":
        to_text = f"{{:{_float_spec(np.abs([array.real, array.imag], dtype=np.float64), style)}}}".format
    words = [to_text(value) for value in array.reshape(-1).tolist()]
    width = max(map(len, words), default=0) if style.is_aligned else 0
    return np.array([word.rjust(width) for word in words], object).reshape(array.shape)


def _float_spec(magnitudes: Array, style: PrintFormat) -> str:
    """The format specification that all the elements share."""
    if not style.is_aligned:
        return f".{style.digits or _DEFAULT_DIGITS}g"
    nonzero = magnitudes[np.isfinite(magnitudes) & (magnitudes > 0)]
    smallest, largest = (float(nonzero.min()), float(nonzero.max())) if nonzero.size else (1.0, 1.0)
    scientific = f".{style.digits - 1}e"
    whole_digits = max(int(format(largest, scientific).partition("e")[2]), 0) + 1
    decimals = style.digits - whole_digits
    # These are NumPy's limits, and one for numbers that so few digits would show as 0.
    suits_fixed = decimals >= 0 and smallest >= max(1e-4, largest / 1e3, 10.0 ** -max(decimals, 0))
    is_fixed = suits_fixed if style.float_format == "auto" else style.float_format == "fixed"
    return f".{max(decimals, 0)}f" if is_fixed else scientific


class _Writer:
    """Appends nested brackets to lines of text."""

    def __init__(self, start: str, style: PrintFormat, has_gap: list[bool]) -> None:
        self.lines, self._style, self._has_gap = [start], style, has_gap

    def write(self, words: Array | str, axis: int = 0) -> None:
        if isinstance(words, str) or not words.ndim:
            self.lines[-1] += str(words)
            return
        items = list(words)
        if self._has_gap[axis]:
            items.insert(self._style.edge_items, _GAP)
        self.lines[-1] += self._style.open_bracket
        for index, item in enumerate(items):
            if index:
                self.lines[-1] += self._style.separator
                if words.ndim > 1 or not self._fits(item):
                    self._break_line(blank_lines=max(words.ndim - 2, 0), indent=axis + 1)
            self.write(item, axis + 1)
        self.lines[-1] += self._style.close_bracket

    def _fits(self, word: str) -> bool:
        """Whether the line has room for the word, and for every closing bracket."""
        width = self._style.max_line_width
        return not width or len(self.lines[-1]) + len(word) + len(self._has_gap) <= width

    def _break_line(self, blank_lines: int, indent: int) -> None:
        self.lines[-1] = self.lines[-1].rstrip()
        self.lines += [""] * blank_lines + [" " * indent]
