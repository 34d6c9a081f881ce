"""Computes with `Padded` tensors. A scatter or a reduction then gives a fixed shape again."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from popxl import Tensor, ops
from popxl.importers.onnx.adapters import Call, adapts
from popxl.importers.onnx.operators.indexing import in_range
from popxl.importers.onnx.operators.run_time_shapes import broadcast
from popxl.importers.onnx.padded import Padded, aligned
from popxl.importers.onnx.values import Value, cast, ints
from popxl.ops.checks import check_axis
from popxl.ops.composite import scalar
from popxl.ops.utils import widened

_ELEMENTWISE = """
    Abs Acos Acosh Add And Asin Asinh Atan Atanh BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXor Cast Ceil Celu
    Clip Cos Cosh Div Elu Equal Erf Exp Expm1 Floor Gelu Greater GreaterOrEqual HardSigmoid HardSwish Identity IsInf
    IsNaN LeakyRelu Less LessOrEqual Log Log1p Max Mean Min Mish Mod Mul Neg Not Or Pow PRelu Reciprocal Relu Round
    Selu Sigmoid Sign Sin Sinh Softplus Softsign Sqrt Sub Sum Swish Tan Tanh ThresholdedRelu Where Xor
"""

# The padding that changes no result.
_NEUTRAL = {
    **dict.fromkeys(
        ("ReduceL1", "ReduceL2", "ReduceLogSum", "ReduceMean", "ReduceSum", "ReduceSumSquare"), 0
    ),
    **dict.fromkeys(("ArgMax", "ReduceLogSumExp", "ReduceMax"), -math.inf),
    **dict.fromkeys(("ArgMin", "ReduceMin"), math.inf),
    "ReduceProd": 1,
}


@adapts(_ELEMENTWISE)
def _elementwise(call: Call, *operands: Value) -> Value:
    if (found := broadcast(call, operands)) is None:
        return None
    (y,), like = call.run(*found[0]), found[1]
    return like.holding(y, like.axis + y.rank - len(like.shape)) if like else y


@adapts("CastLike")
def _cast_like(call: Call, x: Value, like: Value) -> Value:
    (y,) = call.run(fill=None)
    return x.holding(y) if isinstance(x, Padded) else y


@adapts(" ".join(_NEUTRAL))
def _reduce(call: Call, x: Value, *_: Value) -> Value:
    kind = call.node.proto.op_type
    is_search = kind.startswith("Arg")
    given = call["axis" if is_search else "axes"]
    if isinstance(given, Tensor | Padded) or (is_search and call["select_last_index"]):
        return None
    axes = [check_axis(axis, len(x.shape)) for axis in ([] if given is None else ints(given))]
    if not axes and not call["noop_with_empty_axes"]:
        axes = list(range(len(x.shape)))
    if x.axis not in axes:
        return x.holding(
            call.run()[0], x.axis - (0 if call["keepdims"] else sum(axis < x.axis for axis in axes))
        )
    fill: Any = _NEUTRAL[kind]
    if math.isinf(fill) and not x.data.dtype.is_floating_point:
        fill = fill > 0 if x.dtype == np.bool_ else getattr(np.iinfo(x.dtype), "max" if fill > 0 else "min")
    if kind != "ReduceMean":
        return call.run(fill=fill)[0]
    total = ops.sum(widened(x.filled(0)), axes, bool(call["keepdims"]))
    count = x.length * math.prod(x.shape[axis] for axis in set(axes) - {x.axis})
    return cast(ops.div(total, cast(ops.maximum(count, scalar(1, count)), total.dtype)), x.data.dtype)


@adapts("Softmax LogSoftmax")
def _softmax(call: Call, x: Padded) -> Value:
    rank, is_old = len(x.shape), call.node.opset < 13
    axis = check_axis((min(1, rank - 1) if is_old else -1) if call["axis"] is None else call["axis"], rank)
    is_across = x.axis >= axis if is_old else x.axis == axis
    return x.holding(call.run(fill=-math.inf if is_across else 1)[0])


@adapts("MatMul Gemm LayerNormalization RMSNormalization")
def _by_rows(call: Call, x: Value, *others: Value) -> Value:
    """The padded axis comes before those that the operator mixes, and the other operands do not span it."""
    kind, rank = call.node.proto.op_type, len(x.shape)
    if any(isinstance(each, Padded) for each in others) or (kind == "Gemm" and call["transA"]):
        return None
    if x.axis >= (check_axis(call["axis"], rank) if kind.endswith("Normalization") else rank - 1):
        return None
    shapes = [each.shape for each in others if each is not None]
    if kind in ("MatMul", "Gemm"):
        shapes[0] = (*shapes[0][:-2], 1, 1)
    if any(
        len(shape) > rank or shape[x.axis - rank :][:1] != (1,)
        for shape in shapes
        if len(shape) >= rank - x.axis
    ):
        return None
    return tuple(map(x.holding, call.run()))


@adapts("NegativeLogLikelihoodLoss SoftmaxCrossEntropyLoss")
def _loss(call: Call, scores: Value, labels: Value, weight: Value = None) -> Value:
    if isinstance(weight, Padded) or any(isinstance(x, Padded) and x.axis for x in (scores, labels)):
        return None
    (scores, labels), like = aligned(call.node, [scores, labels], [0, 0])
    if like is None:
        return tuple(call.run(scores, labels))
    ignored = -1 if call["ignore_index"] is None else call["ignore_index"]
    if call["ignore_index"] is None:
        labels = labels.holding(in_range(call.node, labels.filled(0), scores.shape[1], what="a label"))
    results = call.run(scores, labels.filled(ignored), ignore_index=ignored)
    return tuple(like.holding(y) if y.rank else y for y in results)


@adapts("Gather")
def _gather(call: Call, x: Value, indices: Value) -> Value:
    axis = check_axis(call["axis"], len(x.shape))
    if isinstance(x, Padded) and x.axis == axis:
        at = indices.filled(0) if isinstance(indices, Padded) else call.node.tensor(indices)
        length = cast(x.length, at.dtype)
        at = ops.where(ops.less(at, scalar(0, at)), at + length, at)
        at = ops.masked_fill(at, ops.greater_equal(at, length), -1)
        at = indices.holding(at).filled(0) if isinstance(indices, Padded) else at
        (y,) = call.run(x.data, in_range(call.node, at, x.bound))
    elif isinstance(x, Padded):
        if isinstance(indices, Padded):
            return None
        return x.holding(call.run(fill=None)[0], x.axis + (len(indices.shape) - 1) * (x.axis > axis))
    else:
        (y,) = call.run(fill=0)
    return indices.holding(y, axis + indices.axis) if isinstance(indices, Padded) else y


@adapts("GatherND")
def _gather_nd(call: Call, x: Value, indices: Value) -> Value:
    if isinstance(x, Padded) or not call["batch_dims"] <= indices.axis < len(indices.shape) - 1:
        return None
    return indices.holding(call.run(fill=0)[0])


@adapts("GatherElements")
def _gather_elements(call: Call, x: Value, indices: Value) -> Value:
    if not isinstance(x, Padded):
        axis = check_axis(call["axis"], len(x.shape))
        fits = indices.axis == axis or indices.bound <= x.shape[indices.axis]
        return indices.holding(call.run(fill=0)[0]) if fits else None
    if x.axis == check_axis(call["axis"], len(x.shape)) or getattr(indices, "axis", x.axis) != x.axis:
        return None
    operands, like = aligned(call.node, [x, indices], [x.axis] * 2)
    (y,) = call.run(*operands, fill=0)
    return like.holding(y) if like else y


@adapts("ScatterND ScatterElements")
def _scatter(call: Call, x: Value, indices: Value, updates: Value) -> Value:
    """The padding's indices are out of range, which a scatter skips."""
    if isinstance(x, Padded):
        return None
    axis, *others = {each.axis for each in (indices, updates) if isinstance(each, Padded)}
    if call.node.proto.op_type == "ScatterND":
        fits = axis < len(indices.shape) - 1
    else:
        fits = axis == check_axis(call["axis"], len(x.shape))
    if others or not fits:
        return None
    (indices, updates), like = aligned(call.node, [indices, updates], [axis, axis])
    return call.run(x, indices.filled(max(x.shape)) if like else indices, updates)[0]
