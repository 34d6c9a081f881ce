"""check_grads passes right gradients and catches wrong ones."""

import numpy as np
import pytest

import popxl
from popxl import ops
from popxl.testing import check_grads
from tests.building import refused

DTYPES = [np.float16, np.float32, np.float64]


def normal(*shape, dtype=np.float32, scale=1.0, seed=0):
    return (np.random.default_rng(seed).standard_normal(shape) * scale).astype(dtype)


def with_rule(function, rule):
    op = popxl.custom_op(function)
    op.gradient(rule)
    return op


def square(factor):
    return with_rule(lambda x: x * x, lambda g, y, x: 2 * g * x * popxl.constant(factor, x.dtype))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("scale", [1e-3, 1, 100])
def test_one_percent_is_caught_in_every_dtype_and_at_every_scale(dtype, scale):
    x = normal(3, 4, dtype=dtype, scale=scale)
    check_grads(square(1.0), x)
    with pytest.raises(
        AssertionError, match=r"(?s)`x` .* 1\.01 times .*test_check_grads\.py:\d+ has a gradient"
    ):
        check_grads(square(1.01), x)


@pytest.mark.parametrize(
    "rule, message",
    [
        (lambda g, y, a, b: (2 * g @ b.T, a.T @ g), "`a`.* 2 times"),
        (lambda g, y, a, b: (g @ b.T, -a.T @ g), r"`b` \(argument 1\).* -1 times"),
        (lambda g, y, a, b: (g @ b, a.T @ g), "`a`"),
        (lambda g, y, a, b: (g @ b.T, None), "`b`.* zero"),
        (lambda g, y, a, b: {"a": g @ b.T}, "cannot be differentiated"),
        (lambda g, y, a, b: ((g * 0 + 1) @ b.T, a.T @ g), "`a`"),
    ],
)
def test_wrong_rules_of_a_product(rule, message):
    with pytest.raises(AssertionError, match=message):
        check_grads(with_rule(lambda a, b: a @ b, rule), normal(3, 3), normal(3, 3, seed=1))


@pytest.mark.parametrize("size, dtype, factor", [(40, np.float16, 1.05), (20_000, np.float32, 1.01)])
def test_one_wrong_element_is_found(size, dtype, factor):
    factors, x = np.ones(size), normal(size, dtype=dtype)
    factors[size // 3], x[size // 3] = factor, 0.8
    with pytest.raises(AssertionError, match=rf"x\[{size // 3}\] = 0\.[78]"):
        check_grads(lambda x: ops.mean(square(factors)(x)), x)


def test_a_small_output_is_not_hidden_by_a_large_one():
    with pytest.raises(AssertionError, match="result 2"):
        check_grads(lambda x: {"a": x * 1e8, "b": [ops.argmax(x, 0), square(1.01)(x)]}, normal(4))


def two_ipus(x):
    y = ops.tanh(x).copy_to_ipu(1)
    with popxl.ipu(1):
        return y @ popxl.variable(normal(4, 2))


RIGHT = {
    "labels": (lambda x, k: ops.nll_loss(ops.softmax(x, 1), k), normal(3, 5), [1, 0, 4]),
    "float32 constant": (lambda x: x @ popxl.constant(normal(4, 2)), normal(3, 4, dtype=np.float64)),
    "float64 constant": (lambda x: x * popxl.constant(0.1, popxl.float64), normal(3, dtype=np.float64)),
    "cast": (lambda x: ops.gelu(ops.cast(x, popxl.float16)), normal(20)),
    "float16 formula": (lambda x: ops.geluerf(x) * 0.3, normal(20, dtype=np.float16)),
    "convolution": (ops.conv, normal(1, 2, 4, 4, dtype=np.float16), normal(2, 2, 3, 3, dtype=np.float16)),
    "two IPUs and a variable": (two_ipus, normal(3, 4)),
    "dropout": (lambda x, seed: ops.dropout(x, seed, 0.3), normal(8), np.array([1, 2], np.uint32)),
    "near a kink": (lambda x: ops.relu(x) + ops.abs(x - 1), [1e-9, -1e-7, 1 + 2e-7, 0.5]),
    "on kinks": (lambda x: ops.max(ops.relu(x)), np.zeros(4)),
    "many magnitudes": (ops.log, [1e-8, 1e-3, 1.0, 1e6]),
    "tiny beside 1": (ops.exp, normal(4, scale=1e-9)),
    "fast": (ops.sin, normal(4, scale=1e5)),
    "saturated": (ops.tanh, [0.1, 15.0, -40.0]),
    "all saturated": (lambda x: ops.softmax(x, 1), normal(4, 5, scale=1000)),
    "nearly saturated": (lambda x: ops.softmax(x, 1), normal(4, 5, scale=100)),
    "no effect": (lambda x, b: ops.softmax(x + b, 0), normal(4), 0.5),
    "mask": (lambda x, mask: ops.softmax(x + mask, 0), normal(3), [0, -np.inf, 0]),
    "infinite results": (lambda x, mask: x + mask, normal(3), [0, -np.inf, 0]),
}


@pytest.mark.parametrize("name", RIGHT)
def test_right_gradients_pass(name):
    check_grads(*RIGHT[name])


def test_saturation_excuses_no_wrong_rule():
    with pytest.raises(AssertionError, match="rescaled"):
        check_grads(with_rule(lambda x: ops.tanh(x), lambda g, y, x: 2 * g * (1 - y * y)), [50.0, -80.0])


def test_a_kink_excuses_no_wrong_rule():
    relu = with_rule(lambda x: ops.relu(x), lambda g, y, x: 2 * g * ops.cast(ops.greater(x, x * 0), x.dtype))
    with pytest.raises(AssertionError, match="moved off a kink"):
        check_grads(relu, np.zeros(3))


def test_arguments_of_all_zeros_are_checked_elsewhere():
    check_grads(ops.matmul, np.zeros((2, 2)), np.zeros((2, 2)))
    check_grads(square(1.0), np.zeros(3))
    with pytest.raises(AssertionError, match="does not match"):
        check_grads(square(1.5), np.zeros(3))


@pytest.mark.parametrize(
    "fn, x, message",
    [
        (ops.exp, [np.nan], "holds NaN"),
        (ops.log, [1.0, -1.0], r"result is NaN at \[1\]"),
        (square(np.nan), [1.0], "gradient of `x` is NaN"),
        (lambda x: ops.sqrt(x * x), [0.0, 1.0], "gradient of `x` is NaN"),
        (lambda x: ops.exp(x) / (1 + ops.exp(x)), np.float16([1, 12]), "NaN .* own dtypes"),
        (ops.relu, [-1.0, -2.0], "nothing was checked"),
        (lambda x: popxl.constant(1.0), [1.0], "nothing was checked"),
    ],
)
def test_nan_and_empty_checks_fail(fn, x, message):
    with pytest.raises(AssertionError, match=message):
        check_grads(fn, x)


def test_wrt_and_tolerances_narrow_the_check():
    check_grads(lambda a, b: a * square(2.0)(b), 1.0, 2.0, wrt=0)
    check_grads(square(1.01), [1.0], rtol=0.02)


def test_misuse():
    for arguments, keywords, error, message in [
        ((ops.relu, [1, 2]), {}, ValueError, "holds floats"),
        ((ops.relu, np.zeros(0)), {}, ValueError, "holds floats"),
        ((ops.isnan, [1.0]), {}, ValueError, "must return real floats"),
        ((ops.relu, [1j]), {}, TypeError, "complex"),
        ((ops.relu, [1.0]), {"wrt": 1}, ValueError, "wrt names argument 1"),
        ((ops.relu, [1.0]), {"wrt": []}, ValueError, "holds floats"),
        ((ops.relu, [1.0]), {"atol": np.inf}, ValueError, "finite"),
        ((ops.relu, [1.0]), {"rtol": 1}, ValueError, "below 1"),
    ]:
        with refused(error, message):
            check_grads(*arguments, **keywords)
