import functools

import ml_dtypes
import numpy as np
import pytest

from tests.engine.harness import assert_equal, in_native_dtype, run_kernel
from tests.engine.layouts import (
    ARITHMETIC,
    FLOATS,
    ORDERED,
    VECTOR_FLOATS,
    assert_same_bits,
    is_inexact,
    random_array,
    random_input,
    random_output,
    random_shape,
)

CASES = [(op, dtype) for op in ("sum", "prod") for dtype in ARITHMETIC]
CASES += [(op, dtype) for op in ("max", "min") for dtype in ORDERED]

LARGE = [
    ((300_001,), (0,)),
    ((1024, 256), (0,)),
    ((9000, 33), (0,)),
    ((70, 2500), (0,)),
    ((3, 70_001), (1,)),
    ((3000, 67), (1,)),
    ((40, 5, 31, 33), (0, 2, 3)),
    ((3, 5000, 2, 9), (1,)),
    ((20_000, 3, 3), (0, 2)),
]


def reduce(x, axes, op, rng=None):
    shape = [1 if axis in axes else extent for axis, extent in enumerate(x.shape)]
    y = np.ones(shape, x.dtype) if rng is None else random_output(rng, shape, x.dtype)
    run_kernel("reduce", [x], [y], {"op": op})
    return y


def limits(dtype):
    if is_inexact(dtype):
        return -np.inf, np.inf
    return (False, True) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)


def check(x, axes, op, rng=None):
    y = reduce(x, axes, op, rng)
    if op in ("max", "min"):
        initial = limits(x.dtype)[op == "min"]
        assert_equal(y, getattr(np, op)(in_native_dtype(x), axes, keepdims=True, initial=initial))
    elif x.dtype.kind in "biu":
        np.testing.assert_array_equal(y, getattr(np, op)(x, axes, x.dtype, keepdims=True))
    else:
        wide = x.astype(np.result_type(x, np.float64))
        expected = getattr(np, op)(wide, axes, keepdims=True)
        scale = abs(wide).sum(axes, keepdims=True) if op == "sum" else abs(expected) * x.size
        step = min(ml_dtypes.finfo(x.dtype).eps, np.finfo(np.float32).eps)
        rounding = ml_dtypes.finfo(x.dtype).eps * abs(expected) + ml_dtypes.finfo(x.dtype).tiny
        assert (abs(y - expected) <= 16 * step * scale + rounding).all(), (x.shape, x.strides, axes)


@pytest.mark.parametrize(("op", "dtype"), CASES)
def test_any_axes_and_layouts(op, dtype):
    rng = np.random.default_rng(0)
    for _ in range(40):
        x = random_input(rng, random_shape(rng), dtype)
        if op == "prod" and is_inexact(x.dtype):
            x = np.asarray(1 + x / 1000, dtype)
        elif op == "prod" and x.dtype.kind in "iu":
            x = np.asarray(x | x.dtype.type(1))  # even factors would soon make every product zero
        check(x, tuple(np.flatnonzero(rng.random(x.ndim) < 0.5)), op, rng)


@pytest.mark.parametrize("op", ["sum", "max", "min"])
@pytest.mark.parametrize("dtype", VECTOR_FLOATS)
def test_vector_tails(isa, op, dtype):
    rng = np.random.default_rng(0)
    for length in [*range(1, 36), 63, 64, 65, 127, 200]:
        x = (rng.standard_normal((11, length)) + (9 if op == "min" else -9)).astype(dtype)
        check(x, (0,), op)
        check(x, (1,), op)


@pytest.mark.parametrize("op", ["sum", "prod", "max", "min"])
@pytest.mark.parametrize("dtype", FLOATS)
def test_nan_propagates_from_every_position(isa, op, dtype):
    x = np.ones((76, 76), dtype)
    np.fill_diagonal(x[:75], np.nan)
    for view in (x, x[::-1, ::-1]):
        for axis in (0, 1):
            assert_equal(
                reduce(view, (axis,), op), getattr(np, op)(in_native_dtype(view), axis, keepdims=True)
            )


@pytest.mark.parametrize(("shape", "axes"), LARGE)
@pytest.mark.parametrize("dtype", [*VECTOR_FLOATS, "int8"])
def test_large_results_ignore_the_thread_count(set_threads, shape, axes, dtype):
    rng = np.random.default_rng(0)
    x = random_array(rng, shape, dtype)
    check(x, axes, "sum", rng)
    check(x, axes, "max", rng)
    set_threads(1)
    alone = reduce(x, axes, "sum")
    set_threads(3)
    assert_same_bits(reduce(x, axes, "sum"), alone)


@pytest.mark.parametrize("row", [(1,), (2,), (32,)])
def test_many_ones_sum_exactly(row):
    ones = np.broadcast_to(np.ones(row, np.float32), (2**25 // row[0], *row))
    assert reduce(ones, (0, 1), "sum") == 2**25
    assert (reduce(ones, (0,), "sum") == len(ones)).all()


@pytest.mark.parametrize("shape", [(2**21, 1), (2**18, 8)])
def test_long_sums_do_not_drift(isa, shape):
    x = np.full(shape, 0.1, np.float32)
    np.testing.assert_allclose(reduce(x, (0,), "sum"), len(x) * float(x[0, 0]), rtol=1e-6)


@pytest.mark.parametrize("shape", [(64,), (64, 1), (3, 1), (64, 37), (17, 5000)])
@pytest.mark.parametrize("order", ["C", "F"])
def test_a_short_outer_sum_is_in_ascending_order(isa, shape, order):
    x = np.asarray(random_array(np.random.default_rng(0), shape, "float32"), order=order)
    assert_same_bits(reduce(x, (0,), "sum")[0], functools.reduce(np.add, x))


def test_float16_is_rounded_once():
    assert reduce(np.array([60000, 60000, -60000], np.float16), (0,), "sum") == 60000
    assert reduce(np.ones(50_016, np.float16), (0,), "sum") == 50_016


def test_bfloat16_is_rounded_once():
    assert reduce(np.array([256, 1, 1], ml_dtypes.bfloat16), (0,), "sum") == 258
    assert reduce(np.ones(50_176, ml_dtypes.bfloat16), (0,), "sum") == 50_176


def test_any_nonzero_byte_is_true():
    x = np.array([2, 1, 128], np.uint8).view(bool)
    assert reduce(x, (0,), "prod").view(np.uint8) == 1


@pytest.mark.parametrize(
    ("x", "y", "op", "message"),
    [
        (np.zeros(3), np.zeros(2), "sum", "x's size or 1"),
        (np.zeros(3), np.zeros(()), "sum", "one rank"),
        (np.zeros(3), np.zeros(1, "float32"), "sum", "and dtype"),
        (np.zeros(3), np.zeros(1), "mean", "op must be"),
        (np.zeros(3), np.zeros(1), 1, "mistyped attribute op"),
        (np.zeros(3, "complex64"), np.zeros(1, "complex64"), "max", "complex64"),
        (np.zeros(3, ml_dtypes.float8_e4m3fnuz), np.zeros(1, ml_dtypes.float8_e4m3fnuz), "sum", "float8"),
    ],
)
def test_refusals(x, y, op, message):
    with pytest.raises(ValueError, match=f"reduce: .*{message}"):
        run_kernel("reduce", [x], [y], {"op": op})
