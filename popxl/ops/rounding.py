"""Rounds to float16 as the chip can. The compiler adds these ops; programs ask for them through `ir.options`."""

from __future__ import annotations

from typing import Literal

import numpy as np

from popxl import dtypes, ops
from popxl._ir import Tensor, TensorSpec
from popxl.ops.composite import keep_where, scalar
from popxl.ops.define import Result, op
from popxl.ops.indexing import iota

Overflow = Literal["infinity", "nan", "saturate"]

_LARGEST = float(np.finfo(np.float16).max)
_KEPT_BITS = 0xFFFFE000  # of a float32. float16 keeps ten bits of its mantissa
_SMALLEST_NORMAL = float(np.finfo(np.float16).smallest_normal)


@op(elementwise=True)
def round_at_random(t: Tensor, position: Tensor, key: Tensor) -> Result:
    """One of the two float16 values around each float32, such that their mean is that number.

    The noise is a hash of two uint32 operands and the leading bits of `t`. So replicas that hold equal values
    round alike, and those that hold different values round independently.
    """
    return Result(TensorSpec(t.shape, dtypes.float16))


@round_at_random.expansion
def _(t: Tensor, position: Tensor, key: Tensor) -> Tensor:
    bits = ops.bitcast(t, dtypes.uint32)
    kept, sign = scalar(_KEPT_BITS, bits), ops.bitwise_and(bits, scalar(2**31, bits))
    noise = (position + ops.bitwise_and(bits, kept)) * 0x9E3779B9 + key
    noise = ops.bitwise_xor(noise, ops.shift_right(noise, scalar(15, bits))) * 0x846CA68B
    # Lifted, a subnormal is a normal number with the same spacing. Noise in the dropped bits may then carry.
    size, least = ops.abs(t), scalar(_SMALLEST_NORMAL, t)
    lift = keep_where(ops.less(size, least), least)
    noisy = ops.bitcast(size + lift, bits.dtype) + ops.shift_right(noise, scalar(19, bits))
    size = ops.bitcast(ops.bitwise_and(noisy, kept), t.dtype) - lift
    signed = ops.bitcast(ops.bitwise_or(ops.bitcast(size, bits.dtype), sign), t.dtype)
    return ops.where(ops.isnan(t), t, signed)


@op()
def round_to_float16(t: Tensor, key: Tensor | None = None, overflow: Overflow = "infinity") -> Result:
    """A float32 tensor as float16: to nearest, or with a scalar uint32 `key` at random."""
    return Result(TensorSpec(t.shape, dtypes.float16), key=key, overflow=overflow)


@round_to_float16.expansion
def _(t: Tensor, overflow: Overflow, key: Tensor | None = None) -> Tensor:
    if overflow == "saturate":
        t = ops.clip(t, -_LARGEST, _LARGEST)
    rounded = (
        ops.cast(t, dtypes.float16) if key is None else round_at_random(t, iota(t.shape, key.dtype), key)
    )
    return ops.where(ops.isinf(rounded), scalar(np.nan, rounded), rounded) if overflow == "nan" else rounded
