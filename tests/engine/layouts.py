"""Random arrays, and the same values laid out in memory in different ways."""

import ml_dtypes
import numpy as np

INTEGERS = ["int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"]
VECTOR_FLOATS = ["float16", "bfloat16", "float32"]
FLOATS = [*VECTOR_FLOATS, "float64"]
ORDERED = ["bool", *INTEGERS, *FLOATS]
ARITHMETIC = [*ORDERED, "complex64", "complex128"]
ONE_OF_EACH_SIZE = [ml_dtypes.float8_e4m3fnuz, "float16", "float32", "int64", "complex128"]


def is_inexact(dtype):
    """Whether it is a float or complex. NumPy gives bfloat16 no such kind."""
    return np.dtype(dtype).kind not in "biu"


def zeros(*shape, dtype=np.float32):
    return np.zeros(shape, dtype)


def normal(shape, dtype=np.float32, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(dtype)


def random_array(rng, shape, dtype):
    """Integers cover their whole range, and floats are normal."""
    dtype = np.dtype(dtype)
    if dtype.kind == "b":
        return np.asarray(rng.random(shape) < 0.5)
    if dtype.kind in "iu":
        return np.asarray(rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True))
    values = rng.standard_normal(shape)
    if dtype.kind == "c":
        values = values + 1j * rng.standard_normal(shape)
    return np.asarray(values).astype(dtype)


def random_shape(rng, least_rank=0):
    """A small shape that is sometimes empty, and often leaves a SIMD tail."""
    while True:
        extents = rng.choice(
            [0, 1, 1, 2, 2, 3, 3, 4, 5, 8, 9, 16, 17, 33, 70, 300], rng.integers(least_rank, 5)
        )
        if np.prod(np.maximum(extents, 1)) <= 6000:
            return tuple(extents.tolist())


def in_random_layout(rng, array):
    """A copy of the array, often with its axes permuted, reversed or spaced out in memory."""
    if array.ndim == 0 or rng.random() < 0.3:
        return array.copy()
    order = rng.permutation(array.ndim)
    steps = rng.choice([1, 1, 1, 1, -1, 2], array.ndim)
    margins = rng.integers(0, 2, array.ndim)
    owner = np.zeros((np.array(array.shape) * abs(steps) + margins)[order], array.dtype)
    spaced = owner.transpose(np.argsort(order))[tuple(slice(None, None, step) for step in steps)]
    view = spaced[tuple(slice(extent) for extent in array.shape)]
    view[...] = array
    return view


def random_input(rng, shape, dtype):
    """Random values in a random layout, sometimes broadcast."""
    stored = tuple(1 if rng.random() < 0.15 else extent for extent in shape)
    return np.broadcast_to(in_random_layout(rng, random_array(rng, stored, dtype)), shape)


def random_output(rng, shape, dtype):
    return in_random_layout(rng, random_array(rng, shape, dtype))


def assert_same_bits(actual, expected):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    assert actual.tobytes() == expected.tobytes(), f"shape {actual.shape}, strides {actual.strides}"
