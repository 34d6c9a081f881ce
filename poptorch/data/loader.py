"""`DataLoader`, whose batches hold all the micro-batches of a call."""

from __future__ import annotations

import copy
from typing import Any

from torch.utils import data

from poptorch._logging import logger
from poptorch.data.accessor import AsynchronousDataAccessor
from poptorch.data.epochs import stop_workers
from poptorch.data.samplers import JoinedBatches, ProcessShare
from poptorch.enums import DataLoaderMode
from poptorch.errors import Error, require
from poptorch.options import Options
from poptorch.options.base import typed


def _process_share(
    options: Options, dataset: Any, sampler: Any, size: int | None, shuffle: bool | None, drop_last: bool
) -> ProcessShare:
    """The sampler of this process's part of the dataset, or of the order that the user's sampler gives."""
    advice = (
        "cannot be shared among processes: share it yourself, and pass auto_distributed_partitioning=False"
    )
    require(not isinstance(dataset, data.IterableDataset), f"an iterable dataset {advice}")
    require(size is not None, f"a dataset with batch_size=None {advice}")
    require(
        not shuffle or options.exists("random_seed"),
        "shuffling over several processes needs Options.randomSeed, so that all of them shuffle alike",
    )
    if shuffle and sampler is not None:
        raise ValueError("a DataLoader takes a sampler or shuffle=True, but not both")
    return ProcessShare(
        range(len(dataset)) if sampler is None else sampler,
        options.Distributed.processId,
        options.Distributed.numProcesses,
        multiple=size if drop_last else None,
        seed=options.random_seed if shuffle else None,
    )


class DataLoader(data.DataLoader[Any]):  # type: ignore[misc]
    """A torch loader whose batches hold `batch_size` samples for each micro-batch of a call. It freezes the options.

    Args:
        options: Those of the model.
        dataset: As for torch.
        batch_size: The size of a micro-batch, or None for no batching.
        shuffle: As for torch.
        num_workers: As for torch.
        drop_last: Leave out a short last batch, which a compiled model would refuse.
        persistent_workers: By default, workers last from epoch to epoch.
        auto_distributed_partitioning: Give each of several processes its own part of the dataset.
        mode: Whether a thread loads ahead, and whether it regroups what the workers load.
        async_options: Keywords for that thread's `AsynchronousDataAccessor`.
        rebatched_worker_size: How many samples a worker loads at a time in `AsyncRebatched` mode.
        batch_sampler: Yields the indices of each micro-batch.
        **kwargs: Passed to torch.
    """

    _accessor: AsynchronousDataAccessor | None = None

    def __init__(
        self,
        options: Options,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        num_workers: int = 0,
        drop_last: bool = True,
        persistent_workers: bool | None = None,
        auto_distributed_partitioning: bool = True,
        mode: DataLoaderMode = DataLoaderMode.Sync,
        async_options: dict[str, Any] | None = None,
        rebatched_worker_size: int | None = None,
        batch_sampler: Any = None,
        **kwargs: Any,
    ) -> None:
        count = typed("options", options, Options).micro_batches_per_call
        require(mode in list(DataLoaderMode), f"mode must be a poptorch.DataLoaderMode, not {mode!r}")
        is_shared = auto_distributed_partitioning and options.Distributed.numProcesses > 1
        size = None
        if batch_sampler is not None:
            if batch_size not in (1, None) or shuffle:
                raise Error(
                    "a batch_sampler chooses the samples itself, so it excludes batch_size and shuffle"
                )
            if is_shared:
                raise Error(
                    "with several processes, a batch_sampler needs auto_distributed_partitioning=False"
                )
            kwargs["batch_sampler"] = JoinedBatches(batch_sampler, count, drop_last)
        else:
            if batch_size is not None:
                if typed("batch_size", batch_size, int) < 1:
                    raise ValueError(f"batch_size must be None or at least 1, not {batch_size}")
                size = int(batch_size) * count
            if is_shared:
                sampler = _process_share(options, dataset, kwargs.get("sampler"), size, shuffle, drop_last)
                kwargs["sampler"], shuffle = sampler, None
            kwargs.update(batch_size=size, shuffle=shuffle, drop_last=bool(size and drop_last))
        persists = num_workers > 0 if persistent_workers is None else persistent_workers
        super().__init__(dataset, num_workers=num_workers, persistent_workers=persists, **kwargs)
        self._options, self._combined_batch_size = options, size
        if not drop_last and self._may_end_short():
            logger.warning(
                "with drop_last=False the last batch may be short, and a model that was compiled for full batches "
                "refuses it: pad it, or pass drop_last=True"
            )
        if mode != DataLoaderMode.Sync:
            self._accessor = self._make_accessor(mode, rebatched_worker_size, async_options or {})
        options._freeze()

    def _may_end_short(self) -> bool:
        if self.batch_size is None:
            return self.batch_sampler is not None
        return self.batch_size > 1 and (
            not hasattr(self.sampler, "__len__") or len(self.sampler) % self.batch_size > 0
        )

    def _make_accessor(
        self, mode: DataLoaderMode, worker_size: int | None, keywords: dict[str, Any]
    ) -> AsynchronousDataAccessor:
        # A plain loader does the work, since a thread that held this one would keep it from being collected.
        source = object.__new__(data.DataLoader)
        vars(source).update(vars(self))
        size, is_rebatched = self.batch_size, mode == DataLoaderMode.AsyncRebatched
        if size is not None and (is_rebatched or not self.drop_last):
            piece = worker_size if is_rebatched and worker_size is not None else size
            require(
                1 <= typed("rebatched_worker_size", piece, int) <= size,
                f"rebatched_worker_size must be from 1 to the combined batch size, {size}, not {piece}",
            )
            has_remainders = isinstance(self.dataset, data.IterableDataset) and self.num_workers > 1
            if size > 1 and (piece < size or has_remainders):
                pieces = data.BatchSampler(self.sampler, int(piece), drop_last=False)
                vars(source).update(
                    batch_size=piece,
                    batch_sampler=pieces,
                    drop_last=False,
                    rebatched_drop_last=self.drop_last,
                )
                keywords = {**keywords, "rebatched_size": size}
        return AsynchronousDataAccessor(source, **keywords)

    @property
    def combinedBatchSize(self) -> int | None:
        """The samples in a batch. None without batching, or with a `batch_sampler`."""
        return self._combined_batch_size

    @property
    def options(self) -> Options:
        """The options that it was made with."""
        return self._options

    def terminate(self) -> None:
        """End its thread and its worker processes. A later epoch starts new ones."""
        if self._accessor is not None:
            self._accessor.terminate()
        stop_workers(self)

    def __iter__(self) -> Any:
        return super().__iter__() if self._accessor is None else iter(self._accessor)

    def __setattr__(self, attr: str, val: Any) -> None:
        super().__setattr__(attr, val)
        if self._accessor is not None and attr in ("collate_fn", "worker_init_fn", "generator", "timeout"):
            setattr(self._accessor._dataset, attr, val)  # trainers replace these after construction

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_iterator": None, "_accessor": copy.copy(self._accessor)}
