"""Each layer against its PyTorch twin, whose weights it takes through `torch_mapping`."""

import copy
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import scipy.stats
import torch
from torch import nn

import popxl
import popxl_addons as addons
from popxl import ops
from popxl_addons import layers
from popxl_addons.optimizers import SGD
from tests.building import kinds, refused, spec, values


def normal(*shape):
    """Values that float16 holds exactly."""
    return np.random.default_rng(shape).normal(size=shape).astype(np.float16).astype(np.float32)


def randomised(twin):
    for index, t in enumerate(twin.parameters()):
        t.data = torch.tensor(normal(*t.shape) / (index + 1))
    return twin


def backward(twin, x):
    """The twin's output, a gradient for it, the input's gradient, and a twin that holds the parameters' ones."""
    x = torch.tensor(x, requires_grad=x.dtype.kind == "f")
    y = twin(x)
    dy = normal(*y.shape)[::-1].copy()
    gradients = copy.deepcopy(twin)
    y.backward(torch.tensor(dy))
    for holder, t in zip(gradients.parameters(), twin.parameters(), strict=True):
        holder.data = t.grad
    return y.detach().numpy(), dy, x.grad, gradients


def assert_matches(layer, twin, x, dtype, tolerance, gradient_scale=1):
    y, dy, dx, twin_gradients = backward(randomised(twin), x)
    ir = popxl.Ir()
    with ir.main_graph, popxl.in_sequence():
        given = popxl.constant(x, None if dx is None else dtype)
        factories, graph = layer.create_graph(given)
        variables, parameters = factories.init(), layers.trainable(graph.args).to_dict()
        required = [*graph.graph.inputs[: dx is not None], *parameters.values()]
        gradient = graph.autodiff(grads_required=required)
        site = graph.bind(variables).call_with_info(given)
        seed = popxl.constant(dy * gradient_scale, dtype)
        grads = gradient.call(seed, args=gradient.grad_graph_info.inputs_dict(site))
        streams = [addons.host_store(t) for t in (site.outputs[0], *grads)]
    with popxl.Session(ir) as session:
        session.write_variables_data(layer.torch_mapping(variables, twin, dtype))
        output, *results = session.run().values()
    by_variable = layer.torch_mapping(variables, twin_gradients, dtype)
    expected = [*([] if dx is None else [dx.numpy()]), *(by_variable[variables[name]] for name in parameters)]
    for ours, theirs in zip([output, *(g / gradient_scale for g in results)], [y, *expected], strict=True):
        assert ours.shape == theirs.shape
        np.testing.assert_allclose(
            np.float32(ours), np.float32(theirs), 0, tolerance * float(np.abs(theirs).max())
        )
    assert {stream.dtype for stream in streams} == {dtype}


TWINS = {
    "linear": lambda: (layers.Linear(5), nn.Linear(7, 5), normal(2, 3, 7)),
    "linear of a vector": lambda: (layers.Linear(5, False), nn.Linear(7, 5, False), normal(7)),
    "layer norm": lambda: (layers.LayerNorm(), nn.LayerNorm(9), normal(4, 9)),
    "group norm": lambda: (layers.GroupNorm(2, eps=0.1), nn.GroupNorm(2, 6, 0.1), normal(3, 6, 2, 5)),
    "rms norm": lambda: (layers.RMSNorm(0.1), nn.RMSNorm(9, 0.1), normal(2, 4, 9)),
    "batch norm": lambda: (layers.BatchNorm(0.1), nn.BatchNorm2d(3, 0.1), normal(4, 3, 2, 5)),
    "embedding": lambda: (None, nn.Embedding(21, 6), np.array([[20, 0, 3], [3, 3, 9]], np.int32)),
    "conv": lambda: (layers.Conv2D(4, 3, paddings=1), nn.Conv2d(3, 4, 3, padding=1), normal(2, 3, 6, 5)),
    "grouped conv": lambda: (
        layers.Conv2D(6, (2, 3), (2, 1), (1, 2), (1, 2), groups=2, bias=False),
        nn.Conv2d(4, 6, (2, 3), (2, 1), (1, 2), (1, 2), groups=2, bias=False),
        normal(2, 4, 6, 7),
    ),
}


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(popxl.float32, 1e-5), (popxl.float16, 2e-3), (popxl.bfloat16, 2e-2)]
)
@pytest.mark.parametrize("name", TWINS)
def test_values_and_gradients(name, dtype, tolerance):
    layer, twin, x = TWINS[name]()
    assert_matches(layer or layers.Embedding(dtype, 21, 6), twin, x, dtype, tolerance)


@pytest.mark.parametrize("dtype", [popxl.float32, popxl.float16, popxl.bfloat16])
@pytest.mark.parametrize(
    ("metric", "gradient_scale"), [("amax", 1), ("amax", 2**-10), ("mse", 1), ("manual_scale", 1)]
)
def test_float8_linear_is_as_close_as_two_mantissa_bits_allow(dtype, metric, gradient_scale):
    layer = layers.LinearFP8(24, scale_metric=metric, scale=3)
    assert_matches(layer, nn.Linear(32, 24), normal(2, 9, 32), dtype, 0.1, gradient_scale)


def test_float8_linear_in_a_parent_gives_zeros_for_a_gradient_of_zeros(ir):
    class Parent(addons.Module):
        def build(self, x):
            return ops.gelu(*self.call_module(layers.LinearFP8(4), "dense")(x))

    x = popxl.constant(normal(3, 8))
    factories, graph = Parent().create_graph(x)
    gradient = graph.autodiff()
    site = graph.bind(factories.init()).call_with_info(x)
    grads = gradient.call(ops.init((3, 4), popxl.float32), args=gradient.grad_graph_info.inputs_dict(site))
    assert values(*grads) == [np.zeros(shape).tolist() for shape in [(3, 8), (8, 4), (4,)]]


@pytest.mark.parametrize(("dim", "dtype"), [(-1, popxl.float16), (0, popxl.float32)])
def test_quantised_linear_is_exact_for_weights_on_its_grid(ir, dim, dtype):
    twin, x = randomised(nn.Linear(8, 12)), normal(3, 8)
    levels = np.random.default_rng(0).integers(16, size=(12, 8))
    levels[::4], levels[1::4], levels[:, ::4], levels[:, 1::4] = 0, 15, 0, 15
    levels[::4, 1::4], levels[1::4, ::4], levels[1::4, 1::4] = 15, 15, 0  # each group spans all the codes
    twin.weight.data = torch.tensor(levels / 8 - 1).float()
    factories, graph = layers.LinearGQ(12, group_size=4, dim=dim).create_graph(spec(3, 8, dtype=dtype))
    variables = factories.init()
    stream = addons.host_store(graph.bind(variables).call(popxl.constant(x, dtype))[0])
    with popxl.Session(ir) as session:
        session.write_variables_data(layers.LinearGQ.torch_mapping(variables, twin, dtype, 4, dim))
        np.testing.assert_allclose(session.run()[stream], twin(torch.tensor(x)).detach(), atol=5e-3)


def test_seeded_weights_are_the_second_draw_of_truncnorm(ir):
    np.random.seed(3)
    _, expected = (scipy.stats.truncnorm.rvs(-2, 2, 0, 0.02, (50, 40)) for _ in range(2))
    np.random.seed(3)
    factories, graph = layers.Linear(40).create_graph(spec(50))
    variables = factories.init()
    graph.bind(variables).call(ops.init((50,), popxl.float32))
    data = popxl.Session(ir).get_tensors_data([variables.weight, variables.bias])
    np.testing.assert_allclose(data[variables.weight], expected, 1e-6)
    assert not data[variables.bias].any()


def test_deferred_layers_draw_nothing(ir):
    before = np.random.get_state()[1:3]
    with addons.deferred_init():
        factories, _ = layers.Linear(2**20).create_graph(spec(2**20))
        variables = factories.init()
        state = SGD(variables, 0.1, momentum=0.9).state
    assert variables.weight.shape == state.params.weight.velocity.shape == (2**20, 2**20)
    np.testing.assert_equal(np.random.get_state()[1:3], before)


def test_embedding_shards():
    assert [layers.Embedding.get_vocab_shard_size(*case) for case in [(16, 1), (17, 1), (65, 2)]] == [
        16,
        32,
        48,
    ]
    assert layers.Embedding.get_offsets(65, 2).tolist() == [0, 48]


class Outlined(addons.Module):
    def build(self, x):
        factories, graph = layers.BatchNorm(momentum=0.3).create_graph(x)
        return graph.bind(self.add_variable_inputs("norm", factories)).call(x)[0]


@pytest.mark.parametrize("recomputed", [False, True])
def test_batch_norm_trains_and_then_evaluates(ir, recomputed):
    twin, batches = nn.BatchNorm1d(3, momentum=0.3), 5 + 2 * normal(4, 6, 3)
    with popxl.in_sequence():
        _, source, x = addons.host_load(batches[0], popxl.float32, "x")
        factories, graph = Outlined().create_graph(x)
        with addons.evaluating():
            _, evaluate = Outlined().create_graph(x)
        variables, (names, parameters) = factories.init(), layers.trainable(graph.args).unpack()
        gradient = graph.autodiff(grads_required=parameters)
        gradient = addons.recompute_graph(gradient) if recomputed else gradient
        site = graph.bind(variables).call_with_info(x)
        grads = gradient.call(x, args=gradient.grad_graph_info.inputs_dict(site))
        SGD(layers.trainable(variables), 0.01).step(addons.NamedTensors.pack(names, grads))
        sink = addons.host_store(evaluate.bind(variables).call(x)[0])
    optimizer = torch.optim.SGD(twin.parameters(), 0.01)
    with popxl.Session(ir) as session:
        for batch in map(torch.tensor, batches):
            optimizer.zero_grad()
            twin.train()(batch).backward(batch)
            optimizer.step()
            expected = twin.eval()(batch).detach()
            np.testing.assert_allclose(session.run({source: batch})[sink], expected, atol=2e-5)


class Noisy(addons.Module):
    def __init__(self):
        super().__init__(cache=True)
        self.dropout = layers.Dropout(0.25)

    def build(self, x, seed):
        return self.dropout(x, seed)


def test_dropout_obeys_the_mode_even_through_a_cache(ir):
    module, x, seed = Noisy(), popxl.constant(np.full(4000, 3.0)), popxl.constant([1, 2], popxl.uint32)

    def output():
        return addons.host_store(module.create_graph(x, seed)[1].call(x, seed)[0])

    with addons.evaluating():
        evaluated = output()
        with addons.training():
            trained = output()
        assert not addons.is_training()
    with popxl.Session(ir) as session:
        results = session.run()
    assert set(results[evaluated]) == {3}
    assert set(results[trained]) == {0, 4}
    assert np.mean(results[trained] == 0) == pytest.approx(0.25, abs=0.03)


def test_each_thread_has_its_own_mode():
    def traced():
        with popxl.Ir().main_graph:
            return kinds(Noisy().create_graph(spec(3), spec(2, dtype=popxl.uint32))[1].graph)

    with ThreadPoolExecutor(1) as other:
        other.submit(int).result()  # some builds of Python give a new thread its parent's context
        with addons.evaluating():
            assert (traced(), other.submit(traced).result()) == ([], ["dropout"])


@pytest.mark.parametrize(
    ("error", "message", "make", "given"),
    [
        (ValueError, "rank 2", layers.LayerNorm, spec(2, 3, 4)),
        (ValueError, "axis -1", lambda: layers.Linear(3), spec()),
        (TypeError, "needs floats", lambda: layers.Linear(3), spec(3, dtype=popxl.int32)),
        (TypeError, "out_features must be an integer", lambda: layers.Linear(8 / 2), spec(3)),
        (ValueError, "do not divide", lambda: layers.Conv2D(4, 1, groups=2), spec(1, 3, 4, 4)),
        (ValueError, "group_size", lambda: layers.LinearGQ(8), spec(2, 8)),
        (ValueError, "needs a seed", layers.Dropout, spec(3)),
        (ValueError, "several values", layers.BatchNorm, spec(1, 3)),
    ],
)
def test_misuse(ir, error, message, make, given):
    with refused(error, message):
        make().create_graph(given)


def test_a_bias_is_never_dropped_silently(ir):
    variables = layers.Linear(2, bias=False).create_graph(spec(3))[0].init()
    with refused(ValueError, "this layer has no bias"):
        layers.Linear.torch_mapping(variables, nn.Linear(3, 2))


def test_truncated_normal_matches_scipy_in_float64_across_blocks():
    np.random.seed(5)
    expected = scipy.stats.truncnorm.rvs(-2, 2, 0, 3, (300, 101)), np.random.random()
    np.random.seed(5)
    found = addons.initializers.truncated_normal((300, 101), popxl.float64, 3).initialiser()
    np.testing.assert_allclose(found, expected[0], rtol=0, atol=1e-12)
    assert np.random.random() == expected[1]
