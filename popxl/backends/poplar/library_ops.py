"""Ops that are one PopLibs call each, with its limits. The back end's own expansions end in them."""

from __future__ import annotations

from typing import Any

from popxl import dtypes
from popxl._base.arguments import Shape
from popxl._ir import OpKind, Tensor, TensorSpec
from popxl.ops.define import Result, op
from popxl.ops.reductions import reduced_shape

FORMAT_BITS = {dtypes.float8_143: 0x80, dtypes.float8_152: 0}  # in the metadata of a QUARTER tensor


@op()
def extreme_of_numbers(t: Tensor, axis: Shape, keepdims: bool, operation: str) -> Result:
    """The "max" or the "min" along some axes. Not defined with a NaN, or with only the infinity that loses."""
    return Result(TensorSpec(reduced_shape(t.shape, axis, keepdims), t.dtype), axis=axis, operation=operation)


@op()
def multi_slice(table: Tensor, offsets: Tensor) -> Result:
    """The rows at some uint32 offsets, all in range, on the table's axis that is the offsets' last.

    The axes before it count groups, each with rows and offsets of its own. The last of them may be 1 in the table.
    """
    return Result(TensorSpec(offsets.shape + table.shape[offsets.rank :], table.dtype))


@op(writes="table")
def multi_update_(table: Tensor, offsets: Tensor, rows: Tensor, combine: str) -> Result:
    """The inverse of `multi_slice`, by "assign", "sum" or "max". Rows at one offset combine in any order."""
    return Result(table.spec, combine=combine)


@op()
def ascending_order(keys: Tensor, k: int) -> Result:
    """The int32 positions of the `k` least integers along the last axis. Ties keep their order."""
    return Result(TensorSpec((*keys.shape[:-1], k), dtypes.int32), k=k)


@op()
def masked(t: Tensor, seed: Tensor, keep: float) -> Result:
    """poprand's dropout. Its mask depends on the seed, the dtype and the number of elements."""
    return Result(t.spec, keep=keep)


@op()
def draw(
    seed: Tensor, shape: Shape, dtype: dtypes.dtype, distribution: str, parameters: tuple[float, float]
) -> Result:
    """poprand's "uniform" between two ends, or its "normal" with a mean and a deviation."""
    return Result(
        TensorSpec(shape, dtype), shape=shape, dtype=dtype, distribution=distribution, parameters=parameters
    )


@op()
def quarter_cast(t: Tensor, data_type: dtypes.dtype) -> Result:
    """Between float8 and float16 or float32, with no scale. What overflows follows the chip's mode."""
    return Result(TensorSpec(t.shape, data_type), data_type=data_type)


@op()
def float8_product(
    first: Tensor,
    second: Tensor,
    metadata: Tensor,
    factor: Tensor,
    product: OpKind,
    shape: Shape,
    settings: Any,
) -> Result:
    """A `product` with the attributes that `settings` lists, times a power of two, as float16.

    The scale is given twice: in the first operand's uint8 `metadata`, and as the float32 `factor`.
    """
    return Result(TensorSpec(shape, dtypes.float16), product=product, shape=shape, settings=settings)
