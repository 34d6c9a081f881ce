"""A variable's values in host memory."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from popxl.utils import Array

if TYPE_CHECKING:
    from popxl._ir.tensor.variables import Variable


class HostCopy:
    """Holds a value for each replica group and, where reads give one, a value for each replica of this process.

    Attributes:
        sends_replica_rows: Whether the device gets each replica's own value, and not its group's.
        gathered: The values for the replicas of all processes, until the next change.
    """

    def __init__(self, variable: Variable, data: Array | Callable[[], Array]) -> None:
        self._variable, self._data = variable, data
        self._replica_rows: Array | None = None
        self.sends_replica_rows = False
        self.gathered: Array | None = None

    @property
    def array(self) -> Array:
        """The groups' values, in the variable's `shape_on_host`. Deferred data is made now."""
        if callable(self._data):
            self._data = self._data()
        return self._data

    @array.setter
    def array(self, values: Array) -> None:
        self._data = values

    @property
    def allocated(self) -> list[Array]:
        """The arrays that exist so far."""
        return [array for array in (self._data, self._replica_rows) if isinstance(array, np.ndarray)]

    @property
    def memmap(self) -> np.memmap[Any, Any] | None:
        """`array`, if it is a mapped file."""
        return self._data if isinstance(self._data, np.memmap) else None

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
        has_groups = self.array.ndim > self._variable.rank
        return np.asarray(self.array).reshape(len(self.array) if has_groups else 1, self._variable.nelms)

    def replica_rows(self) -> Array:
        """A flat row for each replica of this process. Each starts as its group's."""
        if self._replica_rows is None:
            self._replica_rows = self.group_rows()[self._local_groups()]
        return self._replica_rows

    def read(self) -> Array:
        """What a Session's reads give."""
        return (
            self.replica_rows().reshape(self._variable.shape_retrieved) if self.is_per_replica else self.array
        )

    def write(self, data: Array, by_replica: bool = False) -> None:
        """Set the values. An initialiser that has not been called yet never will be, unless `by_replica`."""
        variable = self._variable
        self.sends_replica_rows = (
            by_replica and self.is_per_replica and data.shape == variable.shape_retrieved
        )
        if self.sends_replica_rows:
            rows = self.replica_rows()
            rows[...] = data.reshape(rows.shape)
            for row, group_row in reversed(self._row_pairs()):  # a group takes its lowest replica's
                group_row[...] = row
        else:
            if callable(self._data):
                self._data = np.empty(variable.shape_on_host, variable.dtype.as_numpy())
            self._data[...] = data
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
