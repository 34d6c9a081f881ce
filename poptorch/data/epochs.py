"""One pass over a source, read ahead by a thread. All that touches the private members of torch's loaders is here."""

from __future__ import annotations

import collections
import itertools
import os
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils import _pytree, data

from poptorch._logging import logger
from poptorch.errors import Error

PATIENCE = 2.0  # seconds that the batch being loaded may take, once loading is to end
_SIGNAL_POLL = 0.1  # a wait with no end would miss a Ctrl-C that came just before it began
_WORKER_POLL = 6.0  # torch looks for dead workers every five seconds


def stop_workers(loader: Any, iterator: Any = None) -> None:
    """End the worker processes of a torch loader and of an iterator over it. The next epoch starts new ones."""
    if isinstance(loader, data.DataLoader):
        for owner in (iterator, loader._iterator):
            if hasattr(owner, "_shutdown_workers"):
                owner._shutdown_workers()
        loader._iterator = None


def _begin(loader: data.DataLoader[Any]) -> Any:
    """Start an epoch, and make its sampler draw its seed now."""
    iterator = iter(loader)
    if loader.num_workers == 0 and (indices := getattr(iterator, "_sampler_iter", None)) is not None:
        iterator._sampler_iter = itertools.chain(list(itertools.islice(indices, 1)), indices)
    return iterator


def _items(source: Any) -> Iterator[Any]:
    is_indexed = not hasattr(source, "__iter__") and hasattr(source, "__len__")
    items = map(source.__getitem__, range(len(source))) if is_indexed else source
    yield from itertools.chain(items)  # which does not close a generator of the user's when it is given up


class Epoch:
    """Holds up to `capacity` batches of a source, after `arrange`. Its thread ends with the source, or on `stop`.

    A torch loader is started by the caller's thread. So workers are forked from there, and shuffling takes its seed
    from torch's global generator at a repeatable moment, and never behind the program's back.
    """

    def __init__(self, source: Any, arrange: Callable[[Iterator[Any]], Iterator[Any]], capacity: int) -> None:
        self._source, self._arrange, self._capacity = source, arrange, capacity
        self._ready: collections.deque[Any] = collections.deque()
        self._changed = threading.Condition()
        self._is_over = self._is_stopped = self._is_closed = False
        self._failure: BaseException | None = None
        self._iterator: Any = None
        self._loaded = 0
        self._process = os.getpid()
        self._thread = threading.Thread(target=self._load, name="poptorch-loader", daemon=True)

    def start(self) -> None:
        """Begin to load. A failure waits for `take`."""
        try:
            is_loader = isinstance(self._source, data.DataLoader)
            self._iterator = _begin(self._source) if is_loader else _items(self._source)
            self._thread.start()
        except BaseException as error:
            self._failure, self._is_over = error, True
            if not isinstance(error, Exception):
                raise

    def _load(self) -> None:
        batches = self._iterator
        if (
            getattr(self._source, "batch_sampler", None) is None
        ):  # nothing is collated, so memory may be reused
            batches = (_pytree.tree_map_only(torch.Tensor, torch.clone, batch) for batch in batches)
        try:
            for batch in self._arrange(batches):
                with self._changed:
                    self._ready.append(batch)
                    self._loaded += 1
                    self._changed.notify_all()
                    self._changed.wait_for(lambda: len(self._ready) < self._capacity or self._is_stopped)
                    if self._is_stopped:
                        break
        except BaseException as error:
            self._failure = error
        finally:
            with self._changed:
                self._is_over = True
                self._changed.notify_all()
            if self._is_closed:
                stop_workers(self._source, self._iterator)

    def take(self) -> Any:
        """The next batch. Raises StopIteration after the last, and Error if the source failed or was empty."""
        if self._process != os.getpid():
            raise Error(
                "an epoch that is being loaded ahead cannot go on in a forked process: start a new one"
            )
        with self._changed:
            while not (self._ready or self._is_over or self._is_stopped):
                self._changed.wait(_SIGNAL_POLL)
            if self._is_stopped:
                raise StopIteration
            if self._ready:
                self._changed.notify_all()
                return self._ready.popleft()
        if self._loaded and self._failure is None:
            raise StopIteration
        self.close()
        if self._failure is None:
            raise Error("the source of an AsynchronousDataAccessor is empty: it gave not one whole batch")
        raise Error(
            f"loading data failed with {type(self._failure).__name__}: {self._failure}"
        ) from self._failure

    def _halt(self, timeout: float) -> bool:
        """Tell the thread to end, and say whether it did in time."""
        with self._changed:
            self._is_stopped = True
            self._ready.clear()
            self._changed.notify_all()
        if self._thread.is_alive():
            self._thread.join(timeout)
        return not self._thread.is_alive()

    def stop(self) -> None:
        """Give the epoch up, after the batch that is being loaded. Sound workers that persist serve the next one."""
        if self._process != os.getpid():
            if isinstance(self._source, data.DataLoader):
                self._source._iterator = None
            return
        while not self._halt(_SIGNAL_POLL):
            pass
        if self._failure is not None or not getattr(self._source, "persistent_workers", False):
            self.close()

    def close(self) -> None:
        """End the thread and the workers, in bounded time."""
        if self._process != os.getpid() or self._is_closed:
            return
        if threading.current_thread() is self._thread:  # the garbage collector runs in any thread
            self._is_stopped = self._is_closed = True
            return
        has_ended = self._halt(PATIENCE)
        if not has_ended and (workers := getattr(self._iterator, "_workers", ())):
            for worker in workers:
                worker.terminate()
            has_ended = self._halt(_WORKER_POLL)
        if has_ended:
            stop_workers(self._source, self._iterator)
            self._iterator = None
        else:
            logger.warning("the dataset is still busy with a batch, so its thread is left to end by itself")
        self._is_closed = True
