"""Pooling over 1 to 3 spatial axes, and the resizing that PyTorch does not decompose."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from popxl import dtypes, ops
from popxl.importers.axes import moved, reshaped
from popxl.importers.ties import Windows, first_maxima, max_pool
from popxl.importers.torch.converters.table import Call, as_tensor, converts, per_axis
from popxl.tensor import Tensor

Ints = Sequence[int]


def _batched(c: Call, t: Tensor) -> Tensor:
    """PyTorch's pools may lack the batch axis. The op's name holds the number of spatial axes."""
    rank = next(int(letter) for letter in c.op._schema.name if letter.isdigit())
    return t if t.rank == rank + 2 else ops.unsqueeze(t, 0)


def _windows(c: Call, t: Tensor, kernel: Ints, stride: Ints, padding: Ints, dilation: Ints = (1,)) -> Windows:
    rank = t.rank - 2
    kernel, stride, starts, dilation = (
        per_axis(v, rank) for v in (kernel, stride or kernel, padding, dilation)
    )
    ends = [
        max((places - 1) * stride[i] + (kernel[i] - 1) * dilation[i] + 1 - starts[i] - t.shape[2 + i], 0)
        for i, places in enumerate(c.shape[-rank:])
    ]
    return Windows(kernel, stride, starts, tuple(ends), dilation)


def _max_pooled(c: Call, t: Tensor, windows: Windows) -> tuple[Tensor, Any]:
    y = max_pool(t, windows)
    return reshaped(y, c.shape), lambda: reshaped(first_maxima(t, y, windows), c.shape)


@converts("max_pool1d_with_indices max_pool2d_with_indices max_pool3d_with_indices")
def _max_pool(c: Call, t: Tensor, kernel: Ints, stride: Ints, padding: Ints, dilation: Ints, _: bool) -> Any:
    t = _batched(c, t)
    return _max_pooled(c, t, _windows(c, t, kernel, stride, padding, dilation))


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
    kernel, stride, starts, ends, _dilation = _windows(c, t, kernel, stride, padding)
    # Our pool counts no padding, so the padding that should count is added beforehand.
    before = np.array(starts) * bool(counts_padding or divisor)
    after = np.array(ends) if divisor else np.minimum(ends, before)
    if before.any() or after.any():
        t = ops.pad(t, [(0, 0), (0, 0), *zip(before.tolist(), after.tolist(), strict=True)])
    y = ops.average_pool(t, kernel, stride, [*(starts - before).tolist(), *(ends - after).tolist()])
    return reshaped(y * (math.prod(kernel) / divisor) if divisor else y, c.shape)


def _bins(size: int, places: int) -> list[range]:
    """The positions that each place of an adaptive pool covers."""
    return [range(place * size // places, -(-(place + 1) * size // places)) for place in range(places)]


def _even_kernel(t: Tensor, places: Ints) -> Ints | None:
    axes = list(zip(t.shape[2:], places, strict=True))
    return None if any(size % count for size, count in axes) else tuple(size // count for size, count in axes)


@converts(
    "adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d _adaptive_avg_pool2d _adaptive_avg_pool3d"
)
def _adaptive_avg_pool(c: Call, t: Tensor, _: Ints) -> Tensor:
    t = _batched(c, t)
    places = c.shape[2 - t.rank :]
    if kernel := _even_kernel(t, places):
        return reshaped(ops.average_pool(t, kernel, kernel), c.shape)
    for axis, count in enumerate(places, 2):
        shares = np.zeros((t.shape[axis], count))
        for place, covered in enumerate(_bins(t.shape[axis], count)):
            shares[covered, place] = 1 / len(covered)
        t = moved(moved(t, axis, -1) @ as_tensor(shares, t.dtype), -1, axis)
    return reshaped(t, c.shape)


@converts("adaptive_max_pool2d adaptive_max_pool3d")
def _adaptive_max_pool(c: Call, t: Tensor, _: Ints) -> tuple[Tensor, Tensor]:
    t = _batched(c, t)
    sizes, places = t.shape[2:], c.shape[2 - t.rank :]
    axes = [_bins(size, count) for size, count in zip(sizes, places, strict=True)]
    numbered = np.arange(math.prod(sizes)).reshape(sizes)
    members = [numbered[np.ix_(*window)].ravel() for window in itertools.product(*axes)]
    width = max(map(len, members))
    table = as_tensor([np.resize(window, width) for window in members], dtypes.int32)  # repeats do no harm
    windows = ops.gather(reshaped(t, (-1, numbered.size)), table, 1)
    best = ops.argmax(windows, -1, keepdim=True)
    values, positions = (
        ops.take_along_axis(v, best, -1, zero_OOR=True) for v in (windows, ops.unsqueeze(table, 0))
    )
    return reshaped(values, c.shape), reshaped(positions, c.shape)


@converts("_upsample_bilinear2d_aa.default _upsample_bicubic2d_aa.default")
def _antialiased(c: Call, t: Tensor, size: Ints, aligned: bool, *scales: float | None) -> Tensor:
    """Each axis is resized by a matrix, which is what the op makes of the identity."""
    for axis, count, scale in zip((2, 3), size, scales, strict=True):
        length = t.shape[axis]
        identity = torch.eye(length, dtype=torch.float64)[None, None]
        shares = c.op(identity, [length, count], aligned, None, scale)[0, 0].numpy()
        t = moved(moved(t, axis, -1) @ as_tensor(shares, t.dtype), -1, axis)
    return t
