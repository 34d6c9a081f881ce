"""Windows that slide over the spatial axes of `(N, C, *spatial)`: what convolution and pooling share."""

from __future__ import annotations

import itertools
import math
from typing import Any, Literal, NamedTuple, get_args

from popxl import dtypes, ops
from popxl._base.arguments import Shape, as_ints
from popxl._ir import Tensor, TensorSpec, View
from popxl._ir.tensor.base import as_constant
from popxl.errors import ShapeError
from popxl.ops.composite import scalar
from popxl.ops.define import Result, op
from popxl.ops.slices import Ranges, embed, select_
from popxl.ops.utils import widened

PadType = Literal["not_set", "same_upper", "same_lower", "valid"]
PAD_TYPES: tuple[str, ...] = get_args(PadType)

_MAX_SPATIAL_AXES = 3


class Window(NamedTuple):
    """An entry per spatial axis. `padding` lists the starts and then the ends; a negative entry crops."""

    kernel: Shape
    stride: Shape
    padding: Shape
    dilation: Shape

    @property
    def starts(self) -> Shape:
        """The padding before each axis."""
        return self.padding[: len(self.kernel)]

    @property
    def ends(self) -> Shape:
        """The padding after each axis."""
        return self.padding[len(self.kernel) :]

    @property
    def spans(self) -> Shape:
        """The distance that the dilated kernel covers on each axis."""
        return tuple(step * (size - 1) + 1 for size, step in zip(self.kernel, self.dilation, strict=True))

    def padded_sizes(self, sizes: Shape) -> Shape:
        """The input's sizes with the padding."""
        return tuple(map(sum, zip(self.starts, sizes, self.ends, strict=True)))

    def output_sizes(self, sizes: Shape) -> Shape:
        """How many places the window takes on each axis."""
        padded = self.padded_sizes(sizes)
        counts = tuple((p - k) // s + 1 for p, k, s in zip(padded, self.spans, self.stride, strict=True))
        if min(counts) < 1:
            raise ShapeError(f"the window spans {self.spans}, but the padded input is only {padded}")
        return counts

    def covered_sizes(self, counts: Shape) -> Shape:
        """The distance that so many places of the window cover on each axis."""
        return tuple((n - 1) * s + k for n, s, k in zip(counts, self.stride, self.spans, strict=True))

    def auto_padded(self, sizes: Shape, pad_type: str) -> Window:
        """The window with the padding that a PadType asks for."""
        if pad_type == "not_set":
            return self
        covered = self.covered_sizes(tuple(-(-n // s) for n, s in zip(sizes, self.stride, strict=True)))
        totals = [0 if pad_type == "valid" else max(c - n, 0) for c, n in zip(covered, sizes, strict=True)]
        return self._replace(padding=split_padding(tuple(totals), odd_at_start=pad_type == "same_lower"))


def split_padding(totals: Shape, odd_at_start: bool) -> Shape:
    """Padding that shares each total between the start and the end."""
    starts = [(total + odd_at_start) // 2 for total in totals]
    return (*starts, *(total - start for total, start in zip(totals, starts, strict=True)))


def spatial_rank(t: Tensor) -> int:
    """The number of spatial axes, checked."""
    if not 1 <= t.rank - 2 <= _MAX_SPATIAL_AXES:
        raise ShapeError(f"`t` must be (N, C, *spatial) with 1 to 3 spatial axes, but is {t.shape}")
    return t.rank - 2


def resized_ints(values: Any, length: int, least: int, what: str) -> Shape:
    """Checked integers, cut to a length or filled up to it with the least value that they may take."""
    given = () if values is None else as_ints(values, what)[:length]
    if min(given, default=least) < least:
        raise ShapeError(f"every entry of {what} must be at least {least}, but it is {given}")
    return given + (least,) * (length - len(given))


def _uncropped(shape: Shape, padded: Shape, starts: Shape, spacing: Shape) -> tuple[Ranges, Ranges]:
    """The positions that padding does not crop: in a tensor of `shape`, and in its padded form."""
    inner, outer = [range(size) for size in shape[:2]], [range(size) for size in shape[:2]]
    for size, length, start, step in zip(shape[2:], padded, starts, spacing, strict=True):
        first = max(-(start // step), 0)
        kept = range(first, max(min(size, -((start - length) // step)), first))
        inner.append(kept)
        outer.append(range(start + kept.start * step, start + kept.stop * step, step))
    return tuple(inner), tuple(outer)


def pad(t: Tensor, sizes: Shape, starts: Shape, spacing: Shape | None = None, fill: Any = 0) -> Tensor:
    """Spatial axes of `sizes` that hold `t` from `starts` on, `spacing` apart, and `fill` elsewhere."""
    shape = (*t.shape[:2], *sizes)
    inner, outer = _uncropped(t.shape, sizes, starts, spacing or (1,) * len(sizes))
    kept = select_(t, inner)
    if kept.shape == shape:
        return kept
    padded = embed(kept, shape, outer)
    if fill == 0:
        return padded
    ones = ops.broadcast_to(as_constant(True, dtypes.bool), (1, 1, *kept.shape[2:]))
    is_real = embed(ones, (1, 1, *sizes), (range(1), range(1), *outer[2:]))
    return ops.where(is_real, padded, scalar(fill, t))


def unpad(padded: Tensor, sizes: Shape, starts: Shape, spacing: Shape | None = None) -> Tensor:
    """The adjoint of `pad`: `sizes` are those of the tensor that was padded."""
    shape = (*padded.shape[:2], *sizes)
    inner, outer = _uncropped(shape, padded.shape[2:], starts, spacing or (1,) * len(sizes))
    kept = select_(padded, outer)
    return kept if kept.shape == shape else embed(kept, shape, inner)


@op(copies=True)
def unfold(t: Tensor, window: Window) -> Result:
    """`(N, C, *kernel, *places)`: the window's elements at each of its places in a tensor already padded."""
    window = window._replace(padding=(0,) * len(window.padding))
    shape = (*t.shape[:2], *window.kernel, *window.output_sizes(t.shape[2:]))
    return Result(TensorSpec(shape, t.dtype), window=window)


@unfold.view
def _(t: View, window: Window) -> View:
    shape = (*t.shape[:2], *window.kernel, *window.output_sizes(t.shape[2:]))
    steps = zip((1, 1, *window.dilation, *window.stride), t.strides + t.strides[2:], shape, strict=True)
    return t._replace(shape=shape, strides=tuple(step * by if n > 1 else 0 for step, by, n in steps))


@op()
def fold(windows: Tensor, window: Window, sizes: Shape) -> Result:
    """The adjoint of `unfold`: adds each element into its place on spatial axes of `sizes`."""
    return Result(TensorSpec((*windows.shape[:2], *sizes), windows.dtype), window=window, sizes=sizes)


@fold.expansion
def _(windows: Tensor, window: Window, sizes: Shape) -> Tensor:
    windows, rank = widened(windows), len(sizes)
    if math.prod(windows.shape[-rank:]) < math.prod(window.kernel):  # taps and places can trade roles
        window = Window(windows.shape[-rank:], window.dilation, window.padding, window.stride)
        windows = windows.transpose_((0, 1, *range(2 + rank, 2 + 2 * rank), *range(2, 2 + rank)))
    total = ops.init((*windows.shape[:2], *sizes), windows.dtype)
    leading, counts = [range(size) for size in windows.shape[:2]], windows.shape[-rank:]
    for tap in itertools.product(*map(range, window.kernel)):
        axes = zip(tap, window.dilation, window.stride, counts, strict=True)
        target = select_(total, [*leading, *(range(k * d, k * d + n * s, s) for k, d, s, n in axes)])
        part = select_(windows, [*leading, *(range(k, k + 1) for k in tap), *map(range, counts)])
        ops.add_(target, part.reshape_(target.shape))
    return total


unfold.gradient(lambda g, t, window: fold(g, window, t.shape[2:]))
fold.gradient(lambda g, window: unfold(g, window))
