"""`AsynchronousDataAccessor`, which loads batches while the model runs."""

from __future__ import annotations

import atexit
import copy
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils import data

from poptorch.data.epochs import Epoch
from poptorch.data.regrouping import regrouped
from poptorch.enums import SharingStrategy
from poptorch.errors import Error, require
from poptorch.options.base import typed

_loading: weakref.WeakSet[AsynchronousDataAccessor] = weakref.WeakSet()


@atexit.register  # after torch's own handlers, so that it runs before them
def _terminate_all() -> None:
    for accessor in list(_loading):
        accessor.terminate()


def _unshared(source: Any) -> Any:
    """A loader with workers of its own, so that the original can still be used."""
    if isinstance(source, data.DataLoader):
        source = copy.copy(source)
        source._iterator = None
    return source


def _settings(source: Any) -> list[Any]:
    """What trainers change in a loader between epochs. A change makes batches that were read ahead useless."""
    samplers = (
        getattr(source, "sampler", None),
        getattr(getattr(source, "batch_sampler", None), "sampler", None),
    )
    epochs = [getattr(sampler, "epoch", None) for sampler in samplers if hasattr(sampler, "set_epoch")]
    return [*epochs, getattr(source, "collate_fn", None)]


class _Batches(Iterator[Any]):
    """An accessor's batches. Unlike the accessor, it can be given to `iter()` without starting an epoch."""

    def __init__(self, accessor: AsynchronousDataAccessor) -> None:
        self._accessor = accessor

    def __next__(self) -> Any:
        return next(self._accessor)

    def __len__(self) -> int:
        return len(self._accessor)


class AsynchronousDataAccessor:
    """Reads any iterable ahead, in a thread. Each `iter()` starts an epoch, and batches stay valid.

    Args:
        dataset: The source.
        buffer_size: How many batches are held ready.
        miss_sleep_time_in_ms: Unused, because nothing polls.
        load_indefinitely: Start to load the next epoch as soon as one is used up.
        early_preload: Start to load now.
        sharing_strategy: Unused, because a thread shares all memory.
        rebatched_size: Regroup into batches of this size. A remainder is dropped, unless the source's
            `drop_last` is False.
    """

    _epoch: Epoch | None = None
    _is_ahead = False  # `_epoch` is one that the next `iter()` takes
    _is_exhausted = False

    def __init__(
        self,
        dataset: Any,
        buffer_size: int = 3,
        miss_sleep_time_in_ms: float = 0.1,
        load_indefinitely: bool = True,
        early_preload: bool = False,
        sharing_strategy: SharingStrategy = SharingStrategy.ForkServer,
        rebatched_size: int | None = None,
    ) -> None:
        if any(
            isinstance(s, AsynchronousDataAccessor) for s in (dataset, getattr(dataset, "_accessor", None))
        ):
            raise Error(
                "this loader is already asynchronous: use it as it is, or make it with DataLoaderMode.Sync"
            )
        if not hasattr(dataset, "__iter__") and not hasattr(dataset, "__getitem__"):
            raise Error(f"an AsynchronousDataAccessor needs an iterable, not {dataset!r}")
        require(
            typed("buffer_size", buffer_size, int) > 0, f"buffer_size must be at least 1, not {buffer_size}"
        )
        require(
            rebatched_size is None or typed("rebatched_size", rebatched_size, int) > 1,
            f"rebatched_size must be None or above 1, not {rebatched_size}",
        )
        self._dataset = _unshared(dataset)
        self._buffer_size, self._load_indefinitely = buffer_size, load_indefinitely
        self.rebatched_size = rebatched_size
        self._drop_last = getattr(dataset, "rebatched_drop_last", getattr(dataset, "drop_last", True))
        if early_preload:
            self._start(is_ahead=True)

    def _start(self, is_ahead: bool) -> None:
        if self._epoch is not None:
            self._epoch.stop()
        arrange: Callable[[Iterator[Any]], Iterator[Any]] = iter
        if self.rebatched_size:
            arrange = functools.partial(regrouped, size=self.rebatched_size, drop_last=self._drop_last)
        self._epoch, self._is_ahead = Epoch(self._dataset, arrange, self._buffer_size), False
        _loading.add(self)
        self._epoch.start()
        self._is_ahead, self._started_with = is_ahead, _settings(self._dataset)

    def terminate(self) -> None:
        """End the thread and any worker processes. A later `iter()` starts afresh."""
        self._is_ahead, self._is_exhausted = False, True
        if self._epoch is not None:
            self._epoch.close()

    def __del__(self) -> None:
        self.terminate()

    def __iter__(self) -> Iterator[Any]:
        if not self._is_ahead or self._started_with != _settings(self._dataset):
            self._start(is_ahead=False)
        self._is_ahead = self._is_exhausted = False
        return _Batches(self)

    def __next__(self) -> Any:
        if self._is_exhausted:
            raise StopIteration
        if self._epoch is None or self._is_ahead:
            iter(self)
        assert self._epoch is not None
        try:
            return self._epoch.take()
        except Error:
            self._is_exhausted = True
            raise
        except StopIteration:
            is_terminated, self._is_exhausted = self._is_exhausted, True  # by another thread
            if self._load_indefinitely and not is_terminated:
                self._start(is_ahead=True)
            else:
                self._epoch.stop()
            raise

    def __len__(self) -> int:
        source, size = self._dataset, self.rebatched_size
        if not size or not isinstance(source, data.DataLoader) or not source.batch_size:
            return len(source)
        if source.drop_last:
            samples = len(source) * source.batch_size
        else:
            samples = len(
                source.dataset if isinstance(source.dataset, data.IterableDataset) else source.sampler
            )
        return int(samples + (0 if self._drop_last else size - 1)) // size

    def __getstate__(self) -> dict[str, Any]:
        idle = {"_epoch": None, "_is_ahead": False, "_is_exhausted": False}
        return {**vars(self), **idle, "_dataset": _unshared(self._dataset)}
