"""Ops on float8. A tensor carries no scale: each op multiplies by `2**log2_scale`, which it reads at run time."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NoReturn

from popxl import dtypes, ops
from popxl._base.arguments import Shape
from popxl._ir import Family, Tensor, TensorSpec
from popxl._ir.context import get_ir
from popxl.dtype_sets import COMPUTED_IN_FLOAT32, FLOAT8
from popxl.errors import DeviceApplicationError
from popxl.fp8_utils import LOG2_SCALES
from popxl.ops.casts import round_to_float8
from popxl.ops.checks import broadcast_spec, check_dtype, check_proportion
from popxl.ops.composite import scalar
from popxl.ops.conv import (
    NO_PADDING,
    UNIT_STEPS,
    PadType,
    checked_settings,
    conv_input_grad,
    conv_shape,
    conv_window,
    conv_with,
    transposed_window,
)
from popxl.ops.define import Result, op
from popxl.ops.linear_algebra import product_shape
from popxl.ops.transfers import as_check, call_host
from popxl.ops.utils import widened
from popxl.utils import Array

__all__ = [
    "conv_pow2scaled",
    "conv_transpose_pow2scaled",
    "matmul_pow2scaled",
    "pow2scale_cast_from_fp8",
    "pow2scale_cast_to_fp8",
]

_FLOAT32_BIAS, _FLOAT32_MANTISSA_BITS = 127, 23


def _check_scale(log2_scale: Tensor) -> None:
    if log2_scale.rank:
        raise ValueError(f"log2_scale must be a scalar, but has the shape {log2_scale.shape}")
    if log2_scale.dtype is not dtypes.int32:
        raise TypeError(f"log2_scale must be int32, not {log2_scale.dtype.name}")


def _check_product(log2_scale: Tensor, **factors: Tensor) -> None:
    for name, t in factors.items():
        if t.dtype not in FLOAT8:
            raise TypeError(
                f"`{name}` must be float8, not {t.dtype.name}. ops.pow2scale_cast_to_fp8 converts it"
            )
    _check_scale(log2_scale)


@as_check
def _refuse_scale(replica: int, log2_scale: Array) -> NoReturn:
    raise DeviceApplicationError(
        f"log2_scale is {log2_scale}, but must lie in [-32, 32). Clip it, or turn this check off with "
        "ir.options.throwIfLog2ScaleTensorNotInRange = False"
    )


def checked_factor(log2_scale: Tensor) -> Tensor:
    """`2**log2_scale` as float32, built from its bits so that it is exact. The range is checked on the way."""
    if get_ir().options.throwIfLog2ScaleTensorNotInRange:
        above_least = ops.bitcast(log2_scale - LOG2_SCALES.start, dtypes.uint32)  # what lies below wraps
        is_outside = ops.greater_equal(above_least, scalar(len(LOG2_SCALES), above_least))
        call_host(_refuse_scale, [log2_scale], when=is_outside)
    bits = ops.shift_left(log2_scale + _FLOAT32_BIAS, scalar(_FLOAT32_MANTISSA_BITS, log2_scale))
    return ops.bitcast(bits, dtypes.float32)


@op(colocated=False)
def pow2scale_cast_to_fp8(t: Tensor, log2_scale: Tensor, data_type: dtypes.DTypeLike) -> Result:
    """The 16-bit or 32-bit float `t` times `2**log2_scale`, rounded once to the float8 `data_type`.

    Overflow and infinity give NaN. `log2_scale` is an int32 scalar in [-32, 32).
    """
    data_type = dtypes.dtype.as_dtype(data_type)
    if data_type not in FLOAT8:
        raise TypeError(f"data_type must be float8_143 or float8_152, not {data_type.name}")
    _check_scale(log2_scale)
    check_dtype(t, COMPUTED_IN_FLOAT32)
    return Result(broadcast_spec((t,), data_type), data_type=data_type)


@pow2scale_cast_to_fp8.expansion
def _(t: Tensor, log2_scale: Tensor, data_type: dtypes.dtype) -> Tensor:
    factor = checked_factor(log2_scale)
    return round_to_float8(widened(t) * factor, data_type)


@op(colocated=False)
def pow2scale_cast_from_fp8(t: Tensor, log2_scale: Tensor, data_type: dtypes.DTypeLike) -> Result:
    """The float8 `t` times `2**log2_scale`, as a 16-bit or 32-bit float. A round trip negates the scale."""
    data_type = dtypes.dtype.as_dtype(data_type)
    if data_type not in COMPUTED_IN_FLOAT32:
        raise TypeError(f"data_type must be bfloat16, float16 or float32, not {data_type.name}")
    _check_scale(log2_scale)
    check_dtype(t, FLOAT8)
    return Result(broadcast_spec((t,), data_type), data_type=data_type)


@pow2scale_cast_from_fp8.expansion
def _(t: Tensor, log2_scale: Tensor) -> Tensor:
    factor = checked_factor(log2_scale)
    return ops.cast(t, dtypes.float32) * factor


@op(family=Family.MATMUL, colocated=("lhs", "rhs"))
def matmul_pow2scaled(
    lhs: Tensor, rhs: Tensor, log2_scale: Tensor, available_memory_proportion: float | None = None
) -> Result:
    """`matmul` of float8 operands in either format, times `2**log2_scale`, and only then rounded to float16."""
    _check_product(log2_scale, lhs=lhs, rhs=rhs)
    return Result(
        TensorSpec(product_shape(lhs, rhs), dtypes.float16),
        available_memory_proportion=check_proportion(available_memory_proportion),
    )


@matmul_pow2scaled.expansion
def _(lhs: Tensor, rhs: Tensor, log2_scale: Tensor, available_memory_proportion: float | None) -> Tensor:
    factor = checked_factor(log2_scale)
    lhs, rhs = (ops.cast(t, dtypes.float16) for t in (lhs, rhs))  # float16 holds both formats exactly
    return ops.matmul(lhs, rhs, available_memory_proportion, dtypes.float32) * factor


@op(family=Family.CONVOLUTION, colocated=("t", "weight"))
def conv_pow2scaled(
    t: Tensor,
    weight: Tensor,
    log2_scale: Tensor,
    stride: Iterable[int] | None = UNIT_STEPS,
    padding: Iterable[int] | None = NO_PADDING,
    dilation: Iterable[int] | None = UNIT_STEPS,
    groups: int = 1,
    pad_type: PadType = "not_set",
    available_memory_proportions: Iterable[float] | None = None,
    enable_conv_dithering: Iterable[int] | None = None,
) -> Result:
    """`conv` of float8 operands in either format, times `2**log2_scale`, and only then rounded to float16."""
    _check_product(log2_scale, t=t, weight=weight)
    window = conv_window(t, weight, stride, padding, dilation, groups, pad_type)
    settings = checked_settings(window, groups, available_memory_proportions)
    return Result(TensorSpec(conv_shape(t, weight, settings), dtypes.float16), **settings)


@op(family=Family.CONVOLUTION, colocated=("t", "weight"))
def conv_transpose_pow2scaled(
    t: Tensor,
    weight: Tensor,
    log2_scale: Tensor,
    stride: Iterable[int] | None = UNIT_STEPS,
    padding: Iterable[int] | None = NO_PADDING,
    dilation: Iterable[int] | None = UNIT_STEPS,
    groups: int = 1,
    pad_type: PadType = "not_set",
    output_padding: Iterable[int] | None = (),
    output_shape: Iterable[int] | None = (),
    available_memory_proportions: Iterable[float] | None = None,
    enable_conv_dithering: Iterable[int] | None = None,
) -> Result:
    """`conv_transpose` of float8 operands, times `2**log2_scale`, and only then rounded to float16."""
    _check_product(log2_scale, t=t, weight=weight)
    window, shape = transposed_window(
        t, weight, stride, padding, dilation, groups, pad_type, output_padding, output_shape
    )
    settings = checked_settings(window, groups, available_memory_proportions)
    return Result(TensorSpec(shape, dtypes.float16), shape=shape, **settings)


@conv_pow2scaled.expansion
def _(t: Tensor, weight: Tensor, log2_scale: Tensor, **settings: Any) -> Tensor:
    factor = checked_factor(log2_scale)
    return conv_with(ops.cast(t, dtypes.float32), ops.cast(weight, dtypes.float32), settings) * factor


@conv_transpose_pow2scaled.expansion
def _(t: Tensor, weight: Tensor, log2_scale: Tensor, shape: Shape, **settings: Any) -> Tensor:
    factor = checked_factor(log2_scale)
    t, weight = ops.cast(t, dtypes.float32), ops.cast(weight, dtypes.float32)
    return conv_input_grad(t, weight, shape, settings) * factor


for _quantised in (
    pow2scale_cast_to_fp8,
    pow2scale_cast_from_fp8,
    matmul_pow2scaled,
    conv_pow2scaled,
    conv_transpose_pow2scaled,
):
    _quantised.gradient(lambda: {})  # float8 cannot hold a gradient without a scale of its own
