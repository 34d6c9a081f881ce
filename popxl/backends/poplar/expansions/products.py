"""The matmuls that poplin cannot do: those of integers, or of nothing."""

from __future__ import annotations

import math

from popxl import dtypes, ops
from popxl._ir import Tensor
from popxl.ops.composite import scalar
from popxl.ops.linear_algebra import matrix_shapes, product_shape, transposed_matrices
from popxl.ops.utils import cast_if_needed

_MOST_PRODUCTS = 2**16  # that are made one by one
_MOST_SUMS = 2**24  # of runs, that are held at once
_EXACT_TERMS = 256  # float32 holds any sum of so many products of two bytes


def _byte_planes(t: Tensor) -> list[Tensor]:
    """The bytes of integers in float32, lowest first. The last axis is split into runs, which count as a batch."""
    *batch, rows, inner = t.shape
    runs = -(-inner // _EXACT_TERMS)
    length, count = -(-inner // runs), t.dtype.itemsize
    t = ops.pad(t, [(0, 0)] * (t.rank - 1) + [(0, runs * length - inner)])
    t = t.reshape_((*batch, rows, runs, length)).transpose_(
        (*range(len(batch)), t.rank - 1, t.rank - 2, t.rank)
    )
    if count == 1:
        return [ops.cast(t, dtypes.float32)]
    shifted = (ops.shift_right(t, scalar(8 * i, t)) if i else t for i in range(count))
    words = (cast_if_needed(word, dtypes.int32) for word in shifted)
    return [ops.cast(ops.bitwise_and(word, scalar(255, word)), dtypes.float32) for word in words]


def matmul(lhs: Tensor, rhs: Tensor) -> Tensor:
    """Large integer matrices are multiplied byte by byte in float32, which is exact, and wraps as integers do."""
    (left, right, shape), dtype = matrix_shapes(lhs.shape, rhs.shape), lhs.dtype
    a, b = lhs.reshape_(left), transposed_matrices(rhs.reshape_(right))
    if math.prod(shape) * left[-1] <= _MOST_PRODUCTS:
        products = a.reshape_((*left[:-1], 1, left[-1])) * b.reshape_((*right[:-2], 1, *b.shape[-2:]))
        return ops.sum(products, -1).reshape_(product_shape(lhs, rhs))
    if left[-1] > _EXACT_TERMS and math.prod(shape) * left[-1] > _MOST_SUMS * _EXACT_TERMS:
        first_half, second_half = (
            matmul(a[..., part], transposed_matrices(b[..., part]))
            for part in (slice(left[-1] // 2), slice(left[-1] // 2, None))
        )
        return (first_half + second_half).reshape_(product_shape(lhs, rhs))
    wide, seconds = dtype if dtype.itemsize == 8 else dtypes.int32, _byte_planes(b)
    sums: list[Tensor] = []
    for i, first in enumerate(_byte_planes(a)):
        for j, second in enumerate(seconds[: dtype.itemsize - i]):
            runs = ops.cast(first @ transposed_matrices(second), dtypes.int32)
            term = ops.sum(cast_if_needed(runs, wide), -3)
            sums.append(sums[-1] + ops.shift_left(term, scalar(8 * (i + j), term)) if sums else term)
    return cast_if_needed(sums[-1], dtype).reshape_(product_shape(lhs, rhs))
