"""Ops that order the elements along an axis."""

from __future__ import annotations

from popxl import dtypes
from popxl.arguments import as_int
from popxl.dtype_sets import BOOL, REALS
from popxl.errors import ShapeError
from popxl.ops.checks import check_axis, check_dtype
from popxl.ops.define import Result, op
from popxl.ops.indexing import with_size
from popxl.tensor import Tensor, TensorSpec

__all__ = ["argsort"]


@op()
def argsort(t: Tensor, axis: int = -1, descending: bool = False, k: int | None = None) -> Result:
    """The int32 positions that sort `axis`, or the first `k` of them. Ties keep their order. NaN is greatest."""
    check_dtype(t, REALS | BOOL)
    axis = check_axis(axis, t.rank)
    count = t.shape[axis] if k is None else as_int(k, "k")
    if not 0 <= count <= t.shape[axis]:
        raise ShapeError(f"k must be from 0 to {t.shape[axis]}, the size of axis {axis}, not {count}")
    spec = TensorSpec(with_size(t.shape, axis, count), dtypes.int32)
    return Result(spec, axis=axis, descending=bool(descending), k=count)
