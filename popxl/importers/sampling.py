"""Reads an image between its pixels, at places known only at run time."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

from popxl import dtypes, ops
from popxl.ops.composite import scalar
from popxl.ops.utils import cast_if_needed, widened_to_float
from popxl.tensor import Tensor, constant

Taps = list[tuple[Tensor, Tensor]]  # for one axis: whole positions, still as floats, and their weights


def cubic_weight(distance: Any, a: float, is_near: bool) -> Any:
    """The cubic convolution kernel, for distances up to 1 if `is_near`, and otherwise from 1 to 2."""
    if is_near:
        return (distance * (a + 2) - (a + 3)) * distance * distance + 1
    return (((distance - 5) * distance + 8) * distance - 4) * a


def taps_at(at: Tensor, mode: str) -> Taps:
    """What "nearest", "linear" or "cubic" interpolation reads along one axis."""
    if mode == "nearest":
        return [(ops.round(at), scalar(1, at))]
    low = ops.floor(at)
    part = at - low
    if mode == "linear":
        return [(low, 1 - part), (low + 1, part)]
    distances = (1 + part, part, 1 - part, 2 - part)
    return [(low + (tap - 1), cubic_weight(each, -0.75, tap in (1, 2))) for tap, each in enumerate(distances)]


def corner_terms(images: Tensor, axes: Sequence[Taps]) -> list[Tensor]:
    """Each corner's weighted value, `(N, C, points)`, for taps of the shape `(N, points)`. Outside is 0."""
    sizes, terms = images.shape[2:], []
    flat = images.reshape((*images.shape[:2], math.prod(sizes)))
    for corner in itertools.product(*axes):
        position: Tensor = constant(0, dtypes.int32)
        weight = scalar(1, images)
        for (at, share), size in zip(corner, sizes, strict=True):
            inside = ops.clip(at, 0, size - 1)
            position = position * size + ops.cast(inside, dtypes.int32)
            weight = weight * ops.where(ops.equal(at, inside), share, scalar(0, share))
        values = ops.take_along_axis(flat, ops.unsqueeze(position, 1), 2, zero_OOR=True)
        terms.append(values * ops.unsqueeze(weight, 1))
    return terms


def sampled(images: Tensor, axes: Sequence[Taps]) -> Tensor:
    """The sum of the `corner_terms`."""
    return functools.reduce(ops.add, corner_terms(images, axes))


def _padded(at: Tensor, size: int, padding_mode: str, align_corners: bool) -> Tensor:
    """A place outside the image, moved to the one that stands for it."""
    if padding_mode == "zeros":
        return at
    low, span = (0.0, size - 1) if align_corners else (-0.5, size)
    if padding_mode == "reflection" and span:
        # This rounds as PyTorch does, which decides the gradient of a place next to a pixel's centre.
        folded = ops.remainder(ops.abs(at - low), scalar(2 * span, at))
        at = ops.where(ops.less(folded, scalar(span, at)), folded, 2 * span - folded) + low
    return ops.clip(at, 0, size - 1)


def grid_sample(x: Tensor, grid: Tensor, kind: str, padding_mode: str, align_corners: bool) -> Tensor:
    """As `torch.nn.functional.grid_sample`, over any number of axes. `kind` is a mode of `taps_at`."""
    images = widened_to_float(x)
    points = cast_if_needed(grid, images.dtype).reshape((x.shape[0], -1, x.rank - 2))
    axes = []
    for axis, size in enumerate(x.shape[2:]):
        unit = points[:, :, x.rank - 3 - axis] + 1
        at = unit / 2 * (size - 1) if align_corners else (unit * size - 1) / 2
        pad = functools.partial(_padded, size=size, padding_mode=padding_mode, align_corners=align_corners)
        if kind == "cubic":  # each tap is padded by itself
            axes.append([(pad(tap), share) for tap, share in taps_at(at, kind)])
        else:
            axes.append(taps_at(pad(at), kind))
    return cast_if_needed(sampled(images, axes), x.dtype).reshape((*x.shape[:2], *grid.shape[1:-1]))
