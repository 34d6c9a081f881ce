"""Stochastic rounding and the overflow modes, against the rules worked out in NumPy."""

import itertools
import json

import _popxl_engine
import numpy as np
import pytest
import torch

import popxl
import popxl_addons as addons
from popxl import ops
from popxl.backends import ReferenceBackend

N = 8192
REFERENCE = popxl.CompilationOptions(backend=ReferenceBackend())
BACK_ENDS = pytest.mark.parametrize("options", [None, REFERENCE], ids=["cpu", "reference"])
rng = np.random.default_rng(0)


def program(function, *arrays, replicas=1, transfers=1, **settings):
    """An Ir that stores each result of `function`, which takes the arrays as variables."""
    ir = popxl.Ir(replicas)
    ir.num_host_transfers = transfers
    for name, value in {"enableStochasticRounding": True, **settings}.items():
        setattr(ir.options, name, value)
    with ir.main_graph, popxl.in_sequence():
        results = function(*map(popxl.variable, arrays))
        for t in results if isinstance(results, list | tuple) else [results]:
            ops.host_store(popxl.d2h_stream(t.shape, t.dtype), t)
    return ir


def runs(ir, count=1, options=None, device="cpu"):
    with popxl.Session(ir, device, options=options) as session:
        return [result for _ in range(count) for result in session.run().values()]


def halves(*shape, low=0.5, high=2):
    return rng.uniform(low, high, shape).astype(np.float16)


def neighbours(exact):
    """The float16 values at or below, and above, each number."""
    nearest = exact.astype(np.float16)
    low = np.where(nearest > exact, np.nextafter(nearest, np.float16(-np.inf)), nearest)
    return low.astype(float), np.nextafter(low, np.float16(np.inf)).astype(float)


def check_rule(rounded, exact):
    """Each value goes up with the chance of its distance from the one below, whatever that distance is."""
    exact = np.asarray(exact, float).ravel()
    low, high = neighbours(exact)
    chance, steps = (exact - low) / (high - low), (rounded.ravel().astype(float) - low) / (high - low)
    assert np.abs(steps - chance).max() < 1.05  # float32 itself is a little off
    variance = chance * (1 - chance)
    for part in (chance < 0.5, chance >= 0.5):  # rounding to nearest is biased in each
        assert abs((steps - chance)[part].sum()) <= 4.5 * np.sqrt(variance[part].sum())
    assert ((steps - chance) ** 2).sum() == pytest.approx(variance.sum(), rel=0.12)


def to_half(x):
    return ops.cast(x, popxl.float16)


@BACK_ENDS
@pytest.mark.parametrize("value", [1 + 2**-12, -1000.4, 2 - 2**-11, 3.3e-6, -1e-8, 6.1e-5, 65490.0])
def test_a_cast_has_no_bias_and_the_variance_of_a_coin(value, options):
    x = np.full(N, value, np.float32)
    (rounded,) = runs(program(to_half, x), options=options)
    assert set(rounded.astype(float)) == {bound[0] for bound in neighbours(x.astype(float))}
    check_rule(rounded, x)


def test_every_float16_value_stays_as_it_is():
    every = np.arange(2**16, dtype=np.uint16).view(np.float16)
    (rounded,) = runs(program(to_half, every.astype(np.float32)))
    numbers = ~np.isnan(every)
    np.testing.assert_array_equal(rounded.view(np.uint16)[numbers], every.view(np.uint16)[numbers])
    assert np.isnan(rounded[~numbers]).all()


@pytest.mark.parametrize("isa", _popxl_engine.supported_isas())
def test_the_engine_rounds_as_the_expansion_does(isa):
    x = rng.integers(0, 2**32, N + 3, np.uint32).view(np.float32)
    ir, before = (
        program(to_half, np.append(x, rng.normal(size=N).astype(np.float32))),
        _popxl_engine.active_isa(),
    )
    _popxl_engine.set_active_isa(isa)
    try:
        np.testing.assert_array_equal(runs(ir), runs(ir, options=REFERENCE))
    finally:
        _popxl_engine.set_active_isa(before)


@popxl.custom_op
def custom_product(x, y):
    return x * y


def sparse_update(w, rows):
    return ops.var_updates.sparse_accumulate_(w, rows, popxl.constant(np.arange(128)), 0)


def weight_gradient(x, dy):
    w = ops.init((32, 32, 3, 3), x.dtype)
    graph = popxl.gir().create_graph(lambda x, w: ops.conv(x, w), x, w)
    info = popxl.transforms.autodiff(graph, grads_required=graph.inputs[1:])
    return ops.call(info.graph, dy, inputs_dict=info.inputs_dict(ops.call_with_info(graph, x, w)))


F = torch.nn.functional
ROUNDED = {
    "add": (ops.add, torch.add, (N,), (N,)),
    "broadcast mul": (ops.mul, torch.mul, (128, 1), (64,)),
    "exp": (ops.exp, torch.exp, (N,)),
    "gelu": (ops.geluerf, F.gelu, (N,)),
    "composite": (ops.softplus, F.softplus, (N,)),
    "custom op": (custom_product, torch.mul, (N,), (N,)),
    "sum": (lambda x: ops.sum(x, 1), lambda x: x.sum(1), (N, 5)),
    "softmax": (lambda x: ops.softmax(x, 1), lambda x: x.softmax(1), (128, 64)),
    "layer norm": (ops.layer_norm, lambda x, w, b: F.layer_norm(x, [64], w, b + 0), (128, 64), (64,), (64,)),
    "matmul": (ops.matmul, torch.matmul, (128, 19), (19, 64)),
    "conv": (ops.conv, F.conv2d, (2, 3, 18, 18), (16, 3, 3, 3)),
    "depthwise conv": (
        lambda x, w: ops.conv(x, w, groups=16),
        lambda x, w: F.conv2d(x, w, groups=16),
        (2, 16, 18, 18),
        (16, 1, 3, 3),
    ),
    "transposed conv": (ops.conv_transpose, F.conv_transpose2d, (2, 16, 14, 14), (16, 16, 3, 3)),
    "conv's weight gradient": (
        weight_gradient,
        lambda x, dy: torch.nn.grad.conv2d_weight(x, (32, 32, 3, 3), dy),
        (1, 32, 6, 6),
        (1, 32, 4, 4),
    ),
    "update": (lambda w, g: ops.scaled_add_(w, g, b=-1e-3), lambda w, g: w - 1e-3 * g, (N,), (N,)),
    "accumulate": (
        lambda w, g: ops.var_updates.accumulate_(w, g, 0.01),
        lambda w, g: w + 0.01 * g,
        (N,),
        (N,),
    ),
    "sparse update": (sparse_update, torch.add, (128, 64), (128, 64)),
}


@BACK_ENDS
@pytest.mark.parametrize("name", ROUNDED)
def test_an_op_rounds_its_result_once_and_without_bias(name, options):
    function, oracle, *shapes = ROUNDED[name]
    arrays = [halves(*shape) for shape in shapes]
    if name == "layer norm":
        arrays[2] += 8  # far from zero, where float32's own error would show
    (rounded,) = runs(program(function, *arrays), options=options)
    check_rule(rounded, oracle(*(torch.tensor(array).double() for array in arrays)).numpy())


def test_tiny_updates_add_up_where_rounding_to_nearest_loses_them():
    def train(w):
        def step(w: popxl.TensorByRef):
            w += 1e-4

        ops.repeat(popxl.gir().create_graph(step, w), 200, w)
        return w

    ones, chance = np.ones(N, np.float16), float(np.float16(1e-4)) * 2**10
    (w,) = runs(program(train, ones), device="ipu_model")
    steps = (w.astype(float) - 1) * 2**10  # binomial, if each trip's noise is independent
    assert steps.mean() == pytest.approx(200 * chance, rel=0.01)
    assert steps.var() == pytest.approx(200 * chance * (1 - chance), rel=0.08)
    np.testing.assert_array_equal(runs(program(train, ones, enableStochasticRounding=False)), [ones])


HALFWAY = np.full(N, 1 + 2**-11, np.float32)


@pytest.mark.parametrize("disabled", [(), ("inline",)])
def test_the_noise_is_new_on_every_op_call_branch_and_run(disabled):
    def many(x):
        ir = popxl.gir()
        inner = ir.create_graph(lambda x: (to_half(x), to_half(x)), x)
        outer = ir.create_graph(lambda x: (*ops.call(inner, x), *ops.call(inner, x)), x)
        taken = [ops.conditional(popxl.constant(flag), inner, inner, [x], [x])[0] for flag in (True, False)]
        return [to_half(x), to_half(x), *ops.call(outer, x), *ops.call(outer, x), *taken]

    results = runs(program(many, HALFWAY), 2, popxl.CompilationOptions(disabled=disabled))
    agreements = [np.mean(first == second) for first, second in itertools.combinations(results, 2)]
    assert agreements == pytest.approx([0.5] * (24 * 23 // 2), abs=0.03)


def test_the_noise_comes_from_the_seed_alone():
    def network(x, w):
        return ops.gelu(x @ w) * 0.37 + x

    def watched(x, w):
        ops.host_store(popxl.d2h_stream(x.shape, x.dtype), x)
        return network(x, w)

    arrays, threads = (
        (halves(512, 256, low=-1, high=1), halves(256, 256, low=-0.1, high=0.1)),
        _popxl_engine.thread_count(),
    )
    (expected,) = runs(program(network, *arrays))
    np.testing.assert_array_equal(runs(program(watched, *arrays))[1], expected)
    assert np.mean(runs(program(network, *arrays, stochasticRoundingSeed=1))[0] != expected) > 0.2
    try:
        for count in (1, 3):
            _popxl_engine.set_thread_count(count)
            np.testing.assert_array_equal(runs(program(network, *arrays))[0], expected)
    finally:
        _popxl_engine.set_thread_count(threads)


def test_replicas_with_equal_weights_keep_them_and_round_their_own_values_apart():
    def step(w, x):
        gradient = to_half(x + ops.cast(ops.replication_index(), x.dtype) * 2**-10)
        total = ops.collectives.replicated_all_reduce(gradient)
        return gradient, ops.scaled_add_(w, total, b=-1e-4)

    *_, gradients, weights = runs(program(step, halves(N), HALFWAY, replicas=4), 5)
    np.testing.assert_array_equal(weights, np.broadcast_to(weights[0], weights.shape))
    went_up = gradients > gradients.min(1, keepdims=True)
    assert np.abs(np.corrcoef(went_up) - np.eye(4)).max() < 0.05


def test_random_ops_draw_the_same_numbers():
    def draws(seed):
        return [draw(seed, (N,), dtype=popxl.float16) for draw in (ops.random_uniform, ops.random_normal)]

    seed = popxl.create_seeds(1)
    np.testing.assert_array_equal(
        runs(program(draws, seed)), runs(program(draws, seed, enableStochasticRounding=False))
    )


def training_session(**settings):
    ir = program(lambda w: ops.scaled_add_(w, w, b=-1e-4), np.ones(N, np.float16), **settings)
    return addons.TaskSession([], [], {"w": ir.main_graph.variables[0]}, ir=ir)


@pytest.mark.parametrize("is_older", [False, True])
def test_a_resumed_run_is_bit_identical(tmp_path, is_older):
    with training_session(stochasticRoundingSeed=5) as first:
        for _ in range(3):
            first.run()
        first.ir.options.enableStochasticRounding = False  # too late to change what the session does
        first.save_checkpoint(tmp_path)
        expected = [*first.run().values(), *first.run().values()]
    if is_older:  # it has only the steps
        (tmp_path / "session_info.json").write_text(json.dumps({"steps": 3}))
    with training_session(stochasticRoundingSeed=5 if is_older else 0) as second:
        second.run()
        second.load_checkpoint(tmp_path)
        np.testing.assert_array_equal([*second.run().values(), *second.run().values()], expected)
        assert (second.session_state, second.rounding_state) == ({"steps": 5}, (5, 5))


def test_runs_that_are_given_up_draw_their_noise_again():
    with training_session() as session:
        first = session.run()
        session.weights_from_host()
        np.testing.assert_array_equal(*first.values(), *session.run().values())


OVERFLOWING = {
    "add": lambda x: x + x,
    "in place": lambda x: ops.scaled_add_(ops.identity(x), x),
    "cast": lambda x: to_half(ops.cast(x, popxl.float32) * 2),
    "integer cast": lambda x: to_half(ops.cast(x, popxl.int32) * 2),
    "sum": lambda x: ops.sum(ops.stack([x, x]), 0),
    "matmul": lambda x: ops.stack([x, x], 1) @ popxl.constant([1, 1], x.dtype),
}


@BACK_ENDS
@pytest.mark.parametrize("stochastic", [False, True])
@pytest.mark.parametrize(("mode", "beyond"), [(None, np.inf), ("true", np.nan), ("false", 65504)])
def test_overflow_gives_what_the_mode_says(mode, beyond, stochastic, options):
    x = np.array([60000, -60000, 32752, 3], np.float16)
    settings = {
        "engineOptions": {"debug.nanOverflowMode": mode} if mode else {},
        "enableStochasticRounding": stochastic,
    }

    def everything(x):
        mask = ops.where(ops.greater(x, x), x, popxl.constant(-np.inf, x.dtype))
        return [
            *(function(x) for function in OVERFLOWING.values()),
            ops.max(mask),
            ops.cast(x, popxl.float32) * 1e38,
        ]

    *results, chosen, wide = runs(program(everything, x, **settings), options=options)
    np.testing.assert_array_equal(results, [[beyond, -beyond, 65504, 6]] * len(OVERFLOWING))
    assert (chosen, wide[0]) == (-np.inf, np.inf)  # neither is float16 arithmetic


@BACK_ENDS
@pytest.mark.parametrize("mode", ["true", "false"])
def test_padding_and_nearest_resizing_pass_an_infinity_on(mode, options):
    def moved(x):
        return [ops.interpolate(x, (2,)), *(ops.pad(x, 1, how) for how in ("edge", "reflect", "wrap"))]

    x = np.float16([-np.inf, 1, np.inf])
    found = runs(program(moved, x, engineOptions={"debug.nanOverflowMode": mode}), options=options)
    np.testing.assert_equal(found, [x.repeat(2), *(np.pad(x, 1, how) for how in ("edge", "reflect", "wrap"))])
