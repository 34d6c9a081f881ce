"""Running extremes, products and sums of exponentials. Each takes a logarithmic number of steps."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from popxl import dtypes, ops
from popxl._ir import Tensor, TensorSpec
from popxl.dtype_sets import FLOATS, NUMBERS, REALS
from popxl.ops.checks import check_axis, check_dtype, check_positions
from popxl.ops.composite import in_float32, keep_where, scalar
from popxl.ops.define import Result, multi_op, op
from popxl.ops.indexing import iota_along, sum_along_axis

__all__ = ["cummax", "cummin", "cumprod", "logcumsumexp"]


def _distances(t: Tensor, dim: int) -> list[int]:
    return [2**bit for bit in range(max(t.shape[dim] - 1, 0).bit_length())]


def _scanned(t: Tensor, dim: int, combine: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    """Each step doubles the number of elements that a result covers."""
    for distance in _distances(t, dim):
        combined = combine(ops.slice_(t, 0, -distance, axis=dim), ops.slice_(t, distance, axis=dim))
        t = ops.concat([ops.slice_(t, 0, distance, axis=dim), combined], dim)
    return ops.identity(t)


def _extremes_result(t: Tensor, dim: int) -> Result:
    check_dtype(t, REALS)
    dim = check_axis(dim, t.rank)
    check_positions(t, dim)
    return Result((TensorSpec(t.shape, t.dtype), TensorSpec(t.shape, dtypes.int32)), dim=dim)


@multi_op()
def cummax(t: Tensor, dim: int = 0) -> Result:
    """The running maximum along `dim`, and its int32 position. Of equal values the last counts. NaN propagates."""
    return _extremes_result(t, dim)


@multi_op()
def cummin(t: Tensor, dim: int = 0) -> Result:
    """As `cummax`, for the minimum."""
    return _extremes_result(t, dim)


def _extremes(t: Tensor, dim: int, pick: Callable[[Tensor, Tensor], Tensor]) -> tuple[Tensor, Tensor]:
    values = _scanned(t, dim, pick)
    is_record = ops.equal(t, values) | ops.not_equal(t, t)
    return values, _scanned(keep_where(is_record, iota_along(t.shape, dim)), dim, ops.maximum)


cummax.expansion(lambda t, dim: _extremes(t, dim, ops.maximum))
cummin.expansion(lambda t, dim: _extremes(t, dim, ops.minimum))
for _op in (cummax, cummin):
    _op.gradient(lambda g, y, dim: sum_along_axis(g[0], y[1], dim, y[1].shape[dim]))


@op()
def cumprod(t: Tensor, dim: int = 0) -> Result:
    """The inclusive prefix product along `dim`. Its gradient divides by nothing, so it is right at zeros."""
    check_dtype(t, NUMBERS)
    return Result(t.spec, dim=check_axis(dim, t.rank))


cumprod.expansion(in_float32(lambda t, dim: _scanned(t, dim, ops.mul)))


@op()
def logcumsumexp(t: Tensor, dim: int = 0) -> Result:
    """`log(cumsum(exp(t), dim))`, without overflow. An element that is -inf gets no gradient."""
    check_dtype(t, FLOATS)
    return Result(t.spec, dim=check_axis(dim, t.rank))


def _peaks_and_sums(t: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    """The running maximum, made finite, and the running sum of exponentials relative to it."""
    limit = float(np.finfo(t.dtype.as_numpy()).max)
    peaks = ops.clip(_scanned(t.detach_(), dim, ops.maximum), -limit, limit)
    return peaks, _relative_sums(ops.exp(t - peaks), peaks, dim)


def _relative_sums(terms: Tensor, peaks: Tensor, dim: int) -> Tensor:
    """The prefix sums of `terms * exp(peaks)`, divided by `exp(peaks)`, where the peaks ascend."""
    for distance in _distances(terms, dim):
        factors = ops.exp(ops.slice_(peaks, 0, -distance, axis=dim) - ops.slice_(peaks, distance, axis=dim))
        sums = ops.slice_(terms, 0, -distance, axis=dim) * factors + ops.slice_(terms, distance, axis=dim)
        terms = ops.concat([ops.slice_(terms, 0, distance, axis=dim), sums], dim)
    return terms


@logcumsumexp.expansion
@in_float32
def _(t: Tensor, dim: int) -> Tensor:
    peaks, sums = _peaks_and_sums(t, dim)
    return peaks + ops.log(sums)


@logcumsumexp.gradient
@in_float32
def _(g: Tensor, t: Tensor, dim: int) -> Tensor:
    def flipped(x: Tensor) -> Tensor:
        return ops.slice_(x, step=-1, axis=dim)

    peaks, sums = _peaks_and_sums(t, dim)
    shares = keep_where(ops.not_equal(sums, scalar(0, sums)), g / sums)
    return flipped(_relative_sums(flipped(shares), -flipped(peaks), dim)) * ops.exp(t - peaks)
