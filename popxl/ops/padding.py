"""Borders around a tensor."""

from __future__ import annotations

from typing import Any

import numpy as np

from popxl import dtypes, ops
from popxl._base.arguments import Shape, as_ints, is_listed
from popxl._ir import Tensor, TensorSpec
from popxl._ir.tensor.base import as_constant
from popxl.errors import ShapeError
from popxl.ops.checks import check_choice, check_fill
from popxl.ops.composite import scalar
from popxl.ops.define import Result, op
from popxl.ops.slices import embed
from popxl.ops.utils import widened

__all__ = ["pad"]

Widths = tuple[Shape, ...]

_MODES = ("constant", "edge", "reflect", "symmetric", "wrap")


def _checked_widths(pad_width: Any, rank: int) -> Widths:
    """A (before, after) pair per axis."""
    entries = list(pad_width) if is_listed(pad_width) else [pad_width]
    is_one_row = entries and not any(map(is_listed, entries))
    rows = [as_ints(row, "pad_width") for row in ([entries] if is_one_row else entries)]
    if len(rows) not in (1, rank) or any(len(row) not in (1, 2) or min(row) < 0 for row in rows):
        raise ValueError(
            f"pad_width must be a width, a (before, after) pair, or a pair for each of the {rank} axes, "
            f"with nothing negative, but is {pad_width!r}"
        )
    return tuple((row[0], row[-1]) for row in (rows * rank if len(rows) == 1 else rows))


def _padded_shape(t: Tensor, widths: Widths) -> Shape:
    return tuple(size + sum(pair) for size, pair in zip(t.shape, widths, strict=True))


@op(exact=True)
def pad(t: Tensor, pad_width: Any, mode: str = "constant", constant_values: float = 0) -> Result:
    """As `np.pad`: `pad_width` is one width, one `(before, after)` pair, or a pair per axis.

    `mode` is `"constant"`, which fills with the one number `constant_values`, or else `"edge"`, `"reflect"`,
    `"symmetric"` or `"wrap"`.
    """
    widths, mode = _checked_widths(pad_width, t.rank), check_choice(mode, _MODES, "mode")
    if mode != "constant" and any(any(pair) and not size for size, pair in zip(t.shape, widths, strict=True)):
        raise ShapeError(f"the mode {mode!r} has nothing to repeat on an empty axis of {t.shape}")
    fill = check_fill(constant_values, t.dtype, "constant_values")
    return Result(TensorSpec(_padded_shape(t, widths), t.dtype), pad_width=widths, mode=mode, fill=fill)


def _filled(t: Tensor, widths: Widths, fill: float) -> Tensor:
    shape = _padded_shape(t, widths)
    ranges = tuple(range(before, before + size) for size, (before, _) in zip(t.shape, widths, strict=True))
    among_zeros = embed(t, shape, ranges)
    if fill == 0:
        return among_zeros
    inside = embed(ops.broadcast_to(as_constant(True, dtypes.bool), t.shape), shape, ranges)
    return ops.where(inside, among_zeros, scalar(fill, t))


@pad.expansion
def _(t: Tensor, pad_width: Widths, mode: Any, fill: float) -> Tensor:
    if mode == "constant":
        return _filled(t, pad_width, fill)
    t = widened(t)  # so that a corner's gradient is rounded once
    for axis, pair in enumerate(pad_width):
        if any(pair):
            t = ops.gather(t, as_constant(np.pad(np.arange(t.shape[axis]), pair, mode), dtypes.int64), axis)
    return t
