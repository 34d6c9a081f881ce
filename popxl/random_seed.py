"""Makes the host data for seeds. A seed is two uint32 words."""

from __future__ import annotations

import numpy as np

from popxl._base.arguments import as_int, as_shape
from popxl._base.host_data import Array

__all__ = ["create_seeds", "two_uint32_to_uint64", "uint64_to_two_uint32"]


def _unsigned(value: int, bits: int, what: str) -> int:
    number = as_int(value, what)
    if not 0 <= number < 2**bits:
        raise ValueError(f"{what} must lie in [0, 2**{bits}), but is {number}")
    return number


def create_seeds(
    seed: int,
    offset: int = 0,
    batches_per_step: int = 1,
    gradient_accumulation_factor: int = 1,
    replicas: int = 1,
) -> Array:
    """Unrelated seeds, drawn from `seed + offset`.

    The result is uint32, with the shape `(batches_per_step, gradient_accumulation_factor, replicas, 2)` less
    its axes of size 1.
    """
    shape = as_shape((batches_per_step, gradient_accumulation_factor, replicas), "the numbers of seeds")
    start = as_int(seed, "seed") + as_int(offset, "offset")
    if start < 0:
        raise ValueError(f"seed + offset cannot be negative, but is {start}")
    generator = np.random.default_rng(start)
    drawn = generator.integers(0, 2**64 - 1, shape, np.uint64, endpoint=True)
    return np.stack([drawn >> np.uint64(32), drawn], axis=-1).astype(np.uint32).squeeze()


def uint64_to_two_uint32(num: int) -> tuple[int, int]:
    """The high word and the low word."""
    return divmod(_unsigned(num, 64, "num"), 2**32)


def two_uint32_to_uint64(a: int, b: int) -> int:
    """The number whose high word is `a` and whose low word is `b`."""
    return _unsigned(a, 32, "a") << 32 | _unsigned(b, 32, "b")
