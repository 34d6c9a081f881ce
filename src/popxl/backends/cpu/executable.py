"""A Program loaded into the engine."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from popxl import _engine
from popxl.backends.cpu.addresses import aligned_zeros
from popxl.backends.cpu.plan import PlanWriter
from popxl.compiler import CompilationOptions, Function, Program
from popxl.compiler.target import Executable
from popxl.dtype_sets import numeric_dtype
from popxl.storage.view import Buffer
from popxl.utils import Array


class EngineExecutable(Executable):
    """Owns each replica's memory, and serves the engine when it hands control back."""

    def __init__(self, program: Program, entry: Function, options: CompilationOptions) -> None:
        writer = PlanWriter(program, entry, options)
        addresses, (arena_slot, arena_bytes) = writer.addresses, writer.arena
        self._executor = _engine.Executor(writer.plan)
        self._pauses = writer.pauses
        self._offsets = {
            buffer: at for buffer, (slot, at) in addresses.places.items() if slot == addresses.state
        }
        try:
            self._states = [aligned_zeros(addresses.state_bytes) for _ in range(program.replicas)]
            arenas = [aligned_zeros(arena_bytes) for _ in range(program.replicas)]
        except MemoryError:
            raise MemoryError(
                f"this machine cannot provide {addresses.state_bytes:,} bytes of variables and {arena_bytes:,} bytes "
                f"of temporaries for each of {program.replicas} replicas"
            ) from None
        for replica, (state, arena) in enumerate(zip(self._states, arenas, strict=True)):
            for slot, array in {**addresses.shared, addresses.state: state, arena_slot: arena}.items():
                self._executor.bind(slot, replica, array)

    def _memory(self, buffer: Buffer, replica: int, start: int, like: Array) -> Array:
        first = self._offsets[buffer] + start * like.itemsize
        return self._states[replica][first : first + like.nbytes].view(like.dtype)

    def write(self, buffer: Buffer, replica: int, start: int, data: Array) -> None:
        """Overwrite part of a persistent buffer."""
        self._memory(buffer, replica, start, data)[...] = data

    def read(self, buffer: Buffer, replica: int, start: int, out: Array) -> None:
        """Copy out part of a persistent buffer."""
        out[...] = self._memory(buffer, replica, start, out)

    def run(self, inputs: Sequence[Array], outputs: Sequence[Array], transfers: int) -> Sequence[int]:
        """Run once, and count the transfers on each stream."""
        finished = self._executor.run(inputs, outputs, transfers)
        while not finished:
            self._serve()
            finished = self._executor.resume()
        return self._executor.transfer_counts()

    def _serve(self) -> None:
        for replica, tag, contents in self._executor.suspensions():
            instruction = self._pauses[tag]
            views = zip(instruction.named["ts"], contents, strict=True)
            arrays = [
                np.frombuffer(data, numeric_dtype(view.dtype)).reshape(view.shape) for view, data in views
            ]
            instruction.attributes["handler"](replica, *arrays)
