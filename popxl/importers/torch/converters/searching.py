"""Searches in sorted tensors, and the ops that are built on them."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from popxl import dtypes, ops
from popxl.extending import check_indices
from popxl.importers.axes import moved, reshaped
from popxl.importers.torch.converters.registry import (
    Call,
    Operand,
    as_tensor,
    at_least_1d,
    converts,
    dtype_of,
    filled,
)
from popxl.tensor import Tensor


def _comparable(c: Call, a: Operand, b: Operand) -> list[Tensor]:
    """An op's first two arguments, in either order, in the dtype that PyTorch compares them in."""
    dtype = dtype_of(torch.result_type(*c.examples[:2]))
    return [as_tensor(t, dtypes.int32 if dtype is dtypes.bool else dtype) for t in (a, b)]


@converts("searchsorted")
def _search(
    c: Call,
    edges: Tensor,
    t: Operand,
    _: bool,
    right: bool,
    side: str | None = None,
    order: Tensor | None = None,
) -> Tensor:
    if order is not None:
        edges = ops.take_along_axis(edges, check_indices(order, edges.shape[-1]), -1, zero_OOR=True)
    edges, values = _comparable(c, edges, t)
    return ops.searchsorted(edges, values, right or side == "right")


converts("bucketize")(lambda c, t, edges, *options: _search(c, edges, t, *options))


@converts("isin")
def _is_in(c: Call, elements: Operand, members: Operand, _: bool, invert: bool) -> Tensor:
    t, table = _comparable(c, elements, members)
    if not table.nelms:
        return filled(c.shape, invert, dtypes.bool)
    table = ops.sort(ops.flatten(table))
    nearest = ops.gather(table, ops.clip(ops.searchsorted(table, t), 0, table.nelms - 1), zero_OOR=True)
    return (ops.not_equal if invert else ops.equal)(nearest, t)


@converts("histogram")
def _histogram(c: Call, t: Tensor, bins: Tensor | int, *options: Any) -> tuple[Tensor, Tensor]:
    *span, weights, is_density = options
    t = ops.detach(ops.flatten(t))
    if isinstance(bins, Tensor):
        edges = ops.detach(bins)
    else:
        low, high = (
            as_tensor(v, t.dtype) for v in span[0] or ((ops.min(t), ops.max(t)) if t.nelms else (0, 1))
        )
        margin = ops.cast(ops.equal(low, high), t.dtype) / 2
        low, high, steps = low - margin, high + margin, np.arange(bins + 1)
        ends = ops.where(as_tensor(steps < (bins + 1) // 2, dtypes.bool), low, high)  # as in `linspace`
        edges = ends + (high - low) / bins * as_tensor(steps - bins * (steps >= (bins + 1) // 2), t.dtype)
    places = ops.searchsorted(edges, t, right=True) - 1
    places = ops.masked_fill(places, ops.equal(t, edges[-1]), c.shape[0] - 1)
    weights = filled(t.shape, 1, t.dtype) if weights is None else ops.detach(ops.flatten(weights))
    counts = ops.scatter_reduce(weights, places, "sum", axis_size=c.shape[0])  # which skips places outside
    return counts / ops.sum(counts) / (edges[1:] - edges[:-1]) if is_density else counts, edges


def _owners(ends: Tensor, count: int) -> Tensor:
    """For each of `count` places, which of the runs with these ends it is in."""
    return ops.searchsorted(ends, as_tensor(np.arange(count), ends.dtype), right=True)


@converts("repeat_interleave.Tensor")
def _repeated_positions(c: Call, repeats: Tensor, size: int) -> Tensor:
    repeats = as_tensor(check_indices(repeats, size + 1, what="a number of repeats"), dtypes.int32)
    advice = "It must equal output_size"
    total = check_indices(ops.sum(repeats), size + 1, low=size, what="a sum of repeats", advice=advice)
    return _owners(ops.minimum(ops.cumsum(repeats), total), size)  # the check runs only if its result is used


@converts("nonzero_static")
def _nonzero_static(c: Call, t: Tensor, size: int, fill: int) -> Tensor:
    if not t.nelms:
        return filled(c.shape, fill, c.dtype)
    counts = ops.cumsum(ops.flatten(as_tensor(as_tensor(t, dtypes.bool), dtypes.int32)))
    places = as_tensor(ops.unsqueeze(_owners(counts, size), 1), c.dtype)
    strides = t.nelms // np.cumprod(t.shape)
    coordinates = places / as_tensor(strides, c.dtype) % as_tensor(t.shape, c.dtype)
    return ops.masked_fill(coordinates, ops.equal(places, as_tensor(t.nelms, c.dtype)), fill)


@converts("mode.default")
def _mode(c: Call, t: Tensor, dim: int, _: bool) -> tuple[Any, ...]:
    """The least of the commonest values, at its last position."""
    rows = moved(at_least_1d(as_tensor(t, dtypes.int32) if t.dtype is dtypes.bool else t), dim, -1)
    order = ops.argsort(rows)
    ascending = ops.take_along_axis(ops.detach(rows), order, -1, zero_OOR=True)
    earlier_equals = as_tensor(np.arange(rows.shape[-1]), dtypes.int32) - ops.searchsorted(
        ascending, ascending
    )
    positions = ops.take_along_axis(order, ops.argmax(earlier_equals, -1, keepdim=True), -1, zero_OOR=True)
    return reshaped(ops.take_along_axis(rows, positions, -1, zero_OOR=True), c.shape), reshaped(
        positions, c.shape
    )
