"""Ops that copy, cast or rearrange elements at positions known when the model is imported."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch

from popxl import dtypes, ops
from popxl.importers.axes import moved, permuted, reshaped
from popxl.importers.torch.converters.registry import (
    Call,
    Unsupported,
    as_tensor,
    at_least_1d,
    broadcast,
    converts,
    positions_of,
)
from popxl.tensor import Tensor

converts("alias clone contiguous lift_fresh lift_fresh_copy _to_copy to type_as prims::convert_element_type")(
    lambda c, t, *_: t
)
converts("detach")(lambda c, t: ops.detach(t))
converts("view.default _unsafe_view reshape view_as reshape_as flatten unflatten squeeze unsqueeze")(
    lambda c, t, *_: reshaped(t, c.shape)
)
converts("expand expand_as broadcast_to")(lambda c, t, *_: broadcast(t, c.shape))
converts("copy fill")(lambda c, t, source, *_: broadcast(as_tensor(source, c.dtype), c.shape))
converts("permute")(lambda c, t, order: permuted(t, order))
converts("t numpy_T")(lambda c, t: permuted(t, range(t.rank)[::-1]))
converts("repeat")(lambda c, t, repeats: ops.tile(t, repeats))
converts("tril")(lambda c, t, diagonal: ops.tril(t, diagonal))
converts("triu")(lambda c, t, diagonal: ops.triu(t, diagonal))
converts("stack")(lambda c, ts, dim: ops.stack([as_tensor(t, c.dtype) for t in ts], dim))
converts("slice.Tensor")(lambda c, t, dim, start, end, step: ops.slice(t, [start], [end], [step], [dim]))


@converts("view.dtype")
def _bitcast(c: Call, t: Tensor, _: Any) -> Tensor:
    if t.dtype.itemsize != c.dtype.itemsize:
        raise Unsupported("the two dtypes differ in size")
    return ops.bitcast(t, c.dtype)


@converts("transpose.int")
def _transpose(c: Call, t: Tensor, first: int, second: int) -> Tensor:
    order = list(range(t.rank))
    if order:
        order[first], order[second] = order[second], order[first]
    return permuted(t, order)


@converts("select.int")
def _select(c: Call, t: Tensor, dim: int, index: int | Tensor) -> Tensor:
    if isinstance(index, Tensor):
        return ops.gather(t, positions_of(index, t.shape[dim]), dim, zero_OOR=True)
    start = index % t.shape[dim]
    return reshaped(ops.slice(t, start, start + 1, axis=dim), c.shape)


@converts("flip")
def _flip(c: Call, t: Tensor, dims: Sequence[int]) -> Tensor:
    return ops.slice(t, step=[-1] * len(dims), axis=dims) if dims and t.rank else t


@converts("cat")
def _cat(c: Call, ts: Sequence[Tensor], dim: int) -> Tensor:
    return ops.concat([as_tensor(t, c.dtype) for t in ts if t.nelms], dim)


converts("split_with_sizes")(lambda c, t, sizes, dim: ops.split(t, sizes, dim))


@converts("split.Tensor")
def _split(c: Call, t: Tensor, size: int, dim: int) -> Sequence[Tensor]:
    length = t.shape[dim]
    return ops.split(t, [min(size, length - start) for start in range(0, length, size)], dim)


@converts("unbind.int")
def _unbind(c: Call, t: Tensor, dim: int) -> list[Tensor]:
    return [reshaped(part, c.shape) for part in ops.split(t, t.shape[dim], dim)]


@converts("repeat_interleave.self_int")
def _repeat_interleave(c: Call, t: Tensor, repeats: int, dim: int | None, _: Any) -> Tensor:
    return ops.repeat_interleave(ops.flatten(t) if dim is None else t, repeats, dim or 0)


@converts("slice_scatter")
def _slice_scatter(
    c: Call, t: Tensor, source: Tensor, dim: int, start: int | None, end: int | None, step: int
) -> Tensor:
    length = t.shape[dim]
    span, source = range(length)[start:end:step], as_tensor(source, t.dtype)
    if step == 1:
        before, _, after = ops.split(t, [span.start, len(span), length - span.start - len(span)], dim)
        return _cat(c, [before, source, after], dim)
    positions = list(range(length))
    positions[start:end:step] = range(length, length + len(span))
    return ops.gather(ops.concat([t, source], dim), as_tensor(positions, dtypes.int32), dim)


@converts("select_scatter")
def _select_scatter(c: Call, t: Tensor, source: Tensor, dim: int, index: int) -> Tensor:
    start = index % t.shape[dim]
    return _slice_scatter(c, t, ops.unsqueeze(source, dim), dim, start, start + 1, 1)


@converts("pad")
def _pad(c: Call, t: Tensor, widths: Sequence[int], mode: str, value: float | None = None) -> Tensor:
    """The widths start from the last axis, and a negative one crops."""
    pairs = [(0, 0)] * (t.rank - len(widths) // 2) + list(zip(widths[::2], widths[1::2], strict=True))[::-1]
    our_mode = {"replicate": "edge", "circular": "wrap"}.get(mode, mode)
    growth = [(max(before, 0), max(after, 0)) for before, after in pairs]
    if min(widths, default=0) >= 0:
        return ops.pad(t, growth, our_mode, value or 0)
    if mode == "circular":
        raise Unsupported("circular padding cannot crop")
    starts = [max(-before, 0) for before, _ in pairs]
    stops = [start + size for start, size in zip(starts, c.shape, strict=True)]
    return ops.slice(ops.pad(t, growth, our_mode, value or 0), starts, stops)


converts("constant_pad_nd")(lambda c, t, widths, value: _pad(c, t, widths, "constant", value))


@converts("unfold")
def _unfold(c: Call, t: Tensor, dim: int, size: int, step: int) -> Tensor:
    t = at_least_1d(t)
    positions = torch.arange(t.shape[dim]).unfold(0, size, step).numpy()
    windows = ops.gather(t, as_tensor(positions, dtypes.int32), dim)
    return reshaped(moved(windows, dim % t.rank + 1, -1), c.shape)


@converts("diagonal.default diagonal_scatter")
def _rearranged(c: Call, *arguments: Any) -> Tensor:
    """Find where each element comes from by running the op on the elements' positions."""
    tensors = [t for t in arguments if isinstance(t, Tensor)]
    starts = itertools.accumulate((t.nelms for t in tensors), initial=0)
    numbered = [
        torch.arange(t.nelms).view(t.shape) + start for t, start in zip(tensors, starts, strict=False)
    ]
    positions = c.op(*numbered, *arguments[len(tensors) :]).numpy()
    elements = ops.concat([ops.flatten(as_tensor(t, c.dtype)) for t in tensors])
    return ops.gather(elements, as_tensor(positions, dtypes.int32))


@converts("as_strided_scatter", values_only=True)
def _as_strided_scatter(c: Call, *arguments: Any) -> Tensor:
    if not c.examples[0].is_contiguous() or c.examples[0].storage_offset():
        raise Unsupported("its operand is a view of part of a tensor, or is not contiguous")
    return _rearranged(c, *arguments)


@converts("as_strided as_strided_copy")
def _as_strided(
    c: Call, t: Tensor, sizes: Sequence[int], strides: Sequence[int], offset: int | None
) -> Tensor:
    example = c.examples[0]
    if not example.is_contiguous():
        raise Unsupported("its operand is not contiguous")
    first = 0 if offset is None else offset - example.storage_offset()
    last = first + sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True))
    if first < 0 or last >= math.prod(t.shape):
        raise Unsupported("it reaches outside its operand")
    return _rearranged(c, t, sizes, strides, first)
