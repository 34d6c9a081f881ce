"""The all-reduce with a gradient, in which either direction may skip the exchange."""

from __future__ import annotations

from collections.abc import Sequence

import popxl
from popxl import ReplicaGrouping, Tensor
from popxl.errors import CoreError
from popxl.extending import not_a_tensor, portable
from popxl.ops.collectives import CollectiveOps, replicated_all_reduce
from popxl_addons._shared import group_or_all


def check_op(op: str, allowed: Sequence[str]) -> None:
    """Raise unless the reduction is one of these."""
    if op not in allowed:
        raise CoreError(f"op must be {' or '.join(map(repr, allowed))}, not {op!r}")


@popxl.custom_op
def _all_reduce(
    t: Tensor, op: CollectiveOps, group: ReplicaGrouping, forward: bool, backward: bool
) -> Tensor:
    return replicated_all_reduce(t, op, group) if forward else t


@_all_reduce.gradient
def _(
    g: Tensor, y: Tensor, t: Tensor, op: CollectiveOps, group: ReplicaGrouping, forward: bool, backward: bool
) -> object:
    return _all_reduce(g, op, group, backward, forward)


@portable()
def all_reduce(
    t: Tensor,
    op: str,
    allowed: Sequence[str],
    group: ReplicaGrouping | None,
    *,
    forward: bool = True,
    backward: bool = True,
) -> Tensor:
    """Reduce the value if `forward` and its gradient if `backward`, with an `op` that is `allowed`."""
    check_op(op, allowed)
    if not isinstance(t, Tensor):
        raise not_a_tensor("`t` must be a tensor", t)
    result: Tensor = _all_reduce(t, op, group_or_all(group), forward, backward)
    return result
