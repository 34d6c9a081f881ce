"""Measures the stages of one case at one size, in a process of its own."""

from __future__ import annotations

import contextlib
import gc
import multiprocessing
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple

from benchmarks.memory import peak_resident_bytes

_WARM_UP_SIZE = 32


class Usage(NamedTuple):
    """A stage's CPU time, and how far the peak of memory has risen from the start of the case to its end."""

    seconds: float
    nbytes: int


class Meter:
    """`with meter("name"):` records a stage."""

    def __init__(self) -> None:
        self.stages: dict[str, Usage] = {}
        self._bytes_before = peak_resident_bytes()

    @contextlib.contextmanager
    def __call__(self, stage: str) -> Iterator[None]:
        """Measure a block."""
        gc.freeze()  # a full collection of what earlier stages made is not this one's cost
        start = time.process_time()
        yield
        self.stages[stage] = Usage(time.process_time() - start, peak_resident_bytes() - self._bytes_before)


class Case(NamedTuple):
    """`run(size, meter)` works on about `size` ops, or replicas."""

    run: Callable[[int, Meter], None]
    usual_size: int


def _stages(case: Case, size: int) -> dict[str, Usage]:
    case.run(_WARM_UP_SIZE, Meter())  # imports, and the caches that every program shares
    gc.collect()
    meter = Meter()
    case.run(size, meter)
    return meter.stages


def measure(case: Case, size: int) -> dict[str, Usage]:
    """What each stage takes."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as child:
        return child.submit(_stages, case, size).result()
