"""What `t[key]` means."""

from __future__ import annotations

from typing import Any

import numpy as np

from popxl import dtypes, ops
from popxl.arguments import as_int
from popxl.ops.composite import keep_where
from popxl.source import names_user_line
from popxl.tensor import Tensor
from popxl.tensor.base import as_constant
from popxl.utils import to_numpy


@names_user_line
def subscript(t: Tensor, key: Any) -> Tensor:
    """A copy picked by ints and slices, gathered by integer indices, or zeroed where a mask is false."""
    if isinstance(key, bool | np.bool_ | str | float):
        raise TypeError(f"a tensor cannot be indexed by {key!r}")
    if isinstance(key, tuple):
        return _basic(t, key)
    if key is None or key is Ellipsis or isinstance(key, int | np.integer | slice):
        return _basic(t, (key,))
    if not isinstance(key, Tensor):
        array = to_numpy(key)
        key = as_constant(array, dtypes.dtype.as_dtype(array) if array.size else dtypes.int32)
    if key.dtype is dtypes.bool:
        return keep_where(key, t)
    if not key.dtype.is_int:
        raise TypeError(f"an index must hold integers or bools, not {key.dtype.name}")
    return ops.gather(t, key)


def _basic(t: Tensor, keys: tuple[Any, ...]) -> Tensor:
    ellipses = [position for position, key in enumerate(keys) if key is Ellipsis]
    untouched = t.rank - sum(key is not None and key is not Ellipsis for key in keys)
    if untouched < 0 or len(ellipses) > 1:
        raise ValueError(f"the index {keys} does not fit {t.name}, of shape {t.shape}")
    gap = ellipses[0] if ellipses else len(keys)
    ranges: list[range] = []
    shape: list[int] = []
    for key in (*keys[:gap], *[slice(None)] * untouched, *keys[gap + 1 :]):
        if key is None:
            shape.append(1)
        elif isinstance(key, slice):
            ranges.append(range(t.shape[len(ranges)])[key])
            shape.append(len(ranges[-1]))
        else:
            ranges.append(_single(key, len(ranges), t))
    picked = ops.slices.select(t, ranges)
    return picked if picked.shape == tuple(shape) else picked.reshape_(shape)


def _single(key: Any, axis: int, t: Tensor) -> range:
    if isinstance(key, bool):
        raise TypeError(f"a tensor cannot be indexed by {key!r}")
    index, size = as_int(key, "an index in a tuple"), t.shape[axis]
    if not -size <= index < size:
        raise ValueError(f"the index {index} is out of range for axis {axis} of {t.name}, of shape {t.shape}")
    return range(index % size, index % size + 1)
