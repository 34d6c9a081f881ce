"""A Program loaded into the engine."""

from __future__ import annotations

import functools
import itertools
import os
from collections.abc import Sequence

import _popxl_engine
import numpy as np

from popxl import ops
from popxl._base import pages
from popxl._base.file_backing import LEAST_ON_DISK
from popxl._ir import Buffer
from popxl.backends.collectives import EXCHANGES, disagreement
from popxl.backends.cpu.addresses import could_provide
from popxl.backends.cpu.memory import PersistentMemory
from popxl.backends.cpu.plan import PlanWriter
from popxl.backends.cpu.undo_file import UndoStorage
from popxl.backends.cross_process import cross_process_collectives
from popxl.backends.host_calls import serve_host_call
from popxl.compiler import CompilationOptions, Function, Program
from popxl.compiler.location import CallStack
from popxl.compiler.program import functions_under
from popxl.compiler.target import Executable
from popxl.compiler.transfer_counts import check_transfers
from popxl.dtype_sets import numeric_dtype
from popxl.utils import Array


def _communicates_conditionally(program: Program) -> bool:
    """Whether a branch or a while loop communicates, so that a stream may run out or replicas may disagree."""
    kinds, communicating = {ops.host_load.kind, ops.host_store.kind, *EXCHANGES}, set[Function]()
    for function in program.functions:
        for instruction in function.body:
            if instruction.kind in kinds or not communicating.isdisjoint(instruction.callees):
                if len(instruction.callees) > 1 or instruction.kind.unbounded:
                    return True
                communicating.add(function)
    return False


class EngineExecutable(Executable):
    """Owns each replica's memory, and does the host's part when the engine suspends a run."""

    outlives_detach = True

    def __init__(self, program: Program, entry: Function, options: CompilationOptions) -> None:
        self._cross_process = cross_process_collectives(program)
        writer = PlanWriter(program, entry, options)
        addresses, (arena_slot, arena_bytes) = writer.addresses, writer.arena
        self._program, self._suspensions = program, writer.suspensions
        self._functions = functions_under(entry)  # as the plan numbers them
        self.spares_host_memory = options.enables("share_weights")
        temporaries = {arena_slot: arena_bytes, writer.scratch[0]: writer.scratch[1]}
        self._state_bytes, self._arena_bytes = addresses.state_bytes, sum(temporaries.values())
        replicas = range(program.replicas)
        try:
            self._memory = PersistentMemory(addresses, program.replicas)
            self._arenas = [{slot: pages.zeros((n,)) for slot, n in temporaries.items()} for _ in replicas]
            self._replies = [pages.zeros((writer.reply[1],)) for _ in replicas]
        except MemoryError:
            raise self._out_of_memory() from None
        # Variables may have a host copy in memory too. The undo log may take half of the memory that is left.
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // program.replicas
        spare = max(0, memory - 2 * addresses.state_bytes - self._arena_bytes) // 2
        capacity = min(spare, addresses.state_bytes + addresses.remote_bytes)
        writer.plan.set_undo(
            [addresses.state, addresses.remote],
            capacity=capacity,
            saves_all=self._cross_process is not None or _communicates_conditionally(program),
            awaits_confirmation=self._cross_process is not None,  # another instance may still fail
        )
        self._executor = _popxl_engine.Executor(writer.plan)
        self._undo = UndoStorage(self._executor)
        self._undo_is_large = self.spares_host_memory and capacity * program.replicas >= LEAST_ON_DISK
        self._memory.bind(self._executor)
        for replica, arenas in enumerate(self._arenas):
            for slot, array in {**addresses.shared, **arenas}.items():
                self._executor.bind(slot, replica, array)
            self._executor.bind(writer.reply[0], replica, self._replies[replica])
            self._executor.bind(
                writer.replica_index, replica, np.array([program.replica_indices[replica]], np.int32)
            )
        if self._state_bytes + self._arena_bytes >= pages.PIECE_BYTES:
            pages.trim_heap()  # of what making, tracing and compiling the model have freed

    def _out_of_memory(self) -> MemoryError:
        each = f" for each of {self._program.replicas} replicas" if self._program.replicas > 1 else ""
        return MemoryError(
            f"this machine cannot provide {self._state_bytes:,} bytes of variables and {self._arena_bytes:,} bytes "
            f"of temporaries{each}. popxl.estimate lists the largest tensors, and needs no such memory"
        )

    def attach(self) -> None:
        """Raise MemoryError unless all replicas fit. Loading touches no page, so any number can be profiled."""
        if not could_provide((self._state_bytes + self._arena_bytes) * self._program.replicas):
            raise self._out_of_memory()

    def write(self, buffer: Buffer, replica: int, start: int, data: Array) -> None:
        """Overwrite part of a persistent buffer."""
        self.write_shared(buffer, [replica], start, data)

    def write_shared(self, buffer: Buffer, replicas: Sequence[int], start: int, data: Array) -> None:
        """The replicas share one copy of what no run writes."""
        self._memory.write(
            buffer, replicas, start * data.itemsize, pages.as_bytes(np.ascontiguousarray(data))
        )

    def borrows(self, buffer: Buffer) -> bool:
        """It does for the variables that no run writes, and for the entries of lent tables."""
        return self._memory.borrows(buffer)

    def lend(self, buffer: Buffer, replicas: Sequence[int], start: int, data: Array) -> None:
        """Have kernels read `data` itself."""
        self._memory.lend(buffer, replicas, start * data.itemsize, pages.as_bytes(data))

    def holds(self, buffer: Buffer, replica: int, start: int, data: Array) -> bool:
        """Whether kernels read `data` itself."""
        first = next(self._memory.parts(buffer, replica, start * data.itemsize, data.nbytes))
        return first.size == data.nbytes and first.ctypes.data == data.ctypes.data

    def forget_variables(self) -> None:
        """Give up the memory of the temporaries and of the undo log too."""
        self._undo.close()
        self._memory.forget_variables()
        for arena in (arena for arenas in self._arenas for arena in arenas.values()):
            pages.discard(arena)

    def read(self, buffer: Buffer, replica: int, start: int, out: Array) -> None:
        """Copy out part of a persistent buffer."""
        dense = out if out.flags.c_contiguous else np.empty_like(out, order="C")
        self._memory.read(buffer, replica, start * out.itemsize, pages.as_bytes(dense))
        if dense is not out:
            out[...] = dense

    def run(self, inputs: Sequence[Array], outputs: Sequence[Array], transfers: int) -> Sequence[int]:
        """Run once, and count the transfers on each stream."""
        if self._undo_is_large:
            self._undo.prepare_run()
        if self._cross_process is None:
            self._run_locally(inputs, outputs, transfers)
        else:
            with self._cross_process.running():
                self._run_locally(inputs, outputs, transfers)
            self._executor.confirm()
        return self._executor.transfer_counts()

    def recover(self) -> int | None:
        """Put back what the engine's undo log saved."""
        return self._executor.recover()

    def _run_locally(self, inputs: Sequence[Array], outputs: Sequence[Array], transfers: int) -> None:
        finished = self._executor.run(inputs, outputs, transfers, self.defers_interrupts)
        while not finished:
            counts = self._executor.transfer_counts()
            if counts and max(counts) > transfers:
                check_transfers((*self._program.inputs, *self._program.outputs), counts, transfers)
            self._serve_suspended()
            finished = self._executor.resume()

    def _serve_suspended(self) -> None:
        suspended = self._executor.suspensions()
        if not suspended:
            tags = self._executor.pending_exchanges()
            waiting = [None if tag is None else self._suspensions[tag] for tag in tags]
            if self._cross_process is None:
                raise disagreement(waiting, self._program.replica_indices.start)
            for replica in self._cross_process.complete(waiting, self._executor.exchange_memory):
                self._executor.pass_exchange(replica)
        for replica, tag, contents in suspended:
            instruction = self._suspensions[tag]
            views = zip(instruction.named["ts"], contents, strict=True)
            arrays = [
                np.frombuffer(data, numeric_dtype(view.dtype)).reshape(view.shape) for view, data in views
            ]
            stack = functools.partial(self._call_stack, replica)
            if reply := serve_host_call(instruction, self._program.replica_indices[replica], arrays, stack):
                data = np.frombuffer(reply, np.uint8)[: self._replies[replica].size]  # it may end in padding
                self._replies[replica][: data.size] = data

    def _call_stack(self, replica: int) -> CallStack:
        frames = self._executor.call_stack(replica)
        for (function, following, _), (_, _, remaining) in itertools.pairwise(frames):
            call = self._functions[function].body[following - 1]
            yield call, call.most_trips - remaining
