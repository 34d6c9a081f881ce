"""What the float16 products of an imported model add up in."""

from __future__ import annotations

import contextlib
from typing import Any

import popxl
from popxl import Tensor, editing
from popxl.compiler import Numerics
from popxl.extending import WIDENED_TAG


def has_half_partials(t: Tensor, partials_type: str | None = None, is_convolution: bool = False) -> bool:
    """Whether a product of `t` adds up in float16. Its result must then be float16 too, or it would not."""
    if t.dtype is not popxl.float16 or partials_type:
        return t.dtype is popxl.float16 and partials_type == "half"
    numerics = Numerics.of(t.ir.options)
    return (numerics.conv_partials if is_convolution else numerics.matmul_partials) is popxl.float16


def widening(t: Tensor, partials_type: str | None = None) -> contextlib.AbstractContextManager[Any]:
    """Marks a product that is made float32 because the options do not ask for half partials, in case they change."""
    follows_options = t.dtype is popxl.float16 and not partials_type
    return editing.tagging(WIDENED_TAG, True) if follows_options else contextlib.nullcontext()
