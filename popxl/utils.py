"""Conversion of host data."""

from __future__ import annotations

from typing import Any

import numpy as np

from popxl import dtypes
from popxl._base.arguments import check_size
from popxl._base.host_data import Array, as_array, as_floats, as_integers, is_float8
from popxl.dtype_sets import FLOAT8, FLOATS
from popxl.dtypes import np_dtype_float8_143, np_dtype_float8_152
from popxl.fp8_utils import host_pow2scale_cast_from_fp8, host_pow2scale_cast_to_fp8

__all__ = [
    "Array",
    "downcast_np_dtypes",
    "host_pow2scale_cast_to_fp8",
    "np_dtype_float8_143",
    "np_dtype_float8_152",
    "to_numpy",
]

downcast_np_dtypes: dict[np.dtype[Any], np.dtype[Any]] = {
    np.dtype("float64"): np.dtype("float32"),
    np.dtype("int64"): np.dtype("int32"),
    np.dtype("uint64"): np.dtype("uint32"),
}

_DOWNCAST_ADVICE = "64-bit data is narrowed unless it is given a 64-bit dtype, or downcast=False"
_PAGED_BYTES = 1 << 18  # from this size, new zeros are pages that the system has yet to provide


def to_numpy(
    x: Any,
    dtype: dtypes.DTypeLike | None = None,
    downcast: bool = True,
    copy: bool = True,
    log2_scale: int | None = None,
    nan_on_overflow: bool | None = None,
) -> Array:
    """Convert a scalar, nested sequence, array, torch tensor or DLPack array to a C-ordered array.

    An explicit `dtype` wins. Otherwise `downcast` narrows 64-bit types to 32 bits, and types that popxl lacks,
    such as float8_e4m3fn, become float32. A value that an integer dtype cannot hold exactly is a ValueError. A float
    dtype rounds once, and warns of an overflow, a changed integer, or a Python number that 16 bits make 0.

    With `copy=False` the result shares memory with `x`
    unless it had to be converted. An `np.memmap` that would need converting is refused.

    For a float8 `dtype`, data in that format is kept as it is. Other floats are cast by
    `host_pow2scale_cast_to_fp8`, with `log2_scale` and `nan_on_overflow`.
    """
    if dtype is not None:
        dtype = dtypes.dtype.as_dtype(dtype)
    if dtype not in FLOAT8 and (log2_scale is not None or nan_on_overflow is not None):
        raise RuntimeError(f"log2_scale and nan_on_overflow need a float8 dtype, but the dtype is {dtype}")
    if isinstance(x, np.memmap):
        _check_memmap(x, dtype)
        return np.array(x) if copy else x

    array = as_array(x, dtype)
    check_size(array.shape)  # before a broadcast array is copied
    if dtype is None:
        wanted = dtypes.dtype.as_dtype(array.dtype).as_numpy()
        wanted = downcast_np_dtypes.get(wanted, wanted) if downcast else wanted
    else:
        wanted = dtype.as_numpy()
        if dtype in FLOAT8 and array.dtype != wanted:
            return _to_float8(array, dtype, log2_scale, nan_on_overflow)
        if dtype not in FLOAT8 and is_float8(array):
            array = host_pow2scale_cast_from_fp8(array, dtypes.float32)
    if copy and _is_large_zeros(array):  # optimiser state then takes no host memory until it is read back
        return np.zeros(array.shape, wanted)
    if wanted.kind in "iu" and not np.can_cast(array.dtype, wanted):
        return as_integers(array, wanted) if dtype else as_integers(array, wanted, _DOWNCAST_ADVICE)
    if wanted.kind not in "biu" and (array.dtype.kind in "iu" or not np.can_cast(array.dtype, wanted)):
        return as_floats(array, wanted, isinstance(x, float | np.generic | list | tuple))
    return array.astype(wanted, order="C", copy=copy or not array.flags.aligned)


def _is_large_zeros(array: Array) -> bool:
    if array.nbytes < _PAGED_BYTES or not array.flags.c_contiguous:
        return False
    raw = array.reshape(-1).view(np.uint8)
    return not any(raw[start : start + _PAGED_BYTES].max() for start in range(0, raw.size, _PAGED_BYTES))


def _to_float8(
    array: Array, dtype: dtypes.dtype, log2_scale: int | None, nan_on_overflow: bool | None
) -> Array:
    if (given := dtypes.dtype.as_dtype(array)) not in FLOATS:
        raise TypeError(f"data for {dtype.name} must be in that format or a wider float, not {given.name}")
    scale = 0 if log2_scale is None else log2_scale
    return host_pow2scale_cast_to_fp8(array, dtype, scale, nan_on_overflow is None or nan_on_overflow)


def _check_memmap(array: Array, dtype: dtypes.dtype | None) -> None:
    wanted = (dtype or dtypes.dtype.as_dtype(array.dtype)).as_numpy()
    if array.dtype != wanted:
        problem = f"it holds {array.dtype}, not {wanted}"
    elif array.dtype in downcast_np_dtypes:
        problem = f"it holds {array.dtype}, not {downcast_np_dtypes[array.dtype]}"
    elif not (array.flags.c_contiguous and array.flags.aligned):
        problem = "it is not C-contiguous and aligned"
    else:
        return
    raise ValueError(f"an np.memmap is never converted, but {problem}. np.asarray(data) lifts this rule")
