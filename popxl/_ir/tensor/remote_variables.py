"""Variables that live in remote buffers, whole or sharded across replicas."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

from popxl import dtypes
from popxl._base.arguments import Shape, as_int, as_shape
from popxl._ir.context import get_ir
from popxl._ir.remote_buffer import RemoteBuffer, check_remote_buffer
from popxl._ir.replica_grouping import ReplicaGrouping
from popxl._ir.tensor.base import Tensor
from popxl._ir.tensor.spec import TensorSpec
from popxl._ir.tensor.variable_checks import check_grouping, check_variable, shape_per_group
from popxl._ir.tensor.variables import RemoteEntry, RetrievalMode, Variable


def remote_variable(
    data: Any,
    remote_buffer: RemoteBuffer,
    offset: int = 0,
    dtype: dtypes.DTypeLike | None = None,
    name: str | None = None,
    downcast: bool = True,
    replica_grouping: ReplicaGrouping | None = None,
    retrieval_mode: RetrievalMode | None = "one_per_group",
    log2_scale: int | None = None,
    nan_on_overflow: bool | None = None,
) -> Variable:
    """A variable that lives in entry `offset` of a remote buffer. The other arguments are those of `variable`.

    Ops reach it only by loading and storing that entry; the Variable is the handle for a Session's reads and
    writes. Those treat the data and the entry as flat, and move as many elements as the shorter has.
    """
    check_remote_buffer(remote_buffer)
    entry = RemoteEntry(remote_buffer, as_int(offset, "offset"), sharded=False)
    args = check_variable(
        data, dtype, downcast, replica_grouping, retrieval_mode, log2_scale, nan_on_overflow
    )
    return Variable._from(args, name, entry)


def remote_replica_sharded_variable(
    data: Any,
    remote_buffer: RemoteBuffer,
    offset: int = 0,
    dtype: dtypes.DTypeLike | None = None,
    name: str | None = None,
    downcast: bool = True,
    replica_grouping: ReplicaGrouping | None = None,
    retrieval_mode: RetrievalMode | None = "one_per_group",
    log2_scale: int | None = None,
    nan_on_overflow: bool | None = None,
) -> Variable:
    """A `remote_variable` of which each replica holds one shard. `replica_sharded_buffer` makes its buffer.

    The data is flattened, padded with zeros and cut into pieces as long as an entry, which go to the members of
    a group in turn. Loads give a shard, and a Session reads and writes the whole.
    """
    _check_replicated()
    check_remote_buffer(remote_buffer)
    entry = RemoteEntry(remote_buffer, as_int(offset, "offset"), sharded=True)
    args = check_variable(
        data, dtype, downcast, replica_grouping, retrieval_mode, log2_scale, nan_on_overflow
    )
    if remote_buffer.meta_shape not in ((), args.spec.shape):
        raise ValueError(
            f"{remote_buffer} holds shards of the shape {remote_buffer.meta_shape}, not of {args.spec.shape}"
        )
    remote_buffer.meta_shape = args.spec.shape
    return Variable._from(args, name, entry)


def replica_sharded_buffer(
    shape: Iterable[int],
    dtype: dtypes.DTypeLike,
    replica_grouping: ReplicaGrouping | None = None,
    shard_over: int | None = None,
    entries: int = 1,
) -> RemoteBuffer:
    """A remote buffer whose entries are flat shards of tensors of this shape.

    `shape` is that of a variable's data, so it starts with the axis of groups if there are several.
    `shard_over` is the number of shards. It must divide the group size, which is its default.
    """
    check_grouping(replica_grouping)
    count = _checked_shard_count(replica_grouping, shard_over)
    return _sharded_buffer(shape_per_group(as_shape(shape), replica_grouping), dtype, count, entries)


def replica_sharded_variable(
    data: Any,
    dtype: dtypes.DTypeLike | None = None,
    name: str | None = None,
    downcast: bool = True,
    replica_grouping: ReplicaGrouping | None = None,
    shard_over: int | None = None,
    retrieval_mode: RetrievalMode | None = "one_per_group",
    log2_scale: int | None = None,
    nan_on_overflow: bool | None = None,
) -> tuple[Variable, Tensor]:
    """A sharded variable that stays on the chip: the Session's handle for the whole, and this replica's shard.

    Ops use the shard, which is flat, and whose in-place updates persist. The arguments are those of `variable`
    and `replica_sharded_buffer`.
    """
    _check_replicated()
    args = check_variable(
        data, dtype, downcast, replica_grouping, retrieval_mode, log2_scale, nan_on_overflow
    )
    buffer = _sharded_buffer(
        args.spec.shape, args.spec.dtype, _checked_shard_count(replica_grouping, shard_over), 1
    )
    variable = Variable._from(args, name)
    spec = TensorSpec(buffer.tensor_shape, buffer.tensor_dtype, buffer.meta_shape)
    shard = Tensor._create(variable.graph, f"{variable.name}:shard", spec, variable.source)
    variable.remote_entry = RemoteEntry(buffer, 0, sharded=True, shard=shard)
    return variable, shard


def _check_replicated() -> None:
    if get_ir().replication_factor == 1:
        raise ValueError("a sharded variable needs several replicas: set ir.replication_factor first")


def _checked_shard_count(grouping: ReplicaGrouping | None, shard_over: int | None) -> int:
    grouping = grouping or get_ir().replica_grouping()
    count = grouping.const_rg.group_size if shard_over is None else as_int(shard_over, "shard_over")
    if count < 1 or grouping.group_size % count:
        raise ValueError(f"shard_over must divide the group size, {grouping.group_size}, but is {count}")
    return count


def _sharded_buffer(whole: Shape, dtype: dtypes.DTypeLike, count: int, entries: int) -> RemoteBuffer:
    buffer = RemoteBuffer((_shard_size(math.prod(whole), count),), dtype, entries)
    buffer.meta_shape, buffer._shard_count = whole, count
    return buffer


def _shard_size(elements: int, count: int) -> int:
    return -(-elements // count)


def shard_count(variable: Variable) -> int:
    """Into how many shards a variable is cut. For a buffer that was made by hand, its entry's size decides."""
    if (entry := variable.remote_entry) is None or not entry.sharded:
        return 1
    buffer, grouping = entry.buffer, variable.replica_grouping
    size, room = grouping.group_size, math.prod(buffer.tensor_shape)
    if buffer._shard_count and size % buffer._shard_count == 0:
        return buffer._shard_count
    exact = (k for k in (grouping.const_rg.group_size, size) if _shard_size(variable.nelms, k) == room)
    fitting = (k for k in range(1, size) if size % k == 0 and _shard_size(variable.nelms, k) <= room)
    return next(exact, None) or next(fitting, size)


def declared_shard_count(shard: Tensor) -> int | None:
    """The `shard_over` of a shard that `replica_sharded_variable` or a remote load gave. None for other tensors.

    A shard's shape may not tell: two elements give shards of one, whether over two replicas or over four.
    """
    if shard.producer is not None:
        buffer = shard.producer.channel
        return buffer._shard_count if isinstance(buffer, RemoteBuffer) else None
    owners = (v for v in shard.graph.variables if v.remote_entry and v.remote_entry.shard is shard)
    return next(map(shard_count, owners), None)
