"""The float8 ops as PopLibs' casts and products."""

from __future__ import annotations

from typing import Any

from popxl import dtypes, ops
from popxl._base.arguments import Shape
from popxl._ir import OpKind, Rule, Tensor
from popxl.backends.poplar.library_ops import FORMAT_BITS, float8_product, quarter_cast
from popxl.compiler.target import OpQuery
from popxl.ops.casts import round_to_float8
from popxl.ops.composite import scalar
from popxl.ops.conv import conv_input_grad, conv_shape
from popxl.ops.float8 import checked_factor
from popxl.ops.linear_algebra import product_shape

# Halfway from the largest number to the next power of two.
_LEAST_OVERFLOW = {dtypes.float8_143: 248, dtypes.float8_152: 61440}
_SCALE_BITS = 0x3F


def _encoded(t: Tensor, data_type: dtypes.dtype) -> Tensor:
    """Overflow gives NaN whatever the chip's mode is."""
    fits = ops.less(ops.abs(t), scalar(_LEAST_OVERFLOW[data_type], t))
    return quarter_cast(ops.where(fits, t, scalar(float("nan"), t)), data_type)


def _product(
    kind: OpKind, first: Tensor, second: Tensor, log2_scale: Tensor, shape: Shape, settings: dict[str, Any]
) -> Tensor:
    factor = checked_factor(log2_scale)
    metadata = ops.bitwise_and(log2_scale, scalar(_SCALE_BITS, log2_scale)) + FORMAT_BITS[first.dtype]
    operands = (first, second, ops.cast(metadata, dtypes.uint8), factor)
    return float8_product(*operands, kind, shape, tuple(settings.items()))


def _matmul(lhs: Tensor, rhs: Tensor, log2_scale: Tensor, **settings: Any) -> Tensor:
    settings = {**settings, "partials_type": None}
    return _product(ops.matmul.kind, lhs, rhs, log2_scale, product_shape(lhs, rhs), settings)


def _convolution(t: Tensor, weight: Tensor, log2_scale: Tensor, **settings: Any) -> Tensor:
    return _product(ops.conv.kind, t, weight, log2_scale, conv_shape(t, weight, settings), settings)


def _transposed(t: Tensor, weight: Tensor, log2_scale: Tensor, shape: Shape, **settings: Any) -> Tensor:
    return _product(conv_input_grad.kind, t, weight, log2_scale, shape, settings)


_PRODUCTS = {
    ops.matmul_pow2scaled.kind: Rule(_matmul),
    ops.conv_pow2scaled.kind: Rule(_convolution),
    ops.conv_transpose_pow2scaled.kind: Rule(_transposed),
}
EXPANSIONS = {round_to_float8.kind: Rule(_encoded), **_PRODUCTS}


def is_beyond_poplin(query: OpQuery) -> bool:
    """Whether it is a float8 product that is empty or cropped. Its own expansion then widens the operands."""
    return query.definition in _PRODUCTS and (
        min(query.attributes.get("padding") or [0]) < 0 or any(0 in spec.shape for spec in query.specs)
    )
