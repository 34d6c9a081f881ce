"""Reductions, scans and selections along an axis."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

import numpy as np

import popxl
from popxl import Tensor, ops
from popxl.importers.onnx.node import Node
from popxl.importers.onnx.registry import operator
from popxl.importers.onnx.values import cast, filled, ints, sliced
from popxl.ops.checks import check_axis
from popxl.utils import Array


def _extreme(largest: bool, x: Tensor, axes: list[int], keepdims: bool) -> Tensor:
    """A maximum or a minimum, which of no elements is the type's limit."""
    if x.nelms:
        return (ops.amax if largest else ops.amin)(x, axes, keepdims)
    limits = np.iinfo(x.dtype.as_numpy()) if x.dtype.is_int else None
    low, high = (
        (limits.min, limits.max) if limits else (0, 1) if x.dtype is popxl.bool else (-math.inf, math.inf)
    )
    return filled(np.empty(x.shape).sum(tuple(axes), keepdims=keepdims).shape, low if largest else high, x)


def _log_sum_exp(x: Tensor, axes: list[int], keepdims: bool) -> Tensor:
    return (ops.logsumexp if x.nelms else ops.logsum)(x, axes, keepdims)


_OF_FLOATS: dict[str, Callable[..., Tensor]] = {
    "ReduceL2": ops.l2,
    "ReduceLogSum": ops.logsum,
    "ReduceLogSumExp": _log_sum_exp,
}
_REDUCTIONS: dict[str, Callable[..., Tensor]] = {
    **_OF_FLOATS,
    "ReduceL1": ops.l1,
    "ReduceMax": partial(_extreme, True),
    "ReduceMean": ops.mean,
    "ReduceMin": partial(_extreme, False),
    "ReduceProd": ops.prod,
    "ReduceSum": ops.sum,
    "ReduceSumSquare": ops.sumsquare,
}


@operator(*_REDUCTIONS)
def _reduce(
    node: Node, x: Tensor, axes: Array | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
) -> Tensor:
    function = _REDUCTIONS[node.proto.op_type]
    chosen = [] if axes is None else ints(axes)
    t = node.real(x) if x.dtype.is_int and node.proto.op_type in _OF_FLOATS else x
    if not chosen and (noop_with_empty_axes or not x.rank):  # the steps around the reduction still apply
        return cast(function(ops.unsqueeze(t, 0), [0], False), x.dtype)
    return cast(function(t, chosen or list(range(x.rank)), bool(keepdims)), x.dtype)


@operator("ArgMax", "ArgMin")
def _arg_extreme(
    node: Node, x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
) -> Tensor:
    find, axis = ops.argmax if node.proto.op_type == "ArgMax" else ops.argmin, check_axis(axis, x.rank)
    if not select_last_index:
        return cast(find(x, axis, bool(keepdims)), popxl.int64)
    return cast(x.shape[axis] - 1 - find(sliced(x, axis, None, None, -1), axis, bool(keepdims)), popxl.int64)


@operator("TopK")
def _top_k(
    node: Node, x: Tensor, k: Array, *, axis: int = -1, largest: int = 1, sorted: int = 1
) -> tuple[Tensor, Tensor]:
    values, indices = ops.topk(x, k.item(), check_axis(axis, x.rank), bool(largest), bool(sorted))
    return values, cast(indices, popxl.int64)


def _shifted(x: Tensor, axis: int, distance: int, fill: float) -> Tensor:
    widths = [(distance if each == axis else 0, 0) for each in range(x.rank)]
    return ops.pad(sliced(x, axis, 0, x.shape[axis] - distance), widths, "constant", fill)


@operator("LogCumSumExp", in_float32=True)
def _log_cum_sum_exp(node: Node, x: Tensor, *, axis: int = 0) -> Tensor:
    return ops.logcumsumexp(x, axis)


@operator("CumSum", "CumProd", in_float32=True)
def _cumulative(node: Node, x: Tensor, axis: Array, *, exclusive: int = 0, reverse: int = 0) -> Tensor:
    is_sum, at = node.proto.op_type == "CumSum", check_axis(axis.item(), x.rank)
    if not x.nelms:
        return x
    x = sliced(x, at, None, None, -1) if reverse else x
    x = _shifted(x, at, 1, 0 if is_sum else 1) if exclusive else x
    x = (ops.cumsum if is_sum else ops.cumprod)(x, at)
    return sliced(x, at, None, None, -1) if reverse else x
