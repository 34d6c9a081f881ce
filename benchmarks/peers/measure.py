"""Runs each contestant in a process of its own, checks that they agree, and lets them take turns."""

from __future__ import annotations

import importlib
import multiprocessing
import os
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from multiprocessing.connection import Connection
from statistics import median
from typing import Any, NamedTuple
from unittest import mock

import numpy as np

from benchmarks.memory import peak_resident_bytes
from benchmarks.peers.workloads import WORKLOADS
from benchmarks.timing import let_threads_sleep

OURS, OURS_HALF = "popxl", "popxl_float16"
PEERS = ("torch_eager", "torch_compile", "jax_jit")
_OPTIONS = {OURS_HALF: {"half": True}, "torch_compile": {"compiled": True}}


class Timing(NamedTuple):
    """One contestant on one workload."""

    step_s: float
    first_result_s: float  # from NumPy weights, with the framework imported and its caches empty
    peak_bytes: int  # the growth of the process's resident memory over the same stretch and all rounds


def _serve(name: str, contestant: str, round_s: float, pipe: Connection) -> None:
    """Report the first two results, then time one round per request."""
    w = WORKLOADS[name]
    weights, cache, inputs = w.data()
    if contestant == OURS_HALF:
        inputs = [array.astype(np.float16) if array.dtype == np.float32 else array for array in inputs]
    framework = importlib.import_module(f"benchmarks.peers.on_{contestant.partition('_')[0]}")
    resident, start = peak_resident_bytes(), time.perf_counter()
    call = framework.build(w, weights, cache, **_OPTIONS.get(contestant, {}))
    first = call(inputs).copy()
    pipe.send((time.perf_counter() - start, np.stack([first, call(inputs)])))
    while pipe.recv():
        call(inputs)  # warm the caches and wake the threads
        marks = [time.perf_counter()]
        while len(marks) < 4 or marks[-1] - marks[0] < round_s:
            call(inputs)
            marks.append(time.perf_counter())
        pipe.send((median(np.diff(marks).tolist()) / w.steps, peak_resident_bytes() - resident))


@contextmanager
def _started(name: str, contestant: str, round_s: float) -> Iterator[Connection]:
    """The pipe to a new process that runs `_serve`."""
    context = multiprocessing.get_context("spawn")
    pipe, remote = context.Pipe()
    with tempfile.TemporaryDirectory() as empty_caches:
        process = context.Process(target=_serve, args=(name, contestant, round_s, remote))
        with mock.patch.dict(os.environ, TMPDIR=empty_caches, TORCHINDUCTOR_CACHE_DIR=empty_caches):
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


def _reply(contestant: str, pipe: Connection) -> Any:
    try:
        return pipe.recv()
    except EOFError:
        sys.exit(f"The process for {contestant} has failed. --peers chooses the peers to run")


def measure(name: str, contestants: Sequence[str], rounds: int, round_s: float) -> dict[str, Timing]:
    """The median of interleaved rounds. Raises AssertionError if a result differs from the first contestant's."""
    pipes, first_result_s, results = {}, {}, {}
    with ExitStack() as stack:
        for contestant in contestants:
            pipes[contestant] = stack.enter_context(_started(name, contestant, round_s))
            first_result_s[contestant], results[contestant] = _reply(contestant, pipes[contestant])
            tolerances = (2e-2, 2e-2) if contestant == OURS_HALF else (1e-4, 1e-5)
            np.testing.assert_allclose(
                results[contestant], results[contestants[0]], *tolerances, err_msg=f"{name}: {contestant}"
            )
        replies: dict[str, list[tuple[float, int]]] = {contestant: [] for contestant in contestants}
        for contestant in list(contestants) * rounds:
            let_threads_sleep()
            pipes[contestant].send(True)
            replies[contestant].append(_reply(contestant, pipes[contestant]))
    return {
        contestant: Timing(median(step for step, _ in found), first_result_s[contestant], found[-1][1])
        for contestant, found in replies.items()
    }
