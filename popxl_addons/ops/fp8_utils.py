"""The layouts of the two float8 formats."""

from __future__ import annotations

from typing import NamedTuple

__all__ = ["Float8Def", "float8_143_def", "float8_152_def"]


class Float8Def(NamedTuple):
    """A format's fields and range. `min_exp` is the exponent of its smallest subnormal number."""

    num_exp_bits: int
    num_mantissa_bits: int
    fix_exponent_bias: int
    include_denorm: bool
    has_nans: bool
    max_value: int
    max_exp: int
    min_exp: int


float8_143_def = Float8Def(4, 3, 8, True, False, 240, 7, -10)
float8_152_def = Float8Def(5, 2, 16, True, False, 57344, 15, -17)
