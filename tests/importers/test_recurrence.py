"""The loops of a recurrent layer, and of its gradient."""

import numpy as np
import pytest

import popxl
from popxl import ops
from popxl.importers.recurrence import Stage, run_cell
from popxl.testing import check_grads
from tests.compiler.programs import built, optimised, store

RNG = np.random.default_rng(0)


def gate(sums, states, extras):
    return ops.sigmoid(sums + extras[1] * states[1]) * states[0], *states


def mix(sums, states, extras):
    return ops.tanh(sums) + states[1] * extras[0], states[2] * ops.cos(sums * extras[1])


def two_stages(x, w, state, scale, is_reversed=False):
    stages = [Stage(x, w, gate), Stage(x * x, w.T, mix)]
    outputs, (_, memory) = run_cell(stages, [state, state * 2], is_reversed, [ops.sin(x)], [scale])
    return outputs, memory


def arrays():
    return [RNG.standard_normal(shape, np.float32) / 2 for shape in [(3, 1, 2), (2, 2), (1, 2), (2,)]]


@pytest.mark.parametrize("is_reversed", [False, True])
def test_the_gradients_of_every_operand(is_reversed):
    check_grads(lambda x, w, state, scale: two_stages(x, w, state, scale, is_reversed), *arrays())


def weight_gradient(function, *arguments):
    graph = popxl.gir().create_graph(lambda *inner: ops.sum(ops.sin(function(*inner))), *arguments)
    info = popxl.transforms.autodiff(graph, grads_required=graph.inputs[1:2])
    return ops.call(info.graph, 1.0, inputs_dict=info.inputs_dict(ops.call_with_info(graph, *arguments)))[0]


def plain_rnn(x, w, state):
    return run_cell([Stage(x, w, lambda sums, states, extras: [ops.tanh(sums)])], [state], False)[0]


def test_the_gradient_has_a_gradient():
    check_grads(lambda x, w, state: weight_gradient(plain_rnn, x, w, state), *arrays()[:3])


def test_a_step_is_one_product_in_each_direction_and_looks_nothing_up():
    def body(x):
        operands = [popxl.variable(np.ones(shape, np.float32)) for shape in [(5, 6, 16), (16, 16), (6, 16)]]
        store(weight_gradient(plain_rnn, *operands))

    *loops, main = ([i.kind.name.removesuffix("+map") for i in f.body] for f in optimised(built(body)))
    assert [[kind for kind in loop if kind not in ("map", "copy")] for loop in loops] == [["matmul"]] * 2
    assert (main.count("matmul"), main.count("pack_panels")) == (1, 2)
