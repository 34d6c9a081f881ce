"""Operators that read an image at places known only at run time."""

from __future__ import annotations

import functools
import math
from typing import Literal

import numpy as np

from popxl import Tensor, ops
from popxl.importers.onnx.node import Node
from popxl.importers.onnx.operators.indexing import in_range
from popxl.importers.onnx.operators.windows import Convolution
from popxl.importers.onnx.registry import operator
from popxl.importers.onnx.values import along, cast, picked
from popxl.importers.sampling import corner_terms, grid_sample, sampled, taps_at
from popxl.ops.composite import scalar
from popxl.ops.utils import widened_to_float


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
    return grid_sample(x, grid, mode.removeprefix("bi"), padding_mode, bool(align_corners))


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
        taps_at((picked(shifts, 2, axis) + regular[axis]).reshape((planes, -1)), "linear")
        for axis in range(len(sizes))
    ]
    columns = sampled(x.reshape((planes, -1, *sizes)), axes)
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
        axes.append([(tap, share * is_near) for tap, share in taps_at(ops.clip(at, 0, size - 1), "linear")])

    def flattened(t: Tensor) -> Tensor:
        return ops.broadcast_to(t, shape).reshape((1, -1))

    flat = [[(flattened(tap), flattened(share)) for tap, share in taps] for taps in axes]
    terms = corner_terms(
        widened_to_float(x).transpose((1, 0, 2, 3)).reshape((1, channels, batch, height, width)), flat
    )
    samples = functools.reduce(ops.add if mode == "avg" else ops.maximum_sharing_ties, terms)
    bins = samples.reshape((channels, count, output_height, sampling_ratio, output_width, sampling_ratio))
    pooled = ops.mean(bins, (3, 5)) if mode == "avg" else ops.amax(bins, (3, 5))
    return cast(pooled, x.dtype).transpose((1, 0, 2, 3))
