"""A lock that neither Ctrl-C nor a fork can leave stuck."""

from __future__ import annotations

import os
import threading
import weakref
from contextlib import AbstractContextManager


class SharedLock:
    """Makes threads take turns with something. One thread may hold it several times over."""

    def __init__(self, subject: str) -> None:
        self._subject = subject
        self._lock = threading.RLock()
        self._is_abandoned = False
        _locks.add(self)

    def held(self) -> AbstractContextManager[object]:
        """For a `with` block. It is the native lock, since a signal could cut a Python `__exit__` short."""
        if self._is_abandoned:
            raise RuntimeError(
                f"this process was forked while another thread was using {self._subject}, so its copy is "
                "half updated. Make a new one here, or fork between runs"
            )
        return self._lock

    def _check_owner_survived(self) -> None:
        if self._lock.acquire(blocking=False):
            self._lock.release()
        else:
            self._is_abandoned = True


_locks = weakref.WeakSet[SharedLock]()


def _after_fork() -> None:
    for lock in _locks:
        lock._check_owner_survived()


os.register_at_fork(after_in_child=_after_fork)
