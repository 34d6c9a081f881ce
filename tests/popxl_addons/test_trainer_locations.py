"""Where a step keeps its tensors and when it transfers them: the estimate changes, and the results do not."""

from functools import partial

import numpy as np
import pytest

import popxl
from popxl import editing, ops
from popxl.errors import CoreError
from popxl_addons import optimizers
from popxl_addons.trainer import Location, Locations, Output, Step, StepPlan, StepSession
from tests.popxl_addons.stepping import layers

OFF_CHIP, SHARDED, ON_IO_TILES = (
    Location(**{key: True}) for key in ("off_chip", "sharded", "store_on_io_tiles")
)
EVERYTHING = Location(off_chip=True, sharded=True, load_on_io_tiles=True)
KINDS = "weights", "optimizer_state", "accumulators", "activations"
HOOKS = optimizers.l2_decay(0.1), optimizers.clip_global_norm(1.0)
LAMB = partial(optimizers.LAMB, lr=0.1, hooks=HOOKS, chunk_elements=8)


def everywhere(location):
    return Locations(**dict.fromkeys(KINDS, location))


def session_for(model, **settings):
    outputs = {"loss": "all", "w0": "final", "moment": Output("final", state_of=("w1", "first_order"))}
    plan = {"loss": "loss", "optimizer": LAMB, "device_iterations": 2, "outputs": outputs}
    return StepSession(Step(layers(**model), StepPlan(**plan | settings)))


def run(session):
    """A run's outputs, and then all weights and state."""
    count = session.step.plan.micro_batches * session.ir.replication_factor
    found = session(np.random.default_rng(1).normal(size=(count, 2, 3)).astype(np.float32))
    return found | {key: session.get_tensor_data(t).copy() for key, t in session.state.to_dict().items()}


def assert_same(found, expected):
    assert found.keys() == expected.keys()
    for key, value in expected.items():
        np.testing.assert_allclose(found[key], value, rtol=2e-5, atol=2e-6, err_msg=key)


MIXED = Locations(
    weights=ON_IO_TILES,
    optimizer_state=Location(sharded=True, shard_over=2),
    accumulators=Location(sharded=True, store_on_io_tiles=True),
    activations=ON_IO_TILES,
    overrides={"w1": SHARDED, ("w1", "second_order"): OFF_CHIP, ("w0", "accumulator"): OFF_CHIP},
)


@pytest.mark.parametrize(
    ("model", "settings", "locations"),
    [
        ({}, {"accumulation": 2, "replicas": 4, "loss_scaling": "dynamic"}, MIXED),
        (
            {"ipus": (0, 1, 2), "tied": True},
            {"accumulation": 6, "replicas": 2, "pipelined": True},
            everywhere(EVERYTHING),
        ),
    ],
)
def test_locations_change_no_result_and_share_checkpoints(model, settings, locations, tmp_path):
    with (
        session_for(model, **settings) as plain,
        session_for(model, **settings, locations=locations) as moved,
    ):
        assert_same(run(moved), run(plain))
        moved.save_checkpoint(tmp_path / "saved")
        expected = run(plain)
        for session in (plain, moved):
            run(session)
            session.load_checkpoint(tmp_path / "saved")
            assert_same(run(session), expected)


def test_each_stage_adds_its_own_part_of_a_tied_gradient():
    model = {"ipus": (0, 1, 0), "tied": True, "staged": True}
    with (
        session_for(model, accumulation=6) as plain,
        session_for(
            model, accumulation=6, pipelined=True, locations=Locations(accumulators=OFF_CHIP)
        ) as piped,
    ):
        assert_same(run(piped), run(plain))
    wide = estimate(model | {"width": 2048}, accumulation=6, pipelined=True, recompute="stage")
    assert 0 < max(t.nbytes for t in wide.live_at_peak if "stash" in t.name) < 2048**2


def estimate(model, **settings):
    plan = {"loss": "loss", "optimizer": optimizers.Adam, "outputs": ["loss"], "accumulation": 2}
    return popxl.estimate(Step(layers(**model), StepPlan(**plan | settings)).ir).ipus[0]


def test_locations_reach_the_estimate():
    model, size = {"ipus": (0,) * 4, "width": 2048, "io_tiles": 0}, 4 * 2048**2
    plain = estimate(model, replicas=4)
    assert plain.remote_cycles == 0
    sharded = estimate(model, replicas=4, locations=Locations(optimizer_state=SHARDED))
    assert sharded.peak_bytes < plain.peak_bytes - 5.5 * size
    remote = estimate(model, replicas=4, locations=everywhere(Location(off_chip=True, sharded=True)))
    assert remote.remote_cycles > 0
    assert remote.always_live_bytes - remote.code_bytes < 1000
    assert remote.peak_bytes - remote.code_bytes < 4 * size  # of the 16 that the plain plan holds


def test_checkpoints_and_stashes_off_the_chip_lower_the_peak():
    model = {"ipus": (0,) * 9, "width": 8, "rows": 2**19, "io_tiles": 0}

    def peak(model, **settings):
        found = estimate(model, **settings)
        return found.peak_bytes - found.always_live_bytes

    whole = peak(model, recompute="stage")
    assert peak(model | {"checkpoints": (2, 5)}, recompute="stage") < 0.8 * whole
    assert peak(model, locations=Locations(activations=OFF_CHIP)) < 0.5 * whole


def test_small_tensors_stay_and_a_refused_plan_moves_nothing():
    batch, small = (
        layers(),
        Location(off_chip=True, sharded=True, min_elements_off_chip=10, min_elements_sharded=9),
    )
    with pytest.raises(TypeError, match="must return an addons Optimizer"):
        Step(batch, StepPlan(loss="loss", optimizer=len, locations=everywhere(OFF_CHIP)))
    assert batch.variables["w0"].remote_entry is None
    step = Step(
        layers(), StepPlan(replicas=2, locations=Locations(weights=small, overrides={"w1": Location()}))
    )
    assert step.variables["w0"].remote_entry.shard.shape == (5,)
    assert step.variables["w1"].remote_entry is None
    with pytest.raises(CoreError, match="'w7' is not a result, input or weight"):
        Step(layers(), StepPlan(locations=Locations(overrides={"w7": OFF_CHIP})))
    with pytest.raises(TypeError, match="expected a Location"):
        Locations(weights="off_chip")


OVERLAPPED = {"overlapped_inputs": ["x"], "outputs": {"y": Output(overlap=True), "loss": "sum"}}


@pytest.mark.parametrize(
    "settings", [{"accumulation": 2}, {"loss_scaling": "dynamic"}, {"accumulation": 2, "pipelined": True}]
)
def test_overlapped_transfers_keep_their_order(settings):
    model, plain = {"ipus": (0, 1)}, {"outputs": {"y": "all", "loss": "sum"}}
    with (
        session_for(model, **settings, **OVERLAPPED) as one,
        session_for(model, **settings, **plain) as other,
    ):
        for _ in range(2):
            assert_same(run(one), run(other))


def test_overlapped_transfers_are_hidden():
    def cycles(**settings):
        model = layers((0,) * 10, width=2048, rows=128, io_tiles=64)
        return popxl.estimate(Step(model, StepPlan(device_iterations=50, **settings)).ir).cycles

    compute, plain = cycles(synthetic_data="zeros"), cycles(outputs={"y": "all", "loss": "sum"})
    assert cycles(**OVERLAPPED) - compute < 0.3 * (plain - compute)


def test_memory_proportions_go_by_ipu_to_ops_without_their_own():
    batch = layers((0, 1, 1))
    products = [op for op in batch.graph.ops if op.is_a(ops.matmul)]
    editing.set_hint(products[-1], "available_memory_proportion", 0.9)
    step = Step(batch, StepPlan(memory_proportions={1: 0.2}))
    found = [
        op.attributes["available_memory_proportion"] for op in step.ir.main_graph.ops if op.is_a(ops.matmul)
    ]
    assert found == [None, 0.2, 0.9]
