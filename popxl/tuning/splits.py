"""Predicts the speed and memory of every split for one combination of the lists, and solves for the best."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from popxl.tuning.choices import Counts, Split
from popxl.tuning.layers import LayerModel, Positions, Sample
from popxl.tuning.trials import Observation
from popxl.utils import Array

Seen = Mapping[Counts, Observation]

_MOST_LISTED = 2000  # with more splits than this, only the neighbours of good ones are priced
_OVERFLOW_PENALTY = 100


class Candidate(NamedTuple):
    """A split, with its predicted rate and the least that its fullest IPU needs, as a share of the limit."""

    counts: Counts
    rate: float
    need: float


def balanced(split: Split, tables: Sequence[Array]) -> Counts:
    """The split whose largest figure is least, given each IPU's figure for the layers from a up to b as `[a, b]`."""
    ends = np.arange(split.layers + 1)
    top = max(float(table.max()) for table in tables) or 1
    best, starts = np.where(ends == 0, 0, np.inf), []
    for least, table in zip(split.least, tables, strict=True):
        # A high power ranks by the largest figure, and breaks ties by the next.
        totals = np.where(ends - ends[:, None] >= least, best[:, None] + (table / top) ** 40, np.inf)
        best = totals.min(axis=0)
        starts.append(totals.argmin(axis=0))
    cuts = [split.layers]
    for start in reversed(starts):
        cuts.append(int(start[cuts[-1]]))
    return tuple(b - a for a, b in itertools.pairwise(reversed(cuts)))


def first_split(split: Split) -> Counts:
    """The even split, or the balanced one if the layers' costs are given."""
    if split.costs is None:
        return split.even
    totals = np.cumsum([0, *split.costs])
    return balanced(split, [abs(totals - totals[:, None])] * split.ipus)


class SplitModel:
    """What the trials say of one combination.

    Args:
        split: The choice.
        own: The combination's trials.
        others: Those of some like combinations.
        relief: How much memory a lower proportion may free, until its own trials tell.
        is_bold: Whether to assume that layers may differ much, and to hope for the best.
    """

    def __init__(
        self, split: Split, own: Seen, others: Sequence[Seen], relief: float, is_bold: bool = False
    ) -> None:
        self._split = split
        fastest = min(own.values(), key=lambda seen: seen.phases.cycles)
        ipus = len(fastest.memory)
        trials = [
            (n, c, s)
            for n, seen in enumerate([own, *others])
            for c, s in seen.items()
            if len(s.memory) == ipus
        ]
        work = LayerModel(split, [Sample(n, c, s.phases.loads) for n, c, s in trials], split.costs, 0.03)
        space = LayerModel(split, [Sample(n, c, s.memory) for n, c, s in trials], split.sizes, 0.3)
        self._positions: Positions = work.likeliest_placement()
        hopes, unevenness = ((1, 2), 0.4) if is_bold else ((0.5, 1), 0)  # in standard deviations
        tables = (model.tables(self._positions, unevenness) for model in (work, space))
        loads, memory = (
            np.maximum(mean - n * error, 0) for n, (mean, error) in zip(hopes, tables, strict=True)
        )
        known = [(self._cells(np.array([counts])), seen) for n, counts, seen in trials if n == 0]
        for cells, seen in known:
            loads[cells], memory[cells] = seen.phases.loads, seen.memory
        self._needs = memory - _reliefs([seen for _, seen in known], relief)[:, None, None]
        slowdowns = _slowdowns([seen for _, seen in known], memory)
        for cells, seen in known:
            self._needs[cells] = np.where(np.isnan(seen.least), self._needs[cells], seen.least)
            slowdowns[cells] = np.where(np.isnan(seen.slowdown), slowdowns[cells], seen.slowdown)
        self._memory, self._loads, self._fitted_loads = memory, loads, loads * slowdowns
        self._starts = [counts for n, counts, _ in trials if n == 0][-2:]

        # An IPU without layers does not show when it would work on them.
        _, reference = min(own.items(), key=lambda item: (0 in item[0], item[1].phases.cycles))
        self._phases = reference.phases if len(reference.memory) == ipus else fastest.phases
        error = self._phases.predict(fastest.phases.loads[None])[0] / fastest.phases.cycles
        self._scale = fastest.scale * error

    def candidates(self) -> list[Candidate]:
        """Splits that fit, fastest first, and then others, nearest first. The best is among them."""
        overflows = np.maximum(self._needs - 1, 0)
        penalties = 1 + _OVERFLOW_PENALTY * overflows + (overflows > 0)

        def cycles(splits: Array) -> Array:
            cells = self._cells(splits)
            found: Array = self._phases.predict(self._fitted_loads[cells]) * penalties[cells].prod(axis=1)
            return found

        blocked = np.where(overflows > 0, self._fitted_loads.max() * (2 + overflows), self._fitted_loads)
        splits = self._pool(
            [self._balanced(blocked), self._balanced(self._needs.clip(0)), *self._starts], cycles
        )
        cells = self._cells(splits)
        rates, needs = (
            self._scale / self._phases.predict(self._fitted_loads[cells]),
            self._needs[cells].max(axis=1),
        )
        order = np.lexsort((needs, -rates.round(9), np.maximum(needs, 1)))
        return [Candidate(tuple(splits[i].tolist()), rates[i], needs[i]) for i in order]

    def outlook(self) -> tuple[float, float]:
        """The best rate if memory did not count, and the least memory with the default proportions."""
        fastest, leanest = (self._cells(np.array([self._balanced(t)])) for t in (self._loads, self._memory))
        return self._scale / self._phases.predict(self._loads[fastest])[0], self._memory[leanest].max()

    def _cells(self, splits: Array) -> tuple[Array, Array, Array]:
        """Indexes a table, to give a row for each split and a column for each IPU."""
        cuts, positions = np.pad(splits.cumsum(axis=1), ((0, 0), (1, 0))), np.array(self._positions)
        return np.arange(len(positions)), cuts[:, positions.clip(0)], cuts[:, positions + 1]

    def _balanced(self, table: Array) -> Counts:
        positions = np.array(self._positions)
        return balanced(self._split, [table[positions == p].max(axis=0) for p in range(self._split.ipus)])

    def _pool(self, starts: Sequence[Counts], cycles: Callable[[Array], Array]) -> Array:
        """Every split or, if they are many, those around the ends of a descent from each start."""
        if self._split.size <= _MOST_LISTED:
            return np.array(list(self._split))
        one = np.eye(self._split.ipus, dtype=int)
        moves, pool = np.unique((one[:, None] - one).reshape(-1, len(one)), axis=0), []
        for start in dict.fromkeys(starts):
            here, lowest = np.array(start), np.inf
            while True:
                near = here + moves[(here + moves >= self._split.least).all(axis=1)]
                if (found := cycles(near)).min() >= lowest * (1 - 1e-6):
                    break
                here, lowest = near[found.argmin()], found.min()
            pool.append(near)
        return np.unique(np.concatenate(pool), axis=0)


def _reliefs(known: Sequence[Observation], default: float) -> Array:
    """How much memory the lowest proportion frees on each IPU."""
    found = np.fmax.reduce([seen.memory - seen.least for seen in known])
    return np.where(np.isnan(found), default if np.isnan(found).all() else np.nanmax(found), found)


def _slowdowns(known: Sequence[Observation], memory: Array) -> Array:
    """What fitting costs for each amount of memory: the least that it has cost for as much or more."""
    pairs = sorted((m, s) for seen in known for m, s in zip(seen.memory, seen.slowdown, strict=True) if s > 0)
    amounts, factors = np.array([(1, 1), *pairs]).T
    found: Array = np.interp(memory, amounts, np.minimum.accumulate(factors[::-1])[::-1].clip(1))
    return found
