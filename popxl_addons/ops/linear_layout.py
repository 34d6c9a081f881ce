"""A layout hint."""

from __future__ import annotations

from popxl import Tensor, ops

__all__ = ["linear_layout"]


def linear_layout(t: Tensor, bs: int = 1) -> Tensor:
    """A copy of `t`. On Graphcore's PopXL the copy is spread evenly over the tiles, as every tensor is here.

    `bs` is a hint for that layout, and changes no value.
    """
    return ops.identity(t)
