"""Keeps a large undo log in a temporary file, for as long as that costs little time."""

from __future__ import annotations

import contextlib
import os
import tempfile

import _popxl_engine

from popxl._base.file_backing import DiskAllowance


class UndoStorage:
    """Gives an executor its file. Without one, as when the disk is full, the log is in memory."""

    def __init__(self, executor: _popxl_engine.Executor) -> None:
        self._executor, self._allowance = executor, DiskAllowance()
        self._file: _popxl_engine.UndoFile | None = None
        self._process: int | None = None  # that chose the file. A forked child must not write its parent's
        self._seconds = 0.0

    def prepare_run(self) -> None:
        """Open a file if need be, or give it up if writing it takes too long."""
        if self._process != os.getpid():
            self.close()
            with contextlib.suppress(OSError), tempfile.TemporaryFile() as file:
                self._file = _popxl_engine.UndoFile(file.fileno())
            self._executor.keep_undo_in(self._file)
            self._process = os.getpid()
        elif self._file is not None and (seconds := self._file.seconds_writing()) > self._seconds:
            # The first run pays for its pages, as it would in memory.
            self._allowance.count(seconds - self._seconds if self._seconds else 0, 1)
            self._seconds = seconds
            if not self._allowance.is_open:
                self._executor.keep_undo_in(None)
                self._file = None

    def close(self) -> None:
        """Free the log, wherever it is."""
        self._process, self._file, self._seconds = None, None, 0.0
        self._executor.keep_undo_in(None)
