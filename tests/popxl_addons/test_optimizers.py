"""The optimisers follow PyTorch's, step for step. Those that it lacks follow their formulas in NumPy."""

import numpy as np
import pytest
import torch

import popxl
import popxl_addons as addons
from popxl import ops
from popxl_addons import NamedTensors
from popxl_addons.optimizers import (
    LAMB,
    SGD,
    AdaDelta,
    AdaGrad,
    Adam,
    AdaMax,
    AdamOptimizerStep,
    AdamW,
    RMSprop,
    clip_global_norm,
    clip_values,
    l1_decay,
    l2_decay,
    map_gradients,
    reduce_over_replicas,
)
from tests.building import refused

SHAPES = {"body.weight": (4, 6), "body.bias": (6,), "head.weight": (6, 2), "gain": ()}
STEPS = 5

rng = np.random.default_rng(0)
START = {name: rng.normal(size=shape).astype(np.float32) for name, shape in SHAPES.items()}
GRADS = [{n: rng.normal(size=shape).astype(np.float32) for n, shape in SHAPES.items()} for _ in range(STEPS)]


def trained(make, before_step=None, dtype=popxl.float32, scale=1, ipus=(0, 0, 0, 0), step=None):
    """The weights after `make(variables)` has been given GRADS, multiplied by `scale`."""
    ir, streams, grads = popxl.Ir(), {}, {}
    with ir.main_graph:
        variables = NamedTensors.from_dict({n: popxl.variable(a, dtype, n) for n, a in START.items()})
        for (name, shape), ipu in zip(SHAPES.items(), ipus, strict=True):
            streams[name] = popxl.h2d_stream(shape, dtype)
            with popxl.ipu(ipu):
                grads[name] = ops.host_load(streams[name])
        optimizer = make(variables)
        step(optimizer, variables, grads) if step else optimizer.step(grads)
    with popxl.Session(ir, "ipu_model") as session:
        for index, given in enumerate(GRADS):
            if before_step:
                before_step(index, optimizer, session)
            session.run({streams[n]: np.asarray(g * scale, dtype.as_numpy()) for n, g in given.items()})
    return {name: session.get_tensor_data(variables[name]) for name in SHAPES}


def by_torch(make, before_step=None):
    weights = {name: torch.tensor(value, requires_grad=True) for name, value in START.items()}
    optimizer = make(weights)
    for index, given in enumerate(GRADS):
        for name, grad in given.items():
            weights[name].grad = torch.tensor(grad)
        if before_step:
            before_step(index, optimizer, weights)
        optimizer.step()
    return {name: t.detach().numpy() for name, t in weights.items()}


def assert_close(actual, expected, tolerance=2e-5):
    for name in expected:
        np.testing.assert_allclose(actual[name], expected[name], tolerance, tolerance, err_msg=name)


SGD_SETTINGS = ("lr", "momentum", "dampening", "weight_decay", "velocity_scaling", "loss_scaling", "lr_scale")
ADAM_SETTINGS = ("lr", "beta1", "beta2", "eps", "weight_decay", "loss_scaling")
LIKE_TORCH = [
    (SGD, torch.optim.SGD, {}),
    (SGD, torch.optim.SGD, {"dampening": 0.5}),
    (SGD, torch.optim.SGD, {"momentum": 0.9, "weight_decay": 0.1}),
    (SGD, torch.optim.SGD, {"weight_decay": 0.1, "maximize": True}),
    (SGD, torch.optim.SGD, {"momentum": 0.9, "dampening": 0.3}),
    (SGD, torch.optim.SGD, {"momentum": 0.8, "nesterov": True, "weight_decay": 0.1}),
    (Adam, torch.optim.Adam, {}),
    (Adam, torch.optim.Adam, {"weight_decay": 0.3, "eps": 0.1}),
    (AdamW, torch.optim.AdamW, {}),
    (AdaMax, torch.optim.Adamax, {"weight_decay": 0.3}),
]


@pytest.mark.parametrize("in_variables", [False, True])
@pytest.mark.parametrize(("ours", "theirs", "settings"), LIKE_TORCH)
def test_follows_torch(ours, theirs, settings, in_variables):
    tunable = () if not in_variables else SGD_SETTINGS if ours is SGD else ADAM_SETTINGS
    actual = trained(lambda v: ours(v, lr=0.1, tunable=tunable, loss_scaling=64, **settings), scale=64)
    assert_close(actual, by_torch(lambda w: theirs(w.values(), lr=0.1, **settings)))


@pytest.mark.parametrize(("dtype", "tolerance"), [(popxl.float16, 4e-3), (popxl.float64, 2e-5)])
@pytest.mark.parametrize(("ours", "theirs", "settings"), LIKE_TORCH[4:])
def test_other_precisions(ours, theirs, settings, dtype, tolerance):
    hooks = [clip_global_norm(1e6)]  # the squares overflow float16
    actual = trained(
        lambda v: ours(v, lr=0.1, loss_scaling=512, hooks=hooks, **settings), dtype=dtype, scale=512
    )
    assert_close(actual, by_torch(lambda w: theirs(w.values(), lr=0.1, **settings)), tolerance)


ADAPTIVE = [
    (RMSprop, torch.optim.RMSprop, {}),
    (RMSprop, torch.optim.RMSprop, {"alpha": 0.8, "momentum": 0.5, "centered": True, "weight_decay": 0.2}),
    (AdaGrad, torch.optim.Adagrad, {}),
    (AdaGrad, torch.optim.Adagrad, {"lr_decay": 0.3, "initial_accumulator_value": 2.0, "weight_decay": 0.2}),
    (AdaDelta, torch.optim.Adadelta, {}),
    (AdaDelta, torch.optim.Adadelta, {"lr": 0.5, "rho": 0.7, "eps": 0.1, "weight_decay": 0.2}),
]


@pytest.mark.parametrize(("ours", "theirs", "settings"), ADAPTIVE)
def test_adaptive_rules_follow_torch(ours, theirs, settings):
    expected = by_torch(lambda w: theirs(w.values(), **settings))
    assert_close(trained(lambda v: ours(v, tunable=(), **settings)), expected)
    if settings:
        tunable = {"lr", *settings} - {"centered", "initial_accumulator_value"}
        options = {"tunable": tunable, "master_weights": True, "loss_scaling": 512, **settings}
        assert_close(trained(lambda v: ours(v, **options), dtype=popxl.float16, scale=512), expected, 2e-3)


def test_sharded_state_starts_where_whole_state_does():
    ir, start, grad = popxl.Ir(replication=2), START["body.bias"][:5], GRADS[0]["body.bias"][:5]
    with ir.main_graph, popxl.in_sequence():
        variable, shard = popxl.replica_sharded_variable(start)
        optimizer = RMSprop({"w": shard}, 0.1, 0.5, 0.25, momentum=0.5, tf_variant=True)
        optimizer.step({"w": popxl.constant(grad)}, hooks=[reduce_over_replicas()])
    with popxl.Session(ir) as session:
        session.run()
    expected = start - 0.1 * grad / np.sqrt(0.5 + 0.5 * grad**2 + 0.25)
    np.testing.assert_allclose(session.get_tensor_data(variable), expected, 1e-5)


@pytest.mark.parametrize("independent", [False, True])
def test_norms_of_groups_whose_transpose_has_no_stride(independent):
    ir, start = popxl.Ir(replication=8), START["body.weight"]
    with ir.main_graph, popxl.in_sequence():
        w = popxl.variable(start, replica_grouping=ir.replica_grouping(2, 2))
        SGD({"w": w}, 1.0, hooks=[clip_global_norm(0.5)], independent_groups=independent).step({"w": w * 2})
    with popxl.Session(ir) as session:
        session.run()
    norm = np.linalg.norm(start, axis=1 if independent else None, keepdims=True)
    np.testing.assert_allclose(session.get_tensor_data(w), start - 0.5 * start / norm, 1e-5)


def test_a_fixed_scale_must_fit_the_loss(ir):
    w = popxl.variable(1.0, popxl.float16)
    with refused(popxl.errors.CoreError, "65536 is inf"):
        addons.backward(w * 0.5, w, grads=65536)


def test_settings_that_would_have_no_effect_are_refused(ir):
    weights = {"w": popxl.variable(1.0)}
    with refused(ValueError, "cannot vary"):
        AdaGrad(weights, tunable=["initial_accumulator_value"])
    with refused(ValueError, "use_momentum is False"):
        RMSprop(weights, momentum=0.5, use_momentum=False)
    with refused(ValueError, "only a StepPlan"):
        SGD(weights, 0.1, loss_scaling=addons.optimizers.AutomaticLossScaling()).step(weights)


def by_formula(rule):
    """The weights after `w = rule(w, g, state, step)`, for each parameter on its own."""
    weights = {}
    for name, w in START.items():
        state = {"m": 0.0, "v": 0.0}
        for index, grads in enumerate(GRADS):
            w = rule(np.float64(w), np.float64(grads[name]), state, index + 1)
        weights[name] = w
    return weights


@pytest.mark.parametrize("momentum", [0, 0.7])
def test_dampening_from_the_first_step_with_a_scaled_velocity(momentum):
    def rule(w, g, state, step):
        state["v"] = momentum * state["v"] + 0.6 * 128 * (g + 0.2 * w)
        return w - 0.1 / 128 * state["v"]

    actual = trained(lambda v: SGD(v, 0.1, momentum, 0.4, 0.2, always_dampen=True, velocity_scaling=128))
    assert_close(actual, by_formula(rule))


@pytest.mark.parametrize("corrected", [True, False])
@pytest.mark.parametrize(("kind", "cap"), [(LAMB, np.inf), (LAMB, 2.0), (LAMB, 0), (AdamW, 0), (AdaMax, 0)])
def test_moment_rules(kind, cap, corrected):
    def rule(w, g, state, step):
        state["m"] = 0.8 * state["m"] + 0.2 * g
        m = state["m"] / (1 - corrected * 0.8**step)
        if kind is AdaMax:
            spread = state["v"] = np.maximum(0.9 * state["v"], abs(g))
        else:
            state["v"] = 0.9 * state["v"] + 0.1 * g * g
            spread = np.sqrt(state["v"] / (1 - corrected * 0.9**step))
        u = m / (spread + 0.01) + 0.3 * w
        return w - 0.1 * u * (min(np.linalg.norm(w), cap) / np.linalg.norm(u) if cap else 1)

    options = {"bias_correction": corrected, "decoupled_weight_decay": True}
    options |= {"max_weight_norm": cap} if kind is LAMB else {}
    assert_close(trained(lambda v: kind(v, 0.1, 0.8, 0.9, 0.01, 0.3, **options)), by_formula(rule))


def test_overrides_and_a_schedule_from_the_host():
    overrides = {
        (lambda name, shape: len(shape) < 2): {"weight_decay": 0},
        "head.*": {"lr": 0.5, "beta1": 0.5},
        "gain": {"lr_scale": 0.25},
    }

    def schedule(index, optimizer, session):
        optimizer.set(session, lr=0.1 / (index + 1))
        if index == 3:
            optimizer.set(session, "head.*", lr=0.01)

    def groups(w):
        return [
            {"params": [w["body.weight"]]},
            {"params": [w["body.bias"]], "weight_decay": 0},
            {"params": [w["head.weight"]], "betas": (0.5, 0.999)},
            {"params": [w["gain"]], "weight_decay": 0},
        ]

    def torch_schedule(index, optimizer, _):
        lr = 0.1 / (index + 1)
        for group, rate in zip(
            optimizer.param_groups, (lr, lr, 0.5 if index < 3 else 0.01, lr / 4), strict=True
        ):
            group["lr"] = rate

    actual = trained(lambda v: AdamW(v, weight_decay=0.2, overrides=overrides), schedule, ipus=(1, 0, 2, 1))
    assert_close(actual, by_torch(lambda w: torch.optim.AdamW(groups(w), weight_decay=0.2), torch_schedule))


@pytest.mark.parametrize("ipus", [(0, 0, 0, 0), (2, 0, 1, 2)])
@pytest.mark.parametrize("max_norm", [0.5, 100])
def test_hooks_run_in_order_on_unscaled_gradients(max_norm, ipus):
    hooks = [
        clip_values(1.0),
        l2_decay(0.2, only="*.weight"),
        l1_decay(0.1, only=("gain", "*bias")),
        clip_global_norm(max_norm),
        clip_global_norm(0.3, only="body.*"),
        map_gradients(lambda p: p.grad * 3, only="gain"),
    ]

    @torch.no_grad()
    def torch_hooks(index, optimizer, weights):
        torch.nn.utils.clip_grad_value_(weights.values(), 1.0)
        for name, w in weights.items():
            w.grad += 0.2 * w if name.endswith("weight") else 0.1 * w.sign()
        torch.nn.utils.clip_grad_norm_(weights.values(), max_norm)
        torch.nn.utils.clip_grad_norm_([weights["body.weight"], weights["body.bias"]], 0.3)
        weights["gain"].grad *= 3

    actual = trained(
        lambda v: SGD(v, 0.5, hooks=hooks, loss_scaling=8, tunable=("lr", "loss_scaling")), scale=8, ipus=ipus
    )
    assert_close(actual, by_torch(lambda w: torch.optim.SGD(w.values(), 0.5), torch_hooks))


def test_a_step_inside_a_module_with_a_rate_from_a_tensor():
    class Update(addons.Module):
        def build(self, optimizer, lr, *tensors: popxl.TensorByRef):
            weights, grads = (dict(zip(SHAPES, half, strict=True)) for half in (tensors[:4], tensors[4:]))
            state = self.add_variable_inputs("optimizer", optimizer.factories)
            optimizer.step(grads, parameters=weights, state=state, lr=lr)

    def step(optimizer, variables, grads):
        lr, tensors = popxl.constant([0.25], popxl.float16), [*map(variables.get, SHAPES), *grads.values()]
        factories, graph = Update().create_graph(optimizer, lr, *tensors)
        graph.bind(factories.init()).call(lr, *tensors)

    assert_close(trained(AdamW, step=step), by_torch(lambda w: torch.optim.AdamW(w.values(), 0.25)))


def test_a_step_on_weights_and_state_in_remote_memory(ir):
    factories = addons.NamedVariableFactories(w=addons.VariableFactory(lambda: START["body.weight"]))
    optimizer = AdamW(factories, lr=1)
    recipes = addons.NamedVariableFactories(model=factories, optimizer=optimizer.factories)
    buffers = addons.named_variable_buffers(recipes)
    variables = recipes.init_remote(buffers)
    optimizer.state = variables.optimizer
    with popxl.in_sequence():
        _, source, grad = addons.host_load(START["body.weight"], popxl.float32, "grad")
        loaded = addons.load_remote(buffers)
        optimizer.step({"w": grad}, parameters=loaded.model, state=loaded.optimizer)
        addons.store_remote(buffers, loaded)
    with popxl.Session(ir) as session:
        optimizer.set(session, lr=0.25)
        for grads in GRADS:
            session.run({source: grads["body.weight"]})
    expected = by_torch(lambda w: torch.optim.AdamW(w.values(), 0.25))["body.weight"]
    np.testing.assert_allclose(session.get_tensor_data(variables.model.w), expected, atol=2e-5)


def test_norms_span_the_shards_of_a_whole_parameter_in_a_sharded_buffer():
    start, ir = START["body.weight"], popxl.Ir(replication=2)
    with ir.main_graph, popxl.in_sequence():
        factories = addons.NamedVariableFactories(w=addons.VariableFactory([start]))
        optimizer = SGD(factories, 0.5, tunable=(), hooks=[reduce_over_replicas(), clip_global_norm(1.0)])
        buffers = addons.named_variable_buffers(factories)
        variables, shards = factories.init_remote(buffers), addons.load_remote(buffers)
        optimizer.step({"w": popxl.constant(GRADS[0]["body.weight"])}, parameters=shards)
        addons.store_remote(buffers, shards)
    with popxl.Session(ir) as session:
        session.run()
    direction = GRADS[0]["body.weight"] / np.linalg.norm(GRADS[0]["body.weight"])
    np.testing.assert_allclose(session.get_tensor_data(variables.w), start - 0.5 * direction, atol=1e-6)


@pytest.mark.parametrize("sharded", [False, True])
def test_a_sharded_factory_takes_its_shard_or_the_whole_as_a_stand_in(sharded):
    ir, zeros = popxl.Ir(replication=4), np.zeros(2, np.float32)
    with ir.main_graph, popxl.in_sequence():
        if sharded:
            variable, weight = popxl.replica_sharded_variable(zeros, shard_over=2)
        else:
            variable = weight = popxl.variable(zeros)
        factory = addons.VariableFactory([zeros], shard_over=2)
        optimizer = SGD({"w": factory}, 1.0, hooks=[reduce_over_replicas(), clip_global_norm(1.0)])
        optimizer.step({"w": popxl.constant([3.0, 4.0])}, parameters={"w": weight})
        held = addons.host_store(weight)
    with popxl.Session(ir) as session:
        np.testing.assert_allclose(session.run()[held].reshape(-1, 2) - [-0.6, -0.8], 0, atol=1e-6)
    np.testing.assert_allclose(session.get_tensor_data(variable), [-0.6, -0.8], atol=1e-6)


@pytest.mark.parametrize("remote", [False, True])
@pytest.mark.parametrize("shards", [2, 4])
def test_a_shard_whose_length_fits_several_counts(remote, shards):
    ir, zeros = popxl.Ir(replication=4), np.zeros(2, np.float32)
    with ir.main_graph, popxl.in_sequence():
        if remote:
            buffer = popxl.replica_sharded_buffer((2,), popxl.float32, shard_over=shards)
            variable = popxl.remote_replica_sharded_variable(zeros, buffer)
            shard = ops.remote_load(buffer, 0)
        else:
            variable, shard = popxl.replica_sharded_variable(zeros, shard_over=shards)
        optimizer = SGD({"w": shard}, 1.0, hooks=[reduce_over_replicas(), clip_global_norm(1.0)])
        optimizer.step({"w": popxl.constant([3.0, 4.0])})
        if remote:
            ops.remote_store(buffer, 0, shard)
        held = addons.host_store(shard)
    with popxl.Session(ir) as session:
        on_replicas = session.run()[held].ravel()
    np.testing.assert_allclose(on_replicas, np.resize([-0.6, -0.8, 0, 0][:shards], 4), atol=1e-6)
    np.testing.assert_allclose(session.get_tensor_data(variable), [-0.6, -0.8], atol=1e-6)


def test_a_shard_whose_count_is_unknown_is_refused():
    with popxl.Ir(replication=4).main_graph as main:
        _, shard = popxl.replica_sharded_variable(np.zeros(2, np.float32), shard_over=2)
        with pytest.raises(ValueError, match=r"one of 2 or 4 shards.*shard_over"):
            main.ir.create_graph(lambda w: SGD({"w": w}, 1.0), shard)


@pytest.mark.parametrize("as_tensors", [False, True])
@pytest.mark.parametrize(("moment", "tolerance"), [(popxl.float32, 2e-5), (popxl.float16, 1e-3)])
def test_adam_step_for_one_variable(moment, tolerance, as_tensors):
    settings = {"lr": 0.1, "beta1": 0.8, "beta2": 0.9, "eps": 0.01, "weight_decay": 0.2, "loss_scaling": 4.0}

    def step(_, variables, grads):
        squares = [addons.ops.grad_reduce_square_add.grad_reduce_square_add(g, 4) for g in grads.values()]
        given = {key: popxl.constant(value) if as_tensors else value for key, value in settings.items()}
        given |= {"global_norm": ops.sqrt(sum(squares[1:], squares[0])), "global_norm_max": 6.5}
        tensors = [value for value in given.values() if isinstance(value, popxl.Tensor)]
        for name, grad in grads.items():
            factories, graph = AdamOptimizerStep().create_graph(
                variables[name], grad, first_order_dtype=moment, **given
            )
            assert factories.keys() == ["first_order", "second_order", "step"]
            graph.bind(factories.init(name)).call(variables[name], grad, *tensors)

    expected = by_torch(
        lambda w: torch.optim.AdamW(w.values(), 0.1, (0.8, 0.9), 0.01, 0.2),
        lambda index, optimizer, w: torch.nn.utils.clip_grad_norm_(w.values(), 6.5),
    )
    assert_close(trained(lambda v: None, scale=4, step=step), expected, tolerance)


@pytest.mark.parametrize(("groups", "shards"), [(1, 1), (1, 4), (1, 2), (2, 1), (2, 2)])
def test_norms_span_shards_and_groups(groups, shards):
    """Four replicas, whose gradients average to GRADS, hold the matrices cut by column and then into shards."""

    def make(parameters, hooks=(), **options):
        return LAMB(parameters, 0.1, eps=0.1, hooks=[*hooks, clip_global_norm(2.0)], **options)

    def cut(array):
        return np.stack(np.split(array, groups, 1)) if array.ndim == 2 and groups > 1 else array

    ir, variables, weights, streams = popxl.Ir(replication=4), {}, {}, {}
    groupings = {name: ir.replica_grouping(stride=groups) for name in SHAPES if name.endswith("weight")}
    with ir.main_graph:
        for name, value in START.items():
            if name in groupings and shards > 1:
                variables[name], weights[name] = popxl.replica_sharded_variable(
                    cut(value), replica_grouping=groupings[name], shard_over=shards
                )
            else:
                variables[name] = weights[name] = popxl.variable(
                    cut(value), replica_grouping=groupings.get(name)
                )
            streams[name] = popxl.h2d_stream(variables[name].shape, popxl.float32)
        optimizer = make(weights, [reduce_over_replicas("mean")], replica_groupings=groupings)
        optimizer.step({name: ops.host_load(stream) for name, stream in streams.items()})

    def spread(grad):
        parts = cut(grad) if cut(grad) is not grad else [grad]
        return np.stack([parts[r % len(parts)] + (r // 2 - 0.5) for r in range(4)]).astype(np.float32)

    with popxl.Session(ir) as session:
        for grads in GRADS:
            session.run({streams[name]: spread(grad) for name, grad in grads.items()})
    expected = {name: cut(value) for name, value in trained(make).items()}
    assert_close({name: session.get_tensor_data(v) for name, v in variables.items()}, expected)
    moment = optimizer.state.params.body.weight.first_order
    assert session.get_tensor_data(moment).shape == expected["body.weight"].shape


@pytest.mark.parametrize(
    ("error", "message", "options"),
    [
        (ValueError, "lr must be finite", {"lr": float("nan")}),
        (ValueError, "beta2 must be at least 0 and below 1", {"beta2": 1}),
        (TypeError, "eps must be a number", {"eps": "1e-8"}),
        (ValueError, "'bais' matches no parameter", {"overrides": {"bais": {"lr": 0}}}),
        (ValueError, "has no 'momentum'", {"overrides": {"w": {"momentum": 0}}}),
        (ValueError, "bias_correction cannot be tunable", {"tunable": ["bias_correction"]}),
        (TypeError, "must be float16", {"first_order_dtype": popxl.int32}),
    ],
)
def test_bad_settings(ir, error, message, options):
    with refused(error, message):
        AdamW({"w": popxl.variable([1.0])}, **options)


def test_bad_steps(ir):
    w = popxl.variable([1.0, 2.0])
    optimizer, grad = SGD({"w": w}, 0.1), popxl.constant([1.0, 1.0])
    with refused(ValueError, "`grads` lacks w. It has accum.w"):
        optimizer.step({"accum.w": grad})
    with refused(ValueError, r"its gradient has \(1,\)"):
        optimizer.step({"w": popxl.constant([1.0])})
    with refused(ValueError, "need a velocity"):
        optimizer.step({"w": grad}, momentum=0.9)
    with refused(ValueError, "not in the current graph"):
        ir.create_graph(lambda g: optimizer.step({"w": g}), grad)
    with refused(TypeError, "must assign"):
        SGD({"w": w}, 0.1, hooks=[lambda parameters: [p.grad for p in parameters]]).step({"w": grad})
    with refused(ValueError, "Nesterov"):
        SGD({"w": w}, 0.1, 0.9, 0.1, nesterov=True)


def test_a_refused_change_changes_nothing(ir):
    w = popxl.variable(1.0)
    optimizer = SGD({"w": w}, 0.5)
    optimizer.step({"w": popxl.constant(1.0)})
    with popxl.Session(ir) as session:
        with refused(ValueError, "list it in `tunable`"):
            optimizer.set(session, lr=0.1, momentum=0.9)
        with refused(ValueError, "follows the default lr"):
            optimizer.set(session, "w", lr=0.1)
        with refused(ValueError, "not negative"):
            optimizer.set(session, lr=-1)
        session.run()
    assert session.get_tensor_data(w) == 0.5


@pytest.mark.parametrize("legacy", [False, True])
@pytest.mark.parametrize("kept", [None, "by reference", "returned", "stored", "at the site"])
def test_an_update_to_a_by_value_input_is_refused_only_if_it_is_lost(ordered_ir, legacy, kept):
    w, sink = popxl.variable([1.0, 2.0]), popxl.d2h_stream((2,), popxl.float32)
    with ordered_ir.create_empty_graph() as graph:
        inner = popxl.graph_input((2,), popxl.float32, "inner", by_ref=kept == "by reference")
        if legacy:
            factories, step = AdamOptimizerStep().create_graph(inner, inner, lr=0.5, weight_decay=0.0)
            step.bind(factories.init_zero()).call(inner, inner * 1)
        else:
            SGD({"w": w}, 0.5, tunable=()).step({"w": ops.sign(inner)}, parameters={"w": inner})
        kept == "returned" and popxl.graph_output(inner)
        kept == "stored" and ops.host_store(sink, inner)
    site = ops.call_with_info(graph, w)
    kept == "at the site" and site.set_parent_input_modified(w)
    if kept is None:
        with pytest.raises(
            popxl.errors.CoreError, match=r"test_optimizers.py:\d+ is lost.*inner.*TensorByRef"
        ):
            popxl.Session(ordered_ir)
        return
    kept != "stored" and ops.host_store(sink, site.outputs[0] if site.outputs else w)
    with popxl.Session(ordered_ir) as session:
        np.testing.assert_allclose(session.run()[sink], [0.5, 1.5], atol=1e-3)
