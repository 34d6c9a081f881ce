"""Elementwise operations on the bits of integers. None has a gradient."""

from __future__ import annotations

from popxl import dtypes
from popxl._ir import Tensor
from popxl.dtype_sets import BOOL, EVERY, INTEGERS
from popxl.errors import DTypeError
from popxl.ops.checks import broadcast_spec, check_dtype, elementwise_spec
from popxl.ops.define import Result, op, typed_like

__all__ = ["bitcast", "bitwise_and", "bitwise_not", "bitwise_or", "bitwise_xor", "shift_left", "shift_right"]


@op(elementwise=True)
def bitwise_and(lhs: Tensor, rhs: Tensor) -> Result:
    """The bits set in both."""
    return Result(elementwise_spec(INTEGERS | BOOL, lhs, rhs))


bitwise_or = typed_like(bitwise_and, "bitwise_or", "The bits set in either.")
bitwise_xor = typed_like(bitwise_and, "bitwise_xor", "The bits set in just one.")


@op(elementwise=True)
def bitwise_not(t: Tensor) -> Result:
    """Every bit flipped. For bool, the negation."""
    return Result(elementwise_spec(INTEGERS | BOOL, t))


@op(elementwise=True)
def shift_left(t: Tensor, count: Tensor) -> Result:
    """`t << count`. A count outside the dtype's width shifts every bit out."""
    return Result(elementwise_spec(INTEGERS, t, count))


shift_right = typed_like(
    shift_left,
    "shift_right",
    "`t >> count`, keeping the sign. A count outside the dtype's width shifts every bit out.",
)


@op(elementwise=True, exact=True)
def bitcast(t: Tensor, data_type: dtypes.DTypeLike) -> Result:
    """The same bits as another dtype of the same size."""
    data_type = dtypes.dtype.as_dtype(data_type)
    check_dtype(t, EVERY - BOOL)
    if data_type is dtypes.bool or data_type.itemsize != t.dtype.itemsize:
        raise DTypeError(f"the bits of {t.dtype.name} cannot be read as {data_type.name}")
    return Result(broadcast_spec((t,), data_type), data_type=data_type)
