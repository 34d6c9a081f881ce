"""ONNX's element types. Those that popxl lacks, such as int4, are emulated: a wider dtype holds their values.

So is bfloat16, which an IPU lacks, unless `keep_bfloat16` is set.
"""

from __future__ import annotations

from typing import Any

import ml_dtypes
import numpy as np
from onnx import TensorProto, helper

import popxl
from popxl import Tensor, ops
from popxl.errors import ModelImportError
from popxl.ops.composite import scalar
from popxl.utils import Array, downcast_np_dtypes

_EXPONENT_BITS, _FRACTION_BITS = 0x7F800000, 0x007FFFFF


def numpy_type(element_type: int) -> np.dtype[Any]:
    """The exact NumPy dtype, which may be one of ml_dtypes'."""
    if element_type == TensorProto.STRING:
        raise ModelImportError("string tensors are not supported")
    try:
        return np.dtype(helper.tensor_dtype_to_np_dtype(element_type))
    except KeyError:
        raise ModelImportError(f"{element_type} is not an element type that onnx knows") from None


def is_emulated(exact: np.dtype[Any], keep_bfloat16: bool = False) -> bool:
    """Whether a wider dtype holds this one's values."""
    return exact.type.__module__ != "numpy" and not (keep_bfloat16 and exact == ml_dtypes.bfloat16)


def is_integer(exact: np.dtype[Any]) -> bool:
    """Whether this is an integer type of any width."""
    return "int" in exact.name


def limits_of(exact: np.dtype[Any]) -> Any:
    """The `iinfo` or the `finfo` of a type."""
    describe: Any = ml_dtypes.iinfo if is_integer(exact) else ml_dtypes.finfo
    return describe(exact)


def holder(exact: np.dtype[Any], keep_bfloat16: bool = False) -> np.dtype[Any]:
    """The dtype that holds this one's values on the host."""
    if not is_emulated(exact, keep_bfloat16):
        return exact
    if not is_integer(exact):
        return np.dtype(np.float32)
    return np.dtype(np.uint8 if exact.name.startswith("u") else np.int8)


def tensor_dtype(exact: np.dtype[Any], downcast: bool | None, keep_bfloat16: bool = False) -> popxl.dtype:
    """The dtype of a graph's input for this type. With `downcast`, a 64-bit type becomes a 32-bit one."""
    held = holder(exact, keep_bfloat16)
    return popxl.dtype.as_dtype(downcast_np_dtypes.get(held, held) if downcast else held)


def narrowed(array: Array, dtype: popxl.dtype) -> Array:
    """An array in the dtype that holds it in a graph. Integers must survive that."""
    wanted = dtype.as_numpy()
    if array.dtype.kind in "iu" and array.dtype.itemsize > wanted.itemsize and array.size:
        limits = np.iinfo(wanted)
        if (lost := array[(array < limits.min) | (array > limits.max)]).size:
            raise ModelImportError(f"the value {lost[0]} does not fit {wanted}: keep its tensor in 64 bits")
    with np.errstate(over="ignore"):
        return array.astype(wanted, copy=False)


def rounded(t: Tensor, exact: np.dtype[Any], saturate: bool = True, round_mode: str = "up") -> Tensor:
    """A cast to an emulated type: the nearest of its values, in the dtype that holds them."""
    if is_integer(exact):
        limits, whole = limits_of(exact), ops.cast(t, popxl.int32)
        wrapped = ops.bitwise_and(whole - limits.min, scalar(2**limits.bits - 1, whole)) + limits.min
        if t.dtype.is_floating_point:  # out of range it is undefined, and onnx's own tests expect 0
            wrapped = ops.where(ops.equal(wrapped, whole), wrapped, scalar(0, whole))
        return ops.cast(wrapped, popxl.dtype.as_dtype(holder(exact)))
    wide = ops.cast(t, popxl.float32)
    fixed = ops.detach(wide)
    if exact.name == "float8_e8m0fnu":
        return _power_of_two(fixed, saturate, round_mode)
    nearest = _nearest_float(fixed, exact, saturate)
    # Rounding has no slope of its own, but a cast passes its gradient on.
    return nearest - ops.where(ops.isfinite(fixed), fixed - wide, scalar(0, wide))


def _exponent_only(bits: Tensor) -> Tensor:
    """The power of two that a float32 with these bits has as its exponent."""
    return ops.bitcast(ops.bitwise_and(bits, scalar(_EXPONENT_BITS, bits)), popxl.float32)


def _nearest_float(t: Tensor, exact: np.dtype[Any], saturate: bool) -> Tensor:
    limits = limits_of(exact)
    largest = float(limits.max)
    if limits.bits < 8 or (limits.bits == 8 and saturate):
        t = ops.clip(t, -largest, largest)
    power = _exponent_only(ops.bitcast(t, popxl.int32))
    step = ops.clip(power, float(limits.smallest_normal), largest) * float(limits.eps)
    nearest = ops.round(t / step) * step
    overflow = float(np.array(np.inf, np.float32).astype(exact).astype(np.float32))
    nearest = ops.where(ops.greater(ops.abs(nearest), scalar(largest, t)), t * overflow, nearest)
    nan = float(np.array(np.nan, np.float32).astype(exact).astype(np.float32))
    return nearest if np.isnan(nan) else ops.where(ops.isnan(t), scalar(nan, t), nearest)


def _power_of_two(t: Tensor, saturate: bool, round_mode: str) -> Tensor:
    """float8e8m0 has only the powers of two from 2**-127 to 2**127."""
    carry = {"up": _FRACTION_BITS, "nearest": _FRACTION_BITS // 2 + 1, "down": 0}[round_mode]
    power = _exponent_only(ops.bitcast(ops.abs(t), popxl.int32) + carry)
    power = ops.clip(power, 2.0**-127, 2.0**127 if saturate else np.inf)
    return ops.where(ops.isfinite(t) & ops.isfinite(power), power, scalar(np.nan, t))
