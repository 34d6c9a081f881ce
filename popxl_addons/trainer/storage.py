"""Keeps a tensor at a `Location`, and brings it to the compute tiles for each use."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

import popxl
from popxl import RemoteBuffer, ReplicaGrouping, Tensor, TensorSpec, ops
from popxl.extending import relocate_variable, shard_count
from popxl.ops import collectives
from popxl.tensor import Variable
from popxl_addons._shared import io_tiles_if
from popxl_addons.trainer.locations import Location


def is_off_chip(t: Tensor, location: Location) -> bool:
    """Whether a location puts this tensor in a remote buffer."""
    return location.off_chip and t.nelms >= max(location.min_elements_off_chip, 1)


def uses_io_tiles(t: Tensor, location: Location) -> bool:
    """Whether the tensor is kept on the IO tiles or, if it is off the chip, passes through them."""
    passes = location.load_on_io_tiles and is_off_chip(t, location)
    return bool(t.ir.options.numIOTiles) and (location.store_on_io_tiles or passes)


def _shards_for(weight: Variable, location: Location) -> int:
    group = weight.replica_grouping
    if not location.sharded or weight.nelms < max(location.min_elements_sharded, 1) or not group.is_const:
        return 1
    counts = [n for n in range(1, group.group_size + 1) if group.group_size % n == 0]
    size = math.ceil(weight.nelms / max(n for n in counts if n <= (location.shard_over or n)))
    return next(
        n for n in counts if n * size >= weight.nelms
    )  # as the optimiser tells it from a shard's size


def _shard_grouping(weight: Variable, count: int) -> ReplicaGrouping | None:
    return weight.ir.replica_grouping(weight.replica_grouping.stride, count) if count > 1 else None


def _resharded(t: Tensor, old: ReplicaGrouping | None, new: ReplicaGrouping | None) -> Tensor:
    if old == new:
        return t
    whole = t if old is None else collectives.replicated_all_gather(t, group=old)
    return whole if new is None else collectives.replica_sharded_slice(whole, new)


class Storage(NamedTuple):
    """A tensor's home. Its methods add ops to the current IPU, and take a grouping to work on shards over that.

    Attributes:
        held: The replica's part on the chip, or the buffer that has it.
        shards: The replicas that hold one value between them, if it is sharded.
        on_io_tiles: Whether the part is on the IO tiles, or passes through them.
        offset: The buffer's entry.
    """

    held: Tensor | RemoteBuffer
    shards: ReplicaGrouping | None = None
    on_io_tiles: bool = False
    offset: int | Tensor = 0

    @classmethod
    def of(cls, variable: Variable, location: Location, undo: ExitStack) -> Storage:
        """Move a variable, unless it is remote or sharded already. `undo` moves it back."""
        if variable.remote_entry is None:
            relocate_variable(variable, is_off_chip(variable, location), _shards_for(variable, location))
            undo.callback(setattr, variable, "remote_entry", None)
        entry, on_io_tiles = variable.remote_entry, uses_io_tiles(variable, location)
        if entry is None:
            return cls(variable, None, on_io_tiles)
        held = entry.buffer if entry.shard is None else entry.shard
        return cls(held, _shard_grouping(variable, shard_count(variable)), on_io_tiles, entry.offset)

    @classmethod
    def zeros(cls, weight: Variable, dtype: popxl.dtype, location: Location, name: str) -> Storage:
        """A new tensor like a weight, which is cleared each time that the program gets here."""
        count, on_io_tiles = _shards_for(weight, location), uses_io_tiles(weight, location)
        shard = TensorSpec((math.ceil(weight.nelms / count),), dtype, weight.shape)
        spec = shard if count > 1 else TensorSpec(weight.shape, dtype)
        with io_tiles_if(on_io_tiles):
            zeros = popxl.editing.set_role(ops.init(name=name, **spec), "gradients")
            if not is_off_chip(weight, location):
                return cls(zeros, _shard_grouping(weight, count), on_io_tiles)
            buffer = RemoteBuffer(spec.shape, dtype)
            buffer.meta_shape = spec.meta_shape
            ops.remote_store(buffer, 0, zeros)
        return cls(buffer, _shard_grouping(weight, count), on_io_tiles)

    @property
    def is_at_hand(self) -> bool:
        """Whether ops can use the whole tensor where it is."""
        return isinstance(self.held, Tensor) and self.shards is None and not self.on_io_tiles

    def read(self, shards: ReplicaGrouping | None = None) -> Tensor:
        """The value, on the compute tiles."""
        with io_tiles_if(self.on_io_tiles):
            t = self.held if isinstance(self.held, Tensor) else ops.remote_load(self.held, self.offset)
            t = _resharded(t, self.shards, shards)
        return ops.io_tile_copy(t) if self.on_io_tiles else t

    def write(self, t: Tensor, shards: ReplicaGrouping | None = None) -> None:
        """Replace the value."""
        t = ops.io_tile_copy(t) if self.on_io_tiles else t
        with io_tiles_if(self.on_io_tiles):
            t = _resharded(t, shards, self.shards)
            if isinstance(self.held, Tensor):
                ops.var_updates.copy_var_update_(self.held, t)
            else:
                ops.remote_store(self.held, self.offset, t)

    @contextmanager
    def editing(self, shards: ReplicaGrouping | None) -> Iterator[Tensor]:
        """Yields a tensor whose changes in the block last."""
        t = self.read(shards)
        yield t
        if t is not self.held:
            self.write(t, shards)
