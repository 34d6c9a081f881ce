"""An op rounds only its result: nothing overflows on the way to one that fits, and no long sum drifts."""

import ml_dtypes
import numpy as np
import pytest
import torch
import torch.nn.functional as F

import popxl
import popxl_addons as addons
from popxl import ops
from popxl.ops import collectives, var_updates
from popxl_addons.layers import BatchNorm, LinearFP8
from popxl_addons.ops.cross_entropy_sharded_loss import cross_entropy_sharded_loss
from popxl_addons.ops.layer_norm_distributed import layer_norm_distributed
from popxl_addons.ops.rotary_pos_embed import trig_tables
from tests.building import values
from tests.ops.programs import evaluate, gradients_of

RANDOM = np.random.default_rng(0)
# Their squares, and the sums of a few, overflow float16. The squares of TINY underflow.
SPREAD = RANDOM.normal(0, 300, (16, 8))
HUGE = RANDOM.uniform(3e4, 6e4, (16, 8))
TINY = RANDOM.uniform(1e-4, 2e-4, (16, 8))
LOGITS = RANDOM.normal(0, 8, (16, 8))
GAIN, LABELS = RANDOM.uniform(0.5, 1, 8), np.arange(16, dtype=np.int32) % 8
CANCELLING = np.array([[6e4], [6e4], [-6e4], [-5e4]])

# The op, its oracle in float64, and the operands.
HALF = {
    "sum": (ops.sum, torch.sum, CANCELLING),
    "mean": (ops.mean, torch.mean, HUGE),
    "prod": (ops.prod, torch.prod, np.array([300, 400, 0.01])),
    "l2": (ops.l2, torch.norm, SPREAD),
    "l2_tiny": (ops.l2, torch.norm, TINY),
    "logsum": (ops.logsum, lambda t: t.sum().log(), HUGE),
    "logsumexp": (ops.logsumexp, lambda t: t.flatten().logsumexp(0), LOGITS),
    "cumsum": (lambda t: ops.cumsum(t)[-1], lambda t: t.sum(0), CANCELLING),
    "matmul": (lambda a, b: a.T @ b, lambda a, b: a.T @ b, CANCELLING, np.full((4, 1), 2.0)),
    "einsum": (
        lambda *ts: ops.einsum("i,i,i->", *ts),
        lambda a, b, c: (a * b * c).sum(),
        *np.array([[300.0], [400], [0.01]]),
    ),
    "div": (ops.div, torch.div, HUGE, np.full((16, 8), 300.0)),
    "rsqrt": (ops.rsqrt, torch.rsqrt, HUGE / 100),
    "gelu": (ops.gelu, lambda t: F.gelu(t, approximate="tanh"), SPREAD),
    "geluerf": (ops.geluerf, F.gelu, SPREAD),
    "swish": (ops.swish, F.silu, SPREAD),
    "log_softmax": (ops.log_softmax, lambda t: t.log_softmax(-1), SPREAD),
    "cross_entropy": (ops.cross_entropy, lambda t, i: F.cross_entropy(t, i.long()), HUGE, LABELS),
    "nll_loss": (
        lambda t, i: ops.nll_loss(-t, i, log_prob=True),
        lambda t, i: F.nll_loss(-t, i.long()),
        HUGE,
        LABELS,
    ),
    "sharded_loss": (cross_entropy_sharded_loss, lambda t, i: F.cross_entropy(t, i.long()), HUGE, LABELS),
    "layer_norm": (ops.layer_norm, lambda t, w, b: F.layer_norm(t, [8], w, b), SPREAD, GAIN, GAIN),
    "distributed": (layer_norm_distributed, lambda t, w, b: F.layer_norm(t, [8], w, b), SPREAD, GAIN, GAIN),
    "group_norm": (
        lambda t, w, b: ops.group_norm(t, w, b, 2),
        lambda t, w, b: F.group_norm(t, 2, w, b),
        *(SPREAD, GAIN, GAIN),
    ),
    "rms_norm": (
        lambda t, w: ops.rms_norm(t, w, 1e-12),
        lambda t, w: F.rms_norm(t, [8], w, 1e-12),
        *(TINY * 3, GAIN),
    ),
    "batch_norm": (
        lambda t, w, b: ops.batch_norm_training(t, w, b)[0],
        lambda t, w, b: F.batch_norm(t, None, None, w, b, True),
        *(SPREAD, GAIN, GAIN),
    ),
    "average_pool": (
        lambda t: ops.average_pool(t[None, None], (4, 4)),
        lambda t: F.avg_pool2d(t[None, None], 4, 1),
        HUGE,
    ),
    "interpolate": (
        lambda t: ops.interpolate(t[None, None], (1, 1, 2, 2), "linear"),
        lambda t: F.interpolate(t[None, None], scale_factor=2, mode="bilinear"),
        HUGE,
    ),
    "scatter_reduce": (
        lambda t, i: ops.scatter_reduce(t, i, "sum", axis_size=1),
        lambda t, i: t.sum(0, keepdim=True),
        *(CANCELLING, np.zeros(4, np.int32)),
    ),
    "scaled_add": (lambda a, b: ops.scaled_add(a, b, 3, -3), lambda a, b: 3 * a - 3 * b, HUGE, HUGE * 0.9),
}


def halves(arrays):
    return [array.astype(np.float16) if array.dtype.kind == "f" else array for array in arrays]


def assert_rounded(found, expected):
    """Right to float16's precision, beside the largest element."""
    np.testing.assert_allclose(found, expected, rtol=2e-3, atol=max(2e-3 * np.abs(expected).max(), 2.0**-25))


@pytest.mark.parametrize("name", HALF)
def test_float16_values_and_gradients(name):
    function, oracle, *arrays = HALF[name]
    arrays = halves(arrays)
    wanted = [i for i, array in enumerate(arrays) if array.dtype.kind == "f"]
    exact = [torch.tensor(a, dtype=torch.float64, requires_grad=i in wanted) for i, a in enumerate(arrays)]
    expected = oracle(*exact)
    for (found,) in evaluate(function, *arrays).values():
        assert_rounded(found, expected.detach().numpy())
    seed = np.random.default_rng(1).uniform(0.1, 0.5, expected.shape).astype(np.float16)
    expected.backward(torch.tensor(seed, dtype=torch.float64))
    for gradients in evaluate(gradients_of(function, len(arrays), wanted), *arrays, seed).values():
        for i, found in zip(wanted, gradients, strict=True):
            assert_rounded(found, exact[i].grad.numpy())


@pytest.mark.parametrize(
    "function",
    [
        lambda w, t: w * t,
        lambda w, t: t * w,
        lambda w, t: w / (1 / t),
        lambda w, t: (w[None] @ t[:, None, None]).flatten(),
        lambda w, t: (t[:, None, None] @ w[None, None]).flatten(),
    ],
    ids=["mul_lhs", "mul_rhs", "div", "matmul_lhs", "matmul_rhs"],
)
@pytest.mark.parametrize(
    ("t", "seed"),
    [([512, -512, 1], [256] * 3), ([2**-13] * 4096, [2**-13] * 4096)],
    ids=["terms_overflow", "terms_underflow"],
)
def test_the_gradient_of_a_broadcast_operand_rounds_only_its_sum(function, t, seed):
    arrays = [np.float16(array) for array in ([1], t, seed)]
    for (found,) in evaluate(gradients_of(function, 2, [0]), *arrays).values():
        assert found == np.dot(t, seed)


# Past 256, adding 1 in bfloat16 changes nothing.
ADDING_ONES = {
    "sum": ops.sum,
    "cumsum": lambda t: ops.cumsum(t)[-1],
    "matmul": lambda t: t @ t,
    "conv": lambda t: ops.conv(t[None, None], t[None, None]),
    "scatter_reduce": lambda t: ops.scatter_reduce(t, ops.init(t.shape, popxl.int32), "sum", axis_size=1),
    "mul_gradient": lambda t: gradients_of(ops.mul, 2, [0])(t[:1], t, t),
}


@pytest.mark.parametrize("name", ADDING_ONES)
def test_bfloat16_sums_are_rounded_once(name):
    for (found,) in evaluate(ADDING_ONES[name], np.ones(1000, ml_dtypes.bfloat16)).values():
        assert (found.dtype, found.item()) == (ml_dtypes.bfloat16, 1000)


@pytest.mark.parametrize(
    ("function", "oracle"),
    [
        (lambda t, x: var_updates.accumulate_mean_(t, x, 7), lambda t, x: (7 * t + x) / 8),
        (
            lambda t, x: var_updates.accumulate_moving_average_square_(t, x, 0.99),
            lambda t, x: 0.99 * t + 0.01 * x * x,
        ),
        (lambda t, x: var_updates.accumulate_square_(t, x, -0.1), lambda t, x: t - 0.1 * x * x),
        (lambda t, x: var_updates.adam_updater(x, t * 0, epsilon=1e5), lambda t, x: x / 1e5),
    ],
)
def test_float16_updates(function, oracle):
    arrays = halves([HUGE / 2, SPREAD])
    for (found,) in evaluate(function, *arrays).values():
        assert_rounded(found, oracle(*map(np.float64, arrays)))


@pytest.mark.parametrize("reduce", [collectives.replicated_all_reduce, collectives.replicated_reduce_scatter])
def test_a_float16_mean_over_replicas(reduce):
    for (found,) in evaluate(
        lambda t: reduce(t, "mean"), np.full((4, 8), 6e4, np.float16), replicas=4
    ).values():
        assert (found == np.float16(6e4)).all()


def test_batch_norm_keeps_a_variance_that_float16_cannot_hold(ordered_ir):
    data = np.float16([[900], [-900]] * 32)
    oracle, x = torch.nn.BatchNorm1d(1, dtype=torch.float64), popxl.constant(data)
    factories, training = BatchNorm().create_graph(x)
    with addons.evaluating():
        _, inference = BatchNorm().create_graph(x)
    variables = factories.init()
    found = values(
        *(graph.bind(variables).call(x)[0] for graph in (training, inference)), variables.running_var
    )
    expected = [oracle.train(mode)(torch.tensor(data).double()) for mode in (True, False)]
    assert oracle.running_var > 65504
    for own, theirs in zip(found, [*expected, oracle.running_var], strict=True):
        assert_rounded(own, theirs.detach().numpy())


def test_a_scaled_gradient_keeps_probabilities_that_float16_cannot_hold():
    def gradient(logits, label):
        return addons.cross_entropy_with_grad(logits, label, 2.0**20)[1]

    for (found,) in evaluate(gradient, np.float16([0, 10, -10]), np.int32(1)).values():
        expected = (torch.tensor([0, 10, -10.0]).double().softmax(0).numpy() - [0, 1, 0]) * 2.0**20
        np.testing.assert_allclose(found, expected, rtol=3e-3)


def test_float16_rotary_tables_at_late_positions():
    angles = np.outer(np.arange(5000), 10000.0 ** (-np.arange(4) / 4))
    np.testing.assert_allclose(
        trig_tables(5000, 8, np_dtype="float16"), [np.sin(angles), np.cos(angles)], atol=1e-3
    )


@pytest.mark.parametrize("size", [1e-8, 1e8])
def test_a_float32_layer_in_float8_is_not_held_to_the_range_of_float16(ordered_ir, size):
    x = popxl.constant(np.full((1, 4), size, np.float32))
    _, graph = LinearFP8(2, bias=False).create_graph(x)
    y = graph.bind(addons.NamedTensors(weight=popxl.variable(np.ones((4, 2), np.float32)))).call(x)[0]
    np.testing.assert_allclose(values(y)[0], [[4 * size] * 2], rtol=0.07)


COUNT = 10**6
LONG = {
    "cumsum": lambda t, i: ops.cumsum(t, 0)[-1],
    "cumsum_of_rows": lambda t, i: ops.cumsum(t.T, 1)[:, -1],
    "sum": lambda t, i: ops.sum(t, 0),
    "mean": lambda t, i: ops.mean(t, 0) * COUNT,
    "scatter_reduce": lambda t, i: ops.scatter_reduce(t, i, "sum", axis_size=1),
    "sparse_accumulate_": lambda t, i: var_updates.sparse_accumulate_(t[:1] * 0, t, i),
    "gather_gradient": lambda t, i: gradients_of(ops.gather, 2, [0])(t[:1], i, t),
    "average_pool": lambda t, i: ops.average_pool(t.T.reshape((1, 2, 1000, -1)), (1000, 1000)) * COUNT,
}


@pytest.mark.parametrize("name", LONG)
def test_a_million_tenths(name):
    for (found,) in evaluate(
        LONG[name], np.full((COUNT, 2), 0.1, np.float32), np.zeros(COUNT, np.int32)
    ).values():
        np.testing.assert_allclose(found, COUNT / 10, rtol=1e-6)


@pytest.mark.parametrize(
    ("shape", "index_shape", "axis"),
    [
        ((70_000,), (70_000,), 0),
        ((2100, 600), (2100, 1), 0),
        ((3, 2100, 2), (3, 2100, 2), 1),
        ((5, 2100), (1, 2100), 1),
    ],
)
def test_a_long_scatter_sums_each_value_into_its_own_place(shape, index_shape, axis):
    random = np.random.default_rng(0)
    data, indices = random.integers(-9, 9, shape).astype(np.float32), random.integers(-5, 1005, index_shape)
    start = np.take(data, range(1000), axis)
    expected, places = start.copy(), list(np.indices(shape))
    places[axis] = np.broadcast_to(indices, shape)
    inside = (places[axis] >= 0) & (places[axis] < 1000)
    np.add.at(expected, tuple(place[inside] for place in places), data[inside])
    for (found,) in evaluate(
        lambda *ts: ops.scatter_reduce(*ts[:2], "sum", ts[2], axis), data, indices, start
    ).values():
        np.testing.assert_array_equal(found, expected)
