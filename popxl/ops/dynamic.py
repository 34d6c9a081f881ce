"""Windows whose size is fixed but whose start is known only at run time."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Iterable

from popxl import dtypes, ops
from popxl._base.arguments import Shape, as_ints
from popxl._ir import Tensor, TensorSpec
from popxl.dtype_sets import BOOL, EVERY, REALS
from popxl.errors import ShapeError
from popxl.ops.checks import check_axis, check_dtype, common_dtype
from popxl.ops.composite import scalar, zeros_like
from popxl.ops.define import Result, op, variant
from popxl.ops.index_checks import IndexBounds
from popxl.ops.indexing import iota_along, put_along_axis_, take_or_zero, with_size
from popxl.ops.utils import cast_if_needed

__all__ = ["dynamic_slice", "dynamic_update", "dynamic_update_"]


def _checked_window(
    t: Tensor, index: Tensor, axes: Iterable[int], sizes: Iterable[int]
) -> tuple[Shape, Shape]:
    """The non-negative axes, and their sizes."""
    check_dtype(index, REALS | BOOL, "index")
    axes, sizes = tuple(check_axis(axis, t.rank) for axis in as_ints(axes, "axes")), as_ints(sizes, "sizes")
    if not axes or len(set(axes)) != len(axes):
        raise ShapeError(f"the axes must be one or more distinct axes, but are {axes}")
    if not len(axes) == len(sizes) == index.nelms:
        raise ShapeError(
            f"each of the {len(axes)} axes needs a size and a start, "
            f"but there are {len(sizes)} sizes and the index has {index.nelms} elements"
        )
    for axis, size in zip(axes, sizes, strict=True):
        if not 0 <= size <= t.shape[axis]:
            raise ShapeError(f"a window of size {size} does not fit axis {axis}, of size {t.shape[axis]}")
    return axes, sizes


def _window_shape(t: Tensor, axes: Shape, sizes: Shape) -> Shape:
    return tuple(sizes[axes.index(axis)] if axis in axes else size for axis, size in enumerate(t.shape))


class _Window:
    """A window as a list of positions on one axis, which merges the axes from its first to its last."""

    def __init__(self, t: Tensor, index: Tensor, axes: Shape, sizes: Shape) -> None:
        self.shape = _window_shape(t, axes, sizes)
        self.axis, self._stop = min(axes), max(axes) + 1
        if index.dtype.is_int and index.dtype.itemsize == 8:  # a huge start must not wrap into the axis
            index = ops.cast(index, dtypes.uint64)
            index = ops.minimum(index, scalar(2**32 - 1, index))
        if sizes == (1,):  # one position cannot wrap, and a lookup checks its range itself
            positions = cast_if_needed(index, dtypes.uint32)
        else:
            positions = self._positions(t.shape[self.axis : self._stop], index.flatten_(), axes)
        rank = t.rank - (self._stop - self.axis - 1)
        self.positions = positions.reshape_(with_size((1,) * rank, self.axis, positions.nelms))

    def merged(self, t: Tensor) -> Tensor:
        """A view of the whole tensor, or of the window's contents, with the axes merged."""
        before, merged, after = t.shape[: self.axis], t.shape[self.axis : self._stop], t.shape[self._stop :]
        return t.reshape_((*before, math.prod(merged), *after))

    def _positions(self, lengths: Shape, starts: Tensor, axes: Shape) -> Tensor:
        total = math.prod(lengths)
        dtype = dtypes.uint32 if total < 2**31 else dtypes.int64  # a start plus a step must not overflow
        offsets, inside = [], []
        for i, length in enumerate(lengths):
            steps = iota_along(self.shape[self.axis : self._stop], i, dtype)
            if self.axis + i in axes:
                entry = axes.index(self.axis + i)
                # With the steps' shape from the outset, all of an axis's arithmetic fuses into one loop.
                start = ops.broadcast_to(ops.slice_(starts, entry, entry + 1), steps.shape)
                start = cast_if_needed(cast_if_needed(start, dtypes.uint32), dtype)
                inside.append(ops.greater(scalar(length, start), start))
                steps = (start + steps) % length
            stride = math.prod(lengths[i + 1 :])
            offsets.append(steps if stride == 1 else steps * stride)
        positions = functools.reduce(operator.add, offsets)
        return ops.where(functools.reduce(ops.logical_and, inside), positions, scalar(total, positions))


@op()
def dynamic_slice(
    t: Tensor,
    index: Tensor,
    axes: Iterable[int],
    sizes: Iterable[int],
    no_overlap: bool,
    *,
    zero_OOR: bool = False,
) -> Result:
    """A copy of the window of `sizes[i]` elements that starts at element `index[i]` of each axis `axes[i]`.

    A window that overruns its axis wraps around. One that starts outside it stops the run, or with `zero_OOR`
    reads zeros. `no_overlap` changes neither the values nor the gradient.
    """
    axes, sizes = _checked_window(t, index, axes, sizes)
    spec = TensorSpec(_window_shape(t, axes, sizes), t.dtype)
    return Result(spec, axes=axes, sizes=sizes, no_overlap=bool(no_overlap), zero_OOR=bool(zero_OOR))


def _start_bounds(
    t: Tensor, index: Tensor, axes: Shape, sizes: Shape, strict: bool, advice: str
) -> list[IndexBounds]:
    starts = (index if index.dtype.is_int else ops.cast(index, dtypes.int64)).flatten_()
    limits = [
        t.shape[axis] - (size - 1 if strict or not size else 0)
        for axis, size in zip(axes, sizes, strict=True)
    ]
    return [
        IndexBounds(starts[i], limit, what=f"a start on axis {axis}", advice=advice)
        for i, (axis, limit) in enumerate(zip(axes, limits, strict=True))
    ]


@dynamic_slice.bounds
def _(t: Tensor, index: Tensor, axes: Shape, sizes: Shape, strict: bool, zero_OOR: bool) -> list[IndexBounds]:
    advice = "To read zeros instead, pass zero_OOR=True"
    return [] if zero_OOR else _start_bounds(t, index, axes, sizes, strict, advice)


@dynamic_slice.expansion
def _(t: Tensor, index: Tensor, axes: Shape, sizes: Shape) -> Tensor:
    window = _Window(t, index, axes, sizes)
    return take_or_zero(window.merged(t), window.positions, window.axis).reshape_(window.shape)


@dynamic_slice.gradient
def _(
    g: Tensor, t: Tensor, index: Tensor, axes: Shape, sizes: Shape, no_overlap: bool
) -> dict[str, Tensor | None]:
    return {
        "t": dynamic_update(zeros_like(t), index, g, axes, sizes, no_overlap, skip_OOR=True),
        "index": None,
    }


@op()
def dynamic_update(
    t: Tensor,
    index: Tensor,
    t_update: Tensor,
    axes: Iterable[int],
    sizes: Iterable[int],
    no_overlap: bool,
    *,
    skip_OOR: bool = False,
) -> Result:
    """A copy of `t` in which `t_update` replaces the window that `dynamic_slice` would read.

    `t_update` has the window's shape, or that shape without a leading 1. A window that starts outside its
    axis stops the run, or with `skip_OOR` changes nothing.
    """
    axes, sizes = _checked_window(t, index, axes, sizes)
    common_dtype((t, t_update), EVERY)
    window = _window_shape(t, axes, sizes)
    if window not in (t_update.shape, (1, *t_update.shape)):
        raise ShapeError(f"the update must have the window's shape {window}, not {t_update.shape}")
    return Result(t.spec, axes=axes, sizes=sizes, no_overlap=bool(no_overlap), skip_OOR=bool(skip_OOR))


@dynamic_update.bounds
def _(t: Tensor, index: Tensor, axes: Shape, sizes: Shape, strict: bool, skip_OOR: bool) -> list[IndexBounds]:
    advice = "To write nothing instead, pass skip_OOR=True"
    return [] if skip_OOR else _start_bounds(t, index, axes, sizes, strict, advice)


dynamic_update_ = variant(
    dynamic_update,
    "dynamic_update_",
    "`dynamic_update` in place, at the cost of the window alone. The result shares `t`'s storage.",
    writes="t",
    checked_operands=("t",),
    out_of_place=dynamic_update.kind,
)


@dynamic_update_.expansion
def _overwrite_window(t: Tensor, index: Tensor, t_update: Tensor, axes: Shape, sizes: Shape) -> Tensor:
    window = _Window(t, index, axes, sizes)
    values = window.merged(t_update.reshape_(window.shape))
    return put_along_axis_(window.merged(t), window.positions, values, window.axis).reshape_(t.shape)


@dynamic_update.expansion
def _(t: Tensor, index: Tensor, t_update: Tensor, axes: Shape, sizes: Shape) -> Tensor:
    return _overwrite_window(ops.identity(t), index, t_update, axes, sizes)


@dynamic_update.gradient
def _(
    g: Tensor, index: Tensor, t_update: Tensor, axes: Shape, sizes: Shape, no_overlap: bool
) -> dict[str, Tensor | None]:
    return {
        "index": None,
        "t": dynamic_update(g, index, zeros_like(t_update), axes, sizes, no_overlap, skip_OOR=True),
        "t_update": dynamic_slice(g, index, axes, sizes, no_overlap, zero_OOR=True).reshape_(t_update.shape),
    }
