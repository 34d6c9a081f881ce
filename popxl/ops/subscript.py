"""What `t[key]` means."""

from __future__ import annotations

from typing import Any

import numpy as np

from popxl import dtypes, ops
from popxl._base.arguments import as_int, is_listed
from popxl._ir import Tensor
from popxl._ir.tensor.base import as_constant
from popxl.ops.checks import broadcast_shapes
from popxl.ops.composite import keep_where
from popxl.ops.slices import select
from popxl.ops.utils import cast_if_needed
from popxl.utils import to_numpy


def subscript(t: Tensor, key: Any) -> Tensor:
    """A copy picked as NumPy would by ints, slices and integer indices, or zeroed where a mask is false."""
    if isinstance(key, bool | np.bool_ | str | float):
        raise TypeError(f"a tensor cannot be indexed by {key!r}")
    if isinstance(key, tuple):
        return _picked(t, key)
    if key is None or key is Ellipsis or isinstance(key, int | np.integer | slice):
        return _picked(t, (key,))
    if not isinstance(key, Tensor) and to_numpy(key).dtype.kind in "iu":
        return _picked(t, (key,))
    key = _as_tensor(key)
    return keep_where(key, t) if key.dtype is dtypes.bool else ops.gather(t, key)


def _as_tensor(key: Any) -> Tensor:
    if not isinstance(key, Tensor):
        array = to_numpy(key)
        key = as_constant(array, dtypes.dtype.as_dtype(array) if array.size else dtypes.int32)
    if not key.dtype.is_int and key.dtype is not dtypes.bool:
        raise TypeError(f"an index must hold integers or bools, not {key.dtype.name}")
    assert isinstance(key, Tensor)
    return key


def _picked(t: Tensor, keys: tuple[Any, ...]) -> Tensor:
    ellipses = [position for position, key in enumerate(keys) if key is Ellipsis]
    untouched = t.rank - sum(key is not None and key is not Ellipsis for key in keys)
    if untouched < 0 or len(ellipses) > 1:
        raise ValueError(f"the index {keys} does not fit {t.name}, of shape {t.shape}")
    gap = ellipses[0] if ellipses else len(keys)
    ranges: list[range] = []
    shape: list[int] = []
    lookups: dict[int, Tensor] = {}  # by axis of `shape`
    for key in (*keys[:gap], *[slice(None)] * untouched, *keys[gap + 1 :]):
        axis = len(ranges)
        if key is None:
            shape.append(1)
        elif isinstance(key, slice):
            ranges.append(_sliced(key, t.shape[axis]))
            shape.append(len(ranges[-1]))
        elif isinstance(key, Tensor) or is_listed(key):
            lookups[len(shape)] = _indices(key, axis, t)
            ranges.append(range(t.shape[axis]))
            shape.append(t.shape[axis])
        else:
            ranges.append(_single(key, axis, t))
    picked = select(t, ranges)
    picked = picked if picked.shape == tuple(shape) else picked.reshape(shape)
    if not lookups:
        return picked
    # NumPy puts the indices' axes where the indices stand if they, and the ints, stand together. Otherwise first.
    places = [
        i for i, key in enumerate(keys) if not (key is None or key is Ellipsis or isinstance(key, slice))
    ]
    return _looked_up(picked, lookups, min(lookups) if places[-1] - places[0] < len(places) else 0)


def _sliced(key: slice, size: int) -> range:
    if any(isinstance(bound, Tensor) for bound in (key.start, key.stop, key.step)):
        raise TypeError("a slice's bounds cannot be tensors. ops.dynamic_slice takes a run-time start")
    return range(size)[key]


def _single(key: Any, axis: int, t: Tensor) -> range:
    if isinstance(key, bool):
        raise TypeError(f"a tensor cannot be indexed by {key!r}")
    index = _wrapped(as_int(key, "an index in a tuple"), axis, t)
    return range(index, index + 1)


def _wrapped(index: int, axis: int, t: Tensor) -> int:
    if not -t.shape[axis] <= index < t.shape[axis]:
        raise ValueError(f"the index {index} is out of range for axis {axis} of {t.name}, of shape {t.shape}")
    return index % t.shape[axis]


def _indices(key: Any, axis: int, t: Tensor) -> Tensor:
    """Host indices are known now, so they are checked, and count from the end, as ints do."""
    if not isinstance(key, Tensor) and (array := to_numpy(key, downcast=False)).dtype.kind in "iu":
        key = np.reshape([_wrapped(index, axis, t) for index in array.ravel().tolist()], array.shape)
    indices = _as_tensor(key)
    if indices.dtype is dtypes.bool:
        raise TypeError("a mask must be the only index")
    return indices


def _looked_up(t: Tensor, lookups: dict[int, Tensor], position: int) -> Tensor:
    """Index several axes at once. The axes of the broadcast indices go to `position`."""
    if list(lookups) == [position]:
        return ops.gather(t, lookups[position], position)
    shape = broadcast_shapes(*(indices.shape for indices in lookups.values()))
    kinds = {indices.dtype for indices in lookups.values()}
    dtype = kinds.pop() if len(kinds) == 1 else dtypes.int64
    coordinates = [ops.broadcast_to(cast_if_needed(indices, dtype), shape) for indices in lookups.values()]
    others = [axis for axis in range(t.rank) if axis not in lookups]
    found = ops.gather_nd(t.transpose([*lookups, *others]), ops.stack(coordinates, -1))
    rest = range(len(shape), found.rank)
    return found.transpose([*rest[:position], *range(len(shape)), *rest[position:]]) if position else found
