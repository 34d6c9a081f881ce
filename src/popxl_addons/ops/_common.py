"""What several ops share."""

from __future__ import annotations

import popxl
from popxl import ReplicaGrouping, Tensor
from popxl.ops.utils import cast_if_needed


def widened(t: Tensor) -> Tensor:
    """`t` in the precision that it is computed in: float32, or float64 for float64."""
    return t if t.dtype is popxl.float64 else cast_if_needed(t, popxl.float32)


def column(t: Tensor) -> Tensor:
    """A value per row, shaped to broadcast along the rows."""
    return t.reshape_((t.nelms, 1))


def group_or_all(group: ReplicaGrouping | None) -> ReplicaGrouping:
    """The grouping, where None means one group of all replicas."""
    if group is not None and not isinstance(group, ReplicaGrouping):
        raise TypeError(f"a grouping must come from ir.replica_grouping(), unlike {group!r}")
    return popxl.gir().replica_grouping() if group is None else group
