"""Linear quantisation, and the products of quantised tensors."""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple

import numpy as np
import onnx

import popxl
from popxl import Tensor, ops
from popxl.importers.onnx import element_types
from popxl.importers.onnx.node import Node
from popxl.importers.onnx.operators.windows import Convolution, convolved
from popxl.importers.onnx.registry import operator
from popxl.importers.onnx.values import along, cast, sliced
from popxl.ops.checks import check_axis
from popxl.ops.utils import widened_to_float

_EXACT_TERMS = 256  # so many products of 8-bit differences add up exactly in float32


class Linear(NamedTuple):
    """The attributes that QuantizeLinear and DequantizeLinear share."""

    axis: int = 1
    block_size: int = 0
    output_dtype: int = 0

    def spread(self, parameter: Tensor, x: Tensor) -> Any:
        """A scale or a zero point, which is for the whole of `x`, for each position on an axis, or for each block."""
        if parameter.nelms == 1:
            return parameter.reshape(())
        axis = check_axis(self.axis, x.rank)
        if self.block_size:
            return sliced(ops.repeat_interleave(parameter, self.block_size, axis), axis, 0, x.shape[axis])
        return along(parameter, axis, x.rank)


def centred(x: Tensor, zero_point: Tensor | None) -> Tensor:
    """Codes less their zero point, as floats."""
    return widened_to_float(x) if zero_point is None else widened_to_float(x) - widened_to_float(zero_point)


def quantised(
    node: Node, scaled: Tensor, zero_point: Tensor | None, exact: np.dtype[Any], saturate: int = 1
) -> Tensor:
    """The nearest codes of a type, to values that have been divided by their scale."""
    node.result_type = exact
    is_integer = element_types.is_integer(exact)
    shifted = ops.round(widened_to_float(scaled)) if is_integer else widened_to_float(scaled)
    shifted = shifted if zero_point is None else shifted + cast(zero_point, shifted.dtype)
    if not is_integer:
        return element_types.rounded(shifted, exact, bool(saturate))
    limits = element_types.limits_of(exact)
    return ops.cast(ops.clip(shifted, limits.min, limits.max), node.conversion.dtype(exact))


@operator("QuantizeLinear")
def _quantize(
    node: Node,
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor | None = None,
    *,
    linear: Linear,
    precision: int = 0,
    saturate: int = 1,
) -> Tensor:
    default = element_types.numpy_type(linear.output_dtype or onnx.TensorProto.UINT8)
    exact = default if zero_point is None else node.exact_type(2)
    dtype = node.dtype(precision) if precision else popxl.float32 if scale.dtype.is_int else scale.dtype
    scaled = cast(x, dtype) / cast(linear.spread(scale, x), dtype)
    offset = None if zero_point is None else linear.spread(zero_point, x)
    return quantised(node, scaled, offset, exact, saturate)


@operator("DequantizeLinear")
def _dequantize(
    node: Node, x: Tensor, scale: Tensor, zero_point: Tensor | None = None, *, linear: Linear
) -> Tensor:
    steps = centred(x, None if zero_point is None else linear.spread(zero_point, x))
    y = steps * widened_to_float(linear.spread(scale, x))
    return cast(y, node.dtype(linear.output_dtype) if linear.output_dtype else scale.dtype)


def _per_row(parameter: Tensor) -> Tensor:
    return parameter.reshape((-1, 1)) if parameter.rank == 1 and parameter.nelms > 1 else parameter


@operator("MatMulInteger")
def _matmul_integer(
    node: Node, a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None
) -> Tensor:
    """Floats multiply far faster than integers do, so the sum is split into parts that they hold exactly."""
    left, right = centred(a, None if a_zero is None else _per_row(a_zero)), centred(b, b_zero)
    parts = [
        sliced(left, -1, start, start + _EXACT_TERMS)
        @ sliced(right, max(b.rank - 2, 0), start, start + _EXACT_TERMS)
        for start in range(0, max(a.shape[-1], 1), _EXACT_TERMS)
    ]
    return functools.reduce(ops.add, [ops.cast(part, popxl.int32) for part in parts])


@operator("QLinearMatMul")
def _qlinear_matmul(
    node: Node,
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor,
    y_scale: Tensor,
    y_zero: Tensor,
) -> Tensor:
    if a.dtype.is_int and b.dtype.is_int:
        product = widened_to_float(_matmul_integer(node, a, b, a_zero, b_zero))
    else:
        product = centred(a, _per_row(a_zero)) @ centred(b, b_zero)
    factor = widened_to_float(_per_row(a_scale)) * widened_to_float(b_scale) / widened_to_float(y_scale)
    return quantised(node, product * factor, y_zero, node.exact_type(7))


@operator("ConvInteger")
def _conv_integer(
    node: Node,
    x: Tensor,
    weight: Tensor,
    x_zero: Tensor | None = None,
    weight_zero: Tensor | None = None,
    *,
    conv: Convolution,
) -> Tensor:
    """The weight is split into digits small enough for float32 to sum their products exactly."""
    image = centred(x, x_zero)
    rest = centred(weight, None if weight_zero is None else along(weight_zero, 0, weight.rank))
    bits = min(max(int(math.log2(_EXACT_TERMS * 256 / math.prod(weight.shape[1:]))), 1), 8)
    parts: list[Tensor] = []
    for shift in range(0, 8, bits):
        digit = rest % 2**bits
        rest = (rest - digit) / 2**bits
        parts.append(ops.cast(convolved(node, image, digit, conv=conv), popxl.int32) * 2**shift)
    return functools.reduce(ops.add, parts)


@operator("QLinearConv")
def _qlinear_conv(
    node: Node,
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    weight_zero: Tensor,
    y_scale: Tensor,
    y_zero: Tensor,
    bias: Tensor | None = None,
    *,
    conv: Convolution,
) -> Tensor:
    total = _conv_integer(node, x, weight, x_zero, weight_zero, conv=conv)
    total = total if bias is None else total + along(bias, 1, x.rank)
    scaled = widened_to_float(total) * along(x_scale * weight_scale / y_scale, 1, x.rank)
    return quantised(node, scaled, y_zero, node.exact_type(7))
