"""Variables: tensors that keep their value from run to run."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from popxl import dtypes
from popxl._base.arguments import Shape, as_shape
from popxl._ir.remote_buffer import RemoteBuffer
from popxl._ir.replica_grouping import ReplicaGrouping
from popxl._ir.tensor.base import LocationInfo, StoredTensor, Tensor
from popxl._ir.tensor.host_copy import HostCopy
from popxl._ir.tensor.spec import TensorSpec
from popxl._ir.tensor.stored_data import HandedOver
from popxl.utils import Array

RetrievalMode = Literal["one_per_group", "all_replicas"]


@dataclass(frozen=True, eq=False)
class DeferredData:
    """Stands for the `data` of any kind of variable, so that a model can be built and compiled in little memory.

    Each variable calls `initialiser()` once, when a Session first sends or reads its value, and never if it is
    written first. Entering a Session asks in the order that the variables were made. The result is copied.

    Args:
        shape: The shape of the data, with the axis of replica groups if the variable has several.
        dtype: The variable's dtype, unless its own `dtype` argument gives another. The data is cast to it.
        initialiser: Returns host data of that shape.
    """

    shape: Shape
    dtype: dtypes.dtype
    initialiser: Callable[[], Any]

    def __init__(self, shape: Iterable[int], dtype: dtypes.DTypeLike, initialiser: Callable[[], Any]) -> None:
        if not callable(initialiser):
            raise TypeError(f"the initialiser must be callable, not {type(initialiser).__name__}")
        vars(self).update(shape=as_shape(shape), dtype=dtypes.dtype.as_dtype(dtype), initialiser=initialiser)

    def __repr__(self) -> str:
        return f"DeferredData[{self.dtype.name}{list(self.shape)}]"


class VariableArguments(NamedTuple):
    """The checked arguments of a variable. A callable `host` is asked for the data when that is first needed."""

    host: Array | HandedOver | Callable[[], Array | HandedOver]
    spec: TensorSpec
    grouping: ReplicaGrouping | None  # None follows the Ir's replication factor
    retrieval_mode: RetrievalMode


class RemoteEntry(NamedTuple):
    """Where a remote variable lives. If it has a `shard`, that tensor holds the entry's contents on the chip.

    With a `length`, a replica's part has so many elements, and runs on through the entries that follow.
    """

    buffer: RemoteBuffer
    offset: int
    sharded: bool
    shard: Tensor | None = None
    length: int | None = None


class Variable(StoredTensor):
    """A tensor of the main graph that keeps its value between runs.

    Each replica has its own value. The host has a copy with one value for each replica group.

    Attributes:
        host_copy: That copy, for Sessions and transforms. Programs use a Session's reads and writes.
        remote_entry: The buffer and offset of a remote or sharded variable, and otherwise None.
        aliases: The names under which a file of weights may hold it, if it is tied to others.
        persistent: If False, a file of weights may lack it, and it then keeps its value.
        assemble: For files that hold it renamed or in parts. It takes a function that reads an array by name, and
            gives the value. Either gives None for what is absent.
        holds_seeds: Whether each replica's value is a random seed. Loading under another number of replicas then
            derives seeds for those that the file lacks.
    """

    _retrieval_mode: RetrievalMode
    host_copy: HostCopy
    remote_entry: RemoteEntry | None
    aliases: tuple[str, ...] = ()
    persistent: bool = True
    assemble: Callable[[Callable[[str], Array | None]], Array | None] | None = None
    holds_seeds: bool = False

    _grouping: ReplicaGrouping | None

    @classmethod
    def _from(
        cls, checked: VariableArguments, name: str | None, entry: RemoteEntry | None = None
    ) -> Variable:
        variable = cls._declare(name, checked.spec)
        variable.host_copy, variable.remote_entry = HostCopy(variable, checked.host), entry
        variable._grouping, variable._retrieval_mode = checked.grouping, checked.retrieval_mode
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
        if not self.host_copy.is_per_replica:
            return self.shape_on_host
        replicas = len(self.ir.instance_replicas)
        return (replicas, *self.shape) if replicas > 1 else self.shape

    @property
    def location_info(self) -> LocationInfo:
        """Whether the variable is in a remote buffer, and whether each replica holds only a shard."""
        return LocationInfo(True, self.remote_entry.sharded) if self.remote_entry else LocationInfo()

    @property
    def in_sync_with_ipu(self) -> bool:
        """False from a run until the next transfer to the host."""
        return self.ir.weight_sync is None or self.ir.weight_sync.in_sync

    @property
    def memmap(self) -> np.memmap[Any, Any] | None:
        """The host copy, if it is a mapped file. Asking makes no deferred data."""
        return self.host_copy.memmap
