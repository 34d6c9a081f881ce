"""The rotary position embedding, and its tables."""

from __future__ import annotations

import numpy as np
from numpy.typing import DTypeLike

import popxl
from popxl import Tensor
from popxl.errors import ShapeError
from popxl.extending import portable, rotate_heads
from popxl.utils import Array

__all__ = ["rotary_pos_embed", "trig_table_constants", "trig_tables"]


def _pairs(rotary_dim: int) -> int:
    if rotary_dim % 2:
        raise ShapeError(f"features turn in pairs, so rotary_dim must be even, not {rotary_dim}")
    return rotary_dim // 2


def trig_tables(
    seq_len: int, rotary_dim: int, base: float = 10000, np_dtype: DTypeLike = "float32"
) -> tuple[Array, Array]:
    """`(sin, cos)` of the angles `position * base**(-2 * pair / rotary_dim)`, each `(seq_len, rotary_dim / 2)`.

    The angles are computed in at least float32, and only their sines and cosines are rounded to `np_dtype`.
    """
    wide = np.promote_types(np_dtype, np.float32)
    frequencies = (float(base) ** (-2 * np.arange(_pairs(rotary_dim)) / rotary_dim)).astype(wide)
    angles = np.outer(np.arange(seq_len).astype(wide), frequencies)
    return np.sin(angles).astype(np_dtype), np.cos(angles).astype(np_dtype)


def trig_table_constants(
    seq_len: int, rotary_dim: int, base: float = 10000, dtype: popxl.dtype = popxl.float32
) -> tuple[Tensor, Tensor]:
    """`trig_tables`, as constants of the current graph."""
    sin, cos = trig_tables(seq_len, rotary_dim, base, dtype.as_numpy())
    return popxl.constant(sin, dtype, "sin"), popxl.constant(cos, dtype, "cos")


@portable()
def rotary_pos_embed(
    t: Tensor, sin: Tensor, cos: Tensor, rotary_dim: int | None = None, *, interleaved: bool = True
) -> Tensor:
    """Rotate pairs of the first `rotary_dim` features (by default all) by their position's angles.

    Args:
        t: `(batch, sequence, heads, width)`. Only it has a gradient: to need a table's is an error.
        sin: `(sequence, rotary_dim / 2)`, or that after an axis of size 1 or `batch`.
        cos: Likewise.
        rotary_dim: Later features pass through.
        interleaved: Feature `2j` pairs with `2j + 1`, as in GPT-J. If false, `j` pairs with
            `j + rotary_dim / 2`, as in Llama and GPT-NeoX.
    """
    if t.rank != 4 or sin.rank not in (2, 3) or cos.rank not in (2, 3):
        raise AssertionError(
            f"t needs rank 4 and the tables rank 2 or 3, but they are {t.shape}, {sin.shape} and {cos.shape}"
        )
    pairs = _pairs(t.shape[-1] if rotary_dim is None else rotary_dim)
    return rotate_heads(t, sin, cos, 2 * pairs, interleaved)
