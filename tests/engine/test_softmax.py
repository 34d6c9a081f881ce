import ml_dtypes
import numpy as np
import pytest
import torch

from tests.engine.harness import in_native_dtype, run_kernel
from tests.engine.layouts import normal

SHAPES = [(1,), (5, 1), (32, 10), (70, 16), (3, 5, 37), (300, 128), (1, 50257), (2, 70001), (0, 4), (4, 0)]
TOLERANCES = {
    np.float16: {"rtol": 5e-4, "atol": 6e-8},
    ml_dtypes.bfloat16: {"rtol": 4e-3, "atol": 1e-40},
    np.float32: {"rtol": 2e-6, "atol": 1e-44},
}


def exact_softmax(x):
    return torch.softmax(torch.from_numpy(x.astype(np.float64)), -1).numpy()


def softmax(x):
    y = np.empty(x.shape, x.dtype)
    run_kernel("softmax", [x], [y])
    return y


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_softmax(isa, shape, dtype):
    x = (normal(shape) * 3 + 500).astype(dtype)
    y = softmax(x)
    np.testing.assert_allclose(in_native_dtype(y), exact_softmax(x), **TOLERANCES[dtype])
    run_kernel("softmax", [x], [x])
    np.testing.assert_array_equal(x, y)


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_softmax_grad(isa, shape, dtype):
    y, g, dx = exact_softmax(normal(shape)).astype(dtype), normal(shape, dtype, 1), np.empty(shape, dtype)
    run_kernel("softmax_grad", [y, g], [dx])
    expected = y * (g - (y.astype(np.float64) * g).sum(-1, keepdims=True))
    np.testing.assert_allclose(in_native_dtype(dx), expected, rtol=TOLERANCES[dtype]["rtol"], atol=1e-7)
    run_kernel("softmax_grad", [y, g], [g])
    np.testing.assert_array_equal(g, dx)


def test_infinities_and_nans(isa):
    x = normal((6, 21))
    x[0, 3:] = x[1] = -np.inf
    x[2, 20], x[3, 0], x[4, 5], x[5, 7] = np.nan, np.inf, 3e38, -3e38
    np.testing.assert_allclose(softmax(x), exact_softmax(x), rtol=1e-6)


def test_strided_rows_leave_the_gaps_alone(isa):
    x = np.broadcast_to(normal((4, 1, 6, 30))[::-1, :, ::2, 1:20], (4, 2, 3, 19))
    owner = np.zeros((3, 2, 4, 21), np.float32)
    run_kernel("softmax", [x], [owner[..., 1:20].transpose(2, 1, 0, 3)])
    np.testing.assert_allclose(owner[..., 1:20].transpose(2, 1, 0, 3), exact_softmax(x), rtol=1e-6)
    assert not owner[..., [0, 20]].any()


def test_a_row_does_not_depend_on_threads_or_other_rows(set_threads):
    x = normal((1001, 77))
    set_threads(3)
    np.testing.assert_array_equal(softmax(x)[::100], [softmax(row) for row in x[::100]])


@pytest.mark.parametrize(
    ("name", "x", "y", "message"),
    [
        ("softmax", normal(4, np.float64), normal(4, np.float64), "a float of 16 or 32 bits"),
        ("softmax", normal(4), normal(4, np.float16), "one dtype and shape"),
        ("softmax", normal(4), normal(5), "one dtype and shape"),
        ("softmax", normal(8)[::2], normal(4), "unit stride"),
        ("softmax", normal(()), normal(()), "at least one axis"),
        ("softmax_grad", normal(4), normal(4), "number of operands"),
    ],
)
def test_bad_operands_are_refused(name, x, y, message):
    with pytest.raises(ValueError, match=message):
        run_kernel(name, [x], [y])
