"""Runs map programs, and offers values of every dtype to run them on."""

import ml_dtypes
import numpy as np

from tests.engine.harness import assert_equal, dtype_name, run_kernel

INTEGERS = [np.int8, np.int16, np.int32, np.int64, np.uint8, np.uint16, np.uint32, np.uint64]
FLOAT8S = [ml_dtypes.float8_e4m3fnuz, ml_dtypes.float8_e5m2fnuz]
NARROW_FLOATS = [np.float16, ml_dtypes.bfloat16]
VECTOR_FLOATS = [*NARROW_FLOATS, np.float32]
FLOATS = [*VECTOR_FLOATS, np.float64]
COMPLEXES = [np.complex64, np.complex128]
DTYPES = [np.bool_, *INTEGERS, *FLOAT8S, *FLOATS, *COMPLEXES]


def run_map(inputs, steps, results, outputs):
    run_kernel("map", map=(inputs, steps, results, outputs))


def apply(op, *args, dtype=None):
    """Run one op on arguments that broadcast against each other."""
    args = np.broadcast_arrays(*args)
    out = np.empty(args[0].shape, dtype or args[-1].dtype)
    run_map(args, [(op, dtype_name(out.dtype), list(range(len(args))))], [len(args)], [out])
    return out


def samples(dtype):
    """Edge cases and ordinary values of a dtype."""
    rng = np.random.default_rng(0)
    if dtype is np.bool_:
        return np.array([0, 1, 2, 128, 255], np.uint8).view(bool)
    if dtype in FLOAT8S:
        return np.arange(256, dtype=np.uint8).view(dtype)
    if dtype in INTEGERS:
        info = np.iinfo(dtype)
        edges = [info.min, info.min + 1, info.max - 1, info.max, info.bits - 1, info.bits, info.bits + 1]
        small = range(max(info.min, -4), 10)
        return np.r_[np.array([*edges, *small], dtype), rng.integers(info.min, info.max, 16, dtype)]
    if dtype in COMPLEXES:
        return np.r_[1, 2, -1, 1j, rng.normal(size=15) + 1j * rng.normal(size=15)].astype(dtype)
    info = ml_dtypes.finfo(dtype)
    sizes = [0, info.smallest_subnormal, info.tiny, 0.5, 1, 1.5, 2, 2.5, 3, 100, 2049, info.max, np.inf]
    sizes = np.array(sizes, np.float64)
    return np.r_[sizes, -sizes, np.nan, 3 * rng.normal(size=16)].astype(dtype)


def assert_same(actual, expected):
    """Equal values, with zeros of the same sign and NaN in the same places."""
    assert actual.dtype == expected.dtype
    if actual.dtype in FLOAT8S or actual.dtype == bool:
        actual, expected = actual.view(np.uint8), expected.view(np.uint8)
    assert_equal(actual, expected)
    if actual.dtype in FLOATS:
        np.testing.assert_array_equal(np.signbit(actual[actual == 0]), np.signbit(expected[actual == 0]))
