"""A product that is wanted transposed is computed that way, and not moved afterwards."""

import numpy as np
import pytest

import popxl
from popxl import ops
from tests.compiler.programs import DATA, built, optimised, run, store

RNG = np.random.default_rng(0)


def kinds(body):
    (main,) = optimised(built(body))
    return [instruction.kind.name for instruction in main.body]


def test_an_update_by_a_transposed_product_is_its_epilogue():
    a, b = RNG.integers(-3, 4, (4, 5)), RNG.integers(-3, 4, (5, 3))

    def body(x):
        ops.scaled_add_(x, (popxl.constant(a, x.dtype) @ popxl.constant(b, x.dtype)).T, b=2.0)

    assert kinds(body) == ["matmul+map"]
    np.testing.assert_equal(run(built(body))[-1], DATA + 2 * (a @ b).T)


@pytest.mark.parametrize("order", [(0, 2, 1, 3), (0, 3, 1, 2), (3, 2, 1, 0)])
def test_heads_are_merged_without_a_copy(order):
    a = RNG.integers(-3, 4, (2, 5, 7, 3))

    def body(x):
        store((popxl.constant(a, x.dtype) @ x).transpose(order).reshape((-1,)))

    assert kinds(body) == ["matmul", "host_store"]
    np.testing.assert_equal(run(built(body))[0], (a @ DATA).transpose(order).ravel())


def test_many_scalar_factors_do_not_keep_updates_from_their_products():
    def body(x):
        weights = [popxl.variable(np.ones((6, 6), np.float32)) for _ in range(20)]
        a = popxl.variable(np.ones((6, 6), np.float32))
        gradients = [a @ a for _ in weights]
        rate = ops.sqrt(x[0, 0])
        for w, gradient, factor in zip(weights, gradients, [rate * (n + 2) for n in range(20)], strict=True):
            ops.add_(w, gradient * factor * rate)

    assert kinds(body).count("matmul+map") == 20
