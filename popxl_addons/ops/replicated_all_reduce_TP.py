"""The sums that begin and end a tensor-parallel block. Groups default to all replicas."""

from __future__ import annotations

from popxl import ReplicaGrouping, Tensor
from popxl_addons.ops.replicated_strided_collectives import all_reduce

__all__ = [
    "replicated_all_reduce",
    "replicated_all_reduce_identical_grad_inputs",
    "replicated_all_reduce_identical_inputs",
]

_OPS = ("add",)


def replicated_all_reduce(t: Tensor, op: str = "add", group: ReplicaGrouping | None = None) -> Tensor:
    """The sum over the group. The gradient is summed too."""
    return all_reduce(t, op, _OPS, group)


def replicated_all_reduce_identical_inputs(
    t: Tensor, op: str = "add", group: ReplicaGrouping | None = None
) -> Tensor:
    """`t`, which every member holds alike. Only the gradient is summed, so this begins a block."""
    return all_reduce(t, op, _OPS, group, forward=False)


def replicated_all_reduce_identical_grad_inputs(
    t: Tensor, op: str = "add", group: ReplicaGrouping | None = None
) -> Tensor:
    """The sum over the group. The gradient, which every member holds alike, passes through: this ends a block."""
    return all_reduce(t, op, _OPS, group, backward=False)
