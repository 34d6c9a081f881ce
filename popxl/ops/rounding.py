"""Rounds to float16 as the chip can. The compiler adds these ops; programs ask for them through `ir.options`."""

from __future__ import annotations

from typing import Literal

import numpy as np

from popxl import dtypes, ops
from popxl._ir import Tensor, TensorSpec
from popxl.ops.composite import scalar
from popxl.ops.define import Result, op
from popxl.ops.indexing import iota

Overflow = Literal["infinity", "nan", "saturate"]

_LARGEST = float(np.finfo(np.float16).max)
_EXPONENT_BITS, _KEPT_BITS = 0x7F800000, 0xFFFFE000  # of a float32. float16 keeps ten bits of its mantissa


@op(elementwise=True)
def round_at_random(t: Tensor, counter: Tensor) -> Result:
    """One of the two float16 values around each float32, still as float32, whose mean is that number.

    The noise is a hash of the bits of `counter` and the leading bits of `t`. So replicas that hold equal values
    round alike, and those that hold different values round independently.
    """
    return Result(t.spec)


@round_at_random.expansion
def _(t: Tensor, counter: Tensor) -> Tensor:
    bits = ops.bitcast(t, dtypes.uint32)
    noise = ops.bitcast(counter, dtypes.uint32) + ops.bitwise_and(bits, scalar(_KEPT_BITS, bits))
    for shift, factor in ((16, 0x7FEB352D), (15, 0x846CA68B)):
        noise = ops.bitwise_xor(noise, ops.shift_right(noise, scalar(shift, bits))) * scalar(factor, bits)
    uniform = ops.cast(ops.shift_right(noise, scalar(8, bits)), t.dtype) * 2.0**-24
    binade = ops.bitcast(ops.bitwise_and(bits, scalar(_EXPONENT_BITS, bits)), t.dtype)
    spacing = ops.clip(binade, 2.0**-14, 2.0**16) * 2.0**-10
    steps = ops.abs(t) / spacing
    below = ops.floor(steps)
    size = ops.where(ops.greater(steps - below, uniform), below + 1.0, below) * spacing
    sign = ops.bitwise_and(bits, scalar(2**31, bits))
    return ops.bitcast(ops.bitwise_or(ops.bitcast(size, dtypes.uint32), sign), t.dtype)


@op()
def round_to_float16(t: Tensor, key: Tensor | None = None, overflow: Overflow = "infinity") -> Result:
    """A float32 tensor as float16: to nearest, or with a scalar uint32 `key` at random."""
    return Result(TensorSpec(t.shape, dtypes.float16), key=key, overflow=overflow)


@round_to_float16.expansion
def _(t: Tensor, overflow: Overflow, key: Tensor | None = None) -> Tensor:
    if overflow == "saturate":
        t = ops.clip(t, -_LARGEST, _LARGEST)
    if key is not None:
        t = round_at_random(t, ops.bitcast(iota(t.shape, dtypes.uint32) + key, t.dtype))
    rounded = ops.cast(t, dtypes.float16)
    return ops.where(ops.isinf(rounded), scalar(np.nan, rounded), rounded) if overflow == "nan" else rounded
