"""Elementwise powers with a fixed exponent."""

from __future__ import annotations

from popxl import ops
from popxl._ir import Tensor
from popxl.dtype_sets import COMPLEX, FLOATS, NUMBERS
from popxl.ops.checks import elementwise_spec
from popxl.ops.composite import in_float32
from popxl.ops.define import Result, op

__all__ = ["reciprocal", "rsqrt", "square"]


@op(elementwise=True)
def square(t: Tensor) -> Result:
    """`t * t`."""
    return Result(elementwise_spec(NUMBERS, t))


square.expansion(lambda t: t * t)
square.gradient(in_float32(lambda g, t: 2 * g * t))


@op(elementwise=True)
def reciprocal(t: Tensor) -> Result:
    """`1 / t`."""
    return Result(elementwise_spec(FLOATS | COMPLEX, t))


reciprocal.expansion(lambda t: 1 / t)
reciprocal.gradient(in_float32(lambda g, t: -(g / t) / t))


@op(elementwise=True)
def rsqrt(t: Tensor) -> Result:
    """`1 / sqrt(t)`."""
    return Result(elementwise_spec(FLOATS, t))


rsqrt.expansion(in_float32(lambda t: 1 / ops.sqrt(t)))
rsqrt.gradient(in_float32(lambda g, t: -0.5 * g * rsqrt(t) / t))
