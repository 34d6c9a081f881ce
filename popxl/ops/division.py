"""Division that rounds down, as Python's `//` and `%` do. `div` and `fmod` round toward zero instead."""

from __future__ import annotations

from popxl import ops
from popxl._ir import Tensor
from popxl.dtype_sets import REALS
from popxl.ops.checks import elementwise_spec
from popxl.ops.composite import formula, in_float32, scalar, zeros_like
from popxl.ops.define import Result, op

__all__ = ["floor_divide", "remainder"]


def _was_rounded_up(rest: Tensor, divisor: Tensor) -> Tensor:
    """Where a division toward zero, which left `rest`, gave one more than the floor."""
    zero = scalar(0, rest)
    return rest & ops.not_equal(ops.less(rest, zero), ops.less(divisor, zero))


@formula(REALS)
def floor_divide(lhs: Tensor, rhs: Tensor) -> Tensor:
    """The quotient rounded down, as `np.floor_divide`. The gradient is zero."""
    rest, quotient = lhs % rhs, lhs / rhs
    if not lhs.dtype.is_int:  # the plain quotient may have been rounded up to a whole number
        quotient = ops.where(rhs, ops.round((lhs - rest) / rhs), quotient)
    return quotient - ops.cast(_was_rounded_up(rest, rhs), lhs.dtype)


floor_divide.gradient(lambda lhs, rhs: {"lhs": zeros_like(lhs), "rhs": zeros_like(rhs)})


@op(elementwise=True)
def remainder(lhs: Tensor, rhs: Tensor) -> Result:
    """What `floor_divide` leaves over, which has the sign of `rhs`, as `np.remainder`."""
    return Result(elementwise_spec(REALS, lhs, rhs))


@remainder.expansion
def _(lhs: Tensor, rhs: Tensor) -> Tensor:
    rest = lhs % rhs
    return ops.where(_was_rounded_up(rest, rhs), rest + rhs, rest)


remainder.gradient(in_float32(lambda g, lhs, rhs: {"lhs": g, "rhs": -g * floor_divide(lhs, rhs)}))
