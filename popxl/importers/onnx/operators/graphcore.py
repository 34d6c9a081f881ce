"""The operators that PopART's builder writes in the domain `ai.graphcore`."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import popxl
from popxl import Tensor, ops
from popxl.importers.onnx.node import Node
from popxl.importers.onnx.operators.arithmetic import binary, unary
from popxl.importers.onnx.operators.indexing import in_range
from popxl.importers.onnx.operators.losses import checked_labels
from popxl.importers.onnx.operators.norms import row_statistics
from popxl.importers.onnx.registry import operator
from popxl.importers.onnx.values import Operand, Value, cast, filled, sliced
from popxl.ops.utils import widened_to_float

Reduction = Literal["Mean", "Sum", "None"]

unary("ai.graphcore.Detach", ops.detach)
unary("ai.graphcore.Expm1", ops.expm1)
unary("ai.graphcore.Gelu", ops.gelu)
unary("ai.graphcore.GeluErf", ops.geluerf)
unary("ai.graphcore.Log1p", ops.log1p)
unary("ai.graphcore.Nop", ops.identity)
unary("ai.graphcore.Round", ops.round)
unary("ai.graphcore.Swish", ops.swish)
binary("ai.graphcore.Atan2", ops.atan2)
binary("ai.graphcore.Fmod", ops.fmod)
binary("ai.graphcore.Remainder", ops.remainder)


@operator("ai.graphcore.IdentityLoss")
def _identity_loss(node: Node, x: Tensor, *, reduction: Reduction = "Mean") -> Tensor:
    return x if reduction == "None" else ops.sum(x) if reduction == "Sum" else ops.mean(x)


@operator("ai.graphcore.L1")
def _l1_loss(node: Node, x: Tensor, *, lambda_: float = 1.0, reduction: Reduction = "Mean") -> Tensor:
    return cast(_identity_loss(node, ops.abs(widened_to_float(x)) * lambda_, reduction=reduction), x.dtype)


@operator("ai.graphcore.Nll")
def _nll_loss(
    node: Node,
    probs: Tensor,
    labels: Tensor,
    *,
    ignoreIndex: int | None = None,
    inputIsLogProbability: int = 0,
    reduction: Reduction = "Mean",
) -> Tensor:
    labels = checked_labels(node, labels, probs.shape[-1], ignoreIndex, "ignoreIndex")
    return ops.nll_loss(probs, labels, ignoreIndex, reduction.lower(), bool(inputIsLogProbability))


@operator("ai.graphcore.GroupNormalization")
def _group_norm(
    node: Node, x: Tensor, scale: Tensor, bias: Tensor, *, num_groups: int, epsilon: float = 1e-5
) -> tuple[Tensor, ...]:
    y = ops.group_norm(x, scale, bias, num_groups, epsilon)
    if popxl.gir().options.groupNormStridedChannelGrouping:  # the statistics are of the groups that y used
        x = x.reshape((x.shape[0], x.shape[1] // num_groups, num_groups, -1)).transpose((0, 2, 1, 3))
    return y, *(cast(t, x.dtype) for t in row_statistics(x, x.shape[0] * num_groups, epsilon))


@operator("ai.graphcore.Scale")
def _scale(node: Node, x: Tensor, *, scale: float) -> Tensor:
    return cast(widened_to_float(x) * scale, x.dtype)


@operator("ai.graphcore.ScaledAdd")
def _scaled_add(node: Node, a: Tensor, b: Tensor, *, scale0: float = 1.0, scale1: float = 1.0) -> Tensor:
    return ops.scaled_add(a, b, scale0, scale1)


@operator("ai.graphcore.Subsample")
def _subsample(node: Node, x: Tensor, *, strides: list[int]) -> Tensor:
    return ops.subsample(x, strides)


@operator("ai.graphcore.Reverse")
def _reverse(node: Node, x: Tensor, *, dimensions: list[int]) -> Tensor:
    return functools.reduce(lambda t, axis: sliced(t, axis, None, None, -1), dimensions, x)


@operator("ai.graphcore.Init")
def _init(
    node: Node,
    *,
    data_type: int,
    shape: Sequence[int] = (),
    init_type: Literal[0, 1] = 1,
    batch_axis: int = -1,
) -> Tensor:
    """`data_type` is one of ONNX's element types."""
    return ops.init(shape, node.dtype(data_type), init_type="zero" if init_type else "undef")


class Region(NamedTuple):
    """The attributes of the operators on a part of a tensor whose start is known only at run time."""

    axes: list[int]
    sizes: list[int]
    noOverlap: int = 0

    def starts(self, node: Node, x: Tensor, index: Tensor) -> Tensor:
        """The starts, each of which must lie on its axis."""
        if not index.dtype.is_int or index.nelms != len(self.axes):
            return index  # the op says what is wrong, if anything
        starts = zip(ops.split(index.flatten(), len(self.axes)), self.axes, strict=True)
        return ops.concat([in_range(node, t, x.shape[i], what=f"a start on axis {i}") for t, i in starts])


@operator("ai.graphcore.DynamicSlice")
def _dynamic_slice(node: Node, x: Tensor, index: Tensor, *, at: Region) -> Tensor:
    return ops.dynamic_slice(x, at.starts(node, x, index), at.axes, at.sizes, bool(at.noOverlap))


@operator("ai.graphcore.DynamicUpdate")
def _dynamic_update(node: Node, x: Tensor, index: Tensor, update: Tensor, *, at: Region) -> Tensor:
    return ops.dynamic_update(x, at.starts(node, x, index), update, at.axes, at.sizes, bool(at.noOverlap))


@operator("ai.graphcore.DynamicAdd")
def _dynamic_add(node: Node, x: Tensor, index: Tensor, update: Tensor, *, at: Region) -> Tensor:
    return x + _dynamic_update(node, filled(x.shape, 0, x), index, update, at=at._replace(noOverlap=0))


@operator("ai.graphcore.DynamicZero")
def _dynamic_zero(node: Node, x: Tensor, index: Tensor, *, at: Region) -> Tensor:
    index, region = at.starts(node, x, index), (at.axes, at.sizes, bool(at.noOverlap))
    return ops.dynamic_update(x, index, filled(ops.dynamic_slice(x, index, *region).shape, 0, x), *region)


@operator("ai.graphcore.Call")
def _call(node: Node, *inputs: Value, callee: Any) -> tuple[Value, ...]:
    return tuple(node.scope.run(callee, inputs))


@operator("ai.graphcore.PrintTensor")
def _print_tensor(node: Node, x: Operand, *, print_gradient: int = 1, title: str = "") -> Tensor:
    return ops.print_tensor(node.tensor(x), title or node.proto.input[0], print_gradient=bool(print_gradient))
