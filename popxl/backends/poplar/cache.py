"""Keeps built code on disk, under a digest of all that went into it."""

from __future__ import annotations

import contextlib
import hashlib
import warnings
from collections.abc import Callable
from pathlib import Path

from popxl._base.durable import replace_file

_FORMAT = b"popxl build cache 1\n"


def _seal(key: str, content: bytes) -> bytes:
    return _FORMAT + hashlib.sha256(key.encode() + content).digest()


class Cache:
    """An entry is one file that starts with a checksum, so a damaged, cut or misnamed one is built again.

    Args:
        folder: Where the entries go. With None, nothing is kept.
    """

    def __init__(self, folder: Path | None) -> None:
        self._folder = folder

    def fetch(self, key: str, build: Callable[[], bytes]) -> bytes:
        """The entry, built if need be. Of several processes that want it, one builds and the others wait."""
        if self._folder is None:
            return build()
        path = self._folder / key
        if (content := _read(path)) is not None:
            return content
        with contextlib.ExitStack() as stack:
            with contextlib.suppress(OSError):  # without a lock, the worst is that it is built twice
                _lock(path.with_suffix(".lock"), stack)
            if (content := _read(path)) is None:
                content = build()
                _write(path, content)
            return content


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
