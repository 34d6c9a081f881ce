"""Converts host data to and from float8, and chooses scales for it.

Both formats have a sign bit, subnormals, no infinity and no negative zero. The byte 0x80 is their only NaN.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from popxl import dtypes
from popxl._base.arguments import as_int
from popxl._base.host_data import Array, as_array
from popxl.dtype_sets import FLOAT8, FLOATS, DTypes

__all__ = [
    "host_fp8_mse_scale",
    "host_fp8_mse_scale_pb",
    "host_pow2scale_cast_from_fp8",
    "host_pow2scale_cast_to_fp8",
]

LOG2_SCALES = range(-32, 32)

_SIGN = _NAN = 0x80
_LARGEST = 0x7F
_BLOCK = 1 << 15  # elements converted at a time, so that temporaries stay in the cache


class _Format(NamedTuple):
    mantissa_bits: int
    bias: int

    def values(self) -> Array:
        """The float64 value of each of the 256 bytes."""
        exponent, mantissa = np.divmod(np.arange(_SIGN), 1 << self.mantissa_bits)
        significand = mantissa / (1 << self.mantissa_bits) + (exponent > 0)
        positive = significand * 2.0 ** (np.maximum(exponent, 1) - self.bias)
        return np.concatenate([positive, [np.nan], -positive[1:]])

    def encode(self, values: Array, log2_scale: int, saturate: bool) -> Array:
        """The bytes nearest to float32 or float64 values times 2**log2_scale. Only `rint` rounds."""
        beyond = 2.0 ** (self.bias + 1 - log2_scale)
        magnitude = np.fmin(np.abs(values), beyond) * 2.0**log2_scale
        # Subnormals share the spacing of the lowest normal exponent.
        exponent = np.frexp(np.maximum(magnitude, 2.0 ** (1 - self.bias)))[1] - 1
        steps = np.rint(np.ldexp(magnitude, self.mantissa_bits - exponent)).astype(np.int32)
        codes = ((exponent + self.bias - 1) << self.mantissa_bits) + steps
        is_nan = ~np.isfinite(values) if saturate else codes > _LARGEST
        signs = ((values < 0) & (codes > 0)) * np.uint8(_SIGN)
        return np.where(is_nan, np.uint8(_NAN), np.minimum(codes, _LARGEST).astype(np.uint8) | signs)


_FORMATS = {dtypes.float8_143: _Format(3, 8), dtypes.float8_152: _Format(2, 16)}


def _checked_dtype(given: Any, allowed: DTypes, role: str) -> dtypes.dtype:
    try:
        dtype = dtypes.dtype.as_dtype(given)
    except ValueError:
        dtype = None
    if dtype is None or dtype not in allowed:
        names = " or ".join(sorted(option.name for option in allowed))
        raise RuntimeError(f"{role} must be {names}, not {dtype.name if dtype else given}")
    return dtype


def _checked_scale(log2_scale: Any) -> int:
    scale = as_int(log2_scale, "log2_scale")
    if scale not in LOG2_SCALES:
        raise RuntimeError(f"log2_scale must lie in [-32, 32), but is {scale}")
    return scale


def host_pow2scale_cast_to_fp8(
    src: Any, dtype: dtypes.dtype | None = None, log2_scale: int = 0, nan_on_overflow: bool = True
) -> Array:
    """`src * 2**log2_scale` as the float8 `dtype`, rounded once to nearest even.

    A finite value that rounds past the largest gives NaN, or the largest of its sign without `nan_on_overflow`.
    Infinity and NaN always give NaN.
    """
    target, scale, array = _checked_dtype(dtype, FLOAT8, "dtype"), _checked_scale(log2_scale), as_array(src)
    source = _checked_dtype(array.dtype, FLOATS, "the data")
    working = np.float64 if source is dtypes.float64 else np.float32
    result = np.empty(array.shape, target.as_numpy())
    values, codes = array.reshape(-1), result.reshape(-1).view(np.uint8)
    with np.errstate(under="ignore", invalid="ignore"):
        for start in range(0, values.size, _BLOCK):
            block = values[start : start + _BLOCK].astype(working, copy=False)
            codes[start : start + _BLOCK] = _FORMATS[target].encode(block, scale, not nan_on_overflow)
    return result


def host_pow2scale_cast_from_fp8(src: Any, dtype: dtypes.dtype | None = None, log2_scale: int = 0) -> Array:
    """The float8 `src` times `2**log2_scale`, as a wider float.

    Both casts multiply, so a round trip negates the scale.
    """
    target, scale, array = _checked_dtype(dtype, FLOATS, "dtype"), _checked_scale(log2_scale), as_array(src)
    source = _checked_dtype(array.dtype, FLOAT8, "the data")
    with np.errstate(over="ignore", under="ignore"):
        table = (_FORMATS[source].values() * 2.0**scale).astype(target.as_numpy())
    return table[array.reshape(-1).view(np.uint8)].reshape(array.shape)


def _exponent_histogram(array: Array, mantissa_bits: int) -> tuple[Array, Array]:
    """The powers of two just below the data's finite non-zero magnitudes, and how many lie above each."""
    bits = np.abs(array[np.isfinite(array) & (array != 0)], dtype=np.float32).view(np.uint32)
    # A value that rounds up to a power of two counts there, because that is where it would overflow.
    counts = np.bincount((bits + np.uint32(1 << (22 - mantissa_bits))) >> np.uint32(23))
    (biased,) = np.nonzero(counts)
    return 2.0 ** (biased - 127), counts[biased]


def host_fp8_mse_scale(src: Any, dtype: dtypes.dtype | None = None) -> tuple[float, int]:
    """The least mean squared error of a cast of `src` to the float8 `dtype`, and the `log2_scale` that gives it.

    The error is estimated from a histogram of exponents. Data narrower than the format's range is centred in it.
    """
    layout, array = _FORMATS[_checked_dtype(dtype, FLOAT8, "dtype")], as_array(src)
    _checked_dtype(array.dtype, FLOATS - {dtypes.float64}, "the data")
    powers, counts = _exponent_histogram(array, layout.mantissa_bits)
    typical = 1.5 * powers
    rounding = (powers / 2**layout.mantissa_bits) ** 2 / 12

    scales = np.arange(-31, 32)
    smallest, largest = (layout.values()[code] / 2.0 ** scales[:, None] for code in (1, _LARGEST))
    underflow = np.where(powers < smallest, typical**2 - rounding, 0)
    overflow = np.where(powers > largest, (typical - largest) ** 2 - rounding, 0)
    # Rounding costs the same at every scale. Kept apart, it cannot swamp the small losses that decide.
    losses = (underflow + overflow) @ counts
    ties = scales[losses == losses.min()]
    return float(losses.min() + rounding @ counts) / max(array.size, 1), int(ties[len(ties) // 2])


def host_fp8_mse_scale_pb(src: Any, dtype: dtypes.dtype | None = None) -> int:
    """Only the scale that `host_fp8_mse_scale` finds."""
    return host_fp8_mse_scale(src, dtype)[1]
