"""How long a run can go without hearing a signal, for `make test-large`.

The clock is the CPU time of the thread that runs, so a busy machine does not lengthen it.
"""

import itertools
import signal
import time

import _popxl_engine
import pytest

import popxl
from popxl import ops
from tests.robustness.programs import optional_work
from tests.robustness.test_interrupts import WORK, total

WATCHED_SECONDS = 1.2


def scrambled(one, size):
    return ops.arange(size, dtype=popxl.uint32) * (ops.cast(one, popxl.uint32) * 2654435761)


def image(one, *shape):
    return ops.cast(scrambled(one, shape[0] * shape[1] * shape[2] * shape[3]), popxl.float32).reshape_(shape)


# Each is one long kernel on real memory, which is watched to its end.
FINITE = {
    "one sorted row": lambda one: total(ops.argsort(scrambled(one, 2**27))),
    "top k of one row": lambda one: total(
        ops.argsort(ops.arange(2**26) * ops.cast(one, popxl.int32), 0, True, 2**14)
    ),
    "one softmax row": lambda one: ops.sum(ops.softmax(ops.broadcast_to(one, (2**28,)), 0)),
    "one scanned row": lambda one: ops.sum(ops.cumsum(ops.broadcast_to(one, (2**29,)))),
    "square matmul": lambda one: ops.sum(image(one, 1, 1, 4096, 4096) @ image(one, 1, 1, 4096, 4096)),
    "3x3 conv": lambda one: ops.sum(ops.conv(image(one, 1, 1024, 96, 96), image(one, 1024, 1024, 3, 3))),
    "all-gather": lambda one: ops.sum(ops.collectives.replicated_all_gather(ops.broadcast_to(one, (2**25,)))),
}
CASES = {**WORK, **{name: (work, 4 if name == "all-gather" else 1) for name, work in FINITE.items()}}


@pytest.mark.parametrize("name", CASES)
def test_a_signal_is_heard_within_a_second(name):
    _popxl_engine.set_thread_count(1)
    session, run = optional_work(*CASES[name])

    def listen(*_):
        heard.append(time.thread_time())
        if name in WORK and heard[-1] - heard[0] > WATCHED_SECONDS:
            signal.setitimer(signal.ITIMER_REAL, 0)
            raise InterruptedError

    before = signal.signal(signal.SIGALRM, listen)
    with session:
        heard = [time.thread_time()]
        signal.setitimer(signal.ITIMER_REAL, 0.01, 0.01)
        try:
            run(True)
        except InterruptedError:
            pass
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
            signal.signal(signal.SIGALRM, before)
        heard.append(time.thread_time())
    longest = max(later - earlier for earlier, later in itertools.pairwise(heard))
    print(f"{name}: deaf for at most {longest:.2f} s of {heard[-1] - heard[0]:.1f} s")
    assert longest < 1
