"""File operations that leave something whole behind, however full the disk and wherever the process stops."""

from __future__ import annotations

import errno
import os
import re
import shutil
import stat
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

__all__ = [
    "Drafts",
    "PathLike",
    "duplicate",
    "locked",
    "replace_file",
    "replacing_file",
    "replacing_files",
    "staging",
    "sync",
]

PathLike = str | os.PathLike[str]

_STAGING = re.compile(r"\.saving-[0-9a-f]{32}")
_LONGEST_SAVE = 24 * 60 * 60  # seconds


def sync(path: Path) -> None:
    """Wait until a file, or a directory's list of names, is on the disk."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
    except PermissionError:  # a directory may be writable but not readable
        return
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some file systems cannot be asked
            raise
    finally:
        os.close(descriptor)


@contextmanager
def locked(directory: Path, shared: bool = False, wait: bool = True) -> Iterator[bool]:
    """Hold an advisory lock, which ends with the process. Yields False where there are no locks."""
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        try:
            import fcntl

            fcntl.flock(
                descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | (0 if wait else fcntl.LOCK_NB)
            )
            is_held = True
        except BlockingIOError:
            raise
        except (ImportError, OSError):
            is_held = False
        yield is_held
    finally:
        os.close(descriptor)


def _make_directory(path: Path) -> None:
    """Make a directory and its parents, and wait until their names are on the disk."""
    new = [level for level in (path, *path.parents) if not level.exists()]
    path.mkdir(parents=True, exist_ok=True)
    for level in new:
        sync(level.parent)


def _remove_abandoned(parent: Path) -> None:
    """Remove the staging directories of killed processes. With no locks, only their age tells."""
    with suppress(PermissionError):
        for leftover in [parent / name for name in os.listdir(parent) if _STAGING.fullmatch(name)]:
            with suppress(OSError), locked(leftover, wait=False) as is_held:
                if is_held or time.time() - leftover.stat().st_mtime > _LONGEST_SAVE:
                    shutil.rmtree(leftover)


@contextmanager
def staging(parent: Path) -> Iterator[Path]:
    """A hidden directory in `parent`, removed after the block. Those that killed processes left go first."""
    _make_directory(parent)
    _remove_abandoned(parent)
    with ExitStack() as held:
        while True:
            directory = parent / f".saving-{os.urandom(16).hex()}"
            directory.mkdir()
            with suppress(FileNotFoundError):
                held.enter_context(locked(directory))
            if directory.exists():  # until it was locked, it looked abandoned
                break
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


def _is_stream(path: Path) -> bool:
    """Whether it is a device, a pipe, or an open descriptor such as /dev/stdout, which may lead to a file."""
    if not path.is_file():
        return True
    while (parent := path.parent.resolve()).name != "fd" or parent.parts[1] not in ("dev", "proc"):
        if not path.is_symlink():
            return False
        path = parent / path.readlink()
    return True


def _can_rename_over(file: Path) -> bool:
    """Not in a folder that is closed to us, nor over another user's file in one such as /tmp."""
    own, folder = file.stat(), file.parent.stat()
    is_guarded = folder.st_mode & stat.S_ISVTX and os.geteuid() not in (0, own.st_uid, folder.st_uid)
    return os.access(file.parent, os.W_OK) and not is_guarded


def _append(draft: Path, stream: Path) -> None:
    with draft.open("rb") as source, stream.open("ab") as target:
        shutil.copyfileobj(source, target)


def _overwrite(draft: Path, file: Path) -> None:
    """What needs new room on the disk goes first, since that part can be taken back."""
    old_size = file.stat().st_size
    with draft.open("rb") as source:
        source.seek(old_size)
        try:
            with file.open("ab") as tail:
                shutil.copyfileobj(source, tail)
        except BaseException:
            os.truncate(file, old_size)
            raise
        source.seek(0)
        with file.open("r+b") as target:
            shutil.copyfileobj(source, target)
            target.truncate()


def _take_permissions(draft: Path, file: Path) -> None:
    """Those of the file if it exists, or else the usual ones: a library may have made the draft private."""
    mode = draft.parent.stat().st_mode & 0o666
    with suppress(OSError):  # there is no file yet, or its owner is not ours to set
        old = file.stat()
        mode = stat.S_IMODE(old.st_mode)
        os.chown(draft, -1, old.st_gid)
        os.chown(draft, old.st_uid, -1)
    with suppress(OSError):  # some file systems have no modes
        draft.chmod(mode)


class Drafts:
    """New contents for several files, from `replacing_files`."""

    def __init__(self, cleanup: ExitStack) -> None:
        self._cleanup = cleanup
        self._stagings: dict[Path, Path] = {}
        self._renamed: dict[Path, Path] = {}  # the draft for each file
        self._streamed: dict[Path, Path] = {}
        self._copied: dict[Path, Path] = {}
        self._removed: list[Path] = []

    def _scratch_file(self, folder: Path) -> Path:
        if folder not in self._stagings:
            self._stagings[folder] = self._cleanup.enter_context(staging(folder))
        return self._stagings[folder] / os.urandom(8).hex()

    def new(self, path: PathLike) -> Path:
        """Where to write what `path` will hold. A link's target is replaced, and missing folders are made."""
        given = Path(path)
        file, drafts = Path(os.path.realpath(given)), self._renamed
        with suppress(FileNotFoundError):
            if stat.S_ISDIR(given.stat().st_mode):
                raise OSError(errno.EISDIR, os.strerror(errno.EISDIR), os.fspath(path))
            if _is_stream(given):
                file, drafts = given, self._streamed
            elif not os.access(file, os.W_OK):
                raise OSError(errno.EACCES, os.strerror(errno.EACCES), os.fspath(path))
            elif not _can_rename_over(file):
                drafts = self._copied
        drafts[file] = self._scratch_file(
            file.parent if drafts is self._renamed else Path(tempfile.gettempdir())
        )
        return drafts[file]

    def remove(self, path: Path) -> None:
        """Have a file go when the others are replaced."""
        self._removed.append(path)

    def _commit(self) -> None:
        for file, draft in self._renamed.items():
            _take_permissions(draft, file)
            sync(draft)
        for stream, draft in self._streamed.items():
            _append(draft, stream)
        for file, draft in self._copied.items():
            _overwrite(draft, file)
        if self._renamed:
            self._swap()
        for folder in self._stagings:
            sync(folder)

    def _swap(self) -> None:
        """The old files all leave before a new one comes, so a kill cannot leave a mixture that looks whole."""
        (first, first_draft), *others = self._renamed.items()
        with ExitStack() as undo:
            for file in filter(os.path.lexists, [*(file for file, _ in others), *self._removed]):
                undo.callback(file.rename(self._scratch_file(file.parent)).replace, file)
            if others and first.exists():
                duplicate(first, kept := self._scratch_file(first.parent))
                undo.callback(kept.replace, first)
            try:
                first_draft.replace(first)
            except OSError as error:
                if error.errno != errno.EBUSY:  # as when a container has mounted this one file
                    raise
                _overwrite(first_draft, first)
            for file, draft in others:
                undo.callback(draft.replace(file).unlink)
            undo.pop_all()


@contextmanager
def replacing_files(subject: PathLike) -> Iterator[Drafts]:
    """Replace several files once all are on the disk, if the block ends. The first never goes missing.

    Errors such as a full disk name `subject`.
    """
    try:
        with ExitStack() as cleanup:
            drafts = Drafts(cleanup)
            yield drafts
            drafts._commit()
    except OSError as error:
        if error.errno and (error.filename is None or _STAGING.search(str(error.filename))):
            raise OSError(error.errno, error.strerror, os.fspath(subject)) from None
        raise


@contextmanager
def replacing_file(path: PathLike) -> Iterator[Path]:
    """A draft to write, which replaces `path` all at once if the block ends. Links and permissions are kept."""
    with replacing_files(path) as drafts:
        yield drafts.new(path)


def replace_file(path: PathLike, content: str | bytes) -> None:
    """`replacing_file` with these bytes, or this text as UTF-8."""
    with replacing_file(path) as draft:
        draft.write_bytes(content.encode() if isinstance(content, str) else content)
