"""Keeps Ctrl-C out of work that must not be left half done."""

from __future__ import annotations

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType


class _Holder:
    """A signal handler that keeps one signal back from another."""

    def __init__(self, handler: Callable[[int, FrameType | None], object]) -> None:
        self._handler = handler
        self._waiting: list[FrameType | None] = []

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if self._waiting:
            self.release()
        else:
            self._waiting.append(frame)

    @property
    def is_holding(self) -> bool:
        return bool(self._waiting)

    def release(self) -> None:
        if self._waiting:
            self._handler(signal.SIGINT, self._waiting.pop())


def is_interrupted() -> bool:
    """Whether a Ctrl-C is waiting for the end of a block of `interrupts_held`."""
    handler = signal.getsignal(signal.SIGINT)
    return isinstance(handler, _Holder) and handler.is_holding


@contextmanager
def interrupts_held() -> Iterator[None]:
    """Make the first Ctrl-C wait for the end of the outermost such block. A second one takes effect at once."""
    handler, is_main = signal.getsignal(signal.SIGINT), threading.current_thread() is threading.main_thread()
    if not is_main or not callable(handler) or isinstance(handler, _Holder):
        yield
        return
    signal.signal(signal.SIGINT, holder := _Holder(handler))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        holder.release()
