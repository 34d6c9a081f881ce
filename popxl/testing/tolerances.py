"""What the checks' tolerances are made from."""

from __future__ import annotations

import math
import numbers

from popxl import dtypes
from popxl.dtype_sets import numeric_dtype


def epsilon(dtype: dtypes.dtype) -> float:
    """The step from 1 to the next number of a dtype, or 0 if its arithmetic is exact."""
    import ml_dtypes  # NumPy's own finfo does not know bfloat16 or float8

    is_inexact = dtype.is_floating_point or dtype.is_complex
    return float(ml_dtypes.finfo(numeric_dtype(dtype)).eps) if is_inexact else 0.0  # type: ignore[no-untyped-call]


def check_tolerances(rtol: float | None, atol: float | None) -> None:
    """Refuse a tolerance that means nothing."""
    for name, value in (("rtol", rtol), ("atol", atol)):
        if value is not None and (isinstance(value, bool) or not isinstance(value, numbers.Real)):
            raise TypeError(f"{name} must be a number, not {value!r}")
        if value is not None and not 0 <= value < math.inf:
            raise ValueError(f"{name} must be finite and not negative, but is {value}")
