import numpy as np
import pytest

import popxl
from popxl import ops, tiles
from popxl.errors import BadValueError, CoreError, ShapeError
from tests.building import numbered, refused, spec, store, values

X = numbered(4, 3)


@pytest.fixture(autouse=True)
def ir():
    ir = popxl.Ir()
    with ir.main_graph, popxl.in_sequence():
        yield ir


def put(data, where=None):
    return tiles.put(popxl.variable(data), range(len(data)) if where is None else where)


def test_rows_are_placed_copied_and_exchanged():
    x = put(X, np.array([7, 1471, 7, 0]))
    w = tiles.replicate(popxl.constant([1.0, 2, 3]), x.tiles)
    assert (x.tiles, x.shape, x.dtype, w.shape) == ((7, 1471, 7, 0), (4, 3), popxl.float32, (4, 3))
    assert type(x.tensor) is popxl.Tensor
    moved = tiles.exchange(x, [3, 1], tiles=[5, 6])
    assert moved.tiles == (5, 6)
    total, scaled = tiles.map(lambda x, w: (ops.sum(x), x * w + np.arange(3)), x, w)
    (constant,) = tiles.map(lambda x: [popxl.constant(True)], x)
    found = values(tiles.exchange(x, [1, 1, 0, 3]).tensor, moved, total, scaled.tensor + 1, constant)
    expected = X[[1, 1, 0, 3]], X[[3, 1]], X.sum(1), X * [1, 2, 3] + [1, 2, 3], np.ones(4, bool)
    assert found == [array.tolist() for array in expected]


def test_each_tile_takes_its_own_way_through_a_kernel(ir):
    def collatz(n, table):
        def step(n, steps):
            halve, triple = ir.create_graph(lambda n: n / 2, n), ir.create_graph(lambda n: 3 * n + 1, n)
            is_even = ops.equal(n % 2, popxl.constant(0))
            return ops.conditional(is_even, halve, triple, [n], [n])[0], steps + 1

        goes_on = ir.create_graph(lambda n: ops.greater(n, popxl.constant(1)), n)
        _, steps = ops.while_loop(goes_on, ir.create_graph(step, n, n), n, 0)
        table += 1
        ops.dynamic_update_(table, steps % 3, popxl.constant([-1.0]), [0], [1], True)
        return steps, table

    table = put(X)
    steps, changed, unchanged = values(*tiles.map(collatz, put(np.int32([1, 2, 3, 6])), table), table)
    expected = X + 1
    expected[range(4), [0, 1, 1, 2]] = -1
    assert (steps, changed, unchanged) == ([0, 1, 7, 8], expected.tolist(), X.tolist())


def test_a_write_reaches_an_operand_that_is_by_reference():
    def bump(x: popxl.TensorByRef, y):
        x += y

    x = put(X)
    assert tiles.map(bump, x, x) is None
    assert values(x) == [(2 * X).tolist()]


def test_tiled_values_pass_through_control_flow(ir):
    def step(x, count):
        return tiles.map(lambda row: row + 1, tiles.exchange(x, [1, 2, 3, 0])), count + 1

    x, zero = put(X, [9, 8, 7, 6]), popxl.constant(0)
    body = ir.create_graph(step, x, zero)
    twice = ir.create_graph(lambda x, count: ops.less(count, popxl.constant(2)), x, zero)
    plain = ir.create_graph(lambda t: step(tiles.put(t, x.tiles), popxl.constant(0))[0].tensor, x.tensor)
    results = [
        popxl.custom_op(step)(x, zero)[0],
        ops.call(body, x, 0)[0],
        ops.conditional(popxl.constant(True), body, body, [x, 0], [x.tensor, 0])[0],
        ops.while_loop(twice, body, x, 0)[0],
        ops.repeat(body, 3, x, 0)[0],
    ]
    assert {result.tiles for result in results} == {x.tiles}
    found = values(*results, *ops.repeat(plain, 2, x.tensor))
    assert found == [(np.roll(X, -n, 0) + n).tolist() for n in (1, 1, 1, 2, 3, 2)]
    with refused(ValueError, r"is on the tiles \[9, 8, 7, 6\].*exchange"):
        ops.call(body, put(X), 0)
    with refused(ValueError, "exchange"):
        ops.repeat(ir.create_graph(lambda x: tiles.put(x, range(4)), x), 2, x)


def test_an_index_cannot_leave_its_row(ir):
    picked = tiles.map(lambda row, i: ops.gather(row, i), put(X), put(np.int32([0, 2, 3, 1])))
    with pytest.raises(
        BadValueError, match=r"(?s)gather at .*test_api.py.*from 0 to 2, but got 3.*iteration 2"
    ):
        values(picked)


def test_other_ipus():
    x = put(X)
    with popxl.ipu(1):
        with refused(ValueError, "is on IPU 0, but the current place is IPU 1"):
            tiles.map(ops.exp, x)
        y = tiles.map(lambda row: -row, tiles.put(ops.ipu_copy(x, 1), x.tiles))
    assert (y.ipu, y.tensor.ipu) == (1, 1)
    with popxl.ipu(1):
        assert values(y) == [(-X).tolist()]


BAD_ARGUMENTS = [
    (lambda x: tiles.put(x, [0, 1, 2, 1472]), ValueError, "tile 1472.* 0 to 1471"),
    (lambda x: tiles.put(x, [0, 1, 2, -1]), ValueError, "do not wrap"),
    (lambda x: tiles.put(x, [0, 1]), ShapeError, "each of the 2 tiles"),
    (lambda x: tiles.put(x, 4), TypeError, "a list, a range or an array"),
    (lambda x: tiles.put(x, {0, 1, 2, 3}), TypeError, "a list, a range or an array"),
    (lambda x: tiles.put(x, [0.0, 1, 2, 3]), TypeError, "integer"),
    (lambda x: tiles.put(X, range(4)), TypeError, "popxl.constant"),
    (lambda x: tiles.replicate(x, []), ValueError, "empty"),
    (lambda x: tiles.exchange(x, [0, 1, 2, 4]), ValueError, "a row, not a tile"),
    (lambda x: tiles.exchange(x, [0]), ShapeError, "4 rows needs a source"),
    (lambda x: tiles.exchange(x, x), TypeError, "cannot be a tensor"),
    (lambda x: tiles.exchange(x.tensor, range(4)), TypeError, "must be a Tiled"),
    (lambda x: tiles.map(x, ops.exp), TypeError, "function"),
    (lambda x: tiles.map(ops.exp), TypeError, "at least one operand"),
    (
        lambda x: tiles.map(ops.add, x, put(X, [0, 1, 5, 3])),
        ValueError,
        r"Row 2 .* tiles.exchange\(b, range\(4\)",
    ),
    (lambda x: tiles.map(ops.add, x, put(X[:2])), ValueError, r"tiles.exchange\(b, sources"),
    (lambda x: tiles.map(lambda a, b: a, x), ValueError, "do not fit"),
    (lambda x: tiles.map(lambda row: None, x), CoreError, "returns nothing"),
    (lambda x: tiles.map(lambda row: 1.0, x), TypeError, "popxl.constant"),
    (lambda x: tiles.map(lambda row: row + x, x), ValueError, "tiles.replicate"),
    (lambda x: tiles.map(lambda row: x, x), ValueError, "tiles.replicate"),
    (lambda x: tiles.map(lambda row: popxl.gir().create_graph(lambda: -x), x), ValueError, "tiles.replicate"),
    (lambda x: tiles.map(lambda row: popxl.graph_input(**spec(1)), x), CoreError, "beside its operands"),
    (lambda x: tiles.map(lambda row: store(row) and row, x), CoreError, "cannot reach the host"),
    (lambda x: tiles.map(ops.print_tensor, x), CoreError, "only compute"),
    (lambda x: tiles.map(lambda row: ops.ipu_copy(-row, 1), x), CoreError, "cannot reach other tiles"),
    (lambda x: tiles.map(lambda row: ops.replication_index(), x), CoreError, "does not know its replica"),
    (lambda x: tiles.map(popxl.custom_op(ops.collectives.replicated_all_reduce), x), CoreError, "other IPUs"),
    (lambda x: tiles.map(lambda row: tiles.put(row, range(3)), x), CoreError, "runs on one tile"),
    (
        lambda x: tiles.map(lambda row: tiles.map(ops.exp, tiles.put(row, range(3))), x),
        CoreError,
        "on one tile",
    ),
    (lambda x: tiles.map(popxl.ipu(1)(lambda row: -row), x), CoreError, "runs where its map is"),
    (popxl.io_tiles()(lambda x: tiles.put(x, range(4))), ValueError, "compute tiles"),
]


def test_bad_arguments_are_refused_and_leave_no_kernel(ir):
    x = put(X)
    for attempt, error, message in BAD_ARGUMENTS:
        with refused(error, message):
            attempt(x)
    assert len(ir.graphs) == 1


def test_the_io_tiles_are_not_for_kernels(ir):
    store(put(X, [0, 1, 2, 1440]))
    ir.options.numIOTiles = 32
    with pytest.raises(ValueError, match=r"tile 1440.* 0 to 1439, since numIOTiles takes 32"):
        popxl.Session(ir)


def test_lint_says_that_graphcore_has_no_tiles(ir):
    store(tiles.map(ops.exp, put(X)))
    messages = [finding.message for finding in popxl.lint(ir)]
    assert len(messages) == 2
    assert all("has no popxl.tiles" in message for message in messages)
