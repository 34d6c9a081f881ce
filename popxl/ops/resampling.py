"""Resizing and ROI alignment: weighted sums of gathered elements, which differentiate as they stand."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable

import numpy as np

from popxl import dtypes, ops
from popxl._base.arguments import Shape, as_int, as_ints, is_listed
from popxl._ir import Rule, Tensor, TensorSpec
from popxl._ir.tensor.base import as_constant
from popxl.dtype_sets import EVERY, FLOATS, INTEGERS, REALS
from popxl.errors import ShapeError
from popxl.ops.checks import as_number, check_choice, check_dtype
from popxl.ops.composite import keep_where, scalar
from popxl.ops.define import Result, op
from popxl.ops.index_checks import IndexBounds
from popxl.ops.indexing import iota, sum_along_axis
from popxl.ops.utils import cast_if_needed, widened
from popxl.utils import Array

__all__ = ["interpolate", "roi_align"]

_MODES = ("nearest", "linear", "cubic")
_TRANSFORMS = ("half_pixel", "pytorch_half_pixel", "asymmetric", "align_corners", "tf_crop_and_resize")
_ROUNDINGS: dict[str, Callable[[Array], Array]] = {
    "round_prefer_floor": lambda x: np.ceil(x - 0.5),
    "round_prefer_ceil": lambda x: np.floor(x + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}
_KEYS_A = -0.75


@op(exact=Rule(lambda mode: mode == "nearest"))
def interpolate(
    t: Tensor,
    scale_factor: Iterable[float] = (1.0, 1.0, 1.0, 1.0),
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
    coordinate_transformation_mode: str = "half_pixel",
) -> Result:
    """Resize by a factor for every axis, batch and channels included, as ONNX's Resize does.

    `mode` is "nearest", "linear" or "cubic". `nearest_mode` is "round_prefer_floor", "round_prefer_ceil",
    "floor" or "ceil". The coordinates are "half_pixel", "pytorch_half_pixel", "asymmetric", "align_corners"
    or "tf_crop_and_resize", which is the same as the last. PyTorch's nearest is "asymmetric" with "floor".
    """
    check_choice(mode, _MODES, "mode")
    check_choice(nearest_mode, _ROUNDINGS, "nearest_mode")
    check_choice(coordinate_transformation_mode, _TRANSFORMS, "coordinate_transformation_mode")
    check_dtype(t, EVERY if mode == "nearest" else FLOATS)
    given = scale_factor if is_listed(scale_factor) else [scale_factor]
    factors = tuple(float(as_number(factor, "a scale factor")) for factor in given)
    if len(factors) != t.rank or not all(0 < factor < 2**63 for factor in factors):
        raise ShapeError(f"scale_factor must be a positive number for each of {t.rank} axes, not {factors}")
    shape = [
        n if f == 1 else int(np.float32(n) * np.float32(f)) for n, f in zip(t.shape, factors, strict=True)
    ]
    return Result(
        TensorSpec(shape, t.dtype),
        scale_factor=factors,
        mode=mode,
        nearest_mode=nearest_mode,
        coordinate_transformation_mode=coordinate_transformation_mode,
    )


def _source_positions(size: int, factor: float, transform: str) -> Array:
    """Where each element of a resized axis reads. The arithmetic is float32, which decides ties."""
    scale, half, one = np.float32([factor, 0.5, 1])  # type: ignore[arg-type,misc]
    length = np.float32(size) * scale
    index = np.arange(int(length), dtype=np.float32)
    if transform == "asymmetric":
        x = index / scale
    elif transform != "half_pixel" and length <= 1:
        x = np.zeros_like(index)
    elif transform.endswith("half_pixel"):
        x = (index + half) / scale - half
    else:
        x = index * np.float32(size - 1) / (length - one)
    return np.asarray(x, np.float64)


def _keys_kernel(distance: Array) -> Array:
    near = ((_KEYS_A + 2) * distance - (_KEYS_A + 3)) * distance**2 + 1
    far: Array = _KEYS_A * (distance - 1) * (distance - 2) ** 2
    return np.where(distance <= 1, near, far).astype(np.float64)


def _taps(x: Array, mode: str) -> list[tuple[Array, Array]]:
    """The positions and weights of the elements that are blended."""
    below = np.floor(x)
    if mode == "linear":
        return [(below, 1 - (x - below)), (np.ceil(x), x - below)]
    return [(below + step, _keys_kernel(np.abs(below + step - x))) for step in (-1, 0, 1, 2)]


def _at(t: Tensor, positions: Array, axis: int) -> Tensor:
    return ops.gather(t, as_constant(positions.clip(0, t.shape[axis] - 1).astype(int), dtypes.int32), axis)


@interpolate.expansion
def _(
    t: Tensor,
    scale_factor: tuple[float, ...],
    mode: str,
    nearest_mode: str,
    coordinate_transformation_mode: str,
) -> Tensor:
    t = widened(t)
    for axis, factor in enumerate(scale_factor):
        if factor == 1:
            continue
        x = _source_positions(t.shape[axis], factor, coordinate_transformation_mode)
        if mode == "nearest":
            t = _at(t, _ROUNDINGS[nearest_mode](x), axis)
            continue
        along = (len(x), *[1] * (t.rank - axis - 1))
        terms = [_at(t, at, axis) * scalar(weights.reshape(along), t) for at, weights in _taps(x, mode)]
        t = functools.reduce(ops.add, terms)
    return t


@op()
def roi_align(
    t: Tensor,
    rois: Tensor,
    batch_index: Tensor,
    output_size: Iterable[int],
    spatial_scale: float,
    sampling_ratio: int,
) -> Result:
    """Average boxes of `(N, C, H, W)` into `(R, C, *output_size)`, as torchvision does with `aligned=False`.

    `rois` has a row `x1, y1, x2, y2` per box, and `batch_index` its image. A bin is the mean of
    `sampling_ratio` bilinear samples per axis, or for 0 as many as it is wide. A sample beyond the bottom or
    right edge counts as 0, and the others clamp into the image.
    """
    if t.rank != 4 or 0 in t.shape[2:] or batch_index.rank != 1 or rois.shape != (*batch_index.shape, 4):
        raise ShapeError(
            "the operands must be (N, C, H, W), (R, 4) and (R,), "
            f"but are {t.shape}, {rois.shape} and {batch_index.shape}"
        )
    check_dtype(t, FLOATS)
    check_dtype(rois, REALS, "rois")
    check_dtype(batch_index, INTEGERS, "batch_index")
    bins, ratio = as_ints(output_size, "output_size"), as_int(sampling_ratio, "sampling_ratio")
    if len(bins) != 2 or min(bins) < 1:
        raise ShapeError(f"output_size must be a positive height and width, not {bins}")
    return Result(
        TensorSpec((len(rois), t.shape[1], *bins), t.dtype),
        output_size=bins,
        spatial_scale=float(as_number(spatial_scale, "spatial_scale")),
        sampling_ratio=max(ratio, 0),
    )


roi_align.bounds(lambda t, batch_index: IndexBounds(batch_index, len(t), what="a batch_index"))


def _bin_taps(low: Tensor, high: Tensor, bins: int, ratio: int, size: int) -> tuple[Tensor, Tensor]:
    """The positions and weights, `(R, bins, taps)`, that average each bin along one axis of `size` elements."""

    def counting(*shape: int) -> Tensor:
        return ops.cast(iota(shape), low.dtype)

    zero, one = scalar(0, low), scalar(1, low)
    width = ops.maximum(high - low, one) / bins
    start, count = low + counting(bins, 1) * width, scalar(ratio, low) if ratio else ops.ceil(width)
    step = width / count
    if ratio:
        index, repeats = counting(ratio), one
    else:
        # The count is unbounded. But samples are over half an element apart, so few lie inside the image,
        # and the last of those before it stands for them all.
        first = ops.maximum(ops.minimum(ops.ceil(-start / step - 0.5), count) - 1, zero)
        index = first + counting(2 * size + 3)
        repeats = ops.where(ops.equal(index, first), first + 1, one)
    at = start + (index + 0.5) * step
    is_counted = ops.logical_and(ops.greater(count, index), ops.greater_equal(scalar(size, at), at))
    share, at = keep_where(is_counted, repeats / count), ops.clip(at, 0, size - 1)
    below = ops.floor(at)
    positions = ops.cast(ops.concat([below, ops.ceil(at)], 2), dtypes.int32)
    return positions, ops.concat([share * (1 - (at - below)), share * (at - below)], 2)


@roi_align.expansion
def _(
    t: Tensor,
    rois: Tensor,
    batch_index: Tensor,
    output_size: Shape,
    spatial_scale: float,
    sampling_ratio: int,
) -> Tensor:
    t, boxes, (tall, wide) = widened(t), len(rois), output_size
    batch, channels, height, width = t.shape
    corners = cast_if_needed(rois, t.dtype).reshape_((boxes, 4, 1)) * spatial_scale
    left, top, right, bottom = ops.split(corners, 4, axis=1)
    rows, row_weights = _bin_taps(top, bottom, tall, sampling_ratio, height)
    columns, column_weights = _bin_taps(left, right, wide, sampling_ratio, width)
    image = ops.clip(ops.cast(batch_index, dtypes.int64), -1, batch)  # so that a wild index cannot wrap
    rows = rows + ops.cast(image, dtypes.int32).reshape_((boxes, 1, 1)) * height
    pixels = t.transpose_((0, 2, 3, 1))
    if not sampling_ratio:  # a bin may span the image, so weigh every row and column
        lines = pixels.reshape_((batch * height, width * channels))
        blended = sum_along_axis(row_weights, rows, 2, batch * height) @ lines
        across = sum_along_axis(column_weights, columns, 2, width).reshape_((boxes, 1, wide, width))
        return (across @ blended.reshape_((boxes, tall, width, channels))).transpose_((0, 3, 1, 2))
    taps = 2 * sampling_ratio
    down, along = (boxes, tall, 1, taps, 1), (boxes, 1, wide, 1, taps)
    places = (rows.reshape_(down) * width + columns.reshape_(along)).reshape_((boxes, tall, wide, taps**2))
    weights = (row_weights.reshape_(down) * column_weights.reshape_(along)).reshape_((*places.shape, 1))
    samples = ops.gather(pixels.reshape_((math.prod(pixels.shape[:3]), channels)), places, zero_OOR=True)
    return ops.sum(samples * weights, 3).transpose_((0, 3, 1, 2))
