"""Large tensors are spread over the tiles, and laid out for the calls that use them."""

import numpy as np
import pytest

import popxl
import popxl_addons
from popxl import float16, int8, int32, ops
from popxl.backends.poplar.expansions import products
from tests.backends.poplar.conftest import ON_IPUS
from tests.backends.poplar.test_export import graph_code
from tests.backends.poplar.tile_report import WIDTH, WORDS, load, tiles_of, weight
from tests.building import store
from tests.ops.programs import build

pytestmark = pytest.mark.skipif(ON_IPUS, reason="only the double reports on its tiles")


def loss():
    store(ops.nll_loss(load(512, WORDS), load(512, dtype=int32)))


def take_along_axis():
    store(ops.take_along_axis(weight(512, WORDS, dtype=float16), load(512, 8, dtype=int32), 1))


def vector():
    table, at = weight(1_000_000), load(64, dtype=int32)
    store(ops.gather(table, at))
    ops.indexing.put_along_axis_(table, at, load(64), 0)


def one_word():
    store(ops.gather(weight(WORDS, WIDTH), load(1, dtype=int32)))


def byte_table():
    store(ops.gather(weight(WORDS, WIDTH, dtype=int8), load(8, dtype=int32)))


def cache():
    def attend(keys: popxl.TensorByRef, position):
        ops.dynamic_update_(keys, position, load(12, 1, 64), [1], [1], True)
        store(load(12, 1, 64) @ keys.transpose_((0, 2, 1)))

    caches, position = [weight(12, 1024, 64) for _ in range(2)], load(1, dtype=int32)
    graph = popxl.gir().create_graph(attend, caches[0], position)
    for keys in caches:
        ops.call(graph, keys, position)


def stash():
    held, at = ops.init((8, 512, WIDTH), popxl.float32), load(1, dtype=int32)
    ops.dynamic_update_(held, at, load(1, 512, WIDTH), [0], [1], True)
    store(ops.dynamic_slice(held, at, [0], [1], True))


def small_tensors():
    store(ops.concat([weight(32) for _ in range(16)]))


def integer_matmul():
    store(weight(512, 512, dtype=int8) @ weight(512, 512, dtype=int8))


def layers():
    """The update is written first, and the weights reach their product through a loop, a call and a transpose."""

    def update(w: popxl.TensorByRef, moment: popxl.TensorByRef):
        w += moment

    ir, x, weights, moment = popxl.gir(), load(4, 256), [weight(256, 256) for _ in range(2)], weight(256, 256)
    biases = [weight(256) for _ in weights]
    updater = ir.create_graph(update, moment, moment)
    layer = ir.create_graph(lambda x, w, b: x @ w.T + b, x, moment, biases[0])
    for w in weights:
        ops.call(updater, w, moment)

    def both(x, w0, w1, b0, b1):
        return ops.call(layer, *ops.call(layer, x, w0, b0), w1, b1)[0]

    store(*ops.repeat(ir.create_graph(both, x, *weights, *biases), 3, x, *weights, *biases))


def convolution():
    store(ops.conv(load(1, 16, 8, 8), weight(32, 16, 3, 3)))


# The most KiB on a tile. Were they even, a loss's 98 MiB would be 68 KiB, and an embedding's 147 MiB 102 KiB.
LIMITS = {
    loss: 250,
    take_along_axis: 40,
    vector: 16,
    one_word: 110,
    byte_table: 30,
    cache: 16,
    stash: 16,
    small_tensors: 0.5,
    integer_matmul: 48,
    layers: 4,
    convolution: 1,
}


@pytest.fixture(scope="module")
def report(sdk, tmp_path_factory):
    ir = popxl.Ir()
    with ir.main_graph, popxl.in_sequence():
        for ipu, program in enumerate(LIMITS):
            with popxl.ipu(ipu), popxl.name_scope(program.__name__):
                program()
    return tiles_of(ir, tmp_path_factory.mktemp("tiles"))


@pytest.mark.parametrize("program", LIMITS)
def test_no_tile_holds_much_more_than_its_share(report, program):
    assert report.fullest[list(LIMITS).index(program)] <= LIMITS[program] * 1024


@pytest.mark.parametrize("program", [take_along_axis, one_word, byte_table, stash, layers, convolution])
def test_weights_and_tables_are_where_their_calls_want_them(report, program):
    assert report.most("rearranged", program.__name__) <= 4096


@pytest.mark.parametrize("program", [cache, layers])
def test_a_call_copies_weights_within_their_tiles(report, program):
    assert report.most("moved", program.__name__) <= 4096


def test_products_are_planned_ahead(report):
    assert not [note for note in report.notes if note.startswith("planned")]


def test_passes_and_options_reach_the_planners(ir, tmp_path):
    ir.options.matmulOptions = {"enableFastReduce": "true", "planConstraints": "{}"}
    ir.options.convolutionOptions = {"enableConvDithering": "true"}
    x, w, m = load(1, 2, 4, 4), load(2, 2, 1, 1), load(4, 3)
    graph = ir.create_graph(lambda x, w, m: ops.conv(x, w) @ m, x, w, m)
    site = ops.call_with_info(graph, x, w, m)
    popxl_addons.enable_fc_pass(graph)
    inference = graph_code(ir, tmp_path, site.outputs[0])
    assert '{"enableFastReduce", "true"}, {"fullyConnectedPass", "INFERENCE_FWD"}' in inference
    assert '{"enableConvDithering", "true"}, {"pass", "INFERENCE_FWD"}' in inference
    assert "planConstraints" not in inference

    backward = popxl.transforms.autodiff(graph)
    gradients = ops.call(backward.graph, site.outputs[0], inputs_dict=backward.inputs_dict(site))
    popxl_addons.enable_fc_pass(ir)
    training = graph_code(ir, tmp_path, *gradients)
    for option in ("fullyConnectedPass", "pass"):
        assert all(f'{{"{option}", "TRAINING_{name}"}}' in training for name in ("FWD", "BWD", "WU"))
    popxl_addons.disable_fc_pass(ir)
    assert "fullyConnectedPass" not in graph_code(ir, tmp_path)


def test_a_bias_is_beside_its_sums_and_a_table_that_is_only_read_is_planned_so(ir, tmp_path):
    table, matrix, bias = (popxl.variable(np.ones(shape, np.float32)) for shape in ((100, 8), (8, 5), 5))
    code = graph_code(ir, tmp_path, ops.gather(table, load(4, dtype=int32)) @ matrix + bias)
    assert '{"usedForUpdate", "false"}' in code
    assert "m.variable(2, poputil::createBroadcastOperand(" in code


def test_a_weight_that_replicas_take_shards_of_is_still_laid_out_for_its_product(tmp_path):
    ir = popxl.Ir(replication=2)
    with ir.main_graph:
        matrix = popxl.variable(np.ones((32, 32), np.float32))
        shard = ops.collectives.replica_sharded_slice(matrix.flatten_())
        code = graph_code(ir, tmp_path, shard, load(4, 32) @ matrix)
    assert "m.variable(0, poplin::createMatMulGroupedInputRHS(" in code


def test_values_survive_the_forms_that_only_larger_tensors_take(sdk, monkeypatch):
    monkeypatch.setattr(products, "_MOST_SUMS", 400)
    rng = np.random.default_rng(0)
    stack, row = (rng.integers(-30000, 30000, shape, np.int16) for shape in ((2, 6, 100), (1, 100)))
    grid, at = rng.normal(size=(3, 40, 4)).astype(np.float32), rng.integers(0, 40, (3, 1, 1), np.int32)
    grid[0, at[0]], grid[1, at[1]] = -0.0, np.nan
    a, b = (rng.integers(-(2**31), 2**31, shape, np.int32) for shape in ((2, 11, 519), (519, 12)))
    half = (rng.normal(size=(2, 64)) * [[1], [2e4]] + [[1000], [0]]).astype(np.float16)

    def program(stack, row, grid, at, a, b, half):
        part, two = ops.slice_(stack, 1, 2, axis=0).reshape_((6, 100)), at.flatten()[:1] * 0 + 2
        ops.dynamic_update_(part, two, row, [0], [1], True)
        ones = popxl.constant(np.ones(64, np.float16))
        return [
            stack,
            ops.dynamic_slice(part, two + 1, [0], [1], True),
            ops.take_along_axis(grid[:, :, :1], at, 1),
            ops.take_along_axis(grid[:, :, :1].transpose((2, 1, 0)), ops.broadcast_to(at, (3, 2, 3)), 1),
            a @ b,
            ops.cast(a, int8) @ ops.cast(b, int8),
            ops.layer_norm(half, ones, ones),
        ]

    ir, feeds, outputs = build(program, [stack, row, grid, at, a, b, half])
    with popxl.Session(ir, "ipu_hw") as session:
        *found, normalised = map(session.run(feeds).get, outputs)
    stack[1, 2], wide = row, half.astype(np.float64)
    expected = [
        stack,
        stack[1, 3:4],
        np.take_along_axis(grid[:, :, :1], at, 1),
        np.take_along_axis(grid[:, :, :1].T, np.broadcast_to(at, (3, 2, 3)), 1),
        a @ b,
        a.astype(np.int8) @ b.astype(np.int8),
    ]
    for result, wanted in zip(found, expected, strict=True):
        assert result.tobytes() == wanted.tobytes()
    centred = wide - wide.mean(1, keepdims=True)
    np.testing.assert_allclose(normalised, centred / wide.std(1, keepdims=True) + 1, atol=4e-3)
