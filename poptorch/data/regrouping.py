"""Cuts and joins collated batches along their first axis."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from typing import Any

import numpy as np
import torch

_ARRAYS = (torch.Tensor, np.ndarray)


def _is_column(value: Any) -> bool:
    """Whether it has an entry for each sample: an array, or a list such as strings are collated into."""
    if isinstance(value, _ARRAYS):
        return value.ndim > 0
    is_nested = (*_ARRAYS, Mapping, list, tuple)
    return (
        type(value) in (list, tuple)
        and len(value) > 0
        and not any(isinstance(entry, is_nested) or dataclasses.is_dataclass(entry) for entry in value)
    )


def _map_columns(function: Callable[..., Any], *batches: Any) -> Any:
    """A batch like the first, each of whose columns is `function` of that column of all the batches."""
    first = batches[0]
    if _is_column(first):
        return function(*batches)
    if isinstance(first, Mapping):
        entries = {key: _map_columns(function, *(batch[key] for batch in batches)) for key in first}
        if not isinstance(first, MutableMapping):
            return entries
        result: Any = copy.copy(first)
        for key, entry in entries.items():
            result[key] = entry
        return result
    if isinstance(first, list | tuple):
        members = [_map_columns(function, *column) for column in zip(*batches, strict=True)]
        return getattr(first, "_make", type(first))(members)
    if dataclasses.is_dataclass(first):
        result = copy.copy(first)
        for field in dataclasses.fields(first):
            column = (getattr(batch, field.name) for batch in batches)
            object.__setattr__(result, field.name, _map_columns(function, *column))
        return result
    if any(batch != first for batch in batches[1:]):
        raise ValueError(
            f"batches cannot be regrouped: {first!r} has no batch axis, and differs between them"
        )
    return first


def _length(batch: Any) -> int:
    lengths: set[int] = set()
    _map_columns(lambda column: lengths.add(len(column)), batch)
    if len(lengths) != 1:
        raise ValueError(
            f"to be regrouped, a batch needs one length on axis 0, but has {sorted(lengths) or 'none'}"
        )
    return lengths.pop()


def _concatenated(*columns: Any) -> Any:
    if isinstance(columns[0], _ARRAYS):
        return torch.cat(columns) if isinstance(columns[0], torch.Tensor) else np.concatenate(columns)
    return type(columns[0])(entry for column in columns for entry in column)


def _cut(batch: Any, start: int, stop: int) -> Any:
    return _map_columns(lambda column: column[start:stop], batch)


def regrouped(batches: Iterable[Any], size: int, drop_last: bool) -> Iterator[Any]:
    """The same samples in batches of `size`."""
    pieces, held = [], 0
    for batch in batches:
        start, length = 0, _length(batch)
        while start < length:
            taken = min(size - held, length - start)
            pieces.append(_cut(batch, start, start + taken))
            start, held = start + taken, held + taken
            if held == size:
                yield _map_columns(_concatenated, *pieces)
                pieces, held = [], 0
    if pieces and not drop_last:
        yield _map_columns(_concatenated, *pieces)
