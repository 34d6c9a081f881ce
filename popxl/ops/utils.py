"""Helpers for code that builds its own ops out of popxl's."""

from __future__ import annotations

from popxl import dtypes, ops
from popxl._ir import Tensor
from popxl.ops.checks import check_in_graph, check_tensor_ipu_and_tile_set

__all__ = [
    "cast_if_needed",
    "check_in_graph",
    "check_tensor_ipu_and_tile_set",
    "handle_negative_axis",
    "widened",
    "widened_to_float",
]


def cast_if_needed(t: Tensor, data_type: dtypes.dtype) -> Tensor:
    """`t` itself if it has this dtype, else a cast."""
    return t if t.dtype is data_type else ops.cast(t, data_type)


def widened(t: Tensor) -> Tensor:
    """`t` in the dtype that it is computed in: a narrower float as float32, and any other tensor as it is."""
    return cast_if_needed(t, t.dtype.compute_dtype)


def widened_to_float(t: Tensor) -> Tensor:
    """As `widened`, but integers and bools become float32 too."""
    return widened(t) if t.dtype.is_floating_point else ops.cast(t, dtypes.float32)


def widened_for_mean(t: Tensor) -> Tensor:
    """As `widened`, with integers in 64 bits: their sum and their count need not fit their own dtype."""
    if t.dtype.is_int:
        return cast_if_needed(t, dtypes.int64 if t.dtype.is_signed else dtypes.uint64)
    return widened(t)


def handle_negative_axis(t: Tensor, axis: int) -> int:
    """The axis counted from the front."""
    return axis + t.rank if axis < 0 else axis
