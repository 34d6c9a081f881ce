"""The steps of the map kernel, for each dtype. A new step needs nothing here: its op has a row in tests/ops."""

import contextlib
import itertools
import math
import operator

import _popxl_engine
import ml_dtypes
import numpy as np
import pytest
import torch
from torch.nn import functional

from tests.engine.harness import assert_equal, dtype_name, in_native_dtype
from tests.engine.map_harness import (
    COMPLEXES,
    DTYPES,
    FLOAT8S,
    FLOATS,
    INTEGERS,
    NARROW_FLOATS,
    apply,
    assert_same,
    samples,
)

pytestmark = [pytest.mark.usefixtures("isa"), pytest.mark.filterwarnings("ignore::RuntimeWarning")]


def argument_sets(dtype, arity):
    """Every combination of samples: in full arrays, and with either argument broadcast along the rows."""
    x = samples(dtype)
    if arity == 1:
        return [(x,)]
    grid = np.broadcast_arrays(x[:, None], x)
    return [tuple(a.copy() for a in grid), grid, grid[::-1]]


def quotient(a, b):
    return 0 if b == 0 else abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


def integer_ops(bits):
    """Arity and meaning over Python's unbounded integers."""
    return {
        "add": (2, operator.add),
        "sub": (2, operator.sub),
        "mul": (2, operator.mul),
        "div": (2, quotient),
        "fmod": (2, lambda a, b: a - b * quotient(a, b) if b else 0),
        "pow": (2, lambda a, b: pow(a, b, 2**bits) if b >= 0 else 0),
        "maximum": (2, max),
        "minimum": (2, min),
        "bitwise_and": (2, operator.and_),
        "bitwise_or": (2, operator.or_),
        "bitwise_xor": (2, operator.xor),
        "shift_left": (2, lambda a, b: a << (b if 0 <= b < bits else bits)),
        "shift_right": (2, lambda a, b: a >> (b if 0 <= b < bits else bits)),
        "bitwise_not": (1, operator.invert),
        "negate": (1, operator.neg),
        "abs": (1, abs),
        "sign": (1, lambda a: (a > 0) - (a < 0)),
        "relu": (1, lambda a: max(a, 0)),
        "sqrt": (1, lambda a: math.isqrt(max(a, 0))),
        "floor": (1, int),
        "ceil": (1, int),
        "round": (1, int),
    }


@pytest.mark.parametrize("dtype", INTEGERS)
def test_integer_ops(dtype):
    for op, (arity, meaning) in integer_ops(np.iinfo(dtype).bits).items():
        for args in argument_sets(dtype, arity):
            exact = np.frompyfunc(meaning, arity, 1)(*(a.astype(object) for a in args))
            expected = (exact % 2**64).astype(np.uint64).astype(dtype)
            np.testing.assert_array_equal(apply(op, *args), expected, op)


def test_integer_sqrt_is_exact_beside_large_squares():
    roots = np.random.default_rng(0).integers(2**26, 2**32, 1000, np.uint64)
    assert_same(apply("sqrt", roots * roots), roots)
    assert_same(apply("sqrt", roots * roots - 1), roots - 1)


def test_logic_takes_any_nonzero_byte_as_true():
    for args in argument_sets(np.bool_, 2):
        a, b = (x.view(np.uint8) != 0 for x in args)
        assert_same(apply("bitwise_xor", *args), a ^ b)
        for family in ("bitwise", "logical"):
            assert_same(apply(f"{family}_and", *args), a & b)
            assert_same(apply(f"{family}_or", *args), a | b)
            assert_same(apply(f"{family}_not", args[0]), ~a)


@pytest.mark.parametrize("dtype", [np.bool_, *INTEGERS, *FLOATS, *COMPLEXES])
def test_comparisons(dtype):
    for op in ["equal"] if dtype in COMPLEXES else ["equal", "greater", "greater_equal"]:
        for args in argument_sets(dtype, 2):
            plain = [a.view(np.uint8) != 0 for a in args] if dtype is np.bool_ else args
            assert_same(apply(op, *args, dtype=bool), getattr(np, op)(*plain))


EXACT_FLOAT_OPS = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "fmod": np.fmod,
    "negate": np.negative,
    "abs": np.abs,
    "floor": np.floor,
    "ceil": np.ceil,
    "round": np.rint,
    "sqrt": np.sqrt,
    "isnan": np.isnan,
    "isinf": np.isinf,
    "isfinite": np.isfinite,
}


@pytest.mark.parametrize("dtype", FLOATS)
def test_exact_float_ops(dtype):
    for op, meaning in EXACT_FLOAT_OPS.items():
        for args in argument_sets(dtype, meaning.nin):
            expected = meaning(*args)
            assert_same(apply(op, *args, dtype=expected.dtype), expected)
    for a, b in argument_sets(dtype, 2):
        assert_equal(apply("maximum", a, b), np.maximum(a, b))
        assert_equal(apply("minimum", a, b), np.minimum(a, b))
        assert_equal(apply("relu", a), np.maximum(a, 0))
        assert_equal(apply("relu_grad", a, b), np.where(a > 0, b, 0))
        assert_equal(apply("sign", a), np.nan_to_num(np.sign(in_native_dtype(a))))


def sweep(dtype):
    """Every value of a 16-bit float, or a wider dtype's samples with values of all sizes."""
    if dtype in NARROW_FLOATS:
        return np.arange(2**16, dtype=np.uint16).view(dtype)
    rng = np.random.default_rng(1)
    any_size = rng.integers(0, 2**32, 20_000, np.uint32).view(np.float32)
    ordinary = [rng.uniform(-limit, limit, 20_000) for limit in (1.5, 6, 110)]
    return np.concatenate([samples(dtype), any_size, *ordinary]).astype(dtype)


def assert_within_ulps(actual, exact, ulps):
    rounded = exact.astype(actual.dtype)
    special = ~np.isfinite(rounded) | (exact == 0)
    assert_same(actual[special], rounded[special])
    errors = np.abs(in_native_dtype(actual) - exact)[~special] / np.spacing(np.abs(rounded[~special])).astype(
        exact.dtype
    )
    assert errors.max() <= ulps


ELEMENTARY = {
    **{op: getattr(np, op) for op in ["exp", "expm1", "log", "log2", "log1p", "sin", "cos", "tanh"]},
    "erf": np.vectorize(math.erf),
    "sigmoid": lambda x: np.exp(np.minimum(x, 0)) / (1 + np.exp(-np.abs(x))),
}


@pytest.mark.parametrize("op", ELEMENTARY)
@pytest.mark.parametrize(
    ("dtype", "ulps"), [(np.float16, 0.501), (ml_dtypes.bfloat16, 0.501), (np.float32, 2.5), (np.float64, 4)]
)
def test_elementary_functions(op, dtype, ulps):
    x = sweep(dtype)
    assert_within_ulps(apply(op, x), ELEMENTARY[op](x.astype(np.float64)), ulps)


def test_log2_is_exact_on_powers_of_two():
    exponents = np.arange(-149, 128)
    assert_same(apply("log2", np.ldexp(np.float32(1), exponents)), exponents.astype(np.float32))


@pytest.mark.parametrize("dtype", FLOATS)
def test_pow(dtype):
    for a, b in argument_sets(dtype, 2):
        # NumPy takes a square root for a broadcast exponent of 0.5, which differs at -0 and -inf.
        exact = np.power(a.astype(np.longdouble), b.astype(np.longdouble).copy())
        assert_within_ulps(apply("pow", a, b), exact, 1.5)


ACTIVATIONS = {
    "gelu": lambda x: functional.gelu(x, approximate="tanh"),
    "geluerf": functional.gelu,
    "swish": functional.silu,
}


@pytest.mark.parametrize("op", ACTIVATIONS)
@pytest.mark.parametrize(
    ("dtype", "tolerance"),
    [(np.float16, 5e-4), (ml_dtypes.bfloat16, 4e-3), (np.float32, 5e-7), (np.float64, 1e-13)],
)
def test_activations_and_gradients(op, dtype, tolerance):
    x = sweep(dtype)
    assert np.isfinite(apply(op, x[np.isfinite(x)])).all()
    assert np.isfinite(apply(f"{op}_grad", x[np.isfinite(x)], dtype(1))).all()
    x = x[~(np.abs(x) > np.finfo(np.float32).max)]
    g = np.random.default_rng(2).uniform(-1, 1, x.shape).astype(dtype)
    exact_x = torch.tensor(x.astype(np.float64), requires_grad=True)
    exact = ACTIVATIONS[op](exact_x)
    exact.backward(torch.from_numpy(g.astype(np.float64)))
    np.testing.assert_allclose(in_native_dtype(apply(op, x)), exact.detach(), rtol=tolerance, atol=tolerance)
    np.testing.assert_allclose(
        in_native_dtype(apply(f"{op}_grad", x, g)), exact_x.grad, rtol=tolerance, atol=tolerance
    )


@pytest.mark.parametrize("dtype", COMPLEXES)
def test_complex_ops(dtype):
    ops = {op: EXACT_FLOAT_OPS[op] for op in ["add", "sub", "mul", "div", "negate", "sqrt"]}
    ops |= {op: ELEMENTARY[op] for op in ["exp", "log", "sin", "cos", "tanh"]} | {"pow": np.power}
    for op, meaning in ops.items():
        for args in argument_sets(dtype, meaning.nin):
            np.testing.assert_allclose(apply(op, *args), meaning(*args), rtol=20 * np.finfo(dtype).eps)


@pytest.mark.parametrize("dtype", DTYPES)
def test_where_moves_bits(dtype):
    rng = np.random.default_rng(3)
    full = [rng.choice(samples(each), (5, 37)) for each in (np.bool_, dtype, dtype)]
    for scalars in range(8):
        args = [a[:, :1] if scalars >> i & 1 else a for i, a in enumerate(full)]
        expected = np.where(args[0].view(np.uint8) != 0, *args[1:])
        assert apply("where", *args).tobytes() == expected.tobytes()


def expected_cast(x, dtype):
    if x.dtype == bool:
        x = (x.view(np.uint8) != 0).astype(np.uint8)
    if x.dtype in (*FLOAT8S, ml_dtypes.bfloat16):
        x = x.astype(np.float32)
    if dtype is np.bool_:
        return x != 0
    if dtype not in COMPLEXES:
        x = x.real
    if dtype in INTEGERS and x.dtype in FLOATS:
        info = np.iinfo(dtype)
        return np.array([0 if v != v else int(min(max(v, info.min), info.max)) for v in x.tolist()], dtype)
    return (x.astype(np.float64) if dtype in (*FLOAT8S, ml_dtypes.bfloat16) else x).astype(dtype)


@pytest.mark.parametrize("source", DTYPES)
def test_casts(source):
    x = samples(source)
    for target in DTYPES:
        if target is not source:
            assert_same(apply("cast", x, dtype=target), expected_cast(x, target))


@pytest.mark.parametrize("target", [*NARROW_FLOATS, *FLOAT8S])
@pytest.mark.parametrize("source", [np.float32, np.float64, np.complex128])
def test_narrowing_rounds_once(source, target):
    size = np.dtype(target).itemsize
    grid = np.arange(2 ** (8 * size - 1), dtype=f"u{size}").view(target).astype(np.float64)
    grid = grid[np.isfinite(grid)]
    grid = np.r_[grid, 2 * grid[-1] - grid[-2]]  # the last overflows
    ties = ((grid[:-1] + grid[1:]) / 2).astype(source).real
    for sign in (1, -1):
        for x, expected in [
            (np.nextafter(ties, 0), grid[:-1]),
            (ties, ties),
            (np.nextafter(ties, np.inf), grid[1:]),
        ]:
            assert_same(
                apply("cast", (sign * x).astype(source), dtype=target), (sign * expected).astype(target)
            )


@pytest.mark.parametrize("source", [np.int32, np.uint32, np.int64, np.uint64])
def test_long_integers_round_once_to_bfloat16(source):
    info = np.iinfo(source)
    for shift in range(2, info.max.bit_length() - 7):
        for sign in (1, -1) if info.min else (1,):
            below = range(128, 256)  # each is a bfloat16, and so is the next
            for offset, leading in [(-1, below), (0, [n + n % 2 for n in below]), (1, range(129, 257))]:
                x = np.array([sign * (((2 * n + 1) << (shift - 1)) + offset) for n in below], source)
                assert apply("cast", x, dtype=ml_dtypes.bfloat16).tolist() == [
                    sign * n << shift for n in leading
                ]


@pytest.mark.parametrize("target", [*NARROW_FLOATS, *FLOAT8S])
def test_every_nan_stays_one(target):
    x = np.array([0x7F800001, 0x7F808000, 0x7FFFFFFF, 0xFF800001, 0xFFFFFFFF], np.uint32).view(np.float32)
    assert np.isnan(apply("cast", x, dtype=target)).all()


def apply_any(op, a, b):
    """Run a step of whatever arity and result dtype it has, or give None if it refuses this dtype."""
    for args, dtype in itertools.product([(a,), (a, b), (a.astype(bool), a, b)], [a.dtype, bool]):
        with contextlib.suppress(ValueError):
            return apply(op, *args, dtype=dtype)
    return None


@pytest.mark.parametrize("dtype", DTYPES[1:])
def test_the_steps_take_just_the_dtypes_that_they_list(dtype):
    x, steps = samples(dtype), _popxl_engine.map_steps()
    del steps[
        "round_at_random"
    ]  # it takes a float32 and two uint32s, as tests/compiler/test_rounding.py gives it
    for op, names in steps.items():
        assert (apply_any(op, x[:, None], x) is not None) == (dtype_name(dtype) in names), op


@pytest.mark.parametrize("dtype", NARROW_FLOATS)
def test_a_16_bit_step_is_the_float32_step_rounded(dtype):
    a = sweep(dtype)
    b = np.random.default_rng(0).permutation(a)
    for op, names in _popxl_engine.map_steps().items():
        if "float32" in names:
            wide = apply_any(op, a.astype(np.float32), b.astype(np.float32))
            assert_same(apply_any(op, a, b), wide if wide.dtype == bool else wide.astype(dtype))


@pytest.mark.parametrize("source", DTYPES)
def test_bitcast(source):
    x = samples(source)
    for target in DTYPES[1:]:
        if np.dtype(target).itemsize == x.itemsize:
            assert apply("bitcast", x, dtype=target).tobytes() == x.tobytes()


@pytest.mark.parametrize("op", [*ELEMENTARY, *ACTIVATIONS])
def test_a_result_does_not_depend_on_its_neighbours(op):
    x = samples(np.float32)
    assert_same(np.concatenate([apply(op, x[i : i + 1]) for i in range(x.size)]), apply(op, x))
