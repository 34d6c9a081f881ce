"""Owns a back end's device, and decides which Programs are on it."""

from __future__ import annotations

import dataclasses
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from popxl._base.arguments import as_int
from popxl._base.locks import SharedLock
from popxl.compiler import CompilationOptions, Program
from popxl.compiler.target import Backend, Executable
from popxl.errors import CoreError, DeviceError


class _Resident(NamedTuple):
    executable: Executable
    in_use: Callable[[], bool]


class DeviceManager:
    """Starts and stops a back end's device, and loads and evicts its Programs.

    Sessions that are given one manager share its device. A detached Session's Program may be evicted to make
    room, and is loaded again when the Session is entered. Whatever the back end raises, other than popxl's own
    errors and MemoryError, is reported as a DeviceError.

    Args:
        backend: What runs the Programs.
        capacity: How many Programs the device holds at once. By default, as many as its memory allows.
    """

    def __init__(self, backend: Backend, capacity: int | None = None) -> None:
        if not isinstance(backend, Backend):
            raise TypeError(f"a DeviceManager needs a Backend, not {backend!r}")
        if capacity is not None and as_int(capacity, "the capacity") < 1:
            raise ValueError(f"the capacity must be at least 1, not {capacity}")
        self.backend, self.capacity = backend, capacity
        self._running = False
        self._lock = SharedLock("the device manager")
        self._residents = weakref.WeakKeyDictionary[Program, _Resident]()  # least recently used first

    @property
    def is_running(self) -> bool:
        """Whether the device is started."""
        return self._running

    @property
    def programs(self) -> tuple[Program, ...]:
        """What is loaded, least recently used first."""
        return tuple(self._residents)

    def init(self) -> None:
        """Start the device, unless it is running. `load` does this too."""
        with self._lock.held(), self._reporting("start"):
            if not self._running:
                self.backend.open_device()
                self._running = True

    def stop(self) -> None:
        """Evict every Program and stop the device. Raises DeviceError if one is in use."""
        with self._lock.held():
            for program in self.programs:
                self._check_idle(program)
            for program in self.programs:
                self.evict(program)
            if self._running:
                self._running = False
                with self._reporting("stop"):
                    self.backend.close_device()

    def load(
        self,
        program: Program,
        options: CompilationOptions | None = None,
        in_use: Callable[[], bool] = lambda: False,
    ) -> Executable:
        """The Program on the device. It stays there while `in_use()` holds, and goes when it is dropped."""
        with self._lock.held():
            self.init()
            resident = self._residents.pop(program, None)
            if resident is None:
                options = dataclasses.replace(options or CompilationOptions(), backend=self.backend)
                resident = _Resident(self._load_evicting(program, options), in_use)
            self._residents[program] = resident._replace(in_use=in_use)
            return resident.executable

    def evict(self, program: Program) -> None:
        """Take a Program off the device, if it is there. Raises DeviceError if it is in use."""
        with self._lock.held():
            if program in self._residents:
                self._check_idle(program)
                with self._reporting("unload a program"):
                    self._residents.pop(program).executable.unload()

    def _load_evicting(self, program: Program, options: CompilationOptions) -> Executable:
        if self.capacity is not None and len(self._residents) >= self.capacity and not self._evict_oldest():
            raise DeviceError(
                f"the {self.backend.name} device holds {self.capacity} programs, and all are in use. "
                "Leave another session's `with` block first"
            )
        while True:
            try:
                with self._reporting("load a program"):
                    # The copy keeps the executable from holding the weak key alive.
                    return self.backend.load(dataclasses.replace(program), options)
            except MemoryError:
                if not self._evict_oldest():
                    raise

    def _evict_oldest(self) -> bool:
        idle = next((program for program, held in self._residents.items() if not held.in_use()), None)
        if idle is not None:
            self.evict(idle)
        return idle is not None

    def _check_idle(self, program: Program) -> None:
        if self._residents[program].in_use():
            raise DeviceError(
                f"a program on the {self.backend.name} device is in use. Leave its session's `with` block first"
            )

    @contextmanager
    def _reporting(self, action: str) -> Iterator[None]:
        try:
            yield
        except (CoreError, DeviceError, MemoryError):
            raise
        except Exception as error:
            raise DeviceError(f"the {self.backend.name} device failed to {action}: {error}") from error
