"""Runs the parameters' updates: in merged exchanges, in chunks, and on all IPUs at once."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from itertools import count, zip_longest
from typing import TypeAlias

import popxl
from popxl import RemoteBuffer, Tensor, ops
from popxl.editing import set_role
from popxl.ops.utils import widened_to_float
from popxl.ops.var_updates import copy_var_update_
from popxl_addons.optimizers.chunks import Chunk, chunk_size
from popxl_addons.optimizers.parameter import Parameter, summed_over
from popxl_addons.optimizers.storage import Access, Storage, read_together, write_together
from popxl_addons.transforms.repeat_graph import repeating_in_sequence

_WEIGHT, _GRAD = "the weight", "gradient"  # the operands beside the slots

_Accesses: TypeAlias = dict[str, Access]
_Tensors: TypeAlias = dict[str, Tensor]


class _NormsAreTaken(Exception):
    """Ends an update that is only run for its norms."""


def _copy(t: Tensor) -> Tensor:
    return copy_var_update_(ops.init(init_type="undef", **t.spec), t)


class Job:
    """One parameter's update.

    Args:
        parameter: With its gradient as the hooks left it.
        state: The slots that are like the weight.
        counters: The others.
        rule: It adds the ops that overwrite a weight and all of its slots.
        norms: How many norms the rule takes, or None if it cannot work on chunks.
    """

    def __init__(
        self,
        parameter: Parameter,
        state: Mapping[str, Storage],
        counters: _Tensors,
        rule: Callable[[Parameter, _Tensors], None],
        norms: int | None,
    ) -> None:
        self.parameter, self.ipu, self.norms = parameter, parameter.ipu, norms or 0
        self._slots, self._counters, self._rule = list(state), counters, rule
        weight, grad = parameter.storages
        operands = {_WEIGHT: weight, _GRAD: grad, **state}
        self._rows = parameter.cut.group_size if parameter.cut else 1
        shape = parameter.layout.shape if parameter.cut else weight.spec.shape
        self.elements = math.prod(shape)
        self.length = self.size = math.ceil(self.elements / self._rows)
        for what, storage in operands.items():
            expected = (math.ceil(self.elements / storage.shards.group_size),) if storage.shards else shape
            if storage.spec.shape != expected:
                raise ValueError(
                    f"{parameter.name} has the shape {shape}, but its {what} has {storage.spec.shape}"
                )
        # The operands that are reached a chunk at a time. The others are `whole` on the chip during the update.
        self._in_chunks: dict[str, Storage] = {}
        if parameter.bound and norms is not None:
            self.size = chunk_size(self.length, self._rows, parameter.bound)
            for what, storage in operands.items():
                if (
                    isinstance(storage.held, RemoteBuffer)
                    and storage.chunked
                    and storage.shards == parameter.cut
                ):
                    self._in_chunks[what], (self.size,) = storage, storage.held.tensor_shape
        if self.size < self.length and parameter.cut and self.elements % self._rows == 0:
            self._in_chunks |= {what: storage for what, storage in operands.items() if storage.is_at_hand}
        self.whole = {
            what: Access(storage, parameter.cut, self.ipu)
            for what, storage in operands.items()
            if what not in self._in_chunks
        }
        self._opened: _Tensors = {}
        self._counts: _Tensors = {}  # as they were before the update
        self._sums: list[Tensor] = []

    @contextmanager
    def placed(self) -> Iterator[None]:
        """A block for the job's ops."""
        with popxl.ipu(self.ipu), popxl.name_scope(self.parameter.name):
            yield

    def update(self, tensors: _Tensors, norms: Callable[[Tensor], Tensor] | None = None) -> None:
        """Apply the rule to these operands, and to the job's own counters unless they hold others."""
        with self.placed():
            state = {slot: set_role(tensors[slot], "optimiser state") for slot in self._slots}
            counters = {slot: tensors.get(slot, t) for slot, t in self._counters.items()}
            self._rule(self.parameter.part(tensors[_WEIGHT], tensors[_GRAD], norms), state | counters)

    def begin(self, opened: _Tensors, is_trial: bool) -> Chunk:
        """Start on the chunks, given the tensors of `whole`. A trial only adds up the norms, for the run after it."""
        self._opened = opened
        for slot in opened.keys() & self._slots:
            set_role(opened[slot], "optimiser state")
        with self.placed():
            self._counts = {slot: _copy(t) for slot, t in self._counters.items()}
            if is_trial:
                dtype = self.parameter.layout.dtype.compute_dtype
                self._sums = [ops.init((), dtype, "squared_norm") for _ in range(self.norms)]
            else:
                self._sums = [summed_over(t, self.parameter.update_layout.spread) for t in self._sums]
            return Chunk.first(self.length, self.size)

    def reach(self, chunk: Chunk) -> _Accesses:
        """Where a chunk of each operand is. Those from the chip are copies, which `put_back` returns."""
        with self.placed():
            found = {what: Access(Storage(chunk.take(t)), None, self.ipu) for what, t in self._opened.items()}
            for what, storage in self._in_chunks.items():
                if isinstance(storage.held, Tensor):
                    rows = Storage(chunk.take(storage.held, self._rows))
                    found[what] = Access(rows, self.parameter.cut, self.ipu)
                else:
                    entry = Storage(storage.held, None, storage.on_io_tiles, chunk.entry)
                    found[what] = Access(entry, None, self.ipu)
        return found

    def put_back(self, chunk: Chunk, reached: _Accesses) -> None:
        """Write the updated copies to their tensors."""
        with self.placed():
            for what, (storage, shards, _) in reached.items():
                if what != _GRAD and isinstance(storage.held, Tensor):
                    target = self._in_chunks[what].read() if shards else self._opened[what]
                    chunk.put(target, storage.held, self._rows if shards else 1)

    def update_chunk(self, chunk: Chunk, tensors: _Tensors, is_trial: bool) -> None:
        """Apply the rule to a chunk. Each starts from the same counters, so these advance once in all."""
        calls = count()

        def norm(t: Tensor) -> Tensor:
            if (index := next(calls)) >= self.norms:
                raise ValueError(
                    f"the update rule takes more norms than the {self.norms} that its `norms` says"
                )
            if is_trial:
                ops.add_(self._sums[index], ops.sumsquare(widened_to_float(t)))
                if index == self.norms - 1:
                    raise _NormsAreTaken
            return self._sums[index]

        with self.placed():  # the last entry of a buffer may have room to spare
            parts = {
                k: ops.slice_(t, 0, chunk.size) if t.nelms > chunk.size else t for k, t in tensors.items()
            }
            for slot, t in self._counts.items():
                parts[slot] = _copy(t) if is_trial else copy_var_update_(self._counters[slot], t)
        with suppress(_NormsAreTaken):
            self.update(parts, norm)


def _read(wanted: Sequence[_Accesses]) -> list[_Tensors]:
    values = iter(read_together([access for each in wanted for access in each.values()]))
    return [{what: next(values) for what in each} for each in wanted]


def _write(wanted: Iterable[_Accesses], values: Iterable[_Tensors]) -> None:
    pairs = zip(wanted, values, strict=True)
    write_together([(each[what], tensors[what]) for each, tensors in pairs for what in each if what != _GRAD])


def run_jobs(jobs: Sequence[Job]) -> None:
    """Add the ops of these updates. An exchange holds up every IPU, so each has something for all of them."""
    packs = defaultdict[int, list[list[Job]]](lambda: [[]])
    room: dict[int, int] = {}
    for job in jobs:
        if (bound := job.parameter.bound) is None:
            job.update({what: access.storage.read() for what, access in job.whole.items()})
        elif job.size == job.length:
            if room.setdefault(job.ipu, bound) < job.elements and packs[job.ipu][-1]:
                packs[job.ipu].append([])
                room[job.ipu] = bound
            packs[job.ipu][-1].append(job)
            room[job.ipu] -= job.elements
    for together in zip_longest(*packs.values(), fillvalue=()):
        small = [job for pack in together for job in pack]
        values = _read([job.whole for job in small])
        for job, tensors in zip(small, values, strict=True):
            job.update(tensors)
        _write([job.whole for job in small], values)
    large = [job for job in jobs if job.size < job.length]
    _sweep([job for job in large if job.norms], is_trial=True)
    _sweep(large, is_trial=False)


def _sweep(jobs: Sequence[Job], is_trial: bool) -> None:
    """Each loop takes a chunk of one parameter on each IPU, until one of them runs out and the next takes its place."""
    waiting = defaultdict[int, list[Job]](list)
    for job in sorted(jobs, key=lambda job: -(job.length // job.size)):
        waiting[job.ipu].append(job)
    chunks: dict[Job, Chunk] = {}
    left: dict[Job, int] = {}
    opened: dict[Job, _Tensors] = {}
    while chunks or any(waiting.values()):
        busy = {job.ipu for job in chunks}
        starting = [queue.pop() for ipu, queue in waiting.items() if queue and ipu not in busy]
        for job, tensors in zip(starting, _read([job.whole for job in starting]), strict=True):
            opened[job], chunks[job] = tensors, job.begin(tensors, is_trial)
            left[job] = chunks[job].count
        turns = min(left[job] for job in chunks)
        with repeating_in_sequence(turns, "update_chunks"):
            _update_chunks(chunks, is_trial)
            for job, chunk in chunks.items():
                with job.placed():
                    chunk.advance()
                left[job] -= turns
        done = [job for job in chunks if not left[job]]
        _update_chunks(
            {job: Chunk.rest(job.length, job.size) for job in done if job.length % job.size}, is_trial
        )
        if not is_trial:
            _write([job.whole for job in done], [opened[job] for job in done])
        chunks = {job: chunk for job, chunk in chunks.items() if left[job]}


def _update_chunks(chunks: Mapping[Job, Chunk], is_trial: bool) -> None:
    reached = [job.reach(chunk) for job, chunk in chunks.items()]
    values = _read(reached)
    for (job, chunk), tensors in zip(chunks.items(), values, strict=True):
        job.update_chunk(chunk, tensors, is_trial)
    if not is_trial:
        _write(reached, values)
        for (job, chunk), each in zip(chunks.items(), reached, strict=True):
            job.put_back(chunk, each)
