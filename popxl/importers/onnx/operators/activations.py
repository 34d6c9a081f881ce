"""Activations, and the softmax family."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Literal

import numpy as np

from popxl import Tensor, ops
from popxl.importers.axes import moved
from popxl.importers.onnx.node import Node
from popxl.importers.onnx.operators.arithmetic import unary
from popxl.importers.onnx.registry import operator
from popxl.importers.onnx.values import cast
from popxl.ops.checks import check_axis
from popxl.ops.composite import scalar
from popxl.ops.utils import widened


def softsign(x: Tensor) -> Tensor:
    """`x / (1 + abs(x))`."""
    return x / (1 + ops.abs(x))


unary("HardSwish", lambda x: x * (ops.clip(x + 3, 0, 6) / 6), in_float32=True)
unary("Mish", lambda x: x * ops.tanh(ops.softplus(x)), in_float32=True)
unary("Relu", lambda x: ops.maximum(x, scalar(0, x)) if x.dtype.is_int else ops.relu(x))
unary("Sigmoid", ops.sigmoid)
unary("Softplus", ops.softplus)
unary("Softsign", softsign, in_float32=True)


@operator("Elu", in_float32=True)
def elu(node: Node, x: Tensor, *, alpha: float = 1.0) -> Tensor:
    """`x` above 0, and `alpha * (exp(x) - 1)` below."""
    return ops.elu(x, alpha)


@operator("Celu", in_float32=True)
def _celu(node: Node, x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return ops.elu(x, alpha, 1 / alpha)


@operator("Selu", in_float32=True)
def _selu(
    node: Node, x: Tensor, *, alpha: float = 1.6732631921768188, gamma: float = 1.0507010221481323
) -> Tensor:
    return elu(node, x, alpha=alpha) * gamma


@operator("Gelu")
def _gelu(node: Node, x: Tensor, *, approximate: Literal["none", "tanh"] = "none") -> Tensor:
    return ops.gelu(x) if approximate == "tanh" else ops.geluerf(x)


@operator("Swish", in_float32=True)
def _swish(node: Node, x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return ops.swish(x) if alpha == 1 else x * ops.sigmoid(x * alpha)


@operator("HardSigmoid", in_float32=True)
def hard_sigmoid(node: Node, x: Tensor, *, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    """A line, limited to [0, 1]."""
    return ops.clip(x * alpha + beta, 0, 1)


@operator("LeakyRelu", in_float32=True)
def leaky_relu(node: Node, x: Tensor, *, alpha: float = 0.01) -> Tensor:
    """`x` above 0, and `alpha * x` below."""
    return _prelu(node, x, scalar(alpha, x))


@operator("PRelu")
def _prelu(node: Node, x: Tensor, slope: Tensor) -> Tensor:
    return ops.where(ops.greater(x, scalar(0, x)), x, x * slope)


@operator("ThresholdedRelu", in_float32=True)
def thresholded_relu(node: Node, x: Tensor, *, alpha: float = 1.0) -> Tensor:
    """`x` above `alpha`, and 0 elsewhere."""
    return ops.where(ops.greater(x, scalar(alpha, x)), x, scalar(0, x))


def log_softmax(x: Tensor, axis: int = -1) -> Tensor:
    """A class that is almost certain keeps its small logarithm, which is found from the others' probabilities."""
    rough = ops.log_softmax(widened(x), axis)
    is_likely = ops.greater(rough, scalar(math.log(0.75), rough))
    others = ops.sum(ops.masked_fill(ops.exp(rough), is_likely, 0), axis, keepdims=True)
    return cast(ops.where(is_likely, ops.log1p(-ops.minimum(others, scalar(0.5, rough))), rough), x.dtype)


def attention_weights(scores: Tensor, bias: Tensor | None = None) -> Tensor:
    """A row that is wholly masked gives zeros. Were its NaN replaced afterwards, it would reach the gradients.

    Given the `bias` that masked the scores, only the softmax reads them, so they need never be stored.
    """
    mask = scores if bias is None else bias
    is_masked = ops.equal(ops.max(mask, -1, keepdims=True), scalar(-math.inf, mask))
    return ops.masked_fill(ops.softmax(ops.masked_fill(scores, is_masked, 0), -1), is_masked, 0)


def _hardmax(rows: Tensor) -> Tensor:
    positions = ops.arange(rows.shape[-1])
    return ops.cast(ops.equal(ops.argmax(rows, rows.rank - 1, True), positions), rows.dtype)


@operator("Softmax", "LogSoftmax", "Hardmax")
def _softmax(node: Node, x: Tensor, *, axis: int | None = None) -> Tensor:
    """Before opset 13, `axis` and all the later axes count as one."""
    is_attention, is_old = node.conversion.defining.endswith("Attention"), node.opset < 13
    softmax: Callable[..., Tensor] = partial(ops.softmax, axis=-1)
    if is_attention:
        bias = node.scope.values.get("AttnBiasT")  # its name in ONNX's definition
        if isinstance(bias, np.ndarray):
            bias = node.conversion.tensor(bias)
        softmax = partial(attention_weights, bias=bias if isinstance(bias, Tensor) else None)
    others: dict[str, Callable[..., Tensor]] = {"LogSoftmax": log_softmax, "Hardmax": _hardmax}
    over_rows = others.get(node.proto.op_type, softmax)
    axis = check_axis((min(1, x.rank - 1) if is_old else -1) if axis is None else axis, x.rank)
    if not x.nelms:
        return x
    if is_old and axis < x.rank - 1:
        return over_rows(x.reshape((*x.shape[:axis], -1))).reshape(x.shape)
    return moved(over_rows(moved(x, axis, -1)), -1, axis)
