"""Runs, and the host arrays that they take and fill."""

import contextlib

import numpy as np
import pytest

import popxl
from popxl import ops
from popxl.errors import CoreError, RunError
from tests.building import numbered, refused, store


@contextlib.contextmanager
def echo(shape=(2,), dtype=popxl.float32, transfers=1, replicas=1, count=None):
    """An attached session that copies one stream to another `count` times, and the streams."""
    ir = popxl.Ir(replication=replicas)
    ir.num_host_transfers = transfers
    with ir.main_graph:
        source, sink = popxl.h2d_stream(shape, dtype, "source"), popxl.d2h_stream(shape, dtype)
        ops.repeat(ir.create_graph(lambda: ops.host_store(sink, ops.host_load(source))), count or transfers)
    with popxl.Session(ir) as session:
        yield session, source, sink


@pytest.mark.parametrize(
    ("shape", "transfers", "replicas", "given", "host"),
    [
        ((), 1, 1, (), ()),
        ((), 1, 1, (1,), ()),
        ((1,), 1, 1, (), (1,)),
        ((2, 3), 1, 1, (1, 2, 1, 3), (2, 3)),
        ((2,), 3, 1, (3, 2), (3, 2)),
        ((2,), 3, 1, (5, 2), (3, 2)),
        ((2,), 1, 4, (4, 2), (4, 2)),
        ((2,), 3, 4, (5, 4, 2), (3, 4, 2)),
        ((), 3, 4, (3, 4, 1), (3, 4)),
        ((1,), 3, 4, (3, 4), (3, 4, 1)),
    ],
)
def test_shapes_that_fit(shape, transfers, replicas, given, host):
    with echo(shape, transfers=transfers, replicas=replicas) as (session, source, sink):
        first, second = (session.run({source: numbered(*given)})[sink] for _ in range(2))
        target = np.full(given, -1, np.float32)
        session.run_with_outputs({source: numbered(*given)}, {sink: target})
    assert type(first) is np.ndarray and not np.shares_memory(first, second)
    for result in (first, second):
        np.testing.assert_array_equal(result, numbered(*host), strict=True)
    assert target.ravel().tolist() == first.ravel().tolist() + [-1] * (target.size - first.size)


@pytest.mark.parametrize(
    ("shape", "transfers", "replicas", "given"),
    [
        ((2,), 1, 1, ()),
        ((2,), 1, 1, (3,)),
        ((2,), 1, 1, (2, 2)),
        ((2, 3), 1, 1, (3, 2)),
        ((2, 3), 1, 1, (6,)),
        ((), 3, 1, ()),
        ((2,), 3, 1, (2, 2)),
        ((2,), 3, 1, (3,)),
        ((2,), 1, 2, (3, 2)),
        ((2,), 3, 4, (4, 3, 2)),
    ],
)
def test_shapes_that_do_not_fit(shape, transfers, replicas, given):
    with echo(shape, transfers=transfers, replicas=replicas) as (session, source, sink):
        with refused(ValueError, "source.*must have"):
            session.run({source: numbered(*given)})
        with refused(ValueError, "must have"):
            session.run_with_outputs({source: session.create_host_outputs()[sink]}, {sink: numbered(*given)})


@pytest.mark.parametrize(
    ("stream", "given", "downcast", "accepted"),
    [
        ("float32", "float64", True, True),
        ("float32", "float64", False, False),
        ("int32", "int64", False, True),
        ("uint32", "uint64", True, True),
        ("float64", "float64", True, True),
        ("int64", "int64", True, True),
        ("uint64", "uint64", True, True),
        ("float8_143", "uint8", True, True),
        ("float8_143", "float32", True, False),
        ("float16", "float32", True, False),
        ("float32", "int32", True, False),
        ("uint32", "int64", True, False),
        ("int64", "int32", True, True),
        ("uint64", "uint32", False, True),
        ("float64", "float32", True, True),
        ("uint64", "int32", True, False),
        ("float64", "int32", True, False),
    ],
)
def test_input_dtypes(stream, given, downcast, accepted):
    data = np.array([1, 2**40 + 1 if stream == given else 64]).astype(given)
    with echo(dtype=popxl.dtype.from_name(stream)) as (session, source, sink):
        if accepted:
            result = session.run({source: data}, downcast)[sink]
            assert (result.dtype, result.astype(given).tolist()) == (source.dtype.as_numpy(), data.tolist())
        else:
            with refused(RunError, f"carries {stream}, but its array is {given}"):
                session.run({source: data}, downcast)


@pytest.mark.parametrize("dtype", [popxl.float16, popxl.uint8, popxl.bool, popxl.int64], ids=repr)
def test_python_numbers_take_the_streams_dtype(dtype):
    with echo((), dtype) as (session, source, sink):
        assert [session.run({source: value})[sink] for value in (1, [0.0], True)] == [1, 0, 1]


def test_streams_and_outputs_are_checked_before_anything_runs():
    with echo() as (session, source, sink):
        data, target = numbered(2), np.full(2, -1, np.float32)
        for inputs, outputs, error in [
            (None, {sink: target}, ValueError),
            ({source: data, sink: data}, {sink: target}, ValueError),
            ({"source": data}, {sink: target}, ValueError),
            ([data], {sink: target}, TypeError),
            ({source: None}, {sink: target}, TypeError),
            ({source: ["a", "b"]}, {sink: target}, TypeError),
            ({source: [[1], [1, 2]]}, {sink: target}, ValueError),
            ({source: data}, None, ValueError),
            ({source: data}, {sink: target, source: target}, ValueError),
            ({source: data}, {sink: [0, 0]}, TypeError),
            ({source: data}, {sink: np.zeros(2)}, ValueError),
            ({source: data}, {sink: np.zeros(2, target.dtype.newbyteorder())}, ValueError),
            ({source: data}, {sink: numbered(4)[::2]}, CoreError),
            ({source: data}, {sink: np.frombuffer(bytes(8), np.float32)}, CoreError),
        ]:
            with refused(error):
                session.run_with_outputs(inputs, outputs)
    assert target.tolist() == [-1, -1]


def test_an_output_may_be_a_slice_that_overlaps_an_input():
    with echo(transfers=2) as (session, source, sink):
        memory = numbered(3, 2)
        assert session.run_with_outputs({source: memory[:2]}, {sink: memory[1:]}) is None
    assert memory.tolist() == [[0, 1], [0, 1], [2, 3]]


def test_num_host_transfers_is_read_at_each_run_and_adds_no_loop():
    with echo(()) as (session, source, sink):
        session.ir.num_host_transfers = 3
        target = np.full(3, -1, np.float32)
        with pytest.warns(RuntimeWarning, match="is 3.*source makes 1.*unused") as caught:
            session.run_with_outputs({source: [7, 8, 9]}, {sink: target})
            assert (target.tolist(), session.run({source: [4, 5, 6]})[sink].tolist()) == (
                [7, -1, -1],
                [4, 0, 0],
            )
        assert [warning.filename for warning in caught] == [__file__]


def test_too_few_slots_are_refused_before_anything_runs():
    with echo((), transfers=2, count=3) as (session, source, sink):
        target = np.zeros(2, np.float32)
        with refused(RunError, "source.*num_host_transfers = 3"):
            session.run_with_outputs({source: [1, 2]}, {sink: target})
        session.ir.num_host_transfers = 3
        assert (target.tolist(), session.run({source: [1, 2, 3]})[sink].tolist()) == ([0, 0], [1, 2, 3])


@pytest.mark.filterwarnings("error")
def test_every_executed_load_advances_and_leaves_the_input_unchanged(ordered_ir):
    ordered_ir.num_host_transfers = 3
    source = popxl.h2d_stream((), popxl.float32)
    ops.call(ordered_ir.create_graph(lambda: ops.host_load(source)))
    loaded, data = ops.host_load(source), numbered(3)
    loaded += 10
    sink = store(loaded)
    with popxl.Session(ordered_ir, warn_unused_slots=False) as session:
        assert (session.run({source: data})[sink][0], data.tolist()) == (11, [0, 1, 2])


def test_only_reachable_streams_are_expected_as_a_set_in_creation_order(ir):
    dropped, *sources = [popxl.h2d_stream((), popxl.float32) for _ in range(9)]
    ir.create_graph(lambda: store(ops.host_load(dropped)) and None)
    for source in reversed(sources):
        ops.host_load(source)
    with popxl.Session(ir) as session:
        expected = session.expected_inputs()
        assert isinstance(expected, set) and list(expected) == sources
        assert session.run(dict.fromkeys(expected, 0)) == session.create_host_outputs() == {}
