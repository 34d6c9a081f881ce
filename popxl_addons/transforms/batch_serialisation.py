"""Runs a graph on one micro-batch at a time, with its inputs and outputs in streams and remote buffers."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import popxl
from popxl import DeviceToHostStream, HostToDeviceStream, RemoteBuffer, ReplicaGrouping, Tensor, editing, ops
from popxl.extending import as_int
from popxl.transforms import ExpectedConnectionType
from popxl_addons._shared import io_tiles_if, place_of
from popxl_addons.graph import GraphWithNamedArgs, wrapped
from popxl_addons.named_tensors import NamedTensors
from popxl_addons.transforms._building import input_like, loop

__all__ = [
    "BatchSerialResult",
    "RemoteHandle",
    "batch_serial_buffer",
    "batch_serialise",
    "batch_serialise_fwd_and_grad",
]

Handles = Mapping[Tensor, Any]


class RemoteHandle(NamedTuple):
    """Where a tensor's value for each step is, in a buffer that is a table with a column per step.

    Attributes:
        buffer: The table.
        row_offset: What is added to the row that the graph is called with. None means row 0 whatever that is, and
            a function maps it to the row to use.
        shard_group: The replicas that each hold a slice of the tensor, if it is sharded.
    """

    buffer: RemoteBuffer
    row_offset: int | Callable[[Tensor], Tensor] | None = 0
    shard_group: ReplicaGrouping | None = None

    @property
    def is_sharded(self) -> bool:
        """Whether each replica holds only a slice."""
        return self.shard_group is not None and self.shard_group.group_size > 1


@dataclass
class BatchSerialResult:
    """A serialised graph, and where it leaves each stored tensor of the original graph."""

    graph: GraphWithNamedArgs
    stored_buffers: dict[Tensor, RemoteHandle]


def batch_serial_buffer(
    t: Tensor | popxl.TensorSpec, steps: int = 1, rows: int = 1, shard_group: ReplicaGrouping | None = None
) -> RemoteBuffer:
    """A buffer with `steps * rows` entries like `t`, each sharded over `shard_group` if there is one."""
    shards, size = shard_group.group_size if shard_group else 1, math.prod(t.shape)
    if size % shards:
        raise ValueError(
            f"the {size} elements of a tensor of shape {t.shape} cannot be cut into {shards} shards"
        )
    buffer = popxl.remote_buffer((size // shards,) if shards > 1 else t.shape, t.dtype, steps * rows)
    buffer.meta_shape = t.shape if shards > 1 else t.meta_shape
    return buffer


def batch_serialise(
    graph: GraphWithNamedArgs,
    steps: int,
    load_handles: Handles,
    store_streams: Mapping[Tensor, DeviceToHostStream],
    store_buffers: Handles,
    seed_input: Tensor | None = None,
    rows: int = 1,
    io_mode: str = "io",
) -> BatchSerialResult:
    """A graph with no outputs that loads, calls `graph` and stores, `steps` times.

    Its inputs are the int32 row of the buffers to use, a seed if there is a `seed_input`, and then the inputs
    that are not loaded, which keep their names. The dictionaries may also hold tensors of other graphs.

    Args:
        graph: The work of one step.
        steps: The number of micro-batches.
        load_handles: For an input, its host stream, or a `RemoteHandle` or `(buffer, row_offset)`.
        store_streams: For an input or output, a stream to send it to.
        store_buffers: For an input or output, a handle to store it at. Buffers grow as needed.
        seed_input: The input that gets a new seed at each step.
        rows: How many rows the graph will be called with, such as the number of layers.
        io_mode: Transfer on the "compute" tiles, on the "io" tiles, or there while the neighbouring steps
            compute ("io_overlapped"). It changes no value.
    """
    source = wrapped(graph)
    _check_settings(source.graph, steps, rows, io_mode)
    loads = {
        t: handle if isinstance(handle, HostToDeviceStream) else _remote_handle(t, handle)
        for t, handle in _own(load_handles, source.graph, "load_handles", outputs=False).items()
    }
    streams = _own(store_streams, source.graph, "store_streams")
    stored: dict[Tensor, RemoteHandle] = {}
    for t, handle in _own(store_buffers, source.graph, "store_buffers").items():
        loaded = loads.get(t)
        if isinstance(loaded, RemoteHandle):
            stored[t] = loaded
        elif isinstance(handle, ReplicaGrouping):
            stored[t] = _new_handle(t, steps, rows, handle)
        else:
            stored[t] = _remote_handle(t, handle)
    for name, t in source.args.to_dict().items():
        if t in loads or t is seed_input:
            raise KeyError(f"{name} is a named argument, so it cannot also be loaded or be the seed")
    if seed_input is not None and (seed_input not in set(source.graph.inputs) or seed_input in loads):
        raise ValueError(f"seed_input must be an input of {source.graph.name} that has no load handle")
    for t, stream in (*loads.items(), *streams.items()):
        if not isinstance(stream, HostToDeviceStream | DeviceToHostStream | RemoteHandle):
            raise TypeError(f"the entry of {t.name} in store_streams must be a stream, not {stream!r}")
        if not isinstance(stream, RemoteHandle) and (stream.shape, stream.dtype) != (t.shape, t.dtype):
            raise ValueError(f"{t.name} is {t.spec}, but its stream is {stream}")
    for handle in (*loads.values(), *stored.values()):
        if isinstance(handle, RemoteHandle):
            offset = handle.row_offset
            used = 1 if offset is None else rows if callable(offset) else as_int(offset, "row_offset") + rows
            handle.buffer.entries = max(handle.buffer.entries, used * steps)
    stores = {t: handle for t, handle in stored.items() if handle is not loads.get(t)}
    serial, passed = _SerialLoop(source.graph, steps, loads, streams, stores, seed_input, io_mode).build()
    return BatchSerialResult(GraphWithNamedArgs(serial, source.args.remap(passed)), stored)


def batch_serialise_fwd_and_grad(
    forward_graph: GraphWithNamedArgs,
    gradient_graph: GraphWithNamedArgs,
    named_inputs_for_grad_graph: NamedTensors,
    steps: int,
    load_handles: Handles,
    store_streams: Mapping[Tensor, DeviceToHostStream],
    store_buffers: Handles,
    seed_input: Tensor | None = None,
    rows: int = 1,
    io_mode: str = "io",
) -> tuple[BatchSerialResult, BatchSerialResult]:
    """`batch_serialise` a graph and its gradient graph, and pass the activations from one to the other.

    A forward tensor in `named_inputs_for_grad_graph` (normally `forward_graph.args`) becomes a named argument of
    the gradient result. Any other that the gradient needs is read back from its buffer, and gets a new one if it
    has none. A `ReplicaGrouping` as its entry in `store_buffers` shards the new one. Each provided gradient needs
    a load handle.
    """
    info, forward = gradient_graph.grad_graph_info, wrapped(forward_graph)
    if info.forward_graph is not forward.graph:
        raise ValueError(f"{gradient_graph.graph.name} is not a gradient graph of {forward.graph.name}")
    _check_settings(forward.graph, steps, rows, io_mode)
    names = {t: name for name, t in named_inputs_for_grad_graph.to_dict().items()}
    named, loads = gradient_graph.args.to_dict(), dict(load_handles)
    stores = {
        t: handle
        for t, handle in store_buffers.items()
        if not (isinstance(handle, ReplicaGrouping) and t in forward.graph)
    }
    for inner, connection in zip(gradient_graph.graph.inputs, info.expected_inputs, strict=False):
        t = connection.fwd_tensor
        if inner in load_handles:
            continue
        if connection.connection_type is ExpectedConnectionType.FwdGrad:
            raise ValueError(
                f"the gradient graph's input {inner.name}, the gradient of {t.name}, needs a load handle"
            )
        if t in names:
            if named.setdefault(names[t], inner) is not inner:
                raise ValueError(
                    f"the forward graph and the gradient graph both have an argument {names[t]!r}"
                )
        elif t in loads and not isinstance(loads[t], HostToDeviceStream):
            loads[inner] = stores[t] = loads[t]
        else:
            if t not in stores:
                stores[t] = _new_handle(t, steps, rows, store_buffers.get(t))
            loads[inner] = stores[t]
    backward = GraphWithNamedArgs(gradient_graph.graph, NamedTensors.from_dict(named))
    return (
        batch_serialise(forward, steps, loads, store_streams, stores, seed_input, rows, io_mode),
        batch_serialise(backward, steps, loads, store_streams, stores, None, rows, io_mode),
    )


def _check_settings(graph: popxl.Graph, steps: int, rows: int, io_mode: str) -> None:
    if io_mode not in ("compute", "io", "io_overlapped"):
        raise ValueError(f'io_mode must be "compute", "io" or "io_overlapped", not {io_mode!r}')
    if as_int(steps, "steps") < 1 or as_int(rows, "rows") < 1:
        raise ValueError(f"steps and rows must be at least 1, but are {steps} and {rows}")
    if io_mode != "compute" and not graph.ir.options.numIOTiles:
        raise ValueError(
            f'io_mode="{io_mode}" needs IO tiles: set ir.options.numIOTiles, or pass io_mode="compute"'
        )


def _own(entries: Handles, graph: popxl.Graph, what: str, outputs: bool = True) -> dict[Tensor, Any]:
    """The entries for the graph's tensors, which must be inputs or, if `outputs`, may be outputs."""
    allowed = {*graph.inputs, *(graph.outputs if outputs else ())}
    own = {t: entry for t, entry in entries.items() if t in graph}
    for t in own:
        if t not in allowed:
            role = "an input or output" if outputs else "an input"
            raise ValueError(f"{what} lists {t.name}, which is not {role} of {graph.name}")
    return own


def _new_handle(t: Tensor, steps: int, rows: int, shard_group: ReplicaGrouping | None) -> RemoteHandle:
    with t.graph:
        return RemoteHandle(batch_serial_buffer(t, steps, rows, shard_group), 0, shard_group)


def _remote_handle(t: Tensor, given: Any) -> RemoteHandle:
    fields = given if isinstance(given, tuple | list) else (given,)
    if not 1 <= len(fields) <= len(RemoteHandle._fields) or not isinstance(fields[0], RemoteBuffer):
        raise TypeError(
            f"the handle of {t.name} must be a RemoteHandle or (buffer, row_offset), not {given!r}"
        )
    handle = RemoteHandle(*fields)
    buffer = handle.buffer
    shards = handle.shard_group.group_size if handle.shard_group else 1
    entry = (-(-t.nelms // shards),) if handle.is_sharded else t.shape
    if (buffer.tensor_shape, buffer.tensor_dtype) != (entry, t.dtype):
        raise ValueError(
            f"{t.name} ({t.spec}) in {shards} shard(s) does not fit {buffer}. Give batch_serial_buffer and the "
            "RemoteHandle the same shard_group"
        )
    return handle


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


class _SerialLoop:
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
                with editing.for_micro_batch(0):
                    with self._exchange(row, state.step, loading=0) as entries:
                        loaded = self._load(entries)
                    state = self._step(state._replace(ahead=self._arrive(loaded)), row, passed, 0)

            def body(carried: list[Tensor], inner: dict[Tensor, Tensor]) -> list[Tensor]:
                arguments = {t: inner[outer] for t, outer in passed.items()}
                return self._step(
                    state.holding(carried), inner[row], arguments, int(self._overlaps), True
                ).flat()

            count, written = self._steps - 2 * self._overlaps, set(serial.by_ref_inputs)
            last = loop(f"{serial.name}_step", count, state.flat(), [row, *passed.values()], written, body)
            if self._overlaps:
                state = self._step(state.holding(last), row, passed, self._steps - 1)
                with (
                    editing.for_micro_batch(self._steps - 1),
                    self._exchange(row, state.step, storing=-1) as entries,
                ):
                    self._store(entries, state.behind)
        return serial, passed

    def _step(
        self, state: _State, row: Tensor, passed: dict[Tensor, Tensor], number: int, in_loop: bool = False
    ) -> _State:
        if not self._overlaps:
            with editing.for_micro_batch(number, in_loop):
                with self._exchange(row, state.step, loading=0) as entries:
                    loaded = self._load(entries)
                seed, results = self._compute(state.seed, self._arrive(loaded), passed)
                with self._exchange(row, state.step, storing=0) as entries:
                    self._store(entries, results)
            return _State(state.step + 1, seed, [], [])
        is_last = number == self._steps - 1
        loading, storing = None if is_last else 1, -1 if state.behind else None
        with self._exchange(row, state.step, loading, storing) as entries:
            with editing.for_micro_batch(number - 1, in_loop):
                self._store(entries, state.behind)
            with editing.for_micro_batch(number + 1, in_loop):
                loaded = [] if is_last else self._load(entries)
        with editing.for_micro_batch(number, in_loop):
            seed, results = self._compute(state.seed, state.ahead, passed)
        with editing.for_micro_batch(number + 1, in_loop):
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
