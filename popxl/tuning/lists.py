"""Predicts a figure for every combination of the lists from a few of them."""

from __future__ import annotations

import itertools
import math
import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np

from popxl.tuning.regression import likeliest, posterior
from popxl.utils import Array

# Standard deviations of a figure's logarithm.
_MAIN = 0.7  # from one choice alone
_PAIRS = (0.07, 0.15, 0.3)  # from two choices together. The trials pick one of these
_ROUGHNESS = (0.02, 0.06)  # from one combination to the next


def _likeness(values: Sequence[Any]) -> Array:
    """How each pair of values correlates. Numbers that are close, on a log scale if they have one, act alike."""
    if len(values) < 3 or not all(isinstance(v, numbers.Real) and math.isfinite(v) for v in values):
        return np.eye(len(values))
    x = np.array(values, float)
    x = np.log2(x) if x.min() > 0 else x.argsort().argsort()
    distance = abs(x - x[:, None]) / (np.ptp(x) or 1) * 1.5
    found: Array = (1 + distance) * np.exp(-distance) * 0.99 + 0.01 * np.eye(len(x))
    return found


class ListModel:
    """The logarithm of a figure is a sum of effects: a large one of each choice, and a small one of each pair.

    Attributes:
        combinations: A row for each, with a position in each list.
    """

    def __init__(self, lists: Sequence[Sequence[Any]]) -> None:
        self.combinations = np.array(list(itertools.product(*(range(len(values)) for values in lists))), int)
        self._likeness = {axis: _likeness(values) for axis, values in enumerate(lists) if len(values) > 1}

    def nearest(self, combination: int, among: Sequence[int]) -> list[int]:
        """These combinations, those most like one first."""
        likeness = self._terms([combination], among)[0][0]
        return [among[i] for i in np.argsort(-likeness, kind="stable")]

    def predict(self, figures: dict[int, float]) -> tuple[Array, Array]:
        """For each combination, the logarithm of the figure and its standard deviation."""
        known, values = list(figures), np.log(np.maximum(list(figures.values()), 1e-9))
        values, level = values - values.mean(), values.mean()

        def covariance(terms: tuple[Array, Array], pair: float) -> Array:
            return 1 + _MAIN**2 * terms[0] + pair**2 * terms[1]

        own, noise = self._terms(known, known), np.eye(len(known))
        grid = itertools.product(_PAIRS, _ROUGHNESS)
        pair, rough = likeliest((((p, r), covariance(own, p) + r**2 * noise) for p, r in grid), values)
        cross = covariance(self._terms(range(len(self.combinations)), known), pair)
        mean, explained = posterior(covariance(own, pair) + rough**2 * noise, cross, values)
        variance = covariance(own, pair)[0, 0] + rough**2 - np.square(explained).sum(axis=0)
        return level + mean, np.sqrt(variance.clip(0))

    def _terms(self, rows: Sequence[int], columns: Sequence[int]) -> tuple[Array, Array]:
        """The sum of the likenesses over the choices, and that of their products over pairs of choices."""
        a, b = self.combinations[list(rows)], self.combinations[list(columns)]
        singles, pairs = np.zeros((2, len(a), len(b)))
        for axis, likeness in self._likeness.items():
            term = likeness[a[:, axis, None], b[:, axis]]
            pairs += singles * term
            singles += term
        return singles, pairs
