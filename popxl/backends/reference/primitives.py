"""Each primitive as a NumPy function of its named operands and attributes.

A function may also ask for `operands`, all in order, and for the `result` array. It returns the result,
which the interpreter rounds to its dtype, or else overwrites its operand.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from popxl import dtypes, ops
from popxl._base.host_data import cast_array
from popxl._ir import OpKind, Rule
from popxl.compiler.program import COPY
from popxl.ops.arithmetic import greatest, least
from popxl.ops.casts import round_to_float8
from popxl.ops.index_checks import any_outside
from popxl.ops.indexing import iota, put_along_axis_, take_or_zero
from popxl.utils import Array

_COMBINERS = {"sum": np.add, "max": np.maximum, "min": np.minimum}


def _wide(x: Array) -> Array:
    """Floats narrower than float32 compute in float32."""
    return x if x.dtype.kind in "biuc" or x.dtype in (np.float32, np.float64) else x.astype(np.float32)


def _summed(x: Array, terms: int) -> Array:
    """The precision for sums of this many terms. Short ones round as the engine's do, and long ones must not drift."""
    x = _wide(x)
    return x.astype(np.promote_types(x.dtype, np.float64)) if terms > 256 and x.dtype.kind in "fc" else x


def _elementwise(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda operands: function(*map(_wide, operands))


def _divide(a: Array, b: Array) -> Array:
    return (a - np.fmod(a, b)) // b if a.dtype.kind in "iu" else a / b


def _power(a: Array, b: Array) -> Array:
    return np.where(b < 0, 0, a ** np.maximum(b, 0)) if a.dtype.kind == "i" else a**b


def _rounding(function: Callable[[Array], Array]) -> Callable[[Array], Array]:
    return lambda x: function(x) if x.dtype.kind == "f" else x


def _square_root(x: Array) -> Array:
    if x.dtype.kind in "iu":
        return np.vectorize(lambda n: math.isqrt(max(int(n), 0)), [x.dtype])(x)  # type: ignore[no-any-return]
    return np.sqrt(x)


def _cast(t: Array, data_type: dtypes.dtype) -> Array:
    t = _wide(t)
    if t.dtype.kind == "c" and not data_type.is_complex and data_type is not dtypes.bool:
        t = t.real
    if t.dtype.kind != "f" or not data_type.is_int:
        return cast_array(t, data_type.as_numpy())
    limits, t = np.iinfo(data_type.as_numpy()), np.nan_to_num(t.astype(np.float64))
    inside = np.where((t > limits.min) & (t < limits.max), t, 0).astype(limits.dtype)
    return np.where(t >= limits.max, limits.max, np.where(t <= limits.min, limits.min, inside))


def _accumulation(function: Callable[..., Any]) -> Callable[..., Any]:
    def reduce(t: Array, axis: tuple[int, ...], keepdims: bool) -> Any:
        t = _summed(t, math.prod(t.shape[i] for i in axis))
        return function(t, axis, dtype=t.dtype, keepdims=keepdims)

    return reduce


def _cumsum(t: Array, dim: int) -> Array:
    t = _summed(t, t.shape[dim])
    return np.cumsum(t, dim, t.dtype)


def _extremum(function: Callable[..., Any], largest: bool) -> Callable[..., Any]:
    def reduce(t: Array, axis: tuple[int, ...], keepdims: bool) -> Any:
        limits: tuple[Any, Any] = (False, True) if t.dtype.kind == "b" else (-np.inf, np.inf)
        if t.dtype.kind in "iu":
            limits = np.iinfo(t.dtype).min, np.iinfo(t.dtype).max
        return function(_wide(t), axis, keepdims=keepdims, initial=limits[0] if largest else limits[1])

    return reduce


def _argsort(t: Array, axis: int, descending: bool, k: int) -> Array:
    t = _wide(t)
    if descending:  # reversing twice keeps ties in their order
        order = t.shape[axis] - 1 - np.flip(np.argsort(np.flip(t, axis), axis, kind="stable"), axis)
    else:
        order = np.argsort(t, axis, kind="stable")
    return np.take(order, np.arange(k), axis)


def _positions(
    indices: Array, shape: tuple[int, ...], axis: int, size: int
) -> tuple[Array, tuple[Array, ...]]:
    """Which positions of `shape` have an index in range, and for those, the coordinates that they stand for."""
    indices = np.broadcast_to(indices, shape)
    valid = (indices >= 0) & (indices < size)
    coordinates = list(np.nonzero(valid))
    coordinates[axis] = indices[valid].astype(np.intp)
    return valid, tuple(coordinates)


def _take_along_axis(t: Array, indices: Array, axis: int) -> Array:
    shape = np.broadcast_shapes((*t.shape[:axis], indices.shape[axis], *t.shape[axis + 1 :]), indices.shape)
    valid, coordinates = _positions(indices, shape, axis, t.shape[axis])
    taken = np.zeros(shape, t.dtype)
    taken[valid] = np.broadcast_to(t, (*shape[:axis], t.shape[axis], *shape[axis + 1 :]))[coordinates]
    return taken


def _put_along_axis(t: Array, indices: Array, values: Array, axis: int, combine: str) -> None:
    valid, coordinates = _positions(indices, values.shape, axis, t.shape[axis])
    if combine == "assign":
        t[coordinates] = values[valid]
    else:
        totals = _summed(t, values.shape[axis])
        _COMBINERS[combine].at(totals, coordinates, _wide(values[valid]))
        t[coordinates] = totals[coordinates]


_ELEMENTWISE: dict[OpKind, Callable[..., Any]] = {
    ops.add.kind: np.add,
    ops.sub.kind: np.subtract,
    ops.mul.kind: np.multiply,
    ops.div.kind: _divide,
    ops.fmod.kind: np.fmod,
    ops.pow.kind: _power,
    greatest.kind: np.maximum,
    least.kind: np.minimum,
    ops.negate.kind: np.negative,
    ops.abs.kind: np.abs,
    ops.sign.kind: lambda x: np.where(x != x, 0, np.sign(x)),
    ops.floor.kind: _rounding(np.floor),
    ops.ceil.kind: _rounding(np.ceil),
    ops.round.kind: _rounding(np.rint),
    ops.sqrt.kind: _square_root,
    ops.exp.kind: np.exp,
    ops.log.kind: np.log,
    ops.log2.kind: np.log2,
    ops.sin.kind: np.sin,
    ops.cos.kind: np.cos,
    ops.tanh.kind: np.tanh,
    ops.erf.kind: np.vectorize(math.erf, [np.float64]),
    ops.equal.kind: np.equal,
    ops.greater.kind: np.greater,
    ops.greater_equal.kind: np.greater_equal,
    ops.logical_and.kind: np.logical_and,
    ops.logical_or.kind: np.logical_or,
    ops.logical_not.kind: np.logical_not,
    ops.bitwise_and.kind: np.bitwise_and,
    ops.bitwise_or.kind: np.bitwise_or,
    ops.bitwise_xor.kind: np.bitwise_xor,
    ops.bitwise_not.kind: np.invert,
    ops.shift_left.kind: np.left_shift,
    ops.shift_right.kind: np.right_shift,
    round_to_float8.kind: lambda x: x,
    ops.isnan.kind: np.isnan,
    ops.isinf.kind: np.isinf,
    ops.isfinite.kind: np.isfinite,
    ops.where.kind: np.where,
}

_OTHERS: dict[OpKind, Callable[..., Any]] = {
    COPY: lambda t: t,
    ops.cast.kind: _cast,
    ops.bitcast.kind: lambda t, result: t.view(result.dtype),
    ops.argsort.kind: _argsort,
    iota.kind: lambda result: np.arange(result.size).reshape(result.shape),
    ops.sum.kind: _accumulation(np.sum),
    ops.prod.kind: _accumulation(np.prod),
    ops.max.kind: _extremum(np.max, largest=True),
    ops.min.kind: _extremum(np.min, largest=False),
    ops.argmax.kind: lambda t, dim, keepdim: np.argmax(_wide(t), dim, keepdims=keepdim),
    ops.argmin.kind: lambda t, dim, keepdim: np.argmin(_wide(t), dim, keepdims=keepdim),
    ops.cumsum.kind: _cumsum,
    ops.take_along_axis.kind: _take_along_axis,
    take_or_zero.kind: _take_along_axis,
    any_outside.kind: lambda t, allowed: allowed.outside(t).any(),
    put_along_axis_.kind: _put_along_axis,
    ops.matmul.kind: lambda lhs, rhs: np.matmul(*(_summed(t, lhs.shape[-1]) for t in (lhs, rhs))),
}

PRIMITIVES = {
    **{kind: Rule(_elementwise(function)) for kind, function in _ELEMENTWISE.items()},
    **{kind: Rule(function) for kind, function in _OTHERS.items()},
}
