"""Runs a graph on one micro-batch at a time, with its inputs and outputs in streams and remote buffers."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import popxl
from popxl import DeviceToHostStream, HostToDeviceStream, RemoteBuffer, ReplicaGrouping, Tensor
from popxl.extending import as_int
from popxl.transforms import ExpectedConnectionType
from popxl_addons.graph import GraphWithNamedArgs, wrapped
from popxl_addons.named_tensors import NamedTensors
from popxl_addons.transforms._serial_loop import SerialLoop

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
    inputs = set(source.graph.inputs)
    visible = inputs.union(source.graph.outputs)
    loads = {
        t: handle if isinstance(handle, HostToDeviceStream) else _remote_handle(t, handle)
        for t, handle in _own(load_handles, source.graph, inputs, "load_handles", "an input").items()
    }
    streams = _own(store_streams, source.graph, visible, "store_streams", "an input or output")
    stored: dict[Tensor, RemoteHandle] = {}
    for t, handle in _own(
        store_buffers, source.graph, visible, "store_buffers", "an input or output"
    ).items():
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
    if seed_input is not None and (seed_input not in inputs or seed_input in loads):
        raise ValueError(f"seed_input must be an input of {source.graph.name} that has no load handle")
    for t, stream in (*loads.items(), *streams.items()):
        if not isinstance(stream, RemoteHandle):
            _check_stream(t, stream)
    for handle in (*loads.values(), *stored.values()):
        if isinstance(handle, RemoteHandle):
            _grow(handle, steps, rows)
    stores = {t: handle for t, handle in stored.items() if handle is not loads.get(t)}
    serial, passed = SerialLoop(source.graph, steps, loads, streams, stores, seed_input, io_mode).build()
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


def _own(
    entries: Handles, graph: popxl.Graph, allowed: set[Tensor], what: str, role: str
) -> dict[Tensor, Any]:
    own = {t: entry for t, entry in entries.items() if t in graph}
    for t in own:
        if t not in allowed:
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


def _check_stream(t: Tensor, stream: Any) -> None:
    if not isinstance(stream, HostToDeviceStream | DeviceToHostStream):
        raise TypeError(f"the entry of {t.name} in store_streams must be a stream, not {stream!r}")
    if (stream.shape, stream.dtype) != (t.shape, t.dtype):
        raise ValueError(f"{t.name} is {t.spec}, but its stream is {stream}")


def _grow(handle: RemoteHandle, steps: int, rows: int) -> None:
    offset = handle.row_offset
    used = 1 if offset is None else rows if callable(offset) else as_int(offset, "row_offset") + rows
    handle.buffer.entries = max(handle.buffer.entries, used * steps)
