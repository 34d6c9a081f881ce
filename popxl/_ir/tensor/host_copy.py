"""A variable's values in host memory."""

from __future__ import annotations

import mmap
import os
import pickle
import threading
import time
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from popxl._base import file_backing, pages
from popxl._ir.tensor.stored_data import HandedOver
from popxl.utils import Array

if TYPE_CHECKING:
    from popxl._ir.tensor.variables import Variable

_FREE_TURNS, _PAUSE_SECONDS = 4, 5

# Sessions in several threads may send and read at once. It guards who has which memory.
_sharing = threading.RLock()
os.register_at_fork(
    before=_sharing.acquire, after_in_parent=_sharing.release, after_in_child=_sharing.release
)


class _Pace:
    """Notices that a loop keeps asking for something which saves memory, but takes longer than a copy."""

    def __init__(self) -> None:
        self._turns, self._until = 0, 0.0

    @property
    def is_hurried(self) -> bool:
        """Whether it has been done several times, with no long pause."""
        return self._turns >= _FREE_TURNS and time.monotonic() < self._until

    def take_turn(self) -> bool:
        """Count one more time, unless it `is_hurried`. False if so."""
        if self.is_hurried:
            return False
        now = time.monotonic()
        self._turns, self._until = self._turns * (now < self._until) + 1, now + _PAUSE_SECONDS
        return True


def _root_view(array: Array) -> Array:
    """A view of a contiguous array that lives for as long as any view of that view does."""
    # NumPy skips over arrays and memoryviews when it chooses a view's base, but not over other buffers.
    return np.ndarray(array.shape, array.dtype, pickle.PickleBuffer(pages.as_bytes(array).data))  # type: ignore[arg-type]


def _kept_for(borrower: object, records: dict[int, weakref.ref[Array]], make: Callable[[], Array]) -> Array:
    """The array that a borrower still has, or a new one that is recorded for as long as the borrower has it."""
    array = records[id(borrower)]() if id(borrower) in records else None
    if array is None:
        for key in [key for key, record in records.items() if record() is None]:
            del records[key]
        records[id(borrower)] = weakref.ref(array := _root_view(make()))
    return array


class HostCopy:
    """Holds a value for each replica group and, where reads give one, a value for each replica of this process.

    A device may borrow the groups' memory, and a user may get a view of it to edit, but never both at once: the one
    that comes second gets a twin, which shares its pages until they are edited. Before borrowed memory would be
    written, the host copy leaves it to the borrowers. While twins are wanted often, borrowers get plain copies.

    Attributes:
        sends_replica_rows: Whether the device gets each replica's own value, and not its group's.
        gathered: The values for the replicas of all processes, until the next change.
    """

    def __init__(
        self, variable: Variable, data: Array | HandedOver | Callable[[], Array | HandedOver]
    ) -> None:
        self._variable = variable
        self._data: Array | Callable[[], Array | HandedOver]
        self._view: weakref.ref[Array] | None = None  # the user's
        self._copies: dict[int, weakref.ref[Array]] = {}  # as the loans
        self._twins, self._trims, self._may_trim = _Pace(), _Pace(), False
        self._hold(data)
        self._replica_rows: Array | None = None
        self.sends_replica_rows = False
        self.gathered: Array | None = None

    def _hold(self, data: Array | HandedOver | Callable[[], Array | HandedOver]) -> None:
        self._loans: dict[int, weakref.ref[Array]] = {}  # by the id of the borrower
        self._is_handed_over = isinstance(data, HandedOver)
        self._data = data.array if isinstance(data, HandedOver) else data

    @property
    def array(self) -> Array:
        """The groups' values, in the variable's `shape_on_host`, only to be read. Deferred data is made now."""
        if callable(self._data):
            self._hold(self._data())
        assert isinstance(self._data, np.ndarray)
        return self._data

    @property
    def allocated(self) -> list[Array]:
        """The arrays that exist so far."""
        return [array for array in (self._data, self._replica_rows) if isinstance(array, np.ndarray)]

    @property
    def memmap(self) -> np.memmap[Any, Any] | None:
        """`array`, if it is a mapped file."""
        return self._data if isinstance(self._data, np.memmap) else None

    @property
    def is_mapped(self) -> bool:
        """Whether a file of the user's holds it."""
        owner = None if callable(self._data) else pages.owner_of(self._data)
        return isinstance(owner, mmap.mmap) and not isinstance(owner, pages.Pages)

    @property
    def is_read_only(self) -> bool:
        """Whether it is a mapped file that cannot be written."""
        return self.memmap is not None and not self.memmap.flags.writeable

    @property
    def is_per_replica(self) -> bool:
        """Whether reads give `replica_rows`, since this process's replicas are not one to a group."""
        variable, ir = self._variable, self._variable.ir
        return variable.retrieval_mode == "all_replicas" and (
            variable.replica_grouping.group_size > 1 or len(ir.instance_replicas) < ir.replication_factor
        )

    def group_rows(self) -> Array:
        """A view of `array` with a flat row for each group."""
        return self._as_rows(self.array)

    def _as_rows(self, array: Array) -> Array:
        has_groups = array.ndim > self._variable.rank
        return np.asarray(array).reshape(len(array) if has_groups else 1, self._variable.nelms)

    def _is_viewed(self) -> bool:
        return self._view is not None and self._view() is not None

    def _is_lent(self, ignoring: object = None) -> bool:
        return any(key != id(ignoring) and loan() is not None for key, loan in list(self._loans.items()))

    def lend(self, borrower: object, may_lend_file: bool) -> Array:
        """`group_rows` that keep their values, except through a `write` or a `lend` that names this borrower."""
        array = self.array
        if self.memmap is not None and not self._is_handed_over:
            file = file_backing.MappedFile.behind(array) if may_lend_file else None
            is_steady = file is not None and file.is_steady()
            return self._as_rows(array if is_steady else file_backing.copy_on_disk(array, is_snapshot=True))
        with _sharing:
            array = self.array
            if self._is_handed_over:
                return self._as_rows(array)
            if not self._is_viewed() and not self._twins.is_hurried:
                return self._as_rows(_kept_for(borrower, self._loans, lambda: array))
            if self._twins.take_turn():
                return self._as_rows(file_backing.twin_of(array))
            copy = _kept_for(borrower, self._copies, lambda: pages.zeros(array.shape, array.dtype))
        pages.copy_into(copy, array)
        return self._as_rows(copy)

    def writable(self, keeps_values: bool = True, borrower: object = None) -> Array:
        """`array`, which may now be written. Only `borrower`, which must then be sent it again, will notice."""
        with _sharing:
            self._may_trim = False
        if callable(self._data) and keeps_values:
            self._hold(self._data())
        must_move = (
            callable(self._data) or self._is_handed_over or self.is_read_only or self._is_lent(borrower)
        )
        # Overwriting pages that a file has would keep both.
        if must_move or (not keeps_values and not self._is_viewed() and file_backing.has_files(self.array)):
            blank = self._variable.shape_on_host, self._variable.dtype.as_numpy()
            self._hold(pages.copy_of(self.array) if keeps_values else pages.zeros(*blank))
        elif not keeps_values:
            file_backing.note_overwritten(self.array)
        return self.array

    def writable_rows(self) -> Array:
        """`group_rows`, which may now be written."""
        return self._as_rows(self.writable())

    def move_to_disk(self) -> None:
        """Take a large array out of memory until it is next used."""
        array = self.array
        if self.is_mapped or array.nbytes < pages.PAGED_BYTES:
            return
        with _sharing:
            if self._is_handed_over:
                self._hold(file_backing.copy_on_disk(array))
            elif file_backing.is_paged(array) and not self._is_lent():
                file_backing.move_to_disk(array)

    def replica_rows(self) -> Array:
        """A flat row for each replica of this process. Each starts as its group's."""
        if self._replica_rows is None:
            self._replica_rows = self.group_rows()[self._local_groups()]
        return self._replica_rows

    def peek(self) -> Array:
        """What `read` gives, as a read-only view that is valid until the next change."""
        view = np.asarray(self.read() if self.is_per_replica else self.array).view()
        view.flags.writeable = False
        return view

    def read(self) -> Array:
        """What a Session's reads give. Later changes reach it, and edits of it reach no device."""
        if self.is_per_replica:
            return self.replica_rows().reshape(self._variable.shape_retrieved)
        array = self.array
        if self.memmap is not None:
            return array
        with _sharing:
            array = self.array
            view = None if self._view is None else self._view()
            if view is None:
                if self._is_handed_over:
                    self._hold(file_backing.copy_on_disk(array))
                elif self._is_lent():
                    self._twins.take_turn()
                    self._hold(file_backing.twin_of(array))
                view = _root_view(self.array)
                self._view = weakref.ref(view, self._trim if view.nbytes >= pages.PAGED_BYTES else None)
            self._may_trim = True
        return view

    def _trim(self, _: object) -> None:
        """Once the user's last view has gone, leave the pages that it only read to the file that has them."""
        if _sharing.acquire(blocking=False):
            try:
                if (
                    self._may_trim
                    and not self._is_viewed()
                    and not self._is_lent()
                    and self._trims.take_turn()
                ):
                    pages.release_pages(self.array)
            finally:
                _sharing.release()

    def write(self, data: Array | HandedOver, by_replica: bool = False, borrower: object = None) -> None:
        """Set the values. An initialiser that has not been called yet never will be, unless `by_replica`."""
        variable = self._variable
        array = data.array if isinstance(data, HandedOver) else data
        self.sends_replica_rows = (
            by_replica and self.is_per_replica and array.shape == variable.shape_retrieved
        )
        if self.sends_replica_rows:
            rows = self.replica_rows()
            rows[...] = array.reshape(rows.shape)
            self.writable(borrower=borrower)
            for row, group_row in reversed(self._row_pairs()):  # a group takes its lowest replica's
                group_row[...] = row
        else:
            may_move = self.memmap is None and not self._is_viewed()
            if (
                may_move
                and isinstance(data, HandedOver)
                and data.fits(variable.dtype, array.ndim > variable.rank)
            ):
                self._hold(data)
            else:
                pages.copy_into(self.writable(keeps_values=False, borrower=borrower), array)
            self.reset_replica_rows()
        self.flush()

    def edit(self, edit: Callable[[Array], object], borrower: object = None) -> None:
        """Have a function change any of the groups' values. Deferred data that was never made starts as zeros."""
        self.sends_replica_rows = False
        try:
            edit(self.writable(keeps_values=not callable(self._data), borrower=borrower))
        finally:
            self.reset_replica_rows()
            self.flush()

    def replicas_differ(self) -> bool:
        """Whether some replica's row is not its group's."""
        return any(row.tobytes() != group_row.tobytes() for row, group_row in self._row_pairs())

    def reset_replica_rows(self) -> None:
        """Give each replica's row the value of its group."""
        for row, group_row in self._row_pairs():
            row[...] = group_row

    def flush(self) -> None:
        """Call this after each change to the values."""
        self.gathered = None
        if self.memmap is not None:
            self.memmap.flush()

    def _row_pairs(self) -> list[tuple[Array, Array]]:
        """Each replica's row, if there are any yet, with its group's."""
        if self._replica_rows is None:
            return []
        groups = self.group_rows()
        return [
            (self._replica_rows[index], groups[group]) for index, group in enumerate(self._local_groups())
        ]

    def _local_groups(self) -> list[int]:
        assignment = self._variable.replica_grouping.assignment
        return [assignment[replica] for replica in self._variable.ir.instance_replicas]
