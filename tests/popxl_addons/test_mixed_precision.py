"""Master weights, dynamic loss scaling and accumulator dtypes, against PyTorch and exact sums."""

import copy
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

import popxl
import popxl_addons as addons
from popxl import ops
from popxl_addons.optimizers import (
    LAMB,
    SGD,
    Adam,
    AdaMax,
    AdamOptimizerStep,
    AdamW,
    DynamicLossScaling,
    clip_global_norm,
    clip_values,
    reduce_over_replicas,
)
from popxl_addons.trainer import Step, StepPlan, StepSession

rng = np.random.default_rng(0)
START = rng.normal(size=64) * 10.0 ** rng.integers(-7, 2, 64)  # some are subnormal in float16
GRADS = rng.normal(size=(6, 64))
RULES = [partial(SGD, momentum=0.9, dampening=0.1), Adam, AdamW, AdaMax, LAMB]


def updater(make, dtype=popxl.float16, start=START, stochastic=False, grad_dtype=None):
    """A session that steps one weight, and a function that runs it on a gradient."""
    ir = popxl.Ir()
    with ir.main_graph:
        w = popxl.variable(popxl.DeferredData(start.shape, dtype, lambda: start.astype(dtype.as_numpy())))
        stream = popxl.h2d_stream(start.shape, grad_dtype or dtype)
        optimizer = make({"w": w})
        optimizer.step({"w": ops.host_load(stream)})
    ir.options.enableStochasticRounding = stochastic  # after the step is built
    session = addons.TaskSession([stream], [], {"w": w, **optimizer.state.to_dict()}, ir=ir)
    return session, lambda g: session.run({stream: np.asarray(g).astype(stream.dtype.as_numpy())})


def values(session):
    return {key: array.copy() for key, array in session.get_named_tensors_data().to_dict().items()}


@pytest.mark.parametrize(
    ("dtype", "stochastic"), [(popxl.float16, False), (popxl.float16, True), (popxl.bfloat16, False)]
)
@pytest.mark.parametrize("rule", RULES)
def test_a_master_moves_as_a_float32_weight_does(rule, dtype, stochastic):
    narrow, make = dtype.as_numpy(), partial(rule, lr=1e-4, weight_decay=0.1, master_weights=True)
    found = []
    for session, run in (
        updater(make, dtype, stochastic=stochastic),
        updater(make, popxl.float32, START.astype(narrow)),
    ):
        with session:
            for grad in GRADS.astype(narrow):
                run(grad)
        found.append(values(session))
    mixed, wide = found
    np.testing.assert_allclose(mixed["params.w.master"], wide["w"], 1e-6, 1e-10)
    np.testing.assert_array_equal(mixed["w"], mixed["params.w.master"].astype(narrow))
    assert "params.w.master" not in wide


@pytest.mark.parametrize("stochastic", [False, True])
def test_writes_to_the_weight_win_over_its_master(stochastic, tmp_path):
    ones, make = np.ones(64), partial(SGD, lr=1e-4, master_weights=True)
    older, _ = updater(partial(SGD, lr=1e-4), start=5 * ones)
    older.save_checkpoint(tmp_path / "older")
    session, run = updater(make, start=ones, stochastic=stochastic)
    with session:
        run(ones)
        written = np.float16(np.where(np.arange(64) % 2, 1, 1 - 2**-11))  # the master's other neighbour
        session.write_variable_data(session.state.w, written)
        run(ones)
        expected = np.where(written == 1, 1 - 2e-4, 1 - 2**-11 - 1e-4)
        np.testing.assert_allclose(values(session)["params.w.master"], expected, 1e-6)

        session.save_checkpoint(tmp_path / "own")
        session.load_checkpoint(tmp_path / "older", "none")
        run(ones)
        np.testing.assert_allclose(values(session)["params.w.master"], 5 - 1e-4, 1e-6)
        session.load_checkpoint(tmp_path / "own")
        run(ones)
        np.testing.assert_allclose(values(session)["params.w.master"], expected - 1e-4, 1e-6)


def test_the_adam_step_for_one_variable_has_a_master():
    ir = popxl.Ir()
    with ir.main_graph, popxl.in_sequence():
        w, grad = popxl.variable(START, popxl.float16), popxl.constant(GRADS[0], popxl.float32)
        factories, graph = AdamOptimizerStep().create_graph(
            w, grad, lr=1e-4, first_order_dtype=popxl.float32, master_weights=True
        )
        state = factories.init()
        graph.bind(state).call(w, grad)
    expected = torch.tensor(np.float16(START)).float()
    expected.grad, reference = torch.tensor(GRADS[0]).float(), torch.optim.AdamW([expected], 1e-4, eps=1e-5)
    with popxl.Session(ir) as session:
        for _ in range(4):
            session.run()
            reference.step()
    np.testing.assert_allclose(session.get_tensor_data(state.master), expected, 1e-6, 2e-8)
    np.testing.assert_array_equal(
        session.get_tensor_data(w), np.float16(session.get_tensor_data(state.master))
    )


@pytest.mark.parametrize("rule", RULES)
def test_a_step_that_overflowed_changes_only_the_scale(rule):
    make = partial(rule, lr=0.1, weight_decay=0.1, hooks=[clip_values(1)], master_weights=True)
    session, run = updater(partial(make, loss_scaling="dynamic"))
    with session:
        for count, bad in enumerate([np.inf, -np.inf, np.nan], 1):
            before = values(session)
            run(np.where(np.arange(64) == 63, bad, GRADS[0]))
            scaler = {"defaults.loss_scaling": 2**16 / 2**count, "loss_scaler.skipped_steps": count}
            np.testing.assert_equal(values(session), before | scaler | {"loss_scaler.good_steps": 0})
            run(GRADS[0] * 1000)
            assert (values(session)["w"] != before["w"]).any()


def test_the_scale_and_the_weights_follow_grad_scaler(tmp_path):
    settings = {"growth_factor": 4.0, "backoff_factor": 0.25, "growth_interval": 2}
    make = partial(
        AdamW, lr=0.01, loss_scaling=DynamicLossScaling(8, **settings), hooks=[clip_global_norm(7)]
    )
    weight, scaler = nn.Parameter(torch.tensor(START).float()), torch.amp.GradScaler("cpu", 8.0, **settings)
    reference = torch.optim.AdamW([weight], 0.01)
    for half in ([1, 1, 1, np.inf, 1], [1, np.nan, np.inf, np.inf, 1, 1, 1, 1]):
        session, run = updater(make, popxl.float32)
        if addons.has_checkpoint(tmp_path):
            session.load_checkpoint(tmp_path, "error")
        with session:
            for index, factor in enumerate(half):
                grad = GRADS[index % 6] * factor
                run(grad * values(session)["defaults.loss_scaling"])
                reference.zero_grad()
                scaler.scale(weight @ torch.tensor(grad).float()).backward()
                scaler.unscale_(reference)
                nn.utils.clip_grad_norm_([weight], 7)
                scaler.step(reference)
                scaler.update()
                assert values(session)["defaults.loss_scaling"] == scaler.get_scale()
            session.save_checkpoint(tmp_path)
    np.testing.assert_allclose(values(session)["w"], weight.detach(), 1e-5, 1e-6)
    assert values(session)["loss_scaler.skipped_steps"] == 4


@pytest.mark.parametrize(("scale", "grad", "last"), [(2.0**-12, np.nan, 2.0**-14), (2.0**125, 0, 2.0**126)])
def test_the_scale_stays_above_zero_and_finite(scale, grad, last):
    scaling = DynamicLossScaling(scale, growth_interval=1)
    session, run = updater(partial(SGD, lr=0.1, loss_scaling=scaling))
    with session:
        for _ in range(5):
            run(np.full(64, grad))
    assert last <= values(session)["defaults.loss_scaling"] <= 2 * last


@pytest.mark.parametrize("remote", [False, True])
def test_shards_groups_and_ipus_skip_together(remote):
    """One gradient of one replica overflows in the second of three steps."""
    ir, settings = (
        popxl.Ir(replication=4),
        {"lr": 1e-3, "hooks": [reduce_over_replicas(), clip_global_norm(1)]},
    )
    start = {"sharded": np.float16(GRADS[0, :8]), "grouped": np.float16(GRADS[1:3, :8])}
    with ir.main_graph, popxl.in_sequence():
        pairs, stream = ir.replica_grouping(group_size=2), popxl.h2d_stream((2, 8), popxl.float16)
        factories = addons.NamedVariableFactories.from_dict(
            {
                "sharded": addons.VariableFactory([start["sharded"]], shard_over=4),
                "grouped": addons.VariableFactory(start["grouped"], replica_grouping=pairs),
            }
        )
        scaling = DynamicLossScaling(4)
        optimizer = AdamW(factories, master_weights=True, loss_scaling=scaling, **settings)
        loaded = ops.host_load(stream)
        if remote:
            both = addons.NamedVariableFactories(weights=factories, state=optimizer.factories)
            buffers = addons.named_variable_buffers(both, shard_over_dict=False)
            variables, held = both.init_remote(buffers), addons.load_remote(buffers)
            optimizer.step(
                {"sharded": loaded[0], "grouped": loaded[1]}, parameters=held.weights, state=held.state
            )
            addons.store_remote(buffers, held)
            weights, state = variables.weights, variables.state
        else:
            whole, shard = popxl.replica_sharded_variable(start["sharded"])
            weights, state = {"sharded": whole, "grouped": factories.grouped.create_tensor()}, optimizer.state
            grads = {"sharded": loaded[0], "grouped": ops.ipu_copy(loaded[1], 1)}
            optimizer.step(grads, parameters={**weights, "sharded": shard})
    expected = {name: torch.tensor(data).float() for name, data in start.items()}
    reference = torch.optim.AdamW(expected.values(), 1e-3)
    with popxl.Session(ir, "ipu_model") as session:
        for index, scale in enumerate([4, 4, 2]):
            given = np.float16(GRADS[index].reshape(4, 2, 8) * scale)
            given[3, 1, 5] = np.inf if index == 1 else 0
            session.run({stream: given})
            if index != 1:
                unscaled = torch.tensor(given).float() / scale
                expected["sharded"].grad = unscaled[:, 0].mean(0)
                expected["grouped"].grad = unscaled[:, 1].reshape(2, 2, 8).mean(1)
                nn.utils.clip_grad_norm_(expected.values(), 1)
                reference.step()
    for name, value in expected.items():
        master = session.get_tensor_data(state[f"params.{name}.master"])
        np.testing.assert_allclose(master, value, 1e-6, 1e-7)
        np.testing.assert_array_equal(session.get_tensor_data(weights[name]), np.float16(master))


def test_backward_takes_a_scale_that_the_loss_cannot_hold():
    ir = popxl.Ir()
    with ir.main_graph, popxl.in_sequence():
        w = popxl.variable([1, 2], popxl.float16)
        optimizer = SGD({"w": w}, 1.0, loss_scaling=DynamicLossScaling(2**17))
        quarter = ops.ipu_copy(w * 0.25, 1)
        with popxl.ipu(1):
            loss = ops.sum(quarter)
        optimizer.step({"w": addons.backward(loss, w, optimizer.loss_scaling)})
    with popxl.Session(ir) as session:
        for _ in range(4):
            session.run()
    found = [
        session.get_tensor_data(t).tolist() for t in (w, optimizer.loss_scaling, optimizer.skipped_steps)
    ]
    assert found == [[0.5, 1.5], 2**15, 2]


def test_a_step_in_another_graph_needs_its_state_by_reference():
    for by_ref in (True, False):
        ir = popxl.Ir()
        with ir.main_graph, popxl.in_sequence():
            w = popxl.variable([1, 2], popxl.float16)
            optimizer = SGD({"w": w}, 0.5, loss_scaling=DynamicLossScaling(2), master_weights=True)
            with ir.create_empty_graph("update") as graph:
                weight = popxl.graph_input(w.shape, w.dtype, "w", by_ref)
                state = {
                    key: factory.create_input() for key, factory in optimizer.factories.to_dict().items()
                }
                optimizer.step({"w": popxl.constant([2, 2], w.dtype)}, parameters={"w": weight}, state=state)
            ops.call(graph, w, *(optimizer.state[key] for key in state))
        if not by_ref:
            with pytest.raises(popxl.errors.CoreError, match=r"the optimiser step .* is lost"):
                popxl.Session(ir)
            continue
        with popxl.Session(ir) as session:
            session.run()
        assert session.get_tensor_data(w).tolist() == [0.5, 1.5]


class Regression(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.body, self.head = nn.Linear(4, 8), nn.Linear(8, 1)

    def forward(self, x):
        return {"loss": self.head(self.body(x).tanh()).square().mean()}


@pytest.mark.parametrize("settings", [{}, {"accumulation": 3, "replicas": 2, "pipelined": True}])
def test_the_trainer_skips_a_bad_batch_and_keeps_tiny_steps(settings):
    module, count = Regression().half(), settings.get("accumulation", 1) * settings.get("replicas", 1)
    x = torch.randn(6, count, 2, 4).half()
    x[3, -1, 0, 0] = np.nan
    plan = StepPlan(
        loss="loss",
        optimizer=lambda w: SGD(w, 1e-4, 0.9, hooks=[clip_global_norm(0.1)]),
        device_iterations=6,
        master_weights=True,
        loss_scaling="dynamic",
        **settings,
    )
    step = Step(popxl.from_torch(module, (x[0, 0],), ipus={"head": 1}), plan)
    with StepSession(step, "ipu_model") as session:
        session(x)
    reference = copy.deepcopy(module).float()
    optimizer = torch.optim.SGD(reference.parameters(), 1e-4, 0.9)
    for batch in x[[1, 2, 4, 5]]:  # float16 cannot hold the first scale
        optimizer.zero_grad()
        reference(batch.float())["loss"].backward()
        nn.utils.clip_grad_norm_(reference.parameters(), 0.1)
        optimizer.step()
    assert session.get_tensor_data(step.optimizer.skipped_steps) == 2
    assert session.get_tensor_data(step.optimizer.loss_scaling) == 2**14
    for name, value in reference.named_parameters():
        master = session.get_tensor_data(step.optimizer.state[f"params.{name}.master"])
        np.testing.assert_allclose(master, value.detach(), 0, 2e-7)


def test_the_models_numerics_reach_the_trainers_step():
    module, x = nn.Linear(4096, 1, bias=False).half(), torch.full((1, 4096), 2.0**-8).half()
    nn.init.ones_(module.weight)
    model = popxl.from_torch(module, (x,))
    model.graph.ir.options.enableStochasticRounding = True
    plan = StepPlan(loss=model.output_names[0], optimizer=partial(SGD, lr=2.0**-6), device_iterations=4)
    with StepSession(Step(model, plan)) as session:
        session(x.repeat(4, 1))
    assert 1 - session.weights()["weight"].mean(dtype=float) == pytest.approx(4 * 2.0**-14, 0.1)


@pytest.mark.parametrize("sharded", [False, True])
@pytest.mark.parametrize("rule", RULES)
def test_tiny_stochastic_steps_are_unbiased_and_equal_on_replicas(rule, sharded):
    moved, size = {}, 4096
    for dtype in (popxl.float32, popxl.float16):
        ir = popxl.Ir(replication=2)
        ir.options.enableStochasticRounding = True
        with ir.main_graph, popxl.in_sequence():
            start, stream = np.full(size, 1.5), popxl.h2d_stream((size,), dtype)
            w = popxl.replica_sharded_variable(start, dtype)[1] if sharded else popxl.variable(start, dtype)
            optimizer = rule({"w": w}, lr=1e-4, weight_decay=0.01, hooks=[reduce_over_replicas()])
            optimizer.step({"w": ops.host_load(stream)})
            result = addons.host_store(addons.rts.gather_replica_sharded_tensor(w))
        with popxl.Session(ir) as session:
            for _ in range(8):
                found = session.run({stream: np.repeat([[0.5], [1.0]], size, 1).astype(dtype.as_numpy())})
        np.testing.assert_array_equal(*found[result])
        moved[dtype] = 1.5 - np.float64(found[result][0])
    error = moved[popxl.float16] - moved[popxl.float32]
    assert 0 < 4 * error.std() / size**0.5 < 0.1 * moved[popxl.float32].mean()
    assert abs(error.mean()) < 4 * error.std() / size**0.5


class Scale(addons.Module):
    def build(self, x):
        return x * self.add_variable_input("w", lambda: 0.0, popxl.float16)


TERMS = np.float16([2048, 1, 1, 1])  # in float16, 2048 + 1 is 2048


@pytest.mark.parametrize(
    ("dtype", "reduction", "expected"),
    [(None, "sum", 2048), (popxl.float32, "sum", 2051), (popxl.float32, "mean", 512.75)],
)
def test_serialised_accumulators_reach_the_optimiser_unrounded(dtype, reduction, expected):
    ir = popxl.Ir()
    ir.num_host_transfers = 4
    with ir.main_graph, popxl.in_sequence():
        source, ones = (popxl.h2d_stream((), popxl.float16) for _ in range(2))
        factories, graph = Scale().create_graph(source.spec)
        sums, gradient = addons.autodiff_with_accumulation(
            graph, graph.args.tensors, reduction=reduction, accumulator_dtype=dtype
        )
        loads = {graph.graph.inputs[0]: source, gradient.graph.inputs[0]: ones}
        forward, backward = addons.batch_serialise_fwd_and_grad(
            graph, gradient, graph.args, 4, loads, {}, {}, io_mode="compute"
        )
        weights, state = factories.init(), sums.init()
        forward.graph.bind(weights).call(0)
        backward.graph.bind(state).call(0)
        optimizer = SGD(weights, 1.0, master_weights=True)
        optimizer.step(state.accum)
    with popxl.Session(ir) as session:
        session.run({source: TERMS, ones: np.ones(4, np.float16)})
    assert session.get_tensor_data(optimizer.state["params.w.master"]) == pytest.approx(-expected, 1e-6)


@pytest.mark.parametrize("early", [False, True])
def test_backward_adds_up_in_the_accumulator_dtype(early):
    ir = popxl.Ir()
    with ir.main_graph, popxl.in_sequence():
        w, unused = (popxl.variable(1.0, popxl.float16) for _ in range(2))
        losses = [w * float(term) for term in TERMS] + [ops.square(w)]
        if early:
            passes = addons.Backprop([w, unused], accumulator_dtype=popxl.float32)
            for loss in losses:
                passes.early_backward(loss, [])
            grads = passes.backward(allow_unused=True)
        else:
            grads = addons.backward(losses, [w, unused], allow_unused=True, accumulator_dtype=popxl.float32)
        results = [addons.host_store(grad) for grad in grads]
    with popxl.Session(ir) as session:
        found = session.run()
    assert [(found[r].item(), found[r].dtype) for r in results] == [(2053, np.float32), (0, np.float32)]


def stepped(w, **settings):
    SGD(w, 0.1, loss_scaling="dynamic").step(w, **settings)


def test_saturation_hides_overflows_from_a_dynamic_scale():
    ir = popxl.Ir()
    ir.options.engineOptions["debug.nanOverflowMode"] = "false"
    with ir.main_graph, pytest.warns(RuntimeWarning, match="cannot see a float16 overflow"):
        stepped({"w": popxl.variable([1.0], popxl.float16)})


def changed_late(w):
    optimizer = SGD(w, 0.1)
    optimizer.step(w)
    optimizer.set_precision(master_weights=True)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda w: SGD(w, 0.1, loss_scaling="auto"), 'a number, "dynamic" or'),
        (lambda w: SGD(w, 0.1, loss_scaling="dynamic", overrides={"w": {"loss_scaling": 2}}), "no other"),
        (partial(stepped, loss_scaling=2), "no other loss_scaling"),
        (partial(stepped, master_weights=True), "need a master for w"),
        (changed_late, "state is made already"),
        (lambda w: SGD(w, 0.1).skipped_steps, "only an optimiser with"),
        (lambda w: DynamicLossScaling(0), "initial_scale must be from"),
        (lambda w: DynamicLossScaling(1, min_scale=2), "below min_scale"),
        (lambda w: DynamicLossScaling(growth_factor=0.5), "growth_factor must be at least 1"),
        (lambda w: DynamicLossScaling(backoff_factor=1), "backoff_factor must be above 0 and below 1"),
        (lambda w: DynamicLossScaling(growth_interval=0), "growth_interval must be from 1"),
        (lambda w: StepPlan(master_weights=True), "are for training"),
        (
            lambda w: addons.Backprop(w["w"], accumulator_dtype=popxl.int32),
            "accumulator_dtype must be float16",
        ),
    ],
)
def test_refusals(build, message):
    with popxl.Ir().main_graph, pytest.raises((ValueError, TypeError, AttributeError), match=message):
        build({"w": popxl.variable([1.0], popxl.float16)})
