"""First values for `add_variable_input`. They know their shape, so `deferred_init` need not make them."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable
from statistics import NormalDist

import numpy as np

import popxl
from popxl.utils import Array

__all__ = ["filled", "truncated_normal"]

_MASS = math.erf(math.sqrt(2))  # within two standard deviations
_DEGREE = 14  # enough for float64
_BLOCK = 8192  # elements that stay in cache


def filled(shape: Iterable[int], dtype: popxl.dtype, value: float) -> popxl.DeferredData:
    """One value throughout."""
    shape, element = tuple(shape), dtype.as_numpy()
    # Zeros take no memory until they are written.
    return popxl.DeferredData(
        shape, dtype, lambda: np.full(shape, value, element) if value else np.zeros(shape, element)
    )


@functools.cache
def _quantile_coefficients() -> Array:
    """For p within the truncation, the normal quantile is c = 2p - 1 times this polynomial in -log(1 - c^2)."""

    def ratio(logs: Array) -> Array:
        return np.array([NormalDist().inv_cdf((1 + c) / 2) / c for c in np.sqrt(-np.expm1(-logs))])

    fit = np.polynomial.Chebyshev.interpolate(ratio, _DEGREE, (0, -math.log1p(-(_MASS**2))))
    return np.asarray(fit.convert(kind=np.polynomial.Polynomial).coef[::-1])


def truncated_normal(shape: Iterable[int], dtype: popxl.dtype, std: float = 0.02) -> popxl.DeferredData:
    """The values of `scipy.stats.truncnorm.rvs(-2, 2, 0, std, shape)`, from NumPy's global generator."""
    shape = tuple(shape)

    def draw() -> Array:
        # Like truncnorm, this inverts the distribution function at one uniform draw per element.
        values = np.empty(math.prod(shape), dtype.as_numpy())
        for start in range(0, values.size, _BLOCK):
            centred = np.random.uniform(-_MASS, _MASS, min(_BLOCK, values.size - start))
            logs, ratios = -np.log(1 - centred * centred), np.zeros_like(centred)
            for coefficient in _quantile_coefficients():
                ratios *= logs
                ratios += coefficient
            values[start : start + _BLOCK] = ratios * centred * std
        return values.reshape(shape)

    return popxl.DeferredData(shape, dtype, draw)
