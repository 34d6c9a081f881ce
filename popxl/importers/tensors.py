"""Small steps that both importers take between their frameworks' conventions and popxl's ops."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from popxl import dtypes, ops
from popxl.ops.composite import scalar
from popxl.tensor import Tensor


def from_front(indices: Tensor, size: int) -> Tensor:
    """Positions along an axis, of which the negative ones count from the end."""
    if not indices.dtype.is_signed:
        return indices
    return ops.where(ops.less(indices, scalar(0, indices)), indices + size, indices)


def leading_block(t: Tensor, shape: Sequence[int]) -> Tensor:
    """The part of `t` that starts at its origin, and is at most of this shape."""
    stops = [min(pair) for pair in zip(t.shape, shape, strict=True)]
    return t if tuple(stops) == t.shape else ops.slice(t, stop=stops, axis=range(t.rank))


def uniform_below(seed: Tensor, shape: Sequence[int], low: float, high: float, dtype: dtypes.dtype) -> Tensor:
    """Random numbers in `[low, high)`, whereas `ops.random_uniform` can give `high`."""
    end, start = np.array([high, low], dtype.as_numpy())
    return ops.random_uniform(seed, shape, low, max(low, float(np.nextafter(end, start))), dtype)
