"""Where the first values of variables come from, and when they are made."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import numpy as np

import popxl
from popxl.extending import replacing_file, skips_values, without_values
from popxl.utils import Array, to_numpy
from popxl_addons._shared import assigned, raw_bytes

__all__ = ["deferred_init"]

DataSource = Callable[[], Any] | Iterable[Any] | popxl.DeferredData

_deferring = ContextVar("popxl_addons_deferring", default=False)


@contextmanager
def deferred_init(enabled: bool = True) -> Iterator[None]:
    """Leave the data of the variables from the block's factories unmade until a Session needs it.

    A `popxl.DeferredData`, which the built-in layers use, is not called at all while the model is built. Another
    callable is called once, to learn its shape. Seeded values differ from those of an ordinary build.
    """
    with assigned(_deferring, enabled):
        yield


class InitialValues:
    """A supply of arrays of one shape and dtype."""

    def __init__(self, source: DataSource, dtype: popxl.dtype | None, name: str | None) -> None:
        self._title = f"the initialiser of {name!r}" if name else "the initialiser"
        self._wanted = None if dtype is None else popxl.dtype.as_dtype(dtype)
        self._made_deferred = _deferring.get()
        self._pending: list[Array] = []
        self._draw: Callable[[], Any]
        if isinstance(source, popxl.DeferredData):
            self._draw, self._wanted = source.initialiser, self._wanted or source.dtype
            if not self._made_deferred:
                self._made_deferred = skips_values(math.prod(source.shape) * source.dtype.itemsize)
        elif callable(source):
            self._draw = source
        elif isinstance(source, Iterable) and not isinstance(source, str | bytes):
            self._draw = self._reader(iter(source))
        else:
            raise ValueError(f"{self._title} must be a callable or an iterable of arrays, not {source!r}")
        self._repeatable = callable(source) or isinstance(source, popxl.DeferredData)
        sample = source if isinstance(source, popxl.DeferredData) and self.is_deferred else self._peek()
        self.shape: tuple[int, ...] = sample.shape
        self.dtype: popxl.dtype = self._wanted or popxl.dtype.as_dtype(sample)
        self._wanted = self.dtype
        if isinstance(source, popxl.DeferredData) and source.shape != self.shape:
            raise ValueError(f"{self._title} gave the shape {self.shape}, not {source.shape}")

    @property
    def is_deferred(self) -> bool:
        """An iterable is never deferred: which variable gets which item must not depend on who asks first."""
        return self._repeatable and (self._made_deferred or _deferring.get())

    def _reader(self, items: Iterator[Any]) -> Callable[[], Any]:
        def read() -> Any:
            for item in items:
                return item
            raise ValueError(f"{self._title} has run out of values: it needs one for each variable and group")

        return read

    def _peek(self) -> Array | popxl.DeferredData:
        if self._repeatable:
            # Programs with seeded initialisers rely on this first draw being thrown away.
            try:
                dropped = self._draw()
            except Exception as error:
                raise ValueError(f"{self._title} failed when called with no arguments: {error!r}") from error
            if skips_values() and isinstance(dropped, np.ndarray):
                return without_values(dropped, self._wanted)
            if self.is_deferred:
                return self._as_array(dropped)
            del dropped
        first = self._draw()
        if skips_values() and isinstance(first, np.ndarray):
            return without_values(first, self._wanted)
        self._pending.append(self._as_array(first))
        return self._pending[0]

    def _as_array(self, data: Any) -> Array:
        try:
            return to_numpy(data, self._wanted, copy=False)
        except TypeError as error:
            raise ValueError(f"{self._title} must give arrays: {error}") from None

    def take(self, groups: int) -> Array:
        """The next value or, for several groups, the next one for each, stacked."""
        if groups > 1:
            stacked = np.empty((groups, *self.shape), self.dtype.as_numpy())
            for group in range(groups):
                stacked[group] = self.take(1)
            return stacked
        value = self._pending.pop() if self._pending else self._as_array(self._draw())
        if value.shape != self.shape:
            raise ValueError(f"{self._title} gave the shape {value.shape} after {self.shape}")
        return value


def mapped_file(
    path: Path, shape: tuple[int, ...], dtype: popxl.dtype, fill: Callable[[], Array] | None, read_only: bool
) -> Array:
    """A file of raw elements as an array. A new file appears only once it is filled."""
    element = np.dtype(dtype.as_numpy())
    size = element.itemsize * int(np.prod(shape))
    if size == 0:  # an empty file cannot be mapped
        return np.zeros(shape, element)
    existed = path.exists()
    if not existed:
        values = None if fill is None else fill()
        if skips_values():  # from part of the way through, so a later run must not find the file
            return np.zeros(shape, element)
        with replacing_file(path) as draft, draft.open("wb") as file:
            if values is not None:  # `tofile` can overlook a full disk
                file.write(raw_bytes(values).data)
            file.truncate(size)
    elif path.stat().st_size != size:
        raise ValueError(
            f"{path} has {path.stat().st_size} bytes, but {dtype.name}{list(shape)} needs {size} with no header"
        )
    return np.memmap(path, element, "r" if existed and read_only else "r+", shape=shape)
