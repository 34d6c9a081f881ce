"""Brings a micro-batch's weights and activations from their locations, just ahead of the ops that read them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from contextlib import ExitStack

import popxl
from popxl import Op, Tensor, editing, ops
from popxl.tensor import Constant
from popxl_addons.optimizers import Location
from popxl_addons.optimizers.storage import Storage, is_off_chip, uses_io_tiles
from popxl_addons.trainer.locations import Locations
from popxl_addons.trainer.micro_batch import MicroBatch
from popxl_addons.trainer.stages import Stages, StageWriter, ops_reading_only
from popxl_addons.transforms._stages import is_seed

LOCATION_TAG = "location"


def _overrides(batch: MicroBatch, locations: Locations) -> dict[Tensor, Location]:
    return {batch.tensor(key): value for key, value in locations.overrides.items() if isinstance(key, str)}


def _overwritten(batch: MicroBatch) -> set[Tensor]:
    return editing.storage_of(t for op in batch.graph.ops for t in op.modified_inputs)


def store_weights(batch: MicroBatch, locations: Locations, undo: ExitStack) -> dict[Tensor, Storage]:
    """Move each weight to its location. One that the forward pass changes differs by replica, and stays."""
    pinned = {*_overwritten(batch), *batch.updates.values(), *(batch.weights[name] for name in batch.updates)}
    chosen = _overrides(batch, locations) | dict.fromkeys(pinned, Location())
    return {
        t: Storage.of(batch.variables[name], chosen.get(t, locations.weights), undo)
        for name, t in batch.weights.items()
    }


def fetch_weights(weights: Mapping[Tensor, Storage], stages: Stages, writer: StageWriter) -> None:
    """Have each stage read its weights once for the forward pass, and again for the backward one."""
    for t, storage in weights.items():
        home, readers = stages.first(t), defaultdict[tuple[int, bool], list[Op]](list)
        for op in () if storage.is_at_hand else t.consumers:
            readers[stages.of_op[op], op in stages.backward].append(op)
        is_tied = stages.overlap and any(stages.ipus[stage] != stages.ipus[home] for stage, _ in readers)
        if storage.is_at_hand or is_tied:  # the other IPUs get their copies ahead of the pipeline
            with popxl.ipu(stages.ipus[home]):
                writer.bind(t, storage.read())
            continue
        for (stage, _), group in readers.items():
            writer.fetch_for(group, t, stage if stages.overlap else home, storage.read)


def stash_activations(batch: MicroBatch, locations: Locations, stages: Stages, writer: StageWriter) -> None:
    """Send away what the backward pass needs of the forward one. Call this outside of the micro-batches' loop."""
    readers = defaultdict[tuple[Tensor, int], list[Op]](list)
    for op in editing.in_order(stages.backward):
        for t in op.inputs:
            readers[t, stages.of_op[op]].append(op)
    same_each_time = ops_reading_only(batch.graph, batch.weights.values())
    forward = (op for op in stages.of_op if op not in stages.backward and op not in same_each_time)
    activations = {*batch.inputs.values(), *(t for op in forward for t in op.outputs)}
    overrides, overwritten = _overrides(batch, locations), _overwritten(batch)
    for (t, stage), group in readers.items():
        if t not in activations or isinstance(t, Constant) or is_seed(t):
            continue
        location = overrides.get(t) or (t.producer and t.producer.tag(LOCATION_TAG)) or locations.activations
        is_moved = is_off_chip(t, location) or uses_io_tiles(t, location)
        is_on_its_way = not stages.overlap or stages.first(t) <= stages.mirror(stage) <= stage
        if is_moved and is_on_its_way and overwritten.isdisjoint(editing.storage_of([t])):
            stash = _Stash(t, location, stages, stage)
            writer.when_ready(t, stages.mirror(stage), stash.put)
            writer.fetch_for(group, t, stage, stash.take)


class _Stash:
    """Holds an activation for a backward stage. A remote buffer has an entry for each micro-batch in flight."""

    _storage: Storage

    def __init__(self, t: Tensor, location: Location, stages: Stages, stage: int) -> None:
        entries = stage - stages.mirror(stage) + 1
        self._buffer = popxl.RemoteBuffer(t.shape, t.dtype, entries) if is_off_chip(t, location) else None
        self._on_io_tiles, self._ipu = uses_io_tiles(t, location), stages.ipus[stage]
        with popxl.ipu(self._ipu):
            self._cursor = (
                ops.init((), popxl.uint32, "stash_cursor") if self._buffer and entries > 1 else None
            )

    def put(self, t: Tensor) -> None:
        if self._on_io_tiles and t.ipu != self._ipu:  # a copy to the IO tiles stays on its operand's IPU
            t = ops.identity(t)
        if self._buffer is None:
            self._storage = Storage(ops.io_tile_copy(t), on_io_tiles=True)
            return
        offset: int | Tensor = 0
        if self._cursor is not None:  # the pipeline keeps the copy with its micro-batch
            offset = ops.identity(ops.increment_mod_(self._cursor, 1, self._buffer.entries))
        self._storage = Storage(self._buffer, None, self._on_io_tiles, offset)
        self._storage.write(t)

    def take(self) -> Tensor:
        return self._storage.read()
