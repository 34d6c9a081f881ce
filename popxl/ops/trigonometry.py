"""Elementwise trigonometric and hyperbolic functions. Angles are in radians, and outside its domain each gives NaN."""

from __future__ import annotations

import math

from popxl import dtypes, ops
from popxl._ir import Tensor
from popxl.dtype_sets import COMPLEX, FLOATS
from popxl.ops.checks import elementwise_spec
from popxl.ops.composite import formula, in_float32, scalar
from popxl.ops.define import Result, op, typed_like

__all__ = [
    "acos",
    "acosh",
    "asin",
    "asinh",
    "atan",
    "atan2",
    "atanh",
    "cos",
    "cosh",
    "sin",
    "sinh",
    "tan",
    "tanh",
]


def _below(t: Tensor, bound: float) -> Tensor:
    return ops.less(t, scalar(bound, t))


def _signed_like(magnitude: Tensor, t: Tensor) -> Tensor:
    return ops.where(_below(t, 0), -magnitude, magnitude)


@op(elementwise=True)
def sin(t: Tensor) -> Result:
    """The sine."""
    return Result(elementwise_spec(FLOATS | COMPLEX, t))


sin.gradient(in_float32(lambda g, t: g * cos(t)))

cos = typed_like(sin, "cos", "The cosine.")
cos.gradient(in_float32(lambda g, t: -g * sin(t)))


@formula(FLOATS | COMPLEX)
def tan(t: Tensor) -> Tensor:
    """The tangent."""
    return sin(t) / cos(t)


tan.gradient(in_float32(lambda g, t: g * (1 / ops.square(cos(t)))))


@formula(FLOATS)
def asin(t: Tensor) -> Tensor:
    """The inverse of `sin`."""
    return atan(t / _cos_of_asin(t))


@formula(FLOATS)
def acos(t: Tensor) -> Tensor:
    """The inverse of `cos`."""
    return 2 * atan(ops.sqrt((1 - t) / (1 + t)))


def _cos_of_asin(t: Tensor) -> Tensor:
    return ops.sqrt((1 - t) * (1 + t))


asin.gradient(in_float32(lambda g, t: g * (1 / _cos_of_asin(t))))
acos.gradient(in_float32(lambda g, t: g * (-1 / _cos_of_asin(t))))


@formula(FLOATS)
def atan(t: Tensor) -> Tensor:
    """The inverse of `tan`."""
    # A Taylor series, once the angle is within pi / 4 and has been halved twice.
    size = ops.abs(t)
    is_small = _below(size, 1)
    x = ops.where(is_small, size, 1 / size)
    for _ in range(2):
        x = x / (1 + ops.sqrt(1 + x * x))
    square, series = x * x, scalar(0, t)
    for term in reversed(range(11 if t.dtype is dtypes.float64 else 5)):
        series = 1 / (2 * term + 1) - square * series
    angle = 4 * x * series
    return _signed_like(ops.where(is_small, angle, math.pi / 2 - angle), t)


atan.gradient(in_float32(lambda g, t: g * (1 / (1 + t * t))))


@formula(FLOATS)
def atan2(lhs: Tensor, rhs: Tensor) -> Tensor:
    """The angle of the point whose y is `lhs` and whose x is `rhs`, from -pi to pi. At the origin the gradient is 0."""
    rise, run = ops.abs(lhs), ops.abs(rhs)
    diagonal = ops.sign(rise)  # which also serves for 0 / 0 and inf / inf
    angle = atan(ops.where(ops.equal(rise, run), diagonal, rise / run))
    angle = ops.where(ops.signbit(rhs), math.pi - angle, angle)
    return ops.where(ops.signbit(lhs), -angle, angle)


@atan2.gradient
@in_float32
def _(g: Tensor, lhs: Tensor, rhs: Tensor) -> dict[str, Tensor]:
    distance, zero = rhs * rhs + lhs * lhs, scalar(0, g)
    share = ops.where(ops.equal(distance, zero), zero, g / distance)
    return {"lhs": share * rhs, "rhs": -share * lhs}


@formula(FLOATS)
def sinh(t: Tensor) -> Tensor:
    """The hyperbolic sine."""
    return ops.where(_below(ops.abs(t), 40), 0.5 * (ops.expm1(t) - ops.expm1(-t)), _signed_like(cosh(t), t))


sinh.gradient(in_float32(lambda g, t: g * cosh(t)))


@formula(FLOATS)
def cosh(t: Tensor) -> Tensor:
    """The hyperbolic cosine."""
    root = ops.exp(ops.abs(t) * 0.5)  # whose square may overflow where half of that does not
    return 0.5 * root * root + 0.5 / root / root


cosh.gradient(in_float32(lambda g, t: g * sinh(t)))

tanh = typed_like(sin, "tanh", "The hyperbolic tangent.")
tanh.gradient(in_float32(lambda g, y: g * (1 - y * y)))


@formula(FLOATS)
def asinh(t: Tensor) -> Tensor:
    """The inverse of `sinh`."""
    size = ops.abs(t)
    ratio = ops.where(ops.isinf(t), scalar(1, t), size / (1 + _cosh_of_asinh(t)))
    return _signed_like(ops.log1p(size + size * ratio), t)


def _cosh_of_asinh(t: Tensor) -> Tensor:
    """`sqrt(1 + t * t)`, without overflow."""
    return ops.where(_below(ops.abs(t), 1e10), ops.sqrt(1 + t * t), ops.abs(t))


asinh.gradient(in_float32(lambda g, t: g * (1 / _cosh_of_asinh(t))))


@formula(FLOATS)
def acosh(t: Tensor) -> Tensor:
    """The inverse of `cosh`."""
    return ops.log1p(t - 1 + ops.sqrt(t - 1) * ops.sqrt(t + 1))


acosh.gradient(in_float32(lambda g, t: g * (ops.rsqrt(t - 1) * ops.rsqrt(t + 1))))


@formula(FLOATS | COMPLEX)
def atanh(t: Tensor) -> Tensor:
    """The inverse of `tanh`."""
    return 0.5 * (ops.log1p(t) - ops.log1p(-t))


atanh.gradient(in_float32(lambda g, t: g * (1 / ((1 - t) * (1 + t)))))
