"""Operators whose shapes are decided at run time, and those that rearrange the `Padded` tensors that result."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

import popxl
from popxl import Tensor, ops
from popxl.extending import check_indices
from popxl.importers.onnx.adapters import Call, adapts
from popxl.importers.onnx.affine import Affine, Bounds, Symbol, bounds_of, elements_of
from popxl.importers.onnx.padded import Padded, aligned, checked_zero, pinned, true_places
from popxl.importers.onnx.registry import standard
from popxl.importers.onnx.values import Value, along, cast, ints, picked, sliced
from popxl.ops.checks import check_axis
from popxl.ops.composite import scalar

_LONGEST = 1 << 27


def _elements(call: Call, x: Value) -> list[Any]:
    return list(elements_of(call.node.conversion, x).flat)


def _element(call: Call, x: Value, index: int) -> Tensor:
    """One of a vector's elements, as an int32 scalar. A longer one saturates."""
    known, most = _elements(call, x)[index], 2**30
    if not isinstance(known, Affine):
        return popxl.constant(max(-most, min(known, most)), popxl.int32)
    (symbol, factor), *others = known.terms.items()
    if symbol.measured and (factor, known.constant, others) == (1, 0, []):
        return symbol.measured.length
    return cast(ops.clip(picked(x.flatten(), 0, index), -most, most), popxl.int32)


def _greatest(call: Call, shape: Value) -> tuple[list[int], int | None] | None:
    """The greatest sizes of a shape, and which depends on data. None if several do, or one has no limit."""
    sizes = _elements(call, shape)
    varying = [axis for axis, size in enumerate(sizes) if isinstance(size, Affine)]
    limits = [bounds_of(size).high for size in sizes]
    if len(varying) > 1 or max(limits, default=0) > _LONGEST:
        return None
    return [int(limit) for limit in limits], next(iter(varying), None)


def _origin(call: Call, shape: Value) -> Any:
    """The node that is behind a shape's varying size."""
    symbols = (s for size in _elements(call, shape) if isinstance(size, Affine) for s in size.terms)
    return next((s.measured.origin for s in symbols if s.measured), call.origin)


@adapts("NonZero")
def _non_zero(call: Call, x: Value) -> Value:
    t = x.filled(0) if isinstance(x, Padded) else x
    if not t.rank:
        return None
    if not t.nelms:
        return np.zeros((t.rank, 0), np.int64)
    places, count = true_places(cast(t, popxl.bool).flatten())
    strides = [math.prod(t.shape[axis + 1 :]) for axis in range(t.rank)]
    steps, sizes = (scalar(np.reshape(each, (-1, 1)), places) for each in (strides, t.shape))
    return Padded(ops.cast(ops.floor_divide(places, steps) % sizes, popxl.int64), 1, count, call.origin)


@adapts("Compress")
def _compress(call: Call, x: Value, condition: Value) -> Value:
    if isinstance(x, Padded) or isinstance(condition, Padded):
        return None
    t = call.node.tensor(x).flatten() if call["axis"] is None else call.node.tensor(x)
    axis = check_axis(call["axis"] or 0, t.rank)
    places, count = true_places(sliced(condition, 0, 0, t.shape[axis]))
    return Padded(ops.gather(t, places, axis, zero_OOR=True), axis, count, call.origin)


@adapts("Shape Size")
def _shape(call: Call, x: Padded) -> Value:
    sizes = np.array(x.shape, object)
    sizes[x.axis] = Affine({Symbol(Bounds(0, x.bound), x): 1})
    length = ops.cast(x.length, popxl.int64)
    if call.node.proto.op_type == "Size":
        y = length * math.prod(np.delete(x.shape, x.axis).tolist())
        call.node.conversion.elements[y] = np.array(math.prod(sizes), object)
        return y
    is_varying, chosen = np.arange(len(sizes)) == x.axis, slice(call["start"], call["end"])
    if not is_varying[chosen].any():
        return sizes[chosen].astype(np.int64)
    y = ops.where(popxl.constant(is_varying[chosen]), length, scalar(np.array(x.shape[chosen]), length))
    call.node.conversion.elements[y] = sizes[chosen]
    return y


@adapts("ConstantOfShape")
def _constant_of_shape(call: Call, shape: Value) -> Value:
    if isinstance(shape, Padded) or (found := _greatest(call, shape)) is None:
        return None
    (y,), axis = call.run(np.array(found[0])), found[1]
    return y if axis is None else Padded(y, axis, _element(call, shape, axis), _origin(call, shape))


@adapts("Expand")
def _expand(call: Call, x: Value, shape: Value) -> Value:
    if isinstance(shape, Padded) or (found := _greatest(call, shape)) is None:
        return None
    sizes, varying = found
    rank = max(len(x.shape), len(sizes))
    wanted: Any = np.broadcast_to(np.False_, sizes)  # stands for the shape, as an operand would
    if varying is not None:
        wanted = Padded(
            call.node.tensor(wanted), varying, _element(call, shape, varying), _origin(call, shape)
        )
    elif not isinstance(x, Padded):
        return call.run(x, np.array(sizes, np.int64))[0]
    if (pair := broadcast(call, [x, wanted])) is None:
        return None
    (x, wanted), like = pair
    (y,) = call.run(x, np.array(wanted.shape, np.int64), fill=None)
    return y if like is None else like.holding(y, like.axis + rank - len(like.shape))


def broadcast(call: Call, operands: Sequence[Value]) -> tuple[list[Value], Padded | None] | None:
    """As `aligned`, for operands that broadcast. None if they are padded along different axes."""
    axis, *others = {x.axis - len(x.shape) for x in operands if isinstance(x, Padded)}
    spans = [
        isinstance(x, Padded) or (x is not None and len(x.shape) >= -axis and x.shape[axis] != 1)
        for x in operands
    ]
    return None if others else aligned(call.node, operands, [axis if each else None for each in spans])


@adapts("Range")
def _range(call: Call, start: Value, limit: Value, delta: Value) -> Value:
    if not isinstance(delta, np.ndarray) or not delta.item() or Padded in (type(start), type(limit)):
        return None
    (first,), (last,), step = _elements(call, start), _elements(call, limit), delta.item()
    span = last - first
    most = bounds_of(span)[step > 0] / step
    if most > _LONGEST:
        return None
    dtype = call.node.conversion.dtype(delta.dtype)
    origin, end = (cast(call.node.tensor(each), dtype).reshape(()) for each in (start, limit))
    y = origin + scalar(np.arange(max(math.ceil(most), 0)) * step, origin)
    if not isinstance(span, Affine):
        return y
    is_inside = (ops.less if step > 0 else ops.greater)(y, end)
    return Padded(y, 0, ops.sum(ops.cast(is_inside, popxl.int32)), _origin(call, limit))


def _window(call: Call, x: Tensor, axis: int, start: Tensor, span: int, step: int) -> Tensor:
    """`x[start : start + span : step]`. A run stops if the axis would cut it short."""
    offsets, size = np.arange(0, span, step, dtype=np.int32), x.shape[axis]
    # An end that is not negative counts from the front, even if the start does not.
    first = ops.where(ops.less(start, scalar(-span, start)), start + size, start)
    advice = f"{call.node.title[0].upper()}{call.node.title[1:]} must take {len(offsets)} elements, to keep its shape"
    first = check_indices(first, size - int(offsets[-1]), what="a start", advice=advice)
    return ops.gather(x, first + popxl.constant(offsets), axis, zero_OOR=True)


@adapts("Slice")
def _slice(call: Call, x: Value, *_: Value) -> Value:
    starts, ends, axes, steps = (call[name] for name in ("starts", "ends", "axes", "steps"))
    if any(isinstance(each, Tensor | Padded) for each in (axes, steps)) or Padded in (
        type(starts),
        type(ends),
    ):
        return None
    firsts, lasts = _elements(call, starts), _elements(call, ends)
    chosen = range(len(firsts)) if axes is None else ints(axes)
    strides = [1] * len(firsts) if steps is None else ints(steps)
    like, t = (x, x.data) if isinstance(x, Padded) else (None, call.node.tensor(x))
    for index, (axis, first, last, step) in enumerate(zip(chosen, firsts, lasts, strides, strict=True)):
        axis = check_axis(axis, t.rank)
        size, span, varies = t.shape[axis], last - first, like is not None and like.axis == axis
        if not varies and not isinstance(first, Affine) and not isinstance(last, Affine):
            t = standard("Slice", call.node, t, *np.array([[first], [last], [axis], [step]]))
        elif step < 1:
            return None
        elif not varies and not isinstance(span, Affine) and 0 < span <= size:
            t = _window(call, t, axis, _element(call, starts, index), span, step)
        elif varies or like is None:
            whole = scalar(size, ops.arange(1)) if like is None else like.length
            low, high = (_clamped(_element(call, each, index), whole) for each in (starts, ends))
            count = ops.floor_divide(ops.maximum(high, low) - low + (step - 1), scalar(step, low))
            if isinstance(first, Affine) or first < 0:
                t = ops.gather(t, low + ops.arange(-(-size // step)) * step, axis, zero_OOR=True)
            else:
                reach = bounds_of(last)
                t = sliced(
                    t, axis, min(first, size), int(min(reach.high, size)) if reach.low >= 0 else size, step
                )
            like = Padded(t, axis, count, like.origin if like else _origin(call, ends))
        else:
            return None
    return t if like is None else like.holding(t)


def _clamped(place: Tensor, length: Tensor) -> Tensor:
    zero = scalar(0, place)
    return ops.minimum(ops.maximum(ops.where(ops.less(place, zero), place + length, place), zero), length)


def _flat(x: Padded) -> Padded:
    """The elements as a vector, with all the padding at its end."""
    rows, inner = math.prod(x.shape[: x.axis]), math.prod(x.shape[x.axis + 1 :])
    t, run = x.data.flatten(), x.length if inner == 1 else x.length * inner
    if rows == 1:
        return Padded(t, 0, run, x.origin)
    at = ops.arange(t.nelms)
    at = at + ops.floor_divide(at, ops.maximum(run, scalar(1, run))) * (x.bound * inner - run)
    return Padded(ops.gather(t, at, 0, zero_OOR=True), 0, run * rows, x.origin)


@adapts("Reshape")
def _reshape(call: Call, x: Value, shape: Value) -> Value:
    if isinstance(shape, Padded) or _greatest(call, shape) is None:
        return None
    sizes = _elements(call, shape)
    stated = next(
        (_element(call, shape, i) for i, size in enumerate(sizes) if isinstance(size, Affine)), None
    )
    for axis, size in enumerate(sizes):
        if size == 0 and not call["allowzero"]:
            sizes[axis] = x.shape[axis]
            if isinstance(x, Padded) and axis == x.axis:
                if stated is not None:
                    return None
                sizes[axis], stated = Affine({Symbol(): 1}), x.length
    if is_fixed := not isinstance(x, Padded):
        t = call.node.tensor(x).flatten()
        x = Padded(t, 0, popxl.constant(t.nelms, popxl.int32), call.origin)
    free = [axis for axis, size in enumerate(sizes) if isinstance(size, Affine) or size == -1]
    if len(free) == 2 and not is_fixed:  # as in `y.reshape(len(y), -1)`, which keeps the length
        rest = free.pop(sizes[free[0]] != -1)
        known = math.prod(size for axis, size in enumerate(sizes) if axis not in (*free, rest))
        sizes[rest] = math.prod(np.delete(x.shape, x.axis).tolist()) // known
    if len(free) > 1:
        return None
    flat = _flat(x)
    if not free:
        return pinned(call.node, flat, math.prod(sizes)).reshape(sizes)
    (axis,) = free
    rows, inner = math.prod(sizes[:axis]), math.prod(sizes[axis + 1 :])
    sizes[axis] = bound = flat.bound // (rows * inner)
    length = ops.floor_divide(flat.length, scalar(rows * inner, flat.length)) if stated is None else stated
    if rows * inner * x.bound == flat.bound and (stated is None or stated is x.length):
        length = x.length
    else:
        length = length + checked_zero(call.node, length * (rows * inner) - flat.length)
    if rows == 1:
        t = sliced(flat.data, 0, 0, bound * inner)
    else:
        at = along(ops.arange(rows), 0, 2) * (length * inner) + ops.arange(bound * inner)
        t = ops.gather(flat.data, at, 0, zero_OOR=True)
    y = Padded(t.reshape(sizes), axis, length, x.origin)
    return pinned(call.node, y, bound) if is_fixed else y


@adapts("Flatten")
def _flatten(call: Call, x: Padded) -> Value:
    axis = call["axis"] + len(x.shape) * (call["axis"] < 0)
    sizes = [math.prod(x.shape[:axis]), -1] if axis <= x.axis else [-1, math.prod(x.shape[axis:])]
    return _reshape(call, x, np.array(sizes))


@adapts("Transpose")
def _transpose(call: Call, x: Padded) -> Value:
    order = list(call["perm"] or reversed(range(len(x.shape))))
    return x.holding(call.run(fill=None)[0], order.index(x.axis))


@adapts("Squeeze Unsqueeze")
def _squeeze(call: Call, x: Value, *_: Value) -> Value:
    if call["axes"] is None or isinstance(call["axes"], Tensor | Padded):
        return None
    (y,) = call.run(fill=None)
    axes = {axis % max(y.rank, len(x.shape)) for axis in ints(call["axes"])}
    if y.rank > len(x.shape):
        return x.holding(y, [axis for axis in range(y.rank) if axis not in axes][x.axis])
    return None if x.axis in axes else x.holding(y, x.axis - sum(axis < x.axis for axis in axes))


@adapts("Concat")
def _concat(call: Call, *parts: Value) -> Value:
    axis, *others = {x.axis for x in parts if isinstance(x, Padded)}
    if others or axis == check_axis(call["axis"], len(parts[0].shape)):
        return None
    operands, like = aligned(call.node, parts, [axis] * len(parts))
    (y,) = call.run(*operands, fill=None)
    return like.holding(y) if like else y


@adapts("Split")
def _split(call: Call, x: Value, *_: Value) -> Value:
    if isinstance(call["split"], Tensor | Padded) or x.axis == check_axis(call["axis"], len(x.shape)):
        return None
    return tuple(map(x.holding, call.run(fill=None)))
