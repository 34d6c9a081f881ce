"""Cuts host arrays into a piece per replica, and joins the pieces again.

An `axis` always counts the axes of the whole array, never the leading axis of pieces, and may be negative.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal

import numpy as np

from popxl.extending import plain_array
from popxl.utils import Array

__all__ = [
    "handle_negative_axis",
    "pad_axis",
    "repeat",
    "repeat_axis",
    "repeat_shard",
    "shard",
    "shard2D",
    "split2D",
    "squeeze_safe",
    "tensor_parallel_input",
    "tensor_parallel_output",
    "unshard",
    "unshard2D",
    "unshard_arrays",
]


class _AxisError(IndexError, ValueError):
    """An axis that an array lacks. It is both kinds of error, as NumPy's is."""


def _axis_of(rank: int, axis: int) -> int:
    if not -rank <= axis < rank:
        raise _AxisError(f"an array of {rank} axes has no axis {axis}")
    return axis % rank


def _split(x: Array, n: int, axis: int) -> list[Array]:
    x = plain_array(x)
    length = x.shape[_axis_of(x.ndim, axis)]
    if n < 1 or length % n:
        raise ValueError(f"axis {axis} of the shape {x.shape} cannot be cut into {n} equal pieces")
    return np.split(x, n, axis)


def _stacked(pieces: Sequence[Array]) -> Array:
    return np.ascontiguousarray(np.stack(pieces))


def _data_parallel_size(tp: int, rf: int) -> int:
    if not 1 <= tp <= rf or rf % tp:
        raise ValueError(f"tp, {tp}, must divide the replication factor, {rf}")
    return rf // tp


def handle_negative_axis(x: Array, axis: int) -> int:
    """The axis of `x`, counted from the front. IndexError if it has no such axis."""
    return _axis_of(plain_array(x).ndim, axis)


def shard(x: Array, n: int, axis: int) -> Array:
    """`n` equal pieces of `axis`, stacked on a new first axis."""
    return _stacked(_split(x, n, axis))


def unshard(x: Array, axis: int) -> Array:
    """Undo `shard`."""
    x = plain_array(x)
    return np.concatenate(list(x), _axis_of(x.ndim - 1, axis))


def unshard_arrays(xs: Iterable[Array], axis: int) -> Array:
    """`unshard` for a list of pieces, each with a leading axis of size 1."""
    return unshard(np.concatenate([plain_array(x) for x in xs]), axis)


def split2D(x: Array, n_1: int, n_2: int, axis_1: int, axis_2: int) -> list[list[Array]]:
    """Views of `x`, where `[i][j]` is piece i of `axis_1` and piece j of `axis_2`."""
    return [_split(piece, n_2, axis_2) for piece in _split(x, n_1, axis_1)]


def shard2D(x: Array, n_1: int, n_2: int, axis_1: int, axis_2: int) -> Array:
    """The pieces of `split2D`, with `[i][j]` in row `i * n_2 + j`."""
    return _stacked([piece for row in split2D(x, n_1, n_2, axis_1, axis_2) for piece in row])


def unshard2D(x: Array, n_1: int, n_2: int, axis_1: int, axis_2: int) -> Array:
    """Undo `shard2D`."""
    x = plain_array(x)
    if len(x) != n_1 * n_2:
        raise ValueError(f"{n_1} by {n_2} pieces need {n_1 * n_2} rows, but the shape is {x.shape}")
    return unshard(np.stack([unshard(rows, axis_2) for rows in _split(x, n_1, 0)]), axis_1)


def repeat(x: Array, n: int, axis: int = 0) -> Array:
    """`n` copies, stacked on a new axis."""
    return np.repeat(np.expand_dims(plain_array(x), axis), n, axis)


def repeat_axis(x: Array, n: int, axis: int = 0) -> Array:
    """`n` copies, one after another along an existing axis."""
    return np.concatenate([plain_array(x)] * n, axis)


def repeat_shard(
    x: Array,
    n_repeats: int,
    n_shards: int,
    shard_axis: int,
    sharded_tensor: Literal["contiguous", "strided"] = "contiguous",
) -> Array:
    """`n_repeats * n_shards` rows, each a shard of `x`.

    With `"contiguous"`, the shards take turns. With `"strided"`, row j holds shard
    `(j % n_shards * n_repeats + j // n_shards) % n_shards`, which for equal counts is `j // n_shards`.
    """
    if sharded_tensor not in ("contiguous", "strided"):
        raise ValueError(f'sharded_tensor must be "contiguous" or "strided", not {sharded_tensor!r}')
    shards, rows = shard(x, n_shards, shard_axis), np.arange(n_repeats * n_shards)
    if sharded_tensor == "strided":
        rows = rows % n_shards * n_repeats + rows // n_shards
    return shards[rows % n_shards]


def tensor_parallel_input(
    input_data: Array, tp: int, rf: int, repeat_fn: Callable[[Array, int], Array] | None = None
) -> Array:
    """Lay out items for a Session, so that `tp` neighbouring replicas of the `rf` get the same one.

    `repeat_fn(copy, i)` may change the copy for rank i, which has an axis of size 1 after the items'. The
    result has the axes (host transfers, replicas, ...), without those of the first two that are 1.
    """
    items, per_transfer = plain_array(input_data), _data_parallel_size(tp, rf)
    if len(items) % per_transfer:
        raise ValueError(f"each transfer takes rf / tp = {per_transfer} items, but there are {len(items)}")
    copies = [items[:, np.newaxis]] * tp
    if repeat_fn is not None:
        copies = [repeat_fn(copy.copy(), rank) for rank, copy in enumerate(copies)]
    joined = np.concatenate(copies, axis=1)
    return squeeze_safe(joined.reshape(len(items) // per_transfer, rf, *joined.shape[2:]), (0, 1))


def tensor_parallel_output(
    output_data: Array,
    num_host_transfers: int,
    tp: int,
    rf: int,
    data_shape: Iterable[int],
    tp_identical: bool = True,
    true_num_host_transfers: int | None = None,
) -> Array:
    """Undo `tensor_parallel_input` on a Session's output, keeping the first `true_num_host_transfers`.

    The result has the axes (items, `*data_shape`), or (items, tp, `*data_shape`) unless `tp_identical`.
    """
    shape = (num_host_transfers, _data_parallel_size(tp, rf), tp, *data_shape)
    kept = plain_array(output_data).reshape(shape)[:true_num_host_transfers]
    items = kept.reshape(len(kept) * shape[1], *kept.shape[2:])
    return items[:, 0] if tp_identical else items


def pad_axis(x: Array, n: int, axis: int, value: Any = 0) -> Array:
    """`x` with `value` appended along `axis`, up to the length `n`."""
    x = plain_array(x)
    axis = _axis_of(x.ndim, axis)
    if x.shape[axis] > n:
        raise AssertionError(f"axis {axis} of the shape {x.shape} is already longer than {n}")
    widths = [(0, n - length if index == axis else 0) for index, length in enumerate(x.shape)]
    return np.pad(x, widths, constant_values=value)


def squeeze_safe(x: Array, axis: int | Iterable[int] | None = None) -> Array:
    """`x` without those of these axes (by default all) that have size 1."""
    x = plain_array(x)
    if axis is None:
        return x.squeeze()
    axes = {_axis_of(x.ndim, one) for one in (axis if isinstance(axis, Iterable) else [axis])}
    return x.squeeze(tuple(one for one in axes if x.shape[one] == 1))
