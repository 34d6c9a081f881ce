"""Moves a variable that exists already off the chip, or cuts it into shards."""

from __future__ import annotations

from popxl._ir.remote_buffer import RemoteBuffer
from popxl._ir.tensor.base import Tensor
from popxl._ir.tensor.remote_variables import _sharded_buffer
from popxl._ir.tensor.spec import TensorSpec
from popxl._ir.tensor.variables import RemoteEntry, Variable


def relocate_variable(
    variable: Variable, off_chip: bool, shard_over: int = 1, chunk: int | None = None
) -> None:
    """Make a variable what `remote_variable` or one of the sharded kinds would have made. No op may use it.

    It stays the handle for a Session's reads and writes, and its `remote_entry` has the new buffer or shard. Off the
    chip, a replica's part that has more than `chunk` elements is cut into flat entries of so many.
    """
    length = -(-variable.nelms // shard_over)
    with variable.graph:
        if off_chip and chunk and chunk < length:
            buffer = RemoteBuffer((chunk,), variable.dtype, -(-length // chunk))
            buffer._shard_count = shard_over
            variable.remote_entry = RemoteEntry(buffer, 0, sharded=shard_over > 1, length=length)
        elif shard_over > 1:
            buffer = _sharded_buffer(variable.shape, variable.dtype, shard_over, 1)
            spec = TensorSpec(buffer.tensor_shape, variable.dtype, variable.shape)
            name = f"{variable.name}:shard"
            shard = None if off_chip else Tensor._create(variable.graph, name, spec, variable.source)
            variable.remote_entry = RemoteEntry(buffer, 0, sharded=True, shard=shard)
        elif off_chip:
            variable.remote_entry = RemoteEntry(
                RemoteBuffer(variable.shape, variable.dtype), 0, sharded=False
            )
