"""Elementwise arithmetic. Operands broadcast as in NumPy and must share a dtype."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

from popxl import dtypes, ops
from popxl._ir import Tensor
from popxl._ir.tensor.base import as_constant
from popxl.dtype_sets import COMPLEX, FLOATS, NARROW_FLOATS, NUMBERS, REALS, SIGNED, largest_finite
from popxl.errors import DTypeError, ShapeError
from popxl.ops.assign import copy_var_update_
from popxl.ops.checks import (
    as_number,
    at_least_one,
    broadcast_spec,
    check_dtype,
    check_fill,
    common_dtype,
    elementwise_spec,
)
from popxl.ops.composite import in_float32, keep_where, overwriting, scalar, zeros_like
from popxl.ops.define import Result, op, typed_like
from popxl.ops.utils import widened
from popxl.utils import to_numpy

__all__ = [
    "abs",
    "add",
    "add_",
    "ceil",
    "clamp",
    "clip",
    "div",
    "floor",
    "fmod",
    "increment_mod",
    "increment_mod_",
    "maximum",
    "maximum_sharing_ties",
    "minimum",
    "minimum_sharing_ties",
    "mul",
    "negate",
    "pow",
    "power",
    "reciprocal",
    "round",
    "sign",
    "square",
    "sub",
    "trunc",
]

Gradients = dict[str, Any]


@op(elementwise=True)
def add(lhs: Tensor, rhs: Tensor) -> Result:
    """`lhs + rhs`."""
    return Result(elementwise_spec(NUMBERS, lhs, rhs))


add.gradient(lambda g: {"lhs": g, "rhs": g})


@op(writes="lhs", out_of_place=add.kind)
def add_(lhs: Tensor, rhs: Tensor) -> Result:
    """Add `rhs` to `lhs` in place. It is also spelt `lhs += rhs`."""
    if elementwise_spec(NUMBERS, lhs, rhs).shape != lhs.shape:
        raise ShapeError(
            f"an in-place sum keeps the shape {lhs.shape}, which {rhs.shape} does not broadcast to"
        )
    return Result(lhs.spec)


add_.expansion(lambda lhs, rhs: copy_var_update_(lhs, lhs + rhs))


@op()
def add_n(*ts: Tensor) -> Result:
    """The sum of several tensors, added from the left. Autodiff joins contributions with it."""
    return Result(elementwise_spec(NUMBERS, *ts))


add_n.expansion(in_float32(lambda ts: functools.reduce(add, ts)))
add_n.gradient(lambda g, ts: {"ts": [g] * len(ts)})

sub = typed_like(add, "sub", "`lhs - rhs`.")
sub.gradient(lambda g: {"lhs": g, "rhs": -g})


@op(elementwise=True)
def mul(lhs: Tensor, rhs: Tensor) -> Result | Tensor:
    """`lhs * rhs`. A 16-bit float tensor may also be multiplied by a one-element float32 one, and keeps its dtype."""
    for narrow, factor in ((lhs, rhs), (rhs, lhs)):
        if narrow.dtype in NARROW_FLOATS and factor.dtype is dtypes.float32 and factor.nelms == 1:
            return mul_mixed(narrow, factor)
    return Result(elementwise_spec(NUMBERS, lhs, rhs))


@mul.gradient
def _(g: Tensor, lhs: Tensor, rhs: Tensor) -> Gradients:
    def terms(t: Tensor, other: Tensor) -> Tensor:
        is_summed = t.nelms < g.nelms  # then only the sum is rounded
        return widened(g) * widened(other) if is_summed else g * other

    return {"lhs": terms(lhs, rhs), "rhs": terms(rhs, lhs)}


@op()
def mul_mixed(t: Tensor, factor: Tensor) -> Result:
    """A narrow float tensor times a one-element float32 one, rounded once."""
    return Result(broadcast_spec((t, factor), t.dtype))


mul_mixed.expansion(in_float32(lambda t, factor: t * factor))

div = typed_like(add, "div", "`lhs / rhs`. Integers truncate toward zero, and give 0 for a zero divisor.")


@div.gradient
@in_float32
def _(g: Tensor, lhs: Tensor, rhs: Tensor) -> Gradients:
    share = g / rhs
    return {"lhs": share, "rhs": -(share * (lhs / rhs))}


@op(elementwise=True, exact=True)
def fmod(lhs: Tensor, rhs: Tensor) -> Result:
    """The remainder with the sign of `lhs`, as `np.fmod`."""
    return Result(elementwise_spec(REALS, lhs, rhs))


fmod.gradient(in_float32(lambda g, y, lhs, rhs: {"lhs": g, "rhs": -g * round((lhs - y) / rhs)}))


@op(elementwise=True)
def pow(t: Tensor, e: Any) -> Result | Tensor:
    """`t` to the power `e`, which may be a tensor or numbers. A negative integer exponent gives 0."""
    check_dtype(t, NUMBERS)
    if isinstance(e, int | float) and e == 2:
        return t * t  # far cheaper than a general power, and correctly rounded
    if not isinstance(e, Tensor):
        exponents = to_numpy(e, downcast=False)
        if t.dtype.is_int and not np.all(np.isfinite(exponents) & (exponents == np.round(exponents.real))):
            raise DTypeError(f"an integer tensor cannot take the exponent {e}: cast it to a float type first")
        if not t.dtype.is_signed and np.any(exponents < 0):  # the dtype cannot hold such an exponent
            return keep_where(as_constant(exponents >= 0, dtypes.bool), pow(t, np.maximum(exponents, 0)))
        e = as_constant(exponents, t.dtype)
    return Result(elementwise_spec(NUMBERS, t, e), e=e)


@pow.gradient
@in_float32
def _(g: Tensor, y: Tensor, t: Tensor, e: Tensor) -> Gradients:
    # The guards keep 0 * infinity out of the cases t**0 and 0**e.
    zero, one = scalar(0, t), scalar(1, t)
    is_constant = ops.equal(e, zero)
    by_base = ops.where(is_constant, zero, g * e * ops.where(is_constant, one, t) ** (e - 1))
    if t.dtype.is_int:
        return {"t": by_base, "e": None}
    is_flat = ops.equal(t, zero) & ops.greater_equal(e, zero) if t.dtype in REALS else ops.equal(t, zero)
    return {"t": by_base, "e": g * y * ops.log(ops.where(is_flat, one, t))}


@op()
def power(t: Tensor, e: Tensor) -> Tensor:
    """`pow`, except that a negative power of the integer 1 or -1 is exact, as PyTorch's is."""
    if t.dtype in SIGNED:
        common_dtype((t, e), SIGNED)
        e = ops.where(ops.equal(abs(t), scalar(1, t)), abs(e), e)
    return pow(t, e)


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

greatest = typed_like(fmod, "greatest", "`maximum` of two tensors: the primitive.")
least = typed_like(fmod, "least", "`minimum` of two tensors: the primitive.")


@greatest.gradient
@least.gradient
def _(g: Tensor, y: Tensor, lhs: Tensor, rhs: Tensor) -> Gradients:
    return {"lhs": keep_where(ops.equal(lhs, y), g), "rhs": keep_where(ops.equal(rhs, y), g)}


@op()
def maximum(*ts: Tensor) -> Result:
    """The elementwise maximum of one or more tensors. Every operand that ties gets the whole gradient."""
    return Result(elementwise_spec(REALS, *at_least_one(ts)))


minimum = typed_like(
    maximum,
    "minimum",
    "The elementwise minimum of one or more tensors. Every operand that ties gets the whole gradient.",
)
maximum.expansion(lambda ts: functools.reduce(greatest, ts))
minimum.expansion(lambda ts: functools.reduce(least, ts))


@maximum.gradient
@minimum.gradient
def _(g: Tensor, y: Tensor, ts: tuple[Tensor, ...]) -> Gradients:
    return {"ts": [keep_where(ops.equal(t, y), g) for t in ts]}


maximum_sharing_ties = typed_like(
    fmod,
    "maximum_sharing_ties",
    "`maximum`, but equal operands get half of the gradient each, as in `torch.maximum`.",
)
minimum_sharing_ties = typed_like(
    fmod,
    "minimum_sharing_ties",
    "`minimum`, but equal operands get half of the gradient each, as in `torch.minimum`.",
)
maximum_sharing_ties.expansion(lambda lhs, rhs: maximum(lhs, rhs))
minimum_sharing_ties.expansion(lambda lhs, rhs: minimum(lhs, rhs))


@maximum_sharing_ties.gradient
@minimum_sharing_ties.gradient
def _(g: Tensor, y: Tensor, lhs: Tensor, rhs: Tensor) -> Gradients:
    share = ops.where(ops.equal(lhs, rhs), g * 0.5, g)
    return {"lhs": keep_where(ops.equal(lhs, y), share), "rhs": keep_where(ops.equal(rhs, y), share)}


negate = typed_like(square, "negate", "`-t`.")
negate.kind.exact = True
negate.gradient(lambda g: -g)


@op(elementwise=True, exact=True)
def abs(t: Tensor) -> Result:
    """The absolute value."""
    return Result(elementwise_spec(REALS, t))


abs.gradient(lambda g, t: g * sign(t))

sign = typed_like(abs, "sign", "-1, 0 or 1. NaN gives 0. The gradient is zero.")
floor = typed_like(abs, "floor", "Round down. The gradient is zero.")
ceil = typed_like(abs, "ceil", "Round up. The gradient is zero.")
round = typed_like(abs, "round", "Round to the nearest whole number, ties to even. The gradient is zero.")
trunc = typed_like(abs, "trunc", "Round toward zero. The gradient is zero.")
trunc.expansion(lambda t: ops.where(ops.less(t, scalar(0, t)), ceil(t), floor(t)))

for _stepwise in (sign, floor, ceil, round, trunc):
    _stepwise.gradient(lambda g: zeros_like(g))


def _representable(bound: float, dtype: dtypes.dtype) -> float:
    if dtype.is_int:
        if math.isnan(bound):
            raise ValueError("a bound of an integer tensor cannot be NaN")
        limits = np.iinfo(dtype.as_numpy())
        return check_fill(min(max(bound, limits.min), limits.max), dtype, "a bound")
    largest = largest_finite(dtype)
    if dtype is dtypes.float16:  # in this dtype alone, PopXL's clip turns infinities into finite numbers
        return check_fill(min(max(bound, -largest), largest), dtype, "a bound")
    return math.copysign(math.inf, bound) if math.fabs(bound) > largest else bound


@op(elementwise=True, exact=True)
def clip(t: Tensor, min: float = -math.inf, max: float = math.inf) -> Result:
    """Limit to `[min, max]`, keeping NaN. The gradient is zero on and beyond the bounds."""
    spec = elementwise_spec(REALS, t)
    low, high = (_representable(as_number(bound, "a bound"), t.dtype) for bound in (min, max))
    return Result(spec, min=low, max=high)


clamp = clip
clip.expansion(lambda t, min, max: minimum(maximum(t, scalar(min, t)), scalar(max, t)))


@clip.gradient
def _(g: Tensor, y: Tensor, min: float, max: float) -> Tensor:
    return keep_where(~(ops.equal(y, scalar(min, y)) | ops.equal(y, scalar(max, y))), g)


@op()
def increment_mod(t: Tensor, increment: float, modulus: float) -> Result:
    """`fmod(t + increment, modulus)` in `t`'s dtype, as for a ring buffer's counter."""
    spec = elementwise_spec(REALS - {dtypes.int64, dtypes.uint64, dtypes.float64}, t)
    increment, modulus = as_number(increment, "increment"), check_fill(modulus, t.dtype, "modulus")
    if increment < 0 < modulus and not t.dtype.is_signed:
        increment %= modulus  # an unsigned counter goes down by going round
    return Result(spec, increment=check_fill(increment, t.dtype, "increment"), modulus=modulus)


@increment_mod.expansion
@in_float32
def _(t: Tensor, increment: float, modulus: float) -> Tensor:
    t = ops.cast(t, dtypes.int32) if t.dtype.itemsize < 4 else t  # the sum need not fit a narrow integer
    return (t + increment) % modulus


increment_mod_ = overwriting(increment_mod)
