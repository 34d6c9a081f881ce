"""Reductions, scans, sorts and softmax."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from popxl import dtypes, ops
from popxl.importers.axes import moved, reshaped
from popxl.importers.torch.converters.registry import Call, Unsupported, as_tensor, at_least_1d, converts
from popxl.ops.utils import widened
from popxl.tensor import Tensor

Dims = Sequence[int] | int | None


def _axes(t: Tensor, dims: Dims) -> list[int]:
    """No dims, or an empty list of them, means all."""
    listed = [dims] if isinstance(dims, int) else dims
    return [dim % t.rank for dim in listed] if listed and t.rank else list(range(t.rank))


def _orderable(t: Tensor) -> Tensor:
    return as_tensor(t, dtypes.int32) if t.dtype is dtypes.bool else t


def _reduced(c: Call, reduce: Callable[..., Tensor], t: Tensor, dims: Dims = None, *_: Any) -> Tensor:
    (t,) = c.promoted(t)
    return reshaped(reduce(t, _axes(t, dims)) if t.rank else t, c.shape)


_OVER_DIMS: dict[str, Callable[..., Tensor]] = {
    "sum.dim_IntList": ops.sum,
    "mean.dim": ops.mean,
    "prod.dim_int": ops.prod,
    "logsumexp": ops.logsumexp,
}
for _names, _reduce in _OVER_DIMS.items():
    converts(_names)(lambda c, *arguments, f=_reduce: _reduced(c, f, *arguments))
for _names, _reduce in {"sum.default": ops.sum, "mean.default": ops.mean, "prod.default": ops.prod}.items():
    converts(_names)(lambda c, t, _, f=_reduce: _reduced(c, f, t))
for _names, _reduce in {"amax max.default": ops.max, "amin min.default": ops.min}.items():
    converts(_names, values_only=True)(lambda c, *arguments, f=_reduce: _reduced(c, f, *arguments))
for _names, _reduce in {"any": ops.max, "all": ops.min}.items():
    converts(_names)(lambda c, t, *rest, f=_reduce: _reduced(c, f, as_tensor(t, dtypes.bool), *rest))


@converts("var.correction")
def _var(c: Call, t: Tensor, dims: Dims, correction: float | None, _: bool) -> Tensor:
    return reshaped(ops.sumsquare(*_deviations(t, dims)) / _degrees_of_freedom(t, dims, correction), c.shape)


@converts("std.correction")
def _std(c: Call, t: Tensor, dims: Dims, correction: float | None, _: bool) -> Tensor:
    return reshaped(
        ops.l2(*_deviations(t, dims)) / math.sqrt(_degrees_of_freedom(t, dims, correction)), c.shape
    )


def _deviations(t: Tensor, dims: Dims) -> tuple[Tensor, list[int]]:
    t = widened(at_least_1d(t))
    return t - ops.mean(t, _axes(t, dims), keepdims=True), _axes(t, dims)


def _degrees_of_freedom(t: Tensor, dims: Dims, correction: float | None) -> float:
    count = math.prod(t.shape[axis] for axis in _axes(t, dims))
    return max(count - (1 if correction is None else correction), 0)


converts("var_mean.correction")(lambda c, t, *rest: (_var(c, t, *rest), _reduced(c, ops.mean, t, *rest)))
converts("std_mean.correction")(lambda c, t, *rest: (_std(c, t, *rest), _reduced(c, ops.mean, t, *rest)))


@converts("linalg_vector_norm")
def _vector_norm(c: Call, t: Tensor, order: float, dims: Dims, *_: Any) -> Tensor:
    if order not in (1, 2):
        raise Unsupported
    return _reduced(c, ops.l1 if order == 1 else ops.l2, at_least_1d(t), dims)


def p_norm(t: Tensor, order: float) -> Tensor:
    """The norm along the last axis, for an order from 0 to infinity. A zero gets no gradient."""
    if order in (1, 2):
        return (ops.l1 if order == 1 else ops.l2)(t, -1)
    sizes = ops.abs(widened(t))
    is_zero = ops.equal(sizes, as_tensor(0, sizes.dtype))
    if not order or not t.shape[-1]:
        return ops.sum(ops.cast(~is_zero, sizes.dtype), -1)
    if order == math.inf:
        return ops.max(sizes, -1)
    total = ops.sum(ops.masked_fill(ops.pow(ops.masked_fill(sizes, is_zero, 1), order), is_zero, 0), -1)
    is_zero = ops.equal(total, as_tensor(0, total.dtype))
    return ops.masked_fill(ops.pow(ops.masked_fill(total, is_zero, 1), 1 / order), is_zero, 0)


def _position(c: Call, find: Callable[..., Tensor], t: Tensor, dim: int | None) -> Tensor:
    t = ops.flatten(t) if dim is None else at_least_1d(t)
    return reshaped(find(_orderable(t), dim or 0), c.shape)


def _picked(c: Call, t: Tensor, positions: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    """Values and their positions. Only the element at each position gets the gradient."""
    values = ops.take_along_axis(at_least_1d(t), positions, dim, zero_OOR=True)
    return reshaped(values, c.shape), reshaped(positions, c.shape)


def _extreme_along(c: Call, find: Callable[..., Tensor], t: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    return _picked(c, t, find(_orderable(at_least_1d(t)), dim, keepdim=True), dim)


def _sorted(c: Call, t: Tensor, dim: int, descending: bool, k: int | None = None) -> tuple[Tensor, Tensor]:
    return _picked(c, t, ops.argsort(_orderable(at_least_1d(t)), dim, descending, k), dim)


def _kth_position(t: Tensor, k: int, dim: int) -> Tensor:
    return ops.slice(ops.argsort(at_least_1d(t), dim, k=k), k - 1, axis=dim)


@converts("median.dim")
def _median_along(c: Call, t: Tensor, dim: int, _: bool) -> tuple[Tensor, Tensor]:
    """The median of a row that holds a NaN is its first NaN, which is also its maximum."""
    t = at_least_1d(t)
    positions = _kth_position(t, (t.shape[dim] + 1) // 2, dim)
    if t.dtype.is_floating_point:
        has_nan = ops.isnan(ops.max(t, dim, keepdims=True))
        positions = ops.where(
            has_nan, as_tensor(ops.argmax(t, dim, keepdim=True), positions.dtype), positions
        )
    return _picked(c, t, positions, dim)


@converts("median.default", values_only=True)
def _median(c: Call, t: Tensor) -> Tensor:
    median = ops.median(t)
    return ops.masked_fill(median, ops.isnan(ops.max(t)), math.nan) if t.dtype.is_floating_point else median


@converts("nanmedian.dim")
def _median_of_numbers(c: Call, t: Tensor, dim: int, _: bool = False) -> tuple[Tensor, Tensor]:
    t = at_least_1d(t)
    count = ops.sum(as_tensor(ops.equal(t, t), dtypes.int32), dim, keepdims=True)
    middle = (ops.masked_fill(count, ops.equal(count, as_tensor(0, count.dtype)), t.shape[dim]) - 1) / 2
    return _picked(c, t, ops.take_along_axis(ops.argsort(t, dim), middle, dim, zero_OOR=True), dim)


converts("nanmedian.default", values_only=True)(lambda c, t: _median_of_numbers(c, ops.flatten(t), 0)[0])
converts("argmax")(lambda c, t, dim, _: _position(c, ops.argmax, t, dim))
converts("argmin")(lambda c, t, dim, _: _position(c, ops.argmin, t, dim))
converts("max.dim")(lambda c, t, dim, _: _extreme_along(c, ops.argmax, t, dim))
converts("min.dim")(lambda c, t, dim, _: _extreme_along(c, ops.argmin, t, dim))
converts("sort.default")(_sorted)
converts("sort.stable")(lambda c, t, _, dim, descending: _sorted(c, t, dim, descending))
converts("topk")(lambda c, t, k, dim, largest, _: _sorted(c, t, dim, largest, k))
converts("kthvalue")(lambda c, t, k, dim, _: _picked(c, t, _kth_position(t, k, dim), dim))


def _scan(c: Call, scan: Callable[..., Any], t: Tensor, dim: int, *_: Any) -> Any:
    result = scan(at_least_1d(*c.promoted(t)), dim)
    return reshaped(result, c.shape) if isinstance(result, Tensor) else [reshaped(r, c.shape) for r in result]


for _scanning in (ops.cumsum, ops.cumprod, ops.cummax, ops.cummin, ops.logcumsumexp):
    converts(_scanning.__name__)(lambda c, *arguments, f=_scanning: _scan(c, f, *arguments))


@converts("softmax.int _softmax")
def _softmax(c: Call, t: Tensor, dim: int, _: Any) -> Tensor:
    rows = moved(at_least_1d(as_tensor(t, c.dtype)), dim, -1)
    return reshaped(moved(ops.softmax(rows, -1), -1, dim), c.shape)


@converts("log_softmax.int _log_softmax")
def _log_softmax(c: Call, t: Tensor, dim: int, _: Any) -> Tensor:
    return reshaped(ops.log_softmax(at_least_1d(as_tensor(t, c.dtype)), dim), c.shape)
