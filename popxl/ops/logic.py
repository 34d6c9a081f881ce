"""Comparisons, logic and selection. Only `where` passes a gradient."""

from __future__ import annotations

import numpy as np

from popxl import dtypes
from popxl._ir import Tensor
from popxl.dtype_sets import BOOL, COMPLEX, EVERY, FLOATS, NUMBERS, REALS, DTypes
from popxl.ops.checks import broadcast_spec, check_dtype, common_dtype
from popxl.ops.composite import scalar
from popxl.ops.define import Result, op, typed_like
from popxl.ops.utils import cast_if_needed

__all__ = [
    "equal",
    "greater",
    "greater_equal",
    "isfinite",
    "isinf",
    "isnan",
    "less",
    "less_equal",
    "logical_and",
    "logical_not",
    "logical_or",
    "not_equal",
    "signbit",
    "where",
]

# The tag of a cast that a comparison of different dtypes added.
PROMOTION_TAG = "promotion"


def _promoted(t: Tensor, dtype: dtypes.dtype) -> Tensor:
    result = cast_if_needed(t, dtype)
    if result is not t and result.producer is not None:
        result.producer.tags[PROMOTION_TAG] = True
    return result


def _comparison(allowed: DTypes, **operands: Tensor) -> Result:
    for t in operands.values():
        check_dtype(t, allowed)
    spec = broadcast_spec(operands.values(), dtypes.bool)
    given = {t.dtype for t in operands.values()}
    if len(given) > 1:  # NumPy has no rules for bfloat16, and float32 holds all of its values
        given = {dtype.compute_dtype if dtype is dtypes.bfloat16 else dtype for dtype in given}
    common = dtypes.dtype.as_dtype(np.result_type(*(dtype.as_numpy() for dtype in given)))
    return Result(spec, **{name: _promoted(t, common) for name, t in operands.items()})


@op(elementwise=True)
def equal(lhs: Tensor, rhs: Tensor) -> Result:
    """Elementwise `lhs == rhs`. Different dtypes are compared in NumPy's common type."""
    return _comparison(NUMBERS | BOOL, lhs=lhs, rhs=rhs)


@op(elementwise=True)
def greater(input: Tensor, other: Tensor) -> Result:
    """Elementwise `input > other`. Different dtypes are compared in NumPy's common type."""
    return _comparison(REALS | BOOL, input=input, other=other)


greater_equal = typed_like(
    greater,
    "greater_equal",
    "Elementwise `input >= other`. Different dtypes are compared in NumPy's common type.",
)
not_equal = typed_like(
    equal, "not_equal", "Elementwise `lhs != rhs`. Different dtypes are compared in NumPy's common type."
)
less = typed_like(
    greater, "less", "Elementwise `input < other`. Different dtypes are compared in NumPy's common type."
)
less_equal = typed_like(
    greater,
    "less_equal",
    "Elementwise `input <= other`. Different dtypes are compared in NumPy's common type.",
)
not_equal.expansion(lambda lhs, rhs: ~equal(lhs, rhs))
less.expansion(lambda input, other: greater(other, input))
less_equal.expansion(lambda input, other: greater_equal(other, input))


def _on_truth_values(**operands: Tensor) -> Result:
    spec = broadcast_spec(operands.values(), dtypes.bool)
    return Result(spec, **{name: cast_if_needed(t, dtypes.bool) for name, t in operands.items()})


@op(elementwise=True)
def logical_and(lhs: Tensor, rhs: Tensor) -> Result:
    """True where both are non-zero."""
    return _on_truth_values(lhs=lhs, rhs=rhs)


logical_or = typed_like(logical_and, "logical_or", "True where either is non-zero.")


@op(elementwise=True)
def logical_not(t: Tensor) -> Result:
    """True where `t` is zero."""
    return _on_truth_values(t=t)


@op(elementwise=True)
def isnan(t: Tensor) -> Result:
    """True where `t` is NaN."""
    check_dtype(t, EVERY - COMPLEX)
    operand = t if t.dtype in FLOATS else cast_if_needed(t, dtypes.float32)
    return Result(broadcast_spec((t,), dtypes.bool), t=operand)


isinf = typed_like(isnan, "isinf", "True where `t` is infinite, with either sign.")
isfinite = typed_like(isnan, "isfinite", "True where `t` is neither NaN nor infinite.")
signbit = typed_like(isnan, "signbit", "True where `t` is negative or is the negative zero. NaN gives False.")
signbit.expansion(lambda t: less(t + 1 / t, scalar(0, t)))  # the sign of a zero shows in its reciprocal


@op(elementwise=True, exact=True)
def where(condition: Tensor, lhs: Tensor, rhs: Tensor) -> Result:
    """`lhs` where the condition is non-zero, and `rhs` elsewhere. All three broadcast."""
    spec = broadcast_spec((condition, lhs, rhs), common_dtype((lhs, rhs), EVERY))
    return Result(spec, condition=cast_if_needed(condition, dtypes.bool))


@where.gradient
def _(g: Tensor, condition: Tensor) -> dict[str, Tensor]:
    zero = scalar(0, g)
    return {"lhs": where(condition, g, zero), "rhs": where(condition, zero, g)}
