"""Samplers that share a dataset among processes, and that join micro-batches."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import Sampler


class ProcessShare(Sampler[Any]):  # type: ignore[misc]
    """One process's contiguous part of an order, which a `seed` permutes at each epoch, alike in all processes.

    With `multiple`, all parts are equal multiples of it. Otherwise they cover the order, the larger ones first.
    """

    def __init__(
        self, order: Any, process: int, processes: int, multiple: int | None, seed: int | None
    ) -> None:
        self._order, self._seed, self.epoch = order, seed, 0
        size, extra = divmod(len(order), processes)
        if multiple:
            size, extra = size - size % multiple, 0
        self._start = process * size + min(process, extra)
        self._size = size + (process < extra)

    def set_epoch(self, epoch: int) -> None:
        """Choose the next permutation, as for a `DistributedSampler`."""
        self.epoch = epoch

    def __len__(self) -> int:
        return self._size

    def __iter__(self) -> Iterator[Any]:
        if self._seed is None:
            yield from itertools.islice(self._order, self._start, self._start + self._size)
            return
        generator = torch.Generator().manual_seed((self._seed * 1_000_003 + self.epoch) % 2**63)
        self.epoch += 1
        yield from torch.randperm(len(self._order), generator=generator)[self._start :][: self._size].tolist()


class JoinedBatches(Sampler[list[Any]]):  # type: ignore[misc]
    """The micro-batches of a batch sampler, `count` at a time."""

    def __init__(self, batch_sampler: Any, count: int, drop_last: bool) -> None:
        self.batch_sampler, self.count, self.drop_last = batch_sampler, count, drop_last

    @property
    def sampler(self) -> Any:
        """The batch sampler's own, on which trainers call `set_epoch`."""
        return getattr(self.batch_sampler, "sampler", None)

    def __len__(self) -> int:
        return (len(self.batch_sampler) + (0 if self.drop_last else self.count - 1)) // self.count

    def __iter__(self) -> Iterator[list[Any]]:
        micro_batches = map(list, self.batch_sampler)  # a sampler may reuse its list
        while group := list(itertools.islice(micro_batches, self.count)):
            if len(group) == self.count or not self.drop_last:
                yield list(itertools.chain.from_iterable(group))
