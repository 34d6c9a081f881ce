"""Operators that read an image at places known only at run time."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Literal

import numpy as np

import popxl
from popxl import Tensor, ops
from popxl.importers.onnx.node import Node
from popxl.importers.onnx.operators.indexing import in_range
from popxl.importers.onnx.operators.resize import cubic_weight
from popxl.importers.onnx.operators.windows import Convolution
from popxl.importers.onnx.registry import operator
from popxl.importers.onnx.values import along, cast, picked
from popxl.ops.composite import scalar
from popxl.ops.utils import widened_to_float

Taps = list[tuple[Tensor, Tensor]]  # for one axis: whole positions, still as floats, and their weights


def _taps(at: Tensor, mode: str) -> Taps:
    if mode == "nearest":
        return [(ops.round(at), scalar(1, at))]
    low = ops.floor(at)
    part = at - low
    if mode == "linear":
        return [(low, 1 - part), (low + 1, part)]
    distances = (1 + part, part, 1 - part, 2 - part)
    return [(low + (tap - 1), cubic_weight(each, -0.75, tap in (1, 2))) for tap, each in enumerate(distances)]


def _terms(images: Tensor, axes: Sequence[Taps]) -> list[Tensor]:
    """Each corner's weighted value, `(N, C, points)`, for taps of the shape `(N, points)`. Outside is 0."""
    sizes, terms = images.shape[2:], []
    flat = images.reshape((*images.shape[:2], math.prod(sizes)))
    for corner in itertools.product(*axes):
        position: Tensor = popxl.constant(0, popxl.int32)
        weight = scalar(1, images)
        for (at, share), size in zip(corner, sizes, strict=True):
            inside = ops.clip(at, 0, size - 1)
            position = position * size + ops.cast(inside, popxl.int32)
            weight = weight * ops.where(ops.equal(at, inside), share, scalar(0, share))
        values = ops.take_along_axis(flat, ops.unsqueeze(position, 1), 2, zero_OOR=True)
        terms.append(values * ops.unsqueeze(weight, 1))
    return terms


def _sampled(images: Tensor, axes: Sequence[Taps]) -> Tensor:
    return functools.reduce(ops.add, _terms(images, axes))


def _padded(at: Tensor, size: int, padding_mode: str, align_corners: int) -> Tensor:
    """A place outside the image, moved to the one that stands for it."""
    if padding_mode == "zeros":
        return at
    low, span = (0.0, size - 1) if align_corners else (-0.5, size)
    if padding_mode == "reflection" and span:
        at = low + span - ops.abs(ops.remainder(at - low, scalar(2 * span, at)) - span)
    return ops.clip(at, 0, size - 1)


@operator("GridSample")
def _grid_sample(
    node: Node,
    x: Tensor,
    grid: Tensor,
    *,
    align_corners: int = 0,
    mode: Literal["linear", "bilinear", "nearest", "cubic", "bicubic"] = "linear",
    padding_mode: Literal["zeros", "border", "reflection"] = "zeros",
) -> Tensor:
    images, kind = widened_to_float(x), mode.removeprefix("bi")
    points = cast(grid, images.dtype).reshape((x.shape[0], -1, x.rank - 2))
    axes = []
    for axis, size in enumerate(x.shape[2:]):
        unit = picked(points, 2, x.rank - 3 - axis) + 1
        at = unit / 2 * (size - 1) if align_corners else (unit * size - 1) / 2
        pad = functools.partial(_padded, size=size, padding_mode=padding_mode, align_corners=align_corners)
        if kind == "cubic":  # each tap is padded by itself
            axes.append([(pad(tap), share) for tap, share in _taps(at, kind)])
        else:
            axes.append(_taps(pad(at), kind))
    return cast(_sampled(images, axes), x.dtype).reshape((*x.shape[:2], *grid.shape[1:-1]))


@operator("DeformConv", in_float32=True)
def _deform_conv(
    node: Node,
    x: Tensor,
    weight: Tensor,
    offset: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    *,
    conv: Convolution,
    offset_group: int = 1,
) -> Tensor:
    sizes, batch, group = x.shape[2:], x.shape[0], conv.group
    window = conv.window(weight).auto_padded(sizes, conv.auto_pad)
    places, planes = window.places(sizes), batch * offset_group
    regular = window.coordinates(sizes)
    shifts = offset.reshape((planes, regular.shape[1], len(sizes), regular.shape[2]))
    axes = [
        _taps((picked(shifts, 2, axis) + regular[axis]).reshape((planes, -1)), "linear")
        for axis in range(len(sizes))
    ]
    columns = _sampled(x.reshape((planes, -1, *sizes)), axes)
    columns = columns if mask is None else columns * mask.reshape((planes, 1, -1))
    kernels = weight.reshape((group, weight.shape[0] // group, -1))
    y = (kernels @ columns.reshape((batch, group, -1, math.prod(places)))).reshape((batch, -1, *places))
    return y if bias is None else y + along(bias, 1, y.rank)


@operator("RoiAlign")
def _roi_align(
    node: Node,
    x: Tensor,
    rois: Tensor,
    batch_indices: Tensor,
    *,
    coordinate_transformation_mode: Literal["half_pixel", "output_half_pixel"] = "half_pixel",
    mode: Literal["avg", "max"] = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> Tensor:
    if sampling_ratio < 1:
        raise ValueError("a `sampling_ratio` of 0 makes the number of samples depend on the boxes")
    is_centred = node.opset >= 16 and coordinate_transformation_mode == "half_pixel"
    (batch, channels, height, width), count = x.shape, rois.shape[0]
    corners = ops.split(widened_to_float(rois) * spatial_scale - 0.5 * is_centred, 4, 1)
    shape = (count, output_height * sampling_ratio, output_width * sampling_ratio)
    images = in_range(node, batch_indices, batch)
    axes = [[(ops.cast(images, corners[0].dtype).reshape((count, 1, 1)), scalar(1, corners[0]))]]
    for axis, size in ((1, height), (2, width)):
        start, extent = corners[2 - axis], corners[4 - axis] - corners[2 - axis]
        extent = extent if is_centred else ops.maximum(extent, scalar(1, extent))
        at = ops.unsqueeze(start + extent * ((np.arange(shape[axis]) + 0.5) / shape[axis]), 3 - axis)
        is_near = ops.cast(ops.equal(at, ops.clip(at, -1, size)), at.dtype)
        axes.append([(tap, share * is_near) for tap, share in _taps(ops.clip(at, 0, size - 1), "linear")])

    def flattened(t: Tensor) -> Tensor:
        return ops.broadcast_to(t, shape).reshape((1, -1))

    flat = [[(flattened(tap), flattened(share)) for tap, share in taps] for taps in axes]
    terms = _terms(
        widened_to_float(x).transpose((1, 0, 2, 3)).reshape((1, channels, batch, height, width)), flat
    )
    samples = functools.reduce(ops.add if mode == "avg" else ops.maximum_sharing_ties, terms)
    bins = samples.reshape((channels, count, output_height, sampling_ratio, output_width, sampling_ratio))
    pooled = ops.mean(bins, (3, 5)) if mode == "avg" else ops.amax(bins, (3, 5))
    return cast(pooled, x.dtype).transpose((1, 0, 2, 3))
