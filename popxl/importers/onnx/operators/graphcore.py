"""The operators that PopART's builder writes in the domain `ai.graphcore`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, NoReturn

import numpy as np

import popxl
from popxl import Tensor, ops
from popxl.errors import DeviceApplicationError
from popxl.extending import FLOAT_FORMATS, as_check, call_host
from popxl.importers.axes import reshaped
from popxl.importers.onnx.analysis import node_name
from popxl.importers.onnx.node import Node
from popxl.importers.onnx.operators.arithmetic import binary, unary
from popxl.importers.onnx.operators.indexing import in_range
from popxl.importers.onnx.operators.losses import checked_labels
from popxl.importers.onnx.operators.norms import row_statistics
from popxl.importers.onnx.registry import RULES, operator
from popxl.importers.onnx.statistics import RunningStatistic
from popxl.importers.onnx.values import Operand, Value, cast, filled, size_of, sliced
from popxl.ops.checks import broadcast_shapes
from popxl.ops.collectives import CollectiveOps, CommGroup, CommGroupType
from popxl.ops.composite import scalar
from popxl.ops.utils import widened_to_float

Reduction = Literal["Mean", "Sum", "None"]

unary("ai.graphcore.BitwiseNot", ops.bitwise_not)
unary("ai.graphcore.Detach", ops.detach)
unary("ai.graphcore.Expm1", ops.expm1)
unary("ai.graphcore.Gelu", ops.gelu)
unary("ai.graphcore.GeluErf", ops.geluerf)
unary("ai.graphcore.Log1p", ops.log1p)
unary("ai.graphcore.NearbyInt", ops.round)
unary("ai.graphcore.Nop", ops.identity)
unary("ai.graphcore.Round", ops.round)
unary("ai.graphcore.Swish", ops.swish)
binary("ai.graphcore.Atan2", ops.atan2)
binary("ai.graphcore.BitwiseAnd", ops.bitwise_and)
binary("ai.graphcore.BitwiseOr", ops.bitwise_or)
binary("ai.graphcore.BitwiseXnor", lambda a, b: ops.bitwise_not(ops.bitwise_xor(a, b)))
binary("ai.graphcore.BitwiseXor", ops.bitwise_xor)
binary("ai.graphcore.Fmod", ops.fmod)
binary("ai.graphcore.Remainder", ops.remainder)


def standard(op_type: str) -> Callable[..., Any]:
    """The rule of one of ONNX's own operators."""
    return RULES["", op_type].convert


@operator("ai.graphcore.DepthToSpace")
def _depth_to_space(node: Node, x: Operand, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> Value:
    if len(x.shape) != 4 or blocksize < 1 or x.shape[1] % blocksize**2:
        raise ValueError(
            f"the channels of the shape {x.shape} do not form blocks of {blocksize} by {blocksize}"
        )
    return standard("DepthToSpace")(node, x, blocksize=blocksize, mode=mode)


@operator("ai.graphcore.Slice")
def _slice(node: Node, x: Operand, *, starts: list[int], ends: list[int], axes: Sequence[int] = ()) -> Value:
    axes = axes or range(len(starts))
    if not len(starts) == len(ends) == len(axes):
        raise ValueError(f"it has {len(starts)} starts and {len(ends)} ends for {len(axes)} axes")
    return standard("Slice")(node, x, *map(np.array, (starts, ends, axes)))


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
def _scaled_add(
    node: Node,
    a: Tensor,
    b: Tensor,
    a_scale: Tensor | None = None,
    b_scale: Tensor | None = None,
    *,
    scale0: float = 1.0,
    scale1: float = 1.0,
) -> Tensor:
    return ops.scaled_add(
        a, b, scale0 if a_scale is None else a_scale, scale1 if b_scale is None else b_scale
    )


@operator("ai.graphcore.IncrementMod")
def _increment_mod(node: Node, x: Tensor, *, increment: float, modulus: float) -> Tensor:
    if x.dtype.itemsize == 8:  # which the op, being an IPU's, lacks
        return ops.fmod(x + scalar(increment, x), scalar(modulus, x))
    return ops.increment_mod(x, increment, modulus)


@operator("ai.graphcore.NormalizeImage")
def _normalize_image(
    node: Node, image: Tensor, offsets: Tensor, scales: Tensor, *, scale: float = 1.0
) -> Tensor:
    if image.shape[-1:] != (3,) or offsets.nelms != 3 or scales.nelms != 3:
        shapes = ", ".join(str(t.shape) for t in (image, offsets, scales))
        raise ValueError(
            f"its image, offsets and scales must have 3 channels last, but have the shapes {shapes}"
        )
    if not image.dtype.is_floating_point and image.dtype is not popxl.uint8:
        raise TypeError(f"its image must hold floats or uint8, not {image.dtype.name}")
    wide = widened_to_float(image)
    y = (wide * scale - cast(offsets, wide.dtype).flatten()) * cast(scales, wide.dtype).flatten()
    y = cast(y, image.dtype if image.dtype.is_floating_point else popxl.float16)
    return ops.pad(y, [(0, 0)] * (y.rank - 1) + [(0, 1)])


@operator("ai.graphcore.ShapedDropout")
def _shaped_dropout(node: Node, x: Operand, *, shape: list[int], ratio: float = 0.5) -> Operand:
    if not 0 <= ratio < 1:
        raise ValueError(f"its ratio must be in the interval [0,1), not {ratio:g}")
    if broadcast_shapes(tuple(shape), x.shape) != x.shape:
        raise ValueError(f"a mask of the shape {tuple(shape)} does not broadcast to {x.shape}")
    if not node.conversion.training or not ratio:
        return x
    return ops.shaped_dropout(node.tensor(x), node.new_seed(None), shape, ratio)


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
def _dynamic_slice(
    node: Node, x: Tensor, index: Tensor, like: Operand | None = None, *, at: Region
) -> Tensor:
    y = ops.dynamic_slice(x, at.starts(node, x, index), at.axes, at.sizes, bool(at.noOverlap))
    if like is not None and size_of(like) != y.nelms:
        raise ValueError(
            f"its slice of the shape {y.shape} cannot take its third input's shape, {like.shape}"
        )
    return y if like is None else reshaped(y, like.shape)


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
def _print_tensor(
    node: Node,
    x: Operand,
    *,
    print_gradient: int = 1,
    title: str = "",
    summariseThreshold: int = 1000,
    edgeItems: int = 3,
    maxLineWidth: int = 75,
    digits: int = 8,
    floatFormat: Literal[0, 1, 2, 3] = 0,
    separator: str = " ",
    openBracket: str = "[",
    closeBracket: str = "]",
) -> Tensor:
    layout = summariseThreshold, edgeItems, maxLineWidth, digits, FLOAT_FORMATS[floatFormat]
    t, title = node.tensor(x), title or node.proto.input[0]
    return ops.print_tensor(
        t, title, True, bool(print_gradient), *layout, separator, openBracket, closeBracket
    )


# The rules below take operands, because a node whose tensors are all constants would be folded.


@operator("ai.graphcore.Abort")
def _abort(node: Node, condition: Operand | None = None) -> tuple[()]:
    title = node.title if node_name(node.proto) else "an Abort node"
    cause = "" if condition is None else f", because {node.proto.input[0]!r} is not zero"

    @as_check
    def stop(replica: int) -> NoReturn:
        raise DeviceApplicationError(f"{title} stopped the run{cause}")

    call_host(stop, [], None if condition is None else ops.max(cast(node.tensor(condition), popxl.bool)))
    return ()


@operator("ai.graphcore.CopyVarUpdate")
def _copy_var_update(node: Node, weight: Operand, value: Operand) -> Tensor:
    old, new = node.tensor(weight), node.tensor(value)
    if old.spec != new.spec:
        raise ValueError(f"a value of {new.spec} cannot be stored in a weight of {old.spec}")
    return ops.detach(RunningStatistic(node, old).update(new, ()))


@operator("ai.graphcore.ReplicatedAllReduce")
def _replicated_all_reduce(
    node: Node,
    x: Operand,
    *,
    collectiveOperator: Literal[CollectiveOps, "local"] = "add",
    commGroup: Sequence[int] = (0, 0),
) -> Operand:
    """`commGroup` holds the number of a `CommGroupType`, and a size."""
    ir, (kind, size) = popxl.gir(), commGroup
    if collectiveOperator == "local":
        return x
    # Types are inferred with one replica, which is alone in any group.
    group = CommGroup(CommGroupType(kind), size).grouping(ir) if ir.replication_factor > 1 else None
    return ops.collectives.replicated_all_reduce(node.tensor(x), collectiveOperator, group)
