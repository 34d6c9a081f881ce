"""Each primitive as a NumPy function of its named operands and attributes.

A function may also ask for `operands`, all in order, and for the `result` array. It returns the result,
which the interpreter rounds to its dtype, or else overwrites its operand.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from popxl import dtypes
from popxl._ir import Rule
from popxl.utils import Array

_COMBINERS = {"sum": np.add, "max": np.maximum, "min": np.minimum}


def _wide(x: Array) -> Array:
    """float16 and float8 compute in float32."""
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
        return t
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
        return function(t, axis, keepdims=keepdims, initial=limits[0] if largest else limits[1])

    return reduce


def _argsort(t: Array, axis: int, descending: bool, k: int) -> Array:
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
        _COMBINERS[combine].at(totals, coordinates, values[valid])
        t[coordinates] = totals[coordinates]


_ELEMENTWISE: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": _divide,
    "fmod": np.fmod,
    "pow": _power,
    "greatest": np.maximum,
    "least": np.minimum,
    "negate": np.negative,
    "abs": np.abs,
    "sign": lambda x: np.where(x != x, 0, np.sign(x)),
    "floor": _rounding(np.floor),
    "ceil": _rounding(np.ceil),
    "round": _rounding(np.rint),
    "sqrt": _square_root,
    "exp": np.exp,
    "log": np.log,
    "log2": np.log2,
    "sin": np.sin,
    "cos": np.cos,
    "tanh": np.tanh,
    "erf": np.vectorize(math.erf, [np.float64]),
    "equal": np.equal,
    "greater": np.greater,
    "greater_equal": np.greater_equal,
    "logical_and": np.logical_and,
    "logical_or": np.logical_or,
    "logical_not": np.logical_not,
    "bitwise_and": np.bitwise_and,
    "bitwise_or": np.bitwise_or,
    "bitwise_xor": np.bitwise_xor,
    "bitwise_not": np.invert,
    "shift_left": np.left_shift,
    "shift_right": np.right_shift,
    "round_to_float8": lambda x: x,
    "isnan": np.isnan,
    "isinf": np.isinf,
    "isfinite": np.isfinite,
    "where": np.where,
}

_OTHERS: dict[str, Callable[..., Any]] = {
    "copy": lambda t: t,
    "cast": _cast,
    "bitcast": lambda t, result: t.view(result.dtype),
    "argsort": _argsort,
    "iota": lambda result: np.arange(result.size).reshape(result.shape),
    "sum": _accumulation(np.sum),
    "prod": _accumulation(np.prod),
    "max": _extremum(np.max, largest=True),
    "min": _extremum(np.min, largest=False),
    "argmax": lambda t, dim, keepdim: np.argmax(t, dim, keepdims=keepdim),
    "argmin": lambda t, dim, keepdim: np.argmin(t, dim, keepdims=keepdim),
    "cumsum": _cumsum,
    "take_along_axis": _take_along_axis,
    "any_outside": lambda t, allowed: allowed.outside(t).any(),
    "put_along_axis_": _put_along_axis,
    "matmul": lambda lhs, rhs: np.matmul(*(_summed(t, lhs.shape[-1]) for t in (lhs, rhs))),
}

PRIMITIVES = {
    **{kind: Rule(_elementwise(function)) for kind, function in _ELEMENTWISE.items()},
    **{kind: Rule(function) for kind, function in _OTHERS.items()},
}
