"""Moves variables between their host copies and a device."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from popxl import dtypes
from popxl._base.host_data import as_array
from popxl._base.log import logger
from popxl._ir import Buffer, Ir, Variable
from popxl._ir.tensor.remote_variables import shard_count
from popxl.backends.cross_process import cross_process_collectives
from popxl.compiler import Program
from popxl.compiler.target import Executable
from popxl.distributed.job import peers_holding
from popxl.dtype_sets import FLOAT8
from popxl.ops.remote import remote_store
from popxl.session.across_instances import gather, scattered_parts, warn_of_unequal_starts
from popxl.session.host_io import accepts
from popxl.utils import Array, to_numpy

Spans: TypeAlias = dict[tuple[Buffer, int, int], Array]  # elements by buffer, replica and start

_CHUNK = 1 << 20  # elements


class _CopiedMemory(Spans):
    """Stands in for a device that has been detached. It has a span of elements for each variable and replica."""

    def read(self, buffer: Buffer, replica: int, start: int, out: Array) -> None:
        out[...] = self[buffer, replica, start][: out.size]

    def write_shared(self, buffer: Buffer, replicas: Sequence[int], start: int, data: Array) -> None:
        self.update({(buffer, replica, start): data.copy() for replica in replicas})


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
    return written.intersection([*program.variables.values(), *program.remote_buffers.values()])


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
        for variable in chosen:
            location, host = self._locations[variable], variable.host_copy
            by_replica = host.sends_replica_rows
            values = host.replica_rows() if by_replica else host.group_rows()
            alike: dict[tuple[int, int], list[_Holder]] = {}
            for holder in location.holders:
                alike.setdefault((holder.replica if by_replica else holder.group, holder.shard), []).append(
                    holder
                )
            for (row, _), holders in alike.items():
                span, replicas = (
                    location.span(values[row], holders[0]),
                    [holder.replica for holder in holders],
                )
                memory.write_shared(location.buffer, replicas, location.start, span)
                if span.size < location.length and variable.location_info.sharded:
                    padding = np.zeros(location.length - span.size, span.dtype)
                    memory.write_shared(location.buffer, replicas, location.start + span.size, padding)
            if not by_replica:
                _merge_replicas(variable)

    def fetch(self, memory: Memory, everything: bool) -> list[Variable]:
        """Refresh the host copies that the program writes, or all, and return their variables.

        Each part that this process holds comes from its lowest replica.
        """
        fetched = [
            v for v in self._locations if v in self.written or (everything and not v.host_copy.is_read_only)
        ]
        for variable in fetched:
            location, host = self._locations[variable], variable.host_copy
            values = host.group_rows().copy() if host.is_read_only else host.group_rows()
            for holder in location.lowest_holders():
                location.read(memory, holder, values[holder.group])
            if host.is_read_only:
                self._leave_file(variable, values)
            host.sends_replica_rows = False
            if variable.location_info.sharded:
                host.reset_replica_rows()
            elif host.is_per_replica:
                for holder in location.holders:
                    location.read(memory, holder, host.replica_rows()[holder.replica])
        return fetched

    def _leave_file(self, variable: Variable, values: Array) -> None:
        """Give a read-only variable a host copy in memory, if its value has changed or another instance's may have."""
        is_same = np.array_equal(values.view(np.uint8), variable.host_copy.group_rows().view(np.uint8))
        if variable in self._scattered or not is_same:
            variable.host_copy.array = values.reshape(variable.shape_on_host)
            logger.warning(
                "the program writes %s, made at %s, whose np.memmap is read-only. The new value is kept in memory, "
                "and the file is unchanged. Open it with mode='r+' to update the file",
                variable.name,
                variable.source,
            )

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


def checked_data(variable: Variable, data: Any, by_replica: bool = False) -> Array:
    """New data for a variable, not copied. A number is cast, and an array must match exactly."""
    is_per_replica = variable.retrieval_mode == "all_replicas" and variable.replica_grouping.group_size > 1
    if is_per_replica and not by_replica:
        raise NotImplementedError(
            f'{variable.name} cannot be written, because it has retrieval_mode="all_replicas" '
            "and groups of several replicas. Use write_variables_data with by_replica=True"
        )
    if variable.host_copy.is_read_only:
        raise ValueError(f"{variable.name} cannot be written, because it is a read-only np.memmap")
    is_number = isinstance(data, int | float | complex | np.generic) and not isinstance(data, np.void)
    if is_number and variable.dtype in FLOAT8:
        raise TypeError(f"{variable.name} is {variable.dtype.name}: convert the number with popxl.fp8_utils")
    try:
        array = (
            to_numpy(data, variable.dtype) if is_number or isinstance(data, list | tuple) else as_array(data)
        )
    except ValueError as error:
        raise ValueError(f"the data for {variable.name} is refused: {error}") from None
    if not accepts(variable.dtype, given := dtypes.dtype.as_dtype(array)):
        raise TypeError(f"{variable.name} is {variable.dtype.name}, but its data is {given.name}")
    if array.shape != variable.shape_on_host and not (by_replica and array.shape == variable.shape_retrieved):
        raise ValueError(
            f"{variable.name} has the shape {variable.shape_on_host} on the host, not {array.shape}"
        )
    return array


def _byte_range(array: Array) -> tuple[int, int]:
    reaches = [(size - 1) * stride for size, stride in zip(array.shape, array.strides, strict=True) if size]
    start = array.ctypes.data + sum(reach for reach in reaches if reach < 0)
    return start, start + sum(map(abs, reaches)) + array.itemsize


def overwrite_host_copies(data: Mapping[Variable, Array], by_replica: bool = False) -> None:
    """Set several host copies at once. Data may be a view of one of them, as when two variables are swapped."""
    copies = [_byte_range(array) for variable in data for array in variable.host_copy.allocated]
    starts, ends = np.array(copies, np.uint64).reshape(-1, 2).T

    def is_at_risk(array: Array) -> bool:
        start, end = _byte_range(array)
        return len(data) > 1 and bool(((starts < end) & (start < ends)).any())

    for variable, array in [(v, array.copy() if is_at_risk(array) else array) for v, array in data.items()]:
        variable.host_copy.write(array, by_replica)
