"""Lists of dtypes, for tests to run over."""

from __future__ import annotations

from popxl import dtypes


def get_all_int_dtypes(include_signed: bool = True, include_unsigned: bool = True) -> list[dtypes.dtype]:
    """The signed and then the unsigned integer dtypes, narrowest first."""
    signed = [dtypes.int8, dtypes.int16, dtypes.int32, dtypes.int64]
    unsigned = [dtypes.uint8, dtypes.uint16, dtypes.uint32, dtypes.uint64]
    return (signed if include_signed else []) + (unsigned if include_unsigned else [])


def get_all_dtypes(include_bfloat16: bool = False) -> list[dtypes.dtype]:
    """Every dtype but bool: integers, floats and then complex numbers. bfloat16, which IPUs lack, is optional."""
    halves = [dtypes.float16, dtypes.bfloat16] if include_bfloat16 else [dtypes.float16]
    floats = [dtypes.float8_143, dtypes.float8_152, *halves, dtypes.float32, dtypes.float64]
    return [*get_all_int_dtypes(), *floats, dtypes.complex64, dtypes.complex128]
