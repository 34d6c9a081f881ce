"""What the instances of a job say to each other.

They advance in rounds. In each, every instance tells every other what it is about to do, and data moves only once
all agree. So each sees the same facts, and a mismatch is the same error on all of them instead of a hang.
"""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from popxl._base.host_data import Array
from popxl.errors import RunError

Message = tuple[int, Array]  # the other instance, and flat contiguous memory

_ROUND_TAG, _DATA_TAG = 0, 1
_MESSAGE_BYTES = 2**30  # MPI counts in 32 bits
_SPIN_SECONDS, _LONGEST_NAP = 0.0005, 0.01
_LEAVING, _FAILED = "leave", "fail"


def wait_until(is_done: Callable[[], bool]) -> None:
    """MPI's own waits spin, and are deaf to Ctrl-C. This one naps, for a sixteenth of the time so far."""
    start = time.monotonic()
    while not is_done():
        waited = time.monotonic() - start
        if waited < _SPIN_SECONDS:
            os.sched_yield()
        else:
            time.sleep(min(waited / 16, _LONGEST_NAP))


class Peers:
    """All instances, on a communicator that the program's own use of MPI cannot disturb.

    Attributes:
        interrupted: A round or a transfer was cut short, so nothing more can be said.
        has_left: All instances have agreed to end.
    """

    def __init__(self, communicator: Any) -> None:
        self.instance: int = communicator.rank
        self.instances: int = communicator.size
        self.interrupted = self.has_left = False
        self._communicator = communicator
        self.others = [other for other in range(self.instances) if other != self.instance]
        self._requests: list[Any] = []  # each keeps its memory alive while MPI may use it
        self._unheard_rounds = 0
        self._is_expected = False
        self._lock = threading.RLock()

    @contextmanager
    def together(self) -> Iterator[None]:
        """A task of one or more rounds. If this instance fails in it, the others get an error too."""
        with self._lock:
            self._is_expected = True
            try:
                yield
            except BaseException as error:
                if self._is_expected and not (self.interrupted or self.has_left):
                    self._announce((_FAILED, f"failed with {type(error).__name__}: {error}"[:1000], None))
                    self._unheard_rounds += 1
                raise

    def common(self, error: RunError) -> RunError:
        """Mark an error as one that every instance raises in this round, so that none needs telling."""
        self._is_expected = False
        return error

    def meet(self, task: Hashable, doing: str, detail: Any = None) -> list[Any]:
        """One round, which gives each instance's `detail`. Raises RunError unless all name the same task.

        `doing` describes this instance for that error, as in "waits at a barrier".
        """
        tasks, doings, details = zip(*self._round((task, doing, detail)), strict=True)
        if any(other != task for other in tasks):
            lines = "".join(f"\n  instance {instance} {text}" for instance, text in enumerate(doings))
            advice = (
                "\nEvery instance must build the same collectives, and run and read them in the same order"
            )
            raise self.common(
                RunError(f"the instances are out of step:{lines}{advice * (_FAILED not in tasks)}")
            )
        return list(details)

    def transfer(self, sends: Iterable[Message], receives: Iterable[Message]) -> None:
        """Move what a round agreed on. Two instances list the messages between them in the same order."""
        self.interrupted = True
        for start, messages in ((self._communicator.Irecv, receives), (self._communicator.Isend, sends)):
            for other, array in messages:
                data = array.view(np.uint8)
                for first in range(0, data.size, _MESSAGE_BYTES):
                    self._requests.append(start(data[first : first + _MESSAGE_BYTES], other, _DATA_TAG))
        # Both ends are at work, and MPI moves data only while it is polled, so a nap would only slow it.
        while not self._requests_are_done():
            os.sched_yield()
        self.interrupted = False

    def leave(self) -> None:
        """Wait until all instances are ending. Any that needs this one meanwhile gets an error."""
        with self._lock:
            while not self.has_left:
                self.has_left = all(
                    task == _LEAVING for task, *_ in self._round((_LEAVING, "has ended", None))
                )

    def _round(self, own: tuple[Hashable, str, Any]) -> list[Any]:
        if self.has_left:
            raise RunError("the instances cannot work together after popdist.finalizeBackend()")
        if self.interrupted:
            raise RunError(
                "this instance was interrupted while it waited for the others, and cannot rejoin them"
            )
        self.interrupted = True
        self._announce(own)
        for _ in range(self._unheard_rounds + 1):
            heard = [self._hear(other) for other in self.others]
        wait_until(self._requests_are_done)
        self._unheard_rounds, self.interrupted = 0, False
        heard.insert(self.instance, own)
        return heard

    def _announce(self, own: tuple[Hashable, str, Any]) -> None:
        self._requests += [self._communicator.isend(own, other, _ROUND_TAG) for other in self.others]

    def _hear(self, other: int) -> Any:
        wait_until(lambda: self._communicator.Iprobe(other, _ROUND_TAG))
        return self._communicator.recv(None, other, _ROUND_TAG)

    def _requests_are_done(self) -> bool:
        while self._requests and self._requests[-1].Test():
            self._requests.pop()
        return not self._requests
