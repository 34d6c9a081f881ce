"""Values narrower than a byte, as quantised weights are stored."""

from __future__ import annotations

import numpy as np

from popxl import dtypes, ops
from popxl._ir import Tensor, TensorSpec
from popxl.dtype_sets import INTEGERS
from popxl.ops.checks import check_axis, check_dtype
from popxl.ops.composite import scalar
from popxl.ops.define import Result, op

__all__ = ["unpack_4bit"]


@op(differentiable=False)
def unpack_4bit(t: Tensor, signed: bool = False, high_first: bool = False) -> Result:
    """Replace each integer of the last axis by its 4-bit fields, the lowest first unless `high_first`.

    The result is uint8 from 0 to 15, or if `signed`, int8 from -8 to 7 in two's complement.
    """
    check_dtype(t, INTEGERS)
    length = t.shape[check_axis(-1, t.rank)] * 2 * t.dtype.itemsize
    spec = TensorSpec((*t.shape[:-1], length), dtypes.int8 if signed else dtypes.uint8)
    return Result(spec, signed=bool(signed), high_first=bool(high_first))


@unpack_4bit.expansion
def _(t: Tensor, signed: bool, high_first: bool) -> Tensor:
    shifts = np.arange(0, 8 * t.dtype.itemsize, 4)
    shifted = ops.shift_right(t.reshape_((*t.shape, 1)), scalar(shifts[::-1] if high_first else shifts, t))
    fields = ops.bitwise_and(shifted, scalar(15, t))
    if signed:
        fields = ops.cast(ops.bitwise_xor(fields, scalar(8, t)), dtypes.int8) - 8
    return fields.reshape_((*t.shape[:-1], t.shape[-1] * len(shifts)))
