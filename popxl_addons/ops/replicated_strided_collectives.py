"""Collectives over groups of any stride, which reduce by `"add"` or `"mean"`. Groups default to all replicas."""

from __future__ import annotations

from collections.abc import Sequence

import popxl
from popxl import ReplicaGrouping, Tensor
from popxl.errors import CoreError
from popxl.extending import not_a_tensor, portable
from popxl.ops import collectives
from popxl.ops.collectives import CollectiveOps
from popxl_addons._shared import group_or_all
from popxl_addons.graph import GraphWithNamedArgs
from popxl_addons.named_tensors import NamedTensors
from popxl_addons.rts import named_graph

__all__ = [
    "replicated_all_gather_strided",
    "replicated_all_reduce_strided",
    "replicated_all_reduce_strided_graph",
    "replicated_all_reduce_strided_identical_grad_inputs",
    "replicated_all_reduce_strided_identical_inputs",
    "replicated_reduce_scatter_strided",
]

_OPS = ("add", "mean")


def _check_op(op: str, allowed: Sequence[str]) -> None:
    """Raise unless the reduction is one of these."""
    if op not in allowed:
        raise CoreError(f"op must be {' or '.join(map(repr, allowed))}, not {op!r}")


@popxl.custom_op
def _all_reduce(
    t: Tensor, op: CollectiveOps, group: ReplicaGrouping, forward: bool, backward: bool
) -> Tensor:
    return collectives.replicated_all_reduce(t, op, group) if forward else t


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
    _check_op(op, allowed)
    if not isinstance(t, Tensor):
        raise not_a_tensor("`t` must be a tensor", t)
    result: Tensor = _all_reduce(t, op, group_or_all(group), forward, backward)
    return result


def replicated_all_reduce_strided(t: Tensor, op: str = "add", group: ReplicaGrouping | None = None) -> Tensor:
    """Reduce `t` over the group. The gradient is reduced likewise."""
    return all_reduce(t, op, _OPS, group)


def replicated_all_reduce_strided_identical_inputs(
    t: Tensor, op: str = "add", group: ReplicaGrouping | None = None
) -> Tensor:
    """`t`, which every member holds alike. Only the gradient is reduced."""
    return all_reduce(t, op, _OPS, group, forward=False)


def replicated_all_reduce_strided_identical_grad_inputs(
    t: Tensor, op: str = "add", group: ReplicaGrouping | None = None
) -> Tensor:
    """Reduce `t` over the group. The gradient, which every member holds alike, passes through."""
    return all_reduce(t, op, _OPS, group, backward=False)


def replicated_all_reduce_strided_graph(
    tensors: NamedTensors, op: str = "add", group: ReplicaGrouping | None = None, use_io_tiles: bool = False
) -> tuple[GraphWithNamedArgs, list[str]]:
    """A graph that reduces each tensor over the group, and its outputs' names.

    With `use_io_tiles`, the inputs are copied to the IO tiles, and the outputs stay there.
    """
    return named_graph("all_reduce", tensors, lambda _, t: all_reduce(t, op, _OPS, group), use_io_tiles)


@portable()
def replicated_all_gather_strided(t: Tensor, group: ReplicaGrouping | None = None) -> Tensor:
    """The members' flattened tensors in rank order, reshaped to `t.meta_shape` if any.

    The members' gradients are summed.
    """
    return collectives.replicated_all_gather(t, group=group, output_shape="meta_shape", sum_gradients=True)


def replicated_reduce_scatter_strided(
    t: Tensor,
    op: CollectiveOps = "add",
    group: ReplicaGrouping | None = None,
    configure_output_for_replicated_tensor_sharding: bool = False,
) -> Tensor:
    """This replica's flat, zero-padded slice of the reduction.

    If it is configured for sharding, the slice has `t`'s shape as its `meta_shape`.
    """
    _check_op(op, _OPS)
    return collectives.replicated_reduce_scatter(
        t, op, group, configure_output_for_replicated_tensor_sharding
    )
