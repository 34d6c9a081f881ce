"""The cross-entropy of logits that are split by class among the IPUs within a replica."""

from __future__ import annotations

from collections.abc import Sequence

import popxl
from popxl import Tensor, ops
from popxl.errors import ShapeError
from popxl.extending import IGNORE_INDEX_ADVICE, check_indices, portable
from popxl.ops.composite import keep_where
from popxl.ops.utils import cast_if_needed, widened
from popxl_addons.ops.cross_entropy_sharded_loss import at_indices, check_shard, is_below

__all__ = ["cross_entropy_sharded_wr_loss"]


@portable()
def cross_entropy_sharded_wr_loss(
    logits: Sequence[Tensor],
    indices: Sequence[Tensor],
    ipus: Sequence[int] | None = None,
    *,
    ignore_index: int | None = None,
) -> Tensor:
    """The loss of each row, on the first IPU. Only two numbers per row leave each of the others.

    Args:
        logits: Consecutive ranges of the classes, each `(rows, classes in the range)`.
        indices: A copy of the `(rows,)` labels for each range, **not** shifted.
        ipus: Where each range is, by default the IPUs of the logits.
        ignore_index: The label of rows that get a loss of 0. Any other that names no class stops the run.
    """
    places = [t.ipu for t in logits] if ipus is None else list(ipus)
    if not logits or not len(logits) == len(indices) == len(places):
        raise ValueError(
            f"each of the {len(logits)} logits needs indices and an IPU, "
            f"but there are {len(indices)} and {len(places)}"
        )
    summaries, first_class = [], 0
    for shard, labels, ipu in zip(logits, indices, places, strict=True):
        check_shard(shard, labels)
        if len(shard) != len(logits[0]):
            raise ShapeError(f"the logits must share their rows, but {len(logits[0])} != {len(shard)}")
        with popxl.ipu(ipu):
            x = widened(shard)
            labels = labels if labels.dtype.itemsize >= 4 else ops.cast(labels, popxl.int32)
            summary = ops.stack([ops.logsumexp(x, 1), at_indices(x, labels - first_class)])
        summaries.append(summary if ipu == places[0] else ops.ipu_copy(summary, places[0]))
        first_class += shard.shape[1]
    with popxl.ipu(places[0]):
        gathered = ops.stack(summaries, 1)
        losses = ops.logsumexp(gathered[0], 0) - ops.sum(gathered[1], 0)
        labels = check_indices(indices[0], first_class, ignore_index, 0, "a label", IGNORE_INDEX_ADVICE)
        kept = is_below(labels, first_class)
        if ignore_index is not None and 0 <= ignore_index < first_class:
            kept = kept & ops.not_equal(labels, popxl.constant(ignore_index, labels.dtype))
        return cast_if_needed(keep_where(kept, losses), logits[0].dtype)
