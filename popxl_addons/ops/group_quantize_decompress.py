"""Weights stored as 4-bit codes, with a float16 scale and bias for each group of them."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

import popxl
from popxl import Tensor, ops
from popxl.errors import DTypeError
from popxl.extending import portable
from popxl.ops.utils import cast_if_needed
from popxl.utils import Array, to_numpy

__all__ = ["group_quantize_compress_numpy", "group_quantize_decompress", "group_quantize_decompress_numpy"]

CODES_PER_WORD = 4

_LARGEST_CODE = 15
_SHIFTS = np.array([12, 8, 4, 0], np.uint16)


def packed_shape(length: int, group_size: int) -> tuple[int, int]:
    """The number of groups in an axis of this length, and of uint16 words in each."""
    if group_size < 1 or group_size % CODES_PER_WORD or length % group_size:
        raise ValueError(
            f"group_size must be a positive multiple of {CODES_PER_WORD} that divides {length}, not {group_size}"
        )
    return length // group_size, group_size // CODES_PER_WORD


def group_quantize_compress_numpy(
    t: Any, group_size: int, dim: int
) -> tuple[NDArray[np.uint16], NDArray[np.float16], NDArray[np.float16]]:
    """Move axis `dim` last, cut it into groups, and code each value in 16 steps from its group's least to greatest.

    Returns the codes, four to a word with the first in the top bits, and each group's scale and bias. Their last
    two axes are `(groups, group_size / 4)`, `(groups, 1)` and `(groups, 1)`.
    """
    with np.errstate(over="ignore"):
        values = np.moveaxis(to_numpy(t, copy=False).astype(np.float16), dim, -1)
    groups, words = packed_shape(values.shape[-1], group_size)
    values = values.reshape(*values.shape[:-1], groups, group_size)
    with np.errstate(over="ignore", invalid="ignore"):
        bias = values.min(-1, keepdims=True)
        scale = (values.max(-1, keepdims=True) - bias) / np.float16(_LARGEST_CODE)
    if not np.isfinite(scale).all():
        raise ValueError("the values, and their range within each group, must be finite in float16")
    steps = np.divide(values - bias, scale, out=np.zeros_like(values), where=scale > 0)
    codes = np.minimum(np.rint(steps), _LARGEST_CODE).astype(np.uint16)  # a subnormal scale may round down
    packed = np.bitwise_or.reduce(codes.reshape(*codes.shape[:-1], words, CODES_PER_WORD) << _SHIFTS, -1)
    return packed, scale, bias


def _per_group(shape: tuple[int, ...], **parameters: Any) -> list[Any]:
    """The scale and bias, arrays or tensors, with a last axis of 1."""
    for name, value in parameters.items():
        if value.shape not in (shape[:-1], (*shape[:-1], 1)):
            raise ValueError(
                f"{name} must have the shape {(*shape[:-1], 1)}, to match {shape}, not {value.shape}"
            )
    return [value.reshape((*shape[:-1], 1)) for value in parameters.values()]


def group_quantize_decompress_numpy(
    t: Array, group_scale: Array, group_bias: Array, dim: int
) -> NDArray[np.float16]:
    """The float16 values that `group_quantize_compress_numpy` coded, with the grouped axis back at `dim`."""
    scale, bias = _per_group(t.shape, group_scale=group_scale, group_bias=group_bias)
    codes = ((t[..., None] >> _SHIFTS) & _LARGEST_CODE).reshape(*t.shape[:-1], -1)
    values: Array = codes.astype(np.float16) * scale.astype(np.float16) + bias.astype(np.float16)
    return np.moveaxis(values.reshape(*t.shape[:-2], -1), -1, dim)


@portable()
def group_quantize_decompress(t: Tensor, group_scale: Tensor, group_bias: Tensor, dim: int = -1) -> Tensor:
    """`group_quantize_decompress_numpy` as an op, for a matrix."""
    if t.rank != 3:
        raise NotImplementedError(f"the codes must be (rows, groups, words), not {t.shape}")
    if t.dtype is not popxl.uint16:
        raise DTypeError(f"the codes must be uint16, not {t.dtype.name}")
    if dim not in range(-2, 2):
        raise ValueError(f"dim must be an axis of a matrix, not {dim}")
    scale, bias = (
        cast_if_needed(parameter, popxl.float16)
        for parameter in _per_group(t.shape, group_scale=group_scale, group_bias=group_bias)
    )
    values = ops.cast(ops.unpack_4bit(t, high_first=True), popxl.float16) * scale + bias
    matrix = values.reshape_((len(t), -1))
    return matrix if dim % 2 else matrix.T_
