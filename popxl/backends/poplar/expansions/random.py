"""The random ops as poprand's draws, and seeds by a short hash.

The engine's generator stays if an option asks for it, and on the devices where poprand ignores its seeds.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from popxl import dtypes, ops
from popxl._base.arguments import Shape
from popxl._ir import OpKind, Rule, Tensor
from popxl._ir.context import get_ir
from popxl._ir.tensor.base import as_constant
from popxl.backends.poplar.library_ops import draw, masked
from popxl.backends.poplar.sdk import targets_chips
from popxl.dtype_sets import largest_finite
from popxl.ops.composite import keep_where, scalar
from popxl.ops.random import rounded_inwards
from popxl.ops.utils import widened

_STEPS = np.array([0x9E3779B9, 0x7F4A7C15], np.uint32)  # odd, and unequal so that equal words part
_MULTIPLIER = 0x846CA68B
_INT32 = np.iinfo(np.int32)


def _stirred(seeds: Tensor) -> Tensor:
    """One map, which spreads each word's bits over itself and into the other word."""
    own = ops.bitwise_xor(seeds, ops.shift_right(seeds, scalar(16, seeds))) * _MULTIPLIER
    return ops.bitwise_xor(own, ops.slice_(seeds, step=-1, axis=seeds.rank - 1))


def _children(seed: Tensor, steps: Tensor) -> Tensor:
    """After three rounds, each bit of a modifier has reached every bit of the child."""
    return _stirred(_stirred(_stirred(_stirred(seed) + steps)))


def _create_seed(seed: Tensor, modifier: Tensor) -> Tensor:
    return _children(seed, (modifier + 1) * as_constant(_STEPS, dtypes.uint32))


def _split_seed(seed: Tensor, n: int) -> list[Tensor]:
    steps = np.arange(1, n + 1, dtype=np.uint32)[:, None] * _STEPS
    children = _children(seed, as_constant(steps, dtypes.uint32))
    return [ops.slice_(children, index, index + 1).flatten_() for index in range(n)]


def _dropout(t: Tensor, seed_tensor: Tensor, p: float) -> Tensor | None:
    has_scale = 0 < p < 1 and 1 / (1 - p) <= largest_finite(dtypes.float16)
    return masked(t, seed_tensor, 1 - p) if has_scale else None


def _shaped_dropout(t: Tensor, seed_tensor: Tensor, shape: Shape, ratio: float) -> Tensor | None:
    if math.prod(shape) == t.nelms:
        return _dropout(t, seed_tensor, ratio)
    mask = _dropout(ops.broadcast_to(scalar(1, t), shape), seed_tensor, ratio)
    return (
        None if mask is None else keep_where(ops.greater(mask, scalar(0, t)), widened(t) * (1 / (1 - ratio)))
    )


def _uniform(
    seed_tensor: Tensor, shape: Shape, low: float, high: float, dtype: dtypes.dtype
) -> Tensor | None:
    if not dtype.is_int:
        has_width = high - low <= largest_finite(dtype)
        return (
            draw(seed_tensor, shape, dtype, "uniform", rounded_inwards(low, high, dtype))
            if has_width
            else None
        )
    if _INT32.min <= low and high <= _INT32.max:
        return draw(seed_tensor, shape, dtypes.int32, "uniform", (low, high))
    if dtype is dtypes.uint32:
        lowered = draw(seed_tensor, shape, dtypes.int32, "uniform", (low + _INT32.min, high + _INT32.min))
        return ops.bitcast(lowered, dtype) + 2**31
    return None


def _normal(seed_tensor: Tensor, shape: Shape, mean: float, std: float, dtype: dtypes.dtype) -> Tensor | None:
    return draw(seed_tensor, shape, dtype, "normal", (mean, abs(std))) if math.isfinite(mean + std) else None


def _unless_portable(kind: OpKind, function: Callable[..., Any]) -> Rule:
    """`function` gives None for what poprand cannot draw. That is left to the op's own expansion too."""

    def expansion(**arguments: Any) -> Any:
        is_portable = get_ir().options.portableRandomNumbers or not targets_chips()
        results = None if is_portable else Rule(function)(arguments)
        assert kind.expansion is not None
        return kind.expansion(arguments) if results is None else results

    return Rule(expansion)


_FUNCTIONS: dict[OpKind, Callable[..., Any]] = {
    ops.create_random_seed.kind: _create_seed,
    ops.split_random_seed.kind: _split_seed,
    ops.dropout.kind: _dropout,
    ops.shaped_dropout.kind: _shaped_dropout,
    ops.random_uniform.kind: _uniform,
    ops.random_normal.kind: _normal,
}
EXPANSIONS = {kind: _unless_portable(kind, function) for kind, function in _FUNCTIONS.items()}
