"""File operations that leave something whole behind, wherever the process stops."""

from __future__ import annotations

import errno
import importlib.util
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

PathLike = str | os.PathLike[str]

_STAGING = ".saving-"


def sync(path: Path) -> None:
    """Wait until a file, or a directory's list of names, is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some file systems cannot be asked
            raise
    finally:
        os.close(descriptor)


@contextmanager
def locked(directory: Path, shared: bool = False, wait: bool = True) -> Iterator[None]:
    """Hold an advisory lock, which ends with the process. A system or file system that has no locks goes without."""
    if importlib.util.find_spec("fcntl") is None:
        yield
        return
    import fcntl

    descriptor = os.open(directory, os.O_RDONLY)
    try:
        try:
            fcntl.flock(
                descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | (0 if wait else fcntl.LOCK_NB)
            )
        except BlockingIOError:
            raise
        except OSError:
            pass
        yield
    finally:
        os.close(descriptor)


def _make_directory(path: Path) -> None:
    """Make a directory and its parents, and wait until their names are on the disk."""
    new = [level for level in (path, *path.parents) if not level.exists()]
    path.mkdir(parents=True, exist_ok=True)
    for level in new:
        with suppress(PermissionError):  # a directory may be writable but not readable
            sync(level.parent)


def _remove_abandoned(parent: Path) -> None:
    """Remove the staging directories of killed processes. While `parent` is in use, they wait for the next save."""
    with suppress(BlockingIOError), locked(parent, wait=False):
        for leftover in parent.glob(_STAGING + "[0-9a-f]" * 32):
            with suppress(OSError), locked(leftover, wait=False):
                shutil.rmtree(leftover)


@contextmanager
def staging(parent: Path) -> Iterator[Path]:
    """A hidden directory in `parent`, removed after the block. Those that killed processes left go first."""
    _make_directory(parent)
    _remove_abandoned(parent)
    directory = parent / f"{_STAGING}{uuid.uuid4().hex}"
    with ExitStack() as held:
        # Until it is locked, it looks abandoned. The caller may be reading `parent`, so this lock is shared.
        with locked(parent, shared=True):
            directory.mkdir()
            held.enter_context(locked(directory))
        try:
            yield directory
        finally:
            shutil.rmtree(directory, ignore_errors=True)


def duplicate(source: Path, target: Path) -> None:
    """Give `target` the contents of `source`, with no copy if the file system has hard links."""
    target.parent.mkdir(parents=True, exist_ok=True)
    target.unlink(missing_ok=True)
    try:
        os.link(source, target)
    except OSError:
        shutil.copyfile(source, target)
        sync(target)
