"""What a back end provides for collectives. They only move data, so they take every dtype.

An unused collective is pruned whole, before it expands. Its exchanges then count as effects: the rest of the group
may need them, even where inlining shows that this replica does not.
"""

from __future__ import annotations

from popxl import dtypes, ops
from popxl._ir import Family, ReplicaGrouping, Tensor, TensorSpec
from popxl.ops.define import Result, op

__all__ = ["replication_index"]


@op(family=Family.COLLECTIVE, grouped=True, effect=True)
def all_gather_rows(t: Tensor, group: ReplicaGrouping) -> Result:
    """A matrix whose row j is the flattened `t` of the group's member j."""
    return Result(TensorSpec((group.group_size, t.nelms), t.dtype), group=group)


@op(family=Family.COLLECTIVE, grouped=True, effect=True)
def all_to_all_rows(t: Tensor, group: ReplicaGrouping) -> Result:
    """`t` has a row per member. On the member of rank r, row j of the result is row r of member j's `t`."""
    return Result(t.spec, group=group)


@op(family=Family.COLLECTIVE, grouped=True, effect=True)
def receive_from(t: Tensor, senders: tuple[int, ...], group: ReplicaGrouping) -> Result:
    """On the member of rank r, the `t` of the member of rank `senders[r]`. Each member is listed once."""
    return Result(t.spec, senders=tuple(senders), group=group)


receive_from.gradient(
    lambda g, senders, group: receive_from(
        g, tuple(sorted(range(len(senders)), key=senders.__getitem__)), group
    )
)
all_gather_rows.gradient(lambda g, t, group: ops.sum(all_to_all_rows(g, group), 0).reshape_(t.shape))
all_to_all_rows.gradient(lambda g, group: all_to_all_rows(g, group))


@op(differentiable=False)
def replication_index() -> Result:
    """The index of the replica that runs the op, among all replicas, as an int32 scalar."""
    return Result(TensorSpec((), dtypes.int32))
