"""The cross-entropy of logits that are split by class among replicas."""

from __future__ import annotations

import popxl
from popxl import ReplicaGrouping, Tensor, ops
from popxl.errors import DTypeError, ShapeError
from popxl.extending import IGNORE_INDEX_ADVICE, check_indices, portable
from popxl.ops.checks import check_proportion
from popxl.ops.collectives import replicated_all_reduce
from popxl.ops.composite import keep_where
from popxl.ops.utils import cast_if_needed, widened
from popxl_addons._shared import group_or_all

__all__ = ["cross_entropy_sharded_loss"]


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


@popxl.custom_op
def _cross_entropy_sharded(
    logits: Tensor, indices: Tensor, ignored: Tensor | None, group: ReplicaGrouping, proportion: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Each row's loss, and the two terms of its logsumexp, which spare the gradient any collective."""
    # A bad label is too high for the first range, or too low for the last.
    classes, what = logits.shape[1] * group.group_size, "a label, less its range's first class,"
    indices = check_indices(indices, classes, ignored, logits.shape[1] - classes, what, IGNORE_INDEX_ADVICE)
    x = widened(logits)
    peak = replicated_all_reduce(ops.max(x, 1), "max", group)
    log_sum = ops.log(replicated_all_reduce(ops.sum(ops.exp(x - column(peak)), 1), "add", group))
    losses = peak - widened(at_indices(logits, indices, proportion)) + log_sum
    own = keep_where(is_below(indices, logits.shape[1]), losses)
    return replicated_all_reduce(own, "add", group), peak, log_sum


@popxl.custom_op
def _softmax_statistic(t: Tensor) -> Tensor:
    return t


_softmax_statistic.gradient(lambda *_: {})  # makes a second derivative an error: the rule below covers one


@_cross_entropy_sharded.gradient
def _(
    g: tuple[Tensor, ...], y: tuple[Tensor, ...], logits: Tensor, indices: Tensor, *_: object
) -> dict[str, Tensor]:
    peak, log_sum = (column(_softmax_statistic(t)) for t in y[1:])
    probabilities = ops.exp(widened(logits) - peak - log_sum)
    return {"logits": column(g[0]) * (probabilities - _one_hot(indices, logits.shape[1], g[0].dtype))}


def _one_hot(indices: Tensor, classes: int, dtype: popxl.dtype) -> Tensor:
    labels = indices if indices.dtype.itemsize >= 4 else ops.cast(indices, popxl.int32)
    return ops.cast(ops.equal(column(labels), ops.arange(classes, dtype=labels.dtype)), dtype)


def _shifted(label: int, classes: int, group: ReplicaGrouping) -> Tensor:
    """A label of the whole vocabulary, as this replica's indices have it."""
    rank = ops.cast(ops.replication_index(), popxl.int32) / group.stride % group.group_size
    return label - rank * classes


@portable()
def cross_entropy_sharded_loss(
    logits: Tensor,
    indices: Tensor,
    ignore_index: Tensor | int | None = None,
    replica_grouping: ReplicaGrouping | None = None,
    reduction: str = "mean",
    available_memory_proportion: float = 0.4,
) -> Tensor:
    """The loss over all classes, which every member of the group gets. Its gradient needs no collective.

    Args:
        logits: `(rows, classes / group size)`, this replica's range of the classes.
        indices: `(rows,)`, the labels minus the range's first class. They may be negative or have wrapped.
            A label that is in no replica's range, and is not ignored, stops the run.
        ignore_index: The label of rows that count for nothing. A tensor is already shifted, as `indices` are.
            An int is not: it is shifted here, by the replica's rank times the width of `logits`.
        replica_grouping: The replicas that share the classes, by default all.
        reduction: `"mean"`, `"sum"` or `"none"`.
        available_memory_proportion: Steers an IPU's planner.
    """
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f"reduction must be 'mean', 'sum' or 'none', not {reduction!r}")
    check_shard(logits, indices)
    check_proportion(available_memory_proportion)
    group = group_or_all(replica_grouping)
    if ignore_index is not None:
        if not isinstance(ignore_index, Tensor):
            ignore_index = _shifted(ignore_index, logits.shape[1], group)
        ignore_index = cast_if_needed(ignore_index, indices.dtype)
    losses, _, _ = _cross_entropy_sharded(logits, indices, ignore_index, group, available_memory_proportion)
    count: Tensor | int = len(losses)
    if ignore_index is not None:
        kept = ops.not_equal(indices, ignore_index)
        losses, count = keep_where(kept, losses), ops.clip(ops.sum(ops.cast(kept, losses.dtype)), 1)
    if reduction != "none":
        losses = ops.sum(losses) / count if reduction == "mean" else ops.sum(losses)
    return cast_if_needed(losses, logits.dtype)
