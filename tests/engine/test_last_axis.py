"""The kernels that work along the last axis: arg_reduce, scan and argsort."""

import ml_dtypes
import numpy as np
import pytest

from tests.engine.harness import in_native_dtype, run_kernel
from tests.engine.layouts import (
    ARITHMETIC,
    FLOATS,
    ORDERED,
    is_inexact,
    random_array,
    random_input,
    random_output,
    random_shape,
)


def check_arg_reduce(rng, x):
    for op, oracle in [("max", np.argmax), ("min", np.argmin)]:
        y = random_output(rng, (*x.shape[:-1], 1), "int32")
        run_kernel("arg_reduce", [x], [y], {"op": op})
        np.testing.assert_array_equal(y, oracle(in_native_dtype(x), -1, keepdims=True))


def check_scan(rng, x):
    y = random_output(rng, x.shape, x.dtype)
    run_kernel("scan", [x], [y])
    total_dtype = np.promote_types(x.dtype, np.float64) if is_inexact(x.dtype) else x.dtype
    totals = np.cumsum(x, -1, total_dtype).astype(
        np.float32 if is_inexact(x.dtype) and x.itemsize == 2 else x.dtype
    )
    np.testing.assert_array_equal(y, totals.astype(x.dtype))


def check_argsort(rng, x, wanted):
    ranks = np.unique(in_native_dtype(x), return_inverse=True)[1].reshape(x.shape)
    for descending in (False, True):
        y = random_output(rng, (*x.shape[:-1], wanted), "int32")
        run_kernel("argsort", [x], [y], {"descending": descending})
        expected = np.argsort(-ranks if descending else ranks, -1, kind="stable")
        np.testing.assert_array_equal(y, expected[..., :wanted])


def awkward_floats(rng, shape, dtype):
    tiny = ml_dtypes.finfo(dtype).smallest_subnormal
    return rng.choice(
        np.array([np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0, tiny, -tiny, 1, -1], dtype), shape
    )


@pytest.mark.parametrize("dtype", ORDERED)
def test_arg_reduce_any_layout(dtype):
    rng = np.random.default_rng(0)
    for _ in range(40):
        shape = random_shape(rng, 1)
        check_arg_reduce(rng, random_input(rng, (*shape[:-1], max(shape[-1], 1)), dtype))


@pytest.mark.parametrize("length", [5, 128, 129, 1000, 50257])
@pytest.mark.parametrize("dtype", FLOATS)
def test_arg_reduce_finds_the_first_extreme_or_nan(isa, dtype, length):
    rng = np.random.default_rng(0)
    x = random_array(rng, (7, length), dtype)
    x[0], x[1] = np.inf, -np.inf
    x[2, -1] = 9
    x[3, rng.integers(length, size=3)] = 9
    x[4, rng.integers(length, size=3)] = np.nan
    x[5, [0, -1]] = np.inf, np.nan
    check_arg_reduce(rng, x)


@pytest.mark.parametrize("dtype", ARITHMETIC)
def test_scan_any_layout(dtype):
    rng = np.random.default_rng(0)
    for _ in range(40):
        check_scan(rng, random_input(rng, random_shape(rng, 1), dtype))


def test_scan_of_a_long_row():
    rng = np.random.default_rng(0)
    check_scan(rng, random_array(rng, (2**20 + 5,), "int16"))


@pytest.mark.parametrize("dtype", ORDERED)
def test_argsort_any_layout(dtype):
    rng = np.random.default_rng(0)
    for _ in range(30):
        x = random_input(rng, random_shape(rng, 1), dtype)
        check_argsort(rng, x, rng.choice([x.shape[-1], rng.integers(x.shape[-1] + 1)]))


@pytest.mark.parametrize(("length", "wanted"), [(20, 20), (60, 60), (2000, 2000), (2000, 1), (5000, 40)])
@pytest.mark.parametrize("dtype", FLOATS)
def test_argsort_is_stable_with_nan_greatest(dtype, length, wanted):
    rng = np.random.default_rng(0)
    check_argsort(rng, awkward_floats(rng, (3, length), dtype), wanted)
    check_argsort(rng, random_array(rng, (3, length), dtype), wanted)
    check_argsort(rng, np.sort(random_array(rng, (3, length), dtype)), wanted)


def test_argsort_finds_the_first_few_of_a_long_row():
    rng = np.random.default_rng(0)
    x, y = rng.integers(1, 100, 2**21 + 2**20 + 5, np.uint8), np.empty(7, np.int32)
    least = [3, 2**20 - 1, 2**20, 2**20 + 6, 2**20 + 7, 2**21 + 1, x.size - 1]
    x[least] = 0
    run_kernel("argsort", [x], [y], {"descending": False})
    assert y.tolist() == least


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("order", ["C", "F"])
def test_many_rows(set_threads, threads, order):
    set_threads(threads)
    rng = np.random.default_rng(0)
    x = np.asarray(random_array(rng, (600, 150), "float32"), order=order)
    check_arg_reduce(rng, x)
    check_scan(rng, x)
    check_argsort(rng, x, 150)


@pytest.mark.parametrize(
    ("name", "x", "y", "message"),
    [
        ("scan", np.zeros(()), np.zeros(()), "a last axis"),
        ("scan", np.zeros((2, 3)), np.zeros((3, 3)), "agree on the others"),
        ("scan", np.zeros(3), np.zeros(2), "one shape"),
        ("scan", np.zeros(3), np.zeros(3, "int64"), "and dtype"),
        ("arg_reduce", np.zeros(3), np.zeros(1, "int64"), "int32"),
        ("arg_reduce", np.zeros(3), np.zeros(3, "int32"), "size 1"),
        ("arg_reduce", np.zeros(0), np.zeros(1, "int32"), "empty row"),
        ("arg_reduce", np.broadcast_to(np.zeros(1), 2**31), np.zeros(1, "int32"), "too long"),
        ("arg_reduce", np.zeros(3, "complex64"), np.zeros(1, "int32"), "complex64"),
        ("argsort", np.zeros(3), np.zeros(4, "int32"), "longer than x"),
        ("argsort", np.zeros(3, "complex64"), np.zeros(3, "int32"), "complex64"),
    ],
)
def test_refusals(name, x, y, message):
    with pytest.raises(ValueError, match=f"{name}: .*{message}"):
        run_kernel(name, [x], [y], {"op": "max", "descending": 0})
