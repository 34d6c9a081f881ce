"""Whole map programs: layouts, aliasing, index inputs and the programs that are refused."""

import numpy as np
import pytest

from popxl import _engine
from tests.engine.harness import dtype_name
from tests.engine.map_harness import DTYPES, assert_same, run_map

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

    owners = [output if output.base is None else output.base for output in outputs]
    for output, result in zip(outputs, results, strict=True):
        before, output[...] = output.copy(), values[result]
        values.append(owners[len(values) - len(inputs) - len(steps)].copy())
        output[...] = before
    run_map(inputs, steps, results, outputs)
    for owner, expected in zip(owners, values[-len(owners) :], strict=True):
        np.testing.assert_array_equal(owner, expected)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_random_programs_over_random_views(isa, shape):
    rng = np.random.default_rng(0)
    for dtype in [np.float32, np.float16, np.int32, np.uint8, np.float64] * 12:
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
    for dtype in (np.float32, np.float16, np.int8):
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


def test_an_output_may_repeat_an_element():
    y = np.zeros(1, np.float32)
    repeated = np.broadcast_to(y, 500_000)
    run_map([np.arange(500_000, dtype=np.float32)], [], [0], [repeated])
    assert y[0] == 499_999


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(1, 1), (5, 7), (40, 3), (3, 1100)], ids=str)
def test_index_inputs(isa, dtype, shape):
    rows, columns = np.indices(shape)
    for down, across in [(shape[1], 1), (1, 0), (0, 1), (0, 0), (-3, 2)]:
        y = np.empty(shape, dtype)
        run_map([(_engine.INDEX_SLOT, -2, dtype_name(dtype), shape, (down, across))], [], [0], [y])
        assert_same(y, (rows * down + columns * across - 2).astype(dtype))


def test_an_index_counts_in_64_bits():
    y = np.empty(3, np.int64)
    run_map([(_engine.INDEX_SLOT, 2**40, "int64", (3,), (2**33,))], [], [0], [y])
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
