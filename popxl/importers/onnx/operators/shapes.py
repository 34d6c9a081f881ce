"""Operators that only rearrange elements. They work on arrays as they do on tensors."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Literal

import numpy as np

import popxl
from popxl import Tensor, ops
from popxl.importers.axes import reshaped
from popxl.importers.onnx.node import Node
from popxl.importers.onnx.registry import operator
from popxl.importers.onnx.values import FOLD_LIMIT, Operand, Value, ints, size_of, sliced
from popxl.ops.checks import check_axis
from popxl.utils import Array

BlockOrder = Literal["DCR", "CRD"]


@operator("Identity")
def _identity(node: Node, x: Value) -> Value:
    return x


@operator("Shape")
def _shape(node: Node, x: Operand, *, start: int = 0, end: int | None = None) -> Array:
    return np.array(x.shape[start:end], np.int64)


@operator("Size")
def _size(node: Node, x: Operand) -> Array:
    return np.array(size_of(x), np.int64)


@operator("Reshape", "ai.graphcore.Reshape")
def _reshape(node: Node, x: Operand, shape: Array, *, allowzero: int = 0) -> Operand:
    sizes = ints(shape)
    if min(sizes, default=0) < -1 or (not allowzero and 0 in sizes[len(x.shape) :]):
        raise ValueError(f"{sizes} is not a shape for a tensor of the shape {x.shape}")
    return reshaped(x, [size if size or allowzero else x.shape[axis] for axis, size in enumerate(sizes)])


@operator("Flatten")
def _flatten(node: Node, x: Operand, *, axis: int = 1) -> Operand:
    axis = axis if axis == len(x.shape) else check_axis(axis, len(x.shape))
    return reshaped(x, (math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))


@operator("Squeeze")
def _squeeze(node: Node, x: Operand, axes: Array | None = None) -> Operand:
    chosen = None if axes is None or not axes.size else tuple(ints(axes))
    return ops.squeeze(x, chosen) if isinstance(x, Tensor) else np.squeeze(x, chosen)


@operator("Unsqueeze")
def _unsqueeze(node: Node, x: Operand, axes: Array) -> Operand:
    return ops.unsqueeze(x, ints(axes)) if isinstance(x, Tensor) else np.expand_dims(x, ints(axes))


@operator("Transpose")
def _transpose(node: Node, x: Operand, *, perm: list[int] | None = None) -> Operand:
    return x.transpose(perm or None)


@operator("Expand")
def _expand(node: Node, x: Operand, shape: Array) -> Operand:
    sizes = np.broadcast_shapes(x.shape, tuple(ints(shape)))
    if sizes == x.shape:
        return x
    return ops.broadcast_to(x, sizes) if isinstance(x, Tensor) else np.broadcast_to(x, sizes)


@operator("Tile")
def _tile(node: Node, x: Tensor, repeats: Array) -> Tensor:
    if repeats.size != x.rank:
        raise ValueError(f"it has {repeats.size} repeats for {x.rank} axes")
    return ops.tile(x, ints(repeats))


@operator("Concat")
def concat(node: Node, first: Operand, *others: Operand, axis: int) -> Operand:
    """The operands joined along an axis."""
    parts = [x for x in (first, *others) if size_of(x) or len(x.shape) > 1] or [first]  # PyTorch skips a (0,)
    arrays = [x for x in parts if isinstance(x, np.ndarray)]
    if len(arrays) == len(parts) and sum(x.size for x in arrays) <= FOLD_LIMIT:
        return np.concatenate(arrays, axis)
    return parts[0] if len(parts) == 1 else ops.concat([node.tensor(x) for x in parts], axis)


def parts_of(x: Operand, sizes: Sequence[int], axis: int) -> list[Operand]:
    """Consecutive parts of a non-negative axis."""
    if sum(sizes) != x.shape[axis] or min(sizes, default=0) < 0:
        raise ValueError(f"parts of {list(sizes)} do not make up an axis of size {x.shape[axis]}")
    if isinstance(x, Tensor) and min(sizes, default=0) > 0:
        return list(ops.split(x, list(sizes), axis))
    return [sliced(x, axis, a, b) for a, b in itertools.pairwise([0, *itertools.accumulate(sizes)])]


@operator("Split")
def _split(
    node: Node, x: Operand, split: Array | None = None, *, axis: int = 0, num_outputs: int = 0
) -> tuple[Operand, ...]:
    axis, count = check_axis(axis, len(x.shape)), node.output_count
    length = x.shape[axis]
    step = -(-length // count)
    even = [max(min(step, length - index * step), 0) for index in range(count)]
    return tuple(parts_of(x, even if split is None or not split.size else ints(split), axis))


@operator("Slice")
def _slice(
    node: Node, x: Operand, starts: Array, ends: Array, axes: Array | None = None, steps: Array | None = None
) -> Operand:
    chosen = range(starts.size) if axes is None else ints(axes)
    strides = [1] * starts.size if steps is None else ints(steps)
    for axis, start, end, step in zip(chosen, ints(starts), ints(ends), strides, strict=True):
        size = x.shape[check_axis(axis, len(x.shape))]
        start = max(start, -size)  # going backwards from before the front, ONNX keeps the first element
        if range(size)[start:end:step] != range(size):
            # Exporters write about ±2**63 for "no bound". Anything beyond the axis means the same.
            end, step = max(min(end, size), -size - 1), max(min(step, size + 1), -size - 1)
            x = sliced(x, axis, min(start, size), end, step)
    return x


@operator("Pad")
def _pad(
    node: Node,
    x: Tensor,
    pads: Array,
    value: Operand | None = None,
    axes: Array | None = None,
    *,
    mode: Literal["constant", "reflect", "edge", "wrap"] = "constant",
) -> Tensor:
    chosen = range(x.rank) if axes is None else [check_axis(axis, x.rank) for axis in axes]
    if pads.size != 2 * len(chosen):
        raise ValueError(f"it has {pads.size} pads for {len(chosen)} axes")
    widths = [(0, 0)] * x.rank
    for axis, before, after in zip(chosen, *map(ints, pads.reshape(2, -1)), strict=True):
        size = x.shape[axis]
        if size + before + after < 0:
            raise ValueError(
                f"the pads {before} and {after} remove more than the {size} elements of axis {axis}"
            )
        # A negative pad that is longer than the axis takes the rest from the other side's padding.
        widths[axis] = max(before + min(size + after, 0), 0), max(after + min(size + before, 0), 0)
        if before < 0 or after < 0:
            x = sliced(x, axis, max(-before, 0), max(size + min(after, 0), 0))
    if not any(map(any, widths)):
        return x
    if mode != "constant" or value is None or not size_of(value):
        return ops.pad(x, widths, mode)
    if not isinstance(value, Tensor):
        return ops.pad(x, widths, mode, value.astype(x.dtype.as_numpy()).item())
    inside = ops.pad(ops.broadcast_to(popxl.constant(True), x.shape), widths)
    return ops.where(inside, ops.pad(x, widths), value.reshape(()))


@operator("DepthToSpace")
def _depth_to_space(node: Node, x: Operand, *, blocksize: int, mode: BlockOrder = "DCR") -> Operand:
    batch, channels, height, width = x.shape
    block, depth = blocksize, channels // blocksize**2
    if mode == "DCR":
        cells = x.reshape((batch, block, block, depth, height, width)).transpose((0, 3, 4, 1, 5, 2))
    else:
        cells = x.reshape((batch, depth, block, block, height, width)).transpose((0, 1, 4, 2, 5, 3))
    return cells.reshape((batch, depth, height * block, width * block))


@operator("SpaceToDepth")
def _space_to_depth(node: Node, x: Operand, *, blocksize: int, mode: BlockOrder = "DCR") -> Operand:
    batch, channels, height, width = x.shape
    rows, columns = height // blocksize, width // blocksize
    cells = x.reshape((batch, channels, rows, blocksize, columns, blocksize))
    order = (0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4)
    return cells.transpose(order).reshape((batch, channels * blocksize**2, rows, columns))
