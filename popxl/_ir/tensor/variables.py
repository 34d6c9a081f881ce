"""Variables: tensors that keep their value from run to run."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import numpy as np

from popxl._base.arguments import Shape
from popxl._ir.remote_buffer import RemoteBuffer
from popxl._ir.replica_grouping import ReplicaGrouping
from popxl._ir.tensor.base import LocationInfo, StoredTensor, Tensor
from popxl._ir.tensor.spec import TensorSpec
from popxl.utils import Array

RetrievalMode = Literal["one_per_group", "all_replicas"]


class Recipe(NamedTuple):
    """The checked arguments of a variable. A callable `host` is asked for the data when that is first needed."""

    host: Array | Callable[[], Array]
    spec: TensorSpec
    grouping: ReplicaGrouping | None  # None follows the Ir's replication factor
    retrieval_mode: RetrievalMode


class RemoteEntry(NamedTuple):
    """Where a remote variable lives. If it has a `shard`, that tensor holds the entry's contents on the chip."""

    buffer: RemoteBuffer
    offset: int
    sharded: bool
    shard: Tensor | None = None


class Variable(StoredTensor):
    """A tensor of the main graph that keeps its value between runs.

    Each replica has its own value. The host has a copy with one value for each replica group.

    Attributes:
        aliases: The names under which a file of weights may hold it, if it is tied to others.
        persistent: If False, a file of weights may lack it, and it then keeps its value.
        assemble: For files that hold it renamed or in parts. It takes a function that reads an array by name, and
            gives the value. Either gives None for what is absent.
        holds_seeds: Whether each replica's value is a random seed. Loading under another number of replicas then
            derives seeds for those that the file lacks.
    """

    aliases: tuple[str, ...] = ()
    persistent: bool = True
    assemble: Callable[[Callable[[str], Array | None]], Array | None] | None = None
    holds_seeds: bool = False

    _host: Array | Callable[[], Array]
    _grouping: ReplicaGrouping | None
    _retrieval_mode: RetrievalMode
    _entry: RemoteEntry | None = None
    _by_replica: Array | None = None  # for "all_replicas", a row for each replica of this process
    _gathered: Array | None = None  # the rows of all processes, until the next write or fetch
    _sends_replica_rows = False  # from a write of those rows until the next fetch

    @classmethod
    def _from(cls, recipe: Recipe, name: str | None) -> Variable:
        variable = cls._declare(name, recipe.spec)
        variable._host, variable._grouping = recipe.host, recipe.grouping
        variable._retrieval_mode = recipe.retrieval_mode
        return variable

    @property
    def replica_grouping(self) -> ReplicaGrouping:
        """The groups of replicas that start from the same value. By default, one group of all replicas."""
        return self._grouping or self.ir.replica_grouping()

    @property
    def retrieval_mode(self) -> RetrievalMode:
        """Whether a Session reads back a value for each group or for each replica."""
        return self._retrieval_mode

    @property
    def shape_on_replica(self) -> Shape:
        """The same as `shape`."""
        return self.shape

    @property
    def shape_on_host(self) -> Shape:
        """`shape`, after an axis of replica groups if there are several."""
        groups = self._grouping.num_groups if self._grouping else 1
        return (groups, *self.shape) if groups > 1 else self.shape

    @property
    def shape_retrieved(self) -> Shape:
        """The shape that a Session reads: `shape_on_host` or, for `"all_replicas"`, a row per local replica."""
        if not self._keeps_every_replica:
            return self.shape_on_host
        replicas = len(self.ir.instance_replicas)
        return (replicas, *self.shape) if replicas > 1 else self.shape

    @property
    def location_info(self) -> LocationInfo:
        """Whether the variable is in a remote buffer, and whether each replica holds only a shard."""
        return LocationInfo(True, self._entry.sharded) if self._entry else LocationInfo()

    @property
    def in_sync_with_ipu(self) -> bool:
        """False from a run until the next transfer to the host."""
        return self.ir._host_copies is None or self.ir._host_copies.in_sync

    @property
    def memmap(self) -> np.memmap[Any, Any] | None:
        """The host copy, if it is a mapped file. Asking makes no deferred data."""
        return self._host if isinstance(self._host, np.memmap) else None

    @property
    def _is_read_only(self) -> bool:
        return self.memmap is not None and not self.memmap.flags.writeable

    @property
    def _keeps_every_replica(self) -> bool:
        """Whether reads give something other than the host copy."""
        if self._retrieval_mode != "all_replicas":
            return False
        return (
            self.replica_grouping.group_size > 1
            or len(self.ir.instance_replicas) < self.ir.replication_factor
        )

    def _host_copy(self) -> Array:
        if callable(self._host):
            self._host = self._host()
        return self._host

    def _group_rows(self) -> Array:
        """A view of the host copy with a flat row for each group."""
        groups = self._grouping.num_groups if self._grouping else 1
        return np.asarray(self._host_copy()).reshape(groups, self.nelms)

    def _replica_rows(self) -> Array:
        if self._by_replica is None:
            self._by_replica = self._group_rows()[self._local_groups()]
        return self._by_replica

    def _local_groups(self) -> list[int]:
        assignment = self.replica_grouping.assignment
        return [assignment[replica] for replica in self.ir.instance_replicas]

    def _spread_groups(self) -> None:
        """Give each replica's row, if there are any yet, the value of its group."""
        if self._by_replica is not None:
            for row, group in zip(self._by_replica, self._local_groups(), strict=True):
                row[...] = self._group_rows()[group]

    def _retrieved(self) -> Array:
        """What a Session's reads give."""
        if not self._keeps_every_replica:
            return self._host_copy()
        return self._replica_rows().reshape(self.shape_retrieved)

    def _overwrite(self, data: Array, by_replica: bool = False) -> None:
        """Set the host copy. An initialiser that has not been asked yet never will be, unless `by_replica`."""
        self._sends_replica_rows = (
            by_replica and self._keeps_every_replica and data.shape == self.shape_retrieved
        )
        if self._sends_replica_rows:
            rows = self._replica_rows()
            rows[...] = data.reshape(rows.shape)
            for row, group in zip(rows[::-1], self._local_groups()[::-1], strict=True):
                self._group_rows()[group] = row
            self._flush()
            return
        if callable(self._host):
            self._host = np.empty(self.shape_on_host, self.dtype.as_numpy())
        self._host[...] = data
        self._spread_groups()
        self._flush()

    def _flush(self) -> None:
        """Follows each change to the host's values."""
        self._gathered = None
        if isinstance(self._host, np.memmap):
            self._host.flush()
