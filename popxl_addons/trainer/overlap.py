"""Host transfers on the IO tiles, which run while the compute tiles work on another micro-batch."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import popxl
from popxl import DeviceToHostStream, HostToDeviceStream, Tensor, editing, ops
from popxl.ops.var_updates import copy_var_update_
from popxl_addons.transforms.repeat_graph import only_if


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
                with only_if(ops.cast(self._index, popxl.bool), "store_previous"):
                    self.finish()
                following = ops.increment_mod_(self._index, 1, self._count)
                with only_if(ops.cast(following, popxl.bool), "load_next"):
                    self._load()
        yield current
        for output, t in self._produced.items():
            with popxl.ipu(t.ipu):
                moved = ops.io_tile_copy(t)
            with editing.beside(moved):
                copy_var_update_(self._previous[output], moved)

    def finish(self) -> None:
        """Store the outputs that wait."""
        for stream, t in self._previous.items():
            with editing.beside(t):
                ops.host_store(stream, t)

    def _load(self) -> None:
        for stream, t in self._next.items():
            with editing.beside(t):
                copy_var_update_(t, ops.host_load(stream))

    @contextmanager
    def _on_io_tiles(self, ipu: int) -> Iterator[None]:
        with popxl.ipu(ipu), popxl.io_tiles():
            if self._index is None:
                self._index = ops.init((), popxl.uint32, "micro_batch_index")
            yield
