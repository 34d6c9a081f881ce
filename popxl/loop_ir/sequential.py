"""The loops of the primitives that walk one axis in order: arg-reductions, scans, sorts and scatters."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from contextlib import AbstractContextManager

from popxl import dtypes, ops
from popxl._ir import OpKind, View
from popxl.compiler import Instruction
from popxl.loop_ir.builder import Builder, apply, cast, guard, holds, is_inside, loop_axes
from popxl.loop_ir.nodes import Expression, Index, Load, Position, Scalar, While
from popxl.ops.arithmetic import greatest, least
from popxl.ops.indexing import put_along_axis_, with_size

_COMBINES = {"sum": ops.add.kind, "max": greatest.kind, "min": least.kind}
_AND, _OR, _NOT = ops.logical_and.kind, ops.logical_or.kind, ops.logical_not.kind


def _lines(b: Builder, axis: int, *views: View) -> AbstractContextManager[dict[int, Index]]:
    """The loops over all axes but one."""
    shape = views[0].shape
    return b.loops(loop_axes(shape, [other for other in range(len(shape)) if other != axis], views))


def _or_first_nan(is_ahead: Expression, value: Scalar, other: Scalar) -> Expression:
    """A comparison in which a NaN is also ahead of any number."""
    if not value.dtype.is_floating_point:
        return is_ahead
    is_only_nan = holds(_AND, holds(ops.isnan.kind, value), holds(_NOT, holds(ops.isnan.kind, other)))
    return holds(_OR, is_ahead, is_only_nan)


def _arg_reduce(b: Builder, instruction: Instruction) -> None:
    (x, y), axis = instruction.operands, instruction.attributes["dim"]
    y, dtype = y.reshape(with_size(x.shape, axis, 1)), x.dtype.compute_dtype
    with _lines(b, axis, x, y) as point:
        best, place = b.variable("best", dtype, b.value(x, point)), b.variable("place", y.dtype, 0)
        with b.loop(x.shape[axis]) as i:
            value = b.let("value", cast(b.value(x, {**point, axis: i}), dtype))
            pair = (value, best) if instruction.kind is ops.argmax.kind else (best, value)
            with b.when(_or_first_nan(holds(ops.greater.kind, *pair), value, best)):
                b.assign(best, value)
                b.assign(place, Position(i, y.dtype))
        b.assign(b.element(y, point), place)


def _scan(b: Builder, instruction: Instruction) -> None:
    (x, y), axis = instruction.operands, instruction.attributes["dim"]
    with _lines(b, axis, y, x) as point:
        total = b.variable("total", b.widest if x.dtype.is_floating_point else x.dtype, 0)
        with b.loop(x.shape[axis]) as i:
            term = cast(b.value(x, {**point, axis: i}), total.dtype)
            b.assign(total, apply(_OR if x.dtype is dtypes.bool else ops.add.kind, total, term))
            b.assign(b.element(y, {**point, axis: i}), cast(total, y.dtype.compute_dtype))


def _argsort(b: Builder, instruction: Instruction) -> None:
    """A stable merge sort of the positions, which doubles the width of its sorted runs in each pass."""
    (x, y), axis, integer = instruction.operands, instruction.attributes["axis"], dtypes.uint32
    count = x.shape[axis]
    order, merged = (b.array(name, integer, count) for name in ("order", "merged"))
    left, middle, right, end = (b.variable(name, integer) for name in ("left", "middle", "right", "end"))
    with _lines(b, axis, x, y) as point:
        with b.loop(count, independent=True) as i:
            b.assign(Load(order, i), Position(i, integer))
        width = b.variable("width", integer, 1)
        b.add(passes := While(holds(ops.greater.kind, count, width), []))
        with b.inside(passes.body):
            b.assign(end, 0)
            with b.loop(count) as i:
                with b.when(holds(ops.equal.kind, Position(i, integer), end)):
                    b.assign(left, end)
                    b.assign(middle, apply(least.kind, apply(ops.add.kind, left, width), count))
                    b.assign(right, middle)
                    b.assign(end, apply(least.kind, apply(ops.add.kind, middle, width), count))
                heads = [b.let("head", Load(order, guard(side, count))) for side in (left, right)]
                keys = (b.value(x, {**point, axis: guard(head, count)}) for head in heads)
                pair = [b.let("key", cast(key, x.dtype.compute_dtype)) for key in keys]
                pair = pair[::-1] if instruction.attributes["descending"] else pair
                is_first = _or_first_nan(holds(ops.greater.kind, *pair), *pair)
                is_due = holds(_AND, holds(ops.greater.kind, end, right), is_first)
                takes_right = b.let("right", holds(_OR, holds(ops.equal.kind, left, middle), is_due))
                b.assign(Load(merged, i), apply(ops.where.kind, takes_right, heads[1], heads[0]))
                b.assign(right, apply(ops.add.kind, right, cast(takes_right, integer)))
                b.assign(left, apply(ops.add.kind, left, cast(holds(_NOT, takes_right), integer)))
            with b.loop(count, independent=True) as i:
                b.assign(Load(order, i), Load(merged, i))
            b.assign(width, apply(ops.add.kind, width, width))
        with b.loop(y.shape[axis], independent=True) as i:
            b.assign(b.element(y, {**point, axis: i}), Load(order, i))


def _scatter(b: Builder, instruction: Instruction) -> None:
    """The axes along which a position stays the same are innermost, so that rows move whole."""
    (y, indices, values), axis = instruction.operands, instruction.attributes["axis"]
    if not values.size:
        return
    indices, shape, count = indices.broadcast(values.shape), values.shape, y.shape[axis]
    others = [other for other in range(len(shape)) if other != axis]
    outer, inner = (
        loop_axes(
            shape, [other for other in others if bool(indices.strides[other]) is moves], [y, values, indices]
        )
        for moves in (True, False)
    )
    with contextlib.ExitStack() as stack:
        point, i = stack.enter_context(b.loops(outer)), stack.enter_context(b.loop(shape[axis]))
        position = b.let("position", b.value(indices, {**point, axis: i}))
        stack.enter_context(b.when(is_inside(position, count)))
        point |= stack.enter_context(b.loops(inner, independent=True))
        target, value = (
            b.element(y, {**point, axis: guard(position, count)}),
            b.value(values, {**point, axis: i}),
        )
        combine = _COMBINES.get(instruction.attributes["combine"])
        b.assign(target, apply(combine, target, value) if combine else value)


SEQUENTIAL: dict[OpKind, Callable[[Builder, Instruction], None]] = {
    ops.argmax.kind: _arg_reduce,
    ops.argmin.kind: _arg_reduce,
    ops.cumsum.kind: _scan,
    ops.argsort.kind: _argsort,
    put_along_axis_.kind: _scatter,
}
