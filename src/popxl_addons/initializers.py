"""First values for `add_variable_input`. They know their shape, so `deferred_init` need not make them."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

import popxl

__all__ = ["filled", "truncated_normal"]


def filled(shape: Iterable[int], dtype: popxl.dtype, value: float) -> popxl.DeferredData:
    """One value throughout."""
    shape, element = tuple(shape), dtype.as_numpy()
    # Zeros take no memory until they are written.
    return popxl.DeferredData(
        shape, dtype, lambda: np.full(shape, value, element) if value else np.zeros(shape, element)
    )


def truncated_normal(shape: Iterable[int], dtype: popxl.dtype, std: float = 0.02) -> popxl.DeferredData:
    """The values of `scipy.stats.truncnorm.rvs(-2, 2, 0, std, shape)`, from NumPy's global generator."""
    shape = tuple(shape)

    def draw() -> NDArray[Any]:
        # Inverting the distribution function here gives truncnorm's values, faster and with no temporaries.
        from scipy.special import ndtr, ndtri

        values = np.asarray(np.random.uniform(ndtr(-2), ndtr(2), shape))
        ndtri(values, out=values)
        values *= std
        return values

    return popxl.DeferredData(shape, dtype, draw)
