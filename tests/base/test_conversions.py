"""No conversion changes an integer silently, and a number that float16 loses is reported."""

import warnings

import numpy as np
import pytest
import torch

import popxl
import popxl_addons as addons
from popxl import ops
from popxl.ops import var_updates
from popxl.utils import to_numpy
from tests.building import refused, store, values
from tests.ops.programs import evaluate

MAKERS = [to_numpy, popxl.constant, popxl.variable, lambda data, dtype: addons.host_load(data, dtype, "x")]


@pytest.mark.parametrize("make", MAKERS)
@pytest.mark.parametrize(
    ("data", "dtype", "named"),
    [
        (2**31, None, "2147483648"),
        (np.int64([1, -(2**31) - 1]), None, r"-2147483649 \(at position \(1,\)\)"),
        (np.uint64([2**32]), None, "4294967296"),
        (torch.tensor([2**40]), None, "1099511627776"),
        ([-1, 2**63], None, "-1"),
        (-1, popxl.uint32, "-1"),
        (np.int8([-1]), popxl.uint64, "-1"),
        (np.uint64([2**63]), popxl.int64, "9223372036854775808"),
        ([[127, 128]], popxl.int8, "128"),
        (2**64, popxl.uint64, "18446744073709551616"),
        (0.5, popxl.int32, "0.5"),
        (np.float16([np.nan]), popxl.int32, "nan"),
        (np.inf, popxl.int64, "inf"),
        (2.0**63, popxl.int64, "9.22"),
        (1j, popxl.int32, "1j"),
    ],
)
def test_an_integer_dtype_must_hold_the_data(ir, make, data, dtype, named):
    with refused(ValueError, named):
        make(data, dtype)


def test_data_that_fits_is_converted_exactly():
    assert to_numpy(np.int64([-(2**31), 2**31 - 1])).tolist() == [-(2**31), 2**31 - 1]
    assert to_numpy([2.0, 2**53 + 1, True], popxl.int64).tolist() == [2, 2**53 + 1, 1]
    assert to_numpy(np.float16([65504]), popxl.uint16).tolist() == [65504]


def test_streams_and_written_variables(ir):
    source, variable = popxl.h2d_stream((1,), popxl.int32), popxl.variable(0)
    sink = store(ops.host_load(source) + variable)
    with popxl.Session(ir) as session:
        assert session.run({source: np.int64([7])})[sink] == 7
        for bad in (np.int64([2**32 + 7]), torch.tensor([2**31]), [2**31], [0.5]):
            with refused(ValueError, "int32 cannot hold"):
                session.run({source: bad})
        with refused(ValueError, "int32 cannot hold 1.5"):
            session.write_variable_data(variable, 1.5)


@pytest.mark.parametrize(
    "misuse",
    [
        lambda t: t * 0.5,
        lambda t: 0.5 - t,
        lambda t: t + 300,
        lambda t: t - np.array([-1]),
        lambda t: t.__iadd__(0.5),
        lambda t: t**256,
        lambda t: ops.call(popxl.gir().create_graph(ops.negate, t), [1.5]),
        lambda t: ops.clip(t, 0.5),
        lambda t: ops.increment_mod(t, 1.5, 3),
        lambda t: ops.increment_mod(t, 1, 256),
        lambda t: ops.masked_fill(t, t, -1),
        lambda t: ops.scaled_add(t, t, b=0.5),
        lambda t: var_updates.accumulator_scale_(t, 0.5),
        lambda t: var_updates.accumulate_moving_average_(t, t, 0.9),
        lambda t: var_updates.sparse_accumulate_(t, t, t, f=0.5),
    ],
)
def test_a_number_beside_an_integer_tensor_must_fit_it(ir, misuse):
    with refused(ValueError, "hold"):
        misuse(popxl.variable([4], popxl.uint8))


@pytest.mark.parametrize("dtype", ["int32", "uint32", "int64"])
@pytest.mark.parametrize(
    ("function", "oracle"),
    [
        (lambda t, x: t * 2.0, lambda t, x: t * 2),
        (lambda t, x: ops.scaled_add(t, x, 3, -1), lambda t, x: 3 * t - x),
        (lambda t, x: var_updates.accumulate_(t, x, x), lambda t, x: t + x * x),
        (lambda t, x: var_updates.accumulate_(t, ops.cast(x, popxl.float32)), lambda t, x: t + x),
        (lambda t, x: var_updates.accumulate_square_(t, x, 2), lambda t, x: t + 2 * x * x),
        (lambda t, x: var_updates.accumulator_scale_(t, 3), lambda t, x: 3 * t),
        (lambda t, x: var_updates.sparse_accumulate_(t, x, x - 2, f=-1), lambda t, x: t - x),
        (lambda t, x: ops.l2(t), lambda t, x: t),
    ],
)
def test_integers_do_not_pass_through_float32(dtype, function, oracle):
    for (found,) in evaluate(function, np.array([2**28 + 1], dtype), np.array([2], dtype)).values():
        assert found.item() == oracle(2**28 + 1, 2)


def test_a_counter_does_not_wrap_on_the_way_to_its_modulus(ir):
    assert values(ops.increment_mod(popxl.variable(200, popxl.uint8), 100, 250)) == [50]


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda t: t + 1e-8, "1e-08 becomes 0.0 in float16"),
        (lambda t: -1e9 * t, "becomes -inf"),
        (lambda t: t / 70000, "becomes inf"),
        (lambda t: ops.masked_fill(t, t, -1e9), "becomes -inf"),
        (lambda t: ops.clip(t, 1e-12), "1e-12 becomes 0.0"),
        (lambda t: popxl.constant([1, 1e-9], t.dtype), r"1e-09 \(at position \(1,\)\) becomes 0"),
        (lambda t: popxl.variable(np.float32([1e5]), t.dtype), "becomes inf"),
        (lambda t: popxl.constant(np.arange(3000), t.dtype), r"2049 .* becomes 2048"),
        (lambda t: popxl.variable(2**24 + 1, popxl.float32), "16777217 becomes 16777216"),
    ],
)
def test_a_number_that_is_lost_warns_once_at_its_line(ir, use, message):
    with pytest.warns(RuntimeWarning, match=message) as caught:
        store(use(popxl.variable([1.0], popxl.float16)))
        popxl.Session(ir)
    assert [(w.filename, w.lineno) for w in caught] == [(__file__, use.__code__.co_firstlineno)]


def test_ordinary_rounding_is_silent(ir):
    t = popxl.variable(np.array([0.1, 1e-20]), popxl.float16)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        popxl.constant([0.1, 1e-60, np.inf, np.nan])
        store(ops.clip(t * 0.1 / 2049 + -np.inf + 0.0, 1e-7, 1e9))
        popxl.Session(ir)
