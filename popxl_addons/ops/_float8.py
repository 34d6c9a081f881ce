"""What the ops that choose a float8 scale know of the formats."""

from __future__ import annotations

from typing import NamedTuple

import popxl
from popxl import Tensor, ops
from popxl.ops.utils import widened

LARGEST_SCALE = 31


class Format(NamedTuple):
    """The extremes of a format's positive values, and its precision."""

    smallest: float
    largest: float
    mantissa_bits: int


_FORMATS = {popxl.float8_143: Format(2.0**-10, 240.0, 3), popxl.float8_152: Format(2.0**-17, 57344.0, 2)}


def format_of(dtype: popxl.dtype) -> Format:
    """The facts of a float8 dtype."""
    if dtype not in _FORMATS:
        raise TypeError(f"dtype must be float8_143 or float8_152, not {dtype}")
    return _FORMATS[dtype]


def magnitudes(src: Tensor) -> Tensor:
    """The absolute values in float32, with no gradient."""
    if src.dtype not in (popxl.bfloat16, popxl.float16, popxl.float32):
        raise TypeError(f"src must be bfloat16, float16 or float32, not {src.dtype.name}")
    return ops.abs(widened(src.detach_()))
