"""The sets of dtypes that ops and back ends speak of."""

from __future__ import annotations

from typing import Any

import numpy as np

from popxl import dtypes

DTypes = frozenset[dtypes.dtype]

BOOL = frozenset({dtypes.bool})
SIGNED = frozenset({dtypes.int8, dtypes.int16, dtypes.int32, dtypes.int64})
INTEGERS = SIGNED | {dtypes.uint8, dtypes.uint16, dtypes.uint32, dtypes.uint64}
FLOAT8 = frozenset({dtypes.float8_143, dtypes.float8_152})
FLOATS = frozenset({dtypes.float16, dtypes.bfloat16, dtypes.float32, dtypes.float64})
NARROW_FLOATS = frozenset(dtype for dtype in FLOATS if dtype.compute_dtype is not dtype)
COMPUTED_IN_FLOAT32 = NARROW_FLOATS | {dtypes.float32}
COMPLEX = frozenset({dtypes.complex64, dtypes.complex128})
REALS = INTEGERS | FLOATS
NUMBERS = REALS | COMPLEX
EVERY = NUMBERS | BOOL | FLOAT8


def largest_finite(dtype: dtypes.dtype) -> float:
    """The largest finite value of a floating-point dtype."""
    numeric = numeric_dtype(dtype)
    if issubclass(numeric.type, np.inexact):
        return float(np.finfo(numeric).max)
    import ml_dtypes  # for bfloat16 and float8 alone, since it takes a second to load

    return float(ml_dtypes.finfo(numeric).max)  # type: ignore[no-untyped-call]


def numeric_dtype(dtype: dtypes.dtype) -> np.dtype[Any]:
    """A NumPy dtype with the same bytes that NumPy can compute with, which float8's structured one is not."""
    if dtype not in FLOAT8:
        return dtype.as_numpy()
    import ml_dtypes

    is_143 = dtype is dtypes.float8_143
    numeric: np.dtype[Any] = np.dtype(ml_dtypes.float8_e4m3fnuz if is_143 else ml_dtypes.float8_e5m2fnuz)
    return numeric
