"""Replicated tensor sharding: each replica keeps a flat slice of a tensor, and gathers the rest on demand."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, Literal

import popxl
from popxl import ops
from popxl.ops import collectives
from popxl_addons._shared import group_or_all, io_tiles_if
from popxl_addons.dot_tree import DotTree
from popxl_addons.graph import GraphWithNamedArgs
from popxl_addons.named_replica_grouping import NamedReplicaGrouping
from popxl_addons.named_tensors import NamedTensors

__all__ = [
    "all_gather_replica_sharded_graph",
    "gather_replica_sharded_tensor",
    "reduce_replica_sharded_graph",
    "reduce_replica_sharded_tensor",
    "replica_sharded_spec",
]


def named_graph(
    name: str, specs: DotTree[Any], fn: Callable[[str, popxl.Tensor], popxl.Tensor], on_io_tiles: bool = False
) -> tuple[GraphWithNamedArgs, list[str]]:
    """A graph with a named input like each tensor or spec, and the output `fn(key, input)`, in sorted order."""
    keys, likes = specs.unpack()
    with popxl.get_ir().create_empty_graph(name) as graph:
        inputs = [
            popxl.graph_input(like.shape, like.dtype, key, meta_shape=like.meta_shape)
            for key, like in zip(keys, likes, strict=True)
        ]
        with io_tiles_if(on_io_tiles):
            for key, t in zip(keys, inputs, strict=True):
                popxl.graph_output(fn(key, ops.io_tile_copy(t) if on_io_tiles else t))
    return GraphWithNamedArgs(graph, NamedTensors.pack(keys, inputs)), list(keys)


def _divides(group: popxl.ReplicaGrouping, shape: tuple[int, ...]) -> bool:
    return group.group_size > 1 and math.prod(shape) % group.group_size == 0


def replica_sharded_spec(
    t: popxl.Tensor | popxl.TensorSpec, shard_over: popxl.ReplicaGrouping | None
) -> popxl.TensorSpec:
    """The spec of one replica's shard of `t`. It is `t`'s own if `t` is a shard or cannot be cut evenly."""
    group = group_or_all(shard_over).const_rg
    if t.meta_shape or not _divides(group, t.shape):
        return popxl.TensorSpec(t.shape, t.dtype, t.meta_shape)
    return popxl.TensorSpec((math.prod(t.shape) // group.group_size,), t.dtype, t.shape)


def gather_replica_sharded_tensor(
    t: popxl.Tensor, use_io_tiles: bool = False, replica_group: popxl.ReplicaGrouping | None = None
) -> popxl.Tensor:
    """The whole of a shard, gathered over `replica_group`. A tensor that is no shard passes through.

    With `use_io_tiles`, `t` is on the IO tiles and the result is copied to the compute tiles.
    """
    if t.meta_shape:
        with io_tiles_if(use_io_tiles):
            t = collectives.replicated_all_gather(t, group=group_or_all(replica_group).const_rg)
    return ops.io_tile_copy(t) if use_io_tiles else t


def all_gather_replica_sharded_graph(
    tensors: NamedTensors, use_io_tiles: bool = False, replica_groups: NamedReplicaGrouping | None = None
) -> tuple[GraphWithNamedArgs, list[str]]:
    """A graph that gathers each tensor over its group (by default all replicas), and its outputs' names.

    Use it as `NamedTensors.pack(names, graph.bind(shards).call())`.
    """
    groups = {} if replica_groups is None else replica_groups.to_dict()
    return named_graph(
        "all_gather", tensors, lambda key, t: gather_replica_sharded_tensor(t, use_io_tiles, groups.get(key))
    )


def reduce_replica_sharded_tensor(
    t: popxl.Tensor,
    op: Literal["add", "mean"] = "add",
    replica_group: popxl.ReplicaGrouping | None = None,
    shard_group: popxl.ReplicaGrouping | None = None,
) -> popxl.Tensor:
    """Reduce `t` over `replica_group` (by default all replicas), and keep this replica's shard.

    The shards are those of `replica_sharded_spec(t, shard_group)`, so a tensor that cannot be cut evenly stays
    whole. `shard_group` defaults to `replica_group`.
    """
    replica_group = group_or_all(replica_group)
    shard_group = group_or_all(shard_group or replica_group).const_rg
    is_cut = not t.meta_shape and _divides(shard_group, t.shape)
    if is_cut and shard_group == replica_group:
        return collectives.replicated_reduce_scatter(t, op, replica_group, True)
    whole = collectives.replicated_all_reduce(t, op, replica_group)
    return collectives.replica_sharded_slice(whole, shard_group) if is_cut else whole


def reduce_replica_sharded_graph(
    tensors: NamedTensors,
    op: Literal["add", "mean"] = "add",
    use_io_tiles: bool = False,
    shard_groups: NamedReplicaGrouping | None = None,
    replica_group: popxl.ReplicaGrouping | None = None,
) -> tuple[GraphWithNamedArgs, list[str]]:
    """`reduce_replica_sharded_tensor` for each tensor as a graph, and its outputs' names.

    With `use_io_tiles`, the inputs are copied to the IO tiles, and the outputs stay there.
    """
    groups = {} if shard_groups is None else shard_groups.to_dict()

    def reduce(key: str, t: popxl.Tensor) -> popxl.Tensor:
        return reduce_replica_sharded_tensor(t, op, replica_group, groups.get(key))

    return named_graph("reduce", tensors, reduce, use_io_tiles)
