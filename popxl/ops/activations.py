"""Activations. The gradients of the common ones are ops of their own, so that a back end can run each as one."""

from __future__ import annotations

import math

from popxl import ops
from popxl._ir import Family, Tensor
from popxl.dtype_sets import FLOATS, REALS
from popxl.ops.checks import as_number, check_axis, elementwise_spec
from popxl.ops.composite import formula, in_float32, keep_where, overwriting, scalar
from popxl.ops.define import Result, op

__all__ = [
    "elu",
    "gelu",
    "gelu_",
    "geluerf",
    "geluerf_",
    "log_softmax",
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


@op(elementwise=True, exact=True)
def relu(t: Tensor) -> Result:
    """`max(t, 0)`. The gradient at 0 is 0."""
    return Result(elementwise_spec(REALS, t))


@op(gradient_of=relu.kind, elementwise=True, exact=True)
def relu_grad(t: Tensor, dy: Tensor) -> Result:
    """The gradient of `relu`."""
    return Result(elementwise_spec(REALS, t, dy))


relu.expansion(lambda t: ops.maximum(t, scalar(0, t)))
relu.gradient(lambda g, y: relu_grad(y, g))
relu_grad.expansion(lambda t, dy: keep_where(ops.greater(t, scalar(0, t)), dy))
relu_ = overwriting(relu)


@formula(FLOATS)
def sigmoid(t: Tensor) -> Tensor:
    """`1 / (1 + exp(-t))`."""
    return 1 / (1 + ops.exp(-t))


sigmoid.gradient(in_float32(lambda g, y: g * y * (1 - y)))


@formula(FLOATS)
def softplus(t: Tensor) -> Tensor:
    """`log(1 + exp(t))`, without overflow."""
    return relu(t) + ops.log1p(ops.exp(-ops.abs(t)))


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


@formula(FLOATS)
def gelu(t: Tensor) -> Tensor:
    """GELU in its tanh form, as PyTorch's `approximate="tanh"`."""
    return t * _gelu_gate(t)


@formula(FLOATS, gradient_of=gelu.kind)
def gelu_grad(t: Tensor, dy: Tensor) -> Tensor:
    """The gradient of `gelu`."""
    t = ops.clip(t, -_GELU_SATURATION, _GELU_SATURATION)
    gate = _gelu_gate(t)
    return dy * (gate + t * gate * (1 - gate) * (2 * _GELU_SCALE) * (1 + 3 * _GELU_CUBIC * t * t))


def _gelu_gate(t: Tensor) -> Tensor:
    return sigmoid(2 * _GELU_SCALE * t * (1 + _GELU_CUBIC * t * t))


gelu.gradient(lambda g, t: gelu_grad(t, g))
gelu_ = overwriting(gelu)


@formula(FLOATS)
def geluerf(t: Tensor) -> Tensor:
    """GELU in its exact form, as PyTorch's default."""
    return t * _normal_cdf(t)


@formula(FLOATS, gradient_of=geluerf.kind)
def geluerf_grad(t: Tensor, dy: Tensor) -> Tensor:
    """The gradient of `geluerf`."""
    return dy * (_normal_cdf(t) + t * ops.exp(-0.5 * t * t) / math.sqrt(2 * math.pi))


def _normal_cdf(t: Tensor) -> Tensor:
    return 0.5 * (1 + ops.erf(t * math.sqrt(0.5)))


geluerf.gradient(lambda g, t: geluerf_grad(t, g))
geluerf_ = overwriting(geluerf)


@formula(FLOATS)
def swish(t: Tensor) -> Tensor:
    """`t * sigmoid(t)`, as PyTorch's `silu`."""
    return t * sigmoid(t)


@formula(FLOATS, gradient_of=swish.kind)
def swish_grad(t: Tensor, dy: Tensor) -> Tensor:
    """The gradient of `swish`."""
    gate = sigmoid(t)
    return dy * (gate * (1 + t * (1 - gate)))


swish.gradient(lambda g, t: swish_grad(t, g))
swish_ = overwriting(swish)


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


def peak_and_log_sum(t: Tensor, axis: int) -> tuple[Tensor, Tensor]:
    """Two terms whose sum is the logsumexp. Adding them would lose the second beside a large first."""
    peak = ops.max(t, axis, keepdims=True)
    return peak, ops.log(ops.sum(ops.exp(t - peak), axis, keepdims=True))


@op(family=Family.SOFTMAX)
def log_softmax(t: Tensor, axis: int = -1) -> Result:
    """The logarithm of the softmax over `axis` alone, as PyTorch's. `softmax` takes in the later axes too."""
    return Result(elementwise_spec(FLOATS, t), axis=check_axis(axis, t.rank))


@log_softmax.expansion
@in_float32
def _(t: Tensor, axis: int) -> Tensor:
    peak, log_sum = peak_and_log_sum(t, axis)
    return t - peak - log_sum


log_softmax.gradient(in_float32(lambda g, y, axis: g - ops.exp(y) * ops.sum(g, axis, keepdims=True)))
