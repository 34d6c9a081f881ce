"""Maxima and minima whose gradient is handed out once where values tie, as PyTorch's is.

PopXL's own ops give the whole gradient to each of the tied values.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from popxl import dtypes, ops
from popxl.editing.custom import custom_op
from popxl.importers.axes import reshaped
from popxl.importers.functions import choose, widened
from popxl.tensor import Tensor, constant


def _tie_sharing(pick: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """`ops.maximum` or `ops.minimum`, but equal operands get half of the gradient each."""

    def extreme(a: Tensor, b: Tensor) -> Tensor:
        return pick(a, b)

    def gradient(g: Tensor, y: Tensor, a: Tensor, b: Tensor) -> list[Tensor]:
        share = ops.where(ops.equal(a, b), g * 0.5, g)
        return [choose(ops.equal(t, y), share, 0) for t in (a, b)]

    extreme.__qualname__ = pick.__name__
    op = custom_op(extreme)
    op.gradient(gradient)
    return op


maximum, minimum = _tie_sharing(ops.maximum), _tie_sharing(ops.minimum)


@custom_op
def extreme(t: Tensor, axes: list[int], largest: bool) -> Tensor:
    """`ops.max` or `ops.min`, keeping the axes. The elements that tie share the gradient."""
    return (ops.max if largest else ops.min)(t, axes, keepdims=True)


@extreme.gradient
def _(g: Tensor, y: Tensor, t: Tensor, axes: list[int], largest: bool) -> Tensor:
    ties = ops.cast(ops.equal(t, y), widened(g).dtype)
    return ties * (widened(g) / ops.sum(ties, axes, keepdims=True))


class Windows(NamedTuple):
    """Where a pool's windows lie. `ends` is at least as much padding as the last window reaches."""

    kernel: Sequence[int]
    stride: Sequence[int]
    starts: Sequence[int]
    ends: Sequence[int]
    dilation: Sequence[int]


def first_maxima(t: Tensor, largest: Tensor, windows: Windows) -> Tensor:
    """The row-major position within its channel of the first maximum of each window."""
    kernel, stride, starts, ends, dilation = windows
    widths = list(zip(starts, ends, strict=True))
    padded = ops.pad(t, [(0, 0), (0, 0), *widths], constant_values=math.nan) if any(map(any, widths)) else t
    sizes, places = t.shape[2:], largest.shape[2:]
    pitches = np.array([math.prod(sizes[axis + 1 :]) for axis in range(len(sizes))])
    offset = ops.broadcast_to(constant(0, dtypes.int32), largest.shape)
    for tap in reversed(list(itertools.product(*map(range, kernel)))):
        first = np.multiply(tap, dilation)
        last = first + np.multiply(np.subtract(places, 1), stride)
        seen = ops.slice(padded, first.tolist(), (last + 1).tolist(), stride, range(2, t.rank))
        offset = choose(ops.equal(seen, largest), int(first @ pitches), offset)
    corners = (np.moveaxis(np.indices(places), 0, -1) * stride - starts) @ pitches
    return offset + constant(corners, dtypes.int32)


@custom_op
def max_pool(t: Tensor, windows: Windows) -> Tensor:
    """`ops.max_pool`, but only the first maximum of a window gets its gradient. Flat regions are all ties."""
    kernel, stride, starts, ends, dilation = windows
    return ops.max_pool(t, kernel, stride, (*starts, *ends), dilation=dilation)


@max_pool.gradient
def _(g: Tensor, y: Tensor, t: Tensor, windows: Windows) -> Tensor:
    rows = (math.prod(y.shape[:2]), math.prod(y.shape[2:]))
    positions = reshaped(first_maxima(t, y, windows), rows)
    spread = ops.scatter_reduce(reshaped(g, rows), positions, "sum", axis=1, axis_size=math.prod(t.shape[2:]))
    return reshaped(spread, t.shape)
