"""Normalisation."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Literal

import popxl
from popxl import Tensor, ops
from popxl.importers.axes import reshaped
from popxl.importers.onnx.fusion import last_axis_layer_norm
from popxl.importers.onnx.node import Node
from popxl.importers.onnx.registry import operator
from popxl.importers.onnx.values import along, axis_of, cast, filled, scalar, sliced, widened


def row_statistics(x: Tensor, rows: int, epsilon: float) -> tuple[Tensor, Tensor]:
    """The mean and the inverse standard deviation of each of so many equal parts, in at least float32."""
    parts = widened(x).reshape((rows, x.nelms // max(rows, 1)))
    mean = ops.mean(parts, 1)
    return mean, ops.rsqrt(ops.mean(ops.square(parts - along(mean, 0, 2)), 1) + epsilon)


def _as_vector(parameter: Tensor, shape: Sequence[int]) -> Tensor:
    whole = parameter if parameter.shape == tuple(shape) else ops.broadcast_to(parameter, shape)
    return whole if whole.rank == 1 else whole.flatten()


@operator("LayerNormalization")
def layer_norm(
    node: Node,
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> tuple[Tensor, ...]:
    """The result and, if they are wanted, each row's mean and inverse standard deviation."""
    axis = axis_of(axis, x.rank)
    shape, bias = x.shape[axis:], scalar(0, x) if bias is None else bias
    if max(scale.rank, bias.rank) <= len(shape):
        y = last_axis_layer_norm(x, _as_vector(scale, shape), _as_vector(bias, shape), epsilon)
    else:
        ones, zeros = (filled((math.prod(shape),), value, x) for value in (1, 0))
        y = last_axis_layer_norm(x, ones, zeros, epsilon) * scale + bias
    if not (node.wants(1) or node.wants(2)):
        return (y,)
    statistics = row_statistics(x, math.prod(x.shape[:axis]), epsilon)
    return y, *(
        cast(t, node.dtype(stash_type)).reshape(x.shape[:axis] + (1,) * len(shape)) for t in statistics
    )


@operator("RMSNormalization")
def rms_norm(
    node: Node, x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Tensor:
    """`x` over the root of its mean square, times a scale."""
    shape = x.shape[axis_of(axis, x.rank) :]
    rows = x if len(shape) == 1 else x.reshape((-1, math.prod(shape)))
    is_fused = scale.rank <= len(shape) and scale.dtype is x.dtype
    y = ops.rms_norm(rows, _as_vector(scale, shape) if is_fused else filled(rows.shape[-1:], 1, x), epsilon)
    y = reshaped(y, x.shape)
    return y if is_fused else cast(y, scale.dtype) * scale


@operator("InstanceNormalization")
def _instance_norm(node: Node, x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float = 1e-5) -> Tensor:
    return ops.group_norm(x, scale, bias, x.shape[1], epsilon)


@operator("GroupNormalization")
def _group_norm(
    node: Node,
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Tensor:
    if scale.nelms != x.shape[1]:  # before opset 21, there is one for each group
        scale, bias = (ops.repeat_interleave(t, x.shape[1] // num_groups, 0) for t in (scale, bias))
    if not popxl.gir().options.groupNormStridedChannelGrouping:
        return ops.group_norm(x, scale, bias, num_groups, epsilon)
    # ONNX's groups are of neighbouring channels whatever that option says, and one channel cannot be strided.
    ones, zeros = (filled((num_groups,), value, x) for value in (1, 0))
    y = ops.group_norm(x.reshape((x.shape[0], num_groups, -1)), ones, zeros, num_groups, epsilon)
    return ops.add(y.reshape(x.shape) * along(scale, 1, x.rank), along(bias, 1, x.rank))


@operator("BatchNormalization")
def _batch_norm(
    node: Node,
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    var: Tensor,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
) -> tuple[Tensor, ...]:
    """Before opset 14, a node trains if it lists more than one output."""
    parameters = (scale, bias, mean, var)
    t = x if all(each.dtype is x.dtype for each in parameters) else widened(x)
    t = t if spatial and t.rank > 1 else t.reshape((x.shape[0], -1))
    scale, bias, *running = (cast(each if each.rank == 1 else each.flatten(), t.dtype) for each in parameters)
    if not training_mode and (node.opset >= 14 or node.output_count == 1):
        y, statistics = ops.batch_norm_inference(t, scale, bias, running[0], running[1], epsilon), []
    else:
        y, *batch = ops.batch_norm_training(t, scale, bias, epsilon)
        updated = [
            ops.detach(old * momentum + new * (1 - momentum)) for old, new in zip(running, batch, strict=True)
        ]
        statistics = [cast(each, mean.dtype).reshape(mean.shape) for each in (*updated, *batch)]
    return cast(reshaped(y, x.shape), x.dtype), *statistics


@operator("LpNormalization")
def _lp_norm(node: Node, x: Tensor, *, axis: int = -1, p: Literal[1, 2] = 2) -> Tensor:
    norm = (ops.l1 if p == 1 else ops.l2)(x, axis, keepdims=True)
    return x / ops.where(ops.equal(norm, scalar(0, x)), scalar(1, x), norm)


@operator("LRN")
def _local_response_norm(
    node: Node, x: Tensor, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Tensor:
    wide = widened(x)
    squares = ops.pad(
        wide * wide, [((size - 1) // 2, size // 2) if axis == 1 else (0, 0) for axis in range(x.rank)]
    )
    total = functools.reduce(
        ops.add, [sliced(squares, 1, start, start + x.shape[1]) for start in range(size)]
    )
    return cast(wide / (total * (alpha / size) + bias) ** beta, x.dtype)
