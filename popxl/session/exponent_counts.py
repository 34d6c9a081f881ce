"""Counts the exponents of a run's float16 values, by source line."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Container

import numpy as np

from popxl._base.source import SourceLine
from popxl.compiler.exponents import BIAS, NON_FINITE_BIN, ZERO_BIN
from popxl.compiler.program import Origin
from popxl.compiler.tensor_paths import TensorPath
from popxl.report.ranges import LineRange, Ranges, severity
from popxl.utils import Array

_BINS, _CHUNK = 256, 2**20

_Key = tuple[SourceLine, str, bool]


def _histogram(bins: Array) -> Array:
    """`np.bincount` widens what it counts, so a large array goes in chunks, and two elements at a time."""
    flat = np.ravel(bins)
    paired = flat.size - flat.size % 2 if flat.size >= _CHUNK // 4 else 0
    counts = np.bincount(flat[paired:], minlength=_BINS)
    if paired:
        pairs = flat[:paired].view(np.uint16)
        chunks = (pairs[start : start + _CHUNK] for start in range(0, pairs.size, _CHUNK))
        table = np.reshape(sum(np.bincount(chunk, minlength=_BINS**2) for chunk in chunks), (_BINS, _BINS))
        counts += table.sum(0) + table.sum(1)
    return counts


class ExponentCounts:
    """The histograms of the last run. `scaled` has the ids of the ops that make gradients."""

    def __init__(self, scaled: Container[int]) -> None:
        self._scaled = scaled
        self._counts: dict[_Key, Array] = {}
        self._scales: dict[str, float] = {}
        self._scale_is_float16 = False

    def handler_for(self, origin: Origin) -> Callable[[int, Array], None]:
        """What counts an op's results."""
        return functools.partial(self._add, (origin.source, origin.kind, origin.op_id in self._scaled))

    def _add(self, key: _Key, replica: int, bins: Array) -> None:
        self._counts[key] = self._counts.get(key, 0) + _histogram(bins)

    def note_scale(self, path: TensorPath, replica: int, value: Array) -> None:
        """Keep the latest value of a tensor that may be the loss scale."""
        self._scales[path.name] = abs(float(value.item()))
        self._scale_is_float16 |= value.dtype == np.float16

    def clear(self) -> None:
        """Forget the last run."""
        self._counts.clear()
        self._scales.clear()

    def ranges(self) -> Ranges:
        """What has been counted."""
        lines = [
            LineRange(
                *key,
                int(counts[ZERO_BIN]),
                int(counts[NON_FINITE_BIN]),
                {
                    b - BIAS: int(counts[b])
                    for b in np.flatnonzero(counts).tolist()
                    if ZERO_BIN < b < NON_FINITE_BIN
                },
            )
            for key, counts in self._counts.items()
        ]
        scale = max((scale for scale in self._scales.values() if 0 < scale < math.inf), default=None)
        return Ranges(tuple(sorted(lines, key=severity, reverse=True)), scale, self._scale_is_float16)
