"""Convolutions and pools."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

import popxl
from popxl import Tensor, ops
from popxl.importers.onnx.node import Node
from popxl.importers.onnx.operators.indexing import in_range
from popxl.importers.onnx.registry import operator
from popxl.importers.onnx.values import along, cast, filled, ints
from popxl.importers.partials import has_half_partials, widening
from popxl.ops.composite import scalar
from popxl.ops.utils import widened
from popxl.utils import Array

AutoPad = Literal["NOTSET", "", "VALID", "SAME_UPPER", "SAME_LOWER"]
Ints = list[int] | None


class Window(NamedTuple):
    """A sliding window, with an entry for each spatial axis in each field."""

    kernel: list[int]
    strides: list[int]
    dilations: list[int]
    starts: list[int]
    ends: list[int]

    @classmethod
    def of(cls, kernel: Sequence[int], strides: Ints, dilations: Ints, pads: Ints) -> Window:
        """The window that a node's attributes describe."""
        rank = len(kernel)
        pads = pads or [0] * 2 * rank
        window = cls(list(kernel), strides or [1] * rank, dilations or [1] * rank, pads[:rank], pads[rank:])
        has_rank = all(len(field) == rank for field in window)
        if not has_rank or min(*kernel, *window.strides, *window.dilations) < 1:
            raise ValueError(
                f"its strides, dilations and pads do not suit a kernel of the shape {window.kernel}"
            )
        return window

    @property
    def spans(self) -> list[int]:
        """The distance that the window covers."""
        return [(size - 1) * gap + 1 for size, gap in zip(self.kernel, self.dilations, strict=True)]

    @property
    def pads(self) -> list[int]:
        """The starts and then the ends."""
        return self.starts + self.ends

    def padded_by(self, totals: Iterable[int], auto_pad: str) -> Window:
        """The window with each total shared between an axis's two pads."""
        kept = [max(total, 0) for total in totals]
        small, large = [total // 2 for total in kept], [total - total // 2 for total in kept]
        starts, ends = (small, large) if auto_pad == "SAME_UPPER" else (large, small)
        return self._replace(starts=starts, ends=ends)

    def auto_padded(self, sizes: Sequence[int], auto_pad: str) -> Window:
        """The window with the pads that `auto_pad` asks for."""
        if auto_pad == "VALID":
            return self.padded_by([0] * len(sizes), auto_pad)
        if not auto_pad.startswith("SAME"):
            return self
        axes = zip(sizes, self.strides, self.spans, strict=True)
        totals = [(-(-size // step) - 1) * step + span - size for size, step, span in axes]
        return self.padded_by(totals, auto_pad)

    def places(self, sizes: Sequence[int], ceil_mode: int = 0) -> list[int]:
        """The result's sizes. Rounding up adds no window that would start beyond the input."""
        counts = []
        axes = zip(sizes, self.strides, self.spans, self.starts, self.ends, strict=True)
        for size, step, span, start, end in axes:
            count = (size + start + end - span + (step - 1 if ceil_mode else 0)) // step + 1
            counts.append(count - bool(ceil_mode and (count - 1) * step >= size + start))
        return counts

    def fitted(self, sizes: Sequence[int], ceil_mode: int) -> Window:
        """The window with just the end pads that its last place needs."""
        axes = zip(sizes, self.places(sizes, ceil_mode), self.strides, self.spans, self.starts, strict=True)
        ends = [max((count - 1) * step + span - size - start, 0) for size, count, step, span, start in axes]
        return self._replace(ends=ends) if ceil_mode else self

    def coordinates(self, sizes: Sequence[int]) -> Array:
        """For each axis, each tap and each place, the coordinate in the input."""
        dilations, strides, starts = np.reshape((self.dilations, self.strides, self.starts), (3, -1, 1, 1))
        taps = np.indices(self.kernel).reshape(len(sizes), -1, 1) * dilations
        corners = np.indices(self.places(sizes)).reshape(len(sizes), 1, -1) * strides
        return np.asarray(taps + corners - starts)

    def positions(self, sizes: Sequence[int]) -> Array:
        """For each tap and each place, the row-major position in the input, or -1 in the padding."""
        at = self.coordinates(sizes)
        is_inside = ((at >= 0) & (at < along(np.array(sizes), 0, 3))).all(0)
        return np.where(is_inside, np.ravel_multi_index(tuple(at), tuple(sizes), "clip"), -1)


def _biased(
    node: Node, convolve: Callable[[Tensor, Tensor], Tensor], x: Tensor, weight: Tensor, bias: Tensor | None
) -> Tensor:
    """A convolution rounds to its operands' dtype, so those are widened if a bias is still to be added."""
    if bias is None:
        return convolve(x, weight)
    if has_half_partials(x, node.partials_type, is_convolution=True):
        return ops.add(convolve(x, weight), along(bias, 1, x.rank))
    with widening(x, node.partials_type):
        y = convolve(widened(x), widened(weight))
    return cast(y + along(widened(bias), 1, x.rank), x.dtype)


class Convolution(NamedTuple):
    """The attributes of the convolutions."""

    auto_pad: AutoPad = "NOTSET"
    dilations: Ints = None
    group: int = 1
    kernel_shape: Ints = None
    pads: Ints = None
    strides: Ints = None

    def window(self, weight: Tensor) -> Window:
        """The window, before `auto_pad` is applied."""
        if weight.rank < 3 or (self.kernel_shape and tuple(self.kernel_shape) != weight.shape[2:]):
            raise ValueError(
                f"a weight of the shape {weight.shape} does not hold kernels of the shape {self.kernel_shape}"
            )
        return Window.of(weight.shape[2:], self.strides, self.dilations, self.pads)

    def keywords(self, node: Node, window: Window) -> dict[str, Any]:
        """The arguments that `ops.conv` and `ops.conv_transpose` share."""
        placing = {"stride": window.strides, "padding": window.pads, "dilation": window.dilations}
        return {**placing, "groups": self.group, "partials_types": node.partials_type}


@operator("Conv")
def convolved(
    node: Node, x: Tensor, weight: Tensor, bias: Tensor | None = None, *, conv: Convolution
) -> Tensor:
    """A convolution."""
    window = conv.window(weight).auto_padded(x.shape[2:], conv.auto_pad)
    return _biased(node, functools.partial(ops.conv, **conv.keywords(node, window)), x, weight, bias)


@operator("ConvTranspose")
def _conv_transpose(
    node: Node,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    conv: Convolution,
    output_padding: Ints = None,
    output_shape: Ints = None,
) -> Tensor:
    window = (conv._replace(pads=None) if conv.auto_pad == "VALID" else conv).window(weight)
    sizes, steps = np.array(x.shape[2:]), np.array(window.strides)
    full = (sizes - 1) * steps + window.spans + (output_padding or 0)
    if output_shape or conv.auto_pad.startswith("SAME"):
        wanted = np.array(output_shape[-len(sizes) :]) if output_shape else sizes * steps
        window = window.padded_by(ints(full - wanted), conv.auto_pad)
    else:
        wanted = full - window.starts - window.ends
    shape = (x.shape[0], weight.shape[1] * conv.group, *ints(wanted))
    convolve = functools.partial(ops.conv_transpose, output_shape=shape, **conv.keywords(node, window))
    return _biased(node, convolve, x, weight, bias)


class Pool(NamedTuple):
    """The attributes that the pools share."""

    kernel_shape: list[int]
    auto_pad: AutoPad = "NOTSET"
    ceil_mode: int = 0
    dilations: Ints = None
    pads: Ints = None
    strides: Ints = None

    def windows(self, x: Tensor) -> tuple[Window, Window]:
        """The window with the node's own pads, and with those that `ceil_mode` needs."""
        window = Window.of(self.kernel_shape, self.strides, self.dilations, self.pads)
        if x.rank != len(window.kernel) + 2:
            raise ValueError(f"a kernel of the shape {window.kernel} does not suit the shape {x.shape}")
        window = window.auto_padded(x.shape[2:], self.auto_pad)
        return window, window.fitted(x.shape[2:], self.ceil_mode and self.auto_pad in ("NOTSET", ""))


def _mean_with_zeros(x: Tensor, window: Window, counted_ends: Sequence[int]) -> Tensor:
    """An average in which the start pads, and so much of the end pads, count as zeros."""
    ends = [min(pair) for pair in zip(window.ends, counted_ends, strict=True)]
    if any(window.starts + ends):
        x = ops.pad(x, [(0, 0), (0, 0), *zip(window.starts, ends, strict=True)])
    beyond = [0] * len(ends) + [end - counted for end, counted in zip(window.ends, ends, strict=True)]
    return ops.average_pool(x, window.kernel, window.strides, beyond, dilation=window.dilations)


@operator("AveragePool")
def _average_pool(node: Node, x: Tensor, *, pool: Pool, count_include_pad: int = 0) -> Tensor:
    declared, window = pool.windows(x)
    if count_include_pad:
        if max(window.dilations) > 1 and np.greater(window.ends, declared.ends).any():
            raise ValueError(
                "ONNX and onnxruntime disagree on how a dilated window counts what is beyond the pads"
            )
        return _mean_with_zeros(x, window, declared.ends)
    return ops.average_pool(x, window.kernel, window.strides, window.pads, dilation=window.dilations)


def _root(total: Tensor, p: float) -> Tensor:
    """The root's slope is infinite at 0, where a norm's gradient is taken to be 0."""
    is_zero = ops.equal(total, scalar(0, total))
    return ops.masked_fill(ops.masked_fill(total, is_zero, 1) ** (1 / p), is_zero, 0)


@operator("LpPool")
def _lp_pool(node: Node, x: Tensor, *, pool: Pool, p: int = 2) -> Tensor:
    _, window = pool.windows(x)
    mean = _mean_with_zeros(ops.abs(widened(x)) ** p, window, window.ends)
    return cast(_root(mean * math.prod(window.kernel), p), x.dtype)


@operator("MaxPool")
def _max_pool(node: Node, x: Tensor, *, pool: Pool, storage_order: Literal[0, 1] = 0) -> tuple[Tensor, ...]:
    _, window = pool.windows(x)
    arguments = (x, window.kernel, window.strides, window.pads, window.dilations)
    y = ops.max_pool_breaking_ties(*arguments)
    if not node.wants(1):
        return (y,)
    sizes, within = x.shape[2:], ops.argmax_pool(*arguments)
    if storage_order:
        column_major = np.arange(math.prod(sizes)).reshape(sizes, order="F").ravel()
        within = ops.gather(node.positions(column_major), within, zero_OOR=True)
    planes = np.arange(math.prod(x.shape[:2])).reshape(*x.shape[:2], *[1] * len(sizes))
    starts = node.positions(planes * math.prod(sizes))
    return y, cast(cast(within, starts.dtype) + starts, popxl.int64)


@operator("MaxUnpool")
def _max_unpool(
    node: Node,
    x: Tensor,
    indices: Tensor,
    output_shape: Array | None = None,
    *,
    kernel_shape: list[int],
    pads: Ints = None,
    strides: Ints = None,
) -> Tensor:
    window = Window.of(kernel_shape, strides, None, pads)
    sizes = (np.array(x.shape[2:]) - 1) * window.strides + window.kernel - window.starts - window.ends
    shape = (*x.shape[:2], *ints(sizes)) if output_shape is None else ints(output_shape)
    at = in_range(node, indices.flatten(), math.prod(shape))
    return ops.scatter(filled((math.prod(shape),), 0, x), at, x.flatten()).reshape(shape)


@operator("Col2Im")
def _col_to_im(
    node: Node,
    x: Tensor,
    image_shape: Array,
    block_shape: Array,
    *,
    dilations: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Tensor:
    sizes = ints(image_shape)
    positions = Window.of(ints(block_shape), strides, dilations, pads).positions(sizes).ravel()
    columns, inside = x.reshape((-1, positions.size)), np.flatnonzero(positions >= 0)
    kept = ops.gather(columns, node.positions(inside), 1)
    at = node.positions(positions[None, inside])
    images = ops.scatter_reduce(kept, at, "sum", axis=1, axis_size=math.prod(sizes))
    return images.reshape((x.shape[0], -1, *sizes))


@operator("GlobalAveragePool")
def _global_average_pool(node: Node, x: Tensor) -> Tensor:
    return ops.mean(x, range(2, x.rank), keepdims=True) if x.rank > 2 else x


@operator("GlobalMaxPool")
def _global_max_pool(node: Node, x: Tensor) -> Tensor:
    return ops.amax(x, range(2, x.rank), keepdims=True) if x.rank > 2 else x


@operator("GlobalLpPool")
def _global_lp_pool(node: Node, x: Tensor, *, p: int = 2) -> Tensor:
    return cast(_root(ops.sum(ops.abs(widened(x)) ** p, range(2, x.rank), keepdims=True), p), x.dtype)
