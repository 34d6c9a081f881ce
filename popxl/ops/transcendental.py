"""Elementwise roots, exponentials, logarithms and error functions. Outside its domain, each gives IEEE's result."""

from __future__ import annotations

import math

from popxl import dtypes, ops
from popxl._ir import Tensor
from popxl.dtype_sets import COMPLEX, FLOATS, NUMBERS
from popxl.ops.checks import elementwise_spec
from popxl.ops.composite import formula, in_float32, overwriting, scalar
from popxl.ops.define import Result, op, typed_like

__all__ = ["erf", "erfc", "exp", "exp_", "expm1", "log", "log1p", "log2", "rsqrt", "sqrt"]


@op(elementwise=True)
def sqrt(t: Tensor) -> Result:
    """The square root. Integers truncate."""
    return Result(elementwise_spec(NUMBERS, t))


sqrt.gradient(in_float32(lambda g, y: g / (y + y)))


@formula(FLOATS)
def rsqrt(t: Tensor) -> Tensor:
    """`1 / sqrt(t)`."""
    return 1 / sqrt(t)


rsqrt.gradient(in_float32(lambda g, t: -0.5 * g * rsqrt(t) / t))


@op(elementwise=True)
def exp(t: Tensor) -> Result:
    """e to the power `t`."""
    return Result(elementwise_spec(FLOATS | COMPLEX, t))


exp.gradient(lambda g, y: g * y)
exp_ = overwriting(exp)


@formula(FLOATS)
def expm1(t: Tensor) -> Tensor:
    """`exp(t) - 1`, accurate near 0."""
    half = ops.tanh(t * 0.5)
    return ops.where(ops.less(ops.abs(t), scalar(0.5, t)), 2 * half / (1 - half), exp(t) - 1)


expm1.gradient(in_float32(lambda g, t: g * exp(t)))

log = typed_like(exp, "log", "The natural logarithm.")
log.gradient(lambda g, t: g / t)


@formula(FLOATS | COMPLEX)
def log1p(t: Tensor) -> Tensor:
    """`log(1 + t)`, accurate near 0."""
    total = 1 + t
    kept = total - 1
    ratio = ops.where(ops.equal(kept, t), scalar(1, t), t / kept)  # it undoes the rounding of the sum
    return ops.where(ops.equal(kept, scalar(0, t)), t, log(total) * ratio)


log1p.gradient(in_float32(lambda g, t: g * (1 / (1 + t))))


@op(elementwise=True)
def log2(t: Tensor) -> Result:
    """The logarithm to base 2. It is exact on powers of two."""
    return Result(elementwise_spec(FLOATS, t))


log2.gradient(in_float32(lambda g, t: g / (t * math.log(2))))

erf = typed_like(log2, "erf", "The error function.")
erf.gradient(in_float32(lambda g, t: g * (2 / math.sqrt(math.pi)) * exp(-t * t)))


@formula(FLOATS)
def erfc(t: Tensor) -> Tensor:
    """`1 - erf(t)`, accurate for large `t`."""
    # Where the difference would cancel, this is the even part of Laplace's continued fraction.
    start, terms = (2.0, 28) if t.dtype is dtypes.float64 else (1.5, 9)
    square = t * t
    fraction = square + 2 * terms
    for n in range(terms, 0, -1):
        fraction = square + (2 * n - 1.5) - n * (n - 0.5) / fraction
    tail = ops.where(ops.isinf(square), scalar(0, t), exp(-square) * (t / fraction) / math.sqrt(math.pi))
    return ops.where(ops.less(t, scalar(start, t)), 1 - erf(t), tail)


erfc.gradient(in_float32(lambda g, t: g * (exp(-t * t) * (-2 / math.sqrt(math.pi)))))
