"""The gamma function's logarithm and its derivatives, and the inverses of the error functions."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

from numpy.polynomial import Polynomial

from popxl import dtypes, ops
from popxl._base.arguments import as_int
from popxl._ir import Tensor
from popxl.dtype_sets import FLOATS
from popxl.ops.checks import elementwise_spec
from popxl.ops.composite import formula, in_float32, polynomial, scalar
from popxl.ops.define import Result, op

__all__ = ["digamma", "erfcinv", "erfinv", "lgamma", "polygamma"]

_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510)  # the 2nd, 4th, ...
_FAR = 10  # from here on, the asymptotic series are as accurate as the dtype
_HIGHEST_ORDER = 10  # beyond it, the series would need more terms


def _asymptotic_coefficients(n: int, count: int) -> list[float]:
    """Of the series in `1 / t**2` for the derivative of order `n + 1` of `lgamma`, which may be order 0."""
    return [
        bernoulli * math.factorial(2 * k + n - 1) / math.factorial(2 * k)
        for k, bernoulli in enumerate(_BERNOULLI[:count], 1)
    ]


def _terms_for(t: Tensor) -> int:
    return len(_BERNOULLI) if t.dtype is dtypes.float64 else 4


def _power_sum_tail(n: int, start: Any, count: int) -> Any:
    """The sum of `k ** -(n + 1)` for k from a large `start` on, times `start ** n`."""
    coefficients = [c / math.factorial(n) for c in _asymptotic_coefficients(n, count)]
    return 0.5 / start + polynomial([1 / n if n else 0, *coefficients], 1 / (start * start))


@functools.cache
def _series_at_two() -> Sequence[float]:
    """Taylor's coefficients of `lgamma`, which are values of the zeta function."""
    zetas = [
        sum(k ** -(n + 1) for k in range(2, 20)) + _power_sum_tail(n, 20, 8) / 20**n for n in range(1, 28)
    ]
    return [0, 1 - 0.5772156649015329, *((-1) ** k * zeta / k for k, zeta in enumerate(zetas, 2))]


def _below(t: Tensor, limit: float) -> Tensor:
    return ops.less(t, scalar(limit, t))


@formula(FLOATS)
def lgamma(t: Tensor) -> Tensor:
    """The logarithm of the gamma function's absolute value."""
    x = ops.abs(t)
    whole = ops.round(x)
    part, factor = x - whole, scalar(1, t)
    for k in range(1, _FAR - 1):  # the recurrence leads to 2 + part
        factor = factor * ops.where(_below(whole, k + 2), scalar(1, t), x - k)
    near = polynomial(_series_at_two()[: 29 if t.dtype is dtypes.float64 else 13], part) + ops.log(factor)
    near = ops.where(_below(whole, 2), near - ops.log1p(part), near)
    near = ops.where(_below(whole, 1), near - ops.log(x), near)
    correction = polynomial(_asymptotic_coefficients(-1, _terms_for(t)), 1 / (x * x)) / x
    far = (x - 0.5) * (ops.log(x) - 1) + (correction + (math.log(2 * math.pi) - 1) / 2)
    positive = ops.where(_below(x, _FAR), near, far)
    reflected = math.log(math.pi) - ops.log(ops.abs(ops.sin(part * math.pi))) - ops.log(x) - positive
    return ops.where(ops.isinf(t), x, ops.where(_below(t, 0), reflected, positive))


lgamma.gradient(in_float32(lambda g, t: g * digamma(t)))


def _polygamma(t: Tensor, n: int) -> Tensor:
    """The recurrence leads to where the asymptotic series holds. A negative operand is reflected first."""
    is_negative = _below(t, 0)
    x = ops.where(is_negative, 1 - t, ops.abs(t) if n else t)
    far = x + _FAR
    total = _power_sum_tail(n, far, _terms_for(t) + n)
    total = total * ops.pow(far, -n) if n else total - ops.log(far)
    for k in reversed(range(1, _FAR)):
        total = total + _inverse_power(x + k, n + 1)
    positive = (total + _inverse_power(x, n + 1)) * float((-1) ** (n + 1) * math.factorial(n))
    derivative = Polynomial([0, math.pi])  # of pi * cot(pi * t), as a polynomial in the cotangent
    for _ in range(n):
        derivative = derivative.deriv() * Polynomial([-math.pi, 0, -math.pi])
    part = t - ops.round(t)
    is_half = ops.equal(ops.abs(part), scalar(0.5, t))
    cotangent = ops.masked_fill(1 / ops.tan(part * math.pi), is_half, 0)
    reflected = positive * (-1) ** n - polynomial(derivative.coef.astype(float).tolist(), cotangent)
    at_pole = (-1) ** (n + 1) * math.inf if n else math.nan
    return ops.where(
        is_negative, ops.masked_fill(reflected, ops.equal(part, scalar(0, t)), at_pole), positive
    )


def _inverse_power(t: Tensor, exponent: int) -> Tensor:
    return ops.pow(1 / t, exponent) if exponent > 1 else 1 / t


@formula(FLOATS)
def digamma(t: Tensor) -> Tensor:
    """The derivative of `lgamma`. It is NaN at a negative integer."""
    return _polygamma(t, 0)


digamma.gradient(in_float32(lambda g, t: g * polygamma(t, 1)))


@op(elementwise=True)
def polygamma(t: Tensor, n: int) -> Result:
    """The derivative of order `n` of `digamma`, for `n` up to 10."""
    n = as_int(n, "n")
    if not 0 <= n <= _HIGHEST_ORDER:
        raise ValueError(f"n must be from 0 to {_HIGHEST_ORDER}, not {n}")
    return Result(elementwise_spec(FLOATS, t), n=n)


polygamma.expansion(in_float32(_polygamma))
polygamma.gradient(in_float32(lambda g, t, n: g * polygamma(t, n + 1)))


def _inverse_error(value: Tensor, complement: Tensor) -> Tensor:
    """Where `erf` has a value, given `1 - abs(value)` too. Halley's method refines Winitzki's approximation."""
    size = ops.abs(value)
    is_small, logarithm = _below(size, 0.5), ops.log(complement * (1 + size))
    middle = 2 / (math.pi * 0.147) + logarithm / 2
    guess = ops.sqrt(ops.sqrt(middle * middle - logarithm / 0.147) - middle)
    x = ops.where(is_small, size * (math.sqrt(math.pi) / 2), guess)
    for _ in range(3 if value.dtype is dtypes.float64 else 2):
        error = ops.where(is_small, ops.erf(x) - size, complement - ops.erfc(x))
        root = ops.exp(x * x / 2)  # its square may overflow
        step = error * root * root * (math.sqrt(math.pi) / 2)
        x = x - step / (1 + x * step)
    x = ops.masked_fill(x, ops.equal(complement, scalar(0, x)), math.inf)
    return ops.where(ops.signbit(value), -x, x)


@formula(FLOATS)
def erfinv(t: Tensor) -> Tensor:
    """The inverse of `erf`."""
    return _inverse_error(t, 1 - ops.abs(t))


erfinv.gradient(in_float32(lambda g, t: g * ops.exp(ops.square(erfinv(t))) * (math.sqrt(math.pi) / 2)))


@formula(FLOATS)
def erfcinv(t: Tensor) -> Tensor:
    """The inverse of `erfc`: `erfinv(1 - t)`, accurate near 0."""
    return _inverse_error(1 - t, ops.minimum(t, 2 - t))


erfcinv.gradient(in_float32(lambda g, t: g * ops.exp(ops.square(erfcinv(t))) * (-math.sqrt(math.pi) / 2)))
