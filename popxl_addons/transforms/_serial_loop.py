"""The loop that batch serialisation builds."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, NamedTuple

import popxl
from popxl import DeviceToHostStream, HostToDeviceStream, Tensor, ops
from popxl_addons._shared import io_tiles_if, place_of
from popxl_addons.transforms._building import input_like, loop

if TYPE_CHECKING:
    from popxl_addons.transforms.batch_serialisation import RemoteHandle


class _State(NamedTuple):
    """What passes from one step to the next."""

    step: Tensor
    seed: list[Tensor]  # one or none
    ahead: list[Tensor]  # with overlap, the inputs of the step that is about to compute
    behind: list[Tensor]  # and the results of the one before, which are not yet stored

    def flat(self) -> list[Tensor]:
        return [self.step, *self.seed, *self.ahead, *self.behind]

    def holding(self, flat: list[Tensor]) -> _State:
        items = iter(flat)
        return _State(next(items), *([next(items) for _ in part] for part in self[1:]))


class SerialLoop:
    """Builds the loads, call and stores of each step. The arguments are checked already."""

    def __init__(
        self,
        graph: popxl.Graph,
        steps: int,
        loads: Mapping[Tensor, HostToDeviceStream | RemoteHandle],
        streams: Mapping[Tensor, DeviceToHostStream],
        buffers: Mapping[Tensor, RemoteHandle],
        seed_input: Tensor | None,
        io_mode: str,
    ) -> None:
        self._graph, self._steps, self._seed_input = graph, steps, seed_input
        self._loads = [(t, loads[t]) for t in graph.inputs if t in loads]
        self._stores: list[tuple[Tensor, DeviceToHostStream | RemoteHandle]] = [
            *streams.items(),
            *buffers.items(),
        ]
        self._passed = [t for t in graph.inputs if t not in loads and t is not seed_input]
        self._overlaps = io_mode == "io_overlapped" and steps > 1
        self._tiles = "compute" if io_mode == "compute" else "io"
        self._ipu = next((op.ipu for op in graph.ops), popxl.extending.open_blocks().ipu)
        # Asked before the graph gains a site whose arguments have no place yet.
        with popxl.ipu(self._ipu):
            self._places = {t: place_of(t) for t in (*graph.inputs, *graph.outputs)}

    def build(self) -> tuple[popxl.Graph, dict[Tensor, Tensor]]:
        """The new graph, and its input for each original input that is passed to every step."""
        serial = self._graph.ir.create_empty_graph(f"{self._graph.name}_serial")
        by_ref = self._graph.by_ref_inputs
        with serial, popxl.in_sequence(), popxl.ipu(self._ipu):
            row = popxl.graph_input((), popxl.int32, "row")
            seed = [] if self._seed_input is None else [input_like(self._seed_input)]
            referenced = set(by_ref)
            passed = {t: input_like(t, t in referenced) for t in self._passed}
            state = _State(popxl.constant(0, popxl.int32), seed, [], [])
            if self._overlaps:
                with self._exchange(row, state.step, loading=0) as entries:
                    loaded = self._load(entries)
                state = self._step(state._replace(ahead=self._arrive(loaded)), row, passed)

            def body(carried: list[Tensor], inner: dict[Tensor, Tensor]) -> list[Tensor]:
                arguments = {t: inner[outer] for t, outer in passed.items()}
                return self._step(state.holding(carried), inner[row], arguments).flat()

            count, written = self._steps - 2 * self._overlaps, set(serial.by_ref_inputs)
            last = loop(f"{serial.name}_step", count, state.flat(), [row, *passed.values()], written, body)
            if self._overlaps:
                state = self._step(state.holding(last), row, passed, is_last=True)
                with self._exchange(row, state.step, storing=-1) as entries:
                    self._store(entries, state.behind)
        return serial, passed

    def _step(
        self, state: _State, row: Tensor, passed: dict[Tensor, Tensor], is_last: bool = False
    ) -> _State:
        if not self._overlaps:
            with self._exchange(row, state.step, loading=0) as entries:
                loaded = self._load(entries)
            seed, results = self._compute(state.seed, self._arrive(loaded), passed)
            with self._exchange(row, state.step, storing=0) as entries:
                self._store(entries, results)
            return _State(state.step + 1, seed, [], [])
        loading, storing = None if is_last else 1, -1 if state.behind else None
        with self._exchange(row, state.step, loading, storing) as entries:
            self._store(entries, state.behind)
            loaded = [] if is_last else self._load(entries)
        seed, results = self._compute(state.seed, state.ahead, passed)
        return _State(state.step + 1, seed, self._arrive(loaded), results)

    @contextmanager
    def _exchange(
        self, row: Tensor, step: Tensor, loading: int | None = None, storing: int | None = None
    ) -> Iterator[dict[tuple[bool, object], Tensor]]:
        """One merged exchange, that loads and stores for steps at these distances from `step`.

        Yields the buffer entries by direction (True to store) and row offset, worked out before it begins.
        """
        entries: dict[tuple[bool, object], Tensor] = {}
        for stores, distance, transfers in ((False, loading, self._loads), (True, storing, self._stores)):
            offsets = dict.fromkeys(handle.row_offset for _, handle in transfers if isinstance(handle, tuple))
            if distance is None or not offsets:
                continue
            column = step + distance if distance else step
            for offset in offsets:
                if offset is None:
                    entries[stores, offset] = column
                else:
                    own_row = offset(row) if callable(offset) else row + offset if offset else row
                    entries[stores, offset] = (
                        ops.utils.cast_if_needed(own_row, popxl.int32) * self._steps + column
                    )
        # Transfers on one stream or buffer must keep their order, which an unordered exchange would not promise.
        active = (*(() if loading is None else self._loads), *(() if storing is None else self._stores))
        channels = [getattr(handle, "buffer", handle) for _, handle in active]
        with popxl.merge_exchange(), popxl.in_sequence(len(set(channels)) < len(channels)):
            yield entries

    @contextmanager
    def _at(self, t: Tensor, tiles: str) -> Iterator[None]:
        with popxl.ipu(self._places[t][0]), io_tiles_if(tiles == "io"):
            yield

    def _load(self, entries: dict[tuple[bool, object], Tensor]) -> list[Tensor]:
        loaded = []
        for t, handle in self._loads:
            with self._at(t, self._tiles):
                if isinstance(handle, tuple):
                    loaded.append(ops.remote_load(handle.buffer, entries[False, handle.row_offset], t.name))
                else:
                    loaded.append(ops.host_load(handle, t.name))
        return loaded

    def _arrive(self, loaded: list[Tensor]) -> list[Tensor]:
        """Bring loaded tensors to where the graph wants them, whole."""
        arrived = []
        for (t, handle), value in zip(self._loads, loaded, strict=False):
            with self._at(t, self._places[t][1]):
                if self._tiles != self._places[t][1]:
                    value = ops.io_tile_copy(value)
                if isinstance(handle, tuple) and handle.is_sharded:
                    whole = ops.collectives.replicated_all_gather(value, group=handle.shard_group)
                    value = whole if whole.shape == t.shape else whole.flatten_()[: t.nelms].reshape_(t.shape)
            arrived.append(value)
        return arrived

    def _compute(
        self, seed: list[Tensor], arrived: list[Tensor], passed: dict[Tensor, Tensor]
    ) -> tuple[list[Tensor], list[Tensor]]:
        """Call the graph. Returns the seed to carry, and a tensor that is ready for each store."""
        arguments = passed | {t: value for (t, _), value in zip(self._loads, arrived, strict=True)}
        if self._seed_input is not None:
            with self._at(self._seed_input, "compute"):
                arguments[self._seed_input], *seed = ops.split_random_seed(seed[0])
        values = dict(zip(self._graph.outputs, ops.call(self._graph, inputs_dict=arguments), strict=True))
        results = []
        for t, handle in self._stores:
            value = arguments.get(t, values.get(t))
            assert value is not None
            if isinstance(handle, tuple) and handle.is_sharded:
                with self._at(t, self._places[t][1]):
                    value = ops.collectives.replica_sharded_slice(value, handle.shard_group)
            if self._tiles != self._places[t][1]:
                with self._at(t, self._tiles):
                    value = ops.io_tile_copy(value)
            results.append(value)
        return seed, results

    def _store(self, entries: dict[tuple[bool, object], Tensor], results: list[Tensor]) -> None:
        for (t, handle), value in zip(self._stores, results, strict=False):
            with self._at(t, self._tiles):
                if isinstance(handle, tuple):
                    ops.remote_store(handle.buffer, entries[True, handle.row_offset], value)
                else:
                    ops.host_store(handle, value)
