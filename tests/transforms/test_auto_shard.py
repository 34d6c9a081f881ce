from itertools import pairwise

import numpy as np
import pytest

import popxl
from popxl import ops
from popxl.transforms import auto_shard, autodiff
from tests.building import store

WIDTHS = (512, 512, 512, 512, 32, 32, 32, 32, 32, 32, 32, 32, 32)  # most of the work comes first
rng = np.random.default_rng(0)
WEIGHTS = [rng.normal(0, n**-0.5, (n, m)).astype(np.float32) for n, m in pairwise(WIDTHS)]
X = rng.normal(size=(256, WIDTHS[0])).astype(np.float32)


def layer(x, w):
    return ops.tanh(x @ w)


def expected(x=X, weights=WEIGHTS):
    for w in weights:
        x = np.tanh(x @ w)
    return x


def program(apply):
    ir = popxl.Ir()
    with ir.main_graph, popxl.in_sequence():
        source = popxl.h2d_stream(X.shape, popxl.float32)
        result = apply(ops.host_load(source), [popxl.variable(w) for w in WEIGHTS])
        store(result)
    return ir


def run(ir):
    assert [f for f in popxl.lint(ir) if f.check in ("placement", "hazard")] == []
    with popxl.Session(ir, "ipu_model") as session:
        return next(iter(session.run(dict.fromkeys(session.expected_inputs(), X)).values()))


def flat(x, weights):
    for w in weights:
        x = layer(x, w)
    return x


def shared_graphs(x, weights):
    graphs = {}
    for w in weights:
        if w.shape not in graphs:
            graphs[w.shape] = popxl.gir().create_graph(layer, x, w)
        (x,) = ops.call(graphs[w.shape], x, w)
    return x


def one_call(x, weights):
    return ops.call(popxl.gir().create_graph(shared_graphs, x, weights), x, weights)[0]


def custom_ops(x, weights):
    for w in weights:
        x = popxl.custom_op(layer)(x, w)
    return x


def by_op_count(x, weights):
    for index, w in enumerate(weights):
        ipu = index * 3 // len(weights)
        with popxl.ipu(ipu):
            x = layer(x if x.ipu == ipu else ops.ipu_copy(x, ipu), w)
    return x


def busiest(ir):
    return max(ipu.compute_cycles for ipu in popxl.estimate(ir).ipus)


@pytest.mark.parametrize("apply", [flat, shared_graphs, one_call, custom_ops])
def test_it_keeps_the_values_and_beats_an_even_split(apply):
    ir = program(apply)
    assert len(auto_shard(ir.main_graph, 3)) == 3
    np.testing.assert_allclose(run(ir), expected(), atol=1e-5)
    assert busiest(ir) < 0.7 * busiest(program(by_op_count))


def test_gradients_follow_a_sharded_forward_graph():
    def apply(x, weights):
        graph = popxl.gir().create_graph(lambda x, ws: ops.sum(flat(x, ws)), x, weights)
        auto_shard(graph, 2)
        info = autodiff(graph, grads_required=graph.inputs[:1])
        assert {op.ipu for op in info.graph.ops if op.kind == "matmul"} == {0, 1}
        forward = ops.call_with_info(graph, x, weights)
        return ops.call(info.graph, 1.0, inputs_dict=info.inputs_dict(forward))[0]

    slope = 1
    for depth in reversed(range(len(WEIGHTS))):
        slope = (slope * (1 - expected(X, WEIGHTS[: depth + 1]) ** 2)) @ WEIGHTS[depth].T
    np.testing.assert_allclose(run(program(apply)), slope, atol=1e-5)


def test_a_write_stays_with_its_tensor_and_readers_elsewhere_see_it():
    def apply(x, weights):
        first, second, third = weights[:3]
        x = layer(layer(x, first), second)
        ops.scaled_add_(first.T_, third)
        x = layer(layer(x, first), third)
        first += second
        return layer(x, first)

    ir = program(apply)
    auto_shard(ir.main_graph, 4)
    first, second, third = WEIGHTS[:3]
    used = (first, second, first + third.T, third, first + third.T + second)
    np.testing.assert_allclose(run(ir), expected(X, used), atol=1e-4)
    assert len({op.ipu for op in ir.main_graph.ops if op.kind == "matmul"}) > 1


def test_the_body_of_a_dominant_loop_is_spread():
    def apply(x, weights):
        return ops.repeat(popxl.gir().create_graph(flat, x, weights[:3]), 2, x * 2, weights[:3])[0] + 1

    ir = program(apply)
    assert len(auto_shard(ir.main_graph, 3)) == 3
    np.testing.assert_allclose(run(ir), expected(X * 2, WEIGHTS[:3] * 2) + 1, atol=1e-5)


def test_memory_moves_the_cuts_and_limits_them():
    def apply(x, weights):
        x = flat(x, weights[:1] * 40)[:1]  # much work, little memory
        for _ in range(6):  # the reverse
            x = ops.gather(popxl.variable(np.zeros((2048, 512), np.float32)), popxl.constant([0])) + x
        return x

    chip = popxl.Chip.named("gc200")
    small = chip.replace(tile_bytes=20 * 2**20 // chip.tiles)
    roomy, tight = (auto_shard(program(apply).main_graph, 3, c) for c in (chip, small))
    assert max(shard.nbytes for shard in roomy) > small.memory_bytes > max(shard.nbytes for shard in tight)
    with pytest.raises(popxl.OutOfMemoryError, match="It needs 2"):
        auto_shard(program(apply).main_graph, 1, small)


def test_bad_arguments():
    with pytest.raises(ValueError, match="already spread"):
        auto_shard(program(by_op_count).main_graph, 2)
    with pytest.raises(ValueError, match="at least 1"):
        auto_shard(program(flat).main_graph, 0)
    with pytest.raises(TypeError, match="needs a Graph"):
        auto_shard(program(flat), 2)
    assert auto_shard(popxl.Ir().main_graph, 2) == ()
