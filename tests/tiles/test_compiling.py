"""Maps under transforms, numerics and back ends."""

import contextlib

import numpy as np
import pytest

import popxl
import popxl_addons
from popxl import ops, tiles
from popxl._ir import Rule
from popxl.backends import ReferenceBackend
from popxl.backends.reference import interpreter
from popxl.compiler import compile
from popxl.compiler.kernels import instructions_under
from popxl.errors import BadValueError, GradientError
from popxl.ops.tiles import COMPUTE_SET, tile_map
from popxl.ops.transfers import call_host
from popxl.transforms import autodiff
from tests.building import kinds, numbered, spec, store, values

X = numbered(4, 3) / 8
SOURCES = [1, 1, 3, 1]


@contextlib.contextmanager
def building(replication=1, **options):
    ir = popxl.Ir(replication)
    for name, value in options.items():
        setattr(ir.options, name, value)
    with ir.main_graph, popxl.in_sequence():
        yield ir


def put(data):
    return tiles.put(popxl.variable(data), range(len(data)))


def kernel(x, neighbour, w):
    total = x * neighbour
    total += w
    (y,) = ops.repeat(popxl.gir().create_graph(lambda y, w: ops.sin(y) * w, total, w), 2, total, w)
    return y, ops.argmax(x)


def on_tiles(x, w):
    x = tiles.put(x, [3, 5, 5, 8])
    shifted = tiles.exchange(x, [1, 2, 3, 0])
    return tiles.map(kernel, shifted, tiles.exchange(x, SOURCES), tiles.replicate(w, x.tiles))[0].tensor


def in_numpy(x, w):
    return np.sin(np.sin(np.roll(x, -1, 0) * x[SOURCES] + w) * w) * w


def differences(f, x, step):
    nudges = step * np.eye(x.size).reshape(-1, *x.shape)
    return np.reshape([(f(x + nudge) - f(x - nudge)) / (2 * step) for nudge in nudges], x.shape)


def test_gradients_of_both_orders_are_maps_and_exchanges():
    x, w = X.astype(float), np.array([0.5, -1, 2])
    with building() as ir:
        forward = ir.create_graph(on_tiles, spec(4, 3), spec(3))
        first = autodiff(forward)

        def gradients(x, w):
            site = ops.call_with_info(forward, x, w)
            return ops.call(first.graph, np.ones((4, 3)), inputs_dict=first.inputs_dict(site))

        both = ir.create_graph(gradients, spec(4, 3), spec(3))
        second = autodiff(both, both.outputs[1:], both.inputs[:1])
        site = ops.call_with_info(both, x, w)
        (mixed,) = ops.call(second.graph, np.ones(3), inputs_dict=second.inputs_dict(site))
        dx, dw, dxw = values(*site.outputs[:2], mixed)
    assert {"tiles.map", "tiles.exchange", "tiles.exchange_sum"} <= set(kinds(first.graph))
    assert {op.attributes["tiles"] for op in first.graph.ops if op.definition.on_tiles} == {(3, 5, 5, 8)}

    def by_w(x):
        return differences(lambda w: in_numpy(x, w).sum(), w, 1e-4)

    np.testing.assert_allclose(dx, differences(lambda x: in_numpy(x, w).sum(), x, 1e-5), atol=1e-4)
    np.testing.assert_allclose(dw, by_w(x), atol=1e-4)
    np.testing.assert_allclose(dxw, differences(lambda x: by_w(x).sum(), x, 1e-4), atol=1e-3)


def test_a_gradient_goes_through_a_repeat_of_maps_and_each_tiles_own_loop():
    def grow(x):
        ir, limit = popxl.gir(), 2.0
        is_small = ir.create_graph(lambda x: ops.less(x, popxl.constant(limit)), x)
        return ops.while_loop(is_small, ir.create_graph(lambda x: x * 3, x), x)[0] / 2

    with building() as ir:
        x = put(np.float32([0.1, 1, 5]))
        body = ir.create_graph(lambda x: tiles.map(grow, x), x)
        forward = ir.create_graph(lambda x: ops.repeat(body, 2, x), x)
        info = autodiff(forward)
        site = ops.call_with_info(forward, x)
        found = values(*ops.call(info.graph, np.ones(3), inputs_dict=info.inputs_dict(site)))
    assert found == [[81 / 4, 9 / 4, 1 / 4]]


def test_a_kernel_that_writes_through_a_view_has_no_gradient():
    def overwrite(row):
        ops.relu_(ops.slice_(row, 0, 1))
        return row

    with building() as ir:
        graph = ir.create_graph(lambda x: tiles.map(overwrite, x), put(X))
        with pytest.raises(GradientError, match=r"reaches the tiles\.map .* overwrites"):
            autodiff(graph)


def test_replicas_and_streams():
    with building(replication=2) as ir:
        source = popxl.h2d_stream((4, 3), popxl.float32)
        sums = tiles.map(ops.sum, tiles.put(ops.host_load(source), range(4)))
        sink = store(ops.collectives.replicated_all_reduce(sums.tensor))
    with popxl.Session(ir, "ipu_model") as session:
        np.testing.assert_allclose(session.run({source: np.stack([X, 2 * X])})[sink], [3 * X.sum(1)] * 2)


def test_a_pipeline_and_a_move_to_another_ipu_copy_maps():
    ir = popxl.Ir()
    ir.num_host_transfers = 3
    with ir.main_graph:
        source = popxl.h2d_stream((4, 3), popxl.float32)
        with popxl_addons.pipelined_execution(3) as pipeline:
            with pipeline.stage(0), popxl.ipu(0):
                x = tiles.map(ops.square, tiles.put(ops.host_load(source), range(4))).copy_to_ipu(1)
            with pipeline.stage(1), popxl.ipu(1):
                sink = store(tiles.map(ops.sum, tiles.put(x, range(4))).tensor)
    data = np.stack([X, 2 * X, 3 * X])
    with popxl.Session(ir, "ipu_model") as session:
        np.testing.assert_allclose(session.run({source: data})[sink], (data**2).sum(2))
    assert {each.ipu for each in session.profile().compute_sets} == {0, 1}
    with building() as ir:
        y = tiles.map(ops.square, put(X))
        popxl.editing.set_ipu(ir.main_graph.ops, 2)
        assert values(y) == [(X**2).tolist()]
    assert [each.ipu for each in popxl.estimate(ir).compute_sets] == [2]


class Vertices(ReferenceBackend):
    """Takes compute sets whole, and interprets the kernel on each row."""

    def __init__(self, takes=True):
        self.takes, self.seen = takes, []

    def cost(self, query):
        if query.definition is COMPUTE_SET:
            self.seen.append(query.attributes["function"])
            return 1 if self.takes else popxl.backends.Unsupported("no")
        return 1 if query.definition is tile_map.kind else super().cost(query)


@pytest.fixture
def vertices(monkeypatch):
    compute = interpreter._compute

    def run(instruction, arrays):
        if instruction.kind is not COMPUTE_SET:
            return compute(instruction, arrays)
        function = instruction.attributes["function"]
        for row in range(len(instruction.attributes["tiles"])):
            frame = {p: array[row].flatten() for p, array in zip(function.parameters, arrays, strict=False)}
            stopped = next(interpreter._Replica().run(function, frame), None) is not None
            for (parameter, mode), array in zip(function.parameters.items(), arrays, strict=False):
                if mode == "w":
                    array[row] = frame[parameter].reshape(parameter.shape)
            if instruction.attributes["stops"]:
                arrays[-1][row] = stopped

    monkeypatch.setitem(interpreter.PRIMITIVES, COMPUTE_SET, Rule(lambda: None))
    monkeypatch.setattr(interpreter, "_compute", run)


def run_on(backend, ir, **arguments):
    options = popxl.CompilationOptions(backend=backend, verify_passes=True)
    with popxl.Session(ir, options=options, **arguments) as session:
        return list(session.run().values())


@pytest.mark.parametrize("takes", [True, False])
def test_a_back_end_sees_the_kernel_and_may_still_decline(vertices, takes):
    with building() as ir:
        store(on_tiles(popxl.variable(X), popxl.variable(X[1])))
    backend = Vertices(takes)
    np.testing.assert_allclose(run_on(backend, ir)[0], in_numpy(X, X[1]), atol=1e-6)
    body = compile(ir, popxl.CompilationOptions(backend=backend)).main.body
    assert backend.seen
    assert [i.operands[2].strides[0] for i in body if i.kind is COMPUTE_SET] == [0] * takes


def test_a_check_that_stops_a_row_gives_the_usual_error(vertices):
    with building() as ir:
        store(tiles.map(ops.gather, put(X), put(np.int32([0, 2, 3, 1]))))
    backend = Vertices()
    with pytest.raises(BadValueError, match=r"gather .* from 0 to 2, but got 3"):
        run_on(backend, ir, debug="index")
    assert any(i.kind is call_host.kind for i in instructions_under(backend.seen[0]))


@pytest.mark.parametrize("backend", [None, Vertices()])
def test_float16_options_reach_into_kernels(vertices, backend):
    big = np.full((2, 64), 60000, np.float16)
    with building(enableFloatingPointChecks=True) as ir:
        store(tiles.map(lambda x: 1 / (x + x), put(big)))
    with pytest.raises(BadValueError, match=r"add at .* overflow"):
        run_on(backend, ir)
    with building(engineOptions={"debug.nanOverflowMode": "false"}) as ir:
        store(tiles.map(lambda x: x + x, put(big)))
    assert (run_on(backend, ir)[0] == 65504).all()
    with building(enableStochasticRounding=True) as ir:
        store(tiles.map(lambda x: x + 16, put(big)))
    (rounded,) = run_on(backend, ir)
    assert set(rounded.flat) == {60000, 60032}
    assert (rounded[0] != rounded[1]).any()


@pytest.mark.parametrize("backend", [None, ReferenceBackend()])
def test_debug_finds_a_nan_that_stays_within_a_kernel(backend):
    with building() as ir:
        store(tiles.map(lambda x: ops.isnan(ops.sqrt(1 - x)), put(X)))
    with pytest.raises(BadValueError, match=r"(?s)sqrt at .* gave") as caught:
        run_on(backend, ir, debug="nan")
    assert caught.value.iterations == (3,)


def test_a_mask_is_no_list_of_tiles():
    with building(), pytest.raises(TypeError, match="not bools"):
        tiles.put(popxl.variable(X), [True, False, True, True])


def test_the_program_does_not_grow_with_the_tiles():
    def size(count):
        with building() as ir:
            store(tiles.map(ops.exp, put(np.ones((count, 2), np.float32))))
        return len(instructions_under(compile(ir, popxl.CompilationOptions(backend=ReferenceBackend())).main))

    assert size(3) == size(1472)
