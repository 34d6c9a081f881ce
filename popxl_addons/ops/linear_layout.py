"""A layout hint."""

from __future__ import annotations

from popxl import Tensor, ops

__all__ = ["linear_layout"]


def linear_layout(t: Tensor) -> Tensor:
    """A copy of `t`. On Graphcore's PopXL the copy is spread evenly over the tiles, as every tensor is here."""
    return ops.identity(t)
