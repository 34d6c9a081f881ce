"""Sessions in several threads, and in processes that are forked from them."""

import gc
import multiprocessing
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import popxl
from popxl import ops
from popxl._base.collector import collector_paused
from popxl.backends import CpuBackend, DeviceManager
from tests.building import store
from tests.robustness.programs import PATIENCE, counter

pytestmark = pytest.mark.filterwarnings("ignore:.*fork")

THREADS = 4


@pytest.fixture(autouse=True)
def frequent_switches():
    before = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(before)


def together(task):
    """The results of task(0), task(1)... which start at the same moment."""
    start = threading.Barrier(THREADS)

    def after_the_others(index):
        start.wait()
        return task(index)

    with ThreadPoolExecutor(THREADS) as pool:
        return list(pool.map(after_the_others, range(THREADS)))


def test_each_thread_builds_compiles_and_runs_its_own():
    def task(index):
        counts = []
        for seed in range(3):
            made = counter(seed=10 * index + seed)
            with made.session:
                counts += [made.run(step) for step in range(5)]
        return counts

    assert together(task) == [[1, 2, 3, 4, 5] * 3] * THREADS
    assert gc.isenabled()


def test_threads_compile_one_ir_for_one_manager():
    with popxl.Ir(2).main_graph as main:
        x = popxl.variable(np.arange(4, dtype=np.float32))
        for _ in range(10):
            x = ops.collectives.replicated_all_reduce(x - ops.mean(x), "mean")
        result = store(x)
    graphs, manager = main.ir.graphs, DeviceManager(CpuBackend())

    def task(_):
        with popxl.Session(main.ir, weights_to_host_on_exit=False, manager=manager) as session:
            return session.run()[result].tolist()

    assert together(task) == [[[-1.5, -0.5, 0.5, 1.5]] * 2] * THREADS
    assert main.ir.graphs == graphs


def test_one_session_gives_each_thread_its_own_results():
    made = counter()

    def task(index):
        counts = []
        for step in range(10):
            counts.append(made.run(10 * index + step))
            assert made.session.get_tensor_data(made.count) >= counts[-1]
        return counts

    with made.session:
        assert sorted(np.concatenate(together(task))) == list(range(1, 10 * THREADS + 1))


def test_threads_enter_and_leave_one_session_without_losing_a_run():
    made = counter(size=2)

    def task(_):
        for _ in range(100):
            with made.session:
                made.run()

    together(task)
    assert made.session.get_tensor_data(made.count) == 100 * THREADS
    assert not made.session.is_attached


def in_forked_child(task):
    """What a task returns in a child, or the message of its RuntimeError."""

    def report():
        try:
            sender.send(task())
        except RuntimeError as error:
            sender.send(str(error))

    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    child = context.Process(target=report, daemon=True)
    child.start()
    sender.close()
    try:
        assert receiver.poll(PATIENCE / 2), "the child hangs"
        return receiver.recv()
    finally:
        child.kill()
        child.join()


def run_a_new_session():
    made = counter()
    with made.session:
        return made.run()


def test_a_forked_child_carries_on_with_its_copy_of_an_idle_session():
    made = counter()
    with made.session:
        assert made.run() == 1
        assert in_forked_child(lambda: [made.run(), made.run()]) == [2, 3]
        assert made.run() == 2


@pytest.fixture
def busy_thread():
    """Another thread runs a Session all the time."""
    made, stop = counter(size=256), threading.Event()

    def keep_running():
        while not stop.is_set():
            made.session.run({made.source: made.weights})

    with made.session, ThreadPoolExecutor(1) as pool:
        running = pool.submit(keep_running)
        yield
        stop.set()
        running.result()


def test_a_child_forked_beside_a_running_thread_runs_sessions(busy_thread):
    assert [in_forked_child(run_a_new_session) for _ in range(5)] == [1] * 5


class Batches:
    """A data set whose workers use the engine too."""

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return index + run_a_new_session()


def test_a_forked_data_loader_feeds_a_session(busy_thread):
    from torch.utils.data import DataLoader

    made = counter()
    loader = DataLoader(Batches(), None, num_workers=2, multiprocessing_context="fork", timeout=PATIENCE / 2)
    with made.session:
        assert [(seed, made.run(seed)) for seed in loader] == [(1, 1), (2, 2), (3, 3), (4, 4)]


def test_a_forked_child_is_refused_the_session_that_another_thread_was_running(ir, monkeypatch):
    ops.print_tensor(popxl.variable(1.0))
    printing, forked = threading.Event(), threading.Event()

    class SlowOutput:
        def flush(self):
            printing.set()
            forked.wait()

    with popxl.Session(ir) as session, ThreadPoolExecutor(1) as pool:
        monkeypatch.setattr(sys, "stderr", SlowOutput())
        running = pool.submit(session.run)
        assert printing.wait(PATIENCE / 2)
        monkeypatch.undo()
        try:
            message = in_forked_child(session.run)
        finally:
            forked.set()
        running.result()
    assert "forked while another thread was using the session" in message


def test_a_child_forked_during_a_compilation_still_collects_garbage():
    paused, forked = threading.Event(), threading.Event()

    @collector_paused()
    def compile_slowly():
        paused.set()
        forked.wait()

    with ThreadPoolExecutor(1) as pool:
        pool.submit(compile_slowly)
        paused.wait()
        try:
            assert not gc.isenabled() and in_forked_child(gc.isenabled) is True
        finally:
            forked.set()
