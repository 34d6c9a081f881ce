"""Arithmetic, comparisons and activations, with PyTorch's type promotion."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch

from popxl import dtypes, ops
from popxl.importers.torch.converters.registry import Call, Operand, as_tensor, converts, dtype_of
from popxl.ops.utils import widened
from popxl.tensor import Tensor


def _rounding(function: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    return lambda t: function(t) if t.dtype.is_floating_point else t


def _hard_sigmoid(t: Tensor) -> Tensor:
    return ops.clip(widened(t) + 3, 0, 6) / 6


# Ops whose arguments are all operands.
_PROMOTING: dict[str, Callable[..., Tensor]] = {
    "abs": ops.abs,
    "neg": ops.negate,
    "sign sgn": ops.sign,
    "floor": _rounding(ops.floor),
    "ceil": _rounding(ops.ceil),
    "round.default": _rounding(ops.round),
    "trunc": ops.trunc,
    "square": ops.square,
    "sqrt": ops.sqrt,
    "rsqrt": ops.rsqrt,
    "reciprocal": ops.reciprocal,
    "exp": ops.exp,
    "exp2": lambda t: ops.pow(as_tensor(2, t.dtype), t),
    "expm1": ops.expm1,
    "log": ops.log,
    "log2": ops.log2,
    "log10": lambda t: ops.log(widened(t)) / math.log(10),
    "log1p": ops.log1p,
    "erf": ops.erf,
    "erfc": ops.erfc,
    "sin": ops.sin,
    "cos": ops.cos,
    "tan": ops.tan,
    "asin": ops.asin,
    "acos": ops.acos,
    "atan": ops.atan,
    "sinh": ops.sinh,
    "cosh": ops.cosh,
    "tanh": ops.tanh,
    "asinh": ops.asinh,
    "acosh": ops.acosh,
    "atanh": ops.atanh,
    "relu": ops.relu,
    "sigmoid": ops.sigmoid,
    "silu": ops.swish,
    "log_sigmoid": lambda t: -ops.softplus(-t),
    "mul": ops.mul,
    "div.Tensor div.Scalar true_divide": ops.div,
    "floor_divide": ops.floor_divide,
    "bitwise_left_shift __lshift__": ops.shift_left,
    "bitwise_right_shift __rshift__": ops.shift_right,
}
_NOT_SMOOTH: dict[str, Callable[..., Tensor]] = {
    "atan2": ops.atan2,
    "hardsigmoid": _hard_sigmoid,
    "hardswish": lambda t: widened(t) * _hard_sigmoid(t),
    "copysign": lambda t, like: ops.where(ops.signbit(like), -ops.abs(t), ops.abs(t)),
    "remainder": ops.remainder,
    "fmod": ops.fmod,
    "maximum": ops.maximum,
    "minimum": ops.minimum,
    "fmax": lambda a, b: ops.where(ops.greater_equal(a, b) | ops.not_equal(b, b), a, b),
    "fmin": lambda a, b: ops.where(ops.less_equal(a, b) | ops.not_equal(b, b), a, b),
}
_IN_RESULT_DTYPE: dict[str, Callable[..., Tensor]] = {
    "bitwise_and __and__ logical_and": ops.bitwise_and,
    "bitwise_or __or__ logical_or": ops.bitwise_or,
    "bitwise_xor __xor__ logical_xor": ops.bitwise_xor,
    "bitwise_not logical_not": ops.bitwise_not,
}
_COMPARISONS: dict[str, Callable[..., Tensor]] = {
    "eq": ops.equal,
    "ne": ops.not_equal,
    "lt": ops.less,
    "le": ops.less_equal,
    "gt": ops.greater,
    "ge": ops.greater_equal,
}
_PREDICATES: dict[str, Callable[..., Tensor]] = {
    "isnan": ops.isnan,
    "isinf": ops.isinf,
    "isfinite": ops.isfinite,
}


def _compare(c: Call, function: Callable[..., Tensor], a: Operand, b: Operand) -> Tensor:
    dtype = dtype_of(torch.result_type(*c.examples))
    dtype = dtypes.int32 if dtype is dtypes.bool else dtype
    return function(as_tensor(a, dtype), as_tensor(b, dtype))


for _names, _function in (_PROMOTING | _NOT_SMOOTH).items():
    converts(_names, values_only=_names in _NOT_SMOOTH)(
        lambda c, *operands, f=_function: f(*c.promoted(*operands))
    )
for _names, _function in _IN_RESULT_DTYPE.items():
    converts(_names)(lambda c, *operands, f=_function: f(*(as_tensor(t, c.dtype) for t in operands)))
for _names, _function in _COMPARISONS.items():
    converts(_names)(lambda c, a, b, f=_function: _compare(c, f, a, b))
for _names, _function in _PREDICATES.items():
    converts(_names)(
        lambda c, t, f=_function: f(t if t.dtype.is_floating_point else ops.cast(t, dtypes.float32))
    )


converts("signbit")(lambda c, t: ops.signbit(t))


def _terms(c: Call, a: Operand, b: Operand, alpha: float) -> list[Tensor]:
    if alpha == 1:
        return c.promoted(a, b)
    first, second, factor = c.promoted(a, b, alpha)
    return [first, second * factor]


converts("add")(lambda c, a, b, alpha: ops.add(*_terms(c, a, b, alpha)))
converts("sub")(lambda c, a, b, alpha: ops.sub(*_terms(c, a, b, alpha)))
converts("rsub")(lambda c, a, b, alpha: ops.sub(*_terms(c, b, a, alpha)))


@converts("div.Tensor_mode div.Scalar_mode", values_only=True)
def _div(c: Call, a: Operand, b: Operand, rounding_mode: str | None) -> Tensor:
    a, b = c.promoted(a, b)
    if rounding_mode == "floor":
        return ops.floor_divide(a, b)
    return ops.trunc(a / b) if rounding_mode else a / b


@converts("pow", values_only=True)
def _pow(c: Call, base: Operand, exponent: Operand) -> Tensor:
    t, power = c.promoted(base, exponent)
    if isinstance(exponent, Tensor):
        return ops.power(t, power)
    if exponent not in (1, 2, 3):
        return ops.pow(t, power)
    return t if exponent == 1 else t * t if exponent == 2 else ops.square(widened(t)) * widened(t)


@converts("where.self where.ScalarSelf where.ScalarOther where.Scalar")
def _where(c: Call, condition: Tensor, a: Operand, b: Operand) -> Tensor:
    return ops.where(condition, as_tensor(a, c.dtype), as_tensor(b, c.dtype))


converts("masked_fill")(lambda c, t, mask, value: _where(c, mask, value, t))


@converts("clamp", values_only=True)
def _clamp(c: Call, t: Tensor, low: Operand | None, high: Operand | None = None) -> Tensor:
    t = as_tensor(t, c.dtype)
    for bound, pick in ((low, ops.maximum), (high, ops.minimum)):
        if bound is not None:
            t = pick(t, as_tensor(bound, c.dtype))
    return t


converts("clamp_min", values_only=True)(_clamp)
converts("clamp_max", values_only=True)(lambda c, t, high: _clamp(c, t, None, high))
# Its gradient needs only the result, which the next layer keeps anyway.
converts("hardtanh")(lambda c, t, low, high: ops.clip(as_tensor(t, c.dtype), low, high))
converts("gelu")(lambda c, t, approximate: ops.gelu(t) if approximate == "tanh" else ops.geluerf(t))


@converts("leaky_relu _prelu_kernel")
def _leaky_relu(c: Call, t: Tensor, slope: Any) -> Tensor:
    t, factor = c.promoted(t, slope)
    return ops.where(ops.greater(t, as_tensor(0, t.dtype)), t, t * factor)


@converts("rrelu_with_noise_functional")
def _random_leaky_relu(
    c: Call, t: Tensor, noise: Any, low: float, high: float, training: bool, _: Any
) -> Any:
    slopes = ops.random_uniform(c.seed(), c.shape, low, high) if training else (low + high) / 2
    return _leaky_relu(c, t, slopes), lambda: _where(c, ops.greater(t, as_tensor(0, t.dtype)), 1, slopes)


converts("rrelu")(lambda c, t, *options: _random_leaky_relu(c, t, None, *options)[0])


@converts("elu")
def _elu(c: Call, t: Tensor, alpha: float, scale: float, input_scale: float) -> Tensor:
    return ops.elu(widened(t), alpha, input_scale) * scale


converts("celu")(lambda c, t, alpha: _elu(c, t, alpha, 1, 1 / alpha))


@converts("softplus")
def _softplus(c: Call, t: Tensor, beta: float, threshold: float) -> Tensor:
    t = widened(t)
    scaled = t * beta
    return ops.where(ops.greater(scaled, as_tensor(threshold, t.dtype)), t, ops.softplus(scaled) / beta)


# The second result is scratch for PyTorch's own gradient.
converts("log_sigmoid_forward")(lambda c, t: (-ops.softplus(-t), None))
