"""Matrix products."""

from __future__ import annotations

import math

from popxl import dtypes
from popxl._base.arguments import Shape
from popxl._ir import Family, Tensor, TensorSpec
from popxl.dtype_sets import COMPUTED_IN_FLOAT32, NUMBERS
from popxl.errors import ShapeError
from popxl.ops.checks import broadcast_shapes, check_proportion, common_dtype
from popxl.ops.define import Result, op
from popxl.ops.utils import cast_if_needed

__all__ = ["matmul"]


def matrix_shapes(lhs: Shape, rhs: Shape) -> tuple[Shape, Shape, Shape]:
    """The shapes of both operands and the product, once vectors are matrices and batch axes broadcast."""
    lhs, rhs = (1, *lhs) if len(lhs) == 1 else lhs, (*rhs, 1) if len(rhs) == 1 else rhs
    return lhs, rhs, (*broadcast_shapes(lhs[:-2], rhs[:-2]), lhs[-2], rhs[-1])


def product_shape(lhs: Tensor, rhs: Tensor) -> Shape:
    """The shape that `np.matmul` gives."""
    if not lhs.rank or not rhs.rank:
        raise ShapeError("an operand is a scalar. Did you mean `*`?")
    left, right, (*batch, rows, columns) = matrix_shapes(lhs.shape, rhs.shape)
    if left[-1] != right[-2]:
        hint = f". Did you mean {rhs.name}.T?" if rhs.rank == 2 and left[-1] == right[-1] else ""
        raise ShapeError(f"the inner sizes must be equal, but {left[-1]} != {right[-2]}{hint}")
    return (*batch, *[rows] * (lhs.rank > 1), *[columns] * (rhs.rank > 1))


@op(family=Family.MATMUL)
def matmul(
    lhs: Tensor,
    rhs: Tensor,
    available_memory_proportion: float | None = None,
    output_type: dtypes.DTypeLike | None = None,
    partials_type: dtypes.DTypeLike | None = None,
) -> Result | Tensor:
    """As `np.matmul`. 16-bit floats accumulate in float32, and are not rounded on their way to a float32 output.

    A float16 product with a float16 output keeps its running sums in `partials_type`, which defaults to that of
    `ir.options`. `available_memory_proportion`, from 0 to 1, steers the plan, and so how long those sums are.
    """
    shape, dtype = product_shape(lhs, rhs), common_dtype((lhs, rhs), NUMBERS)
    output = dtype if output_type is None else dtypes.dtype.as_dtype(output_type)
    partials = None if partials_type is None else dtypes.dtype.as_dtype(partials_type)
    if partials not in (None, dtypes.float16, dtypes.float32):
        raise ValueError(f"partials_type must be float16 or float32, not {partials_type}")
    if output is not dtype and not {output, dtype} <= COMPUTED_IN_FLOAT32:
        unrounded = matmul(lhs, rhs, available_memory_proportion, dtype.compute_dtype, partials)
        return cast_if_needed(unrounded, output)
    return Result(
        TensorSpec(shape, output),
        available_memory_proportion=check_proportion(available_memory_proportion),
        output_type=output,
        partials_type=partials,
    )


def transposed_matrices(t: Tensor) -> Tensor:
    """A view with the last two axes swapped."""
    return t.transpose_((*range(t.rank - 2), t.rank - 1, t.rank - 2))


def _stacked_rows(t: Tensor) -> Tensor:
    return t if t.rank == 2 else t.reshape_((math.prod(t.shape[:-1]), t.shape[-1]))


def _joined_to_columns(t: Tensor, axes: list[int]) -> Tensor:
    """These batch axes, counted from the end, become part of the last axis and are left with a size of 1."""
    joined, last = [t.rank + axis for axis in axes], t.rank - 1
    order = (*(axis for axis in range(last) if axis not in joined), *joined, last)
    leading = [1 if axis in joined else t.shape[axis] for axis in range(last)]
    return t.transpose_(order).reshape_((*leading, math.prod(t.shape[axis] for axis in (*joined, last))))


@matmul.gradient
def _(
    g: Tensor,
    lhs: Tensor,
    rhs: Tensor,
    available_memory_proportion: float | None,
    partials_type: dtypes.dtype | None,
) -> dict[str, Tensor]:
    def product(a: Tensor, b: Tensor, operand: Tensor) -> Tensor:
        own = (1,) * g.rank + operand.shape
        summed = [axis for axis in range(-g.rank, -2) if own[axis] < g.shape[axis]]
        if summed and a.dtype is not a.dtype.compute_dtype:
            # As part of the inner axis, the sum over the batch is rounded once, and has the partials type.
            a, b = (_joined_to_columns(t, summed) for t in (a, transposed_matrices(b)))
            b = transposed_matrices(b)
        return matmul(a, b, available_memory_proportion, None, partials_type)

    dtype = lhs.dtype if g.dtype is lhs.dtype else dtypes.float32
    a, b, g = (
        cast_if_needed(t if t.shape == shape else t.reshape_(shape), dtype)
        for t, shape in zip((lhs, rhs, g), matrix_shapes(lhs.shape, rhs.shape), strict=True)
    )
    by_lhs = product(g, transposed_matrices(b), lhs)
    if b.rank == 2:  # one product over all rows, not one per batch and then a sum
        a, g = _stacked_rows(a), _stacked_rows(g)
    by_rhs = product(transposed_matrices(a), g, rhs)
    return {"lhs": by_lhs, "rhs": by_rhs if rhs.rank > 1 else by_rhs.reshape_(rhs.shape)}
