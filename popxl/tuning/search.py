"""Chooses each trial: the setting with the best hope, until none can hope to beat the best so far."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from popxl.hardware.planner import DEFAULT_PROPORTION
from popxl.tuning.choices import Counts, Split
from popxl.tuning.lists import ListModel
from popxl.tuning.splits import Candidate, SplitModel, first_split
from popxl.tuning.trials import Key, Observation, Trials
from popxl.utils import Array

# In standard deviations, for a combination that has had no trial, and for one that is next to the best.
_HOPE, _NEIGHBOURS_HOPE = 1.5, 2.5
_WORTH_A_SPLIT, _WORTH_A_COMBINATION = 1.005, 1.02  # the least gain that is worth a trial
_PATIENCE, _BOLD_PATIENCE = 6, 3  # trials of one combination that bring it no gain
_MOST_BORROWED = 12  # trials of other combinations that inform the model of one


def search(trials: Trials) -> None:
    """Make the trials. With several Splits, each is searched in turn while the others stay as they are."""
    choices = list(trials.choices.values())
    base: Key = tuple(first_split(c) if isinstance(c, Split) else 0 for c in choices)
    axes: list[int | None] = [axis for axis, c in enumerate(choices) if isinstance(c, Split)]
    while True:
        before = base
        for axis in axes or [None]:
            _Search(trials, axis, base).run()
            base = trials.best() or base
        if len(axes) < 2 or base == before:
            return


class _Outlook(NamedTuple):
    """What is expected of a combination, as of so many trials."""

    rate: float
    memory: float
    candidates: list[Candidate]
    as_of: int


class _Search:
    """Over the lists, and the Split at `axis` if there is one. A combination has one value from each list."""

    def __init__(self, trials: Trials, axis: int | None, base: Key) -> None:
        choices = list(trials.choices.values())
        self._trials, self._axis, self._base = trials, axis, base
        self._split = next((c for i, c in enumerate(choices) if i == axis and isinstance(c, Split)), None)
        self._first: Counts = () if axis is None else base[axis]
        self._lists = ListModel([[None] if isinstance(c, Split) else c for c in choices])
        self._is_split = [isinstance(c, Split) for c in choices]
        self._built: dict[int, dict[Counts, Observation]] = defaultdict(dict)
        self._failed: dict[int, list[Counts]] = defaultdict(list)
        self._outlooks: dict[int, _Outlook] = {}
        self._fruitless, self._bold = Counter[int](), Counter[int]()

    def run(self) -> None:
        """Search until no trial is worth making."""
        row = [0 if is_split else part for part, is_split in zip(self._base, self._is_split, strict=True)]
        choice: tuple[int, Counts] | None = (self._lists.combinations.tolist().index(row), self._first)
        while choice is not None:
            self._try(*choice)
            choice = (
                self._most_hopeful() or self._bold_split() or self._nearest() or next(self._retries(), None)
            )

    def _key(self, combination: int, counts: Counts) -> Key:
        row = self._lists.combinations[combination].tolist()
        pinned = (
            part if split else i for part, split, i in zip(self._base, self._is_split, row, strict=True)
        )
        return tuple(counts if axis == self._axis else part for axis, part in enumerate(pinned))

    def _try(self, combination: int, counts: Counts) -> None:
        if (key := self._key(combination, counts)) not in self._trials.seen:
            self._trials.run(key)
        self._outlooks.pop(combination, None)
        self._fruitless[combination] += 1
        if (seen := self._trials.seen[key]) is None:
            self._failed[combination].append(counts)
            return
        earlier = self._built[combination].values()
        if all(_merit(seen) > _merit(other) for other in earlier):
            self._fruitless[combination] = 0
        self._built[combination][counts] = seen

    def _relief(self) -> float:
        """The most memory that a lower proportion can be hoped to free."""
        found = [r for seen in self._trials.seen.values() if seen for r in seen.memory - seen.least if r >= 0]
        most = min(1.3 * max(found, default=1) + 0.05, DEFAULT_PROPORTION)
        return most if self._trials.fits_proportions else 0

    def _model(self, combination: int, is_bold: bool = False) -> SplitModel:
        assert self._split is not None
        others, room = [], _MOST_BORROWED
        for other in self._lists.nearest(combination, list(self._built)):
            if other != combination and room > 0:
                others.append(dict(list(self._built[other].items())[-room:]))
                room -= len(others[-1])
        return SplitModel(self._split, self._built[combination], others, self._relief(), is_bold)

    def _outlook(self, combination: int, is_fresh: bool = False) -> _Outlook:
        now, known = len(self._trials.seen), self._outlooks.get(combination)
        if known is not None and (known.as_of == now or not is_fresh or self._split is None):
            return known
        if self._split is None:
            (seen,) = self._built[combination].values()
            known = _Outlook(seen.scale / seen.phases.cycles, seen.memory.max(), [], now)
        else:
            model = self._model(combination)
            known = _Outlook(*model.outlook(), model.candidates(), now)
        self._outlooks[combination] = known
        return known

    def _open(self, combination: int, candidates: list[Candidate]) -> Candidate | None:
        """The first of these that is still to be tried. A build that has failed on an empty IPU gets no more there."""
        built, failed = self._built.get(combination, {}), self._failed.get(combination, [])
        if self._fruitless[combination] >= _PATIENCE + len(failed) // 2:
            return None
        refused = {_empty(counts) for c, each in self._failed.items() if c in self._built for counts in each}
        refused -= {frozenset(), *(_empty(counts) for each in self._built.values() for counts in each)}
        for candidate in candidates:
            counts = candidate.counts
            if counts not in built and counts not in failed and not any(e <= _empty(counts) for e in refused):
                return candidate
        return None

    def _most_hopeful(self) -> tuple[int, Counts] | None:
        if not self._built:
            return None
        rates, needs = self._untried()
        rates[needs > 1] = 0
        untried = int(rates.argmax())
        floor = rates[untried] if rates[untried] > self._trials.rate * _WORTH_A_COMBINATION else 0
        # A model is fitted again only if it is about to decide the trial, or the search is about to end.
        for combination in sorted(self._built, key=lambda c: -self._hope(c)):
            if floor and self._hope(combination) < floor:
                break
            candidate = self._open(combination, self._outlook(combination, is_fresh=True).candidates)
            if candidate and self._hope(combination) > max(floor, self._trials.rate * _WORTH_A_SPLIT):
                return combination, candidate.counts
        return (untried, self._start(untried)) if floor else None

    def _leader(self) -> int:
        return max(self._built, key=lambda c: max(map(_merit, self._built[c].values())))

    def _hope(self, combination: int) -> float:
        candidate = self._open(combination, self._outlook(combination).candidates)
        return candidate.rate if candidate and candidate.need <= 1 else 0

    def _untried(self) -> tuple[Array, Array]:
        """The rate and the memory that each combination can hope for. One that has been tried has no hope."""
        outlooks = {combination: self._outlook(combination) for combination in self._built}
        rate, rate_error = self._lists.predict({c: outlook.rate for c, outlook in outlooks.items()})
        memory, memory_error = self._lists.predict({c: outlook.memory for c, outlook in outlooks.items()})
        changes = (self._lists.combinations != self._lists.combinations[self._leader()]).sum(axis=1)
        hope = np.where(changes == 1, _NEIGHBOURS_HOPE, _HOPE)
        rates, needs = np.exp(rate + hope * rate_error), np.exp(memory - hope * memory_error) - self._relief()
        # A failure may have been that of the split, unless that was the first.
        closed = [*self._built, *(c for c, failed in self._failed.items() if self._first in failed)]
        rates[closed], needs[closed] = 0, np.inf
        return rates, needs

    def _start(self, combination: int) -> Counts:
        """The first split to try: the best that is expected of the best combination."""
        if self._split is None or combination in self._failed:
            return self._first
        allowed = self._open(combination, self._outlook(self._leader()).candidates)
        return allowed.counts if allowed else self._first

    def _bold_split(self) -> tuple[int, Counts] | None:
        """Layers that have always been on one IPU look alike, and memory is hard to predict, so test both."""
        if self._split is None or not self._built:
            return None
        leader, worth = self._leader(), self._trials.rate * _WORTH_A_COMBINATION
        rivals = [
            c for c in self._built if c != leader and not self._bold[c] and self._outlook(c).rate > worth
        ]
        has_turn = self._bold[leader] < _BOLD_PATIENCE or not self._fruitless[leader]
        for combination in [leader] * has_turn + sorted(rivals, key=lambda c: -self._outlook(c).rate):
            candidate = self._open(combination, self._model(combination, is_bold=True).candidates())
            if candidate is not None and candidate.need <= 1 and candidate.rate > worth:
                self._bold[combination] += 1
                return combination, candidate.counts
        return None

    def _nearest(self) -> tuple[int, Counts] | None:
        """If nothing fits or is expected to, a setting that may miss by less."""
        if self._trials.rate or not self._built:
            return None
        least = min(seen.need for each in self._built.values() for seen in each.values())
        needs = self._untried()[1]
        options = [(needs.min(), int(needs.argmin()), self._first)]
        for combination in self._built:
            if candidate := self._open(combination, self._outlook(combination).candidates):
                options.append((candidate.need, combination, candidate.counts))
        need, combination, counts = min(options)
        if need * _WORTH_A_COMBINATION >= least:
            return None
        return combination, counts if combination in self._built else self._start(combination)

    def _retries(self) -> Iterator[tuple[int, Counts]]:
        """While every trial has failed: each other combination, and then some splits next to the first."""
        if self._built:
            return
        yield from ((c, self._first) for c in range(len(self._lists.combinations)) if c not in self._failed)
        least, last = self._split.least if self._split else (), len(self._first) - 1
        moves = [(0, 1), (last, last - 1), (1, 0), (last - 1, last), (0, last)] if last > 0 else []
        for giver, taker in moves:
            counts = tuple(n - (i == giver) + (i == taker) for i, n in enumerate(self._first))
            if counts[giver] >= least[giver]:
                yield from ((c, counts) for c, failed in self._failed.items() if counts not in failed)


def _merit(seen: Observation) -> tuple[bool, float]:
    return seen.is_usable, seen.trial.rate if seen.is_usable else -seen.need


def _empty(counts: Counts) -> frozenset[int]:
    return frozenset(position for position, count in enumerate(counts) if not count)
