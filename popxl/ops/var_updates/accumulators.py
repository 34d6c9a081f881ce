"""Running sums and averages."""

from __future__ import annotations

from typing import Any

from popxl import ops
from popxl._ir import Tensor
from popxl._ir.naming import its_operand
from popxl.ops.assign import copy_var_update_
from popxl.ops.composite import keep_where, scalar, zeros_like
from popxl.ops.define import Result, op, typed_like
from popxl.ops.scale_factors import (
    Factor,
    check_factor,
    check_update,
    in_exact_dtype,
    in_update_dtype,
    scaled,
    weighted_sum,
)
from popxl.ops.utils import cast_if_needed

UPDATE: dict[str, Any] = {"writes": "t", "checked_operands": ("t",), "named_after": its_operand}


def store(t: Tensor, value: Tensor) -> Tensor:
    """Round `value` to `t`'s dtype and write it there."""
    return copy_var_update_(t, cast_if_needed(value, t.dtype))


def _accumulation(t: Tensor, X: Tensor, f: Factor | None) -> Result:
    check_update(t, X)
    return Result(t.spec, f=check_factor(1 if f is None else f, "f", t))


@op(**UPDATE)
def accumulate_(t: Tensor, X: Tensor, f: Factor | None = None) -> Result:
    """`t += f * X`. None means 1."""
    return _accumulation(t, X, f)


accumulate_.expansion(lambda t, X, f: store(t, weighted_sum(t, X, 1, f)))


@op(**UPDATE)
def accumulate_square_(t: Tensor, X: Tensor, f: Factor = 1.0) -> Result:
    """`t += f * X * X`."""
    return _accumulation(t, X, f)


@accumulate_square_.expansion
def _(t: Tensor, X: Tensor, f: Factor) -> Tensor:
    total, X, f = in_exact_dtype(t, t, X, f)
    return store(t, total + scaled(f, X) * X)


@op(**UPDATE)
def accumulate_mean_(t: Tensor, X: Tensor, step: Factor) -> Result:
    """Take `X` into the mean `t` of `step` earlier samples. `step` is not incremented.

    With no earlier samples, what `t` held does not matter, even if it is infinite or NaN.
    """
    check_update(t, X)
    return Result(t.spec, step=check_factor(step, "step"))


@accumulate_mean_.expansion
def _(t: Tensor, X: Tensor, step: Factor) -> Tensor:
    mean, X, step, one = in_update_dtype(t, t, X, step, 1)
    share = one / (step + one)
    if isinstance(step, Tensor):
        mean = keep_where(ops.not_equal(step, scalar(0, step)), mean)
    elif step == 0:
        return store(t, X)
    return store(t, mean * (one - share) + X * share)


@op(**UPDATE)
def accumulate_moving_average_(t: Tensor, X: Tensor, f: Factor) -> Result:
    """`t = f * t + (1 - f) * X`."""
    return _accumulation(t, X, f)


@accumulate_moving_average_.expansion
def _(t: Tensor, X: Tensor, f: Factor) -> Tensor:
    average, X, f, one = in_update_dtype(t, t, X, f, 1)
    return store(t, average * f + X * (one - f))


accumulate_moving_average_square_ = typed_like(
    accumulate_moving_average_, "accumulate_moving_average_square_", "`t = f * t + (1 - f) * X * X`."
)


@accumulate_moving_average_square_.expansion
def _(t: Tensor, X: Tensor, f: Factor) -> Tensor:
    average, X, f, one = in_update_dtype(t, t, X, f, 1)
    return store(t, average * f + X * (one - f) * X)


@op(**UPDATE)
def accumulator_scale_(t: Tensor, f: Factor) -> Result:
    """`t *= f`. The number 0 stores zeros, clearing NaN and infinity, whereas a tensor of 0 multiplies."""
    check_update(t)
    return Result(t.spec, f=check_factor(f, "f", t))


@accumulator_scale_.expansion
def _(t: Tensor, f: Factor) -> Tensor:
    if f == 0:
        return accumulator_zero_(t)
    return store(t, t if f == 1 else scaled(*in_exact_dtype(t, f, t)))


@op(**UPDATE)
def accumulator_zero_(t: Tensor) -> Result:
    """`t = 0`."""
    return Result(t.spec)


accumulator_zero_.expansion(lambda t: store(t, zeros_like(t)))
