"""Variables in remote buffers, whole and sharded."""

import pytest
from numpy.testing import assert_array_equal

import popxl
from popxl import ops
from popxl.backends import CpuBackend, ReferenceBackend
from popxl.errors import CoreError
from tests.building import numbered, store


def numbers(*shape):
    """Data with no zero, which would pass for padding."""
    return numbered(*shape) + 1


def negate_entry(buffer, offset=0):
    """Negate an entry on each run, and return a stream of it as it was."""
    loaded = ops.remote_load(buffer, offset)
    ops.remote_store(buffer, offset, -loaded)
    return store(loaded)


@pytest.mark.parametrize("backend", [CpuBackend, ReferenceBackend])
def test_variables_share_a_buffer_and_a_write_changes_only_its_own(backend):
    ir = popxl.Ir(2)
    with ir.main_graph:
        buffer = popxl.remote_buffer((2, 3), popxl.float32)
        a, b = (popxl.remote_variable(numbers(2, 3) * offset, buffer, offset) for offset in (1, 2))
        streams = [negate_entry(buffer, offset) for offset in range(3)]
    buffer.entries = 3
    assert a.location_info.isRemote() and not a.location_info.isSharded()
    with popxl.Session(ir, options=popxl.CompilationOptions(backend=backend())) as session:
        first = session.run()
        session.write_variable_data(a, 5 * numbers(2, 3))
        second = session.run()
    for stream, before, after in zip(streams, (0, 1, 2), (0, 5, -2), strict=True):
        assert_array_equal(
            [first[stream], second[stream]], [[numbers(2, 3) * n] * 2 for n in (before, after)]
        )
    assert_array_equal(session.get_tensor_data(a), -5 * numbers(2, 3))
    assert_array_equal(session.get_tensor_data(b), 2 * numbers(2, 3))


@pytest.mark.parametrize(
    ("room", "loaded", "read"),
    [(3, [1, 2, 3], [[-1, -2], [-3, 4]]), (5, [1, 2, 3, 4, 0], [[-1, -2], [-3, -4]])],
)
def test_transfers_move_as_many_elements_as_the_shorter_side_has(room, loaded, read):
    ir = popxl.Ir()
    with ir.main_graph:
        buffer = popxl.remote_buffer((room,), popxl.float32, 2)
        w = popxl.remote_variable(numbers(2, 2), buffer)
        entry, neighbour = negate_entry(buffer), negate_entry(buffer, 1)
    with popxl.Session(ir) as session:
        outputs = session.run()
    assert outputs[entry].tolist() == loaded and not outputs[neighbour].any()
    assert session.get_tensor_data(w).tolist() == read


def test_a_remote_variable_that_no_op_loads_stays_readable_and_writable():
    ir = popxl.Ir()
    with ir.main_graph:
        w = popxl.remote_variable(numbers(3), popxl.remote_buffer((3,), popxl.float32))
        ops.init((), popxl.float32)
    with popxl.Session(ir) as session:
        session.write_variable_data(w, -numbers(3))
        session.run()
        assert_array_equal(session.get_tensor_data(w), -numbers(3))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda buffer: popxl.remote_variable(numbers(3), buffer, 1), "offset 1"),
        (lambda buffer: popxl.remote_variable(numbers(3), buffer, -1), "offset -1"),
        (lambda buffer: popxl.remote_variable(numbers(3), buffer, dtype=popxl.float16), "holds float32"),
        (lambda buffer: ops.relu(popxl.remote_variable(numbers(3), buffer)), "remote_load"),
        (lambda buffer: ops.relu(popxl.replica_sharded_variable(numbers(3))[0]), "its shard"),
    ],
)
def test_the_session_refuses_a_misused_remote_variable(build, message):
    ir = popxl.Ir(2)
    with ir.main_graph:
        buffer = popxl.remote_buffer((3,), popxl.float32)
        negate_entry(buffer)
        build(buffer)
    with pytest.raises(CoreError, match=f"test_remote_variables.py.*{message}"):
        popxl.Session(ir)


def test_two_variables_in_one_entry_are_refused():
    ir = popxl.Ir()
    with ir.main_graph:
        buffer = popxl.remote_buffer((), popxl.float32, 2)
        for name, value, offset in [("a", 1.0, 0), ("b", 2.0, 0), ("c", 3.0, 1)]:
            popxl.remote_variable(value, buffer, offset, name=name)
        negate_entry(buffer)
    with pytest.raises(CoreError, match=r"a \(.*\) and b \(.*same entry.*its own offset"):
        popxl.Session(ir)


def test_a_listing_says_where_variables_live():
    with popxl.Ir(2).main_graph as main:
        popxl.remote_variable(numbers(3), popxl.remote_buffer((3,), popxl.float32, 2), 1)
        popxl.replica_sharded_variable(numbers(3), name="w")
    assert "variable, in entry 1 of RemoteBuffer[1: 2 of float32[3]]" in str(main)
    assert "variable, on the chip as %w:shard: float32[2] shard of [3]" in str(main)


def by_hand(room):
    return lambda: popxl.remote_buffer((room,), popxl.float32)


@pytest.mark.parametrize(
    ("make_buffer", "shards"),
    [
        (lambda: popxl.replica_sharded_buffer((2, 3), popxl.float32), [[1, 2], [3, 4], [5, 6], [0, 0]]),
        (
            lambda: popxl.replica_sharded_buffer((2, 3), popxl.float32, shard_over=2),
            [[1, 2, 3], [4, 5, 6]] * 2,
        ),
        (by_hand(2), [[1, 2], [3, 4], [5, 6], [0, 0]]),
        (by_hand(4), [[1, 2, 3, 4], [5, 6, 0, 0]] * 2),
        (by_hand(7), [[1, 2, 3, 4, 5, 6, 0]] * 4),
    ],
)
def test_shards_are_padded_runs_as_long_as_an_entry(make_buffer, shards):
    ir = popxl.Ir(4)
    with ir.main_graph:
        buffer = make_buffer()
        w = popxl.remote_replica_sharded_variable(numbers(2, 3), buffer)
        loaded = ops.remote_load(buffer, 0)
        ops.remote_store(buffer, 0, loaded + 1)
        shard, whole = store(loaded), store(ops.collectives.replicated_all_gather(loaded))
    assert w.shape == buffer.meta_shape == loaded.meta_shape == (2, 3) and w.location_info.isSharded()
    with popxl.Session(ir) as session:
        session.run()
        assert_array_equal(session.get_tensor_data(w), numbers(2, 3) + 1)
        session.write_variable_data(w, numbers(2, 3))
        outputs = session.run()
    assert outputs[shard].tolist() == shards
    assert_array_equal(outputs[whole], [numbers(2, 3)] * 4)


def test_shard_over_decides_when_the_size_of_an_entry_cannot():
    ir = popxl.Ir(4)
    with ir.main_graph:
        shard = store(popxl.replica_sharded_variable(numbers(2), shard_over=2)[1])
    with popxl.Session(ir) as session:
        assert session.run()[shard].tolist() == [[1], [2], [1], [2]]


@pytest.mark.parametrize(
    "assignment", [[0, 0, 0, 0, 1, 1, 1, 1], [0, 1, 0, 1, 0, 1, 0, 1], [0, 0, 1, 1, 1, 1, 0, 0]], ids=str
)
@pytest.mark.parametrize("mode", ["one_per_group", "all_replicas"])
def test_grouped_shards_agree_with_the_collectives(assignment, mode):
    ir, data = popxl.Ir(8), numbers(2, 7)
    grouping = ir.replica_grouping_from_assignments(assignment)
    with ir.main_graph, popxl.in_sequence():
        w, shard = popxl.replica_sharded_variable(data, replica_grouping=grouping, retrieval_mode=mode)
        gathered = ops.collectives.replicated_all_gather(shard, group=grouping.const_rg)
        shard += ops.collectives.replica_sharded_slice(gathered, group=grouping.const_rg)
        whole = store(gathered)
    assert shard.meta_shape == w.shape == (7,) and ir.main_graph.variables == (w,)
    with popxl.Session(ir) as session:
        for factor in (1, 2):
            assert_array_equal(session.run()[whole], factor * data[assignment])
    assert_array_equal(session.get_tensor_data(w), 4 * (data[assignment] if mode == "all_replicas" else data))


def test_writing_a_sharded_variable_fills_its_shard():
    ir = popxl.Ir(2)
    with ir.main_graph, popxl.in_sequence():
        w, shard = popxl.replica_sharded_variable(numbers(3))
        shard += 1
        after = store(shard)
    with popxl.Session(ir) as session:
        session.run()
        session.write_variable_data(w, 10 * numbers(3))
        assert session.run()[after].tolist() == [[11, 21], [31, 1]]


def test_the_shape_of_a_sharded_buffer():
    ir = popxl.Ir(8)
    with ir.main_graph:
        halves = ir.replica_grouping(group_size=4)
        buffer = popxl.replica_sharded_buffer((2, 3, 3), popxl.int32, halves, entries=5)
        assert (buffer.tensor_shape, buffer.meta_shape, buffer.entries) == ((3,), (3, 3), 5)
        for shard_over in (0, 3, 8):
            with pytest.raises(ValueError, match="shard_over"):
                popxl.replica_sharded_buffer((2, 3, 3), popxl.int32, halves, shard_over)
        with pytest.raises(ValueError, match=r"\(3, 3\), not of \(9,\)"):
            popxl.remote_replica_sharded_variable(numbers(9), buffer)
    assert not ir.main_graph.variables


def test_sharding_needs_replicas():
    with popxl.Ir().main_graph:
        with pytest.raises(ValueError, match="several replicas"):
            popxl.remote_replica_sharded_variable(numbers(3), popxl.remote_buffer((3,), popxl.float32))
        with pytest.raises(ValueError, match="several replicas"):
            popxl.replica_sharded_variable(numbers(3))
