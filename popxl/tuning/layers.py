"""Learns from trials what any run of layers would need on each IPU."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from popxl.tuning.choices import Counts, Split
from popxl.tuning.regression import likeliest, posterior
from popxl.utils import Array

# For each IPU of the program, which count of the Split it gets, or -1.
Positions = tuple[int, ...]

# Standard deviations, in units of a mean layer, among which the trials choose.
_UNEVENNESS = (0.1, 0.01, 0.4, 1.0)  # of a layer from the mean layer
_TRANSFER = (0.25, 0.05)  # of the whole model, between one combination of the lists and another, as a share
_NOISE = 0.02


class Sample(NamedTuple):
    """A figure for each IPU of a trial, and which combination of the lists that had. Number 0 is being predicted."""

    combination: int
    counts: Counts
    figures: Array


def placements(split: Split, ipus: int) -> list[Positions]:
    """The ways in which a build may put a Split on IPUs: from any first one, backwards, or on several at once."""
    n = split.ipus
    found = [
        tuple(i - first if 0 <= i - first < n else -1 for i in range(ipus)) for first in range(ipus - n + 1)
    ]
    found += [positions[::-1] for positions in found]
    if ipus % n == 0:
        found += [tuple(i * n // ipus for i in range(ipus)), tuple(i % n for i in range(ipus))]
    return list(dict.fromkeys(found))


class LayerModel:
    """A figure of an IPU is a fixed part, plus a part for each of its layers, which may depend on the IPU.

    Trials of other combinations count too, once they are scaled. All figures are in units of a mean layer.

    Args:
        split: The choice.
        samples: The trials.
        guess: The user's, for each layer.
        by_ipu: How much IPUs are expected to differ on the same layers, as stashes make them do in memory.
    """

    def __init__(
        self, split: Split, samples: Sequence[Sample], guess: Sequence[float] | None, by_ipu: float
    ) -> None:
        self._split, self._samples, self._by_ipu = split, samples, by_ipu
        self._ipus = len(samples[0].figures)
        sizes = np.array(guess if guess is not None and any(guess) else [1] * split.layers, float)
        self._guess = sizes / sizes.mean()
        totals: dict[int, list[float]] = {}
        for sample in samples:
            totals.setdefault(sample.combination, []).append(max(sample.figures.sum(), 1e-9) / split.layers)
        units = {combination: float(np.mean(each)) for combination, each in totals.items()}
        self._unit = units[0]
        self._values = np.concatenate([sample.figures / units[sample.combination] for sample in samples])
        self._combinations = np.repeat([sample.combination for sample in samples], self._ipus)
        self._same = self._combinations[:, None] == self._combinations

    def likeliest_placement(self) -> Positions:
        """Which IPUs the layers are on."""
        options = placements(self._split, self._ipus)
        if len(options) == 1:
            return options[0]
        candidates = (
            (p, self._covariance(p, uneven, _TRANSFER[0])) for p in options for uneven in (0.1, 0.5)
        )
        # Few builds go backwards, so that needs more evidence than a single trial can give.
        trials = len({sample.counts for sample in self._samples})
        forward = options[: self._ipus - self._split.ipus + 1]
        return likeliest((c for c in candidates if trials > 2 or c[0] in forward), self._values)

    def tables(self, positions: Positions, least_unevenness: float = 0) -> tuple[Array, Array]:
        """The figure of IPU i for the layers from a up to b, as `[i, a, b]`, and its standard deviation."""
        spreads = [spread for spread in _UNEVENNESS if spread >= least_unevenness]
        grid = itertools.product(spreads, _TRANSFER if self._combinations.any() else _TRANSFER[:1])
        uneven, transfer = likeliest(
            ((pair, self._covariance(positions, *pair)) for pair in grid), self._values
        )
        prior = self._prior(positions, uneven)
        cross = (self._rows(positions) * prior).T * (1 + transfer**2 * (self._combinations == 0))
        weights, known = posterior(self._covariance(positions, uneven, transfer), cross, self._values)
        unknown = np.diag(prior * (1 + transfer**2)) - known.T @ known
        ends = np.arange(self._split.layers + 1)
        means, variances = np.zeros((2, self._ipus, len(ends), len(ends)))
        for ipu, position in enumerate(positions):
            # Features add up over layers, so those of a run are a base plus the difference of two prefixes.
            empty = self._features(ipu, ends[:1], ends[:1])[0]
            prefixes = self._features(ipu, 0 * ends, ends * (position >= 0)) - empty
            base = empty.copy()
            if position >= 0:
                base[self._IN_USE], prefixes[:, self._IN_USE] = 1, 0
            totals, pairs, mixed = (
                prefixes @ weights,
                prefixes @ unknown @ prefixes.T,
                prefixes @ unknown @ base,
            )
            means[ipu] = base @ weights + totals - totals[:, None]
            variances[ipu] = base @ unknown @ base + 2 * (mixed - mixed[:, None]) - 2 * pairs
            variances[ipu] += pairs.diagonal() + pairs.diagonal()[:, None]
            means[ipu, ends, ends], variances[ipu, ends, ends] = empty @ weights, empty @ unknown @ empty
        return np.maximum(means, 0) * self._unit, np.sqrt(np.maximum(variances, 0) + _NOISE**2) * self._unit

    _IN_USE = 1  # the feature of having any layer, such as the scratch memory that layers share

    def _features(self, ipu: int, starts: Array, ends: Array) -> Array:
        layers = np.arange(self._split.layers)
        inside = (starts[:, None] <= layers) & (layers < ends[:, None])
        amount, here = inside @ self._guess, np.tile(np.arange(self._ipus) == ipu, (len(starts), 1))
        shared = [np.ones(len(starts)), ends > starts, amount, ends - starts, amount * ipu / self._ipus]
        return np.column_stack([*shared, here, here * amount[:, None], inside])

    def _prior(self, positions: Positions, uneven: float) -> Array:
        """The variance of each feature's weight. An end may hold an embedding or a head, of any size."""
        share, last = self._split.layers / self._split.ipus, self._split.ipus - 1
        fixed = [share * (0.03 if 0 < position < last else 1) for position in positions]
        shared = [0.3 * share, self._by_ipu * share, 1, 0.3, self._by_ipu]
        slopes = [0.02 + self._by_ipu / 10] * (self._ipus - 1) + [0.15]  # the last stage need not recompute
        spreads: Array = np.concatenate([shared, fixed, slopes, uneven * np.sqrt(self._guess + 0.01)])
        return spreads**2

    def _rows(self, positions: Positions) -> Array:
        cuts = np.array([[0, *itertools.accumulate(sample.counts)] for sample in self._samples])
        by_ipu = [self._features(i, cuts[:, max(p, 0)], cuts[:, p + 1]) for i, p in enumerate(positions)]
        rows: Array = np.stack(by_ipu, axis=1).reshape(len(self._values), -1)
        return rows

    def _covariance(self, positions: Positions, uneven: float, transfer: float) -> Array:
        rows = self._rows(positions)
        shared = (rows * self._prior(positions, uneven)) @ rows.T
        covariance: Array = shared * (1 + transfer**2 * self._same) + _NOISE**2 * np.eye(len(rows))
        return covariance
