"""Normalisation."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

import popxl
from popxl import Tensor, ops
from popxl.importers.axes import reshaped
from popxl.importers.onnx.fusion import last_axis_layer_norm
from popxl.importers.onnx.node import Node
from popxl.importers.onnx.registry import operator
from popxl.importers.onnx.statistics import RunningStatistic
from popxl.importers.onnx.values import Value, along, cast, filled, sliced
from popxl.ops.checks import check_axis
from popxl.ops.composite import scalar
from popxl.ops.utils import widened


class Norm(NamedTuple):
    """The attributes of the layer and RMS norms."""

    axis: int = -1
    epsilon: float = 1e-5
    stash_type: int = 1


def row_statistics(x: Tensor, rows: int, epsilon: float) -> tuple[Tensor, Tensor]:
    """The mean and the inverse standard deviation of each of so many equal parts, in at least float32."""
    parts = widened(x).reshape((rows, x.nelms // max(rows, 1)))
    mean = ops.mean(parts, 1)
    return mean, ops.rsqrt(ops.mean(ops.square(parts - along(mean, 0, 2)), 1) + epsilon)


def _as_vector(parameter: Tensor, shape: Sequence[int]) -> Tensor:
    whole = parameter if parameter.shape == tuple(shape) else ops.broadcast_to(parameter, shape)
    return whole if whole.rank == 1 else whole.flatten()


@operator("LayerNormalization")
def _layer_norm(node: Node, x: Tensor, scale: Tensor, bias: Tensor | None = None, *, norm: Norm) -> Value:
    """The result and, if they are wanted, each row's mean and inverse standard deviation."""
    axis, epsilon = check_axis(norm.axis, x.rank), norm.epsilon
    shape, bias = x.shape[axis:], scalar(0, x) if bias is None else bias
    if max(scale.rank, bias.rank) <= len(shape):
        y = last_axis_layer_norm(x, _as_vector(scale, shape), _as_vector(bias, shape), epsilon)
    else:
        wide = widened(x)
        ones, zeros = (filled((math.prod(shape),), value, wide) for value in (1, 0))
        y = last_axis_layer_norm(wide, ones, zeros, epsilon) * widened(scale) + widened(bias)
        y = cast(y, x.dtype)
    if not (node.wants(1) or node.wants(2)):
        return y
    statistics = row_statistics(x, math.prod(x.shape[:axis]), epsilon)
    kept = x.shape[:axis] + (1,) * len(shape)
    return y, *(cast(t, node.dtype(norm.stash_type)).reshape(kept) for t in statistics)


@operator("RMSNormalization")
def _rms_norm(node: Node, x: Tensor, scale: Tensor, *, norm: Norm) -> Tensor:
    """`x` over the root of its mean square, times a scale."""
    shape, epsilon = x.shape[check_axis(norm.axis, x.rank) :], norm.epsilon
    rows = x if len(shape) == 1 else x.reshape((-1, math.prod(shape)))
    if scale.rank <= len(shape) and scale.dtype is x.dtype:
        return reshaped(ops.rms_norm(rows, _as_vector(scale, shape), epsilon), x.shape)
    rows, factor = widened(rows), widened(scale)
    y = reshaped(ops.rms_norm(rows, filled(rows.shape[-1:], 1, rows), epsilon), x.shape)
    return cast(cast(y, factor.dtype) * factor, scale.dtype)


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
    groups = widened(x).reshape((x.shape[0], num_groups, -1))
    ones, zeros = (filled((num_groups,), value, groups) for value in (1, 0))
    y = ops.group_norm(groups, ones, zeros, num_groups, epsilon).reshape(x.shape)
    return cast(y * along(widened(scale), 1, x.rank) + along(widened(bias), 1, x.rank), x.dtype)


@operator("BatchNormalization", "ai.graphcore.BatchNormalization")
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
    """Before opset 14, a node trains if it lists more than one output. Graphcore's keeps an unbiased variance."""
    trains = training_mode or (node.opset < 14 and node.output_count > 1)
    kept = [RunningStatistic(node, each) for each in (mean, var)]
    parameters = (scale, bias, *(each.value for each in kept))
    is_plain = not trains and all(each.dtype is x.dtype for each in parameters)
    dtype = x.dtype if is_plain else x.dtype.compute_dtype
    t = x if spatial and x.rank > 1 else x.reshape((x.shape[0], -1))
    scale, bias, *running = (cast(each if each.rank == 1 else each.flatten(), dtype) for each in parameters)
    statistics = []
    if trains:
        y, *batch = ops.batch_norm_training(t, scale, bias, epsilon)
        count, estimates = t.nelms // max(t.shape[1], 1), list(batch)
        if node.proto.domain == "ai.graphcore":
            estimates[1] = batch[1] * (count / max(count - 1, 1))
        for each, old, new in zip(kept, running, estimates, strict=True):
            statistics.append(each.update(old * momentum + new * (1 - momentum), parameters[:2]))
        statistics += [
            reshaped(cast(new, old.dtype), old.shape) for new, old in zip(batch, (mean, var), strict=True)
        ]
    else:
        y = ops.batch_norm_inference(t, scale, bias, running[0], running[1], epsilon)
    return reshaped(y, x.shape), *statistics


@operator("MeanVarianceNormalization", in_float32=True)
def _mean_variance_norm(
    node: Node, x: Tensor, *, axes: Sequence[int] = (0, 2, 3), epsilon: float = 1e-9
) -> Tensor:
    """ONNX's own definition subtracts the squared mean from the mean square, which cancels."""
    axes = axes or range(x.rank)
    rough = x - ops.mean(x, axes, keepdims=True)
    deviation = rough - ops.mean(rough, axes, keepdims=True)  # takes out the rounding of the first mean
    norm = ops.l2(deviation, axes, keepdims=True)
    return ops.div(deviation, norm * math.sqrt(norm.nelms / max(x.nelms, 1)) + epsilon)


@operator("LpNormalization", in_float32=True)
def _lp_norm(node: Node, x: Tensor, *, axis: int = -1, p: Literal[1, 2] = 2) -> Tensor:
    norm = (ops.l1 if p == 1 else ops.l2)(x, axis, keepdims=True)
    return x / ops.where(ops.equal(norm, scalar(0, x)), scalar(1, x), norm)


@operator("LRN", in_float32=True)
def _local_response_norm(
    node: Node, x: Tensor, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Tensor:
    widths = [((size - 1) // 2, size // 2) if axis == 1 else (0, 0) for axis in range(x.rank)]
    squares = ops.pad(x * x, widths)
    total = functools.reduce(ops.add, [sliced(squares, 1, i, i + x.shape[1]) for i in range(size)])
    return ops.div(x, (total * (alpha / size) + bias) ** beta)
