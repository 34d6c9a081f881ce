"""Pooling over 1 to 3 spatial axes, sampling, and the resizing that PyTorch does not decompose."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from popxl import dtypes, ops
from popxl.importers.axes import moved, reshaped
from popxl.importers.sampling import grid_sample
from popxl.importers.torch.converters.registry import Call, as_tensor, converts, per_axis
from popxl.tensor import Tensor

Ints = Sequence[int]


def _batched(c: Call, t: Tensor) -> Tensor:
    """PyTorch's pools may lack the batch axis. The op's name holds the number of spatial axes."""
    rank = next(int(letter) for letter in c.op._schema.name if letter.isdigit())
    return t if t.rank == rank + 2 else ops.unsqueeze(t, 0)


def _windows(
    c: Call, t: Tensor, kernel: Ints, stride: Ints, padding: Ints, dilation: Ints = (1,)
) -> tuple[Ints, Ints, Ints, Ints]:
    """The kernel, stride, padding and dilation as our pools take them. The result's shape implies `ceil_mode`."""
    rank = t.rank - 2
    kernel, stride, starts, dilation = (
        per_axis(v, rank) for v in (kernel, stride or kernel, padding, dilation)
    )
    ends = [
        max((size - 1) * stride[i] + (kernel[i] - 1) * dilation[i] + 1 - starts[i] - t.shape[2 + i], 0)
        for i, size in enumerate(c.shape[-rank:])
    ]
    return kernel, stride, (*starts, *ends), dilation


@converts("max_pool1d_with_indices max_pool2d_with_indices max_pool3d_with_indices")
def _max_pool(c: Call, t: Tensor, kernel: Ints, stride: Ints, padding: Ints, dilation: Ints, _: bool) -> Any:
    t = _batched(c, t)
    windows = _windows(c, t, kernel, stride, padding, dilation)
    y = ops.max_pool_breaking_ties(t, *windows)
    return reshaped(y, c.shape), lambda: reshaped(ops.argmax_pool(t, *windows), c.shape)


converts("max_pool1d max_pool2d max_pool3d")(lambda *arguments: _max_pool(*arguments)[0])


@converts("avg_pool1d avg_pool2d avg_pool3d")
def _avg_pool(
    c: Call,
    t: Tensor,
    kernel: Ints,
    stride: Ints,
    padding: Ints,
    _: bool,
    counts_padding: bool,
    divisor: int | None = None,
) -> Tensor:
    t = _batched(c, t)
    kernel, stride, padding, _dilation = _windows(c, t, kernel, stride, padding)
    starts, ends = np.reshape(padding, (2, -1))
    # Our pool counts no padding, so the padding that should count is added beforehand.
    before = starts * bool(counts_padding or divisor)
    after = ends if divisor else np.minimum(ends, before)
    if before.any() or after.any():
        t = ops.pad(t, [(0, 0), (0, 0), *zip(before.tolist(), after.tolist(), strict=True)])
    y = ops.average_pool(t, kernel, stride, [*(starts - before).tolist(), *(ends - after).tolist()])
    return reshaped(y * (math.prod(kernel) / divisor) if divisor else y, c.shape)


def _bins(size: int, count: int) -> list[range]:
    """The positions that each output of an adaptive pool covers."""
    return [range(i * size // count, -(-(i + 1) * size // count)) for i in range(count)]


@converts(
    "adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d _adaptive_avg_pool2d _adaptive_avg_pool3d"
)
def _adaptive_avg_pool(c: Call, t: Tensor, _: Ints) -> Tensor:
    t = _batched(c, t)
    counts = c.shape[2 - t.rank :]
    kernel, remainders = np.divmod(t.shape[2:], counts)
    if not remainders.any():
        return reshaped(ops.average_pool(t, kernel.tolist(), kernel.tolist()), c.shape)
    for axis, count in enumerate(counts, 2):
        matrix = np.zeros((t.shape[axis], count))
        for i, covered in enumerate(_bins(t.shape[axis], count)):
            matrix[covered, i] = 1 / len(covered)
        t = moved(moved(t, axis, -1) @ as_tensor(matrix, t.dtype), -1, axis)
    return reshaped(t, c.shape)


@converts("adaptive_max_pool2d adaptive_max_pool3d")
def _adaptive_max_pool(c: Call, t: Tensor, _: Ints) -> tuple[Tensor, Tensor]:
    t = _batched(c, t)
    sizes, counts = t.shape[2:], c.shape[2 - t.rank :]
    axes = [_bins(size, count) for size, count in zip(sizes, counts, strict=True)]
    numbered = np.arange(math.prod(sizes)).reshape(sizes)
    members = [numbered[np.ix_(*window)].ravel() for window in itertools.product(*axes)]
    width = max(map(len, members))
    table = as_tensor([np.resize(window, width) for window in members], dtypes.int32)  # repeats do no harm
    return _largest(c, ops.gather(reshaped(t, (-1, numbered.size)), table, 1), ops.unsqueeze(table, 0))


def _largest(c: Call, windows: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
    """The first maximum along the last axis, and its position."""
    best = ops.argmax(windows, -1, keepdim=True)
    values, positions = (ops.take_along_axis(v, best, -1, zero_OOR=True) for v in (windows, positions))
    return reshaped(values, c.shape), reshaped(positions, c.shape)


@converts("fractional_max_pool2d fractional_max_pool3d")
def _fractional_max_pool(c: Call, t: Tensor, kernel: Ints, _: Ints, draws: Tensor) -> tuple[Tensor, Tensor]:
    """Each plane has a random number for each axis, which shifts its evenly spaced windows."""
    t = _batched(c, t)
    sizes, planes = t.shape[2:], math.prod(t.shape[:2])
    draws = ops.detach(reshaped(ops.utils.widened(draws), (-1, len(sizes))))[:planes]
    shifts = ops.split(draws, len(sizes), 1)[:: -1 if len(sizes) == 2 else 1]
    kernel, corners = per_axis(kernel, len(sizes)), as_tensor(0, dtypes.int32)
    for size, width, count, shift in zip(sizes, kernel, c.shape[-len(sizes) :], shifts, strict=True):
        spacing, steps = (size - width) / max(count - 1, 1), np.arange(count)
        starts = ops.trunc((shift + as_tensor(steps, shift.dtype)) * spacing) - ops.trunc(shift * spacing)
        starts = ops.masked_fill(starts, as_tensor(steps == count - 1, dtypes.bool), size - width)
        corners = reshaped(
            corners * size + ops.unsqueeze(as_tensor(starts, dtypes.int32), 1), (planes, -1, 1)
        )
    positions = corners + as_tensor(
        np.ravel_multi_index(tuple(np.indices(kernel)), sizes).ravel(), dtypes.int32
    )
    return _largest(
        c, ops.take_along_axis(reshaped(t, (planes, 1, -1)), positions, 2, zero_OOR=True), positions
    )


@converts("grid_sampler grid_sampler_2d grid_sampler_3d")
def _grid_sample(c: Call, t: Tensor, grid: Tensor, mode: int, padding: int, aligned: bool) -> Tensor:
    kind, padding_mode = ("linear", "nearest", "cubic")[mode], ("zeros", "border", "reflection")[padding]
    return grid_sample(t, grid, kind, padding_mode, aligned)


@converts("_upsample_bilinear2d_aa.default _upsample_bicubic2d_aa.default")
def _antialiased(c: Call, t: Tensor, size: Ints, aligned: bool, *scales: float | None) -> Tensor:
    """Each axis is resized by a matrix, found by applying the op to an identity matrix."""
    for axis, count, scale in zip((2, 3), size, scales, strict=True):
        length = t.shape[axis]
        identity = torch.eye(length, dtype=torch.float64)[None, None]
        matrix = c.op(identity, [length, count], aligned, None, scale)[0, 0].numpy()
        t = moved(moved(t, axis, -1) @ as_tensor(matrix, t.dtype), -1, axis)
    return t
