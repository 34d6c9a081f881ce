"""Optimisers whose state is off the chip: the estimate changes, and the results do not."""

from functools import partial

import numpy as np
import pytest
import torch

import popxl
import popxl_addons as addons
from popxl import ops
from popxl_addons import optimizers
from popxl_addons.optimizers import LAMB, SGD, AdamW, Location, clip_global_norm, reduce_over_replicas

# With chunks of 16: whole chunks, a shorter last one, shards that need padding, and small ones. Two IPUs hold them.
SHAPES = {"a": ((8, 8), 0), "b": ((6, 7), 1), "c": ((37,), 1), "d": ((3,), 0), "e": ((), 1)}
STEPS = 3


def start(shape):
    return np.random.default_rng(0).normal(size=shape)


def gradients(shape, replicas):
    return np.random.default_rng(1).normal(size=(STEPS, replicas, *shape))


class Training:
    """Steps on gradients from the host. The second has an infinity if the loss scale is dynamic."""

    def __init__(self, kind, shapes=SHAPES, replicas=1, dtype=popxl.float32, **options):
        self.ir, self.data, weights, grads = popxl.Ir(replicas), {}, {}, {}
        with self.ir.main_graph, popxl.in_sequence():
            for name, (shape, ipu) in shapes.items():
                weights[name] = popxl.variable(start(shape), dtype, name)
                stream = popxl.h2d_stream(shape, dtype)
                self.data[stream] = gradients(shape, replicas).astype(dtype.as_numpy())
                with popxl.ipu(ipu):
                    grads[name] = ops.host_load(stream)
            if "loss_scaling" in options:
                next(iter(self.data.values()))[1, -1, -1] = np.inf
            optimizer = kind(weights, chunk_elements=16, **options)
            optimizer.step(grads)
        self.state = addons.NamedTensors(weights=addons.NamedTensors(**weights), optimizer=optimizer.state)

    def run(self, steps=range(STEPS), load=None, save=None):
        with addons.TaskSession({}, [], self.state, ir=self.ir) as session:
            if load:
                session.load_checkpoint(load)
            for step in steps:
                is_single = self.ir.replication_factor == 1
                session.run({s: data[step, 0] if is_single else data[step] for s, data in self.data.items()})
            if save:
                session.save_checkpoint(save)
            return {key: session.get_tensor_data(t).copy() for key, t in self.state.to_dict().items()}


def assert_same(found, expected, tolerance=0):
    assert found.keys() == expected.keys()
    for key, value in expected.items():
        np.testing.assert_allclose(found[key], value, tolerance, tolerance / 10, err_msg=key, strict=True)


@pytest.mark.parametrize(
    "kind",
    [
        partial(SGD, lr=0.1, momentum=0.9, dampening=0.5, hooks=[optimizers.l1_decay(0.1)]),
        partial(optimizers.AdaMax, lr=0.1, master_weights=True, dtype=popxl.float16),
        partial(optimizers.AdaGrad, lr_decay=0.5, initial_accumulator_value=0.1, momentum=0.5),
    ],
)
def test_chunks_change_no_bit(kind):
    options = {"shapes": {name: SHAPES[name] for name in "cd"}, **kind.keywords}
    assert_same(Training(kind.func, offload="remote", **options).run(), Training(kind.func, **options).run())


def test_sharded_state_follows_torch():
    hooks = [reduce_over_replicas(), clip_global_norm(2.0)]
    found = Training(AdamW, replicas=2, lr=0.1, hooks=hooks, offload="sharded").run()
    weights = {name: torch.tensor(start(shape)) for name, (shape, _) in SHAPES.items()}
    reference = torch.optim.AdamW(weights.values(), lr=0.1)
    for step in range(STEPS):
        for w in weights.values():
            w.grad = torch.tensor(gradients(w.shape, 2)[step].mean(0))
        torch.nn.utils.clip_grad_norm_(weights.values(), 2.0)
        reference.step()
    for name, w in weights.items():
        np.testing.assert_allclose(found[f"weights.{name}"], w, atol=1e-5)
        moment = found[f"optimizer.params.{name}.first_order"]
        np.testing.assert_allclose(moment, reference.state[w]["exp_avg"], atol=1e-6)


@pytest.mark.parametrize("offload", ["remote", Location(off_chip=True, sharded=True, shard_over=2)])
def test_mixed_precision_lamb_resumes_under_the_other_setting(offload, tmp_path):
    options = {
        "shapes": {name: SHAPES[name] for name in "bd"},
        "replicas": 4,
        "dtype": popxl.float16,
        "lr": 0.1,
        "master_weights": True,
        "loss_scaling": optimizers.DynamicLossScaling(initial_scale=2),
        "hooks": [reduce_over_replicas(), optimizers.l2_decay(0.1), clip_global_norm(1.0)],
    }
    plain, moved = partial(Training, LAMB, **options), partial(Training, LAMB, offload=offload, **options)
    first = moved().run([0], save=tmp_path / "moved")
    assert_same(first, plain().run([0], save=tmp_path / "plain"), 1e-5)
    last = moved().run([1, 2], load=tmp_path / "plain")
    assert_same(last, plain().run([1, 2], load=tmp_path / "moved"), 1e-5)
    assert (last["optimizer.loss_scaler.skipped_steps"], last["optimizer.params.b.step"]) == (1, 2)


def estimate(shapes, kind=AdamW, ipus=1, replicas=1, **options):
    """Of a step on float16 weights and gradients of these shapes on each IPU."""
    ir, weights, grads = popxl.Ir(replicas), {}, {}
    with ir.main_graph, popxl.in_sequence():
        for index, shape in enumerate(shapes * ipus):
            with popxl.ipu(index // len(shapes)):
                weights[f"w{index}"] = popxl.variable(popxl.DeferredData(shape, popxl.float16, list))
                grads[f"w{index}"] = ops.init(shape, popxl.float16)
        kind(weights, **options).step(grads)
    return popxl.estimate(ir), sum(op.is_a(ops.remote_load) for graph in ir.graphs for op in graph.ops)


@pytest.mark.parametrize(("offload", "copies"), [("remote", 2), ("sharded", 2.25)])
def test_a_large_parameter_needs_no_float32_gradient_and_no_more_code(offload, copies):
    hooks = [reduce_over_replicas(), optimizers.clip_values(1.0), clip_global_norm(1.0)]
    options = {"hooks": hooks, "master_weights": True, "loss_scaling": "dynamic", "offload": offload}
    profile, loads = estimate([(32000, 2048)], LAMB, replicas=8, **options)
    ipu = profile.ipus[0]
    assert ipu.peak_bytes - ipu.code_bytes < (copies + 0.35) * 2 * 32000 * 2048
    assert loads == 6  # three slots, in the loop for the norms and in that for the update


def test_exchanges_merge_and_ipus_work_at_once():
    def waiting(shapes, **options):
        return estimate(shapes, offload="remote", **options)[0].ipus[0].sync_cycles

    assert waiting([(8,)] * 12) < 0.3 * waiting([(8,)] * 12, chunk_elements=8)
    one, three = (estimate([(8,), (4096, 1024)], ipus=ipus, offload="remote")[0].cycles for ipus in (1, 3))
    assert three < 1.05 * one


def test_a_rule_that_is_not_elementwise_gets_whole_parameters():
    class Centred(optimizers.Optimizer):
        def __init__(self, parameters, **options):
            super().__init__(parameters, {"lr": 0.1}, **options)

        def slots(self, settings, varying):
            return {"total": popxl.float32}

        def update(self, parameter, state, settings):
            total = ops.add_(state["total"], parameter.grad)
            ops.scaled_add_(parameter.weight, total - ops.mean(total, 0), b=-settings["lr"])

    shapes = {"a": SHAPES["a"]}
    assert_same(Training(Centred, shapes, offload="remote").run(), Training(Centred, shapes).run())


def test_bad_offloads(ir):
    weights = {"w": popxl.variable(np.ones(4))}
    for error, options in (
        (ValueError, {"offload": "host"}),
        (TypeError, {"offload": True}),
        (ValueError, {"chunk_elements": 0}),
    ):
        with pytest.raises(error, match=f"{next(iter(options))} must be"):
            AdamW(weights, **options)
    optimizer = AdamW(weights, offload="remote")
    with pytest.raises(ValueError, match="first_order is offloaded"):
        optimizer.step(weights, state=optimizer.factories.init_zero())
    with pytest.raises(ValueError, match="in place already"):
        optimizer.set_offload("sharded")
