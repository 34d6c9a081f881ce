"""Elementwise functions that models use and PopXL has no op for. Each is accurate near 0 and differentiable."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

from popxl import dtypes, ops
from popxl.editing.custom import custom_op
from popxl.tensor import Tensor, constant

Unary = Callable[[Tensor], Tensor]


def choose(condition: Tensor, lhs: Tensor | float, rhs: Tensor | float) -> Tensor:
    """`ops.where`, in which one of the choices may be a number."""
    dtype = next(t.dtype for t in (lhs, rhs) if isinstance(t, Tensor))
    return ops.where(condition, *(t if isinstance(t, Tensor) else constant(t, dtype) for t in (lhs, rhs)))


def _below(t: Tensor, bound: float) -> Tensor:
    return ops.less(t, constant(bound, t.dtype))


def widened(t: Tensor) -> Tensor:
    """A float16 tensor as float32, and any other as it is."""
    return ops.cast(t, dtypes.float32) if t.dtype is dtypes.float16 else t


def _with_slope(slope: Unary) -> Callable[[Unary], Unary]:
    """Make a formula one op that rounds once. With its own slope, its unused branches cannot give NaN."""

    def define(formula: Unary) -> Unary:
        @functools.wraps(formula)
        def rounded(t: Tensor) -> Tensor:
            return ops.utils.cast_if_needed(formula(widened(t)), t.dtype)

        op = custom_op(rounded)
        op.gradient(lambda g, y, t: widened(g) * slope(widened(t)))
        return op

    return define


def _signed_like(magnitude: Tensor, t: Tensor) -> Tensor:
    return ops.where(_below(t, 0), -magnitude, magnitude)


def sign_bit(t: Tensor) -> Tensor:
    """True for negative numbers, and for the negative zero, whose sign shows in its reciprocal."""
    return _below(t + 1 / t, 0)


def trunc(t: Tensor) -> Tensor:
    """Round toward zero."""
    return ops.where(_below(t, 0), ops.ceil(t), ops.floor(t))


def power(base: Tensor, exponent: Tensor) -> Tensor:
    """`ops.pow`, but a negative power of the integer 1 or -1 is not 0."""
    if base.dtype.is_int and base.dtype.is_signed:
        is_unit = ops.equal(ops.abs(base), constant(1, base.dtype))
        exponent = ops.where(is_unit, ops.abs(exponent), exponent)
    return ops.pow(base, exponent)


@_with_slope(lambda t: 1 / (1 + t))
def log1p(t: Tensor) -> Tensor:
    """`log(1 + t)`. The ratio undoes the rounding of the sum."""
    total = 1 + t
    kept = total - 1
    ratio = choose(ops.equal(kept, t), 1, t / kept)
    return ops.where(ops.equal(kept, constant(0, t.dtype)), t, ops.log(total) * ratio)


@_with_slope(ops.exp)
def expm1(t: Tensor) -> Tensor:
    """`exp(t) - 1`."""
    half = ops.tanh(t * 0.5)
    return ops.where(_below(ops.abs(t), 0.5), 2 * half / (1 - half), ops.exp(t) - 1)


@_with_slope(ops.sigmoid)
def softplus(t: Tensor) -> Tensor:
    """`log(1 + exp(t))`, without overflow."""
    return ops.relu(t) + log1p(ops.exp(-ops.abs(t)))


@_with_slope(lambda t: ops.exp(-t * t) * (-2 / math.sqrt(math.pi)))
def erfc(t: Tensor) -> Tensor:
    """`1 - erf(t)`. Where that would cancel, it is the even part of Laplace's continued fraction."""
    start, terms = (2.0, 28) if t.dtype is dtypes.float64 else (1.5, 9)
    square = t * t
    fraction = square + 2 * terms
    for n in range(terms, 0, -1):
        fraction = square + (2 * n - 1.5) - n * (n - 0.5) / fraction
    tail = choose(ops.isinf(square), 0, ops.exp(-square) * (t / fraction) / math.sqrt(math.pi))
    return ops.where(_below(t, start), 1 - ops.erf(t), tail)


def elu(t: Tensor, alpha: float = 1.0, input_scale: float = 1.0) -> Tensor:
    """`t` where it is positive, and elsewhere `alpha * expm1(input_scale * t)`."""
    positive = ops.greater(t, constant(0, t.dtype))
    return ops.where(positive, t, alpha * expm1(choose(positive, 0, t) * input_scale))


@_with_slope(lambda t: 1 / ops.square(ops.cos(t)))
def tan(t: Tensor) -> Tensor:
    """The tangent."""
    return ops.sin(t) / ops.cos(t)


@_with_slope(lambda t: sinh(t))
def cosh(t: Tensor) -> Tensor:
    """The hyperbolic cosine."""
    root = ops.exp(ops.abs(t) * 0.5)  # whose square may overflow where half of that does not
    return 0.5 * root * root + 0.5 / root / root


@_with_slope(cosh)
def sinh(t: Tensor) -> Tensor:
    """The hyperbolic sine."""
    return ops.where(_below(ops.abs(t), 40), 0.5 * (expm1(t) - expm1(-t)), _signed_like(cosh(t), t))


def _hypot1(t: Tensor) -> Tensor:
    """`sqrt(1 + t * t)`, without overflow."""
    return ops.where(_below(ops.abs(t), 1e10), ops.sqrt(1 + t * t), ops.abs(t))


@_with_slope(lambda t: 1 / _hypot1(t))
def asinh(t: Tensor) -> Tensor:
    """The inverse of `sinh`."""
    size = ops.abs(t)
    return _signed_like(log1p(size + size * choose(ops.isinf(t), 1, size / (1 + _hypot1(t)))), t)


@_with_slope(lambda t: ops.rsqrt(t - 1) * ops.rsqrt(t + 1))
def acosh(t: Tensor) -> Tensor:
    """The inverse of `cosh`."""
    return log1p(t - 1 + ops.sqrt(t - 1) * ops.sqrt(t + 1))


@_with_slope(lambda t: 1 / ((1 - t) * (1 + t)))
def atanh(t: Tensor) -> Tensor:
    """The inverse of `tanh`."""
    return 0.5 * (log1p(t) - log1p(-t))


@_with_slope(lambda t: 1 / (1 + t * t))
def atan(t: Tensor) -> Tensor:
    """The inverse of `tan`: a Taylor series, once the angle is within pi / 4 and has been halved twice."""
    size = ops.abs(t)
    is_small = _below(size, 1)
    x = ops.where(is_small, size, 1 / size)
    for _ in range(2):
        x = x / (1 + ops.sqrt(1 + x * x))
    square = x * x
    series: Tensor = constant(0, t.dtype)
    for term in reversed(range(11 if t.dtype is dtypes.float64 else 5)):
        series = 1 / (2 * term + 1) - square * series
    angle = 4 * x * series
    return _signed_like(ops.where(is_small, angle, math.pi / 2 - angle), t)


@custom_op
def atan2(y: Tensor, x: Tensor) -> Tensor:
    """The angle of the point `(x, y)`, from -pi to pi."""
    rise, run = ops.abs(widened(y)), ops.abs(widened(x))
    diagonal = ops.sign(rise)  # which also serves for 0 / 0 and inf / inf
    angle = atan(ops.where(ops.equal(rise, run), diagonal, rise / run))
    left, down = sign_bit(x), sign_bit(y)
    angle = ops.where(left, math.pi - angle, angle)
    return ops.utils.cast_if_needed(ops.where(down, -angle, angle), y.dtype)


@atan2.gradient
def _(g: Tensor, angle: Tensor, y: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
    g, y, x = map(widened, (g, y, x))
    distance = x * x + y * y
    share = choose(ops.equal(distance, constant(0, x.dtype)), 0, g / distance)
    return share * x, -share * y


def _other_side(t: Tensor) -> Tensor:
    return ops.sqrt((1 - t) * (1 + t))


@_with_slope(lambda t: 1 / _other_side(t))
def asin(t: Tensor) -> Tensor:
    """The inverse of `sin`."""
    return atan(t / _other_side(t))


@_with_slope(lambda t: -1 / _other_side(t))
def acos(t: Tensor) -> Tensor:
    """The inverse of `cos`."""
    return 2 * atan(ops.sqrt((1 - t) / (1 + t)))
