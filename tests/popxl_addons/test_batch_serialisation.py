import numpy as np
import pytest

import popxl
import popxl_addons as addons
from popxl import ops
from popxl_addons import RemoteHandle, batch_serial_buffer, batch_serialise, batch_serialise_fwd_and_grad
from tests.building import refused, spec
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

DEPTH = 3


def new_ir(steps, replicas=1):
    ir = popxl.Ir(replicas)
    ir.num_host_transfers, ir.options.numIOTiles = steps, 32
    return ir


def batches(steps):
    return normal(100, steps, *X.shape), normal(101, steps, *X.shape)


def feeds(streams, arrays, replicas=1):
    return {s: np.stack([a] * replicas, 1).squeeze() for s, a in zip(streams, arrays, strict=True)}


def phased(steps, io_mode, replicas=1, dropout=None, recompute=False):
    """Each layer takes every micro-batch before the next starts. Row k of a buffer is at layer k's input."""
    ir = new_ir(steps, replicas)
    with ir.main_graph, popxl.in_sequence():
        group = ir.replica_grouping()
        streams = [popxl.h2d_stream(X.shape, X.dtype) for _ in range(2)]
        xs, dxs = (batch_serial_buffer(X, steps, shard_group=group) for _ in range(2))
        common = {"store_streams": {}, "io_mode": io_mode}

        def serialised(fn, loads, store):
            graph = addons.GraphWithNamedArgs(ir.create_graph(fn, *[X] * len(loads)))
            handles = dict(zip(graph.graph.inputs, loads, strict=True))
            return batch_serialise(
                graph, steps, handles, store_buffers={graph.graph.outputs[0]: store}, **common
            )

        entry = serialised(lambda x: ops.identity(x), streams[:1], RemoteHandle(xs, None, group))
        head = serialised(lambda y, t: y - t, [(xs, DEPTH, group), streams[1]], (dxs, DEPTH, group))
        factories, graph = Layer(first_weights(DEPTH), dropout).create_graph(X, SEED if dropout else None)
        x, y = graph.graph.inputs[0], graph.graph.outputs[0]
        sums, gradient = addons.autodiff_with_accumulation(graph, graph.args.tensors, grads_required=[x])
        gradient = addons.recompute_graph(gradient) if recompute else gradient
        forward, backward = batch_serialise_fwd_and_grad(
            graph,
            gradient,
            graph.args,
            steps,
            {x: (xs, 0, group), gradient.graph.inputs[0]: (dxs, lambda row: row + 1, group)},
            store_buffers={
                **dict.fromkeys(graph.graph.outputs[1:], group),
                y: (xs, 1, group),
                gradient.graph.outputs[0]: (dxs, 0, group),
            },
            seed_input=graph.graph.inputs[1] if dropout else None,
            rows=DEPTH,
            **common,
        )
        assert xs.entries == dxs.entries == (DEPTH + 1) * steps and forward.stored_buffers[x].buffer is xs
        layers, states = [factories.init() for _ in range(DEPTH)], [sums.init_zero() for _ in range(DEPTH)]
        entry.graph.call(5)
        for row, layer in enumerate(layers):
            forward.graph.bind(layer).call(row, *[seed_of(row)] * bool(dropout))
        head.graph.call(0)
        for row in reversed(range(DEPTH)):
            arguments = layers[row].copy()
            arguments.update(states[row])
            backward.graph.bind(arguments).call(row)
            descend(layers[row], states[row])
        return run(feeds(streams, batches(steps), replicas), layers, runs=2)[0]


def seed_of(layer):
    return popxl.constant(popxl.create_seeds(layer), popxl.uint32)


@pytest.mark.parametrize(
    ("steps", "io_mode", "replicas"),
    [
        (3, "compute", 1),
        (3, "io", 2),
        (1, "io_overlapped", 1),
        (2, "io_overlapped", 1),
        (5, "io_overlapped", 2),
    ],
)
def test_phased_training_matches_numpy(steps, io_mode, replicas):
    assert_same_weights(phased(steps, io_mode, replicas), trained(first_weights(DEPTH), *batches(steps), 2))


def unrolled_with_dropout(steps):
    with new_ir(1).main_graph, popxl.in_sequence():
        layers = [
            addons.NamedTensors(w=popxl.variable(w), b=popxl.variable(b)) for w, b in first_weights(DEPTH)
        ]
        seeds, losses = [seed_of(row) for row in range(DEPTH)], []
        for x, target in zip(*batches(steps), strict=True):
            for row, layer in enumerate(layers):
                seed, seeds[row] = ops.split_random_seed(seeds[row])
                x = ops.dropout(ops.tanh(x @ layer.w + layer.b), seed, 0.5)
            losses.append(ops.sumsquare(x - target) / (2 * steps))
        variables = [t for layer in layers for t in layer.values()]
        for t, gradient in zip(variables, addons.backward(losses, variables), strict=True):
            ops.scaled_add_(t, gradient, b=-0.1)
        return run({}, layers, runs=2)[0]


@pytest.mark.parametrize(("io_mode", "recompute"), [("io", False), ("io_overlapped", True)])
def test_each_steps_seed_reaches_its_gradient(io_mode, recompute):
    assert_same_weights(phased(4, io_mode, dropout=0.5, recompute=recompute), unrolled_with_dropout(4))


def streamed(io_mode, size, steps):
    def step(x, w):
        x = ops.tanh(x @ w).copy_to_ipu(1)
        with popxl.ipu(1):
            return x + 1

    ir = new_ir(steps)
    with ir.main_graph:
        source = popxl.h2d_stream((64, size), popxl.float32)
        echo, sink = (popxl.d2h_stream(source.shape, popxl.float32) for _ in range(2))
        graph = ir.create_graph(step, source.spec, spec(size, size))
        x, y = graph.inputs[0], graph.outputs[0]
        result = batch_serialise(graph, steps, {x: source}, {x: echo, y: sink}, {}, io_mode=io_mode)
        result.graph.call(0, popxl.variable(np.eye(size, dtype=np.float32)))
    return ir, source, echo, sink


@pytest.mark.parametrize("io_mode", ["compute", "io", "io_overlapped"])
def test_streams_keep_their_order_and_their_ipus(io_mode):
    ir, source, echo, sink = streamed(io_mode, 4, 4)
    stores = {(op.channel, op.ipu, op.tile_set) for g in ir.graphs for op in g.ops if op.kind == "host_store"}
    assert stores == {(echo, 0, io_mode.partition("_")[0]), (sink, 1, io_mode.partition("_")[0])}
    xs = normal(0, 4, 64, 4)
    with popxl.Session(ir) as session:
        outputs = session.run({source: xs})
    np.testing.assert_array_equal(outputs[echo], xs)
    np.testing.assert_allclose(outputs[sink], np.tanh(xs) + 1, atol=1e-6)


def test_the_profile_shows_overlap_saving_cycles():
    io, overlapped = (popxl.estimate(streamed(mode, 2048, 16)[0]).cycles for mode in ("io", "io_overlapped"))
    assert overlapped < 0.9 * io


def test_bad_arguments_are_refused(ir):
    _, graph = Layer(first_weights(1)).create_graph(X)
    gradient = addons.autodiff(graph)
    x, buffer = graph.graph.inputs[0], batch_serial_buffer(X)
    good = {"steps": 2, "load_handles": {}, "store_streams": {}, "store_buffers": {}, "io_mode": "compute"}
    for change, error, message in [
        ({"io_mode": "fast"}, ValueError, "io_mode must be"),
        ({"io_mode": "io"}, ValueError, "numIOTiles"),
        ({"rows": 0}, ValueError, "at least 1"),
        (
            {"load_handles": {graph.args.w: (batch_serial_buffer(graph.args.w), 0)}},
            KeyError,
            "named argument",
        ),
        ({"load_handles": {x: "buffer"}}, TypeError, "RemoteHandle"),
        ({"load_handles": {x: (batch_serial_buffer(spec(2)), 0)}}, ValueError, "does not fit"),
        ({"load_handles": {graph.graph.outputs[0]: (buffer, 0)}}, ValueError, "not an input"),
        ({"store_streams": {x: popxl.d2h_stream((), popxl.float32)}}, ValueError, "its stream"),
    ]:
        with refused(error, message):
            batch_serialise(graph, **good | change)
    with refused(ValueError, "needs a load handle"):
        batch_serialise_fwd_and_grad(graph, gradient, graph.args, **good)
    ir.replication_factor = 4
    with refused(ValueError, "4 shards"):
        batch_serial_buffer(X, shard_group=ir.replica_grouping())


def test_overlapped_transfers_on_one_buffer_are_ordered_and_still_overlap():
    def program(io_mode):
        ir = popxl.Ir()
        ir.options.numIOTiles = 64
        with ir.main_graph, popxl.in_sequence():
            w = ops.init((2048, 2048), popxl.float32)
            graph = ir.create_graph(lambda x, w: x @ w, popxl.TensorSpec((256, 2048), popxl.float32), w)
            x, y, table = graph.inputs[0], graph.outputs[0], addons.batch_serial_buffer(graph.inputs[0])
            addons.batch_serialise(
                graph, 16, {x: (table, 0)}, {}, {y: (table, 1)}, io_mode=io_mode
            ).graph.call(0, w)
        return ir

    overlapped = program("io_overlapped")
    assert popxl.lint(overlapped) == []
    assert popxl.estimate(overlapped).cycles < 0.95 * popxl.estimate(program("io")).cycles
