"""The gather and scatter kernels."""

import numpy as np
import pytest

from tests.engine.harness import assert_equal, run_kernel
from tests.engine.layouts import (
    ARITHMETIC,
    INTEGERS,
    ONE_OF_EACH_SIZE,
    ORDERED,
    VECTOR_FLOATS,
    assert_same_bits,
    in_random_layout,
    random_array,
    random_input,
    random_output,
    random_shape,
)

UFUNCS = {"sum": np.add, "max": np.maximum, "min": np.minimum}
SCATTERS = [("assign", dtype) for dtype in ONE_OF_EACH_SIZE] + [("sum", dtype) for dtype in ARITHMETIC]
SCATTERS += [(op, dtype) for op in ("max", "min") for dtype in ORDERED]


def coordinates(indices, axis, limit):
    """Which indices are in range, and the table coordinates of those, in row-major order."""
    valid = (indices >= 0) & (indices < limit)
    where = list(np.nonzero(valid))
    where[axis] = indices[valid].astype(np.int64)
    return valid, tuple(where)


def check_gather(x, indices, axis, y):
    valid, where = coordinates(indices, axis, x.shape[axis])
    expected = np.zeros(y.shape, y.dtype)
    expected[valid] = x[where]
    run_kernel("gather", [x, indices], [y], {"axis": axis})
    assert_same_bits(y, expected)


def check_scatter(values, indices, axis, y, op):
    valid, where = coordinates(indices, axis, y.shape[axis])
    expected = y.copy()
    if op == "assign":
        last = np.full(y.shape, -1)
        np.maximum.at(last, where, np.arange(valid.sum()))
        expected[last >= 0] = values[valid][last[last >= 0]]
    else:
        with np.errstate(invalid="ignore"):
            UFUNCS[op].at(expected, where, values[valid])
    run_kernel("scatter", [values, indices], [y], {"axis": axis, "op": op})
    assert_equal(y, expected)


def random_lookup(rng):
    """Indices that are often broadcast or out of range, their axis and the table's shape."""
    shape = random_shape(rng, 1)
    axis, limit = int(rng.integers(len(shape))), int(rng.integers(12))
    stored = [1 if rng.random() < 0.5 else extent for extent in shape]
    indices = rng.integers(-1, limit + 2, stored).astype(rng.choice(INTEGERS))
    return (
        np.broadcast_to(in_random_layout(rng, indices), shape),
        axis,
        (*shape[:axis], limit, *shape[axis + 1 :]),
    )


@pytest.mark.parametrize("dtype", ONE_OF_EACH_SIZE)
def test_gather_any_layout(dtype):
    rng = np.random.default_rng(0)
    for _ in range(120):
        indices, axis, table = random_lookup(rng)
        check_gather(random_input(rng, table, dtype), indices, axis, random_output(rng, indices.shape, dtype))


@pytest.mark.parametrize(("op", "dtype"), SCATTERS)
def test_scatter_any_layout(op, dtype):
    rng = np.random.default_rng(0)
    for _ in range(100 if op == "assign" else 20):
        indices, axis, table = random_lookup(rng)
        values = random_input(rng, indices.shape, dtype)
        check_scatter(values, indices, axis, random_output(rng, table, dtype), op)


@pytest.mark.parametrize("dtype", INTEGERS)
def test_extreme_indices_are_out_of_range(isa, dtype):
    info = np.iinfo(dtype)
    indices = np.array([info.min, info.max, info.max // 2 + 2, 1, 0] * 15, dtype)
    x = np.arange(1.0, 301.0)
    check_gather(x, indices, 0, np.ones(75))
    check_scatter(np.ones(75), indices, 0, x, "sum")


@pytest.mark.parametrize("dtype", VECTOR_FLOATS)
def test_scatter_adds_whole_rows(isa, dtype):
    rng = np.random.default_rng(0)
    for width in [7, 8, 9, 16, 31, 67, 300]:
        indices = np.broadcast_to(rng.integers(-1, 6, (20, 1)), (20, width))
        values = random_array(rng, indices.shape, dtype)
        check_scatter(values, indices, 0, random_array(rng, (5, width), dtype), "sum")


@pytest.mark.parametrize("axis", [0, 1, 2])
@pytest.mark.parametrize("start", [-1, 0, 7, 40])
def test_dynamic_slices(axis, start):
    rng = np.random.default_rng(0)
    shape = [300 if other == axis else 18 for other in range(3)]
    positions = np.arange(start, start + 300).reshape([extent if extent == 300 else 1 for extent in shape])
    indices = np.broadcast_to(positions, shape)
    table = random_array(rng, (*shape[:axis], 320, *shape[axis + 1 :]), "float32")
    check_gather(table, indices, axis, np.ones(shape, np.float32))
    for op in ("assign", "sum"):
        check_scatter(random_array(rng, shape, "float32"), indices, axis, table, op)


@pytest.mark.parametrize("op", ["max", "min"])
def test_scatter_propagates_nan(op):
    check_scatter(np.array([np.nan, 1, 2, 3]), np.array([0, 0, 1, 2]), 0, np.array([0, np.nan, 0]), op)


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize(
    ("shape", "stored", "axis"),
    [
        ((300, 400), (300, 1), 0),
        ((300, 400), (300, 400), 0),
        ((300, 400), (1, 400), 1),
        ((3, 40_000), (3, 1), 0),
    ],
)
def test_large(set_threads, threads, shape, stored, axis):
    set_threads(threads)
    rng = np.random.default_rng(0)
    indices = np.broadcast_to(rng.integers(0, 20, stored), shape)
    table = random_array(rng, (*shape[:axis], 19, *shape[axis + 1 :]), "float32")
    check_gather(table, indices, axis, np.ones(shape, np.float32))
    for op in ("assign", "sum"):
        check_scatter(random_array(rng, shape, "float32"), indices, axis, table, op)


@pytest.mark.parametrize(("count", "rows", "width"), [(40_000, 50, 3), (3000, 9000, 20), (2100, 7, 300)])
@pytest.mark.parametrize("order", "CF")
def test_a_long_sum_is_shared_among_threads_by_position(isa, count, rows, width, order):
    rng = np.random.default_rng(0)
    values = np.asarray(rng.integers(-9, 9, (count, width)), np.float32, order)
    indices, table = rng.integers(-1, rows + 1, count), np.ones((rows, width), np.float32, order)
    expected = np.ones((rows + 1, width))
    np.add.at(expected, indices, values)  # both of the indices that are out of range reach its last row
    reads = [values, np.broadcast_to(indices[:, None], values.shape)]
    run_kernel("scatter", reads, [table], {"axis": 0, "op": "sum"})
    np.testing.assert_array_equal(table, expected[:-1])


@pytest.mark.parametrize("name", ["gather", "scatter"])
@pytest.mark.parametrize(
    ("data", "indices", "axis", "message"),
    [
        (np.zeros((2, 3)), np.zeros((2, 3)), 0, "must be integers"),
        (np.zeros((2, 3)), np.zeros((2, 3), bool), 0, "must be integers"),
        (np.zeros((2, 3)), np.zeros((2, 1), int), 0, "one index for each"),
        (np.zeros((2, 3)), np.zeros((2, 3), int), 2, "axis is out of range"),
        (np.zeros((2, 3)), np.zeros((2, 3), int), -1, "axis is out of range"),
        (np.zeros((2, 3), "float32"), np.zeros((2, 3), int), 0, "one dtype"),
        (np.zeros((2, 4)), np.zeros((2, 3), int), 0, "(off the axis|one index for each)"),
    ],
)
def test_refusals(name, data, indices, axis, message):
    with pytest.raises(ValueError, match=f"{name}: .*{message}"):
        run_kernel(name, [data, indices], [np.zeros((2, 3))], {"axis": axis, "op": "assign"})


def test_scatter_refuses_an_unknown_op():
    with pytest.raises(ValueError, match="op must be"):
        run_kernel("scatter", [np.zeros(1), np.zeros(1, int)], [np.zeros(1)], {"axis": 0, "op": "prod"})


@pytest.mark.parametrize(
    ("rows", "columns", "limit"), [(0, 3, 2), (5, 1, 3), (4, 17, 0), (700, 50, 9), (3, 17000, 2)]
)
def test_gathered_rows_go_through_an_epilogue(rows, columns, limit):
    rng, shape = np.random.default_rng(0), (rows, columns)
    table = in_random_layout(rng, rng.standard_normal((limit, columns), np.float32))
    indices = np.broadcast_to(rng.integers(-1, limit + 1, (rows, 1)), shape)
    y = rng.standard_normal(shape, np.float32)
    valid, where = coordinates(indices, 0, limit)
    expected = -y
    expected[valid] += table[where]
    epilogue = [(-1, 0, "float32", shape, (0, 0)), y], [("sub", "float32", [0, 1])], [2], [y]
    run_kernel("gather", [table, indices], [], {"axis": 0}, epilogue)
    assert_equal(y, expected)
    if rows and columns > 1:
        with pytest.raises(ValueError, match="whole rows"):
            run_kernel("gather", [table, indices.copy()], [], {"axis": 0}, epilogue)


@pytest.mark.parametrize(
    ("rows", "depth", "columns"), [(1, 1, 1), (7, 300, 83), (100, 4200, 9), (2, 150, 1000)]
)
def test_a_product_reads_its_rows_from_a_table(isa, rows, depth, columns):
    rng = np.random.default_rng(0)
    a, table, c = (
        in_random_layout(rng, rng.integers(-3, 4, shape).astype(np.float32))
        for shape in [(rows, depth), (5, columns), (rows, columns)]
    )
    indices = rng.integers(-1, 6, (depth, 1))
    run_kernel("matmul_gathered", [a, table, indices], [c])
    assert_equal(c, a @ np.concatenate([table, 0 * table])[indices[:, 0]])
    with pytest.raises(ValueError, match="an integer index for each"):
        run_kernel("matmul_gathered", [a, table, indices[1:]], [c])
