"""The norms, activations and products that onnxruntime's optimiser fuses."""

from __future__ import annotations

from typing import Any, Literal

import popxl
from popxl import Tensor, ops
from popxl.importers.axes import moved
from popxl.importers.onnx.fusion import last_axis_layer_norm
from popxl.importers.onnx.node import Node
from popxl.importers.onnx.operators.norms import Norm, row_statistics
from popxl.importers.onnx.operators.products import product_of
from popxl.importers.onnx.operators.windows import Convolution, convolved
from popxl.importers.onnx.registry import operator, standard
from popxl.importers.onnx.values import Operand, Value, cast, filled, sliced
from popxl.ops.checks import check_axis
from popxl.ops.utils import widened

GemmActivation = Literal[
    "", "Elu", "HardSigmoid", "LeakyRelu", "Relu", "Selu", "Sigmoid", "Softplus", "Softsign", "Tanh", "ThresholdedRelu"
]  # fmt: skip
ConvActivation = Literal["", "Clip", "HardSigmoid", "HardSwish", "LeakyRelu", "Relu", "Sigmoid", "Tanh"]

_PARAMETERS = {"Clip": ("min", "max"), "HardSigmoid": ("alpha", "beta"), "LeakyRelu": ("alpha",)}


def biased(x: Tensor, bias: Tensor | None) -> Tensor:
    """`x` plus a bias, if there is one."""
    return x if bias is None else x + cast(bias, x.dtype)


@operator("com.microsoft.Gelu", "com.microsoft.BiasGelu", in_float32=True)
def _gelu(node: Node, x: Tensor, bias: Tensor | None = None) -> Tensor:
    return ops.geluerf(biased(x, bias))


@operator("com.microsoft.FastGelu", in_float32=True)
def _fast_gelu(node: Node, x: Tensor, bias: Tensor | None = None) -> Tensor:
    return ops.gelu(biased(x, bias))


@operator("com.microsoft.QuickGelu", in_float32=True)
def _quick_gelu(node: Node, x: Tensor, *, alpha: float = 1.702) -> Value:
    return standard("Swish", node, x, alpha=alpha)


def _inverse_rms(x: Tensor, axis: int, epsilon: float) -> Tensor:
    axes = range(check_axis(axis, x.rank), x.rank)
    return ops.rsqrt(ops.mean(ops.square(widened(x)), axes, keepdims=True) + epsilon)


@operator("SimplifiedLayerNormalization", "com.microsoft.SimplifiedLayerNormalization")
def _simplified_norm(node: Node, x: Tensor, scale: Tensor, *, norm: Norm) -> Value:
    y = standard("RMSNormalization", node, x, scale, **norm._asdict())
    if not node.wants(1):
        return y
    return y, cast(_inverse_rms(x, norm.axis, norm.epsilon), node.dtype(norm.stash_type))


def _layer_norm(x: Tensor, gamma: Tensor, beta: Tensor | None, epsilon: float) -> Tensor:
    shift = filled(gamma.shape, 0, x) if beta is None else cast(beta, x.dtype)
    return last_axis_layer_norm(x, cast(gamma, x.dtype), shift, epsilon)


@operator("com.microsoft.SkipLayerNormalization")
def _skip_norm(
    node: Node,
    x: Tensor,
    skip: Tensor,
    gamma: Tensor,
    beta: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
) -> Value:
    total = biased(widened(x) + widened(skip), bias)
    statistics: list[Tensor | None] = [None, None]
    if node.wants(1) or node.wants(2):
        rows = row_statistics(total, total.nelms // total.shape[-1], epsilon)
        statistics = [t.reshape((*total.shape[:-1], 1)) for t in rows]
    return cast(_layer_norm(total, gamma, beta, epsilon), x.dtype), *statistics, cast(total, x.dtype)


@operator("com.microsoft.SkipSimplifiedLayerNormalization")
def _skip_simplified_norm(
    node: Node, x: Tensor, skip: Tensor, gamma: Tensor, bias: Tensor | None = None, *, epsilon: float = 1e-12
) -> Value:
    total = biased(widened(x) + widened(skip), bias)
    y = cast(ops.rms_norm(total, cast(gamma, total.dtype), epsilon), x.dtype)
    mean = filled((*total.shape[:-1], 1), 0, total) if node.wants(1) else None
    return y, mean, _inverse_rms(total, -1, epsilon) if node.wants(2) else None, cast(total, x.dtype)


@operator("com.microsoft.EmbedLayerNormalization")
def embed_layer_norm(
    node: Node,
    ids: Operand,
    segment_ids: Operand | None,
    words: Tensor,
    positions: Tensor,
    segments: Tensor | None,
    gamma: Tensor,
    beta: Tensor,
    mask: Tensor | None = None,
    position_ids: Operand | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: Literal[0, 1] = 1,
) -> tuple[Tensor, Tensor, Tensor]:
    """The normalised sum of BERT's embeddings, the length of each sequence, and the sum itself."""
    batch, length = ids.shape
    if (segment_ids is None) != (segments is None):
        raise ValueError("it needs both the segments' ids and their embeddings, or neither")
    if position_ids is None and length > len(positions):
        raise ValueError(f"it has {length} tokens, but embeddings for only {len(positions)} positions")
    total = widened(sliced(positions, 0, 0, length)) if position_ids is None else None
    for table, at in ((words, ids), (positions, position_ids), (segments, segment_ids)):
        if at is not None:
            total = biased(widened(standard("Gather", node, table, at)), total)
    assert total is not None
    if mask is None:
        lengths = ops.broadcast_to(popxl.constant(0, popxl.int32), (batch,))
    else:
        lengths = ops.sum(cast(mask, popxl.int32), 1)
    return cast(_layer_norm(total, gamma, beta, epsilon), words.dtype), lengths, cast(total, words.dtype)


@operator("com.microsoft.FusedMatMul")
def _fused_matmul(
    node: Node,
    a: Tensor,
    b: Tensor,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Tensor:
    def arranged(t: Tensor, batch_is_inside: int, is_transposed: int) -> Tensor:
        t = moved(t, 0, -2) if batch_is_inside else t
        return moved(t, -1, -2) if is_transposed and t.rank > 1 else t

    left, right = arranged(a, transBatchA, transA), arranged(b, transBatchB, transB)
    product = product_of(node, left, right, rounds=alpha == 1)
    return product if alpha == 1 else cast(widened(product) * alpha, a.dtype)


def _activated(node: Node, x: Tensor, activation: str, parameters: dict[str, Any]) -> Tensor:
    if activation == "Clip":
        return ops.clip(x, parameters["min"], parameters["max"])
    return cast(standard(activation or "Identity", node, widened(x), **parameters), x.dtype)


@operator("com.microsoft.FusedGemm")
def _fused_gemm(
    node: Node,
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    activation: GemmActivation = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
) -> Tensor:
    y = standard("Gemm", node, a, b, c, alpha=alpha, beta=beta, transA=transA, transB=transB)
    given = {"alpha": activation_alpha, "beta": activation_beta, "gamma": activation_gamma}
    return _activated(node, y, activation, {name: x for name, x in given.items() if x is not None})


@operator("com.microsoft.FusedConv")
def _fused_conv(
    node: Node,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    *,
    conv: Convolution,
    activation: ConvActivation = "",
    activation_params: list[float] | None = None,
) -> Tensor:
    names, given = _PARAMETERS.get(activation, ()), activation_params or []
    if len(given) != len(names):
        raise ValueError(f"the activation {activation!r} takes {len(names)} parameters, not {len(given)}")
    y = biased(convolved(node, x, weight, bias, conv=conv), residual)
    return _activated(node, y, activation, dict(zip(names, given, strict=True)))
