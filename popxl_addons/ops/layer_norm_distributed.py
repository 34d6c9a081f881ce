"""Layer normalisation of rows that are split among replicas."""

from __future__ import annotations

import popxl
from popxl import ReplicaGrouping, Tensor, ops
from popxl.errors import DTypeError, ShapeError
from popxl.extending import portable
from popxl.ops.collectives import replicated_all_reduce
from popxl.ops.utils import widened_to_float
from popxl_addons._shared import group_or_all

__all__ = ["layer_norm_distributed"]


def _row_mean(t: Tensor, group: ReplicaGrouping) -> Tensor:
    return replicated_all_reduce(ops.mean(t, 1, keepdims=True), "mean", group)


@popxl.custom_op
def _layer_norm_distributed(
    t: Tensor, w: Tensor, b: Tensor, epsilon: float, group: ReplicaGrouping
) -> tuple[Tensor, Tensor, Tensor]:
    """The result, and for the gradient each row's mean and inverse standard deviation."""
    x = widened_to_float(t)
    mean = _row_mean(x, group)
    deviation = x - mean
    factor = ops.rsqrt(_row_mean(deviation * deviation, group) + epsilon)
    return ops.cast(deviation * factor * widened_to_float(w) + widened_to_float(b), t.dtype), mean, factor


@_layer_norm_distributed.gradient
def _(
    g: tuple[Tensor, ...],
    y: tuple[Tensor, ...],
    t: Tensor,
    w: Tensor,
    b: Tensor,
    epsilon: float,
    group: ReplicaGrouping,
) -> tuple[Tensor, Tensor, Tensor]:
    dy, (_, mean, factor) = widened_to_float(g[0]), y
    z, dz = (widened_to_float(t) - mean) * factor, dy * widened_to_float(w)
    local_means = ops.concat([ops.mean(term, 1, keepdims=True) for term in (dz, dz * z)], 1)
    # Only a second derivative reaches the two statistics.
    local_means = local_means + ops.concat([-g[1] / factor, g[2] * factor], 1) / t.shape[1]
    offset, slope = ops.split(replicated_all_reduce(local_means, "mean", group), 2, 1)
    return (dz - offset - z * slope) * factor, ops.sum(dy * z, 0), ops.sum(dy, 0)


@portable()
def layer_norm_distributed(
    t: Tensor, w: Tensor, b: Tensor, epsilon: float = 1e-5, group: ReplicaGrouping | None = None
) -> Tensor:
    """Layer norm, where each member of the group holds an equal range of the columns of `t`, `w` and `b`.

    The mean and variance span the whole group (by default all replicas), and are computed in float32.
    """
    if (t.rank, w.rank, b.rank) != (2, 1, 1):
        raise AssertionError(
            f"t, w and b need the ranks 2, 1 and 1, but are {t.shape}, {w.shape} and {b.shape}"
        )
    if not w.shape == b.shape == t.shape[1:]:
        raise ShapeError(f"w and b need an element per column of {t.shape}, but are {w.shape} and {b.shape}")
    if not t.dtype.is_floating_point:
        raise DTypeError(f"t must hold floats, not {t.dtype.name}. ops.cast converts it")
    y: Tensor = _layer_norm_distributed(t, w, b, epsilon, group_or_all(group))[0]
    return y
