"""The operators of `ai.graphcore` that order elements, or move them to run-time positions."""

from __future__ import annotations

from typing import Literal, NamedTuple

import numpy as np

import popxl
from popxl import Tensor, ops
from popxl.extending import check_indices
from popxl.importers.onnx.node import Node
from popxl.importers.onnx.operators.indexing import positions_of
from popxl.importers.onnx.registry import operator
from popxl.importers.onnx.values import Operand
from popxl.ops.checks import check_axis


@operator("ai.graphcore.ReduceMedian")
def _reduce_median(
    node: Node, x: Tensor, *, axes: list[int] | None = None, keepdims: int = 1
) -> tuple[Tensor, Tensor]:
    return ops.median(x, axes, bool(keepdims)), ops.argmedian(x, axes, bool(keepdims))


@operator("ai.graphcore.Sort")
def _sort(
    node: Node, x: Tensor, *, axis: int = -1, descending: int = 0, stable: int = 0
) -> tuple[Tensor, ...]:
    """Every sort is stable."""
    return tuple(ops.topk(x, x.shape[check_axis(axis, x.rank)], axis, bool(descending), True))


@operator("ai.graphcore.Bucketize")
def _bucketize(node: Node, x: Operand, edges: Operand, *, right: int = 0) -> Tensor:
    if len(edges.shape) != 1:
        raise ValueError(f"its edges must be a vector, but have the shape {edges.shape}")
    counts = ops.searchsorted(node.tensor(edges), node.tensor(x), bool(right))
    if not isinstance(edges, Tensor):
        if np.any(edges[1:] < edges[:-1]):
            raise ValueError("its edges must ascend")
        return counts
    falls = ops.sum(ops.cast(ops.less(edges[1:], edges[:-1]), popxl.int32))
    advice = f"The edges of {node.title} must ascend"
    return counts + check_indices(falls, 1, what="a number of edges out of order", advice=advice)


@operator("ai.graphcore.GroupedGather")
def _grouped_gather(node: Node, x: Tensor, indices: Operand, *, axis: int = 0, group_size: int = 1) -> Tensor:
    at = positions_of(node, indices, x.shape[check_axis(axis, x.rank)])
    return ops.groupedgather(x, node.positions(at), axis, group_size, zero_OOR=True)


class Scattering(NamedTuple):
    """The attributes of ScatterReduce."""

    axis_size: int
    axis: int = -1
    reduction: Literal["sum", "max", "min", "mul", "none"] = "sum"
    group_size: int = 1
    enable_index_broadcast: int = 1


@operator("ai.graphcore.ScatterReduce")
def _scatter_reduce(
    node: Node, x: Tensor, indices: Tensor, initial: Tensor | None = None, *, how: Scattering
) -> Tensor:
    y = ops.grouped_scatter_reduce(x, indices, initial_values=initial, **how._asdict())
    if y.shape[how.axis] != how.axis_size:
        raise ValueError(f"its initial values have the shape {y.shape}, but its axis_size is {how.axis_size}")
    return y
