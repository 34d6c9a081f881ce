"""The source of random bits: Threefry-2x32, a keyed permutation of a pair of 32-bit counters.

It is written in uint32 ops, so every back end draws the same bits, and fuses them with their uses.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable

from popxl import dtypes, ops
from popxl._base.arguments import Shape
from popxl._ir import Family, Tensor, TensorSpec
from popxl.ops.bits import bitwise_or, bitwise_xor, shift_left, shift_right
from popxl.ops.composite import scalar
from popxl.ops.define import Result, multi_op
from popxl.ops.indexing import iota

# Random123's shorter variant, which has the fewest rounds that its authors found to pass BigCrush.
_ROUNDS = 13
_ROTATIONS = (13, 15, 26, 6, 17, 29, 16, 24)
_KEY_PARITY = 0x1BD11BDA


def threefry(seed: Tensor, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
    """Two random words for each pair of uint32 counters."""
    word = functools.cache(lambda number: scalar(number, seed))
    keys = [ops.slice_(seed, index, index + 1).reshape_(()) for index in (0, 1)]
    keys.append(bitwise_xor(bitwise_xor(keys[0], keys[1]), word(_KEY_PARITY)))
    # The scalar work comes first, so that it does not split the chain over whole tensors.
    injections = [(keys[n % 3], keys[(n + 1) % 3] + word(n)) for n in range(_ROUNDS // 4 + 1)]
    second = high + injections[0][1]
    first = low + injections[0][0]
    for index in range(_ROUNDS):
        count = _ROTATIONS[index % len(_ROTATIONS)]
        first = first + second
        rotated = bitwise_or(shift_left(second, word(count)), shift_right(second, word(32 - count)))
        second = bitwise_xor(rotated, first)
        if index % 4 == 3:
            first_key, second_key = injections[(index + 1) // 4]
            first, second = first + first_key, second + second_key
    return first, second


@multi_op(family=Family.RANDOM, differentiable=False)
def random_bits(seed: Tensor, shape: Iterable[int]) -> Result:
    """Two uint32 tensors of random bits. An element depends only on the seed and its row-major position."""
    spec = TensorSpec(shape, dtypes.uint32)
    return Result((spec, spec), shape=spec.shape)


@random_bits.expansion
def _(seed: Tensor, shape: Shape) -> tuple[Tensor, Tensor]:
    if math.prod(shape) <= 2**32:
        return threefry(seed, iota(shape, dtypes.uint32), scalar(0, seed))
    position = iota(shape, dtypes.uint64)
    high = shift_right(position, scalar(32, position))
    return threefry(seed, ops.cast(position, dtypes.uint32), ops.cast(high, dtypes.uint32))
