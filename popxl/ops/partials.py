"""Products whose running sums are float16. The compiler adds these ops; programs ask for half partials.

The inner axis is cut into shares, one for each tile. Within a share, each block of 16 products is summed in
float32 and added to a running sum, which is then rounded to float16. The result is the float32 sum of the shares.
A convolution's inner axis runs through the channels of one tap after another, and its weight gradient's through
the places of one image after another.

With `offsets`, a uint32 for each block, the running sums round at random. `csrc/kernels/half_partials.cpp`
holds the same noise as a table.
"""

from __future__ import annotations

import functools
import itertools
import math
from typing import Any, NamedTuple

from popxl import dtypes, ops
from popxl._base.arguments import Shape
from popxl._ir import Tensor, TensorSpec
from popxl.ops.composite import scalar
from popxl.ops.conv import conv_shape, output_rows, patch_columns, window_of
from popxl.ops.define import Result, op
from popxl.ops.indexing import iota
from popxl.ops.linear_algebra import matrix_shapes, product_shape, transposed_matrices
from popxl.ops.rounding import round_to_float16
from popxl.ops.slices import embed, select_

BLOCK = 16

_EXPONENT_BITS = 0x7F800000  # of a float32
_LEVELS, _ROW_STEP, _SHUFFLE = 4096, 1237, (2897, 1373, 3499)


class HalfSums(NamedTuple):
    """How long a running sum is, and whether it stops at the largest float16 or goes on to infinity."""

    share: int
    saturates: bool


def _offsets(inner: int, sums: HalfSums, key: Tensor | None) -> Tensor | None:
    if key is None:
        return None
    blocks = math.ceil(inner / sums.share) * math.ceil(sums.share / BLOCK)
    bits = iota((blocks,), dtypes.uint32) + key
    for shift, factor in ((16, 0x7FEB352D), (15, 0x846CA68B)):
        bits = ops.bitwise_xor(bits, ops.shift_right(bits, scalar(shift, bits))) * factor
    return ops.shift_right(bits, scalar(20, bits))


def _dithered(t: Tensor, position: Tensor) -> Tensor:
    """One of the two float16 values around each float32, by evenly spaced noise that the position shuffles."""
    last = scalar(_LEVELS - 1, position)
    level = ops.bitwise_and(position, last)
    for factor in _SHUFFLE:
        level = ops.bitwise_and(
            ops.bitwise_xor(level, ops.shift_right(level, scalar(6, level))) * factor, last
        )
    binade = ops.bitcast(
        ops.bitwise_and(ops.bitcast(t, dtypes.uint32), scalar(_EXPONENT_BITS, level)), t.dtype
    )
    spacing = ops.clip(binade, 2.0**-14, 2.0**16) * 2.0**-10
    noise = (ops.cast(level, t.dtype) + 0.5) / _LEVELS - 0.5
    return ops.round(t / spacing + noise) * spacing


def _in_shares(t: Tensor, share: int) -> Tensor:
    """`(..., rows, inner)` as `(..., shares, rows, share)`. Zeros fill the last share, and change no sum."""
    *batch, rows, inner = t.shape
    shares = math.ceil(inner / share)
    padded = embed(t, (*batch, rows, shares * share), tuple(map(range, t.shape))) if inner % share else t
    return padded.reshape_((*batch, rows, shares, share)).transpose_(
        (*range(len(batch)), t.rank - 1, t.rank - 2, t.rank)
    )


@op(exact=True)
def half_matmul(lhs: Tensor, rhs: Tensor, sums: HalfSums, offsets: Tensor | None = None) -> Result:
    """`matmul` with float16 running sums."""
    return Result(TensorSpec(product_shape(lhs, rhs), dtypes.float32), sums=sums, offsets=offsets)


@half_matmul.expansion
def _summed(
    lhs: Tensor, rhs: Tensor, sums: HalfSums, offsets: Tensor | None = None, is_depthwise: bool = False
) -> Tensor:
    """The noise is numbered by row and column. In a depthwise convolution the channels count as the columns."""
    left, right, (*batch, rows, columns) = matrix_shapes(lhs.shape, rhs.shape)
    share, blocks = min(sums.share, left[-1]), math.ceil(sums.share / BLOCK)
    a, b = _in_shares(lhs.reshape_(left), share), _in_shares(transposed_matrices(rhs.reshape_(right)), share)
    running = None
    for block, first in enumerate(range(0, share, BLOCK)):
        x, y = (ops.slice_(t, first, min(first + BLOCK, share), axis=t.rank - 1) for t in (a, b))
        total = ops.matmul(x, transposed_matrices(y), output_type=dtypes.float32)
        total = total if running is None else total + running
        if offsets is not None:
            offset = select_(offsets, [range(block, offsets.nelms, blocks)]).reshape_((-1, 1, 1))
            shapes = [(rows, 1), (*batch, 1, 1, 1)] if is_depthwise else [(*batch, 1, rows, 1), (columns,)]
            row, column = (iota(shape, dtypes.uint32) for shape in shapes)
            total = _dithered(total, offset + row * _ROW_STEP + column)
        rounded = round_to_float16(total, overflow="saturate" if sums.saturates else "infinity")
        running = ops.cast(rounded, dtypes.float32)
    assert running is not None
    return ops.sum(running, axis=len(batch)).reshape_(product_shape(lhs, rhs))


@op(exact=True)
def half_conv(
    t: Tensor, weight: Tensor, settings: dict[str, Any], sums: HalfSums, offsets: Tensor | None = None
) -> Result:
    """`conv` with float16 running sums."""
    spec = TensorSpec(conv_shape(t, weight, settings), dtypes.float32)
    return Result(spec, **settings, sums=sums, offsets=offsets)


@op(exact=True)
def half_conv_weight_grad(
    t: Tensor, dy: Tensor, settings: dict[str, Any], sums: HalfSums, offsets: Tensor | None = None
) -> Result:
    """`conv_weight_grad` with float16 running sums."""
    return Result(TensorSpec(settings["shape"], dtypes.float32), **settings, sums=sums, offsets=offsets)


_DEPTHWISE = functools.partial(_summed, is_depthwise=True)


def _is_depthwise(weight: Shape, groups: int) -> bool:
    return groups > 1 and weight[:2] == (groups, 1)


def _patches(t: Tensor, kernel: Shape, settings: dict[str, Any]) -> Tensor:
    """`(groups, images and places, taps and channels)`."""
    columns = patch_columns(t, window_of(kernel, settings), settings["groups"])
    images, groups, inner, places = columns.shape
    by_tap = columns.reshape_((images, groups, -1, math.prod(kernel), places)).transpose_((1, 0, 4, 3, 2))
    return by_tap.reshape_((groups, images * places, inner))


@half_conv.expansion
def _(t: Tensor, weight: Tensor, sums: HalfSums, offsets: Tensor | None = None, **settings: Any) -> Tensor:
    groups, filters = settings["groups"], weight.shape[0] // settings["groups"]
    by_tap = weight.reshape_((groups, filters, weight.shape[1], -1)).transpose_((0, 3, 2, 1))
    patches = _patches(t, weight.shape[2:], settings)
    multiply = _DEPTHWISE if _is_depthwise(weight.shape, groups) else half_matmul
    product = multiply(patches, by_tap.reshape_((groups, -1, filters)), sums, offsets)
    by_image = product.reshape_((groups, t.shape[0], -1, filters)).transpose_((1, 0, 3, 2))
    return by_image.reshape_(conv_shape(t, weight, settings))


@half_conv_weight_grad.expansion
def _(t: Tensor, dy: Tensor, sums: HalfSums, offsets: Tensor | None = None, **settings: Any) -> Tensor:
    groups, shape = settings["groups"], settings["shape"]
    rows = output_rows(dy, groups).transpose_((1, 2, 0, 3)).reshape_((groups, shape[0] // groups, -1))
    patches = _patches(t, shape[2:], settings)
    if _is_depthwise(shape, groups):
        return _DEPTHWISE(transposed_matrices(patches), transposed_matrices(rows), sums, offsets).reshape_(
            shape
        )
    product = half_matmul(rows, patches, sums, offsets)
    return transposed_matrices(product.reshape_((shape[0], -1, shape[1]))).reshape_(shape)


def matmul_in_half(lhs: Tensor, rhs: Tensor, sums: HalfSums, key: Tensor | None = None) -> Tensor:
    """What a `matmul` with half partials becomes. A scalar uint32 `key` makes it round at random."""
    return half_matmul(lhs, rhs, sums, _offsets(lhs.shape[-1], sums, key))


def conv_in_half(
    t: Tensor, weight: Tensor, sums: HalfSums, key: Tensor | None = None, **settings: Any
) -> Tensor:
    """Likewise for `conv`."""
    return half_conv(t, weight, settings, sums, _offsets(math.prod(weight.shape[1:]), sums, key))


def weight_grad_in_half(
    t: Tensor, dy: Tensor, sums: HalfSums, key: Tensor | None = None, **settings: Any
) -> Tensor:
    """Likewise for `conv_weight_grad`."""
    return half_conv_weight_grad(t, dy, settings, sums, _offsets(dy.nelms // dy.shape[1], sums, key))


class _Phase(NamedTuple):
    """On one axis, the input's positions that the same taps read, and the convolution that sums over those."""

    positions: range
    taps: range
    start: int
    end: int
    dilation: int


def _phases(size: int, places: int, kernel: int, stride: int, start: int, dilation: int) -> list[_Phase]:
    phases, common = [], math.gcd(stride, dilation)
    for first in range(min(stride, size)):
        if taps := [k for k in range(kernel) if (first + start - k * dilation) % stride == 0]:
            positions, step = range(first, size, stride), dilation // common
            before = (taps[-1] * dilation - first - start) // stride
            after = len(positions) + (len(taps) - 1) * step - before - places
            phases.append(_Phase(positions, range(taps[-1], -1, -stride // common), before, after, step))
    return phases


def input_grad_in_half(
    dy: Tensor, weight: Tensor, shape: Shape, sums: HalfSums, key: Tensor | None = None, **settings: Any
) -> Tensor:
    """Likewise for `conv_input_grad`: a convolution with the taps in reverse for each phase of the stride."""
    groups, window = settings["groups"], window_of(weight.shape[2:], settings)
    swapped = weight.reshape_((groups, -1, weight.shape[1], math.prod(window.kernel))).transpose_(
        (0, 2, 1, 3)
    )
    filters = swapped.reshape_((shape[1], -1, *window.kernel))
    axes = map(_phases, shape[2:], dy.shape[2:], window.kernel, window.stride, window.starts, window.dilation)
    result = ops.init(shape, dtypes.float32)
    for phases in itertools.product(*axes):
        positions, taps, starts, ends, dilation = zip(*phases, strict=True)
        placing = {
            "stride": (1,) * len(taps),
            "padding": starts + ends,
            "dilation": dilation,
            "groups": groups,
        }
        part = conv_in_half(
            dy, select_(filters, [*map(range, filters.shape[:2]), *taps]), sums, key, **placing
        )
        if part.shape == shape:
            return part
        ops.var_updates.copy_var_update_(select_(result, [*map(range, shape[:2]), *positions]), part)
    return result
