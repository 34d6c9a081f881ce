"""Variables for programs that are only estimated."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

import popxl
from popxl import ops


def stored(shape: Sequence[int], dtype: popxl.dtype = popxl.float16) -> popxl.Tensor:
    """A variable whose data is never made."""
    return popxl.variable(popxl.DeferredData(shape, dtype, lambda: np.zeros(shape, dtype.as_numpy())))


def keep(t: popxl.Tensor) -> None:
    """Compute a result into a variable, so that it is not pruned and no transfer is counted."""
    ops.var_updates.copy_var_update_(stored(t.shape, t.dtype), t)
