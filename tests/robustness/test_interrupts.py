"""Ctrl-C ends runs that would take hours. `large_interrupts.py` measures how soon."""

import random
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import popxl
from popxl import ops
from popxl.backends import CpuBackend
from popxl.ops.collectives import replicated_all_reduce
from tests.building import store
from tests.robustness.programs import counter, ctrl_c, endless, in_new_python, optional_work

ones = ops.broadcast_to

WORK = {
    "tiny ops": (endless, 1),
    "an empty loop": (lambda one: endless(one, lambda x: x), 1),
    "loops in loops": (lambda one: endless(one, lambda x: ops.repeat(_step(x), 3, x)[0]), 1),
    "matmul": (lambda one: ops.sum(ones(one, (1024, 2**30)) @ ones(one, (2**30, 1024))), 1),
    "integer matmul": (lambda one: total(_integers(one, (64, 2**36)) @ _integers(one, (2**36, 64))), 1),
    "conv": (lambda one: ops.sum(ops.conv(ones(one, (1, 1, 2048, 2048)), ones(one, (4, 1, 1024, 1024)))), 1),
    "pool": (lambda one: ops.sum(ops.max_pool(ones(one, (1, 1, 2048, 2048)), (1024, 1024))), 1),
    "sort": (lambda one: total(ops.argsort(ones(one, (2**20, 2**22)), k=1)), 1),
    "argmax": (lambda one: total(ops.argmax(ones(one, (2**13, 2**30)), 1)), 1),
    "reduce": (lambda one: ops.sum(ones(one, (2**22, 2**22))), 1),
    "replicas": (endless, 5),
    "collectives": (lambda one: endless(one, replicated_all_reduce), 4),
}


def _step(x):
    return popxl.gir().create_graph(lambda x: x + 1, x)


def _integers(one, shape):
    return ones(ops.cast(one, popxl.int32), shape)


def total(t):
    return ops.cast(ops.sum(t), popxl.float32)


@pytest.mark.parametrize(("work", "replicas"), WORK.values(), ids=WORK)
def test_ctrl_c_stops_a_run_and_the_session_runs_again(work, replicas):
    session, run = optional_work(work, replicas)
    with session:
        with ctrl_c():
            run(True)
        np.testing.assert_array_equal(run(False), 2)


def test_an_interrupted_loop_of_updates_is_undone(ir):
    def step(count: popxl.TensorByRef):
        count += 1

    def loop(count: popxl.TensorByRef):
        ops.repeat(ir.create_graph(step, count), 2**62, count)

    count, loops = popxl.variable(0, popxl.int64), popxl.h2d_stream((), popxl.bool)
    ops.conditional(
        ops.host_load(loops), *(ir.create_graph(f, count) for f in (loop, step)), [count], [count]
    )
    with popxl.Session(ir) as session:
        session.run({loops: False})
        with ctrl_c(after=0.3):
            session.run({loops: True})
        assert session.get_tensor_data(count) == 1


def test_an_interrupt_at_any_point_of_a_call_leaves_the_session_free(ir):
    result = store(popxl.variable(3.0) + 1)
    before, moments = signal.signal(signal.SIGALRM, signal.default_int_handler), random.Random(0)
    try:
        with popxl.Session(ir) as session, ThreadPoolExecutor(1) as other:
            for _ in range(1000):
                try:
                    signal.setitimer(signal.ITIMER_REAL, moments.uniform(1e-5, 3e-4))
                    for _ in range(1000):  # Python drops an exception that lands in a finaliser
                        session.run()
                    signal.setitimer(signal.ITIMER_REAL, 0)
                except KeyboardInterrupt:
                    pass
            assert other.submit(session.run).result()[result] == session.run()[result] == 4
    finally:
        signal.signal(signal.SIGALRM, before)


def test_a_signal_handler_cannot_use_the_session_that_it_interrupted():
    session, run = optional_work(endless)
    before = signal.signal(signal.SIGALRM, lambda *_: session.weights_from_host())
    try:
        with session:
            with pytest.raises(RuntimeError, match="in the middle of a run"):
                signal.setitimer(signal.ITIMER_REAL, 0.3)
                run(True)
            assert run(False) == 2
    finally:
        signal.signal(signal.SIGALRM, before)


def test_an_interrupted_compilation_leaves_the_ir_usable(monkeypatch):
    made = counter()
    with monkeypatch.context() as patched, pytest.raises(KeyboardInterrupt):
        patched.setattr(CpuBackend, "cost", lambda *_: signal.default_int_handler(signal.SIGINT, None))
        popxl.Session(made.session.ir)
    with popxl.Session(made.session.ir) as session:
        assert made._replace(session=session).run() == 1


@pytest.mark.parametrize("works", [True, False], ids=["one long run", "many short runs"])
def test_python_exits_cleanly_while_a_daemon_thread_runs(works):
    script = f"""
        import threading, time
        from tests.robustness.programs import endless, optional_work

        class SlowToGo:
            def __del__(self, sleep=time.sleep):
                sleep(0.3)  # the thread asks for the GIL meanwhile

        def serve():
            with session:
                while True:
                    run({works})

        session, run = optional_work(endless)
        threading.Thread(target=serve, daemon=True).start()
        time.sleep(0.1)
        time.slow_to_go = SlowToGo()
        print("done")
    """
    assert in_new_python(script) == "done"
