"""State that is written in a pipeline's later stages, against the same ops on one micro-batch after another."""

import numpy as np
import pytest

import popxl
import popxl_addons as addons
from popxl import ops
from popxl.ops.var_updates import accumulate_, copy_var_update_
from popxl_addons.layers import BatchNorm
from popxl_addons.transforms.repeat_graph import repeat_graph
from tests.popxl_addons.training import normal

STEPS, SHAPE = 6, (5, 3)


def running_mean():
    """As an imported model has it: the old value is scaled by an op that waits for nothing."""
    mean = popxl.variable(np.ones(3, np.float32))

    def layer(x):
        copy_var_update_(mean, mean * 0.9 + ops.mean(x, 0).detach() * 0.1)
        return x

    return layer


def batch_norm():
    factories, graph = BatchNorm().create_graph(popxl.TensorSpec(SHAPE, popxl.float32))
    bound = graph.bind(factories.init())
    return lambda x: bound.call(x)[0]


def own_seed():
    seed = popxl.variable(np.uint32([1, 2]))

    def layer(x):
        copy_var_update_(seed, ops.split_random_seed(seed)[0])
        return ops.dropout(x, seed, 0.5)

    return layer


def shared_seed():
    seed = popxl.variable(np.uint32([1, 2]))
    with popxl.ipu(0):
        following, own = ops.split_random_seed(seed)
        copy_var_update_(seed, following)
    return lambda x: ops.dropout(x, own.copy_to_ipu(x.ipu) if x.ipu else own, 0.5)


def final_state(make_layer, pipelined):
    ir = popxl.Ir()
    ir.num_host_transfers = STEPS
    with ir.main_graph as main, popxl.in_sequence():
        source = popxl.h2d_stream(SHAPE, popxl.float32)
        weights = [popxl.variable(normal(ipu, 3, 3)) for ipu in range(3)]
        x = ops.host_load(source)
        for ipu, w in enumerate(weights):
            with popxl.ipu(ipu):
                x = ops.tanh(make_layer()((x.copy_to_ipu(ipu) if ipu else x) @ w))
        for gradient in addons.backward(x, weights):
            with popxl.editing.beside(gradient):
                accumulate_(popxl.variable(np.zeros((3, 3), np.float32)), gradient)
        if pipelined:
            stages = addons.stages_by_placement(main.ops)
            assert max(stages.values()) == 4
            addons.pipeline_ops(stages, STEPS)
        else:
            repeat_graph(main, STEPS)
    with popxl.Session(ir) as session:
        session.run({source: normal(9, STEPS, *SHAPE)})
    return [session.get_tensor_data(t) for t in main.variables]


@pytest.mark.parametrize("make_layer", [running_mean, batch_norm, own_seed, shared_seed])
def test_state_in_every_stage(make_layer):
    for found, expected in zip(final_state(make_layer, True), final_state(make_layer, False), strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-5)
