"""Remote buffers for whole trees of tensors, and the graphs that load and store them."""

from __future__ import annotations

import math
import numbers
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import popxl
from popxl import ops
from popxl_addons._shared import group_or_all, io_tiles_if
from popxl_addons.dot_tree import DotTree
from popxl_addons.graph import GraphWithNamedArgs
from popxl_addons.named_tensors import NamedTensors

if TYPE_CHECKING:
    from popxl_addons.variable_factory import NamedVariableFactories

__all__ = [
    "NamedRemoteBuffers",
    "create_remote_buffer",
    "load_remote",
    "load_remote_graph",
    "named_buffers",
    "named_variable_buffers",
    "store_remote",
    "store_remote_graph",
]

ShardOver = bool | int | Mapping[str, bool | int | None]


class NamedRemoteBuffers(DotTree[popxl.RemoteBuffer]):
    """A tree of remote buffers."""


def _buffer(
    what: str,
    spec: popxl.TensorSpec | popxl.Tensor,
    entries: int,
    grouping: popxl.ReplicaGrouping | None,
    shard_over: int | None,
) -> popxl.RemoteBuffer:
    grouping = group_or_all(grouping)
    if shard_over is None or shard_over is True:
        shard_over = grouping.const_rg.group_size  # the largest group that a collective can gather over
    elif shard_over is False:
        shard_over = 1
    if not isinstance(shard_over, numbers.Integral) or shard_over < 1 or grouping.group_size % shard_over:
        raise ValueError(
            f"the number of shards of {what} must divide its group's size, {grouping.group_size}, "
            f"but is {shard_over!r}"
        )
    if spec.meta_shape or shard_over == 1:
        buffer = popxl.remote_buffer(spec.shape, spec.dtype, entries)
        buffer.meta_shape = spec.meta_shape
        return buffer
    if math.prod(spec.shape) % shard_over:
        raise ValueError(
            f"{what}, of the shape {spec.shape}, cannot be cut into {shard_over} equal shards. "
            "Shard it over 1 replica to keep it whole"
        )
    groups = (grouping.num_groups,) if grouping.num_groups > 1 else ()
    return popxl.replica_sharded_buffer((*groups, *spec.shape), spec.dtype, grouping, shard_over, entries)


def create_remote_buffer(
    spec: popxl.TensorSpec | popxl.Tensor,
    entries: int = 1,
    replica_group: popxl.ReplicaGrouping | None = None,
    shard_over: int | None = None,
) -> popxl.RemoteBuffer:
    """A buffer for tensors like `spec`, each cut into `shard_over` flat shards.

    That number defaults to the size of `replica_group`, which defaults to all replicas. With 1, or with a
    spec that is a shard already, an entry is just like `spec`.
    """
    return _buffer("the tensor", spec, entries, replica_group, shard_over)


def _named_buffers(likes: Mapping[str, Any], entries: int, shard_over_dict: ShardOver) -> NamedRemoteBuffers:
    """A buffer for each tensor or factory."""
    if not isinstance(shard_over_dict, Mapping | numbers.Integral):
        raise ValueError(f"shard_over_dict must be a bool, an int or a dict by name, not {shard_over_dict!r}")
    buffers = {}
    for name, like in likes.items():
        shards = shard_over_dict.get(name) if isinstance(shard_over_dict, Mapping) else shard_over_dict
        spec, grouping = getattr(like, "spec", like), getattr(like, "replica_grouping", None)
        buffers[name] = _buffer(name, spec, entries, grouping, shards)
    return NamedRemoteBuffers.from_dict(buffers)


def named_variable_buffers(
    factories: NamedVariableFactories, entries: int = 1, shard_over_dict: ShardOver = True
) -> NamedRemoteBuffers:
    """A buffer for each factory, for `factories.init_remote`.

    `shard_over_dict` gives the number of shards. True is the size of the factory's replica group, and False
    is 1. A dict gives it by dotted name, with True for the names that it lacks.
    """
    return _named_buffers(factories.to_dict(), entries, shard_over_dict)


def named_buffers(
    tensors: NamedTensors, entries: int = 1, shard_over_dict: ShardOver = False
) -> NamedRemoteBuffers:
    """A buffer for each tensor. `shard_over_dict` is as for `named_variable_buffers`, but False by default."""
    return _named_buffers(tensors.to_dict(), entries, shard_over_dict)


@contextmanager
def _one_exchange(use_io_tiles: bool) -> Iterator[None]:
    with popxl.merge_exchange(), popxl.in_sequence(False), io_tiles_if(use_io_tiles):
        yield


def _grow(buffers: NamedRemoteBuffers, entries: int) -> None:
    for buffer in buffers.values_flat():
        buffer.entries = max(buffer.entries, entries)


def load_remote(
    buffers: NamedRemoteBuffers, entry: int | popxl.Tensor = 0, use_io_tiles: bool = False
) -> NamedTensors:
    """Load one entry of every buffer, in one exchange. With `use_io_tiles` the results are on the IO tiles."""
    names, sources = buffers.unpack()
    with _one_exchange(use_io_tiles):
        loaded = [ops.remote_load(buffer, entry, name) for name, buffer in zip(names, sources, strict=True)]
    return NamedTensors.pack(names, loaded)


def store_remote(
    buffers: NamedRemoteBuffers,
    tensors: NamedTensors,
    entry: int | popxl.Tensor = 0,
    use_io_tiles: bool = False,
) -> None:
    """Store in one entry of every buffer the tensor of the same name, in one exchange."""
    names, targets = buffers.unpack()
    if absent := [name for name in names if name not in tensors]:
        raise KeyError(f"there is no tensor for the buffers {', '.join(absent)}")
    with _one_exchange(use_io_tiles):
        for name, buffer in zip(names, targets, strict=True):
            ops.remote_store(buffer, entry, tensors[name])


def load_remote_graph(
    buffers: NamedRemoteBuffers, entries: int = 1, use_io_tiles: bool = False
) -> tuple[GraphWithNamedArgs, list[str]]:
    """`load_remote` as a graph whose input is the entry, and the sorted names of its outputs.

    Use it as `NamedTensors.pack(names, graph.call(entry))`. Each buffer grows to at least `entries`.
    """
    _grow(buffers, entries)
    with popxl.get_ir().create_empty_graph("load_remote") as graph:
        entry = popxl.graph_input((), popxl.int32, "entry")
        names, loaded = load_remote(buffers, entry, use_io_tiles).unpack()
        graph.add_outputs(loaded)
    return GraphWithNamedArgs(graph), list(names)


def store_remote_graph(
    buffers: NamedRemoteBuffers, entries: int = 1, use_io_tiles: bool = False
) -> GraphWithNamedArgs:
    """`store_remote` as a graph, used as `graph.bind(tensors).call(entry)`.

    Each buffer grows to at least `entries`.
    """
    _grow(buffers, entries)
    names, targets = buffers.unpack()
    with popxl.get_ir().create_empty_graph("store_remote") as graph:
        entry = popxl.graph_input((), popxl.int32, "entry")
        inputs = [
            popxl.graph_input(buffer.tensor_shape, buffer.tensor_dtype, name, meta_shape=buffer.meta_shape)
            for name, buffer in zip(names, targets, strict=True)
        ]
        args = NamedTensors.pack(names, inputs)
        store_remote(buffers, args, entry, use_io_tiles)
    return GraphWithNamedArgs(graph, args)
