"""Finds, for each IPU, the largest memory proportion with which it fits."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping

import numpy as np

from popxl._ir import Ir
from popxl.compiler.program import Instruction, Program, rewrite_functions
from popxl.hardware.chips import Chip
from popxl.model.layout import Layout
from popxl.model.memory import Memory
from popxl.utils import Array

_HINT = "available_memory_proportion"
_LADDER = (0.05, 0.1, 0.15, 0.2, 0.25, 0.3, 0.4, 0.5)


def tile_bytes(memory: Memory, ipus: int) -> Array:
    """What the fullest tile of each IPU needs."""
    needs = np.zeros(ipus)
    for place in memory.layout.places:
        needs[place.ipu] = max(needs[place.ipu], memory.peak(place).tile_bytes)
    return needs


class Fitter:
    """Tries proportions on a compiled program. IPUs do not affect each other's memory, so all are tried at once."""

    def __init__(self, program: Program, ir: Ir, chip: Chip, ipus: int) -> None:
        self._program, self._ir, self._chip, self._ipus = program, ir, chip, ipus

    def least(self, ipus: Iterable[int]) -> Array:
        """The fullest tiles with the lowest proportion on these IPUs."""
        return self._needs(dict.fromkeys(ipus, 0))

    def fit(self, ipus: Iterable[int], limit: int) -> dict[int, float]:
        """The proportions of these IPUs, each of which is within the limit at the lowest."""
        low = dict.fromkeys(ipus, 0)
        high = dict.fromkeys(low, len(_LADDER))
        while middle := {ipu: (low[ipu] + high[ipu]) // 2 for ipu in low if high[ipu] - low[ipu] > 1}:
            needs = self._needs(middle)
            for ipu, rung in middle.items():
                (low if needs[ipu] <= limit else high)[ipu] = rung
        return {ipu: _LADDER[rung] for ipu, rung in low.items()}

    def _needs(self, rungs: Mapping[int, int]) -> Array:
        def hinted(i: Instruction) -> Instruction:
            if i.placement.ipu not in rungs or i.attributes.get(_HINT, 0) is not None:
                return i
            return i._replace(attributes={**i.attributes, _HINT: _LADDER[rungs[i.placement.ipu]]})

        main = rewrite_functions(self._program.main, lambda body: list(map(hinted, body)))
        program = dataclasses.replace(self._program, main=main)
        return tile_bytes(Memory(Layout(program, self._ir, self._chip)), self._ipus)
