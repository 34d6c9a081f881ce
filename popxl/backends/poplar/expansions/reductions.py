"""Reductions, scans and sorts, for every type and with popxl's rules for NaN and ties."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import numpy as np

from popxl import dtypes, ops
from popxl._base.arguments import Shape
from popxl._ir import OpKind, Rule, Tensor
from popxl.backends.poplar.cpp import inverse
from popxl.backends.poplar.library_ops import ascending_order, extreme_of_numbers
from popxl.ops.composite import scalar, widened
from popxl.ops.indexing import iota_along, with_size
from popxl.ops.reductions import reduced_shape

_PAIRWISE: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "sum": ops.add,
    "prod": ops.mul,
    "max": ops.maximum,
    "min": ops.minimum,
}
_HIGHEST = 2**31 - 1


def identity_of(operation: str, dtype: dtypes.dtype) -> float:
    """The value that a reduction of nothing gives."""
    if operation in ("sum", "prod"):
        return int(operation == "prod")
    if dtype is dtypes.bool:
        return operation == "min"
    if dtype.is_int:
        limits = np.iinfo(dtype.as_numpy())
        return limits.max if operation == "min" else limits.min
    return math.inf if operation == "min" else -math.inf


def _by_halving(operation: str, t: Tensor, axis: int) -> Tensor:
    while (size := t.shape[axis]) > 1:
        first, second = (ops.slice_(t, start, start + size // 2, axis=axis) for start in (0, size // 2))
        pairs = _PAIRWISE[operation](first, second)
        t = ops.concat([pairs, ops.slice_(t, size - 1, axis=axis)], axis) if size % 2 else pairs
    return t


def _extreme_of_floats(operation: str, t: Tensor, axis: Shape, keepdims: bool) -> Tensor:
    """PopLibs may drop a NaN, and may start from a finite number. So a second reduction finds the worst case."""
    identity, half = scalar(identity_of(operation, t.dtype), t), dtypes.float16
    is_beyond = ops.cast(ops.logical_not(ops.equal(t, identity)), half)
    cases = ops.where(ops.isnan(t), scalar(2, is_beyond), is_beyond)
    worst, found = (
        extreme_of_numbers(cases, axis, keepdims, "max"),
        extreme_of_numbers(t, axis, keepdims, operation),
    )
    otherwise = ops.where(ops.equal(worst, scalar(0, worst)), identity, scalar(math.nan, t))
    return ops.where(ops.equal(worst, scalar(1, worst)), found, otherwise)


def _reduce(operation: str, t: Tensor, axis: Shape, keepdims: bool) -> Tensor:
    shape, again = reduced_shape(t.shape, axis, keepdims), getattr(ops, operation)
    if not t.nelms:
        return ops.broadcast_to(scalar(identity_of(operation, t.dtype), t), shape)
    if not axis or t.dtype.itemsize == 8:
        return functools.reduce(functools.partial(_by_halving, operation), axis, t).reshape_(shape)
    if t.dtype.is_floating_point:
        return _extreme_of_floats(operation, t, axis, keepdims)
    # Moving the range down keeps the order of uint32. A sum or a product wraps alike in any signedness.
    shift = 2**31 if t.dtype is dtypes.uint32 and operation in ("max", "min") else 0
    reduced: Tensor = again(ops.cast(t - shift if shift else t, dtypes.int32), axis, keepdims)
    return ops.cast(reduced, t.dtype) + shift if shift else reduced


def _position_of(extreme: Callable[..., Tensor], t: Tensor, dim: int, keepdim: bool) -> Tensor:
    is_extreme = ops.equal(t, extreme(t, dim, keepdims=True))
    if t.dtype.is_floating_point:
        is_extreme = ops.logical_or(is_extreme, ops.isnan(t))
    positions = iota_along(t.shape, dim)
    return ops.min(ops.where(is_extreme, positions, scalar(_HIGHEST, positions)), dim, keepdim)


def _cumsum(t: Tensor, dim: int) -> Tensor:
    """Each step doubles the reach. A product with a triangle of ones would spread a NaN backwards."""
    total, size = widened(t), t.shape[dim]
    for step in range(max(size - 1, 0).bit_length()):
        reach = 2**step
        done, rest = ops.slice_(total, 0, reach, axis=dim), ops.slice_(total, reach, size, axis=dim)
        total = ops.concat([done, rest + ops.slice_(total, 0, size - reach, axis=dim)], dim)
    return total


def _keys(t: Tensor) -> Tensor:
    """Integers in the order of the values, with NaN last and the two zeros equal."""
    if not t.dtype.is_floating_point:
        return t if t.dtype.itemsize >= 4 else ops.cast(t, dtypes.int32)
    size = ops.bitcast(ops.abs(widened(t)), dtypes.int32)
    return ops.where(ops.isnan(t), scalar(_HIGHEST, size), ops.where(ops.less(t, scalar(0, t)), -size, size))


def _argsort(t: Tensor, axis: int, descending: bool, k: int) -> Tensor:
    if not t.nelms or not k:
        return ops.init(with_size(t.shape, axis, k), dtypes.int32)
    order = (*range(axis), *range(axis + 1, t.rank), axis)
    keys = ops.bitwise_not(_keys(t)) if descending else _keys(t)
    return ascending_order(keys.transpose_(order), k).transpose_(inverse(order))


EXPANSIONS: dict[OpKind, Rule] = {
    ops.sum.kind: Rule(functools.partial(_reduce, "sum")),
    ops.prod.kind: Rule(functools.partial(_reduce, "prod")),
    ops.max.kind: Rule(functools.partial(_reduce, "max")),
    ops.min.kind: Rule(functools.partial(_reduce, "min")),
    ops.argmax.kind: Rule(functools.partial(_position_of, ops.max)),
    ops.argmin.kind: Rule(functools.partial(_position_of, ops.min)),
    ops.cumsum.kind: Rule(_cumsum),
    ops.argsort.kind: Rule(_argsort),
}
