"""Activations. The gradients of the common ones are ops of their own, so that a back end can run each as one."""

from __future__ import annotations

import math

from popxl import ops
from popxl._ir import Family, Tensor
from popxl.dtype_sets import FLOATS, REALS
from popxl.ops.checks import as_number, check_axis, elementwise_spec
from popxl.ops.composite import in_float32, keep_where, overwriting, scalar
from popxl.ops.define import Result, op

__all__ = [
    "elu",
    "gelu",
    "gelu_",
    "geluerf",
    "geluerf_",
    "relu",
    "relu_",
    "sigmoid",
    "softmax",
    "softplus",
    "swish",
    "swish_",
]

_GELU_SCALE, _GELU_CUBIC = math.sqrt(2 / math.pi), 0.044715
_GELU_SATURATION = 20.0  # beyond it the slope is exactly 0 or 1, and cubing could overflow


@op(elementwise=True)
def relu(t: Tensor) -> Result:
    """`max(t, 0)`. The gradient at 0 is 0."""
    return Result(elementwise_spec(REALS, t))


@op(gradient_of=relu.kind, elementwise=True)
def relu_grad(t: Tensor, dy: Tensor) -> Result:
    """The gradient of `relu`."""
    return Result(elementwise_spec(REALS, t, dy))


relu.expansion(lambda t: ops.maximum(t, scalar(0, t)))
relu.gradient(lambda g, y: relu_grad(y, g))
relu_grad.expansion(lambda t, dy: keep_where(ops.greater(t, scalar(0, t)), dy))
relu_ = overwriting(relu)


@op(elementwise=True)
def sigmoid(t: Tensor) -> Result:
    """`1 / (1 + exp(-t))`."""
    return Result(elementwise_spec(FLOATS, t))


sigmoid.expansion(in_float32(lambda t: 1 / (1 + ops.exp(-t))))
sigmoid.gradient(in_float32(lambda g, y: g * y * (1 - y)))


@op(elementwise=True)
def softplus(t: Tensor) -> Result:
    """`log(1 + exp(t))`, without overflow."""
    return Result(elementwise_spec(FLOATS, t))


softplus.expansion(in_float32(lambda t: relu(t) + ops.log1p(ops.exp(-ops.abs(t)))))
softplus.gradient(in_float32(lambda g, t: g * sigmoid(t)))


@op(elementwise=True)
def elu(t: Tensor, alpha: float = 1.0, input_scale: float = 1.0) -> Result:
    """`t` where it is positive, and elsewhere `alpha * expm1(input_scale * t)`."""
    spec = elementwise_spec(FLOATS, t)
    return Result(spec, alpha=as_number(alpha, "alpha"), input_scale=as_number(input_scale, "input_scale"))


@elu.expansion
@in_float32
def _(t: Tensor, alpha: float, input_scale: float) -> Tensor:
    zero = scalar(0, t)
    is_positive = ops.greater(t, zero)  # there the unused branch gets 0, so that its gradient is not NaN
    return ops.where(is_positive, t, alpha * ops.expm1(ops.where(is_positive, zero, t) * input_scale))


@op(elementwise=True)
def gelu(t: Tensor) -> Result:
    """GELU in its tanh form, as PyTorch's `approximate="tanh"`."""
    return Result(elementwise_spec(FLOATS, t))


@op(gradient_of=gelu.kind, elementwise=True)
def gelu_grad(t: Tensor, dy: Tensor) -> Result:
    """The gradient of `gelu`."""
    return Result(elementwise_spec(FLOATS, t, dy))


def _gelu_gate(t: Tensor) -> Tensor:
    return sigmoid(2 * _GELU_SCALE * t * (1 + _GELU_CUBIC * t * t))


gelu.expansion(in_float32(lambda t: t * _gelu_gate(t)))
gelu.gradient(lambda g, t: gelu_grad(t, g))
gelu_ = overwriting(gelu)


@gelu_grad.expansion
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
def geluerf_grad(t: Tensor, dy: Tensor) -> Result:
    """The gradient of `geluerf`."""
    return Result(elementwise_spec(FLOATS, t, dy))


def _normal_cdf(t: Tensor) -> Tensor:
    return 0.5 * (1 + ops.erf(t * math.sqrt(0.5)))


geluerf.expansion(in_float32(lambda t: t * _normal_cdf(t)))
geluerf.gradient(lambda g, t: geluerf_grad(t, g))
geluerf_ = overwriting(geluerf)


@geluerf_grad.expansion
@in_float32
def _(t: Tensor, dy: Tensor) -> Tensor:
    return dy * (_normal_cdf(t) + t * ops.exp(-0.5 * t * t) / math.sqrt(2 * math.pi))


@op(elementwise=True)
def swish(t: Tensor) -> Result:
    """`t * sigmoid(t)`, as PyTorch's `silu`."""
    return Result(elementwise_spec(FLOATS, t))


@op(gradient_of=swish.kind, elementwise=True)
def swish_grad(t: Tensor, dy: Tensor) -> Result:
    """The gradient of `swish`."""
    return Result(elementwise_spec(FLOATS, t, dy))


swish.expansion(in_float32(lambda t: t * sigmoid(t)))
swish.gradient(lambda g, t: swish_grad(t, g))
swish_ = overwriting(swish)


@swish_grad.expansion
@in_float32
def _(t: Tensor, dy: Tensor) -> Tensor:
    gate = sigmoid(t)
    return dy * (gate * (1 + t * (1 - gate)))


@op(family=Family.SOFTMAX)
def softmax(t: Tensor, axis: int) -> Result:
    """The softmax over `axis` **and all later axes** together. It matches PyTorch's on the last axis."""
    return Result(elementwise_spec(FLOATS, t), axis=check_axis(axis, t.rank))


@op(gradient_of=softmax.kind)
def softmax_grad(probs: Tensor, dy: Tensor, axis: int) -> Result:
    """The gradient of `softmax`."""
    return Result(elementwise_spec(FLOATS, probs, dy), axis=axis)


@softmax.expansion
@in_float32
def _(t: Tensor, axis: int) -> Tensor:
    axes = range(axis, t.rank)
    weights = ops.exp(t - ops.max(t, axes, keepdims=True))
    return weights / ops.sum(weights, axes, keepdims=True)


softmax.gradient(lambda g, y, axis: softmax_grad(y, g, axis))


@softmax_grad.expansion
@in_float32
def _(probs: Tensor, dy: Tensor, axis: int) -> Tensor:
    return probs * (dy - ops.sum(dy * probs, range(axis, probs.rank), keepdims=True))
