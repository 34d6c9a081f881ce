"""The primitives that PopLibs lacks, or defines more loosely than popxl, as functions of those that it has."""

from __future__ import annotations

import numpy as np

from popxl import dtypes, ops
from popxl._ir import Rule, Tensor
from popxl._ir.tensor.base import as_constant
from popxl.backends.poplar.expansions import casts, float8, indexing, products, random, reductions
from popxl.compiler.program import for_ops
from popxl.ops.indexing import put_along_axis_, take_or_zero


def _arange(start: float, step: float, count: int, dtype: dtypes.dtype) -> Tensor:
    """The host counts, since the usual expansion computes in 64 bits."""
    if dtype.is_int:
        numbers = range(int(start), int(start) + count * int(step), int(step))
        return as_constant(np.array(numbers, dtype.as_numpy()), dtype)
    return as_constant(np.arange(count) * float(step) + float(start), dtype)


EXPANSIONS = {
    **float8.EXPANSIONS,
    **random.EXPANSIONS,
    **reductions.EXPANSIONS,
    **for_ops(Rule(indexing.take), ops.take_along_axis, take_or_zero),
    put_along_axis_.kind: Rule(indexing.put),
    ops.cast.kind: Rule(casts.cast),
    ops.matmul.kind: Rule(products.matmul),
    ops.arange.kind: Rule(_arange),
}
