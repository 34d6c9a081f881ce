"""The conversions that PopLibs lacks: of float8, which the device holds as bytes, and of floats to 64 bits."""

from __future__ import annotations

import numpy as np

from popxl import dtypes, ops
from popxl._ir import Tensor
from popxl.dtype_sets import FLOAT8
from popxl.ops.composite import keep_where, scalar
from popxl.ops.utils import cast_if_needed

# The mantissa's bits and the exponent's bias.
_FORMATS = {dtypes.float8_143: (3, 8), dtypes.float8_152: (2, 16)}
_SIGN = 0x80  # alone, it is the only NaN. There is no infinity and no negative zero
_FLOAT32_MANTISSA_BITS, _FLOAT32_BIAS = 23, 127


def _power_of_two(exponent: Tensor) -> Tensor:
    bits = ops.shift_left(exponent + _FLOAT32_BIAS, scalar(_FLOAT32_MANTISSA_BITS, exponent))
    return ops.bitcast(bits, dtypes.float32)


def cast(t: Tensor, data_type: dtypes.dtype) -> Tensor:
    """A cast that the back end declines. Float8 gives float32, which is then cast again."""
    return _decoded(t) if t.dtype in FLOAT8 else _as_long(cast_if_needed(t, dtypes.float32), data_type)


def _as_long(t: Tensor, dtype: dtypes.dtype) -> Tensor:
    """Truncate and saturate, by way of the two halves of the magnitude."""
    limits, size = np.iinfo(dtype.as_numpy()), ops.abs(t)
    high = ops.floor(size * 2.0**-32)
    upper, lower = (ops.cast(ops.cast(half, dtypes.uint32), dtype) for half in (high, size - high * 2.0**32))
    whole = ops.bitwise_or(ops.shift_left(upper, scalar(32, upper)), lower)
    whole = ops.where(ops.less(t, scalar(0, t)), -whole, whole)
    whole = ops.where(ops.less_equal(t, scalar(float(limits.min), t)), scalar(limits.min, whole), whole)
    return ops.where(ops.greater_equal(t, scalar(float(limits.max), t)), scalar(limits.max, whole), whole)


def _decoded(t: Tensor) -> Tensor:
    mantissa_bits, bias = _FORMATS[t.dtype]
    byte = ops.cast(ops.bitcast(t, dtypes.uint8), dtypes.int32)
    code = byte % _SIGN
    exponent = ops.maximum(code / 2**mantissa_bits, scalar(1, code))
    steps = code - (exponent - 1) * 2**mantissa_bits
    size = ops.cast(steps, dtypes.float32) * _power_of_two(exponent - (bias + mantissa_bits))
    value = ops.where(ops.greater(byte, code), -size, size)
    return ops.where(ops.equal(byte, scalar(_SIGN, byte)), scalar(float("nan"), value), value)


def encoded(t: Tensor, data_type: dtypes.dtype) -> Tensor:
    """Round to the nearest float8, with ties to even."""
    mantissa_bits, bias = _FORMATS[data_type]
    t = cast_if_needed(t, dtypes.float32)
    size = ops.abs(t)
    own_exponent = ops.bitcast(size, dtypes.int32) / 2**_FLOAT32_MANTISSA_BITS - _FLOAT32_BIAS
    exponent = ops.clip(own_exponent, 1 - bias, bias)
    steps = ops.round(size * _power_of_two(mantissa_bits - exponent))
    code = steps + ops.cast((exponent + (bias - 1)) * 2**mantissa_bits, dtypes.float32)
    sign = keep_where(ops.less(t * code, scalar(0, t)), scalar(_SIGN, t))
    byte = ops.where(ops.less(code, scalar(_SIGN, code)), code + sign, scalar(_SIGN, code))
    return ops.bitcast(ops.cast(byte, dtypes.uint8), data_type)
