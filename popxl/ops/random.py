"""Seeded random ops. They are pure: one seed always gives one draw, so split a seed for each use."""

from __future__ import annotations

import math
from collections.abc import Iterable

import numpy as np

from popxl import dtypes, ops
from popxl._base.arguments import Shape, as_int, as_shape
from popxl._ir import Family, Tensor, TensorSpec
from popxl.dtype_sets import FLOATS, REALS, DTypes, largest_finite
from popxl.errors import CoreError, DTypeError, ShapeError
from popxl.ops.checks import as_number, broadcast_shapes, check_dtype
from popxl.ops.composite import keep_where, scalar, zeros_like
from popxl.ops.define import Result, multi_op, op
from popxl.ops.indexing import iota
from popxl.ops.threefry import random_bits, threefry
from popxl.ops.utils import widened

__all__ = [
    "create_random_seed",
    "dropout",
    "random_normal",
    "random_uniform",
    "shaped_dropout",
    "split_random_seed",
]

_SEED = TensorSpec((2,), dtypes.uint32)

# No draw has this high counter, so a seed's children are unrelated to the numbers drawn from it.
_CHILD_COUNTER = 2**32 - 1


def _check_seed(seed: Tensor, error: type[Exception] | None = None) -> None:
    if (seed.shape, seed.dtype) != (_SEED.shape, _SEED.dtype):
        error = error or (ShapeError if seed.dtype is _SEED.dtype else DTypeError)
        raise error(f"a seed must be {_SEED}, not {seed.spec}. popxl.create_seeds makes the data for one")


def _children(seed: Tensor, modifiers: Tensor) -> Tensor:
    """A child seed along the last axis, where the modifiers have size 1."""
    return ops.concat(threefry(seed, modifiers, scalar(_CHILD_COUNTER, seed)), axis=-1)


@op(family=Family.RANDOM, differentiable=False)
def create_random_seed(seed: Tensor, modifier: Tensor) -> Result:
    """A new seed, unrelated to `seed` and to its children for other values of the uint32 scalar `modifier`."""
    _check_seed(seed)
    check_dtype(modifier, frozenset({dtypes.uint32}), "the modifier")
    if modifier.rank:
        raise ShapeError(f"the modifier must be a scalar, but has the shape {modifier.shape}")
    return Result(_SEED)


create_random_seed.expansion(lambda seed, modifier: _children(seed, modifier.reshape_((1,))))


@multi_op(family=Family.RANDOM, differentiable=False)
def split_random_seed(seed: Tensor, n: int = 2) -> Result:
    """A tuple of `n` unrelated seeds. Number `i` is `create_random_seed(seed, i)`, whatever `n` is."""
    _check_seed(seed, ValueError)
    n = as_int(n, "n")
    if n < 0:
        raise ValueError(f"n cannot be negative, but is {n}")
    return Result((_SEED,) * n, n=n)


@split_random_seed.expansion
def _(seed: Tensor, n: int) -> list[Tensor]:
    children = _children(seed, iota((n, 1), dtypes.uint32))
    return [ops.slice_(children, index, index + 1).flatten_() for index in range(n)]


def _checked_dropout(t: Tensor, seed: Tensor, probability: float, what: str) -> float:
    _check_seed(seed)
    check_dtype(t, FLOATS)
    probability = float(as_number(probability, what))
    if not 0 <= probability <= 1:
        raise CoreError(f"{what} is a probability, so it must lie in [0, 1], but is {probability}")
    return probability


def _dropped(t: Tensor, seed_tensor: Tensor, shape: Shape, ratio: float) -> Tensor:
    if ratio in (0, 1):
        return zeros_like(t) if ratio else t
    bits, _ = random_bits(seed_tensor, shape)
    is_kept = ops.greater_equal(bits, scalar(int(ratio * 2**32), bits))
    return keep_where(is_kept, widened(t) * (1 / (1 - ratio)))


@op(family=Family.RANDOM)
def dropout(t: Tensor, seed_tensor: Tensor, p: float) -> Result:
    """Zero each element with probability `p`, and divide the others by `1 - p`. There is no inference mode.

    The gradient draws the mask again from the seed, so none is stored.
    """
    return Result(t.spec, p=_checked_dropout(t, seed_tensor, p, "p"))


dropout.expansion(lambda t, seed_tensor, p: _dropped(t, seed_tensor, t.shape, p))
dropout.gradient(lambda g, seed_tensor, p: dropout(g, seed_tensor, p))


@op(family=Family.RANDOM)
def shaped_dropout(t: Tensor, seed_tensor: Tensor, shape: Iterable[int], ratio: float) -> Result:
    """`dropout` with probability `ratio`, and a mask of `shape` that is broadcast over `t`."""
    shape = as_shape(shape)
    if broadcast_shapes(shape, t.shape) != t.shape:
        raise ShapeError(f"a mask of the shape {shape} does not broadcast to {t.shape}")
    return Result(t.spec, shape=shape, ratio=_checked_dropout(t, seed_tensor, ratio, "ratio"))


shaped_dropout.expansion(_dropped)
shaped_dropout.gradient(lambda g, seed_tensor, shape, ratio: shaped_dropout(g, seed_tensor, shape, ratio))


def _drawn_spec(seed: Tensor, shape: Iterable[int], dtype: dtypes.DTypeLike, allowed: DTypes) -> TensorSpec:
    _check_seed(seed)
    spec = TensorSpec(shape, dtypes.dtype.as_dtype(dtype))
    if spec.dtype not in allowed:
        names = ", ".join(sorted(option.name for option in allowed))
        raise DTypeError(f"dtype is {spec.dtype.name}, but must be one of {names}")
    return spec


def _checked_interval(low: float, high: float, dtype: dtypes.dtype) -> tuple[float, float]:
    """The ends of a closed interval. For an integer dtype, the least and greatest integers in it."""
    low, high = as_number(low, "low"), as_number(high, "high")
    greatest = np.iinfo(dtype.as_numpy()).max if dtype.is_int else largest_finite(dtype)
    least = np.iinfo(dtype.as_numpy()).min if dtype.is_int else -greatest
    if not least <= low <= high <= greatest:
        raise ValueError(f"low and high must be in order and within {dtype.name}, but are {low} and {high}")
    if not dtype.is_int:
        return float(low), float(high)
    if math.ceil(low) > high:
        raise ValueError(f"no integer lies between low and high, which are {low} and {high}")
    return math.ceil(low), math.floor(high)


def _fraction(bits: Tensor, dtype: dtypes.dtype) -> Tensor:
    """Uniform numbers in [0, 1], in the precision that results of `dtype` are computed in."""
    return ops.cast(bits, dtype.compute_dtype) * 2.0**-32


def rounded_inwards(low: float, high: float, dtype: dtypes.dtype) -> tuple[float, float]:
    """The least and greatest values of `dtype` in the interval, or the nearest one if it holds none."""
    first, last = np.array([low, high], dtype.as_numpy())
    least = float(first if float(first) >= low else np.nextafter(first, last))
    greatest = float(last if float(last) <= high else np.nextafter(last, first))
    return least, max(least, greatest)


def _uniform_integers(seed: Tensor, shape: Shape, low: int, high: int) -> Tensor:
    """The remainder of 64 random bits favours no value measurably in a 32-bit range. The sum wraps."""
    upper, lower = (ops.cast(bits, dtypes.uint64) for bits in random_bits(seed, shape))
    bits, count = ops.bitwise_or(ops.shift_left(upper, scalar(32, upper)), lower), high - low + 1
    return (bits % count if count < 2**64 else bits) + low % 2**64


@op(family=Family.RANDOM, differentiable=False, exact=True)
def random_uniform(
    seed_tensor: Tensor,
    shape: Iterable[int],
    low: float = 0.0,
    high: float = 1.0,
    dtype: dtypes.DTypeLike = dtypes.float32,
) -> Result:
    """Floats or integers that are uniform on the closed interval [low, high]."""
    spec = _drawn_spec(seed_tensor, shape, dtype, REALS)
    low, high = _checked_interval(low, high, spec.dtype)
    return Result(spec, shape=spec.shape, low=low, high=high, dtype=spec.dtype)


@random_uniform.expansion
def _(seed_tensor: Tensor, shape: Shape, low: float, high: float, dtype: dtypes.dtype) -> Tensor:
    if dtype.is_int:
        return _uniform_integers(seed_tensor, shape, int(low), int(high))
    fraction = _fraction(random_bits(seed_tensor, shape)[0], dtype)
    blend = (1 - fraction) * low + fraction * high  # `high - low` could overflow
    return ops.clip(blend, *rounded_inwards(low, high, dtype))


@op(family=Family.RANDOM, differentiable=False, exact=True)
def random_normal(
    seed_tensor: Tensor,
    shape: Iterable[int],
    mean: float = 0.0,
    std: float = 1.0,
    dtype: dtypes.DTypeLike = dtypes.float32,
) -> Result:
    """Normally distributed floats."""
    spec = _drawn_spec(seed_tensor, shape, dtype, FLOATS)
    mean, std = float(as_number(mean, "mean")), float(as_number(std, "std"))
    return Result(spec, shape=spec.shape, mean=mean, std=std, dtype=spec.dtype)


@random_normal.expansion
def _(seed_tensor: Tensor, shape: Shape, mean: float, std: float, dtype: dtypes.dtype) -> Tensor:
    """The Box-Muller transform. Half a step keeps the logarithm away from 0."""
    for_radius, for_angle = (_fraction(bits, dtype) for bits in random_bits(seed_tensor, shape))
    radius = ops.sqrt(ops.log(for_radius + 2.0**-33) * -2)
    return radius * ops.cos(for_angle * math.tau) * std + mean
