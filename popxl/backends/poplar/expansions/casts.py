"""The conversions that no map does: of float8, which the device holds as bytes, and of floats to 64 bits."""

from __future__ import annotations

import numpy as np

from popxl import dtypes, ops
from popxl._ir import Tensor
from popxl.backends.poplar.library_ops import quarter_cast
from popxl.dtype_sets import FLOAT8
from popxl.ops.composite import scalar
from popxl.ops.utils import cast_if_needed


def cast(t: Tensor, data_type: dtypes.dtype) -> Tensor:
    """A cast that the back end declines. Float8 gives a float, which may then be cast again."""
    if t.dtype in FLOAT8:
        return quarter_cast(t, data_type if data_type is dtypes.float16 else dtypes.float32)
    return _as_long(cast_if_needed(t, dtypes.float32), data_type)


def _as_long(t: Tensor, dtype: dtypes.dtype) -> Tensor:
    """Truncate and saturate, by way of the two halves of the magnitude."""
    limits, size = np.iinfo(dtype.as_numpy()), ops.abs(t)
    high = ops.floor(size * 2.0**-32)
    upper, lower = (ops.cast(ops.cast(half, dtypes.uint32), dtype) for half in (high, size - high * 2.0**32))
    whole = ops.bitwise_or(ops.shift_left(upper, scalar(32, upper)), lower)
    whole = ops.where(ops.less(t, scalar(0, t)), -whole, whole)
    whole = ops.where(ops.less_equal(t, scalar(float(limits.min), t)), scalar(limits.min, whole), whole)
    return ops.where(ops.greater_equal(t, scalar(float(limits.max), t)), scalar(limits.max, whole), whole)
