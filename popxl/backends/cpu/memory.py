"""The variables and remote buffers of all replicas: memory of their own, or what the host has lent."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

import _popxl_engine
import numpy as np

from popxl._base import pages
from popxl._base.file_backing import unwritten_mapping
from popxl._ir import Buffer
from popxl.backends.cpu.addresses import Addresses, sparse_zeros
from popxl.utils import Array

_NOTHING = np.zeros(0, np.uint8)


class PersistentMemory:
    """Binds and accesses what outlasts a run. Offsets and sizes count bytes.

    The array behind an unwritten variable may be the host's, or several replicas', so a write replaces it. An entry
    of a remote buffer is in its table unless its source names a loan.

    Attributes:
        own: For each replica, its written variables and its remote buffers, by slot.
    """

    def __init__(self, addresses: Addresses, replicas: int) -> None:
        self._addresses, self._places = addresses, addresses.places
        states = [pages.zeros((addresses.state_bytes,)) for _ in range(replicas)]
        self.own = [
            {addresses.state: s, addresses.remote: sparse_zeros(addresses.remote_bytes)} for s in states
        ]
        self._blank = sparse_zeros(max((buffer.nbytes for buffer in addresses.unwritten), default=0))
        self._bound = {buffer: [self._blank] * replicas for buffer in addresses.unwritten}
        self._numbers: dict[tuple[Buffer, range, tuple[int, ...]], int] = {}  # by table, entries and replicas
        self._loans: dict[int, tuple[int, Array]] = {}  # by number, the offset in its table and the bytes

    def bind(self, executor: _popxl_engine.Executor) -> None:
        """Give the executor all of it. Until they are written, variables are zeros."""
        self._executor = executor
        for replica, own in enumerate(self.own):
            unwritten = ((self._places[buffer][0], self._blank) for buffer in self._bound)
            for slot, array in itertools.chain(own.items(), unwritten):
                executor.bind(slot, replica, array)

    def borrows(self, buffer: Buffer) -> bool:
        """Whether `lend` may keep the data."""
        return buffer in self._bound or buffer in self._addresses.sources

    def _own(self, buffer: Buffer, replica: int) -> Array:
        slot, offset = self._places[buffer]
        return self.own[replica][slot][offset : offset + buffer.nbytes]

    def _sources(self, table: Buffer, replica: int) -> Array:
        return self._own(self._addresses.sources[table], replica).view(np.int32)

    def _rebind(self, buffer: Buffer, replicas: Sequence[int], array: Array) -> None:
        for replica in replicas:
            self._executor.bind(self._places[buffer][0], replica, array)
            self._bound[buffer][replica] = array

    def parts(self, buffer: Buffer, replica: int, start: int, size: int) -> Iterator[Array]:
        """The arrays that hold a span, in order."""
        if buffer in self._bound:
            yield self._bound[buffer][replica][start : start + size]
        elif buffer not in self._addresses.sources or not size:
            yield self._own(buffer, replica)[start : start + size]
        else:
            each, end = _entry_bytes(buffer), start + size
            first = start // each
            sources = self._sources(buffer, replica)[first : -(-end // each)]
            for low, high in itertools.pairwise(
                [0, *(np.flatnonzero(np.diff(sources)) + 1).tolist(), len(sources)]
            ):
                offset, array = self._loans.get(int(sources[low]), (0, self._own(buffer, replica)))
                yield array[
                    max(start, (first + low) * each) - offset : min(end, (first + high) * each) - offset
                ]

    def read(self, buffer: Buffer, replica: int, start: int, out: Array) -> None:
        """Fill an array of bytes."""
        for part in self.parts(buffer, replica, start, out.size):
            pages.copy_into(out[: part.size], part)
            out = out[part.size :]

    def write(self, buffer: Buffer, replicas: Sequence[int], start: int, data: Array) -> None:
        """Overwrite a span on some replicas."""
        if buffer in self._bound:
            alike: dict[int, list[int]] = {}
            for replica in replicas:
                alike.setdefault(id(self._bound[buffer][replica]), []).append(replica)
            for group in alike.values():
                old, is_whole = self._bound[buffer][group[0]][: buffer.nbytes], data.size == buffer.nbytes
                array = pages.copy_of(data if is_whole else old)
                if not is_whole:
                    pages.copy_into(array[start : start + data.size], data)
                self._rebind(buffer, group, array)
            return
        is_zero = buffer.role == "remote" and pages.is_zero(data)
        for replica in replicas:
            if self._loans and buffer in self._addresses.sources:
                self._take_back(buffer, replica, start, start + data.size)
            own = self._own(buffer, replica)
            self._executor.forget_copies(own)
            if not (is_zero and pages.is_zero(own[start : start + data.size])):  # a table stays sparse
                pages.copy_into(own[start : start + data.size], data)

    def _take_back(self, table: Buffer, replica: int, start: int, end: int) -> None:
        """Have the table hold the entries that a write reaches, with the values of those that it leaves in part."""
        each, sources = _entry_bytes(table), self._sources(table, replica)
        for entry in {edge // each for edge in (start, end) if edge % each and sources[edge // each]}:
            self.read(table, replica, entry * each, self._own(table, replica)[entry * each :][:each])
        sources[start // each : -(-end // each)] = 0

    def lend(self, buffer: Buffer, replicas: Sequence[int], start: int, data: Array) -> None:
        """As `write`, but it keeps `data` in place of a whole variable, or of whole entries."""
        if buffer in self._bound and data.size == buffer.nbytes:
            self._rebind(buffer, replicas, data)
            return
        kept = 0
        if buffer in self._addresses.sources and start % (each := _entry_bytes(buffer)) == 0:
            entries = range(start // each, (start + data.size) // each)
            number = self._numbers.setdefault((buffer, entries, tuple(replicas)), len(self._numbers) + 1)
            kept = len(entries) * each
            self._executor.lend(number, data[:kept], entries.start, unwritten_mapping(data))
            self._loans[number] = start, data[:kept]
            for replica in replicas:
                self._sources(buffer, replica)[entries.start : entries.stop] = number
        if kept < data.size:
            self.write(buffer, replicas, start + kept, data[kept:])

    def forget_variables(self) -> None:
        """End every loan, and free the memory of the variables on the chip."""
        for buffer in self._bound:
            self._rebind(buffer, range(len(self.own)), self._blank)
        for (table, entries, replicas), number in self._numbers.items():
            for replica in replicas:
                self._sources(table, replica)[entries.start : entries.stop] = 0
            self._executor.lend(number, _NOTHING, 0, None)
        self._numbers, self._loans = {}, {}
        for own in self.own:
            self._executor.forget_copies(own[self._addresses.state])
            pages.discard(own[self._addresses.state])


def _entry_bytes(table: Buffer) -> int:
    return table.nbytes // table.shape[0]
