"""Grouped, memory-mapped and deferred variables, and a Session's reads and writes of them."""

import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import popxl
from popxl import ops
from popxl.compiler import compile
from popxl.errors import CoreError
from tests.building import numbered, store


def add_replica_index(t):
    """Make the replicas diverge, and return a stream of `t` as it was."""
    ir = popxl.gir()
    indices = numbered(ir.replication_factor) if ir.replication_factor > 1 else np.float32(0)
    with popxl.in_sequence():
        before = store(t)
        t += popxl.variable(indices, replica_grouping=ir.replica_grouping(group_size=1))
    return before


def mapped(tmp_path, data, mode="r+"):
    data.tofile(tmp_path / "data")
    return np.memmap(tmp_path / "data", data.dtype, mode, shape=data.shape)


@pytest.mark.parametrize("assignment", [[0, 0, 1, 1], [0, 1, 0, 1], [0, 1, 1, 0], [0, 1, 2, 3]], ids=str)
@pytest.mark.parametrize("shape", [(), (2, 3), (0,)], ids=str)
def test_each_group_starts_from_its_row_and_its_lowest_replica_is_read(assignment, shape):
    ir, groups = popxl.Ir(4), max(assignment) + 1
    data = 10 * numbered(groups, *shape)
    with ir.main_graph:
        w = popxl.variable(data, replica_grouping=ir.replica_grouping_from_assignments(assignment))
        before = add_replica_index(w)
    assert (w.shape, w.shape_on_replica, w.shape_on_host) == (shape, shape, data.shape)
    with popxl.Session(ir) as session:
        assert_array_equal(session.run()[before], data[assignment])
        expected = [data[group] + assignment.index(group) for group in range(groups)]
        assert_array_equal(session.get_tensor_data(w), expected)
        session.write_variable_data(w, -data)
        assert_array_equal(session.run()[before], -data[assignment])
        with pytest.raises(ValueError, match="on the host"):
            session.write_variable_data(w, data[:1])


def test_the_default_grouping_follows_the_final_replication_factor():
    ir = popxl.Ir()
    with ir.main_graph:
        w = popxl.variable(numbered(3))
        ir.replication_factor = 4
        before = add_replica_index(w)
    assert (w.replica_grouping, w.retrieval_mode) == (ir.replica_grouping(), "one_per_group")
    with popxl.Session(ir) as session:
        assert_array_equal(session.run()[before], [numbered(3)] * 4)


def test_a_grouping_of_another_replication_factor_is_refused():
    ir = popxl.Ir(2)
    with ir.main_graph:
        ops.relu(popxl.variable(numbered(2), name="w", replica_grouping=ir.replica_grouping(group_size=1)))
    ir.replication_factor = 4
    with pytest.raises(CoreError, match=r"grouping of w.*test_variables.py"):
        popxl.Session(ir)


def test_bad_arguments_leave_no_variable():
    ir = popxl.Ir(4)
    refusals = [
        (CoreError, {"replica_grouping": ir.replica_grouping(group_size=2)}),
        (ValueError, {"replica_grouping": popxl.Ir(4).replica_grouping()}),
        (TypeError, {"replica_grouping": 2}),
        (ValueError, {"retrieval_mode": "all"}),
        (RuntimeError, {"log2_scale": 1}),
    ]
    for error, arguments in refusals:
        with ir.main_graph, pytest.raises(error, match=r"test_variables.py"):
            popxl.variable(numbered(3), **arguments)
    with ir.create_empty_graph(), pytest.raises(ValueError, match="main graph"):
        popxl.variable(1.0)
    assert not ir.main_graph.variables


def test_all_replicas_shows_divergence_until_the_session_is_entered_again(caplog):
    ir, data = popxl.Ir(4), 10 * numbered(2, 3)
    with ir.main_graph:
        w = popxl.variable(
            data, replica_grouping=ir.replica_grouping(stride=2), retrieval_mode="all_replicas"
        )
        add_replica_index(w)
    session = popxl.Session(ir)
    seen = session.get_tensor_data(w)
    assert_array_equal(seen, data[[0, 1, 0, 1]])
    with session:
        session.run()
    diverged = data[[0, 1, 0, 1]] + numbered(4, 1)
    assert_array_equal(session.get_tensor_data(w), diverged)
    assert_array_equal(seen, diverged)
    assert not caplog.text
    with session:
        assert "start again from one for each group" in caplog.text
        assert_array_equal(session.get_tensor_data(w), diverged[[0, 1, 0, 1]])
        with pytest.raises(NotImplementedError):
            session.write_variable_data(w, data)


@pytest.mark.parametrize(("replicas", "shape"), [(1, (3,)), (2, (2, 3))])
def test_all_replicas_can_be_written_when_no_replicas_share_a_value(replicas, shape):
    ir = popxl.Ir(replicas)
    with ir.main_graph:
        own = ir.replica_grouping(group_size=1)
        w = popxl.variable(numbered(*shape), replica_grouping=own, retrieval_mode="all_replicas")
        w += 1
    with popxl.Session(ir) as session:
        session.write_variable_data(w, -numbered(*shape))
        session.run()
        assert_array_equal(session.get_tensor_data(w), 1 - numbered(*shape), strict=True)


def test_an_instance_holds_the_groups_of_its_global_replicas():
    ir, data = popxl.Ir(2), 10 * numbered(2, 3)
    ir.options.enableDistributedReplicatedGraphs = True
    ir.options.globalReplicationFactor, ir.options.globalReplicaOffset = 4, 2
    with ir.main_graph:
        w = popxl.variable(data, replica_grouping=ir.replica_grouping(group_size=2))
        before = add_replica_index(w)
    with popxl.Session(ir) as session:
        assert_array_equal(session.run()[before], data[[1, 1]])
    assert_array_equal(session.get_tensor_data(w), [data[0], data[1] + 2])


def test_float8_data_is_scaled_and_cast():
    with popxl.Ir().main_graph as graph:
        w = popxl.variable([1.0, 500.0], popxl.float8_143, log2_scale=1, nan_on_overflow=False)
        ops.identity(w)
    assert popxl.Session(graph.ir).get_tensor_data(w).view(np.uint8).tolist() == [0x48, 0x7F]


def test_a_write_copies_only_the_data_that_another_write_would_spoil():
    ir, large = popxl.Ir(), numbered(512, 512)
    with ir.main_graph:
        a, b, c = popxl.variable(numbered(3)), popxl.variable(-numbered(3)), popxl.variable(large)
        ops.add(a, b)
    session = popxl.Session(ir)
    held = session.get_tensors_data([a, b, c])
    tracemalloc.start()
    session.write_variables_data({a: held[b], b: held[a][::-1], c: large.T})
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert_array_equal([held[a], held[b]], [-numbered(3), numbered(3)[::-1]])
    assert_array_equal(held[c], large.T)
    assert peak < large.nbytes / 4


def plain(data, **arguments):
    w = popxl.variable(data, **arguments)
    w += 1
    return w


def remote(data, make=popxl.remote_variable, buffer=popxl.remote_buffer):
    buffer = buffer(data.shape, popxl.float32)
    w = make(data, buffer)
    ops.remote_store(buffer, 0, ops.remote_load(buffer, 0) + 1)
    return w


def remote_sharded(data):
    return remote(data, popxl.remote_replica_sharded_variable, popxl.replica_sharded_buffer)


def sharded(data):
    w, shard = popxl.replica_sharded_variable(data)
    shard += 1
    return w


# Each makes a variable of one kind, which every run increments.
every_kind = pytest.mark.parametrize("counter", [plain, remote, remote_sharded, sharded])


@every_kind
def test_a_memmap_is_the_host_copy(counter, tmp_path):
    ir, file, flushes = popxl.Ir(2), mapped(tmp_path, numbered(3, 5)), []
    file.flush = lambda: flushes.append(file.copy())
    with ir.main_graph:
        w = counter(file)
    with popxl.Session(ir) as session:
        session.run()
        assert_array_equal(file, numbered(3, 5))
    assert session.get_tensor_data(w) is file and w._memmap_arr is file
    assert_array_equal(flushes, [numbered(3, 5) + 1])
    assert_array_equal(np.fromfile(tmp_path / "data", np.float32), numbered(15) + 1)


def test_a_memmap_with_a_non_constant_grouping_is_written_back(tmp_path):
    ir, file = popxl.Ir(4), mapped(tmp_path, 10 * numbered(2, 3))
    with ir.main_graph:
        w = popxl.variable(file, replica_grouping=ir.replica_grouping_from_assignments([0, 1, 1, 0]))
        add_replica_index(w)
    with popxl.Session(ir) as session:
        session.run()
    assert session.get_tensor_data(w) is file
    assert_array_equal(np.fromfile(tmp_path / "data", np.float32), 10 * numbered(6) + [0, 0, 0, 1, 1, 1])


@pytest.mark.parametrize("remote", [False, True])
def test_a_read_only_memmap_leaves_the_other_variables_alone(tmp_path, caplog, remote):
    ir, file = popxl.Ir(), mapped(tmp_path, numbered(3), "r")
    with ir.main_graph, popxl.in_sequence():
        buffer, w = popxl.remote_buffer((3,), popxl.float32, 2), popxl.variable(numbered(3))
        frozen = popxl.remote_variable(file, buffer, 0) if remote else popxl.variable(file)
        w += ops.remote_load(buffer, 0) if remote else frozen
        ops.remote_store(buffer, 1, w)
    with popxl.Session(ir) as session:
        session.run()
        session.weights_to_host()
        session.run()
        with pytest.raises(ValueError, match="read-only"):
            session.write_variables_data({w: -numbered(3), frozen: numbered(3)})
    assert_array_equal(session.get_tensor_data(w), 3 * numbered(3))
    assert session.get_tensor_data(frozen) is file and not caplog.text


@every_kind
def test_a_read_only_memmap_that_the_program_writes_moves_to_memory(counter, tmp_path, caplog):
    ir, file = popxl.Ir(2), mapped(tmp_path, numbered(3, 5), "r")
    with ir.main_graph:
        w = counter(file)
    session = popxl.Session(ir)
    for _ in range(2):
        with session:
            session.run()
    assert_array_equal(session.get_tensor_data(w), numbered(3, 5) + 2)
    assert_array_equal(file, numbered(3, 5))
    assert caplog.text.count("the file is unchanged") == 1


@every_kind
def test_deferred_data_is_asked_for_once_and_only_when_needed(counter):
    ir, calls, data = popxl.Ir(2), [], numbered(3, 5).astype(np.float64)
    with ir.main_graph:
        w = counter(popxl.DeferredData((3, 5), popxl.float32, lambda: calls.append(1) or data))
    session = popxl.Session(ir)
    assert not calls
    for _ in range(2):
        with session:
            session.run()
    assert calls == [1]
    assert_array_equal(session.get_tensor_data(w), numbered(3, 5) + 2, strict=True)


def test_deferred_data_is_made_in_creation_order_unless_written_first():
    ir, order = popxl.Ir(), []
    with ir.main_graph:
        c, b, a = (
            popxl.variable(popxl.DeferredData((), popxl.int32, lambda n=n: order.append(n) or 1), name=n)
            for n in "cba"
        )
        total = store(a + b + c)
    session = popxl.Session(ir)
    session.write_variable_data(b, 5)
    with session:
        assert session.run()[total] == 7
    assert order == ["c", "a"]


@every_kind
def test_a_terabyte_of_deferred_data_compiles(counter):
    ir = popxl.Ir(2)
    with ir.main_graph:
        counter(popxl.DeferredData((2**19, 2**19), popxl.float32, pytest.fail))
    program = compile(ir)
    (buffer,) = (*program.variables.values(), *program.remote_buffers.values())
    assert buffer.nbytes == (2**39 if "sharded" in counter.__name__ else 2**40)


@pytest.mark.parametrize(("data", "error"), [(numbered(4), ValueError), (None, TypeError)])
def test_a_bad_initialiser_names_its_variable(data, error):
    ir = popxl.Ir()
    with ir.main_graph:
        plain(popxl.DeferredData((3,), popxl.float32, lambda: data))
    session = popxl.Session(ir)
    with pytest.raises(error, match=r"initialiser of the variable made at .*test_variables.py"), session:
        pass
    assert not session.is_attached


def test_a_variable_tells_whether_it_is_mapped_without_making_its_data(ir, tmp_path):
    file = mapped(tmp_path, numbered(2))
    assert popxl.variable(file).memmap is file
    assert popxl.variable(np.ones(2)).memmap is None
    assert popxl.variable(popxl.DeferredData((2,), popxl.float32, pytest.fail)).memmap is None
