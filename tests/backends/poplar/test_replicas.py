"""Branches, checks, host calls and weights under replication, where Poplar's rules are strictest."""

import struct
from types import SimpleNamespace

import numpy as np
import pytest

import popxl
from popxl import ops
from popxl.errors import BadValueError, DeviceApplicationError, RunError
from popxl.extending import host_function
from popxl.ops.collectives.primitives import all_to_all_rows
from tests.backends.poplar.test_export import code_of
from tests.building import store

START = np.arange(32, dtype=np.float32)


def load(dtype, *shape):
    stream = popxl.h2d_stream(shape, dtype)
    return stream, ops.host_load(stream)


def when(condition, function):
    ir = popxl.gir()
    ops.conditional(condition, ir.create_graph(function), ir.create_graph(lambda: None))


@pytest.fixture(scope="module")
def program(sdk):
    ir, seen = popxl.Ir(replication=2), []

    def note(label, t, condition=None):
        popxl.call_host(lambda replica, array: seen.append((label, replica, array.tolist())), [t], condition)

    def on_host(replica, x):
        return [x * (replica + 2), np.int8([replica, 7, 9])]

    def every_other(step):
        when(ops.equal(step, popxl.constant(1)), lambda: ops.host_store(rare, popxl.constant(5.0)))
        return step + 1

    def private(x):
        scale = ops.cast(x[0], popxl.int32)
        scaled = ops.pow2scale_cast_to_fp8(x, scale, popxl.float8_143)
        note("branch", ops.pow2scale_cast_from_fp8(scaled, -scale, popxl.float32))

    with ir.main_graph, popxl.in_sequence():
        (source, x), (flags, flag), (gates, gate) = load(popxl.float32, 2), load(popxl.bool), load(popxl.bool)
        (rows, row), rare = load(popxl.int32), popxl.d2h_stream((), popxl.float32)
        buffer, stored = popxl.remote_buffer((2,), popxl.float32, 2), []
        stored += [popxl.remote_variable(np.float32([i, i]), buffer, i) for i in range(2)]
        ops.remote_store(buffer, row, x)
        ops.conditional(flag, ir.create_graph(private, x), ir.create_graph(lambda _: None, x), [x], [x])
        note("when", x, flag)
        ops.repeat(ir.create_graph(every_other, popxl.constant(0)), 3, popxl.constant(0))
        summed = popxl.d2h_stream((), popxl.int32)
        when(gate, lambda: ops.host_store(summed, ops.collectives.replicated_all_reduce(popxl.constant(3))))
        answers = [
            store(t) for t in host_function(on_host, [x], [x.spec, popxl.TensorSpec((3,), popxl.int8)])
        ]
        drifting, other, fixed = (popxl.variable(START + i) for i in range(3))
        ops.add_(drifting, ops.cast(ops.replication_index(), popxl.float32))
        ops.add_(other, fixed)
        drift = store(drifting)
        store(ops.sqrt(ops.collectives.replicated_all_reduce(ops.sqrt(x[1]))))
    session = popxl.Session(ir, "ipu_hw", False, debug="nan", warn_unused_slots=False)

    def run(x=((1, 2), (3, 4)), flag=(False, True), gate=(True, True), row=(0, 0)):
        seen.clear()
        feeds = {source: np.float32(x), flags: np.array(flag), gates: np.array(gate), rows: np.int32(row)}
        return session.run(feeds)

    return SimpleNamespace(**locals())


def test_streams_collectives_and_host_calls_work_in_branches(program):
    with program.session:
        found = program.run()
        assert program.seen == [("branch", 1, [3, 4]), ("when", 1, [3, 4])]
        assert (found[program.rare].tolist(), found[program.summed].tolist()) == ([5, 5], [6, 6])
        assert [found[s].tolist() for s in program.answers] == [[[2, 4], [9, 12]], [[0, 7, 9], [1, 7, 9]]]
        program.run(flag=(True, False), gate=(False, False))
        assert program.seen == [("branch", 0, [1, 2]), ("when", 0, [1, 2])]


def test_replicas_that_disagree_around_a_stream_are_a_clear_error(program):
    words = (
        r"conditional at .*test_replicas.py:\d+ is true on replica 1 but false on another, and a branch holds"
    )
    with program.session, pytest.raises(RunError, match=words):
        program.run(gate=(False, True))


def test_the_first_failed_check_is_reported_from_any_branch_or_replica(program):
    with program.session:
        with pytest.raises(DeviceApplicationError, match="on replica 1: log2_scale is 40"):
            program.run(x=((50, 2), (40, 4)))
        assert not program.seen
    with program.session, pytest.raises(BadValueError, match=r"sqrt at .* gave nan.* replica 1"):
        program.run(x=((1, 2), (3, -4)))  # replica 0 gets the NaN later


def test_a_store_at_a_bad_offset_overwrites_nothing(program):
    with program.session:
        for offset in (2, -1):
            with pytest.raises(RunError, match=f"got the offset {offset} on replica 0"):
                program.run(row=(offset, 0))
        program.session.weights_to_host(accept_partial=True)
        assert [program.session.get_tensor_data(v).tolist() for v in program.stored] == [[0, 0], [1, 1]]
        for variable, value in ((program.drifting, START), (program.other, START + 1)):
            program.session.write_variable_data(variable, value)


def test_shared_weights_are_broadcast_and_those_that_drift_stay_apart(program, traffic):
    with program.session:
        program.session.write_variable_data(program.drifting, START)
        program.run()
        sent = [words for words in traffic() if words[0] == "sent"]
        assert not [handle for _, handle, _ in sent if handle.startswith("upload")]
        assert [int(size) for _, handle, size in sent if handle.startswith("broadcast")].count(256) == 1
        program.session.write_variable_data(program.other, START)  # it travels with the one that drifts
        np.testing.assert_array_equal(program.run()[program.drift], [START, START + 2])
        np.testing.assert_array_equal(program.session.get_tensor_data(program.other), 2 * START + 2)


@pytest.mark.parametrize(
    ("condition", "collectives"),
    [
        (lambda: ops.collectives.replicated_all_reduce(load(popxl.bool)[1], "or"), 1),
        (
            lambda: ops.collectives.replicated_all_reduce(
                load(popxl.bool)[1], "or", popxl.gir().replica_grouping(1, 2)
            ),
            2,
        ),
        (lambda: load(popxl.bool)[1], 1),
        (lambda: popxl.variable(True, popxl.bool), 1),
        (lambda: ops.equal(ops.replication_index(), popxl.constant(0)), 1),
    ],
)
def test_a_condition_is_compared_unless_it_is_proved_equal(tmp_path, condition, collectives):
    ir = popxl.Ir(replication=4)
    with ir.main_graph:
        sink = popxl.d2h_stream((), popxl.int32)
        when(condition(), lambda: ops.host_store(sink, popxl.constant(1)))
    code = code_of(popxl.export_poplar(ir, tmp_path))["graphs_0.cpp"]
    assert (code.count("allReduceCrossReplica"), code.count("AssumeEqualAcrossReplicas")) == (collectives, 1)


def test_all_to_all_is_one_call(tmp_path):
    ir = popxl.Ir(replication=2)
    with ir.main_graph:
        store(all_to_all_rows(load(popxl.float32, 2, 3)[1], ir.replica_grouping()))
    code = code_of(popxl.export_poplar(ir, tmp_path))["graphs_0.cpp"]
    assert (code.count("CrossReplica("), code.count("allToAllCrossReplica(")) == (1, 1)


def test_an_export_stores_each_groups_weights_once(tmp_path):
    ir = popxl.Ir(replication=256)
    with ir.main_graph:
        halves = popxl.variable(np.stack([START + 1, START + 2]), replica_grouping=ir.replica_grouping(2))
        store(halves * popxl.variable(START))
    records = [(0, 0, 128, 128, *range(group, 256, 2)) for group in (0, 1)] + [(1, 0, 128, 1, 2**32 - 1)]
    values = (START + 1, START + 2, START)
    expected = b"".join(
        struct.pack(f"<{len(r)}Q", *r) + v.tobytes() for r, v in zip(records, values, strict=True)
    )
    assert (
        popxl.export_poplar(ir, tmp_path) / "data/weights.bin"
    ).read_bytes() == b"popxl weights 2\n" + expected


def test_neighbouring_remote_transfers_are_one_exchange(ordered_ir, tmp_path):
    first, second, third = (popxl.remote_buffer((), popxl.int32, 2) for _ in range(3))
    loaded = [ops.remote_load(first, 0), ops.remote_load(second, 0)]
    loaded += [ops.remote_load(third, loaded[0]), ops.remote_load(third, 1)]
    for t in loaded:
        store(t)
    lines = code_of(popxl.export_poplar(ordered_ir, tmp_path))["graphs_0.cpp"].split()
    calls = [word[2] for word in lines if word.startswith(("m.remoteLoad(", "m.exchange("))]
    assert "".join(calls) == "rrerere"
