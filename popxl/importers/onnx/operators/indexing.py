"""Gathers, scatters and masks. ONNX's negative indices count from the end, and popxl's do not."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Literal

import numpy as np

import popxl
from popxl import Tensor, ops
from popxl.extending import check_indices
from popxl.importers.onnx.node import Node
from popxl.importers.onnx.registry import operator
from popxl.importers.onnx.values import (
    FOLD_LIMIT,
    Operand,
    along,
    cast,
    filled,
    ints,
    numpy_dtype,
    picked,
    size_of,
)
from popxl.importers.tensors import from_front, leading_block
from popxl.ops.checks import check_axis
from popxl.ops.composite import scalar
from popxl.ops.utils import widened
from popxl.utils import Array

Reduction = Literal["none", "add", "mul", "max", "min", "mean"]


def in_range(node: Node, indices: Tensor, limit: int, low: int = 0, what: str = "an index") -> Tensor:
    """The indices. A run stops, and names the node, unless they are in `range(low, limit)`."""
    low = low if indices.dtype.is_signed else 0
    return check_indices(indices, limit, low=low, what=what, advice=f"It is an input of {node.title}")


def positions_of(node: Node, indices: Operand, size: int, skips: bool = False) -> Operand:
    """Indices counted from the front, and checked. With `skips`, a bad one of a tensor stays out of range."""
    if isinstance(indices, Tensor):
        return from_front(indices if skips else in_range(node, indices, size, -size), size)
    if (outside := (indices < -size) | (indices >= size)).any():
        raise ValueError(f"the index {indices[outside][0]} is out of range for the size {size}")
    return np.where(indices < 0, indices + size, indices)


@operator("Gather")
def _gather(node: Node, x: Operand, indices: Operand, *, axis: int = 0) -> Operand:
    axis = check_axis(axis, len(x.shape))
    at = positions_of(node, indices, x.shape[axis])
    if isinstance(at, np.ndarray) and not at.ndim:
        result: Operand = picked(x, axis, int(at))
        return result
    is_small = size_of(x) * size_of(at) <= FOLD_LIMIT * x.shape[axis]
    if is_small and isinstance(at, np.ndarray) and isinstance(x, np.ndarray):
        return np.take(x, at, axis)
    return ops.gather(node.tensor(x), node.positions(at), axis, zero_OOR=True)


@operator("GatherElements")
def _gather_elements(node: Node, x: Tensor, indices: Operand, *, axis: int = 0) -> Tensor:
    axis = check_axis(axis, x.rank)
    x = leading_block(x, (*indices.shape[:axis], x.shape[axis], *indices.shape[axis + 1 :]))
    return ops.take_along_axis(
        x, node.positions(positions_of(node, indices, x.shape[axis])), axis, zero_OOR=True
    )


def _rows(node: Node, indices: Operand, sizes: Sequence[int], skips: bool = False) -> Tensor:
    """The row-major position of each tuple of coordinates. With `skips` it is -1 if one is out of range."""
    dtype = popxl.int32 if math.prod(sizes) < 2**31 else popxl.int64
    rows = ops.broadcast_to(popxl.constant(0, dtype), indices.shape[:-1])
    for axis, size in enumerate(sizes):
        at = node.positions(positions_of(node, picked(indices, len(indices.shape) - 1, axis), size, skips))
        earlier, rows = rows, rows * size + cast(at, dtype)
        if skips:
            is_outside = ops.less(at, scalar(0, at)) | ops.greater_equal(at, scalar(size, at))
            rows = ops.masked_fill(rows, is_outside | ops.less(earlier, scalar(0, earlier)), -1)
    return rows


@operator("GatherND")
def _gather_nd(node: Node, x: Tensor, indices: Operand, *, batch_dims: int = 0) -> Tensor:
    end = batch_dims + indices.shape[-1]
    if end > x.rank or indices.shape[:batch_dims] != x.shape[:batch_dims]:
        raise ValueError(f"indices of the shape {indices.shape} do not fit the shape {x.shape}")
    batch, sizes, rest = math.prod(x.shape[:batch_dims]), x.shape[batch_dims:end], x.shape[end:]
    rows = _rows(node, indices, sizes).reshape((batch, math.prod(indices.shape[batch_dims:-1]), 1))
    table = x.reshape((batch, math.prod(sizes), math.prod(rest)))
    return ops.take_along_axis(table, rows, 1, zero_OOR=True).reshape((*indices.shape[:-1], *rest))


def _scattered(x: Tensor, indices: Tensor, updates: Tensor, axis: int, reduction: str) -> Tensor:
    """The indices have the updates' rank, and broadcast to them."""
    if not updates.nelms:
        return x
    if reduction == "mean" and x.dtype is not x.dtype.compute_dtype:
        return cast(_scattered(widened(x), indices, widened(updates), axis, reduction), x.dtype)
    if reduction == "mean":
        counts = _scattered(filled(x.shape, 1, x), indices, filled(updates.shape, 1, x), axis, "add")
        total = _scattered(x, indices, updates, axis, "add")
        return ops.floor_divide(total, counts) if x.dtype.is_int else ops.div(total, counts)
    return ops.scatter_reduce(updates, indices, "sum" if reduction == "add" else reduction, x, axis)


@operator("ScatterElements", "Scatter")
def _scatter_elements(
    node: Node, x: Tensor, indices: Operand, updates: Tensor, *, axis: int = 0, reduction: Reduction = "none"
) -> Tensor:
    axis = check_axis(axis, x.rank)
    at = node.positions(positions_of(node, indices, x.shape[axis], skips=True))
    return _scattered(x, at, leading_block(updates, indices.shape), axis, reduction)


@operator("ScatterND")
def _scatter_nd(
    node: Node, x: Tensor, indices: Operand, updates: Tensor, *, reduction: Reduction = "none"
) -> Tensor:
    sizes, rest = x.shape[: indices.shape[-1]], x.shape[indices.shape[-1] :]
    if updates.shape != (*indices.shape[:-1], *rest):
        raise ValueError(f"updates {updates.shape} at indices {indices.shape} do not fit the shape {x.shape}")
    rows, width = _rows(node, indices, sizes, skips=True), math.prod(rest)
    table, new = x.reshape((math.prod(sizes), width)), updates.reshape((rows.nelms, width))
    return _scattered(table, rows.reshape((rows.nelms, 1)), new, 0, reduction).reshape(x.shape)


@operator("TensorScatter")
def _tensor_scatter(
    node: Node,
    cache: Tensor,
    update: Tensor,
    starts: Tensor | None = None,
    *,
    axis: int = -2,
    mode: Literal["linear", "circular"] = "linear",
) -> Tensor:
    axis = check_axis(axis, cache.rank)
    at = ops.arange(update.shape[axis], dtype=popxl.int32 if starts is None else starts.dtype)
    at = at.reshape([at.nelms if each == axis else 1 for each in range(cache.rank)])
    at = at if starts is None else at + along(starts, 0, cache.rank)
    at = at % cache.shape[axis] if mode == "circular" else in_range(node, at, cache.shape[axis])
    return _scattered(cache, at, update, axis, "none")


@operator("Compress")
def _compress(node: Node, x: Operand, condition: Array, *, axis: int | None = None) -> Operand:
    x = x.reshape((size_of(x),)) if axis is None else x
    return _gather(node, x, np.flatnonzero(condition), axis=axis or 0)


@operator("OneHot")
def _one_hot(node: Node, indices: Tensor, depth: Array, values: Tensor, *, axis: int = -1) -> Tensor:
    (classes,) = ints(depth)
    # A float that is cast saturates, and so stays out of range.
    is_short = indices.dtype.is_floating_point or np.can_cast(numpy_dtype(indices), np.int32)
    at = from_front(cast(indices, popxl.int32) if is_short else indices, classes)
    return ops.onehot(at, popxl.constant(classes), values, axis)


@operator("Trilu")
def _trilu(node: Node, x: Tensor, k: Operand | None = None, *, upper: int = 1) -> Tensor:
    if not x.nelms:
        return x
    if not isinstance(k, Tensor):
        return (ops.triu if upper else ops.tril)(x, 0 if k is None else k.item())
    rows, columns = (ops.arange(size, dtype=k.dtype) for size in x.shape[-2:])
    is_kept = (ops.greater_equal if upper else ops.less_equal)(columns - along(rows, 0, 2), k.reshape(()))
    return ops.where(is_kept, x, scalar(0, x))


@operator("ReverseSequence")
def _reverse_sequence(
    node: Node, x: Tensor, lengths: Tensor, *, batch_axis: Literal[0, 1] = 1, time_axis: Literal[0, 1] = 0
) -> Tensor:
    steps = along(ops.arange(x.shape[time_axis], dtype=lengths.dtype), time_axis, x.rank)
    ends = along(in_range(node, lengths, x.shape[time_axis] + 1, what="a length"), batch_axis, x.rank)
    return ops.take_along_axis(x, ops.where(ops.less(steps, ends), ends - 1 - steps, steps), time_axis)
