"""Keeps Python's cycle collector out of the way of transforms and the compiler."""

from __future__ import annotations

import gc
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_pausing: set[int] = set()  # the threads that will turn the collector on again


@contextmanager
def collector_paused() -> Iterator[None]:
    """For a block that makes many objects and keeps them, which the collector would only scan again and again."""
    if not gc.isenabled():
        yield
        return
    try:
        _pausing.add(threading.get_ident())
        gc.disable()
        yield
    finally:
        gc.enable()
        _pausing.discard(threading.get_ident())


def _resume_after_fork() -> None:
    if _pausing:
        _pausing.clear()
        gc.enable()


os.register_at_fork(after_in_child=_resume_after_fork)
