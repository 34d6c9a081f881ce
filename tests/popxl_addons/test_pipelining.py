import numpy as np
import pytest

import popxl
import popxl_addons as addons
from popxl import ops
from tests.building import floats, refused, store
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

STEPS, SEEDS = 11, 40
XS, TARGETS = normal(100, STEPS, *X.shape), normal(101, STEPS, *X.shape)


def new_ir(steps):
    ir = popxl.Ir()
    ir.num_host_transfers = steps
    return ir


def training_program(weights, shape=X, steps=STEPS, pipelined=True, recompute=False, dropout=None):
    """A layer per IPU, with no `in_sequence` anywhere. Unpipelined, all its ops are in one stage."""
    depth = len(weights)
    source, wanted = (popxl.h2d_stream(shape.shape, shape.dtype) for _ in range(2))
    graphs, gradients, layers, states = [], [], [], []
    for ipu in range(depth):
        with popxl.ipu(ipu):
            factories, graph = Layer([weights[ipu]], dropout).create_graph(shape, SEED if dropout else None)
            sums, gradient = addons.autodiff_with_accumulation(
                graph, graph.args.tensors, grads_required=graph.graph.inputs[:1]
            )
            graphs.append(graph)
            gradients.append(addons.recompute_graph(gradient) if recompute else gradient)
            layers.append(factories.init())
            states.append(sums.init())
    with addons.pipelined_execution(steps) as pipeline:
        sites = []
        with pipeline.stage(0):
            x = ops.host_load(source)
        for ipu in range(depth):
            with pipeline.stage(ipu * pipelined), popxl.ipu(ipu):
                seeds = [ops.add_(popxl.variable([ipu, 0], popxl.uint32), popxl.constant(1, popxl.uint32))]
                sites.append(graphs[ipu].bind(layers[ipu]).call_with_info(x, *seeds[: bool(dropout)]))
                x = sites[-1].outputs[0]
                x = x.copy_to_ipu(ipu + 1) if ipu + 1 < depth else x - ops.host_load(wanted)
        for ipu in reversed(range(depth)):
            with pipeline.stage((2 * depth - 2 - ipu) * pipelined), popxl.ipu(ipu):
                saved = pipeline.stash_and_restore_activations(sites[ipu], gradients[ipu].grad_graph_info)
                (x,) = gradients[ipu].bind(states[ipu]).call(x, args=saved)
                x = x.copy_to_ipu(ipu - 1) if ipu else x
    for ipu in range(depth):
        with popxl.ipu(ipu):
            descend(layers[ipu], states[ipu])
    return {source: XS, wanted: TARGETS}, layers


def train(**options):
    with new_ir(STEPS).main_graph:
        return run(*training_program(first_weights(3), **options), runs=2)[0]


@pytest.mark.parametrize("recompute", [False, True])
def test_pipelined_training_matches_numpy(recompute):
    assert_same_weights(train(recompute=recompute), trained(first_weights(3), XS, TARGETS, updates=2))


def test_a_seed_that_advances_in_place_is_stashed_for_recomputation():
    assert_same_weights(train(dropout=0.5, recompute=True), train(dropout=0.5, pipelined=False))


def test_an_ordinary_placed_graph_is_pipelined_by_its_copies():
    with new_ir(STEPS).main_graph as main:
        source, wanted = (popxl.h2d_stream(X.shape, X.dtype) for _ in range(2))
        layers = [addons.NamedTensors(w=popxl.variable(w), b=popxl.variable(b)) for w, b in first_weights(3)]
        variables = [t for layer in layers for t in layer.values()]
        sums = [popxl.variable(np.zeros(t.shape, np.float32)) for t in variables]
        x = ops.host_load(source)
        for ipu, layer in enumerate(layers):
            with popxl.ipu(ipu):
                x = ops.tanh((x.copy_to_ipu(ipu) if ipu else x) @ layer.w + layer.b)
        with popxl.ipu(2):
            target = ops.host_load(wanted)
            loss = ops.sumsquare(x - target) / 2
        for total, gradient in zip(sums, addons.backward(loss, variables), strict=True):
            with popxl.editing.beside(gradient):
                ops.var_updates.accumulate_(total, gradient)
        stages = addons.stages_by_placement(main.ops)
        assert {(stage, op.ipu) for op, stage in stages.items() if op.kind != "ipu_copy"} == set(
            enumerate([0, 1, 2, 1, 0])
        )
        addons.pipeline_ops(stages, STEPS)
        for t, total in zip(variables, sums, strict=True):
            with popxl.editing.beside(t):
                ops.scaled_add_(t, total, b=-0.1 / STEPS)
        found, _ = run({source: XS, wanted: TARGETS}, layers)
    assert_same_weights(found, trained(first_weights(3), XS, TARGETS, updates=1))


def test_state_that_one_stage_writes_and_another_reads_is_not_split_silently(ordered_ir):
    (state,) = floats(1)
    state += (state * 2).copy_to_ipu(1).copy_to_ipu(0)
    with refused(RuntimeError, "stages 0, 2"):
        addons.stages_by_placement(ordered_ir.main_graph.ops)


def test_the_profile_shows_pipelining_saving_cycles():
    def cycles(pipelined):
        weights = [(np.zeros((1024, 1024), np.float32), np.zeros(1024, np.float32))] * 4
        with new_ir(64).main_graph as main:
            training_program(weights, popxl.TensorSpec((64, 1024), popxl.float32), 64, pipelined)
        return popxl.estimate(main.ir).cycles

    assert cycles(True) < cycles(False) / 1.8


def outputs(source, *sinks):
    with popxl.Session(
        popxl.gir(), options=popxl.CompilationOptions(verify_passes=True), warn_unused_slots=False
    ) as session:
        transfers = popxl.gir().num_host_transfers
        found = session.run({source: np.arange(transfers, dtype=np.float32).squeeze()})
    return [found[sink].reshape(-1).tolist() for sink in sinks]


@pytest.mark.parametrize("steps", [1, 2, 4, 5, 9])
def test_every_value_stays_with_its_micro_batch(steps):
    """Values skip stages with and without copies, and a copy may open its stage as well as close one."""
    with new_ir(steps).main_graph as main, popxl.in_sequence():
        source, stages, stage = popxl.h2d_stream((), popxl.float32), {}, 0
        hook = main.register_op_created_hook(lambda op: stages.update({op: stage}))
        x = ops.host_load(source)
        square, far = x * x, (x + 100).copy_to_ipu(2).copy_to_ipu(1)
        before = store(square)
        square += 1
        stage = 1
        with popxl.ipu(1):
            y = square.copy_to_ipu(1) * 2
        stage = 2
        early = store(x)
        with popxl.ipu(1):
            y += far
        stage = 4
        with popxl.ipu(1):
            late = store(y + far + x.copy_to_ipu(1))
        main.remove_op_created_hook(hook)
        addons.pipeline_ops(stages, steps)
        n = np.arange(steps)
        expected = [n * n, n, 2 * (n * n + 1) + 2 * (n + 100) + n]
        assert outputs(source, before, early, late) == [array.tolist() for array in expected]


def random_program(rng, source, total, steps):
    """Builds random stages, and does the same to NumPy arrays that hold all micro-batches."""
    stored, accumulated = {}, 0
    with addons.pipelined_execution(steps) as pipeline:
        with pipeline.stage(0):
            pool = [(ops.host_load(source), np.arange(steps, dtype=np.float32))]
        for stage in sorted(rng.integers(0, steps // 2, 14)):
            (a, x), (b, y) = (pool[i] for i in rng.integers(0, len(pool), 2))
            with pipeline.stage(stage):
                match rng.integers(0, 7):
                    case 0:
                        pool.append((a + b + 1, x + y + 1))
                    case 1:
                        pool.append((a.copy_to_ipu(0), x.copy()))
                    case 2:
                        pool.append((a.reshape_(()), x))
                    case 3:
                        a += b
                        x += y
                    case 4:
                        total += a
                        accumulated += x.sum()
                    case _:
                        stored[store(a)] = x.tolist()
    return stored, accumulated


def test_random_programs_give_the_results_of_running_in_turn():
    compared = 0
    for seed in range(SEEDS):
        with new_ir(8).main_graph, popxl.in_sequence():
            source, (total,) = popxl.h2d_stream((), popxl.float32), floats(0)
            try:
                stored, accumulated = random_program(np.random.default_rng(seed), source, total, 8)
            except RuntimeError as error:
                assert "under two names" in str(error)
                continue
            *found, totals = outputs(source, *stored, store(total))
        assert (found, totals[0]) == (list(stored.values()), accumulated), seed
        compared += 1
    assert compared > SEEDS / 2


def test_shared_tensors_are_seen_in_step_order_unless_stashed():
    with new_ir(6).main_graph:
        source, count = popxl.h2d_stream((), popxl.float32), popxl.variable([0.0, 0.0])
        view = ops.slice_(count, 1, 2)
        with addons.pipelined_execution(6) as pipeline:
            with pipeline.stage(0):
                x = ops.host_load(source)
                count += 1
            with pipeline.stage(2):
                restored = pipeline.stash_and_restore_tensor(x)
                sinks = [store(t) for t in (restored, view + 0, pipeline.stash_and_restore_tensor(view, 0))]
        assert restored.shape == (1,)
        assert outputs(source, *sinks) == [[0, 1, 2, 3, 4, 5], [3, 4, 5, 6, 6, 6], [1, 2, 3, 4, 5, 6]]


def test_a_stage_writes_through_a_long_chain_of_views():
    with new_ir(4).main_graph, popxl.in_sequence():
        source, (total,) = popxl.h2d_stream((), popxl.float32), floats(0)
        view = total
        for _ in range(1000):
            view = view.reshape_((1,))
        with addons.pipelined_execution(4) as pipeline, pipeline.stage(0):
            ops.add_(view, ops.host_load(source))
        assert outputs(source, store(total))[0][0] == 6


def test_a_pipeline_works_in_a_repeated_subgraph():
    def body(total: popxl.TensorByRef):
        ops.var_updates.accumulator_scale_(total, 10)
        with addons.pipelined_execution(6) as pipeline:
            with pipeline.stage(0):
                x = ops.host_load(source)
            with pipeline.stage(2):
                ops.add_(total, x)
        ops.host_store(sink, total)

    with new_ir(12).main_graph as main:
        source, sink = popxl.h2d_stream((), popxl.float32), popxl.d2h_stream((), popxl.float32)
        (total,) = floats(0)
        ops.repeat(main.ir.create_graph(body, total), 2, total)
        assert outputs(source, sink)[0][:2] == [15, 150 + 51]


def test_the_program_grows_by_a_call_per_step_and_not_by_its_ops(ir):
    (x,) = floats(1)
    with addons.pipelined_execution(1000) as pipeline:
        for stage in range(4):
            with pipeline.stage(stage):
                for _ in range(100):
                    x = ops.tanh(x)
    assert sum(len(graph.ops) for graph in ir.graphs) < 400 + 4 * 4 + 2


def test_misuse_is_refused(ir):
    (v,) = floats(1)
    with pytest.raises(RuntimeError, match="must be in one of its stages"), addons.pipelined_execution(4):
        v + 1
    with addons.pipelined_execution(4) as p:
        with refused(RuntimeError, "only inside"):
            p.stash_and_restore_tensor(v, 0)
        with p.stage(1):
            x = v + 1
            with refused(RuntimeError, "from_stage"):
                p.stash_and_restore_tensor(v)
            with refused(TypeError, "from_stage must be less than 1"):
                p.stash_and_restore_tensor(x)
    with refused(ValueError, "erased"):
        x + 1


def test_a_result_used_after_its_pipeline_gets_advice_that_works(ordered_ir):
    v = popxl.variable(3.0)
    total = ops.init(v.shape, v.dtype)
    with addons.pipelined_execution(4) as p, p.stage(1):
        t = v * 2
        total += t
    for use in (lambda: t + 1, lambda: ops.host_store(popxl.d2h_stream(t.shape, t.dtype), t)):
        with refused(ValueError, r"made inside a pipeline.*host_store.*ops\.init.*`total \+= t`"):
            use()
    stream = store(total)
    with popxl.Session(ordered_ir) as session:
        assert session.run()[stream] == 24


def test_flows_that_no_pipeline_can_have_are_refused_before_any_change(ordered_ir):
    (v,) = floats(1)
    x = v + 1
    view = x.reshape_((1,))
    written, read = ops.add_(x, v).producer, (view * 2).producer
    before = ordered_ir.main_graph.ops
    for stages, message in [
        ({x.producer: 1, view.producer: 1, written: 0, read: 1}, "later stage"),
        ({x.producer: 0, written: 0}, "used outside"),
        ({x.producer: 0, view.producer: 0, written: 1, read: 2}, "overwrites"),
    ]:
        with refused(RuntimeError, message):
            addons.pipeline_ops(stages, 8)
    assert ordered_ir.main_graph.ops == before


@pytest.mark.parametrize("advance", ["before", "after", "in the backward stage", "in a call"])
@pytest.mark.parametrize(
    "make", [lambda: popxl.variable([7, 0], popxl.uint32), lambda: addons.seed_variable(7)[1]]
)
def test_recomputed_dropout_sees_the_shared_seed_that_its_forward_call_saw(advance, make):
    """The gradient of dropout(1) is dropout(1) itself, if both use one mask."""

    def step(seed: popxl.TensorByRef):
        seed += 1

    with new_ir(6).main_graph as main, popxl.in_sequence():
        seed, ones = make(), popxl.variable(np.ones(64, np.float32))
        forward = main.ir.create_graph(lambda x, seed: ops.dropout(x, seed, 0.5), ones, seed)
        gradient = addons.recompute_graph(addons.autodiff(forward, grads_required=forward.inputs[:1]))
        with addons.pipelined_execution(6) as pipeline:
            with pipeline.stage(0):
                advance == "before" and step(seed)
                advance == "in a call" and ops.call(main.ir.create_graph(step, seed), seed)
                site = ops.call_with_info(forward, ones, seed)
                advance == "after" and step(seed)
                masks = store(site.outputs[0])
            with pipeline.stage(2):
                saved = pipeline.stash_and_restore_activations(site, gradient.grad_graph_info)
                assert ones in saved.values()
                again = store(gradient.call(ones, args=saved)[0])
                advance == "in the backward stage" and step(seed)
    with popxl.Session(main.ir) as session:
        found = session.run()
    assert len(np.unique(found[masks], axis=0)) > 2
    np.testing.assert_array_equal(found[again], found[masks])


def test_a_seed_that_an_earlier_stage_advances_needs_no_stash_by_hand():
    with new_ir(6).main_graph as main, popxl.in_sequence():
        seed = popxl.variable([0, 10], popxl.uint32)
        with addons.pipelined_execution(6) as pipeline:
            with pipeline.stage(0):
                ops.add_(seed, popxl.constant(1, popxl.uint32))
            with pipeline.stage(2):
                seen = store(seed)
    with popxl.Session(main.ir) as session:
        assert session.run()[seen].tolist() == [[i, 10 + i] for i in range(1, 7)]


def test_an_input_that_its_stage_overwrites_after_the_call_is_stashed_as_the_call_saw_it():
    with new_ir(4).main_graph as main, popxl.in_sequence():
        source = popxl.h2d_stream((), popxl.float32)
        forward = main.ir.create_graph(lambda x: x * x, source.spec)
        gradient = addons.autodiff(forward)
        with addons.pipelined_execution(4) as pipeline:
            with pipeline.stage(0):
                x = ops.host_load(source)
                site = ops.call_with_info(forward, x)
                x += 100
            with pipeline.stage(1):
                sink = store(
                    gradient.call(1.0, args=pipeline.stash_and_restore_activations(site, gradient))[0]
                )
        assert outputs(source, sink) == [[0, 2, 4, 6]]
