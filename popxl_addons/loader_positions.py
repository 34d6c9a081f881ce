"""Remembers where a data loader stood after each run, since it has moved on by the time the next one fails."""

from __future__ import annotations

import os
import shutil
import tempfile
import time
import weakref
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from popxl_addons._shared import logger
from popxl_addons.saving.checkpoint import DATALOADER

_WARN_AFTER = 5.0  # seconds of saving before its cost is worth a warning


@dataclass(frozen=True)
class _Position:
    """The files that a loader's `save` once wrote. It stands in for the loader in a checkpoint."""

    files: dict[Path, bytes]

    def save(self, filename: str) -> None:
        for name, contents in self.files.items():
            path = Path(filename).parent / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(contents)


def _take_files(folder: Path) -> dict[Path, bytes]:
    """Empty a folder, and return what it held."""
    files = {}
    for parent, folders, names in os.walk(folder, topdown=False):
        for path in (Path(parent, name) for name in names):
            files[path.relative_to(folder)] = path.read_bytes()
            path.unlink()
        for name in folders:
            Path(parent, name).rmdir()
    return files


class LoaderPositions:
    """A loader's positions by the number of finished runs, starting with its present one."""

    def __init__(self, loader: Any, runs: int) -> None:
        self.loader = loader
        self._folder = Path(tempfile.mkdtemp())  # one for each run would cost more than most saves
        weakref.finalize(self, shutil.rmtree, self._folder, ignore_errors=True)
        self._writes_files = True
        self._warnings: set[str] = set()
        self._start, self._seconds = time.monotonic(), 0.0
        self._positions = {runs: self._present()}
        # Most loaders move as they hand out a batch, but some are moved after its run. The first run tells which.
        self._moves_before_runs: bool | None = None

    def before_run(self, runs: int, runs_on_host: int) -> None:
        """Forget the positions that the weights can no longer go back to."""
        self._positions = {count: self._positions.get(count) for count in (runs_on_host, runs)}
        # One that is moved after its run stands right if the run fails, and is noted only for going back.
        if self._moves_before_runs is None or (not self._moves_before_runs and runs == runs_on_host):
            present = self._present()
            if self._moves_before_runs is None:
                self._moves_before_runs = present != self._positions[runs]
            if not self._moves_before_runs:
                self._positions[runs] = present

    def after_run(self, runs: int) -> None:
        """Note the position that goes with a finished run."""
        if self._moves_before_runs:
            self._positions[runs] = self._present()

    def at(self, runs: int) -> Any:
        """What saves the position after so many runs: the loader itself, if it has not moved on."""
        return self._positions.get(runs) or self.loader

    def _present(self) -> _Position | None:
        if not self._writes_files:
            return None
        start = time.monotonic()
        try:
            try:
                self.loader.save(str(self._folder / DATALOADER))
            finally:
                files = _take_files(self._folder)
        except Exception as error:  # it must not end the training, or hide the error that did
            self._warn_once("the data loader's position could not be noted: %r", error)
            return None
        self._seconds += time.monotonic() - start
        if self._seconds > max(_WARN_AFTER, (time.monotonic() - self._start) / 5):
            self._warn_once(
                "the data loader's save, which is called once a run so that a checkpoint after a failure has the right "
                "position, has taken %.0f seconds so far. Make it cheaper, or set session.dataloader only while "
                "saving and loading",
                self._seconds,
            )
        # A loader that keeps its position elsewhere would overwrite there what the last checkpoint needs.
        self._writes_files = bool(files)
        return _Position(files) if files else None

    def _warn_once(self, message: str, value: object) -> None:
        if message not in self._warnings:
            self._warnings.add(message)
            logger.warning(message, value)
