"""Runs each contestant in a process of its own, checks that they agree, and lets them take turns."""

from __future__ import annotations

import importlib
import multiprocessing
import os
import resource
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack
from multiprocessing.connection import Connection
from statistics import median
from typing import NamedTuple

import numpy as np

from benchmarks.peers.workloads import WORKLOADS, materialise

OURS, OURS_HALF = "popxl", "popxl_float16"
PEERS = ("torch_eager", "torch_compile", "jax_jit")
_OPTIONS = {OURS_HALF: {"half": True}, "torch_compile": {"compiled": True}}


class Timing(NamedTuple):
    """One contestant on one workload."""

    step_s: float
    first_result_s: float  # from NumPy weights, with the framework imported and its caches empty
    peak_bytes: int  # the growth of the process's resident memory over the same stretch and all rounds


def _peak_resident_bytes() -> int:
    if sys.platform != "linux":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    with open("/proc/self/status") as status:  # unlike ru_maxrss, this does not inherit the parent's peak
        return next(int(line.split()[1]) * 1024 for line in status if line.startswith("VmHWM"))


def _serve(name: str, contestant: str, round_s: float, pipe: Connection) -> None:
    """Report the first two results, then time one round per request."""
    w = WORKLOADS[name]
    weights, cache = materialise(w.weights, 0.02, seed=0), materialise(w.cache, 1.0, seed=1)
    inputs = list(materialise(w.inputs, 1.0, seed=2).values())
    if contestant == OURS_HALF:
        inputs = [array.astype(np.float16) if array.dtype == np.float32 else array for array in inputs]
    framework = importlib.import_module(f"benchmarks.peers.on_{contestant.partition('_')[0]}")
    resident, start = _peak_resident_bytes(), time.perf_counter()
    call = framework.build(w, weights, cache, **_OPTIONS.get(contestant, {}))
    first = call(inputs).copy()
    pipe.send((time.perf_counter() - start, np.stack([first, call(inputs)])))
    while pipe.recv():
        call(inputs)  # warm the caches and wake the threads
        marks = [time.perf_counter()]
        while len(marks) < 4 or marks[-1] - marks[0] < round_s:
            call(inputs)
            marks.append(time.perf_counter())
        pipe.send((median(np.diff(marks).tolist()) / w.steps, _peak_resident_bytes() - resident))


def measure(name: str, contestants: Sequence[str], rounds: int, round_s: float) -> dict[str, Timing]:
    """The median of interleaved rounds. Raises AssertionError if a result differs from the first contestant's."""
    context = multiprocessing.get_context("spawn")
    pipes, first_result_s, results = {}, {}, {}
    with ExitStack() as stack:
        for contestant in contestants:
            os.environ["TMPDIR"] = stack.enter_context(tempfile.TemporaryDirectory())  # empty compiler caches
            os.environ["TORCHINDUCTOR_CACHE_DIR"] = os.environ["TMPDIR"]
            pipes[contestant], remote = context.Pipe()
            process = context.Process(target=_serve, args=(name, contestant, round_s, remote))
            process.start()
            stack.callback(process.join)
            stack.callback(process.terminate)
            remote.close()
            first_result_s[contestant], results[contestant] = pipes[contestant].recv()
            tolerances = (2e-2, 2e-2) if contestant == OURS_HALF else (1e-4, 1e-5)
            np.testing.assert_allclose(
                results[contestant], results[contestants[0]], *tolerances, err_msg=f"{name}: {contestant}"
            )
        replies: dict[str, list[tuple[float, int]]] = {contestant: [] for contestant in contestants}
        for contestant in list(contestants) * rounds:
            time.sleep(0.05)  # let the previous one's threads stop spinning
            pipes[contestant].send(True)
            replies[contestant].append(pipes[contestant].recv())
    return {
        contestant: Timing(median(step for step, _ in found), first_result_s[contestant], found[-1][1])
        for contestant, found in replies.items()
    }
