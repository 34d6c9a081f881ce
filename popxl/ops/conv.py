"""Convolution. It and its two gradients are bilinear, so the gradient of each is made of the other two."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

from popxl import ops
from popxl._base.arguments import Shape, as_int, as_ints
from popxl._ir import Family, Tensor, TensorSpec
from popxl.dtype_sets import NUMBERS
from popxl.errors import ShapeError
from popxl.ops.checks import check_choice, check_convolution_hints, common_dtype
from popxl.ops.define import Result, constructor, op
from popxl.ops.windows import (
    PAD_TYPES,
    PadType,
    Window,
    fold,
    pad,
    resized_ints,
    spatial_rank,
    split_padding,
    unfold,
    unpad,
)

__all__ = ["PadType", "conv", "conv_transpose"]

# These defaults suit any rank. They are told by identity from a caller's tuples, which must fit the rank.
UNIT_STEPS = (1, 1)
NO_PADDING = (0, 0, 0, 0)

_SETTINGS = ("stride", "padding", "dilation", "groups", "available_memory_proportion", "partials_type")

Gradients = dict[str, Tensor]


def _check_operands(t: Tensor, weight: Tensor, groups: int) -> tuple[int, int]:
    """The number of spatial axes, and of groups."""
    rank, groups = spatial_rank(t), as_int(groups, "groups")
    if weight.rank != t.rank or 0 in weight.shape[2:]:
        raise ShapeError(f"the weight must have rank {t.rank} and a non-empty kernel, but is {weight.shape}")
    if groups < 1 or weight.shape[0] % groups:
        raise ShapeError(f"groups must be a positive divisor of {weight.shape[0]} channels, not {groups}")
    return rank, groups


def _exact(values: Any, length: int, least: int, what: str) -> Shape:
    given = () if values is None or values is UNIT_STEPS or values is NO_PADDING else as_ints(values, what)
    if given and len(given) != length:
        raise ShapeError(f"{what} must have {length} entries for these spatial axes, but is {given}")
    return resized_ints(given, length, least, what)


def checked_settings(
    window: Window, groups: int, proportions: Any, partials_types: Any = None
) -> dict[str, Any]:
    """The attributes that every kind of convolution node has."""
    values = (*window[1:], int(groups), *check_convolution_hints(proportions, partials_types))
    return dict(zip(_SETTINGS, values, strict=True))


@op(family=Family.CONVOLUTION)
def conv(
    t: Tensor,
    weight: Tensor,
    stride: Iterable[int] | None = UNIT_STEPS,
    padding: Iterable[int] | None = NO_PADDING,
    dilation: Iterable[int] | None = UNIT_STEPS,
    groups: int = 1,
    pad_type: PadType = "not_set",
    available_memory_proportions: Iterable[float] | None = None,
    partials_types: Iterable[str] | None = None,
    enable_conv_dithering: Iterable[int] | None = None,
) -> Result:
    """Cross-correlate `(N, C, *spatial)` with `(M, C / groups, *kernel)`, as PyTorch does but with no bias.

    There are 1 to 3 spatial axes. `padding` lists the starts and then the ends: `(top, left, bottom, right)`.
    Any `pad_type` but "not_set" replaces it. `available_memory_proportions` and `partials_types`, `["half"]` or
    `["float"]`, act as `matmul`'s do. `enable_conv_dithering` changes no value.
    """
    dtype = common_dtype((t, weight), NUMBERS)
    window = conv_window(t, weight, stride, padding, dilation, groups, pad_type)
    settings = checked_settings(window, groups, available_memory_proportions, partials_types)
    return Result(TensorSpec(conv_shape(t, weight, settings), dtype), **settings)


def conv_window(
    t: Tensor, weight: Tensor, stride: Any, padding: Any, dilation: Any, groups: int, pad_type: str
) -> Window:
    """Check the arguments of `conv`."""
    rank, groups = _check_operands(t, weight, groups)
    if t.shape[1] != weight.shape[1] * groups:
        raise ShapeError(
            f"`t` has {t.shape[1]} channels, but the weight takes {weight.shape[1]} in each of {groups} group(s)"
        )
    return Window(
        weight.shape[2:],
        _exact(stride, rank, 1, "stride"),
        _exact(padding, 2 * rank, 0, "padding"),
        _exact(dilation, rank, 1, "dilation"),
    ).auto_padded(t.shape[2:], check_choice(pad_type, PAD_TYPES, "pad_type"))


@op(family=Family.CONVOLUTION)
def conv_transpose(
    t: Tensor,
    weight: Tensor,
    stride: Iterable[int] | None = UNIT_STEPS,
    padding: Iterable[int] | None = NO_PADDING,
    dilation: Iterable[int] | None = UNIT_STEPS,
    groups: int = 1,
    pad_type: PadType = "not_set",
    output_padding: Iterable[int] | None = (),
    output_shape: Iterable[int] | None = (),
    available_memory_proportions: Iterable[float] | None = None,
    partials_types: Iterable[str] | None = None,
    enable_conv_dithering: Iterable[int] | None = None,
) -> Result:
    """The adjoint of `conv` in its input. The weight is `(C, M / groups, *kernel)`.

    `padding` crops the full result, and `output_padding` extends its end. An `output_shape` of the spatial
    axes alone replaces `padding`: the crop is split_padding, with an odd element taken from the start under
    "same_upper" and otherwise from the end. One of full rank keeps the starts of `padding` and moves the ends.
    """
    dtype = common_dtype((t, weight), NUMBERS)
    window, shape = transposed_window(
        t, weight, stride, padding, dilation, groups, pad_type, output_padding, output_shape
    )
    settings = checked_settings(window, groups, available_memory_proportions, partials_types)
    return Result(TensorSpec(shape, dtype), shape=shape, **settings)


def transposed_window(
    t: Tensor,
    weight: Tensor,
    stride: Any,
    padding: Any,
    dilation: Any,
    groups: int,
    pad_type: str,
    output_padding: Any,
    output_shape: Any,
) -> tuple[Window, Shape]:
    """Check the arguments of `conv_transpose`, and find its result's shape."""
    rank, groups = _check_operands(t, weight, groups)
    check_choice(pad_type, PAD_TYPES, "pad_type")
    if t.shape[1] != weight.shape[0]:
        raise ShapeError(f"`t` has {t.shape[1]} channels, but the weight takes {weight.shape[0]}")
    window = Window(
        weight.shape[2:],
        resized_ints(stride, rank, 1, "stride"),
        resized_ints(padding, 2 * rank, 0, "padding"),
        resized_ints(dilation, rank, 1, "dilation"),
    )
    leading, full = (t.shape[0], weight.shape[1] * groups), window.covered_sizes(t.shape[2:])
    extended = tuple(
        map(sum, zip(full, resized_ints(output_padding, rank, 0, "output_padding"), strict=True))
    )
    wanted = () if output_shape is None else as_ints(output_shape, "output_shape")
    starts, sizes = _transposed_crop(window, extended, leading, wanted, pad_type)
    if min(sizes) < 1 or 0 in t.shape[2:]:
        raise ShapeError(f"the spatial sizes must be positive, but {t.shape[2:]} would become {sizes}")
    # With these ends, which may be negative, `conv` maps the result's sizes back to the input's.
    ends = [length - start - size for length, start, size in zip(full, starts, sizes, strict=True)]
    return window._replace(padding=(*starts, *ends)), (*leading, *sizes)


def _transposed_crop(
    window: Window, extended: Shape, leading: Shape, wanted: Shape, pad_type: str
) -> tuple[Shape, Shape]:
    """How much each axis of a transposed convolution's full result loses at its start, and the size kept."""
    rank = len(extended)
    if not wanted:
        axes = zip(extended, window.starts, window.ends, strict=True)
        return window.starts, tuple(size - start - end for size, start, end in axes)
    if len(wanted) == rank + 2 and wanted[:2] == leading:
        return window.starts, wanted[2:]
    if len(wanted) != rank:
        raise ShapeError(
            f"output_shape must be {rank} spatial size(s), alone or after {leading}, not {wanted}"
        )
    if pad_type == "valid":
        raise ShapeError('an output_shape of the spatial axes sets the padding, which "valid" forbids')
    totals = tuple(size - kept for size, kept in zip(extended, wanted, strict=True))
    return split_padding(totals, odd_at_start=pad_type == "same_upper")[:rank], wanted


def window_of(kernel: Shape, settings: dict[str, Any]) -> Window:
    """The window of a node's attributes."""
    return Window(kernel, settings["stride"], settings["padding"], settings["dilation"])


def conv_shape(t: Tensor, weight: Tensor, settings: dict[str, Any]) -> Shape:
    """The shape of a convolution's result."""
    return (t.shape[0], weight.shape[0], *window_of(weight.shape[2:], settings).output_sizes(t.shape[2:]))


def _settings(arguments: dict[str, Any]) -> dict[str, Any]:
    return {name: arguments[name] for name in _SETTINGS}


@constructor(conv)
def conv_with(t: Tensor, weight: Tensor, settings: dict[str, Any]) -> Result:
    """`conv` from a node's attributes, whose padding may be negative."""
    return Result(TensorSpec(conv_shape(t, weight, settings), t.dtype), **_settings(settings))


@op(gradient_of=conv.kind)
def conv_input_grad(dy: Tensor, weight: Tensor, shape: Shape, settings: dict[str, Any]) -> Result:
    """The gradient of a convolution's input, which has `shape`."""
    return Result(TensorSpec(shape, dy.dtype), shape=shape, **_settings(settings))


@op(gradient_of=conv.kind)
def conv_weight_grad(t: Tensor, dy: Tensor, shape: Shape, settings: dict[str, Any]) -> Result:
    """The gradient of a convolution's weight, which has `shape`."""
    return Result(TensorSpec(shape, dy.dtype), shape=shape, **_settings(settings))


def patch_columns(t: Tensor, window: Window, groups: int) -> Tensor:
    """`(N, groups, channels and taps, places)`."""
    windows = unfold(pad(t, window.padded_sizes(t.shape[2:]), window.starts), window)
    rows, places = t.shape[1] // groups * math.prod(window.kernel), math.prod(windows.shape[t.rank :])
    return windows.reshape_((t.shape[0], groups, rows, places))


def _filters(weight: Tensor, groups: int) -> Tensor:
    """`(groups, filters, channels and taps)`."""
    return weight.reshape_((groups, weight.shape[0] // groups, math.prod(weight.shape[1:])))


def output_rows(dy: Tensor, groups: int) -> Tensor:
    """`(N, groups, filters, places)`."""
    return dy.reshape_((dy.shape[0], groups, dy.shape[1] // groups, math.prod(dy.shape[2:])))


def _batch_into_columns(t: Tensor) -> Tensor:
    batch, groups, rows, places = t.shape
    return t.transpose_((1, 2, 0, 3)).reshape_((groups, rows, batch * places))


@conv.expansion
def _(t: Tensor, weight: Tensor, **settings: Any) -> Tensor:
    window, groups = window_of(weight.shape[2:], settings), settings["groups"]
    product = _filters(weight, groups) @ patch_columns(t, window, groups)
    return product.reshape_(conv_shape(t, weight, settings))


@conv_input_grad.expansion
def _(dy: Tensor, weight: Tensor, shape: Shape, **settings: Any) -> Tensor:
    window, groups = window_of(weight.shape[2:], settings), settings["groups"]
    filters = _filters(weight, groups).transpose_((0, 2, 1))
    columns = ops.matmul(filters, output_rows(dy, groups), output_type=dy.dtype.compute_dtype)
    windows = columns.reshape_((*shape[:2], *window.kernel, *dy.shape[2:]))
    return unpad(fold(windows, window, window.padded_sizes(shape[2:])), shape[2:], window.starts)


@conv_weight_grad.expansion
def _(t: Tensor, dy: Tensor, shape: Shape, **settings: Any) -> Tensor:
    groups = settings["groups"]
    columns = _batch_into_columns(patch_columns(t, window_of(shape[2:], settings), groups))
    return (_batch_into_columns(output_rows(dy, groups)) @ columns.transpose_((0, 2, 1))).reshape_(shape)


@conv_transpose.expansion
def _(t: Tensor, weight: Tensor, shape: Shape, **settings: Any) -> Tensor:
    return conv_input_grad(t, weight, shape, settings)


@conv.gradient
def _(g: Tensor, t: Tensor, weight: Tensor, **settings: Any) -> Gradients:
    return {
        "t": conv_input_grad(g, weight, t.shape, settings),
        "weight": conv_weight_grad(t, g, weight.shape, settings),
    }


@conv_transpose.gradient
def _(g: Tensor, t: Tensor, weight: Tensor, **settings: Any) -> Gradients:
    return {"t": conv_with(g, weight, settings), "weight": conv_weight_grad(g, t, weight.shape, settings)}


@conv_input_grad.gradient
def _(g: Tensor, dy: Tensor, weight: Tensor, **settings: Any) -> Gradients:
    return {"dy": conv_with(g, weight, settings), "weight": conv_weight_grad(g, dy, weight.shape, settings)}


@conv_weight_grad.gradient
def _(g: Tensor, t: Tensor, dy: Tensor, **settings: Any) -> Gradients:
    return {"t": conv_input_grad(dy, g, t.shape, settings), "dy": conv_with(t, g, settings)}
