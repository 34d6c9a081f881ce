"""The float8 scale that just avoids overflow, and the limits of the float8 formats."""

from __future__ import annotations

import ml_dtypes
import numpy as np

import popxl
from popxl import Tensor, ops
from popxl.dtype_sets import numeric_dtype
from popxl.extending import portable
from popxl.ops.utils import widened

__all__ = ["fp8_amax_scale"]


LARGEST_SCALE = 31


def format_of(dtype: popxl.dtype) -> ml_dtypes.finfo:
    """The range and precision of a float8 dtype."""
    if dtype not in (popxl.float8_143, popxl.float8_152):
        raise TypeError(f"dtype must be float8_143 or float8_152, not {dtype}")
    return ml_dtypes.finfo(numeric_dtype(dtype))  # type: ignore[no-untyped-call]


def magnitudes(src: Tensor) -> Tensor:
    """The absolute values in float32, with no gradient."""
    if src.dtype not in (popxl.bfloat16, popxl.float16, popxl.float32):
        raise TypeError(f"src must be bfloat16, float16 or float32, not {src.dtype.name}")
    return ops.abs(widened(src.detach_()))


@portable()
def fp8_amax_scale(src: Tensor, dtype: popxl.dtype = popxl.float8_143) -> Tensor:
    """The greatest int32 `log2_scale` from -31 to 31 at which `src` fits the float8 `dtype`."""
    # Counting the scales that fit is exact, where a logarithm could round up at a power of two.
    limits = float(format_of(dtype).max) / 2.0 ** np.arange(1 - LARGEST_SCALE, LARGEST_SCALE + 1)
    fits = ops.less_equal(ops.max(magnitudes(src)), popxl.constant(limits, popxl.float32))
    return ops.sum(ops.cast(fits, popxl.int32)) - LARGEST_SCALE
