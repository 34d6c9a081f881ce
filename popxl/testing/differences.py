"""Finite differences of a float64 function, and the search for an element whose gradient they contradict.

Each output is weighted by a few random gradients, its cotangents. A *row* is one cotangent of one output, and
gives a scalar function whose gradient autodiff has claimed. One evaluation serves all rows.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Literal, NamedTuple

import numpy as np

from popxl.testing.tolerances import typical_size
from popxl.utils import Array

_ROUNDING = 4 * 2.0**-52  # the relative error that is assumed of an output
_STEP = 2.0**-20  # relative to an element's size
_FINEST, _RATIO = 2.0**-35, 32  # of the steps that are tried if that one does not agree
_SAMPLED, _SEARCHES = 8, 4


class Slopes(NamedTuple):
    """What one step in each direction shows, with an entry for each row."""

    central: Array
    size: Array  # what to expect of `central` under cotangents of random sign
    bend: Array  # the same for the difference between the two one-sided slopes
    noise: Array


class Verdict(NamedTuple):
    """On one element of the gradient, with the row that is furthest off.

    It is `"right"` only where a wrong value would have shown. It is `"flat"` if the slope is zero or lost in rounding,
    and `"rough"` if the differences do not settle, as on a kink.
    """

    outcome: Literal["right", "wrong", "flat", "rough"]
    element: int
    row: int
    claimed: float
    measured: float
    tolerance: float


def norm(values: Array) -> float:
    """A vector's length, without overflow."""
    largest = np.abs(values).max(initial=0) or 1.0
    return float(np.sqrt(np.square(values / largest).sum()) * largest)


class Differences:
    """Judges the gradient of one argument.

    Args:
        run: Gives the flat outputs for the current contents of `x`.
        x: The flat argument, which is changed and put back.
        cotangents: For each output, an array with a row for each of its cotangents.
        claimed: The gradient for each row.
        rtol: The tolerance, relative to the element's own gradient.
        atol: More tolerance, for each row.
    """

    def __init__(
        self,
        run: Callable[[], list[Array]],
        x: Array,
        cotangents: Sequence[Array],
        claimed: Array,
        rtol: float,
        atol: Array,
    ) -> None:
        self._run, self._x, self._cotangents, self._claimed = run, x, cotangents, claimed
        self._rtol, self._atol, self._typical = rtol, atol, typical_size(x)
        self._outputs = run()
        self._largest = [np.abs(y).max(where=np.isfinite(y), initial=0) for y in self._outputs]
        self._sizes = np.where(np.isfinite(x), np.maximum(np.abs(x), self._typical), self._typical)

    def verdicts(self, probes: int, rng: np.random.Generator) -> Iterator[Verdict]:
        """On every element if there are at most `probes`. Otherwise on a sample, and on the most suspect."""
        count = self._x.size
        if count <= probes:
            yield from map(self._judge, range(count))
            return
        steepest = np.abs(self._claimed).argmax(1)
        yield from map(self._judge, sorted({0, count - 1, *steepest, *rng.integers(count, size=_SAMPLED)}))
        yield from map(self._judge, self._suspects(probes, rng))

    def _suspects(self, groups: int, rng: np.random.Generator) -> Iterator[int]:
        """Move whole groups of elements at once, and halve those that the gradient predicts worst."""
        steps = self._sizes * _STEP * rng.choice([-1.0, 1.0], self._x.size)
        of_one_element = self._atol * self._typical * _STEP

        def error(start: int, stop: int) -> tuple[Array, Array]:
            slopes = self._slopes(slice(start, stop), steps[start:stop], 1.0)
            return slopes.central - self._claimed[:, start:stop] @ steps[start:stop], slopes.noise

        def badness(errors: Array, noise: Array) -> float:
            return float(np.nan_to_num(np.abs(errors) / (of_one_element + noise + 1e-300), nan=np.inf).max())

        bounds = itertools.pairwise(self._x.size * index // groups for index in range(groups + 1))
        found = [(start, stop, *error(start, stop)) for start, stop in bounds]
        found.sort(key=lambda group: -badness(*group[2:]))
        for start, stop, errors, noise in found[:_SEARCHES]:
            while stop - start > 1 and badness(errors, noise) > 1:
                middle = (start + stop) // 2
                first, _ = error(start, middle)
                second = errors - first if np.isfinite(errors).all() else error(middle, stop)[0]
                if badness(first, noise) >= badness(second, noise):
                    stop, errors = middle, first
                else:
                    start, errors = middle, second
            if stop - start == 1:
                yield start

    def _slopes(self, where: int | slice, step: Array | float, unit: float) -> Slopes:
        x, rows = self._x, []
        original = x[where].copy()
        x[where] = original + step
        above = self._run()
        x[where] = original - step
        below = self._run()
        x[where] = original
        for weights, y, up, down, largest in zip(
            self._cotangents, self._outputs, above, below, self._largest, strict=True
        ):
            moved = (up != y) | (down != y)
            if not moved.all():  # rounding may hide a change in the others, but it does not add up
                (at,) = moved.nonzero()
                weights, y, up, down = weights[:, at], y[at], up[at], down[at]
            rise = (up - down) / 2
            size, bend, level = norm(rise), norm(up + down - 2 * y), max(norm(y), largest)
            rows += [(central, size, bend, _ROUNDING * level) for central in weights @ rise]
        return Slopes(*np.array(rows).T / unit)

    def _steps(self, element: int) -> Iterator[float]:
        """Rising steps. A function may vary on the scale of the element, of its neighbours or of 1."""
        own = min(abs(self._x[element]) or self._typical, self._typical, 1.0)
        step = max(own * _FINEST, np.spacing(np.nan_to_num(abs(self._x[element]), posinf=1)) * 2**10)
        step = 2.0 ** np.ceil(np.log2(step))  # so that adding it is exact
        while step <= max(self._sizes[element], 1.0) / 8:
            yield step
            step *= _RATIO

    def _judge(self, element: int) -> Verdict:
        claimed = self._claimed[:, element]

        def measure(step: float) -> tuple[Slopes, Array, Array]:
            slopes = self._slopes(element, step, step)
            return slopes, np.abs(claimed - slopes.central), self._rtol * slopes.size + self._atol

        first, error, tolerance = measure(self._sizes[element] * _STEP)
        agrees = (error <= tolerance) & (first.noise <= tolerance)
        is_seen = (agrees & (first.size > 0)).any()
        is_flat = error <= tolerance + 64 * first.noise
        # For each row, the steadiest slope that contradicts the claim, and its doubt as a share of the error.
        measured, allowed, least_doubt = first.central, tolerance, np.full(len(claimed), np.inf)
        finer = None
        for step in () if agrees.all() else self._steps(element):
            slopes, error, tolerance = measure(step)
            now = (error <= tolerance) & (slopes.noise <= tolerance)
            agrees, is_seen = agrees | now, is_seen or (now & (slopes.size > 0)).any()
            if agrees.all():
                break
            if finer is not None:
                doubt = (np.abs(slopes.central - finer) + slopes.bend + slopes.noise) / error
                better = (error > tolerance) & (doubt < least_doubt)
                measured = np.where(better, slopes.central, measured)
                allowed = np.where(better, tolerance, allowed)
                least_doubt = np.where(better, doubt, least_doubt)
            finer = slopes.central
        wrong, rough = ~agrees & (least_doubt < 0.05), ~agrees & ~is_flat
        row = int(np.argmax(np.where(wrong if wrong.any() else rough, np.abs(claimed - measured), -1)))
        outcome: Literal["right", "wrong", "flat", "rough"] = (
            "wrong" if wrong.any() else "rough" if rough.any() else "right" if is_seen else "flat"
        )
        return Verdict(outcome, int(element), row, claimed[row], measured[row], allowed[row])
