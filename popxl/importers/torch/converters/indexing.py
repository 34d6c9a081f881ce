"""Reads and writes at positions that tensors hold."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from popxl import dtypes, ops
from popxl.extending import check_indices
from popxl.importers.axes import permuted, reshaped
from popxl.importers.tensors import leading_block
from popxl.importers.torch.converters.reductions import p_norm
from popxl.importers.torch.converters.registry import (
    Call,
    Operand,
    Unsupported,
    as_tensor,
    at_least_1d,
    broadcast,
    converts,
    filled,
    positions_of,
)
from popxl.tensor import Tensor

Indices = Sequence[Tensor | None]


def _checked_gather(t: Tensor, index: Tensor, axis: int = 0) -> Tensor:
    return ops.gather(t, check_indices(index, t.shape[axis]), axis, zero_OOR=True)


@converts("embedding")
def _embedding(c: Call, weight: Tensor, ids: Tensor, padding: int, by_frequency: bool, _: bool) -> Tensor:
    if by_frequency:
        raise Unsupported
    rows = _checked_gather(weight, ids)
    if padding < 0:
        return rows
    is_padding = ops.equal(ops.unsqueeze(ids, -1), as_tensor(padding, ids.dtype))
    return ops.where(is_padding, ops.detach(rows), rows)


@converts("embedding_renorm")
def _renormalised(c: Call, weight: Tensor, ids: Tensor, limit: float, order: float) -> Tensor:
    ids = ops.flatten(ids)
    rows = ops.utils.widened(_checked_gather(weight, ids))
    norms = ops.unsqueeze(p_norm(rows, order), -1)
    rows = ops.where(ops.greater(norms, as_tensor(limit, norms.dtype)), rows * (limit / (norms + 1e-7)), rows)
    return ops.scatter_reduce(as_tensor(rows, weight.dtype), ids, "none", weight)


@converts("index_select")
def _index_select(c: Call, t: Tensor, dim: int, index: Tensor) -> Tensor:
    return reshaped(_checked_gather(at_least_1d(t), at_least_1d(index), dim), c.shape)


@converts("gather")
def _gather(c: Call, t: Tensor, dim: int, index: Tensor, _: bool) -> Tensor:
    t = at_least_1d(t)
    positions = check_indices(at_least_1d(index), t.shape[dim])
    extent = list(positions.shape)
    extent[dim] = t.shape[dim]
    return reshaped(ops.take_along_axis(leading_block(t, extent), positions, dim, zero_OOR=True), index.shape)


@converts("one_hot")
def _one_hot(c: Call, t: Tensor, classes: int) -> Tensor:
    return ops.equal(ops.unsqueeze(check_indices(t, classes), -1), as_tensor(np.arange(classes), t.dtype))


class _Subscript:
    """NumPy's advanced indexing, as a lookup along one axis into which the indexed axes are merged."""

    def __init__(self, c: Call, t: Tensor, indices: Indices) -> None:
        given = {axis: index for axis, index in enumerate(indices) if index is not None}
        if any(index.dtype in (dtypes.bool, dtypes.uint8) for index in given.values()):
            raise Unsupported("what a mask selects depends on the data. Use torch.where")
        axes, others = list(given), [axis for axis in range(t.rank) if axis not in given]
        self.axis = axes[0] if axes[-1] - axes[0] == len(axes) - 1 else 0
        self._order = [*others[: self.axis], *axes, *others[self.axis :]]
        self._sizes = [t.shape[axis] for axis in self._order]
        self.before, self.after = self._sizes[: self.axis], self._sizes[self.axis + len(axes) :]
        merged = math.prod(t.shape[axis] for axis in axes)
        self.table = reshaped(permuted(t, self._order), (*self.before, merged, *self.after))
        is_unchecked = "_unsafe" in c.op._schema.name  # PyTorch's decompositions promise to stay in range
        self.positions, *later = (positions_of(given[axis], t.shape[axis], is_unchecked) for axis in axes)
        for axis, positions in zip(axes[1:], later, strict=True):
            self.positions = self.positions * t.shape[axis] + positions

    def restored(self, table: Tensor) -> Tensor:
        """A tensor like `table`, in the shape that was indexed."""
        return permuted(reshaped(table, self._sizes), np.argsort(self._order).tolist())


@converts("index.Tensor _unsafe_index")
def _index(c: Call, t: Tensor, indices: Indices) -> Tensor:
    subscript = _Subscript(c, t, indices)
    return ops.gather(subscript.table, subscript.positions, subscript.axis, zero_OOR=True)


@converts("index_put _unsafe_index_put")
def _index_put(c: Call, t: Tensor, indices: Indices, values: Tensor, accumulate: bool) -> Tensor:
    values = as_tensor(values, t.dtype)
    (axis, mask), *others = [(axis, index) for axis, index in enumerate(indices) if index is not None]
    if mask.dtype is dtypes.bool and not others:
        trailing = t.rank - axis - mask.rank
        is_broadcast = math.prod(values.shape[: max(values.rank - trailing, 0)]) == 1
        if is_broadcast:
            mask = reshaped(mask, mask.shape + (1,) * trailing)
            values = reshaped(values, values.shape[max(values.rank - trailing, 0) :])
            return ops.where(mask, t + values if accumulate else values, t)
    subscript = _Subscript(c, t, indices)
    before, positions, after = subscript.before, subscript.positions, subscript.after
    selected = (*before, *positions.shape, *after)
    values = broadcast(reshaped(values, values.shape[max(values.rank - len(selected), 0) :]), selected)
    values = reshaped(values, (*before, positions.nelms, *after))
    combine = "sum" if accumulate else "none"
    written = ops.scatter_reduce(values, ops.flatten(positions), combine, subscript.table, subscript.axis)
    return subscript.restored(written)


@converts("index_fill")
def _index_fill(c: Call, t: Tensor, dim: int, index: Tensor, value: Operand) -> Tensor:
    t = at_least_1d(t)
    size, trailing = t.shape[dim], t.rank - 1 - dim % t.rank
    marks = _scattered(filled((size,), 0, dtypes.int32), 0, positions_of(index, size), 1, "none")
    is_filled = reshaped(as_tensor(marks, dtypes.bool), (size,) + (1,) * trailing)
    return reshaped(ops.where(is_filled, as_tensor(value, t.dtype), t), c.shape)


converts("take")(lambda c, t, index: ops.gather(ops.flatten(t), positions_of(index, t.nelms), zero_OOR=True))


@converts("put")
def _put(c: Call, t: Tensor, index: Tensor, values: Tensor, accumulate: bool) -> Tensor:
    return reshaped(
        _index_put(c, ops.flatten(t), [ops.flatten(index)], ops.flatten(values), accumulate), t.shape
    )


def _scattered(t: Tensor, dim: int, index: Tensor, source: Operand, combine: str) -> Tensor:
    index, values = at_least_1d(index), as_tensor(source, t.dtype)
    values = leading_block(values, index.shape) if values.rank else broadcast(values, index.shape)
    return reshaped(ops.scatter_reduce(values, index, combine, at_least_1d(t), dim), t.shape)


@converts("scatter.src scatter.value scatter_add")
def _scatter(c: Call, t: Tensor, dim: int, index: Tensor, source: Operand) -> Tensor:
    combine = "sum" if c.op is torch.ops.aten.scatter_add.default else "none"
    return _scattered(t, dim, check_indices(index, at_least_1d(t).shape[dim]), source, combine)


@converts("scatter.reduce scatter.value_reduce")
def _scatter_combining(c: Call, t: Tensor, dim: int, index: Tensor, source: Operand, reduce: str) -> Tensor:
    index = check_indices(index, at_least_1d(t).shape[dim])
    (t,) = c.promoted(t)
    return _scattered(t, dim, index, source, {"add": "sum", "multiply": "mul"}[reduce])


@converts("scatter_reduce", values_only=True)
def _scatter_reduce(
    c: Call, t: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, include_self: bool
) -> Tensor:
    index = check_indices(index, at_least_1d(t).shape[dim])
    if not include_self:
        limits: Any = np.iinfo(t.dtype.as_numpy()) if t.dtype.is_int else None
        low, high = (limits.min, limits.max) if limits else (-math.inf, math.inf)
        t = _scattered(t, dim, index, {"amax": low, "amin": high, "prod": 1}.get(reduce, 0), "none")
    if combine := {"amax": "max", "amin": "min", "prod": "mul"}.get(reduce):
        return _scattered(t, dim, index, source, combine)
    total = _scattered(t, dim, index, source, "sum")
    if reduce == "sum":
        return total
    counts = _scattered(filled(t.shape, include_self, t.dtype), dim, index, 1, "sum")
    counts = ops.maximum(counts, as_tensor(1, t.dtype))
    return ops.floor_divide(total, counts) if t.dtype.is_int else total / counts


@converts("index_reduce", values_only=True)
def _index_reduce(c: Call, t: Tensor, dim: int, index: Tensor, source: Tensor, *options: Any) -> Tensor:
    source = at_least_1d(source)
    index = reshaped(index, (index.nelms,) + (1,) * (source.rank - 1 - dim % source.rank))
    return _scatter_reduce(c, t, dim, broadcast(index, source.shape), source, *options)


@converts("masked_scatter")
def _masked_scatter(c: Call, t: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    if not source.nelms:
        return broadcast(t, c.shape)
    counts = ops.cumsum(ops.flatten(broadcast(as_tensor(mask, dtypes.int32), c.shape)))
    return ops.where(mask, reshaped(ops.gather(ops.flatten(source), counts - 1, zero_OOR=True), c.shape), t)


@converts("embedding_bag")
def _embedding_bag(
    c: Call,
    weight: Tensor,
    ids: Tensor,
    offsets: Tensor,
    by_frequency: bool,
    mode: int,
    sparse: bool,
    factors: Tensor | None,
    has_last_offset: bool,
    padding: int | None = None,
) -> tuple[Tensor | None, ...]:
    if by_frequency:
        raise Unsupported("scale_grad_by_freq is not supported")
    rows = _checked_gather(weight, ids)
    rows = rows if factors is None else rows * ops.unsqueeze(factors, -1)
    starts = _scattered(filled((ids.nelms + 1,), 0, dtypes.int32), 0, offsets, 1, "sum")
    bags, (count, width) = ops.slice(ops.cumsum(starts), stop=ids.nelms) - 1, c.shape
    if padding is not None:  # those rows go to a spare bag
        bags = ops.masked_fill(bags, ops.equal(ids, as_tensor(padding % weight.shape[0], ids.dtype)), count)
    index, empty = broadcast(ops.unsqueeze(bags, -1), rows.shape), filled((count + 1, width), 0, rows.dtype)
    if mode == 2:  # only the first of equal rows gets the gradient
        largest = ops.gather(
            _scatter_reduce(c, empty, 0, index, ops.detach(rows), "amax", False), bags, zero_OOR=True
        )
        numbers = broadcast(as_tensor(np.arange(ids.nelms)[:, None], dtypes.int32), rows.shape)
        none = filled(empty.shape, ids.nelms, dtypes.int32)
        firsts = _scattered(
            none, 0, index, ops.masked_fill(numbers, ops.less(rows, largest), ids.nelms), "min"
        )
        reduced = ops.take_along_axis(rows, firsts, 0, zero_OOR=True)
    else:
        reduced = _scatter_reduce(c, empty, 0, index, rows, ("sum", "mean")[mode], include_self=False)
    return ops.slice(reduced, stop=count), None, None, None


@converts("histc")
def _histogram(c: Call, t: Tensor, bins: int, low: float, high: float) -> Tensor:
    t = ops.utils.widened_to_float(ops.flatten(ops.detach(t)))
    start, end = (ops.min(t), ops.max(t)) if low == high else (as_tensor(v, t.dtype) for v in (low, high))
    margin = ops.cast(ops.equal(start, end), t.dtype)
    start, end = start - margin, end + margin
    positions = ops.clip(ops.cast((t - start) * bins / (end - start), dtypes.int32), 0, bins - 1)
    is_counted = ops.greater_equal(t, start) & ops.less_equal(t, end)
    return _scattered(filled((bins,), 0, dtypes.int32), 0, positions, is_counted, "sum")
