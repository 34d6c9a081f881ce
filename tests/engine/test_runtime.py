"""Control flow, streams, exchanges and interruption, on plans written by hand."""

import os
import signal
import threading
import weakref
from contextlib import contextmanager

import _popxl_engine
import numpy as np
import pytest

FOREVER = 2**62


def words(slot, count=1, first=0):
    return slot, 4 * first, "int32", [count], [1]


def flag(slot):
    return slot, 0, "bool", [], []


class Machine:
    """A plan with int32 memory for each of its external slots."""

    def __init__(self, replicas=1):
        self.plan, self.replicas, self.memory = _popxl_engine.Plan(replicas), replicas, {}
        self.zero, self.one = self.variable([0]), self.variable([1])

    def variable(self, values):
        """A slot that holds `values`, or one row of them on each replica."""
        values = np.array(values, np.int32)
        slot = self.plan.add_slot(4 * values.shape[-1], 4, writable=True, external=True)
        self.memory[slot] = np.broadcast_to(values, (self.replicas, values.shape[-1])).copy()
        return slot

    def parameter(self, count=1):
        return self.plan.add_slot(4 * count, 4, writable=True, external=False)

    def add(self, target, source):
        self.plan.kernel("scatter", [source, words(self.zero)], [target], {"axis": 0, "op": "sum"}, None)

    def increment(self, target):
        self.add(target, words(self.one))

    def repeat_last(self, function, count):
        """Make the entry function a loop over another."""
        self.plan.begin_function([])
        self.plan.call((function, [], count))

    def load(self):
        executor = _popxl_engine.Executor(self.plan)
        for slot, rows in self.memory.items():
            for replica, row in enumerate(rows):
                executor.bind(slot, replica, row)
        return executor


def test_calls_bind_arguments_and_repeat():
    m = Machine()
    counters, single, pair = m.variable([0, 0, 0]), m.parameter(), m.parameter(2)
    inner = m.plan.begin_function([single])
    m.increment(words(single))
    outer = m.plan.begin_function([pair])
    m.plan.call((inner, [(pair, 0)], 1))
    m.plan.call((inner, [(pair, 4)], 5))
    m.plan.begin_function([])
    m.plan.call((outer, [(counters, 4)], 3))
    m.plan.call((inner, [(counters, 0)], 0))
    executor = m.load()
    for runs in (1, 2):
        assert executor.run([], [], 1)
        assert m.memory[counters].tolist() == [[0, 3 * runs, 15 * runs]]


def test_each_replica_takes_its_own_branch():
    m = Machine(3)
    condition, counters, counter = m.variable([[1], [0], [2]]), m.variable([0, 0]), m.parameter()
    count = m.plan.begin_function([counter])
    m.increment(words(counter))
    m.plan.begin_function([])
    m.plan.branch(flag(condition), (count, [(counters, 0)], 1), (count, [(counters, 4)], 2))
    assert m.load().run([], [], 1)
    assert m.memory[counters].tolist() == [[1, 0], [0, 2], [1, 0]]


def echo(replicas, count, steps, borrow, alignment=4):
    """An executor that passes `count` words from its input to its output, `steps` times."""
    m = Machine(replicas)
    slot = m.plan.add_slot(4 * count, alignment, False, False) if borrow else m.variable(np.zeros(count))
    step = m.plan.begin_function([])
    m.plan.host_load(m.plan.add_input(4 * count), words(slot, count), borrow)
    m.plan.host_store(m.plan.add_output(4 * count), words(slot, count))
    m.repeat_last(step, steps)
    return m.load()


@pytest.mark.parametrize("borrow", [False, True])
@pytest.mark.parametrize("count", [0, 3, 70_000])
def test_streams_carry_each_transfer_of_each_replica(borrow, count):
    source = np.arange(2 * 3 * count, dtype=np.int32).reshape(2, 3, count)
    source.flags.writeable = False
    target = np.zeros_like(source)
    executor = echo(3, count, 2, borrow)
    assert executor.run([source], [target], 2)
    np.testing.assert_array_equal(target, source)
    assert executor.transfer_counts() == [2, 2]


def test_a_replica_waits_at_a_stream_that_has_run_out_and_each_run_starts_afresh():
    m = Machine()
    loaded, total = m.variable([0]), m.variable([0])
    step = m.plan.begin_function([])
    m.plan.host_load(m.plan.add_input(4), words(loaded), False)
    m.add(words(total), words(loaded))
    m.plan.host_store(m.plan.add_output(4), words(total))
    m.repeat_last(step, 5)
    executor, totals = m.load(), np.zeros(3, np.int32)
    for before in (0, 111):
        assert not executor.run([np.array([1, 10, 100], np.int32)], [totals], 3)
        assert (totals - before).tolist() == [1, 11, 111]
        assert executor.transfer_counts() == [4, 3]


def test_a_borrowed_array_must_have_the_slots_alignment():
    executor = echo(1, 4, 1, borrow=True, alignment=16)
    memory, target = np.arange(12, dtype=np.int32), np.zeros(4, np.int32)
    first = -memory.ctypes.data % 16 // 4
    with pytest.raises(ValueError, match="misaligned for the slot that borrows it"):
        executor.run([memory[first + 1 : first + 5]], [target], 1)
    assert executor.run([memory[first : first + 4]], [target], 1)
    assert target[0] == first


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize(
    ("groups", "part"),
    [
        ([[0]], 2),
        ([[2, 0], [1, 3]], 40_000),
        ([list(range(64))], 3),
        (np.arange(64).reshape(16, 4).T.tolist(), 1),
    ],
)
def test_exchanges_follow_rank_order(set_threads, threads, groups, part):
    set_threads(threads)
    members, replicas = len(groups[0]), np.size(groups)
    m, count = Machine(replicas), members * part
    parts = np.arange(replicas * count).reshape(replicas, members, part)
    source, gathered, swapped = (m.variable(parts.reshape(replicas, count)) for _ in range(3))
    grouping = m.plan.add_grouping(groups)
    m.plan.begin_function([])
    m.plan.exchange(grouping, words(source, part), words(gathered, count), 0)
    m.plan.exchange(grouping, words(source, count), words(swapped, count), 1)
    assert m.load().run([], [], 1)
    for group in groups:
        for rank, replica in enumerate(group):
            np.testing.assert_array_equal(m.memory[gathered][replica], parts[group, 0].ravel())
            np.testing.assert_array_equal(m.memory[swapped][replica], parts[group, rank].ravel())


def test_exchanges_in_a_loop_see_the_latest_values(set_threads):
    set_threads(3)
    m = Machine(7)
    value, gathered = m.variable(np.arange(7)[:, None]), m.variable(np.zeros(7))
    step = m.plan.begin_function([])
    m.plan.exchange(m.plan.add_grouping([list(range(7))]), words(value), words(gathered, 7), 0)
    m.add(words(value), words(gathered, first=1))
    m.repeat_last(step, 20)
    assert m.load().run([], [], 1)
    np.testing.assert_array_equal(m.memory[value][:, 0], np.arange(7) + 2**20 - 1)


@pytest.mark.parametrize(("other_tag", "other_part"), [(8, 1), (7, 2), (None, 1), (7, 1)])
def test_replicas_meet_only_at_matching_exchanges(other_tag, other_part):
    m = Machine(2)
    condition, source, target = m.variable([[1], [0]]), m.variable([5, 5]), m.variable(np.zeros(4))
    grouping = m.plan.add_grouping([[0, 1]])
    first = m.plan.begin_function([])
    m.plan.exchange(grouping, words(source), words(target, 2), 7)
    second = m.plan.begin_function([])
    if other_tag is not None:
        m.plan.exchange(grouping, words(source, other_part), words(target, 2 * other_part), other_tag)
    m.plan.begin_function([])
    m.plan.branch(flag(condition), (first, [], 1), (second, [], 1))
    executor, matching = m.load(), (other_tag, other_part) == (7, 1)
    assert executor.run([], [], 1) == matching
    assert executor.pending_exchanges() == ([None, None] if matching else [7, other_tag])
    assert executor.suspensions() == []
    assert m.memory[target].any() == matching


def test_the_host_completes_an_exchange_with_a_member_elsewhere():
    m = Machine(3)
    value, gathered = m.variable([[10], [20], [30]]), m.variable([0, 0])
    grouping = m.plan.add_grouping([[0, 1], [2, -1]])
    m.plan.begin_function([])
    m.plan.exchange(grouping, words(value), words(gathered, 2), 7)
    m.add(words(value), words(gathered, first=1))
    executor = m.load()
    assert not executor.run([], [], 1)
    assert executor.pending_exchanges() == [None, None, 7]
    for call in (executor.exchange_memory, executor.pass_exchange):
        for replica, complaint in [(0, "not waiting"), (3, "unknown replica"), (-1, "unknown replica")]:
            with pytest.raises(ValueError, match=complaint):
                call(replica)
    source, target = (memory.view(np.int32) for memory in executor.exchange_memory(2))
    target[:] = source[0], 5
    executor.pass_exchange(2)
    assert executor.resume()
    assert m.memory[gathered].tolist() == [[10, 20], [10, 20], [30, 5]]
    assert m.memory[value].tolist() == [[30], [40], [35]]


def test_a_suspended_replica_holds_up_its_group_until_resumed():
    m = Machine(2)
    condition, counter, gathered = m.variable([[0], [1]]), m.variable([0]), m.variable([0, 0])
    step = m.plan.begin_function([])
    m.increment(words(counter))
    m.plan.suspend(flag(condition), [words(counter)], 9)
    m.plan.exchange(m.plan.add_grouping([[0, 1]]), words(counter), words(gathered, 2), 4)
    m.repeat_last(step, 2)
    executor = m.load()
    assert not executor.run([], [], 1)
    assert executor.suspensions() == [(1, 9, [np.int32(1).tobytes()])]
    assert executor.pending_exchanges() == [4, None]
    m.memory[counter][1] = 10
    assert not executor.resume()
    assert executor.suspensions() == [(1, 9, [np.int32(11).tobytes()])]
    assert executor.resume()
    assert m.memory[gathered].tolist() == [[2, 11], [2, 11]]
    with pytest.raises(ValueError, match="no run is under way"):
        executor.resume()


def test_host_arrays_live_as_long_as_the_run():
    plan = _popxl_engine.Plan(1)
    slot = plan.add_slot(4, 4, writable=False, external=False)
    plan.begin_function([])
    plan.host_load(plan.add_input(4), words(slot), True)
    plan.suspend(None, [words(slot)], 0)
    executor, array = _popxl_engine.Executor(plan), np.array([7], np.int32)
    alive = weakref.ref(array)
    assert not executor.run([array], [], 1)
    del array
    assert alive() is not None
    assert executor.suspensions() == [(0, 0, [np.int32(7).tobytes()])]
    assert executor.resume()
    assert alive() is None


def test_rebinding_abandons_a_suspended_run():
    m = Machine()
    variable, parameter = m.variable([3]), m.parameter()
    pause = m.plan.begin_function([parameter])
    m.plan.suspend(None, [words(parameter)], 0)
    m.plan.begin_function([])
    m.plan.call((pause, [(variable, 0)], 1))
    executor = m.load()
    assert not executor.run([], [], 1)
    executor.bind(variable, 0, np.array([4], np.int32))
    assert executor.suspensions() == []
    with pytest.raises(ValueError, match="no run is under way"):
        executor.resume()
    assert not executor.run([], [], 1)
    assert executor.suspensions() == [(0, 0, [np.int32(4).tobytes()])]


@contextmanager
def signal_soon(action):
    before = signal.signal(signal.SIGUSR1, lambda *_: action())
    timer = threading.Timer(0.02, signal.raise_signal, [signal.SIGUSR1])
    timer.start()
    try:
        yield
    finally:
        timer.join()
        signal.signal(signal.SIGUSR1, before)


def interrupt():
    raise InterruptedError


def endless(conditions, body=lambda m: None):
    """A machine that repeats `body` for ever on the replicas whose condition holds, and its conditions."""
    m = Machine(len(conditions))
    condition = m.variable(np.array(conditions)[:, None])
    step = m.plan.begin_function([])
    body(m)
    m.plan.begin_function([])
    m.plan.branch(flag(condition), (step, [], FOREVER), (step, [], 0))
    return m.load(), m.memory[condition]


def exchange_something(m):
    m.plan.exchange(m.plan.add_grouping([[0, 1]]), words(m.one), words(m.variable([0, 0]), 2), 0)


def run_a_huge_kernel(m):
    ones = m.one, 0, "int32", [2**40], [0]
    m.plan.kernel("scatter", [ones, ones], [words(m.variable([0, 0]), 2)], {"axis": 0, "op": "sum"}, None)


def map_onto_one_element(m):
    source, target = ((slot, 0, "int32", [2**46], [0]) for slot in (m.one, m.variable([0])))
    m.plan.kernel("map", [], [], {}, ([source], [], [0], [target]))


@pytest.mark.parametrize(
    ("conditions", "body"),
    [
        ([1], lambda m: None),
        ([0, 1], lambda m: None),
        ([1, 1], exchange_something),
        ([1], run_a_huge_kernel),
        ([1], map_onto_one_element),
    ],
)
def test_a_signal_handlers_exception_stops_a_run(set_threads, conditions, body):
    set_threads(2)
    executor, looping = endless(conditions, body)
    with pytest.raises(InterruptedError), signal_soon(interrupt):
        executor.run([], [], 1)
    with pytest.raises(ValueError, match="no run is under way"):
        executor.resume()
    looping[:] = 0
    assert executor.run([], [], 1)


@pytest.mark.parametrize(
    ("action", "error", "message"),
    [
        (lambda executor: executor.run([], [], 1), RuntimeError, "already running"),
        (lambda _: endless([0])[0].run([], [], 1), ValueError, "inside another"),
        (lambda _: _popxl_engine.set_thread_count(1), ValueError, "during a run"),
    ],
)
def test_a_signal_handler_cannot_reenter_the_engine(action, error, message):
    executor, _ = endless([1, 1])
    with pytest.raises(error, match=message), signal_soon(lambda: action(executor)):
        executor.run([], [], 1)


def echoes_a_large_array():
    source = np.arange(20 * 300_000, dtype=np.int32)
    target = np.zeros_like(source)
    return echo(1, 300_000, 20, False).run([source], [target], 20) and np.array_equal(source, target)


def test_python_threads_share_the_pool(set_threads):
    set_threads(2)
    results = []
    threads = [threading.Thread(target=lambda: results.append(echoes_a_large_array())) for _ in range(3)]
    for thread in threads:
        thread.start()
    _popxl_engine.set_thread_count(3)
    for thread in threads:
        thread.join()
    assert results == [True] * 3


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_has_a_pool_of_its_own(set_threads):
    set_threads(2)
    assert echoes_a_large_array()
    child = os.fork()
    if child == 0:
        status = 1
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(30)
            _popxl_engine.set_thread_count(3)  # would wait for ever on the parent's workers
            status = 0 if echoes_a_large_array() else 1
        finally:
            os._exit(status)
    assert os.waitpid(child, 0)[1] == 0
    assert echoes_a_large_array()
