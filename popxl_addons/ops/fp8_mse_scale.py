"""The float8 scale that loses least."""

from __future__ import annotations

import numpy as np

import popxl
from popxl import Tensor, ops
from popxl.extending import portable
from popxl_addons.ops.fp8_amax_scale import LARGEST_SCALE, format_of, magnitudes

__all__ = ["fp8_mse_scale"]

_SCALES = np.arange(-LARGEST_SCALE, LARGEST_SCALE + 1)
_POWERS = 2.0 ** np.arange(-50, 49)  # no scale brings a value beyond these into either format


@portable()
def fp8_mse_scale(src: Tensor, dtype: popxl.dtype = popxl.float8_143) -> Tensor:
    """The int32 `log2_scale` from -31 to 31 with the least squared error in a cast to the float8 `dtype`.

    The error is estimated from a histogram of exponents. Data narrower than the format's range is centred in it.
    """
    layout = format_of(dtype)
    # A value that rounds up to a power of two counts there, because that is where it would overflow.
    levels = _POWERS * (1 - 2.0 ** -(layout.nmant + 2))
    counts = ops.cast(ops.histogram(magnitudes(src), levels, False)[1:], popxl.float32)

    # Rounding costs the same at every scale, so only what underflows or overflows decides.
    smallest, largest = (float(x) / 2.0 ** _SCALES[:, None] for x in (layout.smallest_subnormal, layout.max))
    lost = np.where(smallest > _POWERS, 1.5 * _POWERS, 0) + np.where(largest < _POWERS, 1.5 * _POWERS, 0)
    losses = popxl.constant(lost**2, popxl.float32) @ counts
    ties = ops.cast(ops.equal(losses, ops.min(losses)), popxl.int32)
    before_the_middle = ops.less_equal(ops.cumsum(ties), ops.sum(ties) / 2)
    return ops.sum(ops.cast(before_the_middle, popxl.int32)) - LARGEST_SCALE
