"""Activations are computed again or overwritten, where that holds less memory."""

import numpy as np
import pytest

import popxl
from popxl import ops
from popxl.compiler.memory import lifetimes
from tests.compiler.programs import built, optimised, run, store

RNG = np.random.default_rng(0)
A, W = RNG.standard_normal((2, 24, 24)).astype(np.float32) / 4


def held(body):
    """How many temporaries as large as A are live at once."""
    (main,) = optimised(built(body))
    spans = [span for buffer, span in lifetimes(main.body).items() if buffer.size == A.size]
    return max(sum(first <= at <= last for first, last in spans) for at in range(len(main.body)))


@pytest.mark.parametrize("changes", [False, True])
def test_a_cheap_step_is_repeated_for_a_distant_reader_unless_its_input_changes(changes):
    def body(x):
        y = popxl.variable(A) @ popxl.variable(W)
        gate = ops.tanh(y)
        store(ops.sum(gate * gate))
        if changes:
            ops.add_(y, popxl.constant(1, y.dtype))
        for _ in range(40):
            store(x)
        store(gate * y)

    (main,) = optimised(built(body))
    steps = [
        step[0] for i in main.body if "program" in i.attributes for step in i.attributes["program"].steps
    ]
    assert steps.count("tanh") == 2 - changes
    np.testing.assert_allclose(run(built(body))[41], np.tanh(A @ W) * (A @ W + changes), atol=1e-6)


def test_two_maps_of_one_product_are_both_its_epilogue():
    def chained(x):
        a, w = popxl.variable(A), popxl.variable(W)
        y = a @ w
        store((y * a) @ w @ (y - w))

    assert [i.kind.name for i in optimised(built(chained))[0].body][:3] == ["matmul+map", "matmul", "matmul"]
    np.testing.assert_allclose(run(built(chained))[0], (A @ W * A) @ W @ (A @ W - W), atol=1e-5)


@pytest.mark.parametrize(
    ("last", "expected", "count"),
    [
        (lambda y, w: y * y, lambda y: y * y, 1),
        (lambda y, w: y * y.T, lambda y: y * y.T, 2),
        (lambda y, w: w @ w + y, lambda y: W @ W + y, 1),
        (lambda y, w: y @ w + y, lambda y: y @ W + y, 2),
        (lambda y, w: ops.softmax(y, -1) * y, lambda y: np.exp(y) / np.exp(y).sum(-1, keepdims=True) * y, 1),
    ],
)
def test_a_result_overwrites_an_operand_only_element_by_element(last, expected, count):
    def body(x):
        w = popxl.variable(W)
        y = popxl.variable(A) @ w
        store(y)
        store(last(y, w))

    assert held(body) == count
    np.testing.assert_allclose(run(built(body))[1], expected(A @ W), atol=1e-6)
