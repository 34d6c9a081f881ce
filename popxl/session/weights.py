"""Moves variables between their host copies and a device."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from popxl._base.file_backing import LEAST_ON_DISK, DiskAllowance, MappedFile, is_paged, note_overwritten
from popxl._base.log import logger
from popxl._ir import Buffer, Ir, Variable
from popxl._ir.tensor.remote_variables import shard_count
from popxl.backends.cross_process import cross_process_collectives
from popxl.compiler import Program
from popxl.compiler.remote_memory import unstored_variables
from popxl.compiler.target import Executable
from popxl.distributed.job import peers_holding
from popxl.errors import RunError
from popxl.ops.remote import remote_store
from popxl.session.across_instances import gather, scattered_parts, warn_of_unequal_starts
from popxl.session.spans import fetch_changes, fetch_to_disk
from popxl.utils import Array

Spans: TypeAlias = dict[tuple[Buffer, int, int], Array]  # elements by buffer, replica and start

_CHUNK = 1 << 20  # elements
_MOST_COPIED_FILES = 64 << 20  # bytes. Up to this, the device gets copies, so that the files may change


class _CopiedMemory(Spans):
    """Stands in for a device that has been detached. It has a span of elements for each variable and replica."""

    spares_host_memory = False

    def borrows(self, buffer: Buffer) -> bool:
        return False

    def holds(self, buffer: Buffer, replica: int, start: int, data: Array) -> bool:
        return False

    def read(self, buffer: Buffer, replica: int, start: int, out: Array) -> None:
        out[...] = self[buffer, replica, start][: out.size]

    def write_shared(self, buffer: Buffer, replicas: Sequence[int], start: int, data: Array) -> None:
        self.update({(buffer, replica, start): data.copy() for replica in replicas})

    lend = write_shared


Memory: TypeAlias = Executable | _CopiedMemory


class _Holder(NamedTuple):
    """A replica of this process, by its local index, and the part of its group's value that it holds."""

    replica: int
    group: int
    shard: int


class _Location(NamedTuple):
    """Where each replica keeps its part of a variable: `length` elements of a buffer, from `start`."""

    buffer: Buffer
    start: int
    length: int
    holders: list[_Holder]

    def lowest_holders(self) -> Iterable[_Holder]:
        """One holder of each part."""
        return {(holder.group, holder.shard): holder for holder in reversed(self.holders)}.values()

    def span(self, value: Array, holder: _Holder) -> Array:
        """The holder's part of a flat value. It is shorter than `length` where the value ends."""
        return value[holder.shard * self.length :][: self.length]

    def read(self, memory: Memory, holder: _Holder, value: Array) -> None:
        """Fill the holder's part of a flat value from the device."""
        memory.read(self.buffer, holder.replica, self.start, self.span(value, holder))

    def read_from(self, memory: Memory, holder: _Holder, start: int, out: Array) -> None:
        """Fill an array from an element of the holder's part on."""
        memory.read(self.buffer, holder.replica, self.start + start, out)


def _locate(variable: Variable, program: Program, replicas: range) -> _Location | None:
    """None if no op can reach the variable."""
    entry = variable.remote_entry
    if entry is None:
        buffer, start, length = program.variables.get(variable), 0, variable.nelms
    else:
        size, shard = math.prod(entry.buffer.tensor_shape), entry.shard
        start, length = entry.offset * size, entry.length or size
        buffer = program.remote_buffers.get(entry.buffer) if shard is None else program.variables.get(shard)
    if buffer is None:
        return None
    shards = shard_count(variable)
    holders = [
        _Holder(replica - replicas.start, group, rank % shards)
        for group, members in enumerate(variable.replica_grouping.groups)
        for rank, replica in enumerate(members)
        if replica in replicas
    ]
    return _Location(buffer, start, length, holders)


def _written_buffers(program: Program) -> set[Buffer]:
    """The variables and remote buffers that a run may write."""
    stores = (i for function in program.functions for i in function.body if i.kind is remote_store.kind)
    written = {view.buffer for instruction in program.main.body for view in instruction.written}
    written.update(program.remote_buffers[store.attributes["remote_buffer"]] for store in stores)
    written.difference_update(program.counters.values())  # each run starts them afresh
    return written.intersection([*program.variables.values(), *program.remote_buffers.values()])


def _host_bytes(variable: Variable) -> int:
    return math.prod(variable.shape_on_host) * variable.dtype.itemsize


def _check_whole(variable: Variable) -> None:
    file = MappedFile.behind(variable.host_copy.array)
    if file is not None and file.is_cut_short:
        raise RunError(f"{file.path}, the file of {variable.name}, has become shorter than its np.memmap")


def _merge_replicas(variable: Variable) -> None:
    """Give each replica's row the value of its group, with a warning if that loses what a read has shown."""
    if variable.host_copy.replicas_differ():
        logger.warning(
            "the replicas of %s, made at %s, had different values, and start again from one for each group. To keep "
            "them, first write back what was read, with write_variables_data(data, by_replica=True)",
            variable.name,
            variable.source,
        )
        variable.host_copy.reset_replica_rows()


class Weights:
    """The variables that one Program keeps on its device. Unused ones have only their host copy.

    Attributes:
        written: The variables that a run may change.
        are_written: Whether a run may change anything that outlasts it, counting remote buffers.
        fit_host_copies: Whether the host copies can hold all of that. They have a value per group, not per replica.
        are_scattered: Whether some have parts in other processes.
    """

    def __init__(self, ir: Ir, program: Program) -> None:
        variables = [t for t in ir.main_graph.tensors if isinstance(t, Variable)]  # in creation order
        self._locations = {v: at for v in variables if (at := _locate(v, program, ir.instance_replicas))}
        buffers = _written_buffers(program)
        self.written = {v for v, location in self._locations.items() if location.buffer in buffers}
        self.are_written = bool(buffers)
        held = sum(self._locations[variable].length for variable in self.written)
        self.fit_host_copies = ir.replication_factor == 1 and held >= sum(buffer.size for buffer in buffers)
        self._replicas = program.replicas
        self._changing = self.written - unstored_variables(
            program, ir
        )  # a store may reach only other entries
        self._written_bytes = sum(map(_host_bytes, self._changing))
        self._allowance = DiskAllowance()
        self._reads_files = (
            sum(_host_bytes(v) for v in self._locations if v.host_copy.is_read_only) > _MOST_COPIED_FILES
        )
        self._files: dict[Variable, MappedFile] = {}  # those that the device reads in place
        self._watched: list[tuple[Variable, MappedFile]] | None = None  # the same, with each mapping once
        self._stored_buffers = buffers.intersection(program.remote_buffers.values())
        self._peers = peers_holding(program.replica_indices, program.options)
        self._scattered = {
            variable: parts
            for variable, location in self._locations.items()
            if self._peers and (parts := scattered_parts(variable, location.length, program.replicas))
        }
        self.are_scattered = bool(self._scattered)
        self._awaits_comparison = self._peers is not None and cross_process_collectives(program) is not None

    def compare_instances(self) -> None:
        """Before the first run, if the instances make it together, check that they start from equal values."""
        if self._peers and self._awaits_comparison:
            spans = (
                (v, holder.group, holder.shard, location.span(v.host_copy.group_rows()[holder.group], holder))
                for v, location in self._locations.items()
                if not v.host_copy.sends_replica_rows
                for holder in location.lowest_holders()
            )
            warn_of_unequal_starts(spans, self._peers)
            self._awaits_comparison = False

    def are_local(self, variables: Iterable[Variable]) -> bool:
        """Whether none of these has parts in other processes."""
        return self._scattered.keys().isdisjoint(variables)

    def send(self, memory: Memory, variables: Iterable[Variable] | None = None) -> None:
        """Overwrite device values with host copies: these, or all."""
        chosen = self._locations if variables is None else filter(self._locations.__contains__, variables)
        uses_disk, self._watched = self._uses_disk(memory), None
        for variable in chosen:
            location, host = self._locations[variable], variable.host_copy
            _check_whole(variable)
            by_replica, is_written = host.sends_replica_rows, variable in self._changing
            lends = memory.borrows(location.buffer) and not by_replica and (host.is_mapped or not is_written)
            if uses_disk and is_written:
                with self._allowance.spent(_host_bytes(variable) / self._written_bytes):
                    host.move_to_disk()
            if lends:
                values = host.lend(memory, self._reads_files)
            else:
                values = host.replica_rows() if by_replica else host.group_rows()
            self._files.pop(variable, None)
            if lends and (file := MappedFile.behind(values)):
                self._files[variable] = file
            alike: dict[tuple[int, int], list[_Holder]] = {}
            for holder in location.holders:
                row = holder.replica if by_replica else holder.group
                alike.setdefault((row, holder.shard), []).append(holder)
            give = memory.lend if lends else memory.write_shared
            for (row, _), holders in alike.items():
                span = location.span(values[row], holders[0])
                replicas = [holder.replica for holder in holders]
                give(location.buffer, replicas, location.start, span)
                if span.size < location.length and variable.location_info.sharded:
                    padding = np.zeros(location.length - span.size, span.dtype)
                    memory.write_shared(location.buffer, replicas, location.start + span.size, padding)
            if not by_replica:
                _merge_replicas(variable)

    def _uses_disk(self, memory: Memory) -> bool:
        """Whether this transfer should leave the host copies of the written variables on disk."""
        return memory.spares_host_memory and self._written_bytes >= LEAST_ON_DISK and self._allowance.is_open

    def check_files(self) -> None:
        """Refuse to go on if a mapped file that the device reads in place has changed since it was sent."""
        if self._watched is None:
            self._watched = list({file.key: (v, file) for v, file in reversed(self._files.items())}.values())
        for variable, file in self._watched:
            if file.has_changed:
                raise RunError(
                    f"{file.path} has changed while the device reads {variable.name} straight from it. Call "
                    "session.weights_from_host() to take the new contents. To update such a file, write another "
                    "and rename it"
                )

    def fetch(self, memory: Memory, everything: bool) -> list[Variable]:
        """Refresh the host copies that the program writes, or all, and return their variables.

        Each part that this process holds comes from its lowest replica.
        """
        fetched = [
            v for v in self._locations if v in self.written or (everything and not v.host_copy.is_read_only)
        ]
        uses_disk = self._uses_disk(memory)
        for variable in fetched:
            location, host = self._locations[variable], variable.host_copy
            _check_whole(variable)
            was_read_only = host.is_read_only
            if variable in self._changing and (
                not host.is_mapped or (was_read_only and variable in self._scattered)
            ):
                self._fetch_whole(variable, memory, uses_disk)
            else:
                self._fetch_changes(variable, memory)
            if was_read_only and not host.is_read_only:
                logger.warning(
                    "the program writes %s, made at %s, whose np.memmap is read-only. The new value is kept in "
                    "memory, and the file is unchanged. Open it with mode='r+' to update the file",
                    variable.name,
                    variable.source,
                )
            host.sends_replica_rows = False
            if variable.location_info.sharded:
                host.reset_replica_rows()
            elif host.is_per_replica:
                for holder in location.holders:
                    location.read(memory, holder, host.replica_rows()[holder.replica])
        return fetched

    def _fetch_whole(self, variable: Variable, memory: Memory, uses_disk: bool) -> None:
        location, values = self._locations[variable], variable.host_copy.writable_rows()
        if uses_disk and is_paged(values):
            with self._allowance.spent(values.nbytes / self._written_bytes):
                for holder in location.lowest_holders():
                    read = functools.partial(location.read_from, memory, holder)
                    fetch_to_disk(read, location.span(values[holder.group], holder))
        else:
            note_overwritten(values)
            for holder in location.lowest_holders():
                location.read(memory, holder, values[holder.group])

    def _fetch_changes(self, variable: Variable, memory: Memory) -> None:
        """For a variable that is likely to be as it was, and is shared with the device or on disk."""
        location, host = self._locations[variable], variable.host_copy

        def writable(holder: _Holder) -> Array:
            return location.span(host.writable_rows()[holder.group], holder)

        for holder in location.lowest_holders():
            span = location.span(host.group_rows()[holder.group], holder)
            if not memory.holds(location.buffer, holder.replica, location.start, span):
                read = functools.partial(location.read_from, memory, holder)
                fetch_changes(read, span, functools.partial(writable, holder), memory.spares_host_memory)

    def gather(self) -> None:
        """Complete the host copies that have parts in other processes, all of which must call this."""
        if self._peers and self._scattered:
            gather(self._scattered, self._peers)
            for variable in self._scattered:
                if variable.location_info.sharded:
                    variable.host_copy.reset_replica_rows()
                variable.host_copy.flush()

    def keep_replicas_apart(self) -> None:
        """Have the next `send` give each replica its own row, where those were fetched, and not its group's."""
        for variable in self.written:
            host = variable.host_copy
            host.sends_replica_rows = host.is_per_replica and not variable.location_info.sharded

    def copy_of(self, executable: Executable) -> Memory:
        """The variables as the device has them now, in a place of their own."""
        copy = _CopiedMemory()
        for variable, location in self._locations.items():
            for holder in location.holders:
                place = location.buffer, holder.replica, location.start
                copy[place] = np.empty(location.length, variable.dtype.as_numpy())
                executable.read(*place, copy[place])
        return copy

    def free_entries(self, executable: Executable) -> Spans:
        """What runs have stored in the remote entries that hold no variable. Zeros are left out."""
        taken = {buffer: [(buffer.size, 0)] for buffer in self._stored_buffers}
        for location in self._locations.values():
            taken.get(location.buffer, []).append((location.start, location.length))
        spans: Spans = {}
        for buffer, places in taken.items():
            free = 0
            for end, length in sorted(places):
                for replica, start in itertools.product(range(self._replicas), range(free, end, _CHUNK)):
                    span = np.empty(min(_CHUNK, end - start), buffer.dtype.as_numpy())
                    executable.read(buffer, replica, start, span)
                    if span.view(np.uint8).any():
                        spans[buffer, replica, start] = span
                free = end + length
        return spans
