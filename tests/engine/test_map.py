"""Whole map programs: layouts, aliasing, index inputs and the programs that are refused."""

import ctypes
import itertools
import mmap

import _popxl_engine
import numpy as np
import pytest

from tests.engine.harness import assert_equal, dtype_name, run_kernel
from tests.engine.map_harness import DTYPES, VECTOR_FLOATS, assert_same, run_map

BINARY = {"add": np.add, "sub": np.subtract, "mul": np.multiply, "maximum": np.maximum, "fmod": np.fmod}
SHAPES = [
    (),
    (1,),
    (15,),
    (2000,),
    (32, 10),
    (70, 3),
    (9, 64),
    (3, 1100),
    (40, 45),
    (200, 3, 2),
    (2, 3, 5, 33),
]


def random_view(rng, shape, dtype, broadcast):
    """A view that may be transposed, reversed, padded, spaced out and, if allowed, broadcast."""
    order = rng.permutation(len(shape)) if rng.random() < 0.3 else np.arange(len(shape))
    sizes = [1 if broadcast and rng.random() < 0.3 else shape[axis] for axis in order]
    steps = rng.choice([1, -1, 2], len(shape), p=[0.8, 0.1, 0.1])
    padded = [size * abs(step) + (rng.random() < 0.2) for size, step in zip(sizes, steps, strict=True)]
    owner = np.array(rng.integers(1, 9, padded), dtype)
    view = owner[(*(slice(None, None, step) for step in steps), ...)][(*map(slice, sizes), ...)]
    view = view.transpose(np.argsort(order))
    return np.broadcast_to(view, shape) if broadcast else view


def owner_after(view, value):
    """What the whole array behind a view would hold if the value were written to the view."""
    before, view[...] = view.copy(), value
    after = view.base.copy()
    view[...] = before
    return after


def check_random_program(rng, shape, dtype):
    outputs = [random_view(rng, shape, dtype, False) for _ in range(rng.integers(1, 4))]
    inputs = [random_view(rng, shape, dtype, True) for _ in range(rng.integers(1, 4))]
    inputs += [output for output in outputs if rng.random() < 0.6]
    values, steps = [x.copy() for x in inputs], []
    for op in rng.choice(list(BINARY), rng.integers(0, 12)):
        args = rng.integers(0, len(values), 2).tolist()
        values.append(np.asarray(BINARY[op](*(values[arg] for arg in args))))
        steps.append((str(op), dtype_name(dtype), args))
    results = rng.integers(0, len(values), len(outputs)).tolist()
    results[0] = len(values) - 1

    expected = [owner_after(output, values[result]) for output, result in zip(outputs, results, strict=True)]
    run_map(inputs, steps, results, outputs)
    for output, owner in zip(outputs, expected, strict=True):
        assert_equal(output.base, owner)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_random_programs_over_random_views(isa, shape):
    rng = np.random.default_rng(0)
    for dtype in [*VECTOR_FLOATS, np.int32, np.uint8, np.float64] * 12:
        check_random_program(rng, shape, dtype)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("shape", [(300_001,), (301, 1001), (30_001, 10), (7, 9, 70, 65)], ids=str)
def test_large_maps(set_threads, threads, shape):
    set_threads(threads)
    rng = np.random.default_rng(1)
    for _ in range(4):
        check_random_program(rng, shape, np.float32)


def test_every_tail_length_leaves_the_neighbours_alone(isa):
    for dtype in (*VECTOR_FLOATS, np.int8):
        for size in range(35):
            x = np.arange(size + 2).astype(dtype)
            run_map([x[1:-1]], [("add", dtype_name(dtype), [0, 0])], [1], [x[1:-1]])
            assert x.tolist() == [0, *range(2, 2 * size + 1, 2), size + 1]


def test_inputs_can_be_swapped_in_place(isa):
    a, b = np.arange(1000.0), -np.arange(1000.0)
    run_map([a, b], [], [1, 0], [a, b])
    assert_same(b, np.arange(1000.0))
    assert_same(a, -b)


def test_each_step_is_rounded(isa):
    x, y = np.full(40, 60000, np.float16), np.empty(40, np.float16)
    run_map([x], [("add", "float16", [0, 0]), ("sub", "float16", [1, 0])], [2], [y])
    assert np.isposinf(y).all()


@pytest.mark.parametrize("dtype", VECTOR_FLOATS)
@pytest.mark.parametrize("op", ["add", "sub"])
def test_a_product_is_rounded_before_its_sum(isa, op, dtype):
    full = np.random.default_rng(0).normal(size=(3, 7, 83)).astype(dtype)
    name, y = dtype_name(dtype), np.empty((7, 83), dtype)
    for parts in itertools.product([np.s_[:], np.s_[:, :1], np.s_[:1, :1]], repeat=3):
        a, b, c = (np.broadcast_to(x[part], y.shape) for x, part in zip(full, parts, strict=True))
        for args, expected in [([2, 3], BINARY[op](c, a * b)), ([3, 2], BINARY[op](a * b, c))]:
            run_map([a, b, c], [("mul", name, [0, 1]), (op, name, args)], [4], [y])
            assert_same(y, expected)


@pytest.mark.parametrize("dtype", VECTOR_FLOATS)
def test_division_by_a_shifted_root_keeps_each_rounding(isa, dtype):
    full = np.random.default_rng(0).uniform(0.1, 9, (3, 7, 83)).astype(dtype)
    name, y = dtype_name(dtype), np.empty((7, 83), dtype)
    for parts in itertools.product([np.s_[:], np.s_[:, :1], np.s_[:1, :1]], repeat=3):
        a, b, c = (np.broadcast_to(x[part], y.shape) for x, part in zip(full, parts, strict=True))
        for args in ([2, 3], [3, 2]):
            run_map([a, b, c], [("sqrt", name, [1]), ("add", name, args), ("div", name, [0, 4])], [5], [y])
            assert_same(y, a / (np.sqrt(b) + c))


@pytest.mark.parametrize("dtype", [np.int32, np.uint32])
@pytest.mark.parametrize("counts", [(13, 19), (0, 32), (5, 3), (40, 1)], ids=str)
def test_shifts_joined_by_or(isa, counts, dtype):
    x = np.random.default_rng(0).integers(0, 2**32, 150).astype(dtype)
    left, right = (np.broadcast_to(np.array(count, dtype), x.shape) for count in counts)
    name, y = dtype_name(dtype), np.empty_like(x)
    for args in ([3, 4], [4, 3]):
        steps = [("shift_left", name, [0, 1]), ("shift_right", name, [0, 2]), ("bitwise_or", name, args)]
        run_map([x, left, right], steps, [5], [y])
        assert_same(y, x << left | x >> right)


@pytest.mark.parametrize("dtype", [*VECTOR_FLOATS, np.uint8, np.float64])
@pytest.mark.parametrize("shape", [(150, 131), (3, 500), (500, 3), (9, 17)], ids=str)
def test_transposed_inputs_and_outputs(isa, shape, dtype):
    x, y = (np.random.default_rng(0).integers(0, 100, each).astype(dtype) for each in (shape, shape[::-1]))
    plain, transposed = np.empty_like(x), np.empty_like(y)
    run_map([x, y.T], [("add", dtype_name(dtype), [0, 1])], [2, 2], [plain, transposed.T])
    assert_same(plain, x + y.T)
    assert_same(transposed.T, plain)


@pytest.mark.parametrize("product_dtype", VECTOR_FLOATS)
@pytest.mark.parametrize("shape", [(700, 1), (300, 3), (33, 10), (50, 70), (2, 1300), (2, 3, 9, 20)], ids=str)
def test_epilogues_over_random_views(isa, shape, product_dtype):
    rng = np.random.default_rng(2)
    a = rng.integers(0, 60, (*shape[:-1], 3)).astype(np.float32)
    b = rng.integers(0, 60, (*shape[:-2], 3, shape[-1])).astype(np.float32)
    product = (a @ b).astype(product_dtype).astype(np.float32)
    placeholder = (_popxl_engine.INDEX_SLOT, 0, dtype_name(product_dtype), shape, [0] * len(shape))
    index = (_popxl_engine.INDEX_SLOT, 0, "float32", shape, [0] * (len(shape) - 2) + [2, 1])
    steps = [
        ("cast", "float32", [0]),
        *((op, "float32", [i + 4, i + 1]) for i, op in enumerate(["mul", "sub", "add"])),
    ]
    for _ in range(8):
        scale = random_view(rng, shape, np.float32, True)
        y, copy = (random_view(rng, shape, np.float32, False) for _ in range(2))
        expected = product * scale - y + 2 * np.arange(shape[-2])[:, None] + np.arange(shape[-1])
        run_kernel("matmul", [a, b], map=([placeholder, scale, y, index], steps, [7, 4], [y, copy]))
        np.testing.assert_array_equal(y, expected)
        np.testing.assert_array_equal(copy, product)


def test_nothing_past_an_operand_is_touched(isa):
    page = np.frombuffer(mmap.mmap(-1, 2 * mmap.PAGESIZE), np.uint8)
    fence = ctypes.c_void_p(page.ctypes.data + mmap.PAGESIZE)
    assert ctypes.CDLL(None).mprotect(fence, ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    for dtype, size in itertools.product([*VECTOR_FLOATS, np.int8], range(1, 70)):
        x = page[: mmap.PAGESIZE].view(dtype)[-size:]
        x[:] = 3
        run_map(
            [x],
            [("cast", "float32", [0]), ("add", "float32", [1, 1]), ("cast", dtype_name(dtype), [2])],
            [3],
            [x],
        )
        assert (x == 6).all()


def test_an_output_may_repeat_an_element():
    y = np.zeros(1, np.float32)
    repeated = np.broadcast_to(y, 500_000)
    run_map([np.arange(500_000, dtype=np.float32)], [], [0], [repeated])
    assert y[0] == 499_999
    run_map([repeated], [("add", "float32", [0, 0])], [1], [repeated])
    assert y[0] == 999_998


def test_an_output_whose_rows_overlap_is_written_in_order(set_threads):
    set_threads(3)
    x = np.arange(512 * 4096, dtype=np.float32).reshape(512, 4096)
    y, expected = np.zeros((2, 511 * 2048 + 4096), np.float32)
    for index, row in enumerate(x):
        expected[index * 2048 :][:4096] = row
    rows = np.ndarray(x.shape, y.dtype, y, strides=(2048 * y.itemsize, y.itemsize))
    run_map([x], [], [0], [rows])
    assert_same(y, expected)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(1, 1), (5, 7), (40, 3), (3, 1100)], ids=str)
def test_index_inputs(isa, dtype, shape):
    rows, columns = np.indices(shape)
    for down, across in [(shape[1], 1), (1, 0), (0, 1), (0, 0), (-3, 2)]:
        y = np.empty(shape, dtype)
        run_map([(_popxl_engine.INDEX_SLOT, -2, dtype_name(dtype), shape, (down, across))], [], [0], [y])
        assert_same(y, (rows * down + columns * across - 2).astype(dtype))


def test_an_index_counts_in_64_bits():
    y = np.empty(3, np.int64)
    run_map([(_popxl_engine.INDEX_SLOT, 2**40, "int64", (3,), (2**33,))], [], [0], [y])
    assert y.tolist() == [2**40 + i * 2**33 for i in range(3)]


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (("frobnicate", "float32", [0]), "frobnicate is not an op"),
        (("add", "float32", [0]), "wrong number of arguments"),
        (("add", "float32", [0, 3]), "only earlier values"),
        (("add", "float32", [-1, 0]), "only earlier values"),
        (("add", "float32", [0, 1]), "arguments of one dtype"),
        (("add", "float16", [0, 0]), "add cannot give float16"),
        (("exp", "int32", [1]), "exp does not take int32"),
        (("equal", "float32", [0, 0]), "equal cannot give float32"),
        (("where", "float32", [1, 0, 0]), "bool condition"),
        (("where", "float32", [2, 1, 0]), "arguments of one dtype"),
        (("bitcast", "float64", [0]), "bitcast cannot give float64"),
        (("bitcast", "bool", [2]), "bitcast cannot give bool"),
        (("cast", "int8", [0]), "its result's dtype"),
    ],
)
def test_ill_typed_steps_are_refused(step, message):
    inputs = [np.zeros(3, dtype) for dtype in (np.float32, np.int32, bool)]
    with pytest.raises(ValueError, match=message):
        run_map(inputs, [step], [3], [np.zeros(3, np.float32)])


@pytest.mark.parametrize(
    ("results", "sizes", "message"),
    [
        ([], [], "needs an output"),
        ([0, 0], [3], "one result per output"),
        ([1], [3], "one of its values"),
        ([0], [4], "one shape"),
    ],
)
def test_mismatched_outputs_are_refused(results, sizes, message):
    with pytest.raises(ValueError, match=message):
        run_map([np.zeros(3)], [], results, [np.zeros(size) for size in sizes])
