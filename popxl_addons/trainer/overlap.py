"""Host transfers on the IO tiles, which run while the compute tiles work on another micro-batch."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

import popxl
from popxl import DeviceToHostStream, HostToDeviceStream, Tensor, editing, ops
from popxl.ops.var_updates import copy_var_update_
from popxl_addons.transforms._building import input_like


def _transfer(
    loads: Mapping[HostToDeviceStream, tuple[Tensor, int]],
    stores: Mapping[DeviceToHostStream, tuple[Tensor, int]],
) -> None:
    """One exchange between streams and tensors on the IO tiles. Each tensor comes with its IPU."""
    arrived = {}
    with popxl.transforms.merge_exchange(), popxl.in_sequence(False), popxl.io_tiles():
        for sink, (t, ipu) in stores.items():
            with popxl.ipu(ipu):
                ops.host_store(sink, t)
        for source, (t, ipu) in loads.items():
            with popxl.ipu(ipu):
                arrived[t] = ops.host_load(source)
    for t, value in arrived.items():
        with editing.beside(value):
            copy_var_update_(t, value)


class OverlappedTransfers:
    """During a micro-batch, loads the inputs of the next and stores the outputs of the one before.

    Streams are added ahead of the loops, and `finish` comes after them. Each is used `count` times, in order.

    Attributes:
        is_possible: Whether there are IO tiles, and another micro-batch to overlap with.
    """

    def __init__(self, count: int) -> None:
        self._count = count
        self.is_possible = count > 1 and bool(popxl.gir().options.numIOTiles)
        self._next: dict[HostToDeviceStream, Tensor] = {}
        self._previous: dict[DeviceToHostStream, Tensor] = {}
        self._produced: dict[DeviceToHostStream, Tensor] = {}
        self._index: Tensor | None = None

    def add_input(self, stream: HostToDeviceStream, ipu: int) -> None:
        """Load the first micro-batch's value."""
        with self._on_io_tiles(ipu):
            self._next[stream] = ops.host_load(stream)

    def add_output(self, stream: DeviceToHostStream, ipu: int) -> Callable[[Tensor], None]:
        """Returns what takes the place of `host_store`."""
        with self._on_io_tiles(ipu):
            self._previous[stream] = ops.init(stream.shape, stream.dtype, init_type="undef")
        return lambda t: self._produced.update({stream: ops.identity(t)})

    @contextmanager
    def micro_batch(self) -> Iterator[dict[HostToDeviceStream, Tensor]]:
        """A block for one micro-batch's ops, which yields its inputs.

        A copy between the tile sets waits for both, so all of them come before the transfers or after the block.
        """
        current = {}
        for stream, t in self._next.items():
            with popxl.ipu(t.ipu):
                current[stream] = ops.io_tile_copy(t)
        if self._index is not None:
            with editing.beside(self._index):
                self._exchange(self._index)
        yield current
        for output, t in self._produced.items():
            with popxl.ipu(t.ipu):
                moved = ops.io_tile_copy(t)
            with editing.beside(moved):
                copy_var_update_(self._previous[output], moved)

    def finish(self) -> None:
        """Store the outputs that wait."""
        _transfer({}, {stream: (t, t.ipu) for stream, t in self._previous.items()})

    def _exchange(self, index: Tensor) -> None:
        """The compute tiles go on once the last exchange has begun, so each micro-batch must have only one."""
        buffers = [*self._next.values(), *self._previous.values()]

        def branch(name: str, loads: bool, stores: bool) -> popxl.Graph:
            with index.ir.create_empty_graph(name) as graph, popxl.in_sequence():
                inner = {t: input_like(t, by_ref=True) for t in buffers}
                _transfer(
                    {stream: (inner[t], t.ipu) for stream, t in self._next.items() if loads},
                    {stream: (inner[t], t.ipu) for stream, t in self._previous.items() if stores},
                )
            return graph

        has_previous = ops.cast(index, popxl.bool)
        has_next = ops.cast(ops.increment_mod_(index, 1, self._count), popxl.bool)
        first, last = branch("load_next", True, False), branch("store_previous", False, True)
        with index.ir.create_empty_graph("first_or_last") as either:
            is_first, inner = input_like(has_next), [input_like(t, by_ref=True) for t in buffers]
            ops.conditional(is_first, first, last, inner, inner)
        both = branch("load_and_store", True, True)
        ops.conditional(ops.logical_and(has_previous, has_next), both, either, buffers, [has_next, *buffers])

    @contextmanager
    def _on_io_tiles(self, ipu: int) -> Iterator[None]:
        with popxl.ipu(ipu), popxl.io_tiles():
            if self._index is None:
                self._index = ops.init((), popxl.uint32, "micro_batch_index")
            yield
