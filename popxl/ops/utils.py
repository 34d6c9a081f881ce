"""Helpers for code that builds its own ops out of popxl's."""

from __future__ import annotations

from popxl import dtypes, ops
from popxl._ir import Tensor
from popxl.ops.checks import check_in_graph, check_tensor_ipu_and_tile_set

__all__ = ["cast_if_needed", "check_in_graph", "check_tensor_ipu_and_tile_set", "handle_negative_axis"]


def cast_if_needed(t: Tensor, data_type: dtypes.dtype) -> Tensor:
    """`t` itself if it has this dtype, else a cast."""
    return t if t.dtype is data_type else ops.cast(t, data_type)


def handle_negative_axis(t: Tensor, axis: int) -> int:
    """The axis counted from the front."""
    return axis + t.rank if axis < 0 else axis
