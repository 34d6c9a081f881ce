"""Each map is legal in the form that it gets, and avoids that form's faults. Maxima handle infinities."""

import re

import numpy as np
import pytest

import popxl
from popxl import ops
from tests.backends.poplar.conftest import ON_IPUS
from tests.ops.programs import build
from tests.ops.table import as_list

INF, NAN = np.inf, np.nan
X = np.array([[1, -2, INF], [0.5, NAN, -INF]], np.float32)
ROW = np.array([1, 0, INF], np.float32)
MASK = np.array([[1, 0, 1], [0, 0, 1]], np.float32)
BYTES = np.array([[100, -100, 7], [127, -128, 0]], np.int8)
LONGS = np.array([[10**12 + 7, -(10**15) - 3, 5], [2**63 - 1, -(2**63), -1]], np.int64)
UNSIGNED = LONGS.astype(np.uint64)
COUNTS = np.array([0, 33, 64], np.uint64)
SQUARES = np.array([0, 15, 4097**2 - 1, 4097**2, 46340**2 - 1, 2**32 - 1], np.uint32)
PEAKS = np.array([[-INF] * 4, [-INF, -INF, -65504, -INF], [INF] * 4, [1, -INF, NAN, 2]], np.float16)
FIELD = PEAKS[None, :3]


def polynomial(x):
    total = x
    for _ in range(11):
        total = 1 + x * total
    return total


def added_in_float32(t, other):
    return ops.var_updates.copy_var_update_(t, ops.cast(ops.cast(t, popxl.float32) + other, t.dtype))


def less_one_hot(x, labels, classes):
    return (x - ops.cast(ops.equal(labels, classes), x.dtype)) * 2 + 1


def shifted(t, count):
    return ops.shift_right(t, popxl.constant(count, t.dtype, downcast=False))


# A function, its arguments, and NumPy's results.
CASES = {
    "mask": (lambda x, m: x + (1 - m) * -1e9, [X, MASK], X + (1 - MASK) * np.float32(-1e9)),
    "tiny number": (lambda m: -m * 1e-30, [MASK], -MASK * np.float32(1e-30)),
    "isnan": (lambda a, b: ops.isnan(a + b), [X, X], np.isnan(X)),
    "not isinf": (lambda x: ops.logical_not(ops.isinf(x)), [X], ~np.isinf(X)),
    "bytes in place": (ops.add_, [BYTES, BYTES], BYTES + BYTES),
    "halves in place": (added_in_float32, [MASK.astype(np.float16), ROW], (MASK + ROW).astype(np.float16)),
    "narrowed": (
        lambda t: [ops.cast(t, dtype) for dtype in (popxl.int32, popxl.int8, popxl.float32)],
        [LONGS],
        [LONGS.astype(dtype) for dtype in (np.int32, np.int8, np.float32)],
    ),
    "narrowed broadcast": (
        lambda t: ops.cast(ops.broadcast_to(t, (2, 3)), popxl.int16),
        [LONGS[0]],
        LONGS[[0, 0]].astype(np.int16),
    ),
    "where": (ops.where, [MASK[0] > 0, LONGS, LONGS[1]], np.where(MASK[0], LONGS, LONGS[1])),
    "shift": (
        lambda t, count: [ops.shift_right(t, count), shifted(t, 4)],
        [UNSIGNED, COUNTS],
        [np.where(COUNTS < 64, UNSIGNED >> COUNTS % 64, 0), UNSIGNED >> 4],
    ),
    "remainder": (lambda t: t % 10, [LONGS], np.fmod(LONGS, 10)),
    "long bound": (lambda t: ops.clip(t, min=0), [LONGS], np.maximum(LONGS, 0)),
    "one-hot": (less_one_hot, [MASK, LONGS[:, 2:], LONGS[0]], (MASK - (LONGS[:, 2:] == LONGS[0])) * 2 + 1),
    "nested": (polynomial, [MASK], polynomial(MASK)),
    "power": (lambda t: (t + 1) ** 3 - 1, [BYTES], (BYTES + 1) ** 3 - 1),
    "root": (ops.sqrt, [SQUARES], np.sqrt(SQUARES.astype(float)).astype(np.uint32)),
    "extremes": (
        lambda t: [ops.max(t, 1), ops.min(t, 1), ops.max(ops.cast(t, popxl.float32), 1), ops.argmax(t, 1)],
        [PEAKS],
        [PEAKS.max(1), PEAKS.min(1), PEAKS.max(1).astype(np.float32), PEAKS.argmax(1).astype(np.int32)],
    ),
    "pools": (
        lambda t: [ops.max_pool(t, (2,), (2,)), ops.max_pool(ops.cast(t, popxl.float32), (4,))],
        [FIELD],
        [FIELD.reshape(1, 3, 2, 2).max(3), FIELD.max(2, keepdims=True).astype(np.float32)],
    ),
    "softmax": (lambda t: ops.softmax(t, 1), [PEAKS[:2]], np.array([[NAN] * 4, [0, 0, 1, 0]], np.float16)),
}


@pytest.fixture(scope="module")
def results(sdk):
    """Those of each case, from one program."""
    counts = []

    def every_case(*tensors):
        remaining = iter(tensors)
        found = [as_list(f(*(next(remaining) for _ in arrays))) for f, arrays, _ in CASES.values()]
        counts.extend(map(len, found))
        return [t for ts in found for t in ts]

    ir, feeds, outputs = build(every_case, [a for _, arrays, _ in CASES.values() for a in arrays])
    with popxl.Session(ir, "ipu_hw") as session:
        values = map(session.run(feeds).get, outputs)
    return {name: [next(values) for _ in range(count)] for name, count in zip(CASES, counts, strict=True)}


@pytest.mark.parametrize("name", CASES)
def test_what_meets_a_fault_of_poplibs_agrees_with_numpy(results, name):
    for found, expected in zip(results[name], as_list(CASES[name][2]), strict=True):
        if ON_IPUS and expected.dtype.kind == "f":
            np.testing.assert_allclose(found, expected, rtol=1e-3)
        else:
            np.testing.assert_array_equal(found, expected, strict=True)


@pytest.mark.parametrize(
    ("function", "arrays", "forms"),
    [
        pytest.param(lambda x, y: x + y, [X, X], ["Stepwise"], id="one operation"),
        pytest.param(lambda x, b: ops.tanh(x * 2 + b) * x, [X, ROW], ["Fused"], id="a broadcast"),
        pytest.param(lambda x, a, b: x * a + b, [X, ROW, ROW], ["Stepwise"], id="mostly broadcasts"),
        pytest.param(less_one_hot, [X, LONGS[:, 2:], LONGS[0]], ["Stepwise", "Fused"], id="two broadcasts"),
        pytest.param(lambda x: ops.exp(x) * x - INF, [X], ["Fused"], id="an infinity"),
        pytest.param(
            lambda t: ops.exp(ops.cast(t, popxl.float32) * 2) + 1, [BYTES], ["Stepwise", "Fused"], id="bytes"
        ),
    ],
)
def test_a_tree_is_one_codelet_where_that_saves_passes(tmp_path, function, arrays, forms):
    code = (popxl.export_poplar(build(function, arrays)[0], tmp_path) / "graphs_0.cpp").read_text()
    assert re.findall(r"popops::map.*, k(\w+)\);", code) == forms
