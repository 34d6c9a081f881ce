"""What the checks of values share: the makings of tolerances, and how to name an element."""

from __future__ import annotations

import math
import numbers
from collections.abc import Sequence

import numpy as np

from popxl import dtypes
from popxl.dtype_sets import numeric_dtype
from popxl.utils import Array


def epsilon(dtype: dtypes.dtype) -> float:
    """The step from 1 to the next number of a dtype, or 0 if its arithmetic is exact."""
    import ml_dtypes  # NumPy's own finfo does not know bfloat16 or float8

    is_inexact = dtype.is_floating_point or dtype.is_complex
    return float(ml_dtypes.finfo(numeric_dtype(dtype)).eps) if is_inexact else 0.0  # type: ignore[no-untyped-call]


def typical_size(x: Array, default: float = 1.0) -> float:
    """The median magnitude of the elements that have one."""
    sizes = np.abs(x[np.isfinite(x) & (x != 0)])
    return float(np.median(sizes)) if sizes.size else default


def position(element: int, shape: Sequence[int]) -> str:
    """A flat index as in `[2, 0]`, or nothing for a scalar."""
    return str([int(index) for index in np.unravel_index(element, shape)]) if shape else ""


def check_tolerances(rtol: float | None, atol: float | None) -> None:
    """Refuse a tolerance that means nothing."""
    for name, value in (("rtol", rtol), ("atol", atol)):
        if value is not None and (isinstance(value, bool) or not isinstance(value, numbers.Real)):
            raise TypeError(f"{name} must be a number, not {value!r}")
        if value is not None and not 0 <= value < math.inf:
            raise ValueError(f"{name} must be finite and not negative, but is {value}")
