"""Factories of a graph input and of the variables that feed it."""

from __future__ import annotations

import math
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, Literal

import popxl
from popxl import ReplicaGrouping, Tensor, ops
from popxl.extending import open_blocks, skips_values
from popxl.tensor import Variable
from popxl_addons._shared import group_or_all
from popxl_addons.dot_tree import DotTree
from popxl_addons.initial_values import DataSource, InitialValues, mapped_file
from popxl_addons.initializers import filled
from popxl_addons.named_replica_grouping import NamedReplicaGrouping
from popxl_addons.named_tensors import NamedTensors
from popxl_addons.saving.file_names import hashed, is_stem

__all__ = [
    "NamedVariableFactories",
    "VariableFactory",
    "add_replica_sharded_variable_input",
    "add_variable_input",
]

Directory = str | os.PathLike[str] | None


class VariableFactory:
    """Makes graph inputs of one type, and any number of variables to feed them.

    Args:
        data_iter: The first values: a callable with no arguments, an iterable of arrays, or a
            `popxl.DeferredData`. A callable is called twice here, and its first result is dropped.
        dtype: The variables' dtype, by default the data's.
        name: The name of the inputs.
        by_ref: Whether the inputs are by reference.
        replica_grouping: Each group gets a value of its own. By default all replicas share one.
        shard_over: Above 1, an input is a flat shard: one of this many.
    """

    _tensor_hint = "Its `create_input` and `create_tensor` make one"

    def __init__(
        self,
        data_iter: DataSource,
        dtype: popxl.dtype | None = None,
        name: str | None = None,
        by_ref: bool = False,
        replica_grouping: ReplicaGrouping | None = None,
        shard_over: int = 1,
    ) -> None:
        self.name, self.by_ref, self.shard_over = name, by_ref, int(shard_over)
        self._grouping = (
            group_or_all(replica_grouping) if replica_grouping is not None or open_blocks().graphs else None
        )
        if self.shard_over < 1:
            raise ValueError(f"shard_over must be at least 1, not {shard_over}")
        if self.shard_over > 1 and self.shard_over > self.replica_grouping.group_size:
            raise AssertionError(f"cannot shard over {shard_over} replicas in {self.replica_grouping}")
        self._values = InitialValues(data_iter, dtype, name)
        self.dtype = self._values.dtype
        self.shape = self._values.shape
        self.meta_shape: tuple[int, ...] | None = None
        if self.shard_over > 1:
            self.meta_shape, self.shape = self.shape, (-(-math.prod(self.shape) // self.shard_over),)

    @property
    def replica_grouping(self) -> ReplicaGrouping:
        """The groups of replicas that start from the same value."""
        return group_or_all(self._grouping)

    @replica_grouping.setter
    def replica_grouping(self, grouping: ReplicaGrouping | None) -> None:
        self._grouping = grouping

    @property
    def spec(self) -> popxl.TensorSpec:
        """The type of the inputs."""
        return popxl.TensorSpec(self.shape, self.dtype, self.meta_shape)

    def __repr__(self) -> str:
        return f"VariableFactory[{self.name}: {self.spec}]"

    def create_input(self, prefix: str | None = None) -> Tensor:
        """Append an input to the current graph."""
        name = _joined(prefix, self.name) if self.name else prefix
        return popxl.graph_input(self.shape, self.dtype, name, self.by_ref, self.meta_shape)

    def create_tensor(
        self,
        name: str | None = None,
        empty: bool = False,
        memmap_dir: Directory = None,
        read_only_if_exists: bool = False,
    ) -> Variable:
        """A new variable with the next value. See `NamedVariableFactories.init`."""
        name = name or self.name
        data = self._host_data(name, empty, memmap_dir, read_only_if_exists)
        return popxl.variable(data, self.dtype, name, replica_grouping=self._variable_grouping())

    def create_remote_tensor(
        self,
        buffer: popxl.RemoteBuffer,
        entry: int = 0,
        name: str | None = None,
        empty: bool = False,
        memmap_dir: Directory = None,
        read_only_if_exists: bool = False,
    ) -> Variable:
        """A new variable in an entry of a remote buffer, sharded if the buffer has a `meta_shape`."""
        name = name or self.name
        data = self._host_data(name, empty, memmap_dir, read_only_if_exists)
        create = popxl.remote_replica_sharded_variable if buffer.meta_shape else popxl.remote_variable
        return create(data, buffer, entry, self.dtype, name, replica_grouping=self._variable_grouping())

    def _variable_grouping(self) -> ReplicaGrouping | None:
        """None for one group, which then follows the Ir if its replication factor is set later."""
        return self.replica_grouping if self.replica_grouping.num_groups > 1 else None

    def _host_data(self, name: str | None, empty: bool, memmap_dir: Directory, read_only: bool) -> Any:
        groups = self.replica_grouping.num_groups
        shape = (groups, *self._values.shape) if groups > 1 else self._values.shape
        take = partial(self._values.take, groups)
        is_made_now = memmap_dir is not None or not (empty or self._values.is_deferred)
        if skips_values(math.prod(shape) * self.dtype.itemsize if is_made_now else 0):
            return filled(shape, self.dtype, 0)
        if memmap_dir is not None:
            if name is None:
                raise ValueError("a memory-mapped variable needs a name, for its file")
            path = Path(memmap_dir).expanduser() / f"{name if is_stem(name) else hashed(name)}.npy"
            return mapped_file(path, shape, self.dtype, None if empty else take, read_only)
        if empty:
            return filled(shape, self.dtype, 0)
        return popxl.DeferredData(shape, self.dtype, take) if self._values.is_deferred else take()


class NamedVariableFactories(DotTree[VariableFactory]):
    """A tree of variable factories. Its methods give trees of tensors under the same keys."""

    _tensor_hint = "Its `init` makes a tree of them"

    def _create(self, create: Callable[[str, VariableFactory], Tensor]) -> NamedTensors:
        names, factories = self.unpack()
        return NamedTensors.pack(names, list(map(create, names, factories)))

    def init(
        self,
        prefix: str | None = None,
        empty: bool = False,
        memmap_dir: Directory = None,
        read_only_if_exists: bool = False,
    ) -> NamedTensors:
        """New variables named `prefix.key`, which take their values in sorted key order.

        Args:
            prefix: The start of the variables' names.
            empty: Take no values, for variables that will be loaded.
            memmap_dir: Back each variable with the raw file `<memmap_dir>/<name>.npy`. One that exists is used
                as it is. A name that no file can have, such as one with a slash, is escaped.
            read_only_if_exists: Never write to a file that exists.
        """
        return self._create(
            lambda key, factory: factory.create_tensor(
                _joined(prefix, key), empty, memmap_dir, read_only_if_exists
            )
        )

    def init_remote(
        self,
        buffers: DotTree[popxl.RemoteBuffer],
        entry: int = 0,
        prefix: str | None = None,
        empty: bool = False,
        memmap_dir: Directory = None,
        read_only_if_exists: bool = False,
    ) -> NamedTensors:
        """As `init`, with each variable in row `entry` of the remote buffer under its key."""
        found = {key: buffers[key] for key in self.keys_flat()}
        return self._create(
            lambda key, factory: factory.create_remote_tensor(
                found[key], entry, _joined(prefix, key), empty, memmap_dir, read_only_if_exists
            )
        )

    def init_zero(self) -> NamedTensors:
        """Tensors of the current graph that become zero each time it runs."""
        return self._init_ops("zero")

    def init_undef(self) -> NamedTensors:
        """Tensors of the current graph with arbitrary contents."""
        return self._init_ops("undef")

    def _init_ops(self, init_type: Literal["zero", "undef"]) -> NamedTensors:
        return self._create(lambda key, f: ops.init(f.shape, f.dtype, key, init_type, f.meta_shape))

    @property
    def replica_groupings(self) -> NamedReplicaGrouping:
        """Each factory's grouping."""
        return NamedReplicaGrouping.from_dict({key: f.replica_grouping for key, f in self.to_dict().items()})


def _joined(prefix: str | None, name: str) -> str:
    return name if prefix is None or prefix == "" else f"{prefix}.{name}"


def add_variable_input(
    name: str,
    data_iter: DataSource,
    dtype: popxl.dtype | None = None,
    by_ref: bool = False,
    replica_grouping: ReplicaGrouping | None = None,
) -> tuple[Tensor, VariableFactory]:
    """Append an input to the current graph. Returns it, and a factory of variables to feed it."""
    factory = VariableFactory(data_iter, dtype, name, by_ref, replica_grouping)
    return factory.create_input(), factory


def add_replica_sharded_variable_input(
    name: str,
    data_iter: DataSource,
    dtype: popxl.dtype | None = None,
    by_ref: bool = False,
    replica_grouping: ReplicaGrouping | None = None,
    shard_over: int | None = None,
) -> tuple[Tensor, VariableFactory]:
    """As `add_variable_input`, for one of `shard_over` flat shards (by default, the group size)."""
    if shard_over is None:
        shard_over = group_or_all(replica_grouping).group_size
    factory = VariableFactory(data_iter, dtype, name, by_ref, replica_grouping, shard_over)
    return factory.create_input(), factory
