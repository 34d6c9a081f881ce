"""Knows where the newest whole weights are, and keeps them through errors, interrupts and detaching."""

from __future__ import annotations

import enum
import threading
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple

from popxl._base.interrupts import interrupts_held
from popxl._base.locks import SharedLock
from popxl._base.log import logger
from popxl._base.source import user_line
from popxl._ir import Ir, Variable
from popxl._ir.tensor.stored_data import HandedOver
from popxl.compiler.target import Executable
from popxl.errors import PartialRunError
from popxl.session.weights import Memory, Spans, Weights
from popxl.session.writes import overwrite_host_copies
from popxl.utils import Array


class Progress(NamedTuple):
    """How far a Session has come. Going back to the host copies takes `runs` back too.

    Attributes:
        runs: The finished runs behind the newest whole weights.
        runs_on_host: Those behind the host copies.
        fault: Why the device holds half an update, if it does.
    """

    runs: int
    runs_on_host: int
    fault: str | None


class Newest(enum.Enum):
    """Where a Session's newest whole weights are."""

    HOST = enum.auto()
    DEVICE = enum.auto()
    NEITHER = enum.auto()  # the device has half an update, and the user must choose what to go on from


class OnDetach(enum.Enum):
    """What becomes of the finished runs that only the device has, when it is detached."""

    FETCH = enum.auto()
    FETCH_LATER = enum.auto()  # when this session next needs the host copies
    DISCARD = enum.auto()
    DISCARD_AND_WARN = enum.auto()


class WeightSync:
    """How up to date the host copies of one Ir are. All its sessions share this one record.

    Attributes:
        in_sync: False from a run until the next transfer.
        history: How many runs of each session they include. Each change to them puts a new dict here.
        unfinished_fetch: The session whose fetch was cut short. It must finish before anyone uses them.
        needs_gather: Whether the parts that other instances hold are out of date.
    """

    def __init__(self) -> None:
        self.in_sync = True
        self.history: Mapping[object, int] = {}
        self.unfinished_fetch: WeightState | None = None
        self.needs_gather = False

    def finish_fetch(self) -> None:
        """Finish a fetch that was cut short."""
        if self.unfinished_fetch is not None:
            self.unfinished_fetch.fetch()


class WeightState:
    """One Session's weights. Every run and every transfer goes through here, within `exclusive`.

    Attributes:
        attachment: The device's marker from when it was given the weights, until it is detached.
        executable: The Program on the device. An offline one has none.
    """

    def __init__(self, ir: Ir, weights: Weights, executable: Executable | None) -> None:
        self._host = ir.weight_sync = ir.weight_sync or WeightSync()
        self._weights = weights
        if executable is not None:
            self.executable = executable
        self.lock = SharedLock("the session")
        self.attachment: object = None
        self._key = object()  # stands for this session in a history
        self._memory: Memory | None = None  # has the device's values, for as long as they are needed
        self._entries: Spans = {}  # of remote buffers, while no device has them
        self._has_entries = False  # whether the executable may have any that are not zeros
        self._runs = self._runs_on_host = self._runs_when_sent = 0
        self._executable_runs = 0  # as `Executable.recover` counts them
        self._base_history = self._host.history  # that of the host copies that the device started from
        self._equal_to: object = None  # the history of the host copies that hold all of the device's values
        self._left_at: object = None  # their history when the device was detached
        self._running_thread: int | None = None
        self._needs_recovery = False  # from the start of a run until it is known what became of it
        self._fault: str | None = None

    @property
    def progress(self) -> Progress:
        """It takes no lock, so it may be read during a run."""
        return Progress(self._runs, self._runs_on_host, self._fault)

    @property
    def newest(self) -> Newest:
        """Which side has the newest whole weights. It is the host if both do."""
        if self._fault is not None:
            return Newest.NEITHER
        return Newest.DEVICE if self._is_ahead() else Newest.HOST

    def exclusive(self) -> AbstractContextManager[object]:
        """Lets one caller at a time use the device. Other threads wait, but a call from within a run is refused."""
        if self._running_thread == threading.get_ident():
            raise RuntimeError("the session is in the middle of a run")
        if self._needs_recovery:  # a second interrupt cut the recovery short, or another thread is running
            with self.lock.held():
                self._recover("an interrupt")
        return self.lock.held()

    def attach(self, executable: Executable, attachment: object) -> None:
        """Give a device the newest whole weights. If there are none, that waits for the user's choice."""
        if self.newest is Newest.DEVICE:
            self.fetch()
        if executable is not self.executable:
            self._take_entries()
            self.executable, self._executable_runs = executable, 0
        executable.attach()
        for place, values in self._entries.items():
            executable.write(*place, values)
        self._has_entries |= bool(self._entries)
        self._entries = {}
        if self._fault is None:
            self.send()
        self.attachment = attachment

    def detach(self, action: OnDetach) -> None:
        """Deal with the finished runs that the device is about to lose. No other instance is needed."""
        try:
            if action in (OnDetach.DISCARD, OnDetach.DISCARD_AND_WARN):
                self._host.finish_fetch()
                if action is OnDetach.DISCARD_AND_WARN:
                    self._warn_of_unfetched_runs("They are given up")
                self._go_back()
            elif self._fault is not None:
                logger.warning("%s, so the host copies miss the latest runs", self._fault)
            elif action is OnDetach.FETCH_LATER:
                self._warn_of_unfetched_runs(
                    "The host copies lack them until this session is read or entered"
                )
            elif self._is_ahead():
                self.fetch()
            if self.newest is Newest.HOST:
                self._forget_device_values()
        finally:
            self.attachment, self._left_at = None, self._host.history
            try:
                if not self.executable.outlives_detach:
                    self._copy_device_memory()
                    self._has_entries &= action is not OnDetach.DISCARD
                    self._take_entries()
            finally:
                self.executable.detach()

    def _forget_device_values(self) -> None:
        """Only the host copies count from now on, so a detached device need not keep their memory or its own."""
        self._memory = None
        if self.executable.outlives_detach:
            self.executable.forget_variables()

    def _warn_of_unfetched_runs(self, consequence: str) -> None:
        if self._weights.written and self._is_ahead():
            logger.warning(
                "the device was detached by hand at %s with %d runs not fetched. %s. "
                "Call session.weights_to_host() first",
                user_line(),
                self._runs - self._runs_on_host,
                consequence,
            )

    def _take_entries(self) -> None:
        """Remote entries that hold no variable have no host copy, so they go from one device to the next."""
        if self._has_entries:
            self._has_entries = False  # even if reading fails, since the device is about to go
            self._entries = self._weights.free_entries(self.executable)

    def _copy_device_memory(self) -> None:
        if self._memory is not self.executable:
            return
        try:
            self._memory = self._weights.copy_of(self.executable)
        except BaseException:
            self._memory = None
            self._fault = self._fault or "the device was detached before its weights could be read"
            if self._host.unfinished_fetch is self:
                self._host.unfinished_fetch = None
            raise

    def run(self, inputs: Sequence[Array], outputs: Sequence[Array], transfers: int) -> Sequence[int]:
        """Run once. If that raises, the run has been counted, undone, or recorded as a fault."""
        host, executable = self._host, self.executable
        if self._fault is not None or host.unfinished_fetch is not None:
            self._check_whole("run")
            host.finish_fetch()
        self._weights.check_files()
        self._weights.compare_instances()
        self._has_entries = True
        executable.defers_interrupts = self._equal_to is not host.history
        try:
            try:
                self._needs_recovery, self._running_thread = True, threading.get_ident()
                counts = executable.run(inputs, outputs, transfers)
            finally:
                self._running_thread = None
            self._count(self._executable_runs + 1)
        except BaseException as error:
            self._recover(": ".join([type(error).__name__, *str(error).splitlines()[:1]]))
            raise
        return counts

    def _count(self, executable_runs: int) -> None:
        """It makes no calls, since Python runs signal handlers at those."""
        if executable_runs > self._executable_runs:
            self._runs, self._executable_runs = self._runs + 1, executable_runs
            self._equal_to, self._host.in_sync = None, False
        self._needs_recovery = False

    def _recover(self, cause: str) -> None:
        if not self._needs_recovery:
            return
        finished = self.executable.recover()
        if finished is not None:
            self._count(finished)
        elif self._equal_to is self._host.history:
            self.send()
        elif self._weights.are_written:
            self._fault = f"a run was cut short ({cause}) and the device holds half an update"
            self._host.in_sync = False
        self._needs_recovery = False

    def _check_whole(self, action: str) -> None:
        if self._fault is not None:
            raise PartialRunError(
                f"cannot {action}, because {self._fault}. Inside `with session:`, call session.weights_from_host() "
                f"to go back to the host copies, which loses {self._runs - self._runs_on_host} finished runs, or "
                "session.weights_to_host(accept_partial=True) to take the values as they are"
            )

    def _is_ahead(self) -> bool:
        """Whether the device has finished runs that the host copies lack. Once detached, later work overrides them."""
        host = self._host
        lacks_runs = self._runs > self._runs_when_sent and host.history.get(self._key) != self._runs
        is_newest = self.attachment is not None or self._left_at is host.history
        return self._memory is not None and (host.unfinished_fetch is self or (lacks_runs and is_newest))

    def _go_back(self) -> None:
        if not self._weights.are_written:
            self._runs_on_host = self._runs
        self._runs = self._runs_when_sent = self._runs_on_host
        self._fault = None

    def send(self) -> None:
        """Overwrite the device's values with the host copies."""
        self._host.finish_fetch()
        # If this is cut short, the device counts as newly attached, and so is sent the weights again.
        attachment, self.attachment, self._memory = self.attachment, None, None
        self._go_back()
        self._weights.send(self.executable)
        self._base_history = self._equal_to = self._host.history
        self._memory, self.attachment, self._host.in_sync = self.executable, attachment, True

    def fetch(self, everything: bool = False) -> None:
        """Refresh this instance's part of the host copies that the program writes, or of all."""
        assert self._memory is not None
        with interrupts_held():
            if self._host.unfinished_fetch is not self:
                self._host.finish_fetch()
            self._host.unfinished_fetch = self
            fetched = self._weights.fetch(self._memory, everything)
            self._mark_fetched()
            for variable in fetched:
                variable.host_copy.flush()

    def _mark_fetched(self) -> None:
        host, is_equal = self._host, self._weights.fit_host_copies
        host.history = self._base_history = {**self._base_history, self._key: self._runs}
        self._runs_on_host, self._equal_to = self._runs, host.history if is_equal else None
        host.in_sync, host.needs_gather, host.unfinished_fetch = True, self._weights.are_scattered, None
        if self.attachment is None:
            self._forget_device_values()

    def gather(self) -> None:
        """With the other instances, complete the host copies that span them."""
        self._weights.gather()
        self._host.needs_gather = False

    def to_host(self, accept_partial: bool) -> None:
        """Refresh every host copy."""
        if not accept_partial:
            self._check_whole("fetch weights")
        self._fault = None
        if self._memory is not None:
            self.fetch(everything=True)
        if self._memory is not self.executable:  # the values came from an earlier attachment
            self.send()
        self.gather()

    def refresh(self, variables: Collection[Variable]) -> None:
        """Bring the host copies up to date. One instance may read alone any variable that it holds whole."""
        self._check_whole("read variables")
        if self._is_ahead():
            self.fetch()
        self._host.finish_fetch()
        if self._host.needs_gather and not self._weights.are_local(variables):
            self.gather()

    def write(self, data: Mapping[Variable, Array | HandedOver], by_replica: bool) -> None:
        """Set variables on the host and on the device. Setting all that the program writes makes them whole."""
        replaces_all = bool(data) and self._weights.written <= data.keys()
        self._change(overwrite_host_copies(data, by_replica, self._memory), replaces_all)

    def edit(self, variable: Variable, edit: Callable[[Array], object]) -> None:
        """Have a function change part of a variable. If it raises, the device too gets what it left."""

        def edited() -> Iterator[Variable]:
            try:
                variable.host_copy.edit(edit, self._memory)
            finally:
                yield variable

        self.refresh([variable])
        self._change(edited(), replaces_all=False)

    def _change(self, changed: Iterable[Variable], replaces_all: bool) -> None:
        """Send each variable as soon as taking it from `changed` has changed its host copy."""
        host = self._host
        is_behind = self.newest is not Newest.HOST
        if not (replaces_all and host.unfinished_fetch is self):
            host.finish_fetch()
        with interrupts_held():
            before, host.history = host.history, dict(host.history)
            if self._left_at is before:
                self._left_at = host.history
            for variable in changed:
                if self._memory is not None:
                    self._weights.send(self._memory, [variable])
            if replaces_all and is_behind:
                self._mark_fetched()
                if self._fault is not None:
                    self._fault = self.attachment = self._memory = None  # so that all are sent
            elif self._equal_to is before:
                self._equal_to = host.history
