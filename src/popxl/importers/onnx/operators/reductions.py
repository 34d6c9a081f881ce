"""Reductions, scans and selections along an axis."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

import popxl
from popxl import Tensor, ops
from popxl.importers import functions
from popxl.importers.onnx.node import Node
from popxl.importers.onnx.registry import operator
from popxl.importers.onnx.values import axis_of, cast, filled, ints, sliced, widened
from popxl.utils import Array


def _extreme(function: Callable[..., Tensor], of_nothing: int) -> Callable[..., Tensor]:
    """A maximum or a minimum that also takes bools, and no elements. `of_nothing` is the sign of the latter's."""

    def reduce(x: Tensor, axes: list[int], keepdims: bool) -> Tensor:
        if x.dtype is popxl.bool:
            return ops.cast(reduce(ops.cast(x, popxl.uint8), axes, keepdims), popxl.bool)
        if x.nelms:
            return function(x, axes, keepdims)
        limits = np.iinfo(x.dtype.as_numpy()) if x.dtype.is_int else None
        bound = of_nothing * math.inf if limits is None else limits.max if of_nothing > 0 else limits.min
        return filled(ops.sum(x, axes, keepdims).shape, bound, x)

    return reduce


def _of_floats(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda x, axes, keepdims: cast(
        function(widened(x) if x.dtype.is_int else x, axes, keepdims), x.dtype
    )


def _log_sum_exp(x: Tensor, axes: list[int], keepdims: bool) -> Tensor:
    return (ops.logsumexp if x.nelms else ops.logsum)(x, axes, keepdims)


_REDUCTIONS: dict[str, Callable[..., Tensor]] = {
    "ReduceL1": ops.l1,
    "ReduceL2": _of_floats(ops.l2),
    "ReduceLogSum": _of_floats(ops.logsum),
    "ReduceLogSumExp": _of_floats(_log_sum_exp),
    "ReduceMax": _extreme(ops.max, -1),
    "ReduceMean": ops.mean,
    "ReduceMin": _extreme(ops.min, 1),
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
    if not chosen and (noop_with_empty_axes or not x.rank):  # the steps around the reduction still apply
        return function(ops.unsqueeze(x, 0), [0], False)
    return function(x, chosen or list(range(x.rank)), bool(keepdims))


@operator("ArgMax", "ArgMin")
def _arg_extreme(
    node: Node, x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
) -> Tensor:
    find, axis = ops.argmax if node.proto.op_type == "ArgMax" else ops.argmin, axis_of(axis, x.rank)
    if not select_last_index:
        return cast(find(x, axis, bool(keepdims)), node.index_dtype)
    return cast(
        x.shape[axis] - 1 - find(sliced(x, axis, None, None, -1), axis, bool(keepdims)), node.index_dtype
    )


@operator("TopK")
def _top_k(
    node: Node, x: Tensor, k: Array, *, axis: int = -1, largest: int = 1, sorted: int = 1
) -> tuple[Tensor, Tensor]:
    values, indices = ops.topk(x, k.item(), axis_of(axis, x.rank), bool(largest), bool(sorted))
    return values, cast(indices, node.index_dtype)


def _shifted(x: Tensor, axis: int, distance: int, fill: float) -> Tensor:
    widths = [(distance if each == axis else 0, 0) for each in range(x.rank)]
    return ops.pad(sliced(x, axis, 0, x.shape[axis] - distance), widths, "constant", fill)


def _scanned(x: Tensor, axis: int, combine: Callable[[Tensor, Tensor], Tensor], neutral: float) -> Tensor:
    """A running combination. Each pass doubles the number of elements that it takes in."""
    for power in range(max(x.shape[axis] - 1, 0).bit_length()):
        x = combine(x, _shifted(x, axis, 2**power, neutral))
    return x


def _log_add_exp(a: Tensor, b: Tensor) -> Tensor:
    is_first = ops.greater_equal(a, b)
    high, low = ops.where(is_first, a, b), ops.where(is_first, b, a)
    is_tied_infinity = ops.isinf(high) & ops.equal(high, low)
    return high + functions.softplus(ops.masked_fill(low - high, is_tied_infinity, 0))


@operator("LogCumSumExp")
def _log_cum_sum_exp(node: Node, x: Tensor, *, axis: int = 0) -> Tensor:
    return cast(_scanned(widened(x), axis_of(axis, x.rank), _log_add_exp, -math.inf), x.dtype)


@operator("CumSum", "CumProd")
def _cumulative(node: Node, x: Tensor, axis: Array, *, exclusive: int = 0, reverse: int = 0) -> Tensor:
    is_sum, at = node.proto.op_type == "CumSum", axis_of(axis, x.rank)
    if not x.nelms:
        return x
    x = sliced(x, at, None, None, -1) if reverse else x
    x = _shifted(x, at, 1, 0 if is_sum else 1) if exclusive else x
    x = ops.cumsum(x, at) if is_sum else _scanned(x, at, ops.mul, 1)
    return sliced(x, at, None, None, -1) if reverse else x
