"""Runs each contestant in a process of its own, checks that they agree, and lets them take turns."""

from __future__ import annotations

import argparse
import multiprocessing
import os
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from multiprocessing.connection import Connection
from statistics import median
from typing import Any, NamedTuple

import numpy as np

from benchmarks.memory import peak_resident_bytes
from benchmarks.timing import let_threads_sleep

THREADS = 2
OURS, OURS_HALF = "popxl", "popxl_float16"
_LONGEST_REPEATED_S = 2  # a slower step, such as PyTorch's in float16 on most processors, gets only one turn

Step = Callable[[], np.ndarray]


class Contestant(NamedTuple):
    """`prepare` imports and makes data, unmeasured. It returns what builds the step, which is measured."""

    prepare: Callable[[], Callable[[], Step]]
    tolerances: tuple[float, float] = (1e-4, 1e-5)  # relative and absolute


class Timing(NamedTuple):
    """One contestant on one workload."""

    step_s: float
    first_result_s: float
    peak_bytes: int  # the growth of the process's resident memory, from building to the last round


def parser(program: str, description: str | None, workloads: Any, peers: Any) -> argparse.ArgumentParser:
    """The arguments that every contest takes."""
    found = argparse.ArgumentParser(prog=f"python -m {program}", description=description)
    found.add_argument("--only", nargs="+", choices=workloads, default=list(workloads), help="what to run")
    found.add_argument("--peers", nargs="+", choices=peers, default=list(peers), help="peers to run")
    found.add_argument("--rounds", type=int, default=11, help="turns per contestant")
    found.add_argument("--round-seconds", type=float, default=0.35, help="the least length of a turn")
    return found


def level_the_field() -> None:
    """Give the processes that start from now on the same cores and allocator."""
    if hasattr(os, "sched_setaffinity"):  # XLA and popxl size their thread pools from the affinity mask
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:THREADS])
    # glibc keeps freed memory, as a caching allocator would, so that no peer pays page faults every step.
    os.environ.update(MALLOC_MMAP_MAX_="0", MALLOC_TRIM_THRESHOLD_=str(2**32))
    os.environ.update(OMP_NUM_THREADS=str(THREADS), JAX_PLATFORMS="cpu")
    os.environ.update(TORCHINDUCTOR_AUTOTUNE_NUM_CHOICES_DISPLAYED="0")
    os.environ.update(TORCHINDUCTOR_MAX_AUTOTUNE_REPORT_CHOICES_STATS="0")


def _serve(contestant: Contestant, round_s: float, pipe: Connection) -> None:
    """Report the first two results, then time one round per request."""
    build = contestant.prepare()
    pipe.send("prepared")
    pipe.recv()
    resident, start = peak_resident_bytes(), time.perf_counter()
    step = build()
    first, first_done = step().copy(), time.perf_counter()
    second, step_s = step(), time.perf_counter() - first_done
    pipe.send((first_done - start, np.stack([first, second])))
    while pipe.recv():
        if is_short := step_s < 2 * round_s:
            step()  # warm the caches and wake the threads
        marks = [time.perf_counter()]
        while len(marks) < (4 if is_short else 2) or marks[-1] - marks[0] < round_s:
            step()
            marks.append(time.perf_counter())
        step_s = median(np.diff(marks).tolist())
        pipe.send((step_s, peak_resident_bytes() - resident))


@contextmanager
def _started(contestant: Contestant, round_s: float) -> Iterator[Connection]:
    """The pipe to a new process that runs `_serve`."""
    context = multiprocessing.get_context("spawn")
    pipe, remote = context.Pipe()
    process = context.Process(target=_serve, args=(contestant, round_s, remote))
    process.start()
    remote.close()
    try:
        yield pipe
        pipe.send(False)  # it must end by itself to release torch.compile's semaphores
    except BaseException:
        process.terminate()
        raise
    finally:
        process.join()


def _reply(name: str, pipe: Connection) -> Any:
    try:
        return pipe.recv()
    except EOFError:
        sys.exit(f"The process for {name} has failed. --peers chooses the peers to run")


def measure(contestants: Mapping[str, Contestant], rounds: int, round_s: float) -> dict[str, Timing]:
    """The median of interleaved rounds. Raises AssertionError if a result differs from the first contestant's."""
    first_result_s, results = {}, {}
    with ExitStack() as stack:
        pipes = {name: stack.enter_context(_started(entry, round_s)) for name, entry in contestants.items()}
        for name, pipe in pipes.items():  # they prepare side by side, and then build one at a time
            _reply(name, pipe)
        for name, contestant in contestants.items():
            pipes[name].send(True)
            first_result_s[name], results[name] = _reply(name, pipes[name])
            expected = next(iter(results.values()))
            np.testing.assert_allclose(results[name], expected, *contestant.tolerances, err_msg=name)
        replies: dict[str, list[tuple[float, int]]] = {name: [] for name in contestants}
        for name in list(contestants) * rounds:
            if not replies[name] or replies[name][-1][0] < _LONGEST_REPEATED_S:
                let_threads_sleep()
                pipes[name].send(True)
                replies[name].append(_reply(name, pipes[name]))
    return {
        name: Timing(median(step for step, _ in found), first_result_s[name], found[-1][1])
        for name, found in replies.items()
    }


def print_table(timings: Mapping[str, Timing], steps: int = 1) -> None:
    """A row for each contestant. One call makes `steps` steps."""
    print(f"  {'':22}{'ms/step':>10}{'relative':>11}{'first result, s':>17}{'peak MB':>10}")
    for name, (step_s, first_s, peak_bytes) in timings.items():
        relative = step_s / timings[OURS].step_s
        print(
            f"  {name:22}{step_s / steps * 1e3:10.4g}{relative:11.2f}{first_s:17.3f}{peak_bytes / 1e6:10.0f}",
            flush=True,
        )
