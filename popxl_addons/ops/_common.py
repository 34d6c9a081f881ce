"""What several ops share."""

from __future__ import annotations

import popxl
from popxl import Tensor
from popxl.ops.utils import cast_if_needed


def widened(t: Tensor) -> Tensor:
    """`t` in the precision that it is computed in: float32, or float64 for float64."""
    return t if t.dtype is popxl.float64 else cast_if_needed(t, popxl.float32)


def column(t: Tensor) -> Tensor:
    """A value per row, shaped to broadcast along the rows."""
    return t.reshape_((t.nelms, 1))
