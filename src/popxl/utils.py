"""Conversion of host data."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
import numpy.typing as npt

from popxl import dtypes

Array = npt.NDArray[Any]

downcast_np_dtypes: dict[np.dtype[Any], np.dtype[Any]] = {
    np.dtype("float64"): np.dtype("float32"),
    np.dtype("int64"): np.dtype("int32"),
    np.dtype("uint64"): np.dtype("uint32"),
}


def _as_array(x: Any) -> Array:
    torch = sys.modules.get("torch")
    if torch and isinstance(x, torch.Tensor):
        x = x.detach().cpu().resolve_conj().resolve_neg().numpy()
    array = np.asarray(list(x) if isinstance(x, Iterator) else x)
    if array.dtype.kind not in "biufcV":
        raise TypeError(f"host data must be numbers, not {type(x).__name__} ({array.dtype})")
    return array


def to_numpy(
    x: Any,
    dtype: dtypes.dtype | None = None,
    downcast: bool = True,
    copy: bool = True,
    log2_scale: int | None = None,
    nan_on_overflow: bool | None = None,
) -> Array:
    """Convert a scalar, nested sequence, array or torch tensor to a C-ordered array.

    An explicit `dtype` wins. Otherwise `downcast` narrows 64-bit types to 32 bits. With `copy=False` the
    result shares memory with `x` unless it had to be converted.
    """
    array = _as_array(x)
    if dtype is not None:
        wanted = dtypes.dtype.as_dtype(dtype).as_numpy()
    else:
        wanted = dtypes.dtype.as_dtype(array).as_numpy()
        wanted = downcast_np_dtypes.get(wanted, wanted) if downcast else wanted
    return array.astype(wanted, order="C", copy=copy or not array.flags.aligned)
