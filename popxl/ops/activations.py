"""Activations. Each gradient is an op of its own, so that a back end can take it whole."""

from __future__ import annotations

import math

from popxl import ops
from popxl._ir import Family, Tensor
from popxl.dtype_sets import FLOATS, REALS
from popxl.ops.checks import check_axis, elementwise_spec
from popxl.ops.composite import in_float32, keep_where, overwriting, scalar
from popxl.ops.define import Result, op

_GELU_SCALE, _GELU_CUBIC = math.sqrt(2 / math.pi), 0.044715
_GELU_SATURATION = 20.0  # beyond it the slope is exactly 0 or 1, and cubing could overflow


@op(elementwise=True)
def relu(t: Tensor) -> Result:
    """`max(t, 0)`. The gradient at 0 is 0."""
    return Result(elementwise_spec(REALS, t))


@op(gradient_of=relu.kind, elementwise=True)
def _relu_grad(t: Tensor, dy: Tensor) -> Result:
    return Result(elementwise_spec(REALS, t, dy))


relu.expansion(lambda t: ops.maximum(t, scalar(0, t)))
relu.gradient(lambda g, y: _relu_grad(y, g))
_relu_grad.expansion(lambda t, dy: keep_where(ops.greater(t, scalar(0, t)), dy))
relu_ = overwriting(relu)


@op(elementwise=True)
def sigmoid(t: Tensor) -> Result:
    """`1 / (1 + exp(-t))`."""
    return Result(elementwise_spec(FLOATS, t))


sigmoid.expansion(in_float32(lambda t: 1 / (1 + ops.exp(-t))))
sigmoid.gradient(in_float32(lambda g, y: g * y * (1 - y)))


@op(elementwise=True)
def gelu(t: Tensor) -> Result:
    """GELU in its tanh form, as PyTorch's `approximate="tanh"`."""
    return Result(elementwise_spec(FLOATS, t))


@op(gradient_of=gelu.kind, elementwise=True)
def _gelu_grad(t: Tensor, dy: Tensor) -> Result:
    return Result(elementwise_spec(FLOATS, t, dy))


def _gelu_gate(t: Tensor) -> Tensor:
    return sigmoid(2 * _GELU_SCALE * t * (1 + _GELU_CUBIC * t * t))


gelu.expansion(in_float32(lambda t: t * _gelu_gate(t)))
gelu.gradient(lambda g, t: _gelu_grad(t, g))
gelu_ = overwriting(gelu)


@_gelu_grad.expansion
@in_float32
def _(t: Tensor, dy: Tensor) -> Tensor:
    t = ops.clip(t, -_GELU_SATURATION, _GELU_SATURATION)
    gate = _gelu_gate(t)
    return dy * (gate + t * gate * (1 - gate) * (2 * _GELU_SCALE) * (1 + 3 * _GELU_CUBIC * t * t))


@op(elementwise=True)
def geluerf(t: Tensor) -> Result:
    """GELU in its exact form, as PyTorch's default."""
    return Result(elementwise_spec(FLOATS, t))


@op(gradient_of=geluerf.kind, elementwise=True)
def _geluerf_grad(t: Tensor, dy: Tensor) -> Result:
    return Result(elementwise_spec(FLOATS, t, dy))


def _normal_cdf(t: Tensor) -> Tensor:
    return 0.5 * (1 + ops.erf(t * math.sqrt(0.5)))


geluerf.expansion(in_float32(lambda t: t * _normal_cdf(t)))
geluerf.gradient(lambda g, t: _geluerf_grad(t, g))
geluerf_ = overwriting(geluerf)


@_geluerf_grad.expansion
@in_float32
def _(t: Tensor, dy: Tensor) -> Tensor:
    return dy * (_normal_cdf(t) + t * ops.exp(-0.5 * t * t) / math.sqrt(2 * math.pi))


@op(elementwise=True)
def swish(t: Tensor) -> Result:
    """`t * sigmoid(t)`, as PyTorch's `silu`."""
    return Result(elementwise_spec(FLOATS, t))


@op(gradient_of=swish.kind, elementwise=True)
def _swish_grad(t: Tensor, dy: Tensor) -> Result:
    return Result(elementwise_spec(FLOATS, t, dy))


swish.expansion(in_float32(lambda t: t * sigmoid(t)))
swish.gradient(lambda g, t: _swish_grad(t, g))
swish_ = overwriting(swish)


@_swish_grad.expansion
@in_float32
def _(t: Tensor, dy: Tensor) -> Tensor:
    gate = sigmoid(t)
    return dy * (gate * (1 + t * (1 - gate)))


@op(family=Family.SOFTMAX)
def softmax(t: Tensor, axis: int) -> Result:
    """The softmax over `axis` **and all later axes** together. It matches PyTorch's on the last axis."""
    return Result(elementwise_spec(FLOATS, t), axis=check_axis(axis, t.rank))


@op(gradient_of=softmax.kind)
def _softmax_grad(probs: Tensor, dy: Tensor, axis: int) -> Result:
    return Result(elementwise_spec(FLOATS, probs, dy), axis=axis)


@softmax.expansion
@in_float32
def _(t: Tensor, axis: int) -> Tensor:
    axes = range(axis, t.rank)
    weights = ops.exp(t - ops.max(t, axes, keepdims=True))
    return weights / ops.sum(weights, axes, keepdims=True)


softmax.gradient(lambda g, y, axis: _softmax_grad(y, g, axis))


@_softmax_grad.expansion
@in_float32
def _(probs: Tensor, dy: Tensor, axis: int) -> Tensor:
    return probs * (dy - ops.sum(dy * probs, range(axis, probs.rank), keepdims=True))
