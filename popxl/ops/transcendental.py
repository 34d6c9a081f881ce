"""Elementwise roots, exponentials and trigonometry. Outside its domain, each gives IEEE's result."""

from __future__ import annotations

import math

from popxl._ir import Tensor
from popxl.dtype_sets import COMPLEX, FLOATS, NUMBERS
from popxl.ops.checks import elementwise_spec
from popxl.ops.composite import in_float32, overwriting
from popxl.ops.define import Result, op

_INEXACT = FLOATS | COMPLEX


@op(elementwise=True)
def sqrt(t: Tensor) -> Result:
    """The square root. Integers truncate."""
    return Result(elementwise_spec(NUMBERS, t))


sqrt.gradient(in_float32(lambda g, y: g / (y + y)))


@op(elementwise=True)
def exp(t: Tensor) -> Result:
    """e to the power `t`."""
    return Result(elementwise_spec(_INEXACT, t))


exp.gradient(lambda g, y: g * y)
exp_ = overwriting(exp)


@op(elementwise=True)
def log(t: Tensor) -> Result:
    """The natural logarithm."""
    return Result(elementwise_spec(_INEXACT, t))


log.gradient(lambda g, t: g / t)


@op(elementwise=True)
def log2(t: Tensor) -> Result:
    """The logarithm to base 2. It is exact on powers of two."""
    return Result(elementwise_spec(FLOATS, t))


log2.gradient(in_float32(lambda g, t: g / (t * math.log(2))))


@op(elementwise=True)
def sin(t: Tensor) -> Result:
    """The sine."""
    return Result(elementwise_spec(_INEXACT, t))


sin.gradient(in_float32(lambda g, t: g * cos(t)))


@op(elementwise=True)
def cos(t: Tensor) -> Result:
    """The cosine."""
    return Result(elementwise_spec(_INEXACT, t))


cos.gradient(in_float32(lambda g, t: -g * sin(t)))


@op(elementwise=True)
def tanh(t: Tensor) -> Result:
    """The hyperbolic tangent."""
    return Result(elementwise_spec(_INEXACT, t))


tanh.gradient(in_float32(lambda g, y: g * (1 - y * y)))


@op(elementwise=True)
def erf(t: Tensor) -> Result:
    """The error function."""
    return Result(elementwise_spec(FLOATS, t))


erf.gradient(in_float32(lambda g, t: g * (2 / math.sqrt(math.pi)) * exp(-t * t)))
