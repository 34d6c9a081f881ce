"""Keeps a tensor at a `Location`, and brings it to the compute tiles for each use."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import popxl
from popxl import RemoteBuffer, ReplicaGrouping, Tensor, TensorSpec, ops
from popxl.extending import relocate_variable, shard_count
from popxl.ops import collectives
from popxl.tensor import Variable
from popxl_addons._shared import io_tiles_if
from popxl_addons.optimizers.chunks import chunk_size
from popxl_addons.optimizers.location import Location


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


@dataclass(frozen=True)
class Storage:
    """A tensor's home. Its methods add ops to the current IPU, and take a grouping to work on shards over that.

    Attributes:
        held: The replica's part on the chip, or the buffer that has it.
        shards: The replicas that hold one value between them, if it is sharded.
        on_io_tiles: Whether the part is on the IO tiles, or passes through them.
        offset: The buffer's entry.
        chunked: The type of a part that is cut into all the buffer's entries instead.
    """

    held: Tensor | RemoteBuffer
    shards: ReplicaGrouping | None = None
    on_io_tiles: bool = False
    offset: int | Tensor = 0
    chunked: TensorSpec | None = None

    @classmethod
    def of(
        cls,
        variable: Variable,
        location: Location,
        undo: ExitStack | None = None,
        bound: int | None = None,
        shards: int | None = None,
    ) -> Storage:
        """Move a variable, unless it is remote or sharded already.

        Args:
            variable: No op may use it.
            location: Where to.
            undo: It moves the variable back.
            bound: Off the chip, a value with more elements is cut into chunks.
            shards: Their number, whatever the location says.
        """
        if variable.remote_entry is None:
            count = shards or _shards_for(variable, location)
            chunk = bound and chunk_size(math.ceil(variable.nelms / count), count, bound)
            relocate_variable(variable, is_off_chip(variable, location), count, chunk)
            if undo is not None:
                undo.callback(setattr, variable, "remote_entry", None)
        entry, on_io_tiles = variable.remote_entry, uses_io_tiles(variable, location)
        if entry is None:
            return cls(variable, None, on_io_tiles)
        held, chunked = entry.buffer if entry.shard is None else entry.shard, None
        if entry.length:
            shard = TensorSpec((entry.length,), variable.dtype, variable.shape)
            chunked = shard if entry.sharded else variable.spec
        grouping = None if shards else _shard_grouping(variable, shard_count(variable))
        return cls(held, grouping, on_io_tiles, entry.offset, chunked)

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

    @property
    def spec(self) -> TensorSpec:
        """The type of the replica's part."""
        held = self.held
        if isinstance(held, Tensor):
            return held.spec
        return self.chunked or TensorSpec(held.tensor_shape, held.tensor_dtype, held.meta_shape)

    def read(self, shards: ReplicaGrouping | None = None) -> Tensor:
        """The value, on the compute tiles."""
        return self._delivered(self._load(), shards)

    def write(self, t: Tensor, shards: ReplicaGrouping | None = None) -> None:
        """Replace the value."""
        self._store(self._returned(t, shards))

    @contextmanager
    def editing(self, shards: ReplicaGrouping | None) -> Iterator[Tensor]:
        """Yields a tensor whose changes in the block last."""
        t = self.read(shards)
        yield t
        if t is not self.held:
            self.write(t, shards)

    def _load(self) -> list[Tensor]:
        if isinstance(self.held, Tensor):
            return [self.held]
        offsets = range(self.held.entries) if self.chunked else [self.offset]
        with io_tiles_if(self.on_io_tiles):
            return [ops.remote_load(self.held, offset) for offset in offsets]

    def _delivered(self, loaded: list[Tensor], shards: ReplicaGrouping | None) -> Tensor:
        with io_tiles_if(self.on_io_tiles):
            t = loaded[0]
            if self.chunked:
                t = ops.init(**self.chunked)
                ops.var_updates.copy_var_update_(t.flatten_(), ops.slice_(ops.concat_(loaded), 0, t.nelms))
            t = _resharded(t, self.shards, shards)
        return ops.io_tile_copy(t) if self.on_io_tiles else t

    def _returned(self, t: Tensor, shards: ReplicaGrouping | None) -> list[Tensor]:
        """Overwrite a part that is on the chip, or else give the entries to store."""
        t = ops.io_tile_copy(t) if self.on_io_tiles else t
        with io_tiles_if(self.on_io_tiles):
            t = _resharded(t, shards, self.shards)
            if isinstance(self.held, Tensor):
                ops.var_updates.copy_var_update_(self.held, t)
                return []
            if not self.chunked:
                return [t]
            return list(
                ops.split(padded(t, self.held.entries * self.held.tensor_shape[0]), self.held.entries)
            )

    def _store(self, entries: list[Tensor]) -> None:
        for index, t in enumerate(entries):
            assert isinstance(self.held, RemoteBuffer)
            with io_tiles_if(self.on_io_tiles):
                ops.remote_store(self.held, index if self.chunked else self.offset, t)


def padded(t: Tensor, length: int) -> Tensor:
    """The elements, followed by zeros."""
    flat = t.flatten_()
    return flat if length == t.nelms else ops.concat([flat, ops.init((length - t.nelms,), t.dtype)])


class Access(NamedTuple):
    """The use of a storage by an IPU, whole or as shards over a grouping."""

    storage: Storage
    shards: ReplicaGrouping | None
    ipu: int


def read_together(accesses: Sequence[Access]) -> list[Tensor]:
    """`read` each, with one exchange for all the loads."""
    loaded, values = [], []
    with popxl.merge_exchange(), popxl.in_sequence(False):
        for storage, _, ipu in accesses:
            with popxl.ipu(ipu):
                loaded.append(storage._load())
    for (storage, shards, ipu), entries in zip(accesses, loaded, strict=True):
        with popxl.ipu(ipu):
            values.append(storage._delivered(entries, shards))
    return values


def write_together(changes: Sequence[tuple[Access, Tensor]]) -> None:
    """`write` each tensor that is a copy, with one exchange for all the stores."""
    returned = []
    for (storage, shards, ipu), t in changes:
        if t is not storage.held:
            with popxl.ipu(ipu):
                returned.append((storage, ipu, storage._returned(t, shards)))
    with popxl.merge_exchange(), popxl.in_sequence(False):
        for storage, ipu, entries in returned:
            with popxl.ipu(ipu):
                storage._store(entries)
