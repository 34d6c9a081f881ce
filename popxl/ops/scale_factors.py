"""Factors of updates, which are numbers or one-element tensors, and the sums that they scale."""

from __future__ import annotations

from typing import Any

import numpy as np

from popxl import dtypes
from popxl._ir import Tensor
from popxl._ir.naming import its_operand
from popxl.dtype_sets import REALS
from popxl.errors import ShapeError
from popxl.ops.assign import check_same_shape
from popxl.ops.checks import as_number, check_dtype
from popxl.ops.composite import overwriting
from popxl.ops.define import Result, op
from popxl.ops.utils import cast_if_needed

__all__ = ["scaled_add", "scaled_add_"]

Factor = float | Tensor


def check_factor(factor: Any, what: str, target: Tensor | None = None) -> Factor:
    """A Python float, which must be whole if it scales an integer `target`, or a tensor of one element."""
    if not isinstance(factor, Tensor):
        number = float(as_number(factor, what))
        if target is not None and target.dtype.is_int and not number.is_integer():
            raise ValueError(
                f"{what} is {number}, but {target.name} is {target.dtype.name}, which holds no fractions. "
                "ops.cast converts it"
            )
        return number
    check_dtype(factor, REALS, what)
    if factor.nelms != 1:
        raise ShapeError(f"{what} must have one element, but has the shape {factor.shape}")
    return factor


def check_update(target: Tensor, *values: Tensor) -> None:
    """The operands of an update have one shape, and may mix real dtypes."""
    for t in (target, *values):
        check_dtype(t, REALS)
        check_same_shape(target, t)


def _without_axes(value: Tensor, target: Tensor) -> Tensor:
    is_factor = value.nelms == 1 and value.shape not in ((), target.shape)
    return value.reshape_(()) if is_factor else value


def in_update_dtype(target: Tensor, *values: Factor) -> list[Any]:
    """Tensors and numbers in the precision that updates of `target` use: float32, unless that cannot hold it."""
    fits = target.dtype is dtypes.float32 or target.dtype.itemsize < 4
    dtype = dtypes.float32 if fits else dtypes.float64

    def converted(value: Factor) -> Any:
        if not isinstance(value, Tensor):
            return dtype.as_numpy().type(value)
        return cast_if_needed(_without_axes(value, target), dtype)

    return [converted(value) for value in values]


def in_exact_dtype(target: Tensor, *values: Factor) -> list[Any]:
    """As `in_update_dtype`, for updates that only add and multiply: integers stay exact, and wrap as ever."""
    if not all(t.dtype.is_int for t in (target, *values) if isinstance(t, Tensor)):
        return in_update_dtype(target, *values)
    return [
        cast_if_needed(_without_axes(value, target), target.dtype)
        if isinstance(value, Tensor)
        else np.uint64(int(value) % 2**64).astype(target.dtype.as_numpy())
        for value in values
    ]


def scaled(factor: Factor, t: Tensor) -> Tensor:
    """`factor * t`, with no op for the number 1."""
    return t if not isinstance(factor, Tensor) and factor == 1 else t * factor


def weighted_sum(x: Tensor, y: Tensor, a: Factor, b: Factor) -> Tensor:
    """`a * x + b * y` in working precision."""
    x, y, a, b = in_exact_dtype(x, x, y, a, b)
    return scaled(a, x) + scaled(b, y)


@op(checked_operands=("X", "Y"), named_after=its_operand)
def scaled_add(X: Tensor, Y: Tensor, a: Factor = 1.0, b: Factor = 1.0) -> Result:
    """`a * X + b * Y`, with `X`'s spec. Their dtypes may differ, and nothing broadcasts."""
    check_update(X, Y)
    return Result(X.spec, a=check_factor(a, "a", X), b=check_factor(b, "b", X))


scaled_add.expansion(lambda X, Y, a, b: weighted_sum(X, Y, a, b))
scaled_add_ = overwriting(scaled_add, "X")
