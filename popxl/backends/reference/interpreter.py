"""Runs a Program on NumPy arrays."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import nullcontext

import numpy as np
from numpy.lib.stride_tricks import as_strided

from popxl import ops
from popxl._ir import Buffer, Constant, Stream, View
from popxl.backends.collectives import EXCHANGES, disagreement, local_groups, rendezvous_of
from popxl.backends.cross_process import CrossProcessCollectives, cross_process_collectives
from popxl.backends.host_calls import serve_host_call
from popxl.backends.reference.primitives import PRIMITIVES
from popxl.compiler import Function, Instruction, Program
from popxl.compiler.target import Executable
from popxl.compiler.transfer_counts import check_transfers
from popxl.dtype_sets import numeric_dtype
from popxl.ops.collectives.primitives import all_gather_rows
from popxl.ops.transfers import call_host, host_reply
from popxl.utils import Array

Frame = dict[Buffer, Array]  # a flat array per parameter and temporary
Transfer = tuple[Instruction, list[Array]]


class _Replica:
    """One replica's persistent buffers, and its progress through a run."""

    def __init__(self) -> None:
        self.state: Frame = {}
        self.transfers = Counter[Stream]()
        self.stack: list[tuple[Instruction, int]] = []  # the calls under way, with their iterations

    def memory(self, buffer: Buffer, frame: Frame) -> Array:
        dtype = numeric_dtype(buffer.dtype)
        if isinstance(buffer.tensor, Constant) and buffer.role == "constant":
            return buffer.tensor.data.reshape(-1).view(dtype)
        storage = frame if buffer.role in ("temporary", "parameter") else self.state
        if buffer not in storage:
            storage[buffer] = np.zeros(buffer.size, dtype)
        return storage[buffer]

    def array(self, view: View, frame: Frame) -> Array:
        memory = self.memory(view.buffer, frame)
        raw = memory.view(f"V{memory.itemsize}")[view.offset :]  # as_strided cannot describe ml_dtypes
        byte_strides = [stride * memory.itemsize for stride in view.strides]
        return as_strided(raw, view.shape, byte_strides).view(memory.dtype)

    def run(self, function: Function, frame: Frame) -> Iterator[Transfer]:
        """Compute, and yield each transfer with its operands for the interpreter to carry out."""
        for instruction in function.body:
            arrays = [self.array(view, frame) for view in instruction.operands]
            if instruction.callees:
                calls = instruction.calls()
                callee, arguments = calls[1] if len(calls) == 2 and not arrays[0] else calls[0]
                flat = [self.array(view, frame).reshape(-1) for view in arguments]
                for iteration in range(instruction.most_trips):
                    if instruction.kind.unbounded and not arrays[0]:
                        break
                    self.stack.append((instruction, iteration))
                    yield from self.run(callee, dict(zip(callee.parameters, flat, strict=True)))
                    self.stack.pop()
            elif instruction.kind in PRIMITIVES:
                _compute(instruction, arrays)
            elif dict(zip(instruction.names, arrays, strict=False)).get("when", True):
                yield instruction, arrays


def _compute(instruction: Instruction, arrays: list[Array]) -> None:
    operands, results = arrays[: len(instruction.names)], arrays[len(instruction.names) :]
    named = instruction.kind.group(instruction.names, operands)
    with np.errstate(all="ignore"):
        value = PRIMITIVES[instruction.kind](
            {**instruction.attributes, **named, "operands": operands, "result": arrays[-1]}
        )
        if results:
            results[0][...] = value


def _complete_across_processes(
    collectives: CrossProcessCollectives, stuck: list[Instruction | None], waiting: dict[int, Transfer]
) -> None:
    """Serve and release the replicas whose groups reach into other processes, through contiguous copies."""
    memory = {
        index: (source.flatten().view(np.uint8), target.flatten().view(np.uint8))
        for index, (_, (source, target)) in waiting.items()
    }
    for index in collectives.complete(stuck, memory.__getitem__):
        _, (_, target) = waiting.pop(index)
        target[...] = memory[index][1].view(target.dtype).reshape(target.shape)


class Interpreter(Executable):
    """Advances the replicas in turn, each to its next exchange or call to the host."""

    TRANSFERS = EXCHANGES | {
        op.kind for op in (ops.host_load, ops.host_store, call_host, host_reply, ops.replication_index)
    }
    outlives_detach = True

    def __init__(self, program: Program) -> None:
        self._program, self._cross_process = program, cross_process_collectives(program)
        self._replicas = [_Replica() for _ in range(program.replicas)]
        self._replies = [b""] * program.replicas
        self._finished_runs = 0
        self._before_run: list[Frame] = []  # while a run is open, each replica's state as the run found it

    def write(self, buffer: Buffer, replica: int, start: int, data: Array) -> None:
        """Overwrite part of a persistent buffer."""
        self._replicas[replica].memory(buffer, {}).view(data.dtype)[start : start + data.size] = data

    def read(self, buffer: Buffer, replica: int, start: int, out: Array) -> None:
        """Copy out part of a persistent buffer."""
        out[...] = self._replicas[replica].memory(buffer, {}).view(out.dtype)[start : start + out.size]

    def run(self, inputs: Sequence[Array], outputs: Sequence[Array], transfers: int) -> Sequence[int]:
        """Run once, and count the transfers on each stream."""
        streams: tuple[Stream, ...] = (*self._program.inputs, *self._program.outputs)
        slots = {
            stream: array.view(numeric_dtype(stream.dtype)).reshape(
                transfers, len(self._replicas), *stream.shape
            )
            for stream, array in zip(streams, (*inputs, *outputs), strict=True)
        }
        written = {view.buffer for instruction in self._program.main.body for view in instruction.written}
        with self._cross_process.running() if self._cross_process else nullcontext():
            self._before_run = [
                {buffer: data.copy() if buffer in written else data for buffer, data in replica.state.items()}
                for replica in self._replicas
            ]
            self._run_replicas(slots)
        self._before_run, self._finished_runs = [], self._finished_runs + 1
        return [max(replica.transfers[stream] for replica in self._replicas) for stream in streams]

    def recover(self) -> int:
        """Go back to the state from before the open run."""
        for replica, state in zip(self._replicas, self._before_run, strict=False):
            replica.state = state
        self._before_run = []
        return self._finished_runs

    def _run_replicas(self, slots: dict[Stream, Array]) -> None:
        running = {}
        for index, replica in enumerate(self._replicas):
            replica.transfers.clear()
            replica.stack.clear()
            running[index] = replica.run(self._program.main, {})
        waiting: dict[int, Transfer] = {}
        paused: dict[int, Transfer] = {}
        # The host is called only when no replica can go on, as in the engine, so both meet the same fault first.
        while running:
            for index in [index for index in running if index not in waiting and index not in paused]:
                for transfer in running[index]:
                    if transfer[0].kind in EXCHANGES or transfer[0].kind is call_host.kind:
                        (paused if transfer[0].kind is call_host.kind else waiting)[index] = transfer
                        break
                    self._transfer(index, *transfer, slots)
                else:
                    del running[index]
            if self._complete_exchanges(waiting):
                continue
            if waiting and not paused:
                self._complete_elsewhere(waiting)
            for index in sorted(paused):
                self._call_host(index, *paused.pop(index))

    def _complete_exchanges(self, waiting: dict[int, Transfer]) -> bool:
        """Serve and release each group whose members all wait at one exchange. Returns whether there was one."""
        waits_at = {index: rendezvous_of(exchange) for index, (exchange, _) in waiting.items()}
        for rendezvous, exchange in {waits_at[index]: waiting[index][0] for index in waits_at}.items():
            for group in local_groups(exchange, self._program):
                if all(waits_at.get(member) == rendezvous for member in group):
                    sources, targets = zip(*(waiting.pop(member)[1] for member in group), strict=True)
                    sent, gathers = np.stack(sources), exchange.kind is all_gather_rows.kind
                    for rank, target in enumerate(targets):
                        if senders := exchange.attributes.get("senders"):
                            target[...] = sent[senders[rank]]
                        else:
                            target[...] = sent.reshape(target.shape) if gathers else sent[:, rank]
        return len(waiting) < len(waits_at)

    def _complete_elsewhere(self, waiting: dict[int, Transfer]) -> None:
        stuck = [waiting[index][0] if index in waiting else None for index in range(len(self._replicas))]
        if self._cross_process is None:
            raise disagreement(stuck, self._program.replica_indices.start)
        _complete_across_processes(self._cross_process, stuck, waiting)

    def _call_host(self, index: int, instruction: Instruction, arrays: list[Array]) -> None:
        copies = (array.copy() for array in instruction.kind.group(instruction.names, arrays)["ts"])
        replica = self._program.replica_indices[index]
        if reply := serve_host_call(instruction, replica, copies, self._replicas[index].stack.copy):
            self._replies[index] = reply

    def _transfer(
        self, index: int, instruction: Instruction, arrays: list[Array], slots: dict[Stream, Array]
    ) -> None:
        if instruction.kind is ops.replication_index.kind:
            arrays[0][...] = self._program.replica_indices[index]
            return
        if instruction.kind is host_reply.kind:
            (target,), offset = arrays, instruction.attributes["offset"]
            target.flat[:] = np.frombuffer(self._replies[index], target.dtype, target.size, offset)
            return
        stream, counts = instruction.attributes["stream"], self._replicas[index].transfers
        counts[stream] += 1
        check_transfers([stream], [counts[stream]], len(slots[stream]))
        slot = slots[stream][counts[stream] - 1, index, ...]
        if instruction.kind is ops.host_load.kind:
            arrays[0][...] = slot
        else:
            slot[...] = arrays[0]
