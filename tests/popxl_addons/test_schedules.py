"""The pipeline's schedules and overlapped transfers: the estimate changes, and the results do not."""

from contextlib import nullcontext
from functools import partial

import numpy as np
import pytest

import popxl
import popxl_addons as addons
from popxl import editing, ops
from popxl_addons import optimizers
from popxl_addons.trainer import MicroBatch, Step, StepPlan, StepSession
from popxl_addons.transforms import _interleaving
from tests.building import refused, store
from tests.popxl_addons.stepping import layers
from tests.popxl_addons.test_pipelining import new_ir, outputs, train, training_program

SCHEDULES = "grouped", "interleaved", "sequential"
SEEDS = 8
pytestmark = pytest.mark.filterwarnings("error:.*than the grouped one")
SGD = partial(optimizers.SGD, lr=0.1)


def tied_model(ipus):
    """An embedding, layers with dropout and a running mean, and a head that shares the embedding's table."""
    random, ir = np.random.default_rng(0), popxl.Ir()
    shapes = {"table": (11, 4), "mean": (4,)} | {f"w{stage}": (4, 4) for stage in range(1, len(ipus) - 1)}
    with ir.main_graph:
        variables = {k: popxl.variable(random.normal(size=s).astype(np.float32)) for k, s in shapes.items()}
    with ir.create_empty_graph("tied") as graph, editing.unchecked_placement():
        ids, seed = popxl.graph_input((3,), popxl.int32, "ids"), popxl.graph_input((2,), popxl.uint32, "seed")
        w = {k: popxl.graph_input(s, popxl.float32, k, by_ref=k == "mean") for k, s in shapes.items()}
        for stage, ipu in enumerate(ipus):
            with popxl.ipu(ipu), editing.tagging(editing.STAGE_TAG, stage):
                if stage == 0:
                    x = ops.gather(w["table"], ids)
                elif stage < len(ipus) - 1:
                    x = ops.dropout(ops.tanh(x @ w[f"w{stage}"].T) @ w[f"w{stage}"], seed, 0.25)
                else:
                    graph.add_outputs([ops.sumsquare(ops.tanh(x @ w["table"].T))])
                if stage == 1:
                    ops.var_updates.accumulate_moving_average_(w["mean"], ops.mean(x, 0).detach(), 0.9)
    return MicroBatch.from_graph(graph, variables, seed="seed")


def results(ipus, **settings):
    plan = StepPlan(loss="loss", optimizer=SGD, device_iterations=2, **settings)
    with StepSession(Step(tied_model(ipus), plan)) as session:
        count = plan.micro_batches * session.ir.replication_factor
        return session(np.random.default_rng(1).integers(0, 11, (count, 3), np.int32)) | session.weights()


@pytest.mark.parametrize(
    ("ipus", "settings"),
    [((0, 1, 0), {"accumulation": 7, "replicas": 2}), ((0, 1, 2), {"accumulation": 2, "recompute": "stage"})],
)
def test_every_schedule_trains_to_the_same_bits(ipus, settings):
    plain, grouped = results(ipus, **settings), results(ipus, pipelined=True, **settings)
    for key, value in plain.items():  # it adds a tied weight's gradients in another order
        np.testing.assert_allclose(grouped[key], value, rtol=1e-4, atol=1e-5, err_msg=key)
    for schedule, overlap_io in (("interleaved", True), ("sequential", False)):
        found = results(ipus, pipelined=True, schedule=schedule, overlap_io=overlap_io, **settings)
        np.testing.assert_equal(found, grouped)


def test_a_backward_call_is_cut_without_changing_a_bit(monkeypatch):
    expected = train(dropout=0.5, recompute=True)
    monkeypatch.setattr(
        addons, "pipelined_execution", partial(addons.pipelined_execution, schedule="interleaved")
    )
    monkeypatch.setattr(_interleaving, "_copy_cycles", lambda _: 0)  # or stages this small are left whole
    np.testing.assert_equal(train(dropout=0.5, recompute=True), expected)


def stashed_bytes(ir):
    inits = (op.outputs[0] for graph in ir.graphs for op in graph.ops if op.is_a(ops.init))
    return sum(t.nelms * t.dtype.itemsize for t in inits if t.name.startswith("stash"))


def test_interleaving_halves_the_stashes_and_keeps_the_ipus_busy():
    def measure(schedule):
        model = layers((0, 0, 1, 1, 2, 2, 3, 3), width=4096, rows=512, io_tiles=0)
        plan = {"accumulation": 200, "pipelined": True, "schedule": schedule, "synthetic_data": "zeros"}
        ir = Step(model, StepPlan(loss="loss", optimizer=SGD, outputs=["loss"], **plan)).ir
        return stashed_bytes(ir), popxl.estimate(ir).cycles

    (most, fastest), (fewer, cycles), (none, slowest) = map(measure, SCHEDULES)
    assert none == 0 < fewer < 0.65 * most
    assert cycles < 1.25 * fastest < 0.5 * slowest


def test_an_interleaved_call_is_cut_to_keep_the_ipus_busy(monkeypatch):
    def cycles(schedule):
        monkeypatch.setattr(
            addons, "pipelined_execution", partial(pipeline, schedule=schedule, overlap_io=True)
        )
        with new_ir(200).main_graph as main:
            training_program(weights, popxl.TensorSpec((256, 4096), popxl.float32), 200, recompute=True)
        return popxl.estimate(main.ir).cycles, any("part" in graph.name for graph in main.ir.graphs)

    pipeline, weights = (
        addons.pipelined_execution,
        [(np.zeros((4096, 4096), np.float32), np.zeros(4096, np.float32))] * 3,
    )
    (grouped, _), (interleaved, is_cut) = cycles("grouped"), cycles("interleaved")
    assert is_cut and interleaved < 1.35 * grouped


def test_a_stage_that_is_one_call_stashes_only_its_input_when_recomputed():
    def trained(recompute):
        ir, spec = popxl.Ir(), popxl.TensorSpec((2, 4), popxl.float32)

        def model(x, w0, w1):
            for ipu, w in enumerate((w0, w1)):
                with popxl.ipu(ipu):
                    layer = ir.create_graph(lambda x, w: ops.tanh(ops.tanh(ops.tanh(x @ w) @ w) @ w), x, w)
                    (x,) = ops.call(layer, x, w)
                    x = ops.sumsquare(x) if ipu else x.copy_to_ipu(1)
            return x

        with ir.main_graph:
            weights = {name: popxl.variable(np.eye(4, dtype=np.float32) + 0.1) for name in ("w0", "w1")}
            batch = MicroBatch.from_graph(ir.create_graph(model, spec, *weights.values()), weights)
        plan = StepPlan(loss="loss", optimizer=SGD, accumulation=4, pipelined=True, recompute=recompute)
        with StepSession(Step(batch, plan)) as session:
            session(np.linspace(-1, 1, 32, dtype=np.float32).reshape(4, 2, 4))
            return session.weights()["w0"], stashed_bytes(ir)

    (expected, whole), (found, recomputed) = trained(None), trained("stage")
    np.testing.assert_allclose(found, expected, rtol=1e-6)
    assert recomputed < 2 * 3 * 32 < whole  # a stash has 3 slots of 32 bytes


def test_a_transposed_weight_is_not_stashed():
    plan = StepPlan(loss="loss", optimizer=SGD, accumulation=8, pipelined=True)
    assert 0 < stashed_bytes(Step(layers((0, 1, 2), width=64), plan).ir) < 64 * 64 * 4


@pytest.mark.parametrize("is_updated", [False, True])
def test_a_weight_that_a_call_transposes_is_stashed_only_if_it_changes(is_updated):
    with new_ir(4).main_graph as main, popxl.in_sequence():
        source, start = popxl.h2d_stream((), popxl.float32), np.arange(64, dtype=np.float32).reshape(8, 8)
        w, spec = popxl.variable(start), popxl.TensorSpec((1, 8), popxl.float32)
        layer = main.ir.create_graph(lambda x, w: x @ w.T, spec, w)
        gradient = popxl.transforms.autodiff(layer, grads_required=layer.inputs[:1])
        with addons.pipelined_execution(4) as pipeline:
            with pipeline.stage(0):
                site = ops.call_with_info(layer, ops.host_load(source) + popxl.constant(np.ones((1, 8))), w)
            with pipeline.stage(1):
                y = site.outputs[0] * 0 + 1
            with pipeline.stage(2):
                saved = pipeline.stash_and_restore_activations(site, gradient)
                sink = store(ops.sum(ops.call(gradient.graph, y, inputs_dict=saved)[0] @ w[0]))
                if is_updated:
                    ops.add_(ops.slice_(w, 1, 8, axis=0), popxl.constant(1.0))
        updates_seen = np.array([0, 0, 0, is_updated])  # by the forward pass
        assert outputs(source, sink) == [((start.sum(0) @ start[0]) + 7 * 28 * updates_seen).tolist()]
    assert (stashed_bytes(main.ir) > start.nbytes) == is_updated


@pytest.mark.parametrize(
    ("use", "cause"),
    [
        (lambda stage, t, _: t + 1 if stage else ops.add_(t, t), "stage 0 writes t .*which stage 1 reads"),
        (lambda _, __, stream: ops.host_load(stream), "the stages 0 and 1 both use"),
        (lambda _, t, __: ops.add_(t, popxl.constant([1.0])), None),
    ],
)
def test_sharing_that_makes_the_schedules_differ_is_named(use, cause, ir):
    t, stream = popxl.variable([1.0], name="t"), popxl.h2d_stream((), popxl.float32)
    for schedule in "grouped", "sequential":
        is_named = cause and schedule != "grouped"
        with (
            pytest.warns(RuntimeWarning, match=cause) if is_named else nullcontext(),
            addons.pipelined_execution(3, schedule) as pipeline,
        ):
            for stage in range(2):
                with pipeline.stage(stage):
                    use(stage, t, stream)


@pytest.mark.parametrize(("steps", "rows", "io_tiles"), [(50, 4096, 32), (1, 4096, 0), (50, 1, 0)])
def test_io_tiles_are_set_aside_only_if_they_repay_it(steps, rows, io_tiles, ir):
    source, w = popxl.h2d_stream((rows, 64), popxl.float32), ops.init((4096, 4096), popxl.float32)
    with addons.pipelined_execution(steps, overlap_io=True) as pipeline, pipeline.stage(0):
        w += w @ w + ops.sum(ops.host_load(source))
    assert ir.options.numIOTiles == io_tiles


@pytest.mark.parametrize("schedule", ["grouped", "sequential"])
def test_a_host_load_is_hidden(schedule):
    def cycles(loads=True, **settings):
        with new_ir(50).main_graph as main:
            source, total = popxl.h2d_stream((128, 2048), popxl.float32), popxl.variable(0.0)
            with addons.pipelined_execution(50, schedule, **settings) as pipeline:
                with pipeline.stage(0):
                    x = ops.host_load(source) if loads else ops.init(**source.spec)
                for ipu in range(2):
                    with pipeline.stage(ipu), popxl.ipu(ipu):
                        x = x.copy_to_ipu(1) if ipu else x
                        w = ops.init((2048, 2048), popxl.float32)
                        for _ in range(16):
                            x = x @ w
                with pipeline.stage(1), popxl.ipu(1):
                    total += ops.sum(x)
        return popxl.estimate(main.ir).cycles, main.ir.options.numIOTiles

    (compute, _), (exposed, none), (hidden, io_tiles) = cycles(False), cycles(), cycles(overlap_io=True)
    assert hidden - compute < 0.4 * (exposed - compute)
    assert (none, io_tiles) == (0, 32)


def random_pipeline(rng, source, steps, **settings):
    """Random stages on random IPUs. Returns what each stream should get, from NumPy."""
    stored, pool = {}, []
    with addons.pipelined_execution(steps, **settings) as pipeline:
        for stage, ipu in enumerate(rng.integers(0, 3, rng.integers(1, 7)).tolist()):
            with pipeline.stage(stage), popxl.ipu(ipu):
                pool = pool or [(ops.host_load(source).reshape_((1, 1)), np.arange(steps, dtype=np.float32))]
                for choice in rng.integers(0, 6, rng.integers(0, 6)):
                    picked = (pool[index] for index in rng.integers(0, len(pool), 2))
                    (a, x), (b, y) = (
                        (t, v) if t.ipu == ipu else (t.copy_to_ipu(ipu), v.copy()) for t, v in picked
                    )
                    if choice < 3:
                        pool.append((a @ popxl.constant([[-1.0]]) + b + 1, y - x + 1))
                    elif choice == 3:
                        a += b
                        x += y
                    elif choice == 4:
                        pool.append((a.transpose_(), x))
                    else:
                        stored[store(a)] = x.tolist()
        with pipeline.stage(stage), popxl.ipu(ipu):
            stored[store(pool[-1][0])] = pool[-1][1].tolist()
    return stored


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_random_stage_maps_and_step_counts(schedule):
    compared = 0
    for seed in range(SEEDS):
        steps = (1, 2, 3, 9)[seed % 4]
        with new_ir(steps).main_graph, popxl.in_sequence():
            source, rng = popxl.h2d_stream((), popxl.float32), np.random.default_rng(seed)
            try:
                stored = random_pipeline(rng, source, steps, schedule=schedule, overlap_io=seed % 3 == 0)
            except RuntimeError as error:
                assert "under two names" in str(error)
                continue
            assert outputs(source, *stored) == list(stored.values()), seed
        compared += 1
    assert compared > SEEDS / 2


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_the_program_does_not_grow_with_the_steps(schedule, monkeypatch):
    def size(steps):
        with new_ir(steps).main_graph as main:
            training_program([(np.zeros((4, 4), np.float32), np.zeros(4, np.float32))] * 2, spec, steps)
        return sum(len(graph.ops) for graph in main.ir.graphs)

    spec, pipeline = popxl.TensorSpec((2, 4), popxl.float32), addons.pipelined_execution
    monkeypatch.setattr(addons, "pipelined_execution", partial(pipeline, schedule=schedule, overlap_io=True))
    assert size(10) == size(10_000)


def test_bad_settings_are_refused_before_the_block_runs(ir):
    for error, message, arguments in [
        (ValueError, "at least one step", (0,)),
        (ValueError, "'grouped', 'interleaved', 'sequential', not 'mixed'", (4, "mixed")),
        (TypeError, "True, False or a list of streams", (4, "grouped", "yes")),
    ]:
        with refused(error, message), addons.pipelined_execution(*arguments):
            pytest.fail("the block ran")
    with pytest.raises(ValueError, match="add pipelined=True"):
        StepPlan(schedule="interleaved")
