"""Calls a module again, to find the Python state that would make a later call compute something else."""

from __future__ import annotations

import contextlib
import math
import random
import threading
from collections.abc import Callable, Hashable
from typing import Any
from unittest import mock

import numpy as np

from popxl.importers.torch.tracing.python_state import Counter, Snapshot

_MAX_CALLS = 8
_LARGE_COUNT = 720720 * 1000  # a count beyond any schedule, which the usual periods divide
_LARGE_LENGTH = 2**17  # the same for the length of a list
_UNIFORM_DRAWS = [
    *((random, name) for name in ("random", "uniform")),
    *((np.random, name) for name in ("random", "uniform", "rand")),
]


def _comparison_recorder(number: float, thresholds: set[float]) -> float:
    """A number that adds to `thresholds` what it, or a sum with it, is compared with or divided by."""

    def recording(name: str) -> Callable[[Any, Any], Any]:
        def method(self: Any, other: Any) -> Any:
            result = getattr(type(number), name)(self, other)
            if name in ("__add__", "__sub__"):
                return result if result is NotImplemented else _comparison_recorder(result, thresholds)
            if type(other) in (int, float) and abs(other) < _LARGE_COUNT:
                thresholds.add(other)
            return result

        return method

    methods = {
        f"__{name}__": recording(f"__{name}__")
        for name in ("add", "sub", "mod", "eq", "ne", "lt", "le", "gt", "ge")
    }
    recorder: float = type("Recorder", (type(number),), methods | {"__hash__": type(number).__hash__})(number)
    return recorder


def _with_uniform_draws(fraction: float, call: Callable[[], bool]) -> bool:
    """Make a call in which a single uniform draw from a global generator is this far through its range."""
    thread = threading.get_ident()

    def fixed(module: Any, name: str) -> Any:
        original = getattr(module, name)

        def draw(*args: Any, **kwargs: Any) -> Any:
            is_single = not kwargs and (not args or (name == "uniform" and len(args) == 2))
            if not is_single or threading.get_ident() != thread:
                return original(*args, **kwargs)
            return fraction if args in ((), (0, 1)) else args[0] + fraction * (args[1] - args[0])

        return mock.patch.object(module, name, draw)

    with contextlib.ExitStack() as patches:
        for module, name in _UNIFORM_DRAWS:
            patches.enter_context(fixed(module, name))
        return call()


def _draws_matter(module: Any, differs: Callable[[], bool]) -> bool:
    """Whether a Python random number can change the result. That of a LayerDrop that is off cannot."""
    before, thresholds = Snapshot(module), set[float]()
    if any(
        _with_uniform_draws(_comparison_recorder(end, thresholds), differs) for end in (2**-53, 1 - 2**-53)
    ):
        return True
    inner = [math.nextafter(threshold, 1) for threshold in thresholds if 0 < threshold < 1]
    return any(_with_uniform_draws(fraction, differs) for fraction in inner) or bool(before.drawn_from())


def _counts_matter(counters: list[Counter], differs: Callable[[], bool]) -> bool:
    """Whether a counter can change the result, perhaps only much later, as at the end of a warm-up."""
    thresholds = set[float]()
    for counter in counters:
        counter.set(_comparison_recorder(counter.value, thresholds))
    if differs():
        return True
    for threshold in [*sorted(thresholds), _LARGE_COUNT]:
        for offset in (-1, 0, 1):
            for counter in counters:
                origin = threshold if threshold != _LARGE_COUNT or counter.step > 0 else -threshold
                is_ahead = (origin + counter.step - counter.value) * counter.step >= 0
                probe = type(counter.value)(origin + offset * counter.step)
                counter.set(probe if is_ahead else counter.value)
            if differs():
                return True
    return False


def state_affecting_result(
    module: Any, start: Snapshot, first: Hashable, call: Callable[[], Hashable]
) -> list[str]:
    """The state that makes a later call compute something other than the first, which came after `start`.

    `call` makes another call, and returns its fingerprint.
    """

    def differs(if_it_fails: bool = True) -> bool:
        try:
            return call() != first
        except Exception:
            return if_it_fails

    drawn = start.drawn_from()
    if drawn and _draws_matter(module, differs):
        return drawn
    for _ in range(_MAX_CALLS):
        before = Snapshot(module)
        if differs():
            return start.changed() or ["state outside the module"]
        if newly := [name for name in before.drawn_from() if name not in drawn]:
            return newly
        if before.has_only_new_tensors():
            return []
    counters, lists = before.counters(), before.grown()
    if counters and _counts_matter(counters, differs):
        return [counter.slot.name(counter.key) for counter in counters]
    for slot in lists:
        slot.write(dict(enumerate([0] * _LARGE_LENGTH + list(slot.read().values()))))
    return [slot.name(0) for slot in lists] if lists and differs(if_it_fails=False) else []
