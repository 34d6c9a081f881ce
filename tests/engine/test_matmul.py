"""The matmul kernel against NumPy in float64."""

import itertools

import _popxl_engine
import ml_dtypes
import numpy as np
import pytest

from tests.engine.harness import kernel_runner, run_kernel
from tests.engine.layouts import VECTOR_FLOATS, zeros

# (M, K, N), chosen so that between them they take every method, tail and way of blocking.
SIZES = [
    (1, 1, 1),
    (1, 67, 1),
    (1, 20011, 1),
    (1, 45, 131),
    (1, 700, 301),
    (1, 19, 4203),
    (2, 13, 8403),
    (131, 45, 1),
    (2, 33, 70),
    (3, 530, 261),
    (4, 17, 19),
    (7, 300, 333),
    (5, 1, 9),
    (32, 64, 128),
    (32, 128, 10),
    (128, 32, 10),
    (10, 300, 150),
    (203, 530, 10),
    (27, 4500, 32),
    (59, 77, 83),
    (101, 1100, 340),
    (1100, 9, 70),
    (20, 9, 1100),
]


def row_major(x):
    return x.copy()


def column_major(x):
    return x.swapaxes(-1, -2).copy().swapaxes(-1, -2)


def backwards(x):
    return x[..., ::-1, ::-1].copy()[..., ::-1, ::-1]


def surrounded(x, row_step=1, column_step=1):
    """A view inside NaNs, which spoil the product if they are read."""
    *batch, rows, columns = x.shape
    owner = np.full((*batch, rows * row_step + 2, columns * column_step + 3), np.nan, x.dtype)
    view = owner[..., 1:-1:row_step, 1:-2:column_step]
    view[...] = x
    return view


def scattered(x):
    return surrounded(x, 2, 3)


def surrounded_columns(x):
    return surrounded(x.swapaxes(-1, -2)).swapaxes(-1, -2)


def normal(shape, dtype=np.float32, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32).astype(dtype)


def matmul(a, b, dtype=None, layout=row_major):
    c = layout(np.full((*a.shape[:-1], b.shape[-1]), 99, dtype or a.dtype))
    run_kernel("matmul", [a, b], [c])
    return c


def exact(a, b):
    return a.astype(np.float64) @ b.astype(np.float64)


def assert_close(actual, expected, depth):
    rounding = float(ml_dtypes.finfo(actual.dtype).eps) * 0.51
    error = np.abs(actual - expected) - rounding * np.abs(expected)
    assert error.max() <= 3e-5 * depth**0.5


@pytest.mark.parametrize("dtype", VECTOR_FLOATS)
@pytest.mark.parametrize("size", SIZES, ids=str)
def test_sizes_and_layouts(isa, size, dtype):
    m, k, n = size
    a, b = normal((m, k), dtype), normal((k, n), dtype, seed=1)
    expected = exact(a, b)
    layouts = [
        *itertools.product([row_major, column_major], [row_major, column_major], [row_major]),
        (surrounded, surrounded, surrounded),
        (surrounded_columns, surrounded_columns, surrounded_columns),
        (surrounded, surrounded_columns, scattered),
        (scattered, backwards, column_major),
        (backwards, scattered, backwards),
    ]
    for a_layout, b_layout, c_layout in layouts:
        c = matmul(a_layout(a), b_layout(b), layout=c_layout)
        assert_close(c, expected, k)
        assert np.count_nonzero(~np.isnan(c if c.base is None else c.base)) == c.size


@pytest.mark.parametrize("b_layout", [surrounded, surrounded_columns])
def test_every_tile_shape(isa, b_layout):
    a, b = normal((13, 21)), normal((21, 80), seed=1)
    for m, n in itertools.product(range(1, 14), [1, 3, 4, 7, 8, 12, 16, 17, 32, 47, 48, 49, 64, 80]):
        assert_close(matmul(a[:m], b_layout(b[:, :n])), exact(a[:m], b[:, :n]), 21)


@pytest.mark.parametrize(("source", "target"), list(itertools.permutations(VECTOR_FLOATS, 2)))
@pytest.mark.parametrize("size", [(1, 700, 301), (59, 600, 83), (27, 4500, 32)], ids=str)
def test_mixed_precision(isa, size, source, target):
    m, k, n = size
    a, b = normal((m, k), source), normal((k, n), source, seed=1)
    assert_close(matmul(a, b, target), exact(a, b), k)


def batched_operands(m, k, n):
    """Pairs with batch axes (2, 3): separate, shared in each way, and interleaved like attention heads."""
    a, b = normal((2, 3, m, k)), normal((2, 3, k, n), seed=1)
    heads = normal((2, m, 3, k)).transpose(0, 2, 1, 3)
    for left in [a, heads, a[::-1, ::-1], np.broadcast_to(a[:1, :1], a.shape)]:
        for right in [b, b[:1, :1], b[:, :1], b[:1], column_major(b[:1, :1])]:
            yield left, np.broadcast_to(right, b.shape)


BATCHED_SIZES = [(1, 40, 50), (5, 3, 1), (37, 33, 70), (40, 64, 3), (6, 2100, 20)]


@pytest.mark.parametrize("layout", [row_major, column_major, surrounded])
@pytest.mark.parametrize("size", BATCHED_SIZES, ids=str)
def test_batches(size, layout):
    for a, b in batched_operands(*size):
        assert_close(matmul(a, b, layout=layout), exact(a, b), size[1])


@pytest.mark.parametrize("size", [(5, 3, 1), (37, 33, 70), (40, 64, 3), (70, 600, 150)], ids=str)
def test_batches_that_interleave_in_the_result(size):
    def interleaved(c):
        return c.transpose(2, 0, 1, 3).copy().transpose(1, 2, 0, 3)

    for a, b in itertools.islice(batched_operands(*size), 10):
        assert_close(matmul(a, b, layout=interleaved), exact(a, b), size[1])


@pytest.mark.parametrize("size", [(500, 200, 300), (400, 600, 150)], ids=str)
def test_threads_that_share_b_see_each_change_of_it(isa, set_threads, size):
    m, k, n = size
    a, b, c = normal((m, k)), column_major(normal((k, n))), zeros(m, n)
    for threads in (1, 3):
        set_threads(threads)
        multiply = kernel_runner("matmul", [a, b], [c])
        for _ in range(2):
            b *= -1
            multiply()
            assert_close(c, exact(a, b), k)


@pytest.mark.parametrize("size", [(1, 3, 1), (16, 1100, 70), (7, 40, 333)], ids=str)
def test_panels_stand_for_b(isa, size):
    m, k, n = size
    a, b, c, panels = normal((m, k)), normal((k, n), seed=1), zeros(m, n), zeros(k | 1, n + -n % 64)
    run_kernel("pack_panels", [backwards(b)], [panels])
    run_kernel("matmul", [a, np.zeros_like(b), panels], [c], {"panels": 1})
    assert_close(c, exact(a, b), k)
    for wrong in (panels[: k // 2, :n].copy(), panels[::-1], panels.astype(np.float16)):
        with pytest.raises(ValueError, match="room for the matrix"):
            kernel_runner("pack_panels", [b], [wrong])
        with pytest.raises(ValueError, match="room for the matrix"):
            kernel_runner("matmul", [a, b, wrong], [c], {"panels": 1})


def test_many_tiny_batches():
    a, b = normal((3001, 2, 3)), normal((3001, 3, 4))
    assert_close(matmul(a, b), exact(a, b), 3)


@pytest.mark.parametrize("m", [1, 30])
def test_broadcast_rows_and_columns(isa, m):
    for a_shape, b_shape in itertools.product([(m, 1), (1, 40), (1, 1)], [(40, 1), (1, 50), (1, 1)]):
        a, b = np.broadcast_to(normal(a_shape), (m, 40)), np.broadcast_to(normal(b_shape), (40, 50))
        assert_close(matmul(a, b), exact(a, b), 40)


@pytest.mark.parametrize("dtype", [*VECTOR_FLOATS, "float64", "int32"])
@pytest.mark.parametrize("size", [(2, 300, 0, 270), (2, 0, 3, 4), (2, 3, 4, 0), (0, 3, 4, 5)], ids=str)
def test_empty_operands(size, dtype):
    batch, m, k, n = size
    for layout in [row_major, column_major]:
        c = matmul(np.ones((batch, m, k), dtype), np.ones((batch, k, n), dtype), layout=layout)
        np.testing.assert_array_equal(c, np.zeros((batch, m, n)))


@pytest.mark.parametrize("layout", [row_major, column_major])
@pytest.mark.parametrize("m", [1, 3, 29])
def test_nan_and_infinity_propagate(isa, m, layout):
    a, b = np.ones((m, 21), np.float32), np.ones((21, 37), np.float32)
    a[0, 20] = 0
    b[20, 36], b[3, 2], b[0, 5] = np.inf, np.nan, -np.inf
    with np.errstate(invalid="ignore"):
        expected = (a[:, :, None] * b).sum(axis=1)
    np.testing.assert_array_equal(matmul(a, layout(b)), expected)


@pytest.mark.parametrize("layout", [row_major, column_major])
@pytest.mark.parametrize("size", [(1, 900, 1001), (3, 70, 9001), (27, 9000, 32), (211, 600, 301)], ids=str)
def test_thread_count_changes_no_bit(isa, set_threads, size, layout):
    m, k, n = size
    a, b = normal((m, k)), layout(normal((k, n)))
    results = []
    for threads in [1, 2, 3, 7]:
        set_threads(threads)
        results.append(matmul(a, b).tobytes())
    assert len(set(results)) == 1


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64"])
def test_integers_wrap(dtype):
    rng, limits = np.random.default_rng(0), np.iinfo(dtype)
    a = rng.integers(limits.min, limits.max, (2, 35, 9), dtype)
    b = rng.integers(limits.min, limits.max, (2, 9, 530), dtype)
    np.testing.assert_array_equal(matmul(backwards(a), column_major(b)), a @ b)


@pytest.mark.parametrize("dtype", [np.float64, np.complex64, np.complex128])
def test_wide_floats(dtype):
    a, b = normal((2, 35, 50), dtype), normal((2, 50, 70), dtype)
    if a.dtype.kind == "c":
        a, b = a + 1j * a[::-1], b - 1j * b[::-1]
    expected = a.astype(np.complex128) @ b.astype(np.complex128)
    c = matmul(column_major(a), b, layout=backwards)
    np.testing.assert_allclose(c, expected, rtol=0, atol=500 * np.finfo(dtype).eps)


def placeholder(shape, dtype="float32"):
    return _popxl_engine.INDEX_SLOT, 0, dtype, shape, [0] * len(shape)


def accumulate(a, b, total):
    """total += a @ b, which goes wrong if the epilogue sees an element twice or never."""
    epilogue = [placeholder(total.shape), total], [("add", "float32", [0, 1])], [2], [total]
    run_kernel("matmul", [a, b], map=epilogue)


@pytest.mark.parametrize("size", [*SIZES, (300, 0, 270)], ids=str)
def test_epilogue_sees_each_element_once(isa, size):
    m, k, n = size
    a, b, before = normal((m, k)), normal((k, n), seed=1), normal((m, n), seed=2)
    for a_layout, b_layout in itertools.product([row_major, column_major], repeat=2):
        total = before.copy()
        accumulate(a_layout(a), b_layout(b), total)
        assert_close(total, before + exact(a, b), k)


@pytest.mark.parametrize("size", BATCHED_SIZES, ids=str)
def test_epilogue_over_batches(size):
    for a, b in batched_operands(*size):
        before = normal((2, 3, size[0], size[2]), seed=2)
        total = surrounded(before)
        accumulate(a, b, total)
        assert_close(total, before + exact(a, b), size[1])


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_epilogue_takes_the_rounded_product(isa, dtype):
    a, b, bias = (normal(shape, dtype) for shape in [(59, 600), (600, 83), (83,)])
    c = np.empty((59, 83), dtype)
    inputs = [placeholder(c.shape, dtype), np.broadcast_to(bias, c.shape)]
    steps = [("add", dtype, [0, 1]), ("relu", dtype, [2])]
    run_kernel("matmul", [a, b], map=(inputs, steps, [3], [c]))
    np.testing.assert_array_equal(c, np.maximum(matmul(a, b) + bias, 0))


def test_the_cache_tells_apart_two_dtypes_in_the_same_memory(isa):
    bits = normal((300, 200), np.float16).view(np.uint16)
    plan, arrays, products = _popxl_engine.Plan(1), [bits], []

    def operand(slot, dtype, shape):
        return slot, 0, dtype, shape, (shape[1], 1)

    weights = plan.add_slot(bits.nbytes, 2, writable=False, external=True)
    plan.begin_function([])
    for dtype in ("float16", "bfloat16"):
        a, c = normal((64, 300), dtype), zeros(64, 200)
        left, result = (plan.add_slot(x.nbytes, x.itemsize, writable=True, external=True) for x in (a, c))
        reads = [operand(left, dtype, a.shape), operand(weights, dtype, bits.shape)]
        plan.kernel("matmul", reads, [operand(result, "float32", c.shape)], {"read_only": [1]}, None)
        arrays += [a, c]
        products.append((c, matmul(a, bits.view(dtype), np.float32)))
    executor = _popxl_engine.Executor(plan)
    for slot, array in enumerate(arrays):
        executor.bind(slot, 0, array)
    for run in range(3):
        if run == 2:
            bits[...] = 0  # unannounced, so only a cached copy still gives the product
        executor.run([], [], 1)
        for found, expected in products:
            np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize(
    ("reads", "writes", "message"),
    [
        ([zeros(2, 2)], [zeros(2, 2)], "two operands"),
        ([zeros(2, 2), zeros(2, 2)], [], "one operand"),
        ([zeros(2), zeros(2)], [zeros(2)], "rank"),
        ([zeros(1, 2, 2), zeros(2, 2)], [zeros(1, 2, 2)], "rank"),
        ([zeros(3, 2, 2), zeros(1, 2, 2)], [zeros(3, 2, 2)], "batch axes"),
        ([zeros(2, 3), zeros(4, 2)], [zeros(2, 2)], "inner sizes"),
        ([zeros(2, 3), zeros(3, 4)], [zeros(4, 2)], "wrong shape"),
        ([zeros(2, 2), zeros(2, 2, dtype="float16")], [zeros(2, 2)], "share a dtype"),
        ([zeros(2, 2, dtype="bfloat16"), zeros(2, 2, dtype="float16")], [zeros(2, 2)], "share a dtype"),
        ([zeros(2, 2), zeros(2, 2)], [zeros(2, 2, dtype="float64")], "wrong dtype"),
        ([zeros(2, 2, dtype="int8")] * 2, [zeros(2, 2, dtype="int32")], "wrong dtype"),
        ([zeros(2, 2, dtype=bool)] * 2, [zeros(2, 2, dtype=bool)], "bool"),
    ],
)
def test_rejected_specs(reads, writes, message):
    with pytest.raises(ValueError, match=message):
        kernel_runner("matmul", reads, writes)


@pytest.mark.parametrize(
    ("dtype", "product", "writes", "message"),
    [
        ("float32", placeholder((2, 2)), [zeros(2, 2)], "writes nothing"),
        ("float32", zeros(2, 2), [], "placeholder"),
        ("float32", placeholder((2, 3)), [], "wrong shape"),
        ("int32", placeholder((2, 2), "int32"), [], "a float of 16 or 32 bits"),
    ],
)
def test_rejected_epilogues(dtype, product, writes, message):
    a, c = zeros(2, 2, dtype=dtype), zeros(2, 2, dtype=dtype)
    with pytest.raises(ValueError, match=message):
        kernel_runner("matmul", [a, a], writes, map=([product], [], [0], [c]))


@pytest.mark.parametrize("size", [(1000, 260, 250), (250, 1030, 250)], ids=str)
def test_last_blocks_in_strips_and_parts_in_bands_give_one_result_on_any_threads(size):
    m, k, n = size
    a, b, original = column_major(normal((m, k))), normal((k, n), seed=1), _popxl_engine.thread_count()
    try:
        found = [_popxl_engine.set_thread_count(count) or matmul(a, b) for count in (1, 2, 3, 7)]
    finally:
        _popxl_engine.set_thread_count(original)
    assert_close(found[0], exact(a, b), k)
    assert all(np.array_equal(each, found[0]) for each in found)
