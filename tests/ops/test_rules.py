"""Rules of the ops that fit no row of the table."""

import itertools

import numpy as np
import pytest

import popxl
from popxl import ops
from popxl.ops import var_updates
from tests.ops.checks import assert_results
from tests.ops.programs import evaluate, gradients_of

X = np.array([-1, 2, 3], np.float32)


@pytest.fixture
def t():
    with popxl.Ir().main_graph:
        yield popxl.variable(X, name="t")


def test_slices_are_pythons():
    bounds = [None, -9, -2, 0, 1, 3, 9]
    keys = list(itertools.product(bounds, bounds, [-(10**20), -2, -1, 1, 2]))
    found = evaluate(lambda t: [ops.slice(t, *key) for key in keys], X)
    assert_results(found, [np.array(list(X)[slice(*key)], X.dtype) for key in keys], 0)


def test_a_slice_with_no_bounds_is_its_input(t):
    assert ops.slice(t) is t
    assert ops.slice_(t, axis=0) is t


def test_split_returns_a_list(t):
    assert isinstance(ops.split(t, 1), list)


def test_identity_names_its_result(t):
    assert ops.identity(t).name == "identity_t"
    assert ops.rename(t, "other").name == "other"


def test_an_overwrite_returns_a_new_tensor_object(t):
    assert ops.relu_(t) is not t


@pytest.mark.parametrize(
    "write",
    [
        lambda t: ops.add_(t, t),
        lambda t: ops.scaled_add_(t, t),
        lambda t: var_updates.accumulate_(t, t),
        lambda t: var_updates.accumulator_scale_(t, 2),
    ],
)
def test_a_write_spares_a_constant_and_a_view_that_repeats_an_element(write):
    def program(t):
        constant = popxl.constant(X)
        return write(constant), constant, write(ops.concat_([t, t])), t

    assert_results(evaluate(program, X), [2 * X, X, np.tile(2 * X, 2), X], 0)


def test_updates_keep_the_targets_meta_shape(t):
    shard = ops.init((3,), popxl.float16, meta_shape=(2, 3))
    results = [
        ops.scaled_add(shard, t),
        var_updates.accumulate_(shard, t),
        var_updates.adam_updater(shard, t),
        var_updates.adam_updater(t, t, shard, weight_decay=0.1),
    ]
    assert [result.spec for result in results] == [shard.spec] * len(results)


def test_fusion_keeps_each_ops_rounding():
    rng = np.random.default_rng(0)
    for dtype in (np.float32, np.float16):
        a, b, c = rng.normal(size=(3, 999)).astype(dtype)
        assert_results(evaluate(lambda a, b, c: (a * b + c) / b - a, a, b, c), [(a * b + c) / b - a], 0)


def test_a_bias_is_added_to_the_finished_product():
    lhs, rhs = np.array([[2.0**24, -(2.0**24)]], np.float32), np.ones((2, 1), np.float32)
    found = evaluate(lambda lhs, rhs: lhs @ rhs + 0.25, lhs, rhs)
    assert_results(found, [np.float32([[0.25]])], 0)


def test_a_broadcast_gradient_accumulates_in_float32():
    many, one = np.ones(5000, np.float16), np.float16(1)
    found = evaluate(gradients_of(ops.add, 2, [1]), many, one, many)
    assert_results(found, [np.array(5000, np.float16)], 0)
