import numpy as np
import pytest

import popxl
import popxl_addons as addons
from popxl import ops
from popxl.errors import GradientError
from popxl_addons.transforms.repeat_graph import repeat_graph
from tests.building import floats, refused, spec, values
from tests.popxl_addons.training import (
    SEED,
    Layer,
    X,
    assert_same_weights,
    descend,
    first_weights,
    normal,
    run,
    trained,
)

STEPS = 4
XS, TARGETS = normal(100, STEPS, *X.shape), normal(101, STEPS, *X.shape)


def train(recompute, dropout=None):
    """Two updates of three layers that share one graph, each from the mean gradient of the micro-batches."""
    ir = popxl.Ir()
    ir.num_host_transfers = STEPS
    with ir.main_graph, popxl.in_sequence():
        factories, graph = Layer(first_weights(3), dropout).create_graph(X, SEED if dropout else None)
        sums, gradient = addons.autodiff_with_accumulation(
            graph, graph.args.tensors, grads_required=graph.graph.inputs[:1]
        )
        gradient = addons.recompute_graph(gradient) if recompute else gradient
        layers, states = [factories.init() for _ in range(3)], [sums.init() for _ in range(3)]
        seed = popxl.variable(popxl.create_seeds(7), popxl.uint32)
        (_, source, x), (_, wanted, target) = (
            addons.host_load(a[0], popxl.float32, "x") for a in (XS, TARGETS)
        )
        seed += 1
        sites = []
        for layer, own_seed in zip(layers, ops.split_random_seed(seed, 3), strict=True):
            sites.append(graph.bind(layer).call_with_info(x, *[own_seed] * bool(dropout)))
            x = sites[-1].outputs[0]
        dx = x - target
        for site, state in zip(sites[::-1], states[::-1], strict=True):
            (dx,) = gradient.bind(state).call(dx, args=gradient.grad_graph_info.inputs_dict(site))
        repeat_graph(ir.main_graph, STEPS)
    with ir.main_graph:  # no sequence is open, so the loop must bring its own ordering
        for layer, state in zip(layers, states, strict=True):
            descend(layer, state)
        return run({source: XS, wanted: TARGETS}, layers, runs=2)[0]


@pytest.mark.parametrize("recompute", [False, True])
def test_accumulated_training_matches_numpy(recompute):
    assert_same_weights(train(recompute), trained(first_weights(3), XS, TARGETS, updates=2))


def test_recomputation_repeats_dropout():
    plain = train(False, dropout=0.5)
    assert_same_weights(train(True, dropout=0.5), plain)
    assert not np.allclose(plain[0][0], trained(first_weights(3), XS, TARGETS, updates=2)[0][0], atol=1e-3)


def test_the_interfaces_of_accumulation_and_recomputation(ir):
    _, graph = Layer(first_weights(1), 0.5).create_graph(X, SEED)
    x, seed, w, b = graph.graph.inputs
    factories, gradient = addons.autodiff_with_accumulation(graph, [w, x], grads_required=[x])
    names = ["mean_accum_counter", "accum.w", "accum.x"]
    assert factories.keys_flat() == names == [t.name for t in gradient.graph.by_ref_inputs]
    assert len(gradient.graph.outputs) == 1 and gradient.grad_graph_info.outputs == (x, w, x)
    recomputing = addons.recompute_graph(gradient)
    assert recomputing.grad_graph_info.inputs == (graph.graph.outputs[0], seed, w, x, b)
    assert [t.name for t in recomputing.graph.inputs[5:]] == sorted(names)
    assert set(recomputing.args.tensors) == set(recomputing.graph.by_ref_inputs)
    with refused(TypeError, "gradient graph"):
        addons.recompute_graph(graph)


@pytest.mark.parametrize(("reduction", "expected"), [("mean", [6, 4]), ("sum", [12, 8])])
def test_each_sum_runs_on_the_ipu_of_its_gradient(ir, reduction, expected):
    def two_ipus(x, a, b):
        x = (x * a).copy_to_ipu(1)
        with popxl.ipu(1):
            return x * b

    graph = ir.create_graph(two_ipus, spec(), spec(), spec())
    factories, gradient = addons.autodiff_with_accumulation(graph, graph.inputs[1:], reduction=reduction)
    assert [op.ipu for op in gradient.graph.ops if op.kind.startswith("accumulate")] == [1, 0]
    state = factories.init_zero()
    with popxl.in_sequence():
        for x in (1.0, 3.0):
            site = ops.call_with_info(graph, x, 2.0, 3.0)
            gradient.bind(state).call(1.0, args=gradient.grad_graph_info.inputs_dict(site))
        assert values(state.accum.a, state.accum.b) == expected


def peak_of_deep_network(recompute):
    def block(x):
        for _ in range(8):
            x = ops.tanh(x)
        return x

    ir = popxl.Ir()
    with ir.main_graph:
        x = ops.host_load(popxl.h2d_stream((1024, 1024), popxl.float32))
        inner = ir.create_graph(block, x)
        supplied = {inner: addons.recompute_graph(addons.autodiff(inner))} if recompute else None

        def network(x):
            for _ in range(8):
                x = ops.call(inner, x)[0]
            return x

        graph = ir.create_graph(network, x)
        gradient = addons.autodiff(graph, called_graphs_grad_info=supplied)
        site = ops.call_with_info(graph, x)
        addons.host_store(*gradient.call(site.outputs[0], args=gradient.grad_graph_info.inputs_dict(site)))
    return popxl.estimate(ir).ipus[0].peak_bytes


def test_the_profile_shows_recomputation_saving_memory():
    assert peak_of_deep_network(True) < peak_of_deep_network(False) / 2.5


def test_recomputation_repeats_no_effect_but_loads_weights_again(ir):
    buffer = popxl.remote_buffer((), popxl.float32)
    popxl.remote_variable(3.0, buffer)
    graph = ir.create_graph(lambda x: ops.square(addons.observe("y", x * ops.remote_load(buffer, 0))), spec())
    gradient = addons.recompute_graph(addons.autodiff(graph))
    site = ops.call_with_info(graph, 2.0)
    stream = addons.host_store(*gradient.call(1.0, args=gradient.grad_graph_info.inputs_dict(site)))
    with popxl.Session(ir) as session, addons.Observations() as seen:
        assert session.run()[stream] == 36
    assert seen["y"].tolist() == [6]


def test_recomputation_updates_no_running_statistics(ordered_ir):
    def running(recompute):
        x = popxl.constant(XS[0])
        factories, graph = addons.layers.BatchNorm().create_graph(x)
        sums, gradient = addons.autodiff_with_accumulation(graph, graph.args.tensors, allow_unused=True)
        gradient = addons.recompute_graph(gradient) if recompute else gradient
        variables, state = factories.init(), sums.init()
        site = graph.bind(variables).call_with_info(x)
        gradient.bind(state).call(x, args=gradient.grad_graph_info.inputs_dict(site))
        return variables.running_mean, state.accum.weight

    mean, dw, plain_mean, plain_dw = values(*running(True), *running(False))
    assert mean == plain_mean == pytest.approx(0.1 * XS[0].mean(0), abs=1e-6) and dw == plain_dw


def test_no_backprop_stops_gradients_in_traced_graphs_too(ir):
    with addons.no_backprop():
        frozen = ir.create_graph(lambda x, w: x * w, spec(), spec())

    def model(x, w):
        with addons.no_backprop():
            target = x * x
        return x * target + ops.call(frozen, x, w)[0]

    graph = ir.create_graph(model, spec(), spec())
    with refused(GradientError, "no gradient reaches w"):
        addons.autodiff(graph)
    factories, gradient = addons.autodiff_with_accumulation(graph, graph.inputs, allow_unused=True)
    assert factories.accum.keys() == ["x"]
    with popxl.in_sequence():
        state, site = factories.init_zero(), ops.call_with_info(graph, 3.0, 5.0)
        gradient.bind(state).call(1.0, args=gradient.grad_graph_info.inputs_dict(site))
        assert values(state.accum.x) == [9]


def test_backward_from_several_roots_shares_one_pass(ir):
    a, b, unused = floats(2, 3, 4)
    shared = ops.call(ir.create_graph(lambda a, b: ops.exp(a) * b, a, b), a, b)[0]
    wrt = addons.NamedTensors(a=a, b=b, shared=shared, unused=unused)
    found = addons.backward([shared * a, shared + b, a], wrt, [None, 10, 100], allow_unused=True)
    e = np.exp(2)
    assert values(*found.values()) == pytest.approx([12 * 3 * e + 3 * e + 100, 12 * e + 10, 12, 0])
    assert [op.kind for op in ir.main_graph.ops].count("call") == 2 and len(ir.graphs) == 3
    with refused(GradientError, "allow_unused"):
        addons.backward(shared, unused)


def test_early_backward_keeps_paths_that_bypass_its_stop(ir):
    w, v = floats(2, 3)
    backprop = addons.Backprop([w, v])
    first = w * w
    second = first * w
    backprop.early_backward(second * v + first, until=second)
    backprop.early_backward(first * v, until=first, grads=2)
    assert values(*backprop.backward(second)) == [3 * 12 + 4 + 2 * 3 * 4 + 12, 8 + 2 * 4]


def test_backward_refuses_an_overwritten_activation(ordered_ir):
    (w,) = floats(2)
    loss = w * w
    ops.add_(w.reshape_((1,)), popxl.constant(1.0))
    with refused(GradientError, "overwritten"):
        addons.backward(loss, w)


def test_repeat_graph_keeps_a_subgraphs_outputs(ir):
    def step(total: popxl.TensorByRef, x):
        return ops.add_(total, x) * 10, x

    graph, (total,) = ir.create_graph(step, spec(), spec()), floats(1)
    assert repeat_graph(graph, 1) is graph and repeat_graph(graph, 3) is not graph
    with popxl.in_sequence():
        assert values(*ops.call(graph, total, 2.0), total) == [70, 2, 7]


def test_a_tensor_is_routed_down_every_path_once(ordered_ir):
    ir = ordered_ir
    leaf, uncalled = ir.create_empty_graph("leaf"), ir.create_empty_graph("uncalled")
    middle = ir.create_graph(lambda: ops.repeat(leaf, 3))
    (count,) = floats(0)
    ops.call(middle), ops.call(leaf), ops.conditional(popxl.constant(True), leaf, leaf)
    inner = addons.route_tensor_into_graph(count, leaf)
    with leaf:
        assert addons.route_tensor_into_graph(count, modified=True) is inner
        inner += 1
    assert values(count) == [5]
    assert addons.is_subgraph(ir.main_graph, leaf) and not addons.is_subgraph(leaf, middle)
    with refused(ValueError, "does not run"):
        addons.route_tensor_into_graph(count, uncalled)
    with refused(TypeError, "must be a popxl.Graph, not str"):
        addons.route_tensor_into_graph(count, "leaf")
    with refused(TypeError, "routing needs a tensor"):
        addons.route_tensor_into_graph(1.0, leaf)


def test_zeroing_the_counter_clears_an_overflow(ordered_ir):
    w = popxl.variable([1.0, 1.0])
    graph = ordered_ir.create_graph(lambda x, w: x * w, w, w)
    factories, gradient = addons.autodiff_with_accumulation(graph, graph.inputs[1:])
    state = factories.init()
    for x in ([np.inf, np.nan], None, [1.0, 2.0], [3.0, 4.0]):
        if x is None:
            ops.var_updates.accumulator_zero_(state.mean_accum_counter)
            continue
        site = ops.call_with_info(graph, popxl.constant(x), w)
        gradient.bind(state).call(w, args=gradient.grad_graph_info.inputs_dict(site))
    assert values(state.accum.w) == [[2, 3]]


def test_tensors_of_several_graphs_are_routed_at_once(ordered_ir):
    first, second = popxl.variable(1.0), popxl.variable(2.0)
    leaf, middle = ordered_ir.create_empty_graph(), ordered_ir.create_empty_graph()
    with middle:
        step = popxl.constant(5.0) * 2
        ops.repeat(leaf, 3)
    ops.call(middle)
    with leaf:
        a, b, c, again = addons.route_tensors_into_graph([first, step, second, first], modified=True)
        assert again is a
        a += b
        c += c
    with popxl.Session(ordered_ir) as session:
        session.run()
    assert [session.get_tensor_data(t) for t in (first, second)] == [31, 16]
