"""Looks up labels in logits that hold only a range of the classes."""

from __future__ import annotations

import popxl
from popxl import Tensor, ops
from popxl.errors import DTypeError, ShapeError


def check_shard(logits: Tensor, indices: Tensor) -> None:
    """The logits are a matrix of floats, with an integer index per row."""
    if logits.rank != 2 or indices.shape != logits.shape[:1]:
        raise ShapeError(
            f"the logits must be (rows, classes) and the indices (rows,), not {logits.shape} and {indices.shape}"
        )
    if not logits.dtype.is_floating_point or not indices.dtype.is_int:
        raise DTypeError(
            f"the logits must be floats and the indices integers, not {logits.dtype.name} and {indices.dtype.name}"
        )


def column(t: Tensor) -> Tensor:
    """A value per row, shaped to broadcast along the rows."""
    return t.reshape_((t.nelms, 1))


def is_below(indices: Tensor, count: int) -> Tensor:
    """Whether each index lies in `range(count)`."""
    unsigned = popxl.uint64 if indices.dtype in (popxl.int64, popxl.uint64) else popxl.uint32
    return ops.less(ops.cast(indices, unsigned), popxl.constant(count, unsigned))  # negative ones become huge


def at_indices(logits: Tensor, indices: Tensor, available_memory_proportion: float | None = None) -> Tensor:
    """Each row's entry at its index, or 0 if that is out of range."""
    picked = ops.groupedgather(logits, indices, 1, len(logits), available_memory_proportion, zero_OOR=True)
    return picked.reshape_(indices.shape)
