"""Times several calls fairly on a noisy machine."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping
from statistics import median


def let_threads_sleep() -> None:
    """Wait until the previous contestant's threads have stopped spinning."""
    time.sleep(0.05)


def interleaved(
    calls: Mapping[str, Callable[[], object]], rounds: int = 15, round_seconds: float = 0.1
) -> dict[str, float]:
    """The median seconds per call, over rounds in which the contestants take turns."""
    found: dict[str, list[float]] = {name: [] for name in calls}
    for name in list(calls) * rounds:
        let_threads_sleep()
        calls[name]()
        start, count = time.perf_counter(), 0
        while count < 3 or time.perf_counter() - start < round_seconds:
            calls[name]()
            count += 1
        found[name].append((time.perf_counter() - start) / count)
    return {name: median(seconds) for name, seconds in found.items()}
