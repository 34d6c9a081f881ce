"""What each IPU's memory is for, however the program is written."""

import re

import numpy as np
import pytest

import popxl
import popxl_addons as addons
from popxl import editing, ops
from popxl.ops import var_updates
from popxl_addons.optimizers import AdamW
from popxl_addons.trainer import Location, Locations, Step, StepPlan
from tests.model.programs import estimate, load, never, weight
from tests.popxl_addons.test_trainer_locations import layers

N = 256
HALF, SINGLE = 2 * N * N, 4 * N * N  # the bytes of a square in float16 and float32


def held(profile, ipu=0, least=HALF):
    """The bytes of the large tensors by role."""
    found = {}
    for t in profile.ipus[ipu].live_at_peak:
        if t.nbytes >= least and t.spec:
            found[t.role] = found.get(t.role, 0) + t.nbytes
    assert sum(profile.ipus[ipu].memory_by_role.values()) == profile.ipus[ipu].peak_bytes
    return found


def stored(profile):
    return {t.name: t.role for ipu in profile.ipus for t in ipu.live_at_peak if t.kind == "variable"}


def layer(x, w, b):
    return ops.tanh(x @ w + b)


def test_names_do_not_decide_the_roles_of_an_addons_program():
    def build():
        w, b, x = weight(N, N, name="stash"), weight(N, name="Accum___b"), load(8, N)
        forward = addons.GraphWithNamedArgs(popxl.gir().create_graph(layer, x, w, b))
        factories, backward = addons.autodiff_with_accumulation(
            forward, forward.graph.inputs[1:], reduction="sum"
        )
        totals = factories.init("weight")
        site = forward.call_with_info(x, w, b)
        backward.bind(totals).call(x, args=backward.grad_graph_info.inputs_dict(site))
        AdamW(addons.NamedTensors(w=w, b=b)).step(totals.accum)

    roles = stored(estimate(build))
    assert roles.pop("stash") == roles.pop("Accum___b") == "weights"
    assert roles.pop("weight.accum.w") == roles.pop("weight.accum.b") == "gradients"
    assert len(roles) >= 4 and set(roles.values()) == {"optimiser state"}


def adam(w: popxl.TensorByRef, g, m: popxl.TensorByRef):
    var_updates.accumulate_moving_average_square_(m, g, 0.9)
    ops.scaled_add_(w, var_updates.adam_updater(g, m, weight=w, weight_decay=0.1), b=-0.1)


def momentum(w: popxl.TensorByRef, g, m: popxl.TensorByRef):
    var_updates.accumulate_(var_updates.accumulator_scale_(m, 0.9), g)
    ops.scaled_add_(w, m, b=-0.1)


def plain_ops(w: popxl.TensorByRef, g, m: popxl.TensorByRef):
    new = m * 0.9 + g + w * 0.01
    var_updates.copy_var_update_(m, new)
    var_updates.copy_var_update_(w, w - new * 0.1)


@pytest.mark.parametrize("rule", [adam, momentum, plain_ops])
@pytest.mark.parametrize("accumulates", [False, True])
def test_an_optimiser_that_is_written_by_hand_is_recognised(rule, accumulates):
    def build():
        weights = {"w": weight(N, N, name="w"), "b": weight(N, name="b")}
        grads = addons.backward(ops.sum(layer(load(8, N), **weights)), list(weights.values()))
        for (name, w), g in zip(weights.items(), grads, strict=True):
            if accumulates:
                g = var_updates.accumulate_(weight(*w.shape, name=f"{name}1"), g)
            m = weight(*w.shape, name=f"{name}2")
            ops.call(popxl.gir().create_graph(rule, w, g, m), w, g, m)

    expected = {"": "weights", "2": "optimiser state"} | ({"1": "gradients"} if accumulates else {})
    assert stored(estimate(build)) == {name + end: role for name in "wb" for end, role in expected.items()}


def test_a_role_follows_a_remote_buffer_and_a_graph_that_several_roles_share():
    def build():
        buffers = [popxl.remote_buffer((N, N), popxl.float16) for _ in range(3)]
        data = np.zeros((N, N), np.float16)
        popxl.remote_variable(data, buffers[0], 0)
        editing.set_role(popxl.remote_variable(data, buffers[1], 0), "optimiser state")
        loaded = [ops.remote_load(buffer, 0) for buffer in buffers]
        move = popxl.gir().create_graph(lambda t: t.copy_to_ipu(1, 0), loaded[0])
        moved = [ops.call(move, t)[0] for t in loaded]
        with popxl.ipu(1):
            addons.host_store(ops.sum(moved[0] @ moved[1]) + sum(map(ops.sum, moved)))

    found = held(estimate(build), 1)
    assert found["weights"] == found["optimiser state"] == HALF and found["temporaries"] >= HALF


def test_a_stash_has_the_name_and_the_line_of_its_activation():
    def first(x, w):
        with popxl.name_scope("hidden"):
            return ops.tanh(x @ w)

    def build():
        w = weight(N, N)
        with addons.pipelined_execution(8) as pipeline:
            with pipeline.stage(0):
                x = load(N, N)
                site = ops.call_with_info(popxl.gir().create_graph(first, x, w), x, w)
            with pipeline.stage(3):
                addons.host_store(pipeline.stash_and_restore_tensor(site.outputs[0]))

    profile = estimate(build)
    (stash,) = (t for t in profile.ipus[0].memory_by_line if t.role == "stashes")
    assert re.fullmatch(r"stash of hidden/tanh:\d+", stash.name) and stash.nbytes == 4 * HALF
    assert profile.quotes[stash.source] == "return ops.tanh(x @ w)"


def test_a_stash_has_the_name_that_was_given_even_if_it_was_taken():
    def build():
        source = popxl.h2d_stream((N, N), popxl.float16, "tokens")
        with addons.pipelined_execution(8) as pipeline:
            with pipeline.stage(0):
                x = [ops.host_load(source, "tokens") for _ in range(2)][1]
            with pipeline.stage(3):
                addons.host_store(x)

    assert [t.name for t in estimate(build).ipus[0].live_at_peak if t.role == "stashes"] == [
        "stash of tokens"
    ]


def test_the_gradient_of_a_loop_stashes_its_carried_values():
    def build():
        x, w = load(N, N), weight(N, N)
        (y,) = ops.repeat(popxl.gir().create_graph(lambda x, w: ops.tanh(x @ w), x, w), 5, x, w)
        addons.host_store(addons.backward(ops.sum(y), w))

    assert held(estimate(build))["stashes"] == 5 * HALF


def test_a_saved_activation_counts_at_the_line_that_computes_it():
    def build():
        x, w, b = load(8 * N, N), weight(N, N), weight(N)
        forward = popxl.gir().create_graph(lambda x, w, b: ops.sum(layer(x, w, b) @ w), x, w, b)
        backward = popxl.transforms.autodiff(forward, grads_required=forward.inputs[1:2])
        site = ops.call_with_info(forward, x, w, b)
        addons.host_store(load(2**28))  # the peak, between the two passes
        addons.host_store(ops.call(backward.graph, 1.0, inputs_dict=backward.inputs_dict(site))[0])

    profile = estimate(build)
    lines = {profile.quotes[t.source] for t in profile.ipus[0].live_at_peak if "tanh:" in t.name}
    assert lines == {"return ops.tanh(x @ w + b)"}


@pytest.mark.parametrize("sharded", [False, True])
def test_the_trainer_gives_each_role(sharded):
    locations = Locations(optimizer_state=Location(sharded=sharded))
    plan = StepPlan(
        loss="loss", optimizer=AdamW, accumulation=4, replicas=2, pipelined=True, locations=locations
    )
    found = popxl.estimate(Step(layers(ipus=(0, 1), width=N, io_tiles=0), plan).ir).ipus[0].memory_by_role
    assert found["weights"] == pytest.approx(SINGLE, rel=0.02) and found["stashes"] > 0
    assert found["optimiser state"] == pytest.approx(SINGLE if sharded else 2 * SINGLE, rel=0.02)
    assert SINGLE <= found["gradients"] < 2.1 * SINGLE


def test_a_line_of_many_small_tensors_outranks_larger_tensors():
    def build():
        large = [popxl.variable(popxl.DeferredData((64, 64), popxl.float16, never)) for _ in range(200)]
        small = [weight(64, 32) for _ in range(410)]
        for t in large + small:
            ops.exp_(t)

    profile = estimate(build)
    first, second = (t for t in profile.ipus[0].memory_by_line if t.role == "weights" and t.count > 100)
    assert len(profile.ipus[0].live_at_peak) < 210 and (first.count, second.count) == (410, 200)
    assert first.nbytes == 410 * 64 * 32 * 2 and first.source != second.source


def test_set_role_refuses_what_is_not_a_role_or_a_tensor(ir):
    with pytest.raises(ValueError, match=r"'optimiser state'.*not 'code'"):
        editing.set_role(weight(2), "code")
    with pytest.raises(TypeError, match="needs a tensor, not 3"):
        editing.set_role(weight(2), "stashes", of=3)
