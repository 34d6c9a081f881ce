"""What each step computes on one replica, in plain NumPy."""

import math

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from tests.property.programs import THRESHOLD

_MARGIN = 6e-4  # more than bfloat16 rounds by at the threshold


class Inexact(Exception):
    """Rounding could decide a result: a sum is too large, or a value too near the threshold."""


def _exceeds_threshold(x, tolerance):
    if (np.abs(x - THRESHOLD) < tolerance).any():
        raise Inexact
    return (x > THRESHOLD).astype(float)


def _likely(x, axis):
    rows = x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))
    powers = np.exp(rows - rows.max(-1, keepdims=True, initial=-np.inf))
    return _exceeds_threshold(powers / powers.sum(-1, keepdims=True), _MARGIN).reshape(x.shape)


def _outstanding(x, gain, bias):
    scale = gain / np.sqrt(x.var(1, keepdims=True) + 1e-5)
    noise = 1e-6 * (np.abs(x).max(1, keepdims=True) * np.abs(scale) + np.abs(bias))
    return _exceeds_threshold((x - x.mean(1, keepdims=True)) * scale + bias, _MARGIN + noise)


def _conv(x, weight, step, padding):
    padded = np.pad(x, [(0, 0), (0, 0), (padding, padding), (padding, padding)])
    windows = sliding_window_view(padded, weight.shape[2:], (2, 3))[:, :, ::step, ::step]
    return np.einsum("nchwij,mcij->nmhw", windows, weight)


def _window(x, chooser, axis, start, size):
    return (slice(None),) * axis + ((np.arange(size) + start * (chooser > 0)) % x.shape[axis],)


def _dynamic_update(x, chooser, update, **where):
    updated = x.copy()
    updated[_window(x, chooser, **where)] = update
    return updated


def _scan(table, state, weight, trips, reads):
    table = table.copy()
    for row in trips:
        if (np.abs(state) @ np.abs(weight)).max() >= 2**11:
            raise Inexact
        is_inside = 0 <= row < len(table)
        state = np.clip(state @ weight, -3, 4) + (table[row] if reads and is_inside else 0)
        if is_inside:
            table[row] = state
    return table


VIEWS = {
    "reshape": lambda shape, x: x.reshape(shape),
    "transpose": lambda shape, x, permutation: x.transpose(permutation),
    "slice": lambda shape, x, slices: x[slices],
    "concat": lambda shape, *parts, axis: np.concatenate(parts, axis),
}

FORMULAS = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "maximum": np.maximum,
    "negate": np.negative,
    "relu": lambda x: np.maximum(x, 0),
    "clip": lambda x: np.clip(x, -3, 4),
    "select": lambda x, y, z: np.where(x > y, z, x),
    "cast_and_back": lambda x, dtype: x.astype(dtype).astype(float),
    "sum": np.sum,
    "max": np.max,
    "cumsum": np.cumsum,
    "matmul": np.matmul,
    "scaled_add": lambda x, y, a, b: a * x + b * y,
    "accumulate": lambda x, y, f: x + f * y,
    "accumulator_scale": lambda x, f: f * x,
    "increment_mod": lambda x, increment, modulus: np.fmod(x + increment, modulus),
    "copy_var_update": lambda x, y: y,
    "likely": _likely,
    "outstanding": _outstanding,
    "conv": _conv,
    "max_pool": lambda x: sliding_window_view(x, (2, 2), (2, 3))[:, :, ::2, ::2].max((4, 5)),
    "dynamic_slice": lambda x, chooser, **where: x[_window(x, chooser, **where)],
    "dynamic_update": _dynamic_update,
    "expand": lambda x, to: np.broadcast_to(x, to),
    "take": lambda x, rows: np.array([x[row] if 0 <= row < len(x) else np.zeros_like(x[0]) for row in rows]),
    "scan": _scan,
}

SUMS = ("sum", "cumsum", "matmul", "conv")

REDUCTIONS = {"add": np.sum, "max": np.max}
