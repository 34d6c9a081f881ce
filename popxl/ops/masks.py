"""Ranges of positions, and ops that replace the elements which a mask picks."""

from __future__ import annotations

import math

from popxl import dtypes, ops
from popxl._base.arguments import as_int
from popxl._ir import Tensor, TensorSpec
from popxl.dtype_sets import REALS
from popxl.errors import DTypeError, ShapeError
from popxl.ops.checks import as_number, broadcast_shapes, check_fill
from popxl.ops.composite import keep_where, scalar
from popxl.ops.define import Result, op, typed_like
from popxl.ops.indexing import iota, iota_along

__all__ = ["arange", "masked_fill", "tril", "triu"]


@op(differentiable=False)
def arange(
    start: float, stop: float | None = None, step: float = 1, dtype: dtypes.DTypeLike | None = None
) -> Result:
    """As `np.arange`. The default dtype is int32 if the arguments are integers, and otherwise float32."""
    given = (0, start, step) if stop is None else (start, stop, step)
    start, stop, step = bounds = [as_number(value, "a bound or step") for value in given]
    if not step or not all(map(math.isfinite, bounds)):
        raise ValueError(f"the start, stop and step must be finite and the step non-zero, but are {bounds}")
    whole = all(isinstance(value, int) for value in bounds)
    dtype = dtypes.dtype.as_dtype((dtypes.int32 if whole else dtypes.float32) if dtype is None else dtype)
    if dtype not in REALS or (dtype.is_int and (start % 1 or step % 1)):
        raise DTypeError(f"{dtype.name} cannot count from {start} in steps of {step}")
    count = max(int(-((start - stop) // step)) if whole else math.ceil((stop - start) / step), 0)
    for value in (start, start + (count - 1) * step) if count else ():
        check_fill(value, dtype, "each element")
    return Result(TensorSpec((count,), dtype), start=start, step=step, count=count, dtype=dtype)


@arange.expansion
def _(start: float, step: float, count: int, dtype: dtypes.dtype) -> Tensor:
    if dtype.is_int:  # arithmetic modulo 2**64 suits every integer dtype
        return iota((count,), dtypes.uint64) * (int(step) % 2**64) + int(start) % 2**64
    return ops.cast(iota((count,), dtypes.int64), dtypes.float64) * float(step) + float(start)


def _rows_and_columns(t: Tensor, diagonal: int) -> tuple[Tensor, Tensor]:
    """Positions that broadcast against `t`, and are equal on the diagonal."""
    return iota_along(t.shape[-2:], 0) + diagonal, iota_along(t.shape[-2:], 1)


@op()
def tril(t: Tensor, diagonal: int = 0) -> Result:
    """Zero what is above a diagonal of the last two axes. 0 is the main one, and 1 the one above it."""
    if t.rank < 2:
        raise ShapeError(f"a matrix or a stack of matrices is needed, but the shape is {t.shape}")
    return Result(t.spec, diagonal=min(max(as_int(diagonal, "diagonal"), -t.shape[-2]), t.shape[-1]))


tril.expansion(lambda t, diagonal: keep_where(ops.greater_equal(*_rows_and_columns(t, diagonal)), t))

triu = typed_like(
    tril,
    "triu",
    "Zero what is below a diagonal of the last two axes. 0 is the main one, and 1 the one above it.",
)
triu.expansion(lambda t, diagonal: keep_where(ops.less_equal(*_rows_and_columns(t, diagonal)), t))


@op(elementwise=True)
def masked_fill(t: Tensor, mask: Tensor, value: float) -> Result:
    """`t` with the number `value` wherever `mask`, which broadcasts to it, is non-zero."""
    if broadcast_shapes(t.shape, mask.shape) != t.shape:
        raise ShapeError(f"the mask's shape {mask.shape} does not broadcast to {t.shape}")
    return Result(t.spec, value=check_fill(value, t.dtype, "value"))


masked_fill.expansion(lambda t, mask, value: ops.where(mask, scalar(value, t), t))
