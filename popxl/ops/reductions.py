"""Reductions. `axis` is one axis, several, or None for all. The dtype never widens."""

from __future__ import annotations

import math
from collections.abc import Iterable

from popxl import dtypes, ops
from popxl._base.arguments import Shape
from popxl._ir import Family, Tensor, TensorSpec
from popxl.dtype_sets import BOOL, FLOATS, NUMBERS, REALS, DTypes
from popxl.errors import ShapeError
from popxl.ops.checks import check_axes, check_axis, check_dtype, check_positions
from popxl.ops.composite import in_float32, keep_where, scalar
from popxl.ops.define import Result, op, typed_like
from popxl.ops.utils import cast_if_needed, widened, widened_for_mean

__all__ = [
    "amax",
    "amin",
    "argmax",
    "argmin",
    "cumsum",
    "l1",
    "l2",
    "lamb_square",
    "logsum",
    "logsumexp",
    "max",
    "mean",
    "min",
    "prod",
    "sum",
    "sumsquare",
]

Axes = int | Iterable[int] | None


def reduced_shape(shape: Shape, axes: Shape, keepdims: bool) -> Shape:
    """The shape with these axes dropped, or made size 1."""
    return tuple(1 if i in axes else size for i, size in enumerate(shape) if keepdims or i not in axes)


def reduction(t: Tensor, axis: Axes, keepdims: bool, allowed: DTypes) -> Result:
    """The result of any reduction that keeps the dtype."""
    check_dtype(t, allowed)
    axes = check_axes(axis, t.rank)
    return Result(
        TensorSpec(reduced_shape(t.shape, axes, keepdims), t.dtype), axis=axes, keepdims=bool(keepdims)
    )


def aligned(reduced: Tensor, t: Tensor, axis: Shape) -> Tensor:
    """A reduction's result or gradient, shaped to broadcast against its operand."""
    return reduced.reshape_(reduced_shape(t.shape, axis, keepdims=True))


def _count(t: Tensor, axis: Shape) -> int:
    return math.prod(t.shape[i] for i in axis)


@op(family=Family.REDUCTION)
def sum(t: Tensor, axis: Axes = None, keepdims: bool = False) -> Result:
    """The sum."""
    return reduction(t, axis, keepdims, NUMBERS)


sum.gradient(lambda g, t, axis: ops.broadcast_to(aligned(g, t, axis), t.shape))

prod = typed_like(sum, "prod", "The product. Its gradient is exact when there are zeros.")


@prod.gradient
@in_float32
def _(g: Tensor, t: Tensor, axis: Shape) -> Tensor:
    is_zero = ops.equal(t, scalar(0, t))
    non_zero = ops.where(is_zero, scalar(1, t), t)
    zeros = ops.cast(is_zero, dtypes.int32)
    other_zeros = sum(zeros, axis, keepdims=True) - zeros
    # With one other zero the product is that zero times the rest: kept as such for second derivatives.
    the_zero = keep_where(is_zero, t)
    other_zero = keep_where(
        ops.equal(other_zeros, scalar(1, zeros)), sum(the_zero, axis, keepdims=True) - the_zero
    )
    others = prod(non_zero, axis, keepdims=True) / non_zero
    finite = keep_where(ops.isfinite(others), others)  # a zero also cancels a product that overflowed
    return aligned(g, t, axis) * ops.where(other_zeros, finite * other_zero, others)


@op(family=Family.REDUCTION, exact=True)
def max(t: Tensor, axis: Axes = None, keepdims: bool = False) -> Result:
    """The maximum. NaN propagates, and every element that ties gets the whole gradient."""
    return reduction(t, axis, keepdims, REALS | BOOL)


min = typed_like(
    max, "min", "The minimum. NaN propagates, and every element that ties gets the whole gradient."
)


@max.gradient
@min.gradient
def _(g: Tensor, y: Tensor, t: Tensor, axis: Shape) -> Tensor:
    return keep_where(ops.equal(t, aligned(y, t, axis)), aligned(g, t, axis))


amax = typed_like(
    max, "amax", "`max`, but the elements that tie share the gradient equally, as in `torch.amax`."
)
amin = typed_like(
    max, "amin", "`min`, but the elements that tie share the gradient equally, as in `torch.amin`."
)
amax.expansion(max)
amin.expansion(min)


@amax.gradient
@amin.gradient
def _(g: Tensor, y: Tensor, t: Tensor, axis: Shape) -> Tensor:
    ties = ops.cast(ops.equal(t, aligned(y, t, axis)), g.dtype.compute_dtype)
    return ties * (aligned(widened(g), t, axis) / sum(ties, axis, keepdims=True))


mean = typed_like(sum, "mean", "The mean. Integers truncate.")
mean.expansion(lambda t, axis, keepdims: sum(widened_for_mean(t), axis, keepdims) / _count(t, axis))


@mean.gradient
@in_float32
def _(g: Tensor, t: Tensor, axis: Shape) -> Tensor:
    return ops.broadcast_to(aligned(g, t, axis) / _count(t, axis), t.shape)


@op(family=Family.REDUCTION)
def l1(t: Tensor, axis: Axes = None, keepdims: bool = False) -> Result:
    """The sum of absolute values."""
    return reduction(t, axis, keepdims, REALS)


l1.expansion(lambda t, axis, keepdims: sum(ops.abs(t), axis, keepdims))

sumsquare = typed_like(sum, "sumsquare", "The sum of squares.")
sumsquare.expansion(in_float32(lambda t, axis, keepdims: sum(t * t, axis, keepdims)))
sumsquare.gradient(in_float32(lambda g, t, axis: 2 * aligned(g, t, axis) * t))

l2 = typed_like(l1, "l2", "The square root of the sum of squares. Where that is 0, so is the gradient.")
l2.expansion(lambda t, axis, keepdims: ops.sqrt(sumsquare(widened_for_mean(t), axis, keepdims)))


@l2.gradient
@in_float32
def _(g: Tensor, y: Tensor, t: Tensor, axis: Shape) -> Tensor:
    return aligned(g, t, axis) * t / aligned(ops.where(y, y, scalar(1, y)), t, axis)


@op(family=Family.REDUCTION)
def logsum(t: Tensor, axis: Axes = None, keepdims: bool = False) -> Result:
    """The logarithm of the sum."""
    return reduction(t, axis, keepdims, FLOATS)


logsum.expansion(in_float32(lambda t, axis, keepdims: ops.log(sum(t, axis, keepdims))))

logsumexp = typed_like(
    logsum, "logsumexp", "The logarithm of the sum of exponentials, computed without overflow."
)


@logsumexp.expansion
@in_float32
def _(t: Tensor, axis: Shape, keepdims: bool) -> Tensor:
    peak = max(t.detach_(), axis, keepdims)
    shift = keep_where(ops.isfinite(peak), peak)
    return shift + ops.log(sum(ops.exp(t - aligned(shift, t, axis)), axis, keepdims))


@op(family=Family.REDUCTION)
def lamb_square(t: Tensor) -> Result:
    """The sum of all squares, as a float32 scalar."""
    check_dtype(t, REALS)
    return Result(TensorSpec((), dtypes.float32))


lamb_square.expansion(lambda t: sumsquare(cast_if_needed(t, dtypes.float32)))


@op(family=Family.REDUCTION)
def argmax(t: Tensor, dim: int = 0, keepdim: bool = False) -> Result:
    """The int32 position of the first maximum along `dim`."""
    check_dtype(t, REALS | BOOL)
    dim = check_axis(dim, t.rank)
    check_positions(t, dim)
    if not t.shape[dim]:
        raise ShapeError(f"axis {dim} is empty, so it has no extreme")
    return Result(
        TensorSpec(reduced_shape(t.shape, (dim,), keepdim), dtypes.int32), dim=dim, keepdim=bool(keepdim)
    )


argmin = typed_like(argmax, "argmin", "The int32 position of the first minimum along `dim`.")


@op()
def cumsum(t: Tensor, dim: int = 0) -> Result:
    """The inclusive prefix sum along `dim`."""
    check_dtype(t, NUMBERS)
    return Result(t.spec, dim=check_axis(dim, t.rank))


cumsum.gradient(lambda g, dim: ops.slice_(cumsum(ops.slice_(g, step=-1, axis=dim), dim), step=-1, axis=dim))
