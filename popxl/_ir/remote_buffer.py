"""Buffers in the memory beside the chip."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from popxl import dtypes
from popxl._base.arguments import Shape, as_int, as_shape
from popxl._base.handle import Handle
from popxl._base.hints import not_a_tensor
from popxl._base.source import user_line
from popxl._ir.context import get_ir

if TYPE_CHECKING:
    from popxl._ir.tensor.base import Tensor

MAX_ENTRIES = 2**31 - 1  # what an int32 offset can reach


def _checked_entries(value: int) -> int:
    entries = as_int(value, "entries")
    if not 1 <= entries <= MAX_ENTRIES:
        raise ValueError(f"a remote buffer must have from 1 to {MAX_ENTRIES} entries, not {entries}")
    return entries


class RemoteBuffer(Handle):
    """A table of tensors of one shape and dtype, off the chip. Any graph of the current Ir may use it.

    Each replica has its own entries. They start as zeros and keep their contents from run to run.

    Attributes:
        ir: The Ir that the buffer is in.
        source: The user's line that made it.
    """

    _tensor_hint = "ops.remote_load reads one from the buffer"
    _shard_count: int | None  # known if `replica_sharded_buffer` chose the shape

    def __init__(self, tensor_shape: Iterable[int], tensor_dtype: dtypes.DTypeLike, entries: int = 1) -> None:
        self.ir, self.source = get_ir(), user_line()
        self._meta_shape: Shape = ()
        self.set_remote_buffer_info(tensor_dtype, tensor_shape, entries)
        self._id = next(self.ir._remote_buffer_ids)

    def set_remote_buffer_info(
        self, tensor_dtype: dtypes.DTypeLike, tensor_shape: Iterable[int], entries: int
    ) -> None:
        """Replace the dtype, the shape and the number of entries."""
        checked = dtypes.dtype.as_dtype(tensor_dtype), as_shape(tensor_shape), _checked_entries(entries)
        self._dtype, self._shape, self._entries = checked
        self._shard_count = None

    def validate_tensor_matches_buffer(self, t: Tensor, num_shards: int = 1) -> None:
        """Raise ValueError unless `t` has an entry's dtype and shape, or with several shards its `meta_shape`."""
        if not hasattr(t, "spec"):
            raise not_a_tensor("`t` must be a tensor", t)
        shape = self._shape if num_shards == 1 else self._meta_shape
        if (t.dtype, t.shape) != (self._dtype, shape):
            raise ValueError(
                f"remote buffer {self._id}, made at {self.source}, holds {self._dtype.name}{list(shape)}, "
                f"but {t.name} is {t.dtype.name}{list(t.shape)}"
            )

    @property
    def remote_buffer_id(self) -> int:
        """Counts the Ir's buffers from 1."""
        return self._id

    @property
    def tensor_shape(self) -> Shape:
        """The shape of one entry."""
        return self._shape

    @property
    def tensor_dtype(self) -> dtypes.dtype:
        """The element type."""
        return self._dtype

    @property
    def entries(self) -> int:
        """The number of entries on each replica. It may change after ops have used the buffer."""
        return self._entries

    @entries.setter
    def entries(self, value: int) -> None:
        self._entries = _checked_entries(value)

    @property
    def meta_shape(self) -> Shape:
        """If an entry is a replica's shard, the shape of the whole. Loaded tensors get it too."""
        return self._meta_shape

    @meta_shape.setter
    def meta_shape(self, value: Iterable[int] | None) -> None:
        self._meta_shape = () if value is None else as_shape(value, "meta_shape")

    def __repr__(self) -> str:
        return f"RemoteBuffer[{self._id}: {self._entries} of {self._dtype.name}{list(self._shape)}]"


def remote_buffer(
    tensor_shape: Iterable[int], tensor_dtype: dtypes.DTypeLike, entries: int = 1
) -> RemoteBuffer:
    """A new remote buffer, with room on each replica for `entries` tensors of this shape and dtype."""
    return RemoteBuffer(tensor_shape, tensor_dtype, entries)


def check_remote_buffer(buffer: Any) -> None:
    """Refuse anything but a remote buffer of the current Ir."""
    if not isinstance(buffer, RemoteBuffer):
        raise TypeError(f"the buffer must be a RemoteBuffer, not {buffer!r}")
    if buffer.ir is not get_ir():
        raise ValueError(f"{buffer} belongs to {buffer.ir}, not to {get_ir()}")
