"""The operators that onnxruntime's quantisers write."""

from __future__ import annotations

import dataclasses
from typing import Any, Literal

import numpy as np

import popxl
from popxl import Tensor, ops
from popxl.importers.axes import moved
from popxl.importers.onnx.node import Node
from popxl.importers.onnx.operators.contrib_attention import Heads, self_attention
from popxl.importers.onnx.operators.contrib_layers import biased, embed_layer_norm
from popxl.importers.onnx.operators.indexing import in_range
from popxl.importers.onnx.operators.products import product_of
from popxl.importers.onnx.operators.quantisation import Linear, centred, quantised
from popxl.importers.onnx.operators.windows import Pool
from popxl.importers.onnx.registry import RULES, operator, standard
from popxl.importers.onnx.values import Operand, Value, cast, numpy_dtype, sliced
from popxl.importers.tensors import from_front
from popxl.ops.checks import check_axis
from popxl.ops.composite import scalar
from popxl.ops.utils import widened, widened_to_float

Bits = Literal[2, 4, 8]

for _name in ("QuantizeLinear", "DequantizeLinear"):
    RULES["com.microsoft", _name] = RULES["", _name]


def _unpacked(t: Tensor, bits: int) -> Tensor:
    """Each byte of the last axis as its fields, the lowest first."""
    if bits != 2:
        return ops.unpack_4bit(t) if bits == 4 else t
    fields = ops.shift_right(ops.unsqueeze(t, t.rank), scalar(np.arange(0, 8, 2), t))
    return ops.bitwise_and(fields, scalar(3, t)).reshape((*t.shape[:-1], 4 * t.shape[-1]))


@operator("com.microsoft.MatMulNBits")
def _matmul_n_bits(
    node: Node,
    x: Tensor,
    codes: Tensor,
    scales: Tensor,
    zero_points: Tensor | None = None,
    groups: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: Bits = 4,
    accuracy_level: Literal[0, 1, 2, 3, 4] = 0,
    weight_prepacked: Literal[0] = 0,
) -> Tensor:
    """The weight stays packed, and is expanded for each product. `accuracy_level` only permits a rougher one."""
    blocks = -(-K // block_size)
    if codes.dtype is not popxl.uint8 or codes.nelms * 8 != N * blocks * block_size * bits:
        raise ValueError(
            f"{codes.spec} does not hold {N} rows of {blocks} blocks of {block_size} {bits}-bit codes"
        )
    if scales.nelms != N * blocks:
        raise ValueError(f"it has {scales.nelms} scales for {N} rows of {blocks} blocks")
    if zero_points is None:
        zero_points = scalar(2 ** (bits - 1), scales)
    elif zero_points.dtype.is_int:
        zero_points = sliced(_unpacked(zero_points.reshape((N, -1)), bits), 1, 0, blocks)

    def spread(parameter: Tensor) -> Tensor:
        if not parameter.rank:
            return parameter
        if groups is None:
            return parameter.reshape((N, blocks, 1))
        at = in_range(node, sliced(groups, 0, 0, K), blocks, what="a group")
        return ops.gather(parameter.reshape((N, blocks)), at, 1, zero_OOR=True)

    values = _unpacked(codes.reshape((N, blocks, -1)), bits)
    values = values if groups is None else sliced(values.reshape((N, -1)), 1, 0, K)
    weight = (centred(values, spread(zero_points)) * widened(spread(scales))).reshape((N, -1))
    weight = weight if weight.shape[1] == K else sliced(weight, 1, 0, K)
    return cast(biased(product_of(node, widened(x), weight.T, rounds=False), bias), x.dtype)


@operator("com.microsoft.GatherBlockQuantized")
def _gather_blocks(
    node: Node,
    codes: Tensor,
    indices: Tensor,
    scales: Tensor,
    zero_points: Tensor | None = None,
    *,
    bits: Bits = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Tensor:
    """Only the chosen rows are expanded. An index that is out of range gives zeros."""
    axis, blocked = check_axis(gather_axis, codes.rank), check_axis(quantize_axis, codes.rank)
    is_bytes = node.exact_type(0) == np.uint8
    width = bits if is_bytes else 8
    if width < 8 and not axis < blocked == codes.rank - 1:
        raise ValueError("packed codes must be quantised along their last axis, and gathered along another")
    at, size = from_front(indices, codes.shape[axis]).flatten(), codes.shape[blocked] * 8 // width
    block = block_size or size
    if scales.shape[blocked] != -(-size // block):
        raise ValueError(f"scales of the shape {scales.shape} do not fit {size} codes in blocks of {block}")
    at = ops.masked_fill(at, ops.greater_equal(at, scalar(codes.shape[axis], at)), -1)
    values = _unpacked(ops.gather(codes, at, axis, zero_OOR=True), width)

    def spread(parameter: Tensor, bits: int = 8) -> Any:
        if axis == blocked:
            return ops.gather(parameter, ops.floor_divide(at, scalar(block, at)), axis, zero_OOR=True)
        rows = ops.minimum(at, scalar(parameter.shape[axis] - 1, at))  # one scale may serve them all
        chosen = _unpacked(ops.gather(parameter, rows, axis, zero_OOR=True), bits)
        return Linear(blocked, block).spread(chosen, values)

    default = scalar(2 ** (bits - 1), values) if is_bytes else None
    y = centred(values, default if zero_points is None else spread(zero_points, width)) * widened(
        spread(scales)
    )
    return cast(y, scales.dtype).reshape((*y.shape[:axis], *indices.shape, *y.shape[axis + 1 :]))


def _real(x: Tensor, scale: Tensor, zero: Tensor | None) -> Tensor:
    return centred(x, None if zero is None else zero.reshape(())) * widened(scale).reshape(())


def _coded(node: Node, y: Tensor, scale: Tensor, zero: Tensor | None, like: Tensor) -> Tensor:
    offset = None if zero is None else zero.reshape(())
    return quantised(node, y / widened(scale).reshape(()), offset, numpy_dtype(like))


@operator("com.microsoft.QLinearAdd", "com.microsoft.QLinearMul")
def _binary(
    node: Node,
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor | None,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor | None,
    y_scale: Tensor,
    y_zero: Tensor | None = None,
) -> Tensor:
    name = node.proto.op_type.removeprefix("QLinear")
    y = standard(name, node, _real(a, a_scale, a_zero), _real(b, b_scale, b_zero))
    return _coded(node, y, y_scale, y_zero, a)


@operator("com.microsoft.QLinearWhere")
def _where(
    node: Node,
    condition: Tensor,
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor,
    y_scale: Tensor,
    y_zero: Tensor,
) -> Tensor:
    y = ops.where(condition, _real(a, a_scale, a_zero), _real(b, b_scale, b_zero))
    return _coded(node, y, y_scale, y_zero, a)


@operator("com.microsoft.QLinearConcat")
def _concat(node: Node, y_scale: Tensor, y_zero: Tensor, *triples: Tensor, axis: int) -> Tensor:
    if not triples or len(triples) % 3:
        raise ValueError("each tensor must come with its scale and its zero point")
    parts = [_real(*triples[start : start + 3]) for start in range(0, len(triples), 3)]
    return _coded(node, ops.concat(parts, axis), y_scale, y_zero, y_zero)


@operator("com.microsoft.QLinearSigmoid")
def _sigmoid(
    node: Node, x: Tensor, scale: Tensor, zero: Tensor | None, y_scale: Tensor, y_zero: Tensor | None = None
) -> Tensor:
    return _coded(node, ops.sigmoid(_real(x, scale, zero)), y_scale, y_zero, x)


@operator("com.microsoft.QLinearLeakyRelu")
def _leaky_relu(
    node: Node,
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None,
    y_scale: Tensor,
    y_zero: Tensor | None = None,
    *,
    alpha: float = 0.01,
) -> Tensor:
    return _coded(node, standard("LeakyRelu", node, _real(x, scale, zero), alpha=alpha), y_scale, y_zero, x)


@operator("com.microsoft.QLinearSoftmax")
def _softmax(
    node: Node,
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None,
    y_scale: Tensor,
    y_zero: Tensor | None = None,
    *,
    opset: int,
    axis: int = -1,
) -> Tensor:
    y = standard("Softmax", dataclasses.replace(node, opset=opset), _real(x, scale, zero), axis=axis)
    return _coded(node, y, y_scale, y_zero, x)


@operator("com.microsoft.QLinearAveragePool")
def _average_pool(
    node: Node,
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None,
    y_scale: Tensor,
    y_zero: Tensor | None = None,
    *,
    pool: Pool,
    count_include_pad: int = 0,
    channels_last: int = 0,
) -> Tensor:
    channels = -1 if channels_last else 1
    image = moved(_real(x, scale, zero), channels, 1)
    y = standard("AveragePool", node, image, count_include_pad=count_include_pad, **pool._asdict())
    return _coded(node, moved(y, 1, channels), y_scale, y_zero, x)


@operator("com.microsoft.QLinearGlobalAveragePool")
def _global_average_pool(
    node: Node,
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None,
    y_scale: Tensor,
    y_zero: Tensor | None = None,
    *,
    channels_last: int = 0,
) -> Tensor:
    axes = range(1, x.rank - 1) if channels_last else range(2, x.rank)
    return _coded(node, ops.mean(_real(x, scale, zero), axes, keepdims=True), y_scale, y_zero, x)


@operator("com.microsoft.QGemm")
def _gemm(
    node: Node,
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor,
    c: Tensor | None = None,
    y_scale: Tensor | None = None,
    y_zero: Tensor | None = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    total = standard("MatMulInteger", node, a.T if transA else a, b.T if transB else b, a_zero, b_zero)
    y = widened_to_float(biased(total, c)) * (a_scale * b_scale * alpha)
    return y if y_scale is None else _coded(node, y, y_scale, y_zero, a if y_zero is None else y_zero)


@operator("com.microsoft.MatMulIntegerToFloat")
def _scaled_product(
    node: Node,
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    a_zero: Tensor | None = None,
    b_zero: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    total = widened_to_float(standard("MatMulInteger", node, a, b, a_zero, b_zero))
    return cast(biased(total * (widened(a_scale) * widened(b_scale)), bias), a_scale.dtype)


@operator("com.microsoft.DynamicQuantizeMatMul", in_float32=True)
def _dynamic_product(
    node: Node,
    a: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    low, high = ops.minimum(ops.min(a), scalar(0, a)), ops.maximum(ops.max(a), scalar(0, a))
    scale = ops.masked_fill(ops.div(high - low, scalar(255, a)), ops.equal(high, low), 1)
    zero = ops.round(-low / scale)
    codes = ops.clip(ops.round(a / scale) + zero, 0, 255)
    return _scaled_product(node, codes, b, scale, b_scale, zero, b_zero, bias)


@operator("com.microsoft.QAttention")
def _attention(
    node: Node,
    x: Tensor,
    weights: Tensor,
    bias: Tensor,
    x_scale: Tensor,
    weight_scale: Tensor,
    mask: Tensor | None = None,
    x_zero: Tensor | None = None,
    weight_zero: Tensor | None = None,
    past: Tensor | None = None,
    *,
    heads: Heads,
    do_rotary: Literal[0] = 0,
    past_present_share_buffer: Literal[0] = 0,
) -> Value:
    projected = _scaled_product(node, x, weights, x_scale, weight_scale, x_zero, weight_zero, bias)
    return self_attention(node, projected, mask, past, None, heads)


@operator("com.microsoft.QEmbedLayerNormalization")
def _embed_layer_norm(
    node: Node, ids: Operand, segment_ids: Operand | None, *others: Tensor, epsilon: float = 1e-12
) -> Value:
    """The others are three tables, gamma and beta, then the mask, then those five's scales and zero points."""
    if len(others) != 16:
        raise ValueError(f"it has {2 + len(others)} inputs, but takes 18")
    tables: list[Any] = [
        None if t is None else _real(t, others[6 + i], others[11 + i]) for i, t in enumerate(others[:5])
    ]
    return embed_layer_norm(node, ids, segment_ids, *(*tables, others[5]), epsilon=epsilon)[:2]
