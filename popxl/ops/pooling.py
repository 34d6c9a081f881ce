"""Pooling. Padding never contributes, and a window that holds nothing else gives 0."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from popxl import dtypes, ops
from popxl._base.arguments import Shape, as_ints
from popxl._ir import Family, Rule, Tensor, TensorSpec
from popxl._ir.tensor.base import as_constant
from popxl.dtype_sets import FLOATS, REALS
from popxl.errors import ShapeError
from popxl.ops.checks import check_dtype
from popxl.ops.composite import keep_where, scalar
from popxl.ops.define import Result, op
from popxl.ops.utils import widened
from popxl.ops.windows import PAD_TYPES, PadType, Window, fold, pad, resized_ints, spatial_rank, unfold, unpad
from popxl.utils import Array

__all__ = ["argmax_pool", "average_pool", "max_pool", "max_pool_breaking_ties"]

Ints = Iterable[int] | None


class Pool(NamedTuple):
    """The attributes of every pooling node. `padding` already allows for `auto_pad` and `ceil_mode`."""

    kernel_size: Shape
    stride: Shape
    padding: Shape
    dilation: Shape
    in_dilations: Shape
    out_pads: Shape

    @property
    def window(self) -> Window:
        """The window that slides over the dilated input."""
        return Window(*self[:4])

    def dilated(self, sizes: Shape) -> Shape:
        """The input's sizes once `in_dilations` has put gaps in it."""
        return tuple(max(step * (n - 1) + 1, 0) for n, step in zip(sizes, self.in_dilations, strict=True))

    def places(self, sizes: Shape) -> Shape:
        """The result's spatial sizes, without `out_pads`."""
        return self.window.output_sizes(self.dilated(sizes))

    def counts(self, sizes: Shape) -> Array:
        """How many real elements the window holds at each place."""
        counts, dilated = [], self.dilated(sizes)
        for axis, places in enumerate(self.places(sizes)):
            taps = np.arange(self.kernel_size[axis]) * self.dilation[axis] - self.padding[axis]
            at = np.add.outer(np.arange(places) * self.stride[axis], taps)
            counts.append(((at >= 0) & (at < dilated[axis]) & (at % self.in_dilations[axis] == 0)).sum(1))
        return np.asarray(functools.reduce(np.multiply.outer, counts))

    def windows(self, t: Tensor, fill: Any = 0) -> Tensor:
        """`(N, C, *kernel, *places)`."""
        sizes = self.window.padded_sizes(self.dilated(t.shape[2:]))
        return unfold(pad(t, sizes, self.window.starts, self.in_dilations, fill), self.window)

    def folded(self, windows: Tensor, sizes: Shape) -> Tensor:
        """The adjoint of `windows`."""
        padded = fold(windows, self.window, self.window.padded_sizes(self.dilated(sizes)))
        return unpad(padded, sizes, self.window.starts, self.in_dilations)

    def with_out_pads(self, places: Shape) -> Shape:
        """The result's spatial sizes, with `out_pads`."""
        return self.window._replace(padding=self.out_pads).padded_sizes(places)

    def out_padded(self, y: Tensor) -> Tensor:
        """A value per place, surrounded by `out_pads`."""
        return pad(y, self.with_out_pads(y.shape[2:]), self.out_pads[: y.rank - 2])

    def per_window(self, y: Tensor, sizes: Shape) -> Tensor:
        """The inverse of `out_padded`, shaped to broadcast against `windows`."""
        places = self.places(sizes)
        inner = unpad(y, places, self.out_pads[: len(sizes)])
        return inner.reshape_((*y.shape[:2], *[1] * len(sizes), *places))


def _pool_of(arguments: dict[str, Any]) -> Pool:
    return Pool(*(arguments[name] for name in Pool._fields))


def _pool_result(
    t: Tensor, given: Pool, auto_pad: str | None, ceil_mode: bool, dtype: dtypes.dtype | None = None
) -> Result:
    """The node for arguments that are not yet checked."""
    rank, kernel = spatial_rank(t), as_ints(given.kernel_size, "kernel_size")
    if len(kernel) != rank:
        raise ShapeError(f"kernel_size must have an entry for each of {rank} spatial axes, but is {kernel}")
    auto_pad = "not_set" if auto_pad is None else auto_pad
    if auto_pad not in PAD_TYPES:
        raise KeyError(f"auto_pad must be one of {', '.join(PAD_TYPES)}, not {auto_pad!r}")
    pool = Pool(
        resized_ints(kernel, rank, 1, "kernel_size"),
        resized_ints(given.stride, rank, 1, "stride"),
        resized_ints(given.padding, 2 * rank, 0, "padding"),
        resized_ints(given.dilation, rank, 1, "dilation"),
        resized_ints(given.in_dilations, rank, 1, "in_dilations"),
        resized_ints(given.out_pads, 2 * rank, 0, "out_pads"),
    )
    sizes = pool.dilated(t.shape[2:])
    window = pool.window.auto_padded(sizes, auto_pad)
    if ceil_mode and auto_pad == "not_set":
        axes = zip(window.ends, window.spans, window.padded_sizes(sizes), window.stride, strict=True)
        ends = [end + (span - size) % step for end, span, size, step in axes]
        window = window._replace(padding=(*window.starts, *ends))
    pool = pool._replace(padding=window.padding)
    shape = (*t.shape[:2], *pool.with_out_pads(pool.places(t.shape[2:])))
    return Result(TensorSpec(shape, dtype or t.dtype), **pool._asdict())


@op(family=Family.POOLING, exact=True)
def max_pool(
    t: Tensor,
    kernel_size: Iterable[int],
    stride: Ints = None,
    padding: Ints = None,
    out_pads: Ints = None,
    dilation: Ints = None,
    in_dilations: Ints = None,
    auto_pad: PadType | None = "not_set",
    ceil_mode: bool = False,
    storage_order: str = "row",
) -> Result:
    """The largest element of each window on `(N, C, *spatial)`. Every tied maximum gets the whole gradient.

    The arguments are those of `average_pool`. `storage_order` has no effect.
    """
    check_dtype(t, REALS)
    given: Any = (kernel_size, stride, padding, dilation, in_dilations, out_pads)
    return _pool_result(t, Pool(*given), auto_pad, ceil_mode)


@op(family=Family.POOLING)
def average_pool(
    t: Tensor,
    kernel_size: Iterable[int],
    stride: Ints = None,
    padding: Ints = None,
    out_pads: Ints = None,
    dilation: Ints = None,
    in_dilations: Ints = None,
    auto_pad: PadType | None = "not_set",
    ceil_mode: bool = False,
) -> Result:
    """The mean of each window on `(N, C, *spatial)`, not counting padding.

    Unlike PyTorch's, `stride` defaults to 1. `padding` lists the starts and then the ends, as does `out_pads`,
    which surrounds the result with zeros. `dilation` spaces the window, and `in_dilations` spaces the input
    with gaps that count as padding. `ceil_mode` keeps a last window that overhangs the padding.
    """
    check_dtype(t, FLOATS)
    given: Any = (kernel_size, stride, padding, dilation, in_dilations, out_pads)
    return _pool_result(t, Pool(*given), auto_pad, ceil_mode)


def _windows_are_apart(kernel_size: Shape, stride: Shape, dilation: Shape) -> bool:
    return all((size - 1) * gap < step for size, step, gap in zip(kernel_size, stride, dilation, strict=True))


@op(gradient_of=max_pool.kind, exact=Rule(_windows_are_apart))
def max_pool_grad(t: Tensor, largest: Tensor, dy: Tensor, pool: Pool) -> Result:
    """The gradient of the input of a `max_pool` whose result was `largest`."""
    return Result(TensorSpec(t.shape, dy.dtype), **pool._asdict())


@op(gradient_of=average_pool.kind)
def average_pool_grad(dy: Tensor, shape: Shape, pool: Pool) -> Result:
    """The gradient of the input of an `average_pool`, which has `shape`."""
    return Result(TensorSpec(shape, dy.dtype), shape=shape, **pool._asdict())


def _divided_by_counts(t: Tensor, pool: Pool, sizes: Shape) -> Tensor:
    return t / as_constant(np.maximum(pool.counts(sizes), 1), t.dtype)


@max_pool.expansion
def _(t: Tensor, **attributes: Any) -> Tensor:
    pool = _pool_of(attributes)
    lowest = -np.inf if t.dtype.is_floating_point else np.iinfo(t.dtype.as_numpy()).min
    largest = ops.max(pool.windows(t, lowest), tuple(range(2, t.rank)))
    is_filled = pool.counts(t.shape[2:]) > 0
    return pool.out_padded(
        largest if is_filled.all() else keep_where(as_constant(is_filled, dtypes.bool), largest)
    )


@average_pool.expansion
def _(t: Tensor, **attributes: Any) -> Tensor:
    pool = _pool_of(attributes)
    total = ops.sum(pool.windows(widened(t)), tuple(range(2, t.rank)))
    return pool.out_padded(_divided_by_counts(total, pool, t.shape[2:]))


@max_pool_grad.expansion
def _(t: Tensor, largest: Tensor, dy: Tensor, **attributes: Any) -> Tensor:
    pool, sizes = _pool_of(attributes), t.shape[2:]
    is_largest = ops.equal(pool.windows(t), pool.per_window(largest, sizes))
    return pool.folded(keep_where(is_largest, pool.per_window(widened(dy), sizes)), sizes)


@average_pool_grad.expansion
def _(dy: Tensor, shape: Shape, **attributes: Any) -> Tensor:
    pool, sizes = _pool_of(attributes), shape[2:]
    shares = _divided_by_counts(pool.per_window(widened(dy), sizes), pool, sizes)
    return pool.folded(ops.broadcast_to(shares, (*shape[:2], *pool.kernel_size, *pool.places(sizes))), sizes)


max_pool.gradient(lambda g, t, y, **attributes: max_pool_grad(t, y, g, _pool_of(attributes)))
average_pool.gradient(lambda g, t, **attributes: average_pool_grad(g, t.shape, _pool_of(attributes)))


@op(family=Family.POOLING)
def max_pool_breaking_ties(
    t: Tensor, kernel_size: Iterable[int], stride: Ints = None, padding: Ints = None, dilation: Ints = None
) -> Result:
    """`max_pool`, but only the first maximum of a window gets its gradient, as in PyTorch."""
    check_dtype(t, REALS)
    given: Any = (kernel_size, stride, padding, dilation, None, None)
    return _pool_result(t, Pool(*given), None, ceil_mode=False)


@op(family=Family.POOLING, differentiable=False)
def argmax_pool(
    t: Tensor, kernel_size: Iterable[int], stride: Ints = None, padding: Ints = None, dilation: Ints = None
) -> Result:
    """Where `max_pool` finds each window's first maximum: its row-major position in the channel, as int32.

    The position is unspecified for a window that holds NaN, or only padding.
    """
    check_dtype(t, REALS)
    given: Any = (kernel_size, stride, padding, dilation, None, None)
    return _pool_result(t, Pool(*given), None, ceil_mode=False, dtype=dtypes.int32)


def _first_maxima(t: Tensor, largest: Tensor, window: Window) -> Tensor:
    """`argmax_pool`, given the maxima."""
    sizes, places = t.shape[2:], largest.shape[2:]
    is_float = t.dtype.is_floating_point
    padded = pad(t, window.padded_sizes(sizes), window.starts, fill=math.nan if is_float else 0)
    pitches = np.array([math.prod(sizes[axis + 1 :]) for axis in range(len(sizes))])
    corners = np.moveaxis(np.indices(places), 0, -1) * window.stride - window.starts
    offset = ops.broadcast_to(as_constant(0, dtypes.int32), largest.shape)
    for tap in reversed(list(np.ndindex(window.kernel))):
        first = np.multiply(tap, window.dilation)
        last = first + np.multiply(np.subtract(places, 1), window.stride)
        seen = ops.slice(padded, first.tolist(), (last + 1).tolist(), window.stride, range(2, t.rank))
        is_largest = ops.equal(seen, largest)
        if not is_float:  # no integer can mark the padding, as NaN does
            is_largest &= as_constant(
                ((corners + first >= 0) & (corners + first < sizes)).all(-1), dtypes.bool
            )
        offset = ops.where(is_largest, scalar(int(first @ pitches), offset), offset)
    return offset + as_constant(corners @ pitches, dtypes.int32)


@max_pool_breaking_ties.expansion
def _largest(t: Tensor, kernel_size: Shape, stride: Shape, padding: Shape, dilation: Shape) -> Tensor:
    return max_pool(t, kernel_size, stride, padding, dilation=dilation)


@argmax_pool.expansion
def _(t: Tensor, **attributes: Any) -> Tensor:
    window = _pool_of(attributes).window
    return _first_maxima(t, _largest(t, *window), window)


@op(gradient_of=max_pool_breaking_ties.kind)
def max_pool_breaking_ties_grad(t: Tensor, largest: Tensor, dy: Tensor, pool: Pool) -> Result:
    """The gradient of the input of a `max_pool_breaking_ties` whose result was `largest`."""
    return Result(TensorSpec(t.shape, dy.dtype), **pool._asdict())


max_pool_breaking_ties.gradient(
    lambda g, t, y, **attributes: max_pool_breaking_ties_grad(t, y, g, _pool_of(attributes))
)


@max_pool_breaking_ties_grad.expansion
def _(t: Tensor, largest: Tensor, dy: Tensor, **attributes: Any) -> Tensor:
    rows = (math.prod(dy.shape[:2]), math.prod(dy.shape[2:]))
    positions = _first_maxima(t, largest, _pool_of(attributes).window).reshape(rows)
    size = math.prod(t.shape[2:])
    return ops.scatter_reduce(dy.reshape(rows), positions, "sum", axis=1, axis_size=size).reshape(t.shape)
