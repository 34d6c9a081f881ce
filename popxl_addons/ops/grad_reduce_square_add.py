"""One tensor's term of a global gradient norm."""

from __future__ import annotations

import popxl
from popxl import Tensor, ops
from popxl.extending import portable
from popxl.ops.utils import cast_if_needed

__all__ = ["grad_reduce_square_add"]


@portable()
def grad_reduce_square_add(t: Tensor, loss_scaling: float | Tensor) -> Tensor:
    """`sum(t**2) / loss_scaling**2` over this replica's elements, as a float32 scalar."""
    total = ops.sumsquare(cast_if_needed(t, popxl.float32))
    if isinstance(loss_scaling, Tensor):
        return total / ops.square(cast_if_needed(loss_scaling, popxl.float32).reshape_(()))
    return total if loss_scaling == 1 else total / float(loss_scaling) ** 2
