"""Gradients, and gradients of gradients, through calls, branches and custom ops."""

import functools
import random

import numpy as np
import pytest
import torch

import popxl
from popxl import editing, ops
from popxl.transforms import autodiff, decompose_sum
from tests.building import values

UNARY = [
    (ops.sin, torch.sin),
    (ops.tanh, torch.tanh),
    (ops.swish, torch.nn.functional.silu),
    (ops.geluerf, torch.nn.functional.gelu),
    (ops.gelu, functools.partial(torch.nn.functional.gelu, approximate="tanh")),
    (lambda x: ops.softmax(x, 1), lambda x: x.softmax(1)),
    (lambda x: x.T_, torch.t),
    (lambda x: x[::-1], lambda x: x.flip(0)),
    (lambda x: x[[1, 1]], lambda x: x[[1, 1]]),
    (lambda x: x - ops.mean(x, 0), lambda x: x - x.mean(0)),
]
BINARY = [(ops.add, torch.add), (ops.mul, torch.mul), (ops.matmul, torch.matmul)]


def graph_of(function, arguments):
    return popxl.gir().create_graph(function, *arguments)


def random_function(rng, depth):
    """A function from two matrices to two, as (popxl's form, torch's form)."""
    steps = [(random_step(rng, depth), rng.random(), rng.random()) for _ in range(3)]

    def run(side, a, b):
        pool = [a, b]
        for step, first, second in steps:
            pool += step[side](pool[int(first * len(pool))], pool[int(second * len(pool))])
        return pool[-1], pool[-2] + a * b

    return functools.partial(run, 0), functools.partial(run, 1)


def random_step(rng, depth):
    kind = rng.choice(["unary", "binary", *["call", "twice", "custom", "branch"] * (depth > 0)])
    if kind == "unary":
        return [lambda a, b, f=f: [f(a)] for f in rng.choice(UNARY)]
    if kind == "binary":
        return [lambda a, b, f=f: [f(a, b)] for f in rng.choice(BINARY)]
    ours, theirs = random_function(rng, depth - 1)
    if kind == "custom":
        return popxl.custom_op(ours), theirs
    if kind == "call":
        return lambda *x: ops.call(graph_of(ours, x), *x), theirs
    if kind == "twice":
        return (
            lambda *x: ops.call(graph := graph_of(ours, x), *ops.call(graph, *x)),
            lambda *x: theirs(*theirs(*x)),
        )
    cond, (our_other, their_other) = rng.random() < 0.5, random_function(rng, depth - 1)
    return (
        lambda *x: ops.conditional(
            popxl.constant(cond), graph_of(ours, x), graph_of(our_other, x), x, x[::-1]
        ),
        lambda *x: theirs(*x) if cond else their_other(*x[::-1]),
    )


def our_gradient(function, edit):
    def gradient(*inputs):
        graph = graph_of(function, inputs)
        seeds = [popxl.constant(np.full((2, 2), 0.5) + np.eye(2) * i) for i in range(len(graph.outputs))]
        info = autodiff(graph)
        edit(info.graph)
        return ops.call(info.graph, *seeds, inputs_dict=info.inputs_dict(ops.call_with_info(graph, *inputs)))

    return gradient


def their_gradient(function):
    def gradient(*inputs):
        results = function(*inputs)
        total = sum((t * (0.5 + torch.eye(2) * i)).sum() for i, t in enumerate(results))
        return torch.autograd.grad(total, inputs, create_graph=True)

    return gradient


def flatten(graph):
    for op in decompose_sum(graph).ops:
        if op.kind == "call":
            editing.inline_call(op)


@pytest.mark.parametrize("seed", range(12))
def test_random_programs(ir, seed):
    order, edit = 1 + seed % 2, flatten if seed % 3 == 0 else id
    ours, theirs = random_function(random.Random(seed), depth=2 if order == 1 or seed % 5 == 0 else 1)
    for _ in range(order):
        ours, theirs = our_gradient(ours, edit), their_gradient(theirs)
    data = np.random.default_rng(seed).uniform(-0.5, 0.5, (2, 2, 2))
    expected = torch.stack(theirs(*(torch.tensor(array, requires_grad=True) for array in data))).detach()
    np.testing.assert_allclose(values(*ours(*map(popxl.variable, data))), expected, rtol=1e-3, atol=1e-4)


def test_a_third_derivative(ir):
    function = functools.reduce(lambda f, _: our_gradient(f, id), range(3), lambda x: ops.sin(x) * x)
    x = np.array([[0.1, 0.7], [-1.2, 2.0]])
    expected = (-3 * np.sin(x) - x * np.cos(x)) / 8
    np.testing.assert_allclose(values(*function(popxl.variable(x))), [expected], rtol=1e-5)
