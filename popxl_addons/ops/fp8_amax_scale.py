"""The float8 scale that just avoids overflow."""

from __future__ import annotations

import numpy as np

import popxl
from popxl import Tensor, ops
from popxl.extending import portable
from popxl_addons.ops._float8 import LARGEST_SCALE, format_of, magnitudes

__all__ = ["fp8_amax_scale"]


@portable()
def fp8_amax_scale(src: Tensor, dtype: popxl.dtype = popxl.float8_143) -> Tensor:
    """The greatest int32 `log2_scale` from -31 to 31 at which `src` fits the float8 `dtype`."""
    # Counting the scales that fit is exact, where a logarithm could round up at a power of two.
    limits = format_of(dtype).largest / 2.0 ** np.arange(1 - LARGEST_SCALE, LARGEST_SCALE + 1)
    fits = ops.less_equal(ops.max(magnitudes(src)), popxl.constant(limits, popxl.float32))
    return ops.sum(ops.cast(fits, popxl.int32)) - LARGEST_SCALE
