"""Reads and writes at positions known only at run time. A negative index never wraps: it is out of range."""

from __future__ import annotations

from collections.abc import Iterable

from popxl import dtypes, ops
from popxl._base.arguments import Shape
from popxl._ir import Rule, Tensor, TensorSpec
from popxl.dtype_sets import EVERY, INTEGERS, NUMBERS, REALS
from popxl.errors import ShapeError
from popxl.ops.checks import (
    broadcast_shapes,
    check_axis,
    check_choice,
    check_dtype,
    check_proportion,
    common_dtype,
)
from popxl.ops.define import Result, op, variant
from popxl.ops.index_checks import ZERO_OOR_ADVICE, IndexBounds
from popxl.ops.utils import widened

__all__ = ["gather", "take_along_axis"]

COMBINATIONS = {"assign": EVERY, "sum": NUMBERS, "max": REALS, "min": REALS}


def with_size(shape: Shape, axis: int, size: int) -> Shape:
    """The shape with another size on one axis."""
    return (*shape[:axis], size, *shape[axis + 1 :])


def with_axis(shape: Shape, axis: int, size: int = 1) -> Shape:
    """The shape with one more axis."""
    return (*shape[:axis], size, *shape[axis:])


def gathered_shape(shape: Shape, axis: int, index_shape: Shape) -> Shape:
    """The shape with one axis replaced by the axes of some indices."""
    return (*shape[:axis], *index_shape, *shape[axis + 1 :])


@op(elementwise=True)
def iota(shape: Iterable[int], dtype: dtypes.DTypeLike = dtypes.int32) -> Result:
    """Each element's row-major position, in a 32-bit or 64-bit integer dtype."""
    return Result(TensorSpec(shape, dtype))


def iota_along(shape: Shape, axis: int, dtype: dtypes.dtype = dtypes.int32) -> Tensor:
    """The positions on one axis, shaped to broadcast against `shape`."""
    return iota(with_size((1,) * len(shape), axis, shape[axis]), dtype)


@op(exact=True)
def take_along_axis(t: Tensor, indices: Tensor, axis: int, zero_OOR: bool = False) -> Result | Tensor:
    """As `np.take_along_axis`: the operands have one rank and broadcast off `axis`.

    An index out of range stops the run, or with `zero_OOR` gives 0.
    """
    if zero_OOR:
        return take_or_zero(t, indices, axis)
    axis = check_axis(axis, t.rank)
    check_dtype(indices, INTEGERS, "indices")
    if indices.rank != t.rank:
        raise ShapeError(f"the indices must have rank {t.rank}, but have the shape {indices.shape}")
    shape = broadcast_shapes(with_size(t.shape, axis, indices.shape[axis]), indices.shape)
    return Result(TensorSpec(shape, t.dtype), axis=axis)


take_along_axis.gradient(lambda g, t, indices, axis: sum_along_axis(g, indices, axis, t.shape[axis]))


take_or_zero = variant(
    take_along_axis,
    "take_along_axis",
    "For indices that have had a check, need none, or may be out of range.",
)


@take_along_axis.bounds
def axis_bounds(t: Tensor, indices: Tensor, axis: int, zero_OOR: bool = False) -> IndexBounds | None:
    """The bounds of a lookup along one axis."""
    return None if zero_OOR else IndexBounds(indices, t.shape[axis], advice=ZERO_OOR_ADVICE)


@op(writes="t", checked_operands=("t",), exact=Rule(lambda combine: combine != "sum"))
def put_along_axis_(t: Tensor, indices: Tensor, values: Tensor, axis: int, combine: str = "assign") -> Result:
    """Combine `values` into `t` at `indices` along `axis`, in row-major order, skipping what is out of range.

    `values` has `t`'s shape off the axis, and `indices` broadcasts to it.
    """
    axis = check_axis(axis, t.rank)
    check_dtype(indices, INTEGERS, "indices")
    common_dtype((t, values), COMBINATIONS[check_choice(combine, COMBINATIONS, "combine")])
    fits = values.rank == t.rank and with_size(values.shape, axis, t.shape[axis]) == t.shape
    if not fits or broadcast_shapes(indices.shape, values.shape) != values.shape:
        raise ShapeError(
            f"values {values.shape} at indices {indices.shape} do not fit {t.shape} on axis {axis}"
        )
    return Result(t.spec, axis=axis, combine=combine)


put_along_axis_.bounds(lambda t, indices, axis: IndexBounds(indices, t.shape[axis], skips=True))


@op()
def sum_along_axis(values: Tensor, indices: Tensor, axis: int, size: int) -> Result:
    """Add `values` into `size` zeros along `axis`. It is the adjoint of `take_along_axis`."""
    return Result(TensorSpec(with_size(values.shape, axis, size), values.dtype), axis=axis, size=size)


@sum_along_axis.expansion
def _(values: Tensor, indices: Tensor, axis: int, size: int) -> Tensor:
    wide = widened(values)
    return put_along_axis_(
        ops.init(with_size(wide.shape, axis, size), wide.dtype), indices, wide, axis, "sum"
    )


sum_along_axis.gradient(lambda g, indices, axis: take_or_zero(g, indices, axis))


@op()
def gather(
    t: Tensor,
    indices: Tensor,
    axis: int = 0,
    available_memory_proportion: float | None = None,
    zero_OOR: bool = False,
) -> Result:
    """As `np.take`: `axis` is replaced by the axes of `indices`.

    An index out of range, as a negative one is, stops the run. With `zero_OOR` it gives zeros.
    """
    axis = check_axis(axis, t.rank)
    check_dtype(indices, INTEGERS, "indices")
    return Result(
        TensorSpec(gathered_shape(t.shape, axis, indices.shape), t.dtype),
        axis=axis,
        available_memory_proportion=check_proportion(available_memory_proportion),
        zero_OOR=bool(zero_OOR),
    )


@gather.bounds
def _(t: Tensor, indices: Tensor, axis: int, zero_OOR: bool, ids: range | None = None) -> IndexBounds | None:
    if ids is None:  # which only `gather_ids` sets
        return axis_bounds(t, indices, axis, zero_OOR)
    what = "an id, less its shard's offset," if ids.start else "an id"
    advice = f"The vocabulary has {ids.stop} ids. To read zeros instead, use ops.gather with zero_OOR=True"
    return IndexBounds(indices, ids.stop, low=ids.start, what=what, advice=advice)


@gather.expansion
def _(t: Tensor, indices: Tensor, axis: int) -> Tensor:
    line = indices.reshape_(with_size((1,) * t.rank, axis, indices.nelms))
    return take_or_zero(t, line, axis).reshape_(gathered_shape(t.shape, axis, indices.shape))
