"""The rotary position embedding."""

from __future__ import annotations

from popxl import ops
from popxl._ir import Tensor
from popxl.dtype_sets import FLOATS
from popxl.errors import ShapeError
from popxl.ops.checks import broadcast_shapes, check_dtype, common_dtype
from popxl.ops.composite import in_float32
from popxl.ops.define import Result, op
from popxl.ops.utils import cast_if_needed

__all__ = ["rotary_embedding"]


@op()
def rotary_embedding(t: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False) -> Result:
    """Rotate pairs of features, on the last axis, by the angles whose cosines and sines are given.

    `cos` and `sin` have n entries on their last axis, and broadcast to `t` on the others. Feature `i` pairs with
    `i + n`, or `2i` with `2i + 1` if `interleaved`. Features beyond the first 2n pass through. The tables may
    have another float dtype than `t`.
    """
    check_dtype(t, FLOATS)
    common_dtype((cos, sin), FLOATS)
    if cos.shape != sin.shape:
        raise ShapeError(f"cos and sin must share a shape, but {cos.shape} != {sin.shape}")
    has_room = t.rank and cos.rank and 2 * cos.shape[-1] <= t.shape[-1]
    if not has_room or broadcast_shapes(t.shape[:-1], cos.shape[:-1]) != t.shape[:-1]:
        raise ShapeError(f"angles of shape {cos.shape}, one per pair of features, do not fit {t.shape}")
    return Result(t.spec, interleaved=bool(interleaved))


@rotary_embedding.expansion
@in_float32
def _(t: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    pairs, leading = cos.shape[-1], t.shape[:-1]
    cos, sin = cast_if_needed(cos, t.dtype), cast_if_needed(sin, t.dtype)
    turning, rest = ops.split(t, [2 * pairs, t.shape[-1] - 2 * pairs], -1)
    axis, grouped = (-1, (pairs, 2)) if interleaved else (-2, (2, pairs))
    x, y = (
        part.reshape_((*leading, pairs)) for part in ops.split(turning.reshape_(leading + grouped), 2, axis)
    )
    turned = ops.stack([x * cos - y * sin, y * cos + x * sin], axis).reshape_(turning.shape)
    return ops.concat_([turned, rest], -1) if rest.shape[-1] else turned
