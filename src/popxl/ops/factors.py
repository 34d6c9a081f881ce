"""Factors of updates, which are numbers or one-element tensors, and the sums that they scale."""

from __future__ import annotations

from typing import Any

from popxl import dtypes
from popxl.dtype_sets import REALS
from popxl.errors import ShapeError
from popxl.ops.assign import check_same_shape
from popxl.ops.checks import as_number, check_dtype
from popxl.ops.composite import overwriting
from popxl.ops.define import Result, op
from popxl.ops.utils import cast_if_needed
from popxl.tensor import Tensor

Factor = float | Tensor


def check_factor(factor: Any, what: str) -> Factor:
    """A Python float, or a tensor of one element."""
    if not isinstance(factor, Tensor):
        return float(as_number(factor, what))
    check_dtype(factor, REALS, what)
    if factor.nelms != 1:
        raise ShapeError(f"{what} must have one element, but has the shape {factor.shape}")
    return factor


def check_update(target: Tensor, *values: Tensor) -> None:
    """The operands of an update have one shape, and may mix real dtypes."""
    for t in (target, *values):
        check_dtype(t, REALS)
        check_same_shape(target, t)


def working(target: Tensor, *values: Factor) -> list[Any]:
    """Tensors and numbers in the precision that updates of `target` use: float32, or float64 for float64."""
    dtype = dtypes.float64 if target.dtype is dtypes.float64 else dtypes.float32

    def converted(value: Factor) -> Any:
        if not isinstance(value, Tensor):
            return dtype.as_numpy().type(value)
        is_factor = value.nelms == 1 and value.shape not in ((), target.shape)
        return cast_if_needed(value.reshape_(()) if is_factor else value, dtype)

    return [converted(value) for value in values]


def scaled(factor: Factor, t: Tensor) -> Tensor:
    """`factor * t`, with no op for the number 1."""
    return t if not isinstance(factor, Tensor) and factor == 1 else t * factor


def weighted_sum(x: Tensor, y: Tensor, a: Factor, b: Factor) -> Tensor:
    """`a * x + b * y` in working precision. Integers with no factor add exactly."""
    if x.dtype.is_int and y.dtype.is_int and a == b == 1:
        return x + cast_if_needed(y, x.dtype)
    x, y, a, b = working(x, x, y, a, b)
    return scaled(a, x) + scaled(b, y)


@op(checked_operands=("X", "Y"))
def scaled_add(X: Tensor, Y: Tensor, a: Factor = 1.0, b: Factor = 1.0) -> Result:
    """`a * X + b * Y`, with `X`'s spec. float16 and float32 may be mixed, and nothing broadcasts."""
    check_update(X, Y)
    return Result(X.spec, a=check_factor(a, "a"), b=check_factor(b, "b"))


scaled_add.expansion(lambda X, Y, a, b: weighted_sum(X, Y, a, b))
scaled_add_ = overwriting(scaled_add, "X")
