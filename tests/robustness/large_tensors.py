"""Tensors of more than 2**31 elements, for `make test-large`. No test holds more than three, or 6.5 GB."""

import numpy as np
import pytest

import popxl
from popxl import ops
from tests.building import store

PERIOD = 251  # a prime, so that an offset which wraps at a power of two reads another value
ROWS = 2**31 // PERIOD + 1000
SIZE = ROWS * PERIOD
ROW = np.arange(PERIOD, dtype=np.uint8)
FAR = [0, 2**31 - 1, 2**31, 2**31 + 1, SIZE - 1]


@pytest.fixture(scope="module")
def data():
    """Position p holds p % PERIOD, except that the last holds 255."""
    array = np.tile(ROW, ROWS)
    array[-1] = 255
    return array


def run(build, data):
    with popxl.Ir().main_graph as main, popxl.in_sequence():
        source = popxl.h2d_stream(data.shape, popxl.uint8)
        streams = [store(t) for t in build(ops.host_load(source))]
    with popxl.Session(main.ir) as session:
        outputs = session.run({source: data})
    return [outputs[stream] for stream in streams]


def assert_same(actual, expected_from, data):
    for start in range(0, SIZE, 2**26):
        part = slice(start, start + 2**26)
        assert np.array_equal(actual[part], expected_from(data[part])), f"from {start}"


def test_elementwise_and_transfers(data):
    (result,) = run(lambda t: [t * 3 + 1], data)
    assert_same(result, lambda part: part * np.uint8(3) + np.uint8(1), data)


def test_a_reversed_copy(data):
    (result,) = run(lambda t: [t[::-1]], data)
    assert_same(result[::-1], lambda part: part, data)


def test_reductions(data):
    def build(t):
        matrix = t.reshape_((ROWS, PERIOD))
        return ops.max(t), ops.sum(t), ops.max(matrix, 0), ops.argmax(ops.max(matrix, 1))

    greatest, total, columns, row = run(build, data)
    assert (greatest, total, row) == (255, (ROWS * int(ROW.sum()) + 5) % 256, ROWS - 1)
    assert columns.tolist() == [*ROW[:-1], 255]


def test_slices_and_gathers(data):
    def build(t):
        matrix, last_row = t.reshape_((ROWS, PERIOD)), popxl.constant([ROWS - 1], popxl.uint32)
        return (
            t[2**31 - 5 : 2**31 + 5],
            t[5 :: 2**30],
            matrix.T[:, -1],
            ops.gather(t, popxl.constant(FAR, popxl.uint32)),
            ops.gather(t, popxl.constant(FAR, popxl.int64)),
            ops.gather(matrix, last_row),
            ops.dynamic_slice(matrix, last_row, [0], [1], True),
            ops.dynamic_slice(t, popxl.constant([SIZE - 3], popxl.uint32), [0], [3], True),
        )

    last = data[-PERIOD:]
    expected = (
        data[2**31 - 5 : 2**31 + 5],
        data[5 :: 2**30],
        last,
        data[FAR],
        data[FAR],
        [last],
        [last],
        last[-3:],
    )
    for actual, wanted in zip(run(build, data), expected, strict=True):
        np.testing.assert_array_equal(actual, wanted)


def test_a_variable_is_written_in_place_and_read_back(data):
    with popxl.Ir().main_graph as main, popxl.in_sequence():
        variable = popxl.variable(data)
        variable += 1
        at, patch = popxl.constant([2**31 + 7], popxl.uint32), popxl.constant([0, 0], popxl.uint8)
        ops.dynamic_update_(variable, at, patch, [0], [2], True)
    with popxl.Session(main.ir) as session:
        session.run()
    result = session.get_tensor_data(variable)
    assert result[2**31 + 7 : 2**31 + 9].tolist() == [0, 0]
    result[2**31 + 7 : 2**31 + 9] = data[2**31 + 7 : 2**31 + 9] + 1
    assert_same(result, lambda part: part + np.uint8(1), data)
