"""Writes optimised functions out as the engine's plan."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import _popxl_engine

from popxl._ir import Buffer, OpKind, ReplicaGrouping, View
from popxl._ir.storage.view import row_major
from popxl._ir.tensor.spec import nbytes_of
from popxl.backends.collectives import EXCHANGES, local_groups, rendezvous_of
from popxl.backends.cpu.addresses import Addresses, Operand, element_alignment
from popxl.backends.cpu.kernel_call import MapCall
from popxl.backends.cpu.kernels import KERNELS
from popxl.backends.cpu.map_steps import as_map
from popxl.backends.cpu.pauses import between_pauses, pauses_of
from popxl.backends.cpu.read_only import packed_reads
from popxl.compiler import CompilationOptions, Function, Instruction, Program
from popxl.compiler.memory import ALIGNMENT, lifetimes, plan_arena
from popxl.compiler.program import READ, WRITE, functions_under
from popxl.compiler.remote_memory import LOAD_ENTRY, OWN_ENTRY
from popxl.compiler.transfer_hooks import REFILLED
from popxl.dtypes import uint8
from popxl.ops.collectives.primitives import replication_index
from popxl.ops.transfers import call_host, host_load, host_reply, host_store


class _Written(NamedTuple):
    number: int
    arena_bytes: int


class PlanWriter:
    """Builds the plan.

    Attributes:
        arena: The slot of the entry function's temporaries, and its size.
        scratch: The same for the temporaries that no replica needs while it waits, if there are several.
        suspensions: The instruction behind each tag with which the engine can suspend a run.
        replica_index: The slot of the int32 that holds each replica's global index.
        reply: The slot that holds the host's latest reply to each replica, and its size.
    """

    def __init__(self, program: Program, entry: Function, options: CompilationOptions) -> None:
        functions = functions_under(entry)
        self.plan = _popxl_engine.Plan(program.replicas)
        self.addresses = Addresses(self.plan, functions, program, options.enables("share_weights"))
        self.suspensions: list[Instruction] = []
        self.replica_index = self.plan.add_slot(4, 4, writable=False, external=True)
        replies = (i for function in functions for i in function.body if i.kind is host_reply.kind)
        reply_bytes = max((i.attributes["offset"] + i.operands[0].nbytes for i in replies), default=0)
        self.reply = self.plan.add_slot(reply_bytes, ALIGNMENT, writable=False, external=True), reply_bytes
        self._program, self._options = program, options
        self._groupings: dict[ReplicaGrouping, int] = {}
        self._rendezvous_tags: dict[Hashable, int] = {}
        self._streams: dict[Any, int] = {}
        self._written: dict[Function, _Written] = {}
        self._borrowed: set[Buffer] = set()
        self._packed = packed_reads(functions, program.replicas) if options.enables("keep_weights") else {}
        self._read_only: list[int] = []  # of the instruction that is being written
        self._stored = {
            i.attributes["remote_buffer"] for f in functions for i in f.body if i.kind is OWN_ENTRY
        }
        self._pauses = (
            pauses_of(functions) if program.replicas > 1 and options.enables("reuse_memory") else {}
        )
        self.scratch = self.plan.add_slot(0, ALIGNMENT, writable=True, external=True), 0
        for streams, add in ((program.inputs, self.plan.add_input), (program.outputs, self.plan.add_output)):
            self._streams.update((stream, add(nbytes_of(stream.spec))) for stream in streams)
        for function in functions:
            slot = self._write_function(function, is_entry=function is entry)
        self.arena = slot, self._written[entry].arena_bytes
        if self._pauses:
            self.plan.set_scratch(*self.scratch)

    def _write_function(self, function: Function, is_entry: bool) -> int:
        """Add a function, and return the slot of its arena."""
        body = [self._with_callee_arena(instruction) for instruction in function.body]
        parameters = [self._own_slot(buffer, mode != READ) for buffer, mode in function.parameters.items()]
        releases: dict[int, list[int]] = {}
        lives: dict[Buffer, list[int]] = {}
        for buffer, is_entry_load in _unwritten_loads(body, self._may_borrow):
            self._borrowed.add(buffer)
            slot = self._own_slot(buffer, writable=False)
            if is_entry_load:
                lives = lives or lifetimes(body)
                releases.setdefault(lives[buffer][1], []).append(slot)
        elsewhere = self._borrowed
        if self._pauses and (is_entry or self._pauses[function]):
            elsewhere = elsewhere | self._place_in_scratch(body, self._pauses[function])
        offsets, arena_bytes = plan_arena(body, self._options.enables("reuse_memory"), elsewhere)
        arena = self.plan.add_slot(arena_bytes, ALIGNMENT, writable=True, external=is_entry)
        self.addresses.places.update((buffer, (arena, offset)) for buffer, offset in offsets.items())
        number = self.plan.begin_function([] if is_entry else [*parameters, arena])
        self._written[function] = _Written(number, arena_bytes)
        for position, instruction in enumerate(body):
            self._read_only = self._packed.get((function, position), [])
            if instruction.callees:
                self._control_flow(instruction)
            else:
                TRANSFERS.get(instruction.kind, PlanWriter._kernel)(self, instruction)
            for slot in releases.get(position, ()):
                self.plan.entry_release(slot)
        return arena

    def _may_borrow(self, load: Instruction) -> bool:
        """Whether what an instruction loads stays as it is, where it is, for the rest of the run."""
        if load.kind is LOAD_ENTRY:
            return load.attributes["remote_buffer"] not in self._stored
        is_stream = load.kind is host_load.kind and REFILLED not in load.attributes
        return is_stream and self._options.enables("borrow_inputs")

    def _place_in_scratch(self, body: list[Instruction], pauses: list[int]) -> set[Buffer]:
        """Every function starts at the scratch's start, since a call to one that uses it is itself a pause."""
        chosen = between_pauses(body, pauses) - self._borrowed
        offsets, nbytes = plan_arena(body, elsewhere=lifetimes(body).keys() - chosen)
        slot, most = self.scratch
        self.scratch = slot, max(most, nbytes)
        self.addresses.places.update((buffer, (slot, offset)) for buffer, offset in offsets.items())
        return chosen

    def _own_slot(self, buffer: Buffer, writable: bool) -> int:
        slot = self.plan.add_slot(buffer.nbytes, element_alignment(buffer), writable, external=False)
        self.addresses.places[buffer] = slot, 0
        return slot

    def _with_callee_arena(self, instruction: Instruction) -> Instruction:
        """A callee's temporaries are one temporary of its caller, which becomes the first operand."""
        if not instruction.callees:
            return instruction
        arena = Buffer(uint8, (max(self._written[callee].arena_bytes for callee in instruction.callees),))
        return instruction._replace(
            operands=(arena.whole(), *instruction.operands), modes=WRITE + instruction.modes
        )

    def _control_flow(self, instruction: Instruction) -> None:
        arena, count = instruction.operands[0], instruction.most_trips
        calls = [
            (self._written[callee].number, list(map(self.addresses.address, (*arguments, arena))), count)
            for callee, arguments in instruction.calls()
        ]
        if instruction.kind.unbounded:
            self.plan.loop(self.addresses.operand(instruction.operands[1]), calls[0])
        elif rows := instruction.attributes.get("rows"):
            number, arguments, _ = calls[0]
            sizes = [view.dtype.itemsize for view in instruction.operands[1:]]
            for index, (first, _) in enumerate(rows):
                arguments[index] = arguments[index][0], arguments[index][1] + first * sizes[index]
            steps = [step * size for (_, step), size in zip(rows, sizes, strict=False)]
            self.plan.stepping_call(number, arguments, count, steps)
        elif len(calls) == 1:
            self.plan.call(calls[0])
        else:
            self.plan.branch(self.addresses.operand(instruction.operands[1]), calls[0], calls[1])

    def _kernel(self, instruction: Instruction) -> None:
        if instruction.kind not in KERNELS:  # an elementwise instruction that fusion did not see
            instruction = as_map([instruction], lambda view: True)
        name, reads, writes, attributes, map_call = KERNELS[instruction.kind].call(instruction)
        if self._read_only:
            attributes = {**attributes, "read_only": self._read_only}
        operand = self.addresses.operand
        fused = None if map_call is None else self._map(map_call)
        self.plan.kernel(name, list(map(operand, reads)), list(map(operand, writes)), attributes, fused)

    def _map(self, call: MapCall) -> Any:
        shape, operand = call.shape or call.outputs[0].shape, self.addresses.operand

        def placeholder(dtype_name: str) -> Any:
            return _popxl_engine.INDEX_SLOT, 0, dtype_name, shape, row_major(shape)

        inputs = [operand(view) if isinstance(view, View) else placeholder(view.name) for view in call.inputs]
        return inputs, call.program.steps, call.program.results, list(map(operand, call.outputs))

    def _host_load(self, instruction: Instruction) -> None:
        stream, target = self._streams[instruction.attributes["stream"]], instruction.operands[0]
        self.plan.host_load(stream, self.addresses.operand(target), target.buffer in self._borrowed)

    def _sources(self, instruction: Instruction) -> Operand:
        table = self._program.remote_buffers[instruction.attributes["remote_buffer"]]
        return self.addresses.operand(self.addresses.sources[table].whole())

    def _load_entry(self, instruction: Instruction) -> None:
        table, offset, target = map(self.addresses.operand, instruction.operands)
        borrows = instruction.operands[-1].buffer in self._borrowed
        self.plan.entry_load(table, self._sources(instruction), offset, target, borrows)

    def _own_entry(self, instruction: Instruction) -> None:
        reads = [self.addresses.zero, self.addresses.operand(instruction.operands[1].broadcast((1,)))]
        self.plan.kernel("scatter", reads, [self._sources(instruction)], {"axis": 0, "op": "assign"}, None)

    def _host_store(self, instruction: Instruction) -> None:
        stream = self._streams[instruction.attributes["stream"]]
        self.plan.host_store(stream, self.addresses.operand(instruction.operands[0]))

    def _call_host(self, instruction: Instruction) -> None:
        named, operand = instruction.named, self.addresses.operand
        when = operand(named["when"]) if "when" in named else None
        self.plan.suspend(when, list(map(operand, named["ts"])), len(self.suspensions))
        self.suspensions.append(instruction)

    def _host_reply(self, instruction: Instruction) -> None:
        target = self.addresses.operand(instruction.operands[0])
        source = self.reply[0], instruction.attributes["offset"], *target[2:4], row_major(target[3])
        self.plan.kernel("copy", [source], [target], {}, None)

    def _exchange(self, instruction: Instruction) -> None:
        group = instruction.attributes["group"]
        if group not in self._groupings:
            self._groupings[group] = self.plan.add_grouping(local_groups(instruction, self._program))
        tag = self._rendezvous_tags.setdefault(rendezvous_of(instruction), len(self.suspensions))
        if tag == len(self.suspensions):
            self.suspensions.append(instruction)
        source, target = map(self.addresses.operand, instruction.operands)
        if senders := instruction.attributes.get("senders"):
            self.plan.permute(self._groupings[group], source, target, tag, senders)
        else:
            self.plan.exchange(self._groupings[group], source, target, tag)

    def _replication_index(self, instruction: Instruction) -> None:
        source = self.replica_index, 0, "int32", (), ()
        target = self.addresses.operand(instruction.operands[0])
        self.plan.kernel("copy", [source], [target], {}, None)


# The kinds that are instructions of the engine's runtime, not kernels.
TRANSFERS: dict[OpKind, Callable[[PlanWriter, Instruction], None]] = {
    host_load.kind: PlanWriter._host_load,
    host_store.kind: PlanWriter._host_store,
    LOAD_ENTRY: PlanWriter._load_entry,
    OWN_ENTRY: PlanWriter._own_entry,
    call_host.kind: PlanWriter._call_host,
    host_reply.kind: PlanWriter._host_reply,
    replication_index.kind: PlanWriter._replication_index,
    **dict.fromkeys(EXCHANGES, PlanWriter._exchange),
}


def _unwritten_loads(
    body: list[Instruction], may_borrow: Callable[[Instruction], bool]
) -> list[tuple[Buffer, bool]]:
    """The temporaries that a load fills and nothing else writes, each with whether it is a remote entry."""
    loaded = [(i.operands[-1], i.kind is LOAD_ENTRY) for i in body if may_borrow(i)]
    if not loaded:
        return []
    writes = Counter([view.buffer for instruction in body for view in instruction.written])
    return [
        (v.buffer, is_entry)
        for v, is_entry in loaded
        if v.buffer.role == "temporary" and v.is_whole and v.size and writes[v.buffer] == 1
    ]
