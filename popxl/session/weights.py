"""Moves variables between their host copies and a device."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Mapping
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
from popxl.session.gathering import gather, scattered_parts
from popxl.session.host_io import accepts
from popxl.session.starting_values import warn_of_unequal_starts
from popxl.utils import Array, to_numpy

Runs: TypeAlias = dict[tuple[Buffer, int, int], Array]  # elements by buffer, replica and start

_CHUNK = 1 << 20  # elements


class _CopiedMemory:
    """Stands in for a device that has been detached. It has a run of elements for each variable and replica."""

    def __init__(self) -> None:
        self.runs: Runs = {}

    def read(self, buffer: Buffer, replica: int, start: int, out: Array) -> None:
        out[...] = self.runs[buffer, replica, start][: out.size]

    def write(self, buffer: Buffer, replica: int, start: int, data: Array) -> None:
        self.runs[buffer, replica, start] = data.copy()


Memory: TypeAlias = Executable | _CopiedMemory


class _Holder(NamedTuple):
    """A replica of this process, by its local index, and the run of its group's value that it holds."""

    replica: int
    group: int
    shard: int


class _Home(NamedTuple):
    """Where each replica keeps its run of a variable: `length` elements of a buffer, from `start`."""

    buffer: Buffer
    start: int
    length: int
    holders: list[_Holder]

    def lowest_holders(self) -> Iterable[_Holder]:
        """One holder of each part."""
        return {(holder.group, holder.shard): holder for holder in reversed(self.holders)}.values()

    def run_of(self, value: Array, holder: _Holder) -> Array:
        """The holder's part of a flat value. It is shorter than `length` where the value ends."""
        return value[holder.shard * self.length :][: self.length]

    def read(self, memory: Memory, holder: _Holder, value: Array) -> None:
        """Fill the holder's part of a flat value from the device."""
        memory.read(self.buffer, holder.replica, self.start, self.run_of(value, holder))


def _home(variable: Variable, program: Program, replicas: range) -> _Home | None:
    """None if no op can reach the variable."""
    entry = variable._entry
    if entry is None:
        buffer, offset, length = program.variables.get(variable), 0, variable.nelms
    else:
        offset, length = entry.offset, math.prod(entry.buffer.tensor_shape)
        shard = entry.shard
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
    return _Home(buffer, offset * length, length, holders)


def _written_buffers(program: Program) -> set[Buffer]:
    """The variables and remote buffers that a run may write."""
    stores = (i for function in program.functions for i in function.body if i.kind is remote_store.kind)
    written = {view.buffer for instruction in program.main.body for view in instruction.written}
    written.update(program.remote_buffers[store.attributes["remote_buffer"]] for store in stores)
    return written.intersection([*program.variables.values(), *program.remote_buffers.values()])


def _merge_replicas(variable: Variable) -> None:
    """Give each replica's row the value of its group, with a warning if that loses what a read has shown."""
    if variable._by_replica is None:
        return
    rows = zip(variable._by_replica, variable._local_groups(), strict=True)
    if any(row.tobytes() != variable._group_rows()[group].tobytes() for row, group in rows):
        logger.warning(
            "the replicas of %s, made at %s, had different values, and start again from one for each group. To keep "
            "them, first write back what was read, with write_variables_data(data, by_replica=True)",
            variable.name,
            variable.source,
        )
        variable._spread_groups()


class Weights:
    """The variables that one Program keeps on its device. Unused ones have only their host copy.

    Attributes:
        written: The variables that a run may change.
        are_written: Whether a run may change anything that outlasts it, counting remote buffers.
        fit_host_copies: Whether the host copies can hold all of that. They have a value per group, not per replica.
        are_scattered: Whether some have parts in other processes.
    """

    def __init__(self, ir: Ir, program: Program) -> None:
        variables = [t for t in ir.main_graph.tensors if isinstance(t, Variable)]
        self._homes = {v: home for v in variables if (home := _home(v, program, ir.instance_replicas))}
        buffers = _written_buffers(program)
        self.written = {variable for variable, home in self._homes.items() if home.buffer in buffers}
        self.are_written = bool(buffers)
        held = sum(self._homes[variable].length for variable in self.written)
        self.fit_host_copies = ir.replication_factor == 1 and held >= sum(buffer.size for buffer in buffers)
        self._replicas = program.replicas
        self._stored_buffers = buffers.intersection(program.remote_buffers.values())
        self._peers = peers_holding(program.replica_indices, program.options)
        self._scattered = {
            variable: parts
            for variable, home in self._homes.items()
            if self._peers and (parts := scattered_parts(variable, home.length, program.replicas))
        }
        self.are_scattered = bool(self._scattered)
        self._awaits_comparison = self._peers is not None and cross_process_collectives(program) is not None

    def compare_instances(self) -> None:
        """Before the first run, if the instances make it together, check that they start from equal values."""
        if self._peers and self._awaits_comparison:
            runs = (
                (
                    variable,
                    holder.group,
                    holder.shard,
                    home.run_of(variable._group_rows()[holder.group], holder),
                )
                for variable, home in self._homes.items()
                if not variable._sends_replica_rows
                for holder in home.lowest_holders()
            )
            warn_of_unequal_starts(runs, self._peers)
            self._awaits_comparison = False

    def are_local(self, variables: Iterable[Variable]) -> bool:
        """Whether none of these has parts in other processes."""
        return self._scattered.keys().isdisjoint(variables)

    def send(self, memory: Memory, variables: Iterable[Variable] | None = None) -> None:
        """Overwrite device values with host copies: these, or all."""
        for variable in self._homes if variables is None else filter(self._homes.__contains__, variables):
            home, by_replica = self._homes[variable], variable._sends_replica_rows
            values = variable._replica_rows() if by_replica else variable._group_rows()
            for holder in home.holders:
                run = home.run_of(values[holder.replica if by_replica else holder.group], holder)
                memory.write(home.buffer, holder.replica, home.start, run)
                if run.size < home.length and variable.location_info.sharded:
                    padding = np.zeros(home.length - run.size, run.dtype)
                    memory.write(home.buffer, holder.replica, home.start + run.size, padding)
            if not by_replica:
                _merge_replicas(variable)

    def fetch(self, memory: Memory, everything: bool) -> list[Variable]:
        """Refresh the host copies that the program writes, or all, and return their variables.

        Each part that this process holds comes from its lowest replica.
        """
        fetched = [v for v in self._homes if v in self.written or (everything and not v._is_read_only)]
        for variable in fetched:
            home, is_read_only = self._homes[variable], variable._is_read_only
            values = variable._group_rows().copy() if is_read_only else variable._group_rows()
            for holder in home.lowest_holders():
                home.read(memory, holder, values[holder.group])
            if is_read_only:
                self._leave_file(variable, values)
            variable._sends_replica_rows = False
            if variable.location_info.sharded:
                variable._spread_groups()
            elif variable._keeps_every_replica:
                for holder in home.holders:
                    home.read(memory, holder, variable._replica_rows()[holder.replica])
        return fetched

    def _leave_file(self, variable: Variable, values: Array) -> None:
        """Give a read-only variable a host copy in memory, if its value has changed or another instance's may have."""
        is_same = np.array_equal(values.view(np.uint8), variable._group_rows().view(np.uint8))
        if variable in self._scattered or not is_same:
            variable._host = values.reshape(variable.shape_on_host)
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
                    variable._spread_groups()
                variable._flush()

    def keep_replicas_apart(self) -> None:
        """Have the next `send` give each replica its own row, where those were fetched, and not its group's."""
        for variable in self.written:
            variable._sends_replica_rows = (
                variable._keeps_every_replica and not variable.location_info.sharded
            )

    def copy_of(self, executable: Executable) -> Memory:
        """The variables as the device has them now, in a place of their own."""
        copy = _CopiedMemory()
        for variable, home in self._homes.items():
            for holder in home.holders:
                copy.runs[home.buffer, holder.replica, home.start] = run = np.empty(
                    home.length, variable.dtype.as_numpy()
                )
                executable.read(home.buffer, holder.replica, home.start, run)
        return copy

    def free_entries(self, executable: Executable) -> Runs:
        """What runs have stored in the remote entries that hold no variable. Zeros are left out."""
        taken = {buffer: [(buffer.size, 0)] for buffer in self._stored_buffers}
        for home in self._homes.values():
            taken.get(home.buffer, []).append((home.start, home.length))
        runs: Runs = {}
        for buffer, places in taken.items():
            free = 0
            for end, length in sorted(places):
                for replica, start in itertools.product(range(self._replicas), range(free, end, _CHUNK)):
                    run = np.empty(min(_CHUNK, end - start), buffer.dtype.as_numpy())
                    executable.read(buffer, replica, start, run)
                    if run.view(np.uint8).any():
                        runs[buffer, replica, start] = run
                free = end + length
        return runs


def checked_data(variable: Variable, data: Any, by_replica: bool = False) -> Array:
    """New data for a variable, not copied. A number is cast, and an array must match exactly."""
    if (
        variable.retrieval_mode == "all_replicas"
        and variable.replica_grouping.group_size > 1
        and not by_replica
    ):
        raise NotImplementedError(
            f'{variable.name} cannot be written, because it has retrieval_mode="all_replicas" '
            "and groups of several replicas. Use write_variables_data with by_replica=True"
        )
    if variable._is_read_only:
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
    if not accepts(variable.dtype, dtypes.dtype.as_dtype(array)):
        raise TypeError(
            f"{variable.name} is {variable.dtype.name}, but its data is {dtypes.dtype.as_dtype(array).name}"
        )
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
    held = (copy for variable in data for copy in (variable._host, variable._by_replica))
    copies = [_byte_range(copy) for copy in held if isinstance(copy, np.ndarray)]
    starts, ends = np.array(copies, np.uint64).reshape(-1, 2).T

    def is_at_risk(array: Array) -> bool:
        start, end = _byte_range(array)
        return len(data) > 1 and bool(((starts < end) & (start < ends)).any())

    for variable, array in [(v, array.copy() if is_at_risk(array) else array) for v, array in data.items()]:
        variable._overwrite(array, by_replica)
