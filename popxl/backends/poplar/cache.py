"""Keeps built code on disk, under a digest of all that went into it."""

from __future__ import annotations

import contextlib
import hashlib
import warnings
from collections.abc import Callable
from pathlib import Path

from popxl._base.durable import replace_file

_FORMAT = b"popxl build cache 1\n"
_EXECUTABLE_FORMAT = b"popxl poplar executable 1\n"  # within an entry, before Poplar's own bytes


def _seal(key: str, content: bytes) -> bytes:
    return _FORMAT + hashlib.sha256(key.encode() + content).digest()


class Cache:
    """An entry is one file that starts with a checksum, so a damaged, cut or misnamed one is built again.

    Args:
        folder: Where the entries go. With None, nothing is kept.
    """

    def __init__(self, folder: Path | None) -> None:
        self._folder = folder

    def fetch(
        self, key: str, build: Callable[[], bytes], accepts: Callable[[bytes], bool] = lambda _: True
    ) -> bytes:
        """The entry, built unless there is one that `accepts` takes.

        Of several processes that want it, one builds and the others wait.
        """
        if self._folder is None:
            return build()
        path = self._folder / key
        if (seen := _read(path)) is not None and accepts(seen):
            return seen
        with contextlib.ExitStack() as stack:
            with contextlib.suppress(OSError):  # without a lock, the worst is that it is built twice
                _lock(path.with_suffix(".lock"), stack)
            if (content := _read(path)) is None or content == seen or not accepts(content):
                content = build()
                _write(path, content)
            return content

    def restore_executable(
        self, key: str, restore: Callable[[bytes], bool], compile: Callable[[], bytes]
    ) -> None:
        """Give `restore` the entry's executable. If there is none, or it refuses that, keep what `compile` makes."""

        def accepts(content: bytes) -> bool:
            return content.startswith(_EXECUTABLE_FORMAT) and restore(content[len(_EXECUTABLE_FORMAT) :])

        self.fetch(key, lambda: _EXECUTABLE_FORMAT + compile(), accepts)


def _lock(path: Path, stack: contextlib.ExitStack) -> None:
    """The lock ends with the stack, or with the process."""
    import fcntl

    path.parent.mkdir(parents=True, exist_ok=True)
    fcntl.flock(stack.enter_context(path.open("ab")), fcntl.LOCK_EX)


def _read(path: Path) -> bytes | None:
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    content = stored[len(_seal("", b"")) :]
    return content if stored.startswith(_seal(path.name, content)) else None


def _write(path: Path, content: bytes) -> None:
    try:
        replace_file(path, _seal(path.name, content) + content)
    except OSError as error:
        message = f"the build cannot be cached in {path.parent}: {error.strerror}"
        warnings.warn(message, RuntimeWarning, stacklevel=1)
