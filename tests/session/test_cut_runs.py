"""Whatever ends a run or a block early, every finished run is kept and no half update is handed out."""

import contextlib
import io
import os
import signal
import sys
import threading
import time

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import popxl
from popxl import ops
from popxl.backends import CpuBackend, DeviceManager, ReferenceBackend
from popxl.backends.cpu.executable import EngineExecutable
from popxl.errors import BadValueError, PartialRunError, RunError
from popxl.ops.collectives import replicated_all_reduce
from popxl.session.devices import DeviceInfo, DeviceType
from tests.building import floats, numbered, refused, store
from tests.robustness.programs import PATIENCE, ctrl_c

each_backend = pytest.mark.parametrize("backend", [CpuBackend, ReferenceBackend])


def session_on(backend, ir, *args, **kwargs):
    return popxl.Session(ir, *args, options=popxl.CompilationOptions(backend=backend()), **kwargs)


def read(session, variables):
    return [array.tolist() for array in session.get_tensors_data(variables).values()]


def fail_if(condition, *written):
    """The check reads `written`, so that no optimisation moves their writes past it."""

    def fail(*_):
        raise KeyError("a bad batch")

    popxl.call_host(fail, written, condition)


def wipe_on_detach(monkeypatch):
    """Make the engine lose its memory as hardware does."""

    def wipe(executable):
        for replica in executable._memory.own:
            for memory in replica.values():
                memory.fill(0)

    monkeypatch.setattr(EngineExecutable, "outlives_detach", False)
    monkeypatch.setattr(EngineExecutable, "detach", wipe)


@pytest.fixture
def pair(ordered_ir):
    """Two variables that start at 0, and that each run adds 1 to."""
    variables = floats(0, 0)
    for variable in variables:
        variable += 1
    return variables


@pytest.mark.parametrize("error", [KeyboardInterrupt, SystemExit, ValueError])
def test_an_exception_keeps_the_finished_runs(pair, error):
    session = popxl.Session(popxl.gir())
    for total in (3, 6):
        with pytest.raises(error), session:
            for _ in range(3):
                session.run()
            raise error
        assert (read(session, pair), pair[0].in_sync_with_ipu) == ([total, total], True)


def test_a_closed_generator_keeps_them(pair):
    def train():
        with session:
            while True:
                yield session.run()

    session, steps = popxl.Session(popxl.gir()), train()
    next(steps), next(steps)
    steps.close()
    assert read(session, pair) == [2, 2]


def test_detaching_by_hand_keeps_them_through_an_eviction(ir, pair):
    manager = DeviceManager(CpuBackend(), capacity=1)
    with DeviceInfo(DeviceType.Cpu) as device:
        device.attach()
        session = popxl.Session(ir, device, manager=manager)
        session.run()
    popxl.Session(ir, manager=manager)
    with session:
        session.run()
        device.detach()
    assert read(session, pair) == [2, 2]


@pytest.mark.parametrize("loss", ["eviction", "detaching"])
def test_remote_entries_with_no_variable_outlast_the_device(monkeypatch, loss):
    monkeypatch.setattr("popxl.session.weights._CHUNK", 4)
    if loss == "detaching":
        wipe_on_detach(monkeypatch)
    with popxl.Ir(2).main_graph as main, popxl.in_sequence():
        buffer, sinks = popxl.remote_buffer((3,), popxl.float16, 5), []
        w = popxl.remote_variable(np.float16([1, 2, 3]), buffer, 2)
        own = ops.cast(ops.replication_index(), popxl.float16) + 1
        for entry in (1, 2, 4):
            ops.remote_store(buffer, entry, total := ops.remote_load(buffer, entry) + own * entry)
            sinks.append(store(total))
    manager = DeviceManager(CpuBackend())
    session = popxl.Session(main.ir, manager=manager)
    for runs in (1, 0, 1):
        with session:
            found = [session.run() for _ in range(runs)]
        session.write_variable_data(w, np.zeros(3, np.float16))
        if loss == "eviction":
            manager.stop()
    assert [found[0][sink].tolist() for sink in sinks] == [[[n] * 3, [2 * n] * 3] for n in (2, 2, 8)]


def test_runs_that_were_detached_by_hand_do_not_overwrite_later_work(ir, pair, caplog):
    with DeviceInfo(DeviceType.Cpu) as device:
        device.attach()
        (earlier := popxl.Session(ir, device)).run()
    with popxl.Session(ir) as later:
        later.run(), later.run()
    assert read(earlier, pair) == [2, 2]
    assert "with 1 runs not fetched" in caplog.text


def test_a_block_on_an_attached_device_is_fetched_when_that_detaches(ordered_ir, tmp_path):
    w = popxl.variable(np.memmap(tmp_path / "w", np.int32, "w+", shape=(2,)))
    w += 3
    with DeviceInfo(DeviceType.Cpu) as device:
        device.attach()
        with popxl.Session(ordered_ir, device) as session:
            session.run()
    assert np.fromfile(tmp_path / "w", np.int32).tolist() == [3, 3]


@pytest.mark.parametrize("fetches", [False, True])
def test_ending_a_block_by_hand_says_what_it_gives_up(ir, pair, caplog, fetches):
    session = popxl.Session(ir).__enter__()
    session.run(), session.run()
    if fetches:
        session.weights_to_host()
    session._was_attached_stack.pop()
    session._device.detach()
    assert (read(session, pair), "given up" in caplog.text) == ([2 * fetches] * 2, not fetches)


def test_a_session_that_shares_a_device_keeps_its_runs_when_the_other_detaches(ir, pair):
    device = DeviceInfo(DeviceType.Cpu)
    with popxl.Session(ir, device) as outer, popxl.Session(ir, device) as inner:
        inner.run()
    assert read(outer, pair) == [1, 1]


@pytest.mark.parametrize("runs_first", [False, True])
def test_leaving_does_not_overwrite_a_later_sessions_runs(ir, pair, runs_first):
    with popxl.Session(ir) as outer:
        if runs_first:
            outer.run()
            outer.weights_to_host()
        with popxl.Session(ir) as inner:
            inner.run()
    assert read(outer, pair) == [1 + runs_first] * 2


def test_a_session_that_only_reads_a_variable_does_not_put_its_old_value_back(ordered_ir):
    (w,) = floats(0)
    store(w)
    with popxl.Session(ordered_ir) as evaluation:
        w += 1
        with popxl.Session(ordered_ir) as training:
            training.run()
        evaluation.run()
    assert evaluation.get_tensor_data(w) == 1


def test_each_replica_carries_on_from_its_own_value_after_an_exception():
    with popxl.Ir(2).main_graph as main:
        w = popxl.variable(0, retrieval_mode="all_replicas")
        w += ops.cast(ops.replication_index(), popxl.int32)
    session = popxl.Session(main.ir)
    with pytest.raises(KeyError), session:
        session.run()
        raise KeyError
    with session:
        session.run()
    assert session.get_tensor_data(w).tolist() == [0, 2]


@contextlib.contextmanager
def after_first_read(action):
    """Do something in the middle of the next fetch."""
    original, actions = EngineExecutable.read, [action]

    def read_and_act(*arguments):
        original(*arguments)
        if actions:
            actions.pop()()

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(EngineExecutable, "read", read_and_act)
        yield


@pytest.mark.parametrize("presses", [1, 2])
def test_ctrl_c_during_the_exits_fetch(ir, pair, presses):
    session, other = popxl.Session(ir), popxl.Session(ir)
    views = session.get_tensors_data(pair).values()
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with (
            after_first_read(lambda: [signal.raise_signal(signal.SIGINT) for _ in range(presses)]),
            pytest.raises(KeyboardInterrupt),
            session,
        ):
            session.run()
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    finally:
        signal.signal(signal.SIGINT, before)
    assert (list(views), session.is_attached) == ([1, 1] if presses == 1 else [1, 0], False)
    with other:
        other.run()
    assert read(session, pair) == [2, 2]


@pytest.mark.parametrize("outlives_detach", [True, False])
def test_a_failing_fetch_hides_no_error_and_loses_nothing(ir, pair, caplog, monkeypatch, outlives_detach):
    monkeypatch.setattr(EngineExecutable, "outlives_detach", outlives_detach)
    session = popxl.Session(ir)
    with after_first_read(lambda: 1 / 0), pytest.raises(KeyError), session:
        session.run()
        raise KeyError
    assert "ZeroDivisionError" in caplog.text
    assert read(session, pair) == [1, 1]
    with after_first_read(lambda: 1 / 0), pytest.raises(ZeroDivisionError), session:
        session.run()
    assert read(session, pair) == [2, 2]


def trainer(replicas, updates):
    """Each update writes a seed, a statistic and a remote entry before it uses its label, and weights after."""
    ir = popxl.Ir(replicas)
    ir.num_host_transfers = updates
    with ir.main_graph, popxl.in_sequence():
        labels, buffer = popxl.h2d_stream((2,), popxl.int32), popxl.remote_buffer((2, 3), popxl.float32)
        each = {"retrieval_mode": "all_replicas"}
        state = [popxl.variable(data, **each) for data in (np.uint32([1, 2]), numbered(2, 3), numbered(2, 3))]

        def update(seed: popxl.TensorByRef, mean: popxl.TensorByRef, w: popxl.TensorByRef):
            seed += 1
            ops.scaled_add_(mean, w, 0.9, 0.1)
            ops.remote_store(buffer, 0, ops.remote_load(buffer, 0) + w)
            w += w * ops.nll_loss(ops.softmax(w, 1), ops.host_load(labels)) / 1000

        ops.repeat(ir.create_graph(update, *state), updates, *state)
        state.append(popxl.remote_variable(numbered(2, 3), buffer, 0))
    return ir, state, labels, np.ones([size for size in (updates, replicas) if size > 1] + [2], np.int32)


@each_backend
@pytest.mark.parametrize(("replicas", "updates"), [(1, 1), (1, 4), (3, 1), (3, 4)])
def test_a_bad_label_leaves_the_weights_of_the_last_good_run(backend, replicas, updates):
    ir, state, labels, good = trainer(replicas, updates)
    bad = good.copy()
    bad.flat[-1] = 3
    with session_on(backend, ir, "cpu", False) as unharmed:
        expected = [(unharmed.run({labels: good}), read(unharmed, state))[1] for _ in range(4)]
    ir, state, labels, _ = trainer(replicas, updates)
    session = session_on(backend, ir)
    with pytest.raises(BadValueError), session:
        for _ in range(3):
            session.run({labels: good})
        with pytest.raises(BadValueError):
            session.run({labels: bad})
        assert read(session, state) == expected[2]
        session.run({labels: good})
        session.run({labels: bad})
    assert read(session, state) == expected[3] != expected[2]


def index(*numbers):
    return popxl.variable(np.int32(numbers))


def raised(t):
    t += 1


WRITES = {
    "all": raised,
    "a column": lambda w: raised(ops.slice_(w, 7, 8, axis=1)),
    "rows backwards": lambda w: raised(ops.slice_(w, [30, 250], [2, 3], [-3, -100], [0, 1])),
    "a transpose": lambda w: raised(ops.slice_(ops.transpose_(w), 100, 200, axis=0)),
    "a product": lambda w: ops.var_updates.copy_var_update_(w, w @ popxl.variable(np.eye(300)[::-1])),
    "a dynamic row": lambda w: ops.dynamic_update_(w, index(38), -w[:2], [0], [2], True),
    "a dynamic column": lambda w: ops.dynamic_update_(w, index(299), -w[:, :1], [1], [1], True),
    "sparse rows": lambda w: ops.var_updates.sparse_accumulate_(w, w[1:4], index(39, 0, 39), 0),
    "a collective": lambda w: ops.collectives.replicated_all_reduce_(w),
}


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_every_kind_of_write_is_undone(write):
    with popxl.Ir(2).main_graph as main, popxl.in_sequence():
        w, fails = popxl.variable(numbered(40, 300), retrieval_mode="all_replicas"), popxl.variable(False)
        write(w)
        fail_if(fails, w)
    with popxl.Session(main.ir) as session:
        session.run()
        before = session.get_tensor_data(w).copy()
        assert (before != numbered(40, 300)).any()
        session.write_variable_data(fails, True)
        with pytest.raises(KeyError):
            session.run()
        session.weights_to_host()
        assert_array_equal(session.get_tensor_data(w), before)


def test_only_what_is_written_before_the_last_check_is_copied(ordered_ir):
    early, table, late = floats(0, np.zeros((1000, 64)), np.zeros(10**5))
    early += 1
    ops.dynamic_update_(table, index(5), popxl.constant(np.ones((1, 64), np.float32)), [0], [1], True)
    fail_if(popxl.variable(False), early, table)
    late += ops.sum(table) + ops.cast(ops.host_load(source := popxl.h2d_stream((), popxl.int32)), late.dtype)
    with popxl.Session(ordered_ir) as session:
        session.run({source: 1})
        assert 0 < session._state.executable._executor.saved_bytes() <= 1024


@each_backend
def test_a_transfer_hook_that_raises_after_the_update(backend, ir, pair):
    store(pair[1])
    fuel = iter(range(2))
    session = session_on(backend, ir, on_transfer=lambda stream, replica: next(fuel))
    with pytest.raises(StopIteration), session:
        for _ in range(3):
            session.run()
    assert read(session, pair) == [2, 2]


@each_backend
def test_replicas_that_disagree_about_a_collective(backend):
    with popxl.Ir(2).main_graph as main, popxl.in_sequence():
        w, sums = popxl.variable(1.0, retrieval_mode="all_replicas"), popxl.h2d_stream((), popxl.bool)
        graphs = [main.ir.create_graph(f, w) for f in (replicated_all_reduce, lambda t: t + 0)]
        w += ops.conditional(ops.host_load(sums), *graphs, [w], [w])[0]
    with session_on(backend, main.ir) as session:
        session.run({sums: [True, True]})
        with pytest.raises(RunError, match="disagree"):
            session.run({sums: [True, False]})
    assert session.get_tensor_data(w).tolist() == [3, 3]


@each_backend
def test_a_stream_that_runs_out_in_a_branch(backend, ir, pair):
    sink, twice = store(pair[0]), popxl.h2d_stream((), popxl.bool)
    again = ir.create_graph(lambda: ops.host_store(sink, popxl.constant(-1.0)))
    ops.conditional(ops.host_load(twice), again, ir.create_graph(lambda: None))
    memory = np.zeros(2, np.float32)
    with session_on(backend, ir) as session:
        session.run({twice: False})
        with refused(RunError, "num_host_transfers = 2"):
            session.run_with_outputs({twice: True}, {sink: memory[:1]})
    assert (read(session, pair), memory.tolist()) == ([1, 1], [2, 0])


def long_update(terms):
    """A session that adds 1 to two variables, with a long product between them if a run is asked for that."""
    with popxl.Ir().main_graph as main, popxl.in_sequence():
        (first, last), is_long = floats(0, 0), popxl.h2d_stream((), popxl.bool)
        first += 1

        def product(t):
            return ops.sum(ops.broadcast_to(t * 0, (512, terms)) @ ops.broadcast_to(t, (terms, 512))) + 1

        graphs = [main.ir.create_graph(f, first) for f in (product, lambda t: t * 0 + 1)]
        last += ops.conditional(ops.host_load(is_long), *graphs, [first], [first])[0]
    return popxl.Session(main.ir), [first, last], is_long


def test_the_first_ctrl_c_lets_an_update_finish():
    session, pair, is_long = long_update(2**17)
    with ctrl_c(after=0.2), session:
        session.run({is_long: False})
        session.run({is_long: True})
        time.sleep(PATIENCE)
    assert read(session, pair) == [2, 2]


def test_ctrl_c_does_not_wait_if_the_host_has_every_finished_run():
    session, pair, is_long = long_update(2**33)
    with session:
        session.run({is_long: False})
        session.weights_to_host()
        with ctrl_c(after=0.2):
            session.run({is_long: True})
        session.run({is_long: False})
    assert read(session, pair) == [2, 2]


def test_a_second_ctrl_c_abandons_the_update(monkeypatch):
    def press_again_when_told():
        while not terminal.getvalue():
            time.sleep(0.01)
        os.kill(os.getpid(), signal.SIGINT)

    (session, pair, is_long), terminal = long_update(2**33), io.StringIO()
    threading.Thread(target=press_again_when_told, daemon=True).start()
    with session:
        session.run({is_long: False})
        with monkeypatch.context() as patch, ctrl_c(after=0.2):
            patch.setattr(sys, "stderr", terminal)
            session.run({is_long: True})
        assert "Ctrl-C again" in terminal.getvalue()
        with refused(PartialRunError, "KeyboardInterrupt"):
            session.get_tensors_data(pair)
        session.weights_to_host(accept_partial=True)
    assert read(session, pair) == [2, 1]


@pytest.fixture(params=[True, False], ids=["memory outlives detaching", "detaching wipes the device"])
def half_updated(request, ordered_ir, monkeypatch):
    """A session with 1 run on the host, 2 on the device and half a third, which no undo log had room for."""
    pair, fails = floats(0, 0), popxl.h2d_stream((), popxl.bool)
    pair[0] += 1
    fail_if(ops.host_load(fails), pair[0])
    pair[1] += ops.cast(ops.host_load(one := popxl.h2d_stream((), popxl.int32)), popxl.float32)
    if not request.param:
        wipe_on_detach(monkeypatch)
    with monkeypatch.context() as patch:
        patch.setattr(os, "sysconf", lambda name: 0)
        session = popxl.Session(ordered_ir)
    with pytest.raises(KeyError), session:
        session.run({fails: False, one: 1})
        session.weights_to_host()
        session.run({fails: False, one: 1})
        session.run({fails: True, one: 1})
    return session, pair, lambda: session.run({fails: False, one: 1})


def test_half_an_update_is_refused_inside_and_outside_a_block(half_updated):
    session, pair, run = half_updated
    words = r"KeyError: 'a bad batch'.*weights_from_host.*loses 1 finished.*accept_partial"
    for _ in range(2):
        with refused(PartialRunError, words):
            session.get_tensors_data(pair)
        with session:
            for action in (run, session.weights_to_host):
                with pytest.raises(PartialRunError, match=words):
                    action()
    assert read(popxl.Session(session.ir), pair) == [1, 1]


@pytest.mark.parametrize(
    ("way_out", "expected"),
    [
        (lambda session, pair: session.weights_from_host(), [2, 2]),
        (lambda session, pair: session.weights_to_host(accept_partial=True), [4, 3]),
        (lambda session, pair: session.write_variables_data(dict.fromkeys(pair, 7)), [8, 8]),
    ],
    ids=["going back", "accepting", "writing all"],
)
def test_the_ways_out_of_half_an_update(half_updated, way_out, expected):
    session, pair, run = half_updated
    with session:
        way_out(session, pair)
        run()
    assert read(session, pair) == expected
