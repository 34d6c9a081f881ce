"""Resize and Upsample. Each axis is resampled in turn, with taps that are worked out at import."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Literal

import numpy as np

from popxl import Tensor, ops
from popxl.importers.onnx.node import Node
from popxl.importers.onnx.registry import operator
from popxl.importers.onnx.values import along, cast, ints
from popxl.importers.sampling import cubic_weight
from popxl.ops.checks import check_axis
from popxl.ops.composite import scalar
from popxl.utils import Array

Mode = Literal["nearest", "linear", "bilinear", "cubic"]
Coordinates = Literal[
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
    "tf_half_pixel_for_nn",
    "tf_crop_and_resize",
]
Nearest = Literal["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]

_ROUNDINGS: dict[str, Callable[[Array], Array]] = {
    "round_prefer_floor": lambda at: np.ceil(at - 0.5),
    "round_prefer_ceil": lambda at: np.floor(at + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}


def _sources(mode: str, size: int, length: int, scale: float, region: Sequence[float]) -> Array:
    """Where in an axis of `size` elements each of the `length` new ones lies."""
    new = np.arange(length, dtype=np.float64)
    if mode in ("align_corners", "tf_crop_and_resize"):
        start, end = region if mode == "tf_crop_and_resize" else (0.0, 1.0)
        lone = 0.5 if mode == "tf_crop_and_resize" else 0.0  # how far along a single new element lies
        fraction = new / (length - 1) if length > 1 else new + lone
        at = start * (size - 1) + (end - start) * (size - 1) * fraction
    elif mode in ("asymmetric", "tf_half_pixel_for_nn"):
        at = (new + 0.5 * (mode != "asymmetric")) / scale
    elif mode == "pytorch_half_pixel" and length == 1:
        at = new
    else:
        offset = size / 2 * (1 - length / (size * scale)) if mode == "half_pixel_symmetric" else 0
        at = offset + (new + 0.5) / scale - 0.5
    # A scale has only float32's precision, so a place that close to a boundary is meant to be on it.
    halves = np.round(at * 2) / 2
    return np.where(np.abs(at - halves) <= 2e-7 * (np.abs(at) + 1), halves, at)


def _taps(
    at: Array, size: int, cubic_a: float | None, stretch: float, exclude_outside: int
) -> tuple[Array, Array]:
    """The positions and the weights, each with a row per tap."""
    reach = math.ceil((1 if cubic_a is None else 2) * stretch)
    positions = np.floor(at) + np.arange(1 - reach, reach + 1)[:, None]
    distance = np.abs(positions - at) / stretch
    if cubic_a is None:
        weights = np.maximum(1 - distance, 0)
    else:
        near, far = (cubic_weight(distance, cubic_a, is_near) for is_near in (True, False))
        weights = np.select([distance <= 1, distance < 2], [near, far])
    if exclude_outside:
        weights = weights * ((positions >= 0) & (positions < size))
    return np.clip(positions, 0, size - 1).astype(np.int64), np.nan_to_num(weights / weights.sum(0))


def _targets(old: Array, scales: Array | None, sizes: Array | None, policy: str) -> tuple[list[int], Array]:
    """The new sizes of the chosen axes, and their scales."""
    if sizes is not None and sizes.size:
        if policy == "stretch":
            return ints(sizes), sizes / old
        scale = (sizes / old).min() if policy == "not_larger" else (sizes / old).max()
        return ints(np.floor(old * scale + 0.5)), np.full(len(old), scale)
    if scales is None or scales.size != len(old) or scales.min() <= 0:
        raise ValueError(f"it needs a size or a positive scale for each of {len(old)} axes")
    return ints(old.astype(np.float32) * scales.astype(np.float32)), scales.astype(np.float64)


@operator("Resize")
def _resize(
    node: Node,
    x: Tensor,
    roi: Array | None = None,
    scales: Array | None = None,
    sizes: Array | None = None,
    *,
    antialias: int = 0,
    axes: list[int] | None = None,
    coordinate_transformation_mode: Coordinates = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: Literal["stretch", "not_larger", "not_smaller"] = "stretch",
    mode: Mode = "nearest",
    nearest_mode: Nearest = "round_prefer_floor",
) -> Tensor:
    is_old, coordinates = node.opset < 11, coordinate_transformation_mode
    if is_old:  # the scales are the second input
        roi, scales, coordinates = None, roi, "asymmetric"
    chosen = [check_axis(axis, x.rank) for axis in axes or range(x.rank)]
    old = np.array([x.shape[axis] for axis in chosen])
    lengths, factors = _targets(old, scales, sizes, keep_aspect_ratio_policy)
    is_cropping = coordinates == "tf_crop_and_resize" and roi is not None and roi.size > 0
    regions = np.reshape(roi, (2, -1)).T.tolist() if is_cropping else [(0.0, 1.0)] * len(chosen)  # type: ignore[arg-type]
    y, is_outside = x if mode == "nearest" else node.real(x), np.zeros((), bool)
    for axis, length, scale, region in zip(chosen, lengths, factors, regions, strict=True):
        size = x.shape[axis]
        if length == size and scale == 1 and tuple(region) == (0, 1):
            continue
        at = _sources(coordinates, size, length, scale, region)
        if is_cropping:
            is_outside = is_outside | along((at < 0) | (at > size - 1), axis, x.rank)
        if mode == "nearest":
            follows_scale = is_old and nearest_mode != "floor"  # which only PopART's dialect gives there
            rounding = _ROUNDINGS[("floor" if scale >= 1 else "ceil") if follows_scale else nearest_mode]
            y = ops.gather(y, node.positions(np.clip(rounding(at), 0, size - 1).astype(np.int64)), axis)
            continue
        stretch = max(1 / scale, 1) if antialias else 1
        taps, shares = _taps(at, size, cubic_coeff_a if mode == "cubic" else None, stretch, exclude_outside)
        terms = [
            ops.gather(y, node.positions(tap), axis) * along(share, axis, x.rank)
            for tap, share in zip(taps, shares, strict=True)
            if share.any()
        ]
        y = functools.reduce(ops.add, terms)
    if is_outside.any():
        fill = int(extrapolation_value) if y.dtype.is_int else extrapolation_value
        y = ops.where(node.tensor(is_outside), scalar(fill, y), y)
    return cast(ops.round(y) if x.dtype.is_int and y.dtype is not x.dtype else y, x.dtype)


@operator("Upsample")
def _upsample(node: Node, x: Tensor, scales: Array, *, mode: Mode = "nearest") -> Tensor:
    return _resize(dataclasses.replace(node, opset=10), x, scales, mode=mode)
