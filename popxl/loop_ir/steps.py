"""A kernel's instructions as steps over whole views, in which form they are fused."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from popxl import dtypes, ops
from popxl._base.arguments import Shape
from popxl._ir import Buffer, OpKind, View
from popxl.compiler import CompilationOptions, Function, Instruction
from popxl.compiler.inline import instantiate
from popxl.compiler.passes import simplify
from popxl.compiler.program import COPY, READ, WRITE
from popxl.ops.arithmetic import greatest, least
from popxl.ops.call import CALL
from popxl.ops.indexing import iota, take_or_zero, with_axis, with_size
from popxl.ops.linear_algebra import matrix_shapes
from popxl.ops.reductions import reduced_shape
from popxl.ops.transfers import call_host


class Operation(NamedTuple):
    """An elementwise op on values."""

    kind: OpKind
    arguments: tuple[Value, ...]
    dtype: dtypes.dtype
    attributes: Mapping[str, Any] = {}


class Lookup(NamedTuple):
    """The element that is `position` times `stride` after that of `first`, or zero unless `position < limit`."""

    first: View
    stride: int
    limit: int
    position: Value

    @property
    def dtype(self) -> dtypes.dtype:
        """The table's."""
        return self.first.dtype


# All the views in a value have the shape of its step.
Value = View | Operation | Lookup


class Map(NamedTuple):
    """`target = value`."""

    target: View
    value: Value


class Fold(NamedTuple):
    """Combines a value over the axes of `shape` on which the target has size 1."""

    target: View
    value: Value
    shape: Shape
    combine: OpKind


class Whole(NamedTuple):
    """An instruction that is not fused, with the steps of each of its callees."""

    instruction: Instruction
    bodies: tuple[list[Step], ...] = ()


class Nest(NamedTuple):
    """Maps of one shape that share their loops."""

    maps: list[Map]


Step = Map | Fold | Whole | Nest

_COMBINES = {
    ops.sum.kind: ops.add.kind,
    ops.prod.kind: ops.mul.kind,
    ops.max.kind: greatest.kind,
    ops.min.kind: least.kind,
}


def parts_of(value: Value) -> list[Value]:
    """A value and all those within it."""
    parts = [value]
    for part in parts:
        if not isinstance(part, View):
            parts += part.arguments if isinstance(part, Operation) else [part.position]
    return parts


def views_in(value: Value) -> list[View]:
    """The views that a loop over a value walks."""
    return [p.first if isinstance(p, Lookup) else p for p in parts_of(value) if not isinstance(p, Operation)]


def moved(value: Value, move: Callable[[View], View | None]) -> Value | None:
    """The value on other views, or None if one of them cannot move."""
    if isinstance(value, View):
        return move(value)
    if isinstance(value, Lookup):
        first, position = move(value.first), moved(value.position, move)
        return first and position and value._replace(first=first, position=position)
    arguments = [moved(argument, move) for argument in value.arguments]
    return value._replace(arguments=tuple(filter(None, arguments))) if all(arguments) else None


def accesses(step: Step) -> Iterator[tuple[View, str]]:
    """Each view that a step uses, with its mode. A Lookup's has one more axis, for all that it may reach."""
    if isinstance(step, Whole):
        yield from zip(step.instruction.operands, step.instruction.modes, strict=True)
    elif isinstance(step, Nest):
        for member in step.maps:
            yield from accesses(member)
    else:
        for part in parts_of(step.value):
            if isinstance(part, Lookup):
                buffer, offset, shape, strides = part.first
                yield View(buffer, offset, (*shape, part.limit), (*strides, part.stride)), READ
            elif isinstance(part, View):
                yield part, READ
        yield step.target, WRITE


def _on_arguments(function: Function, site: Instruction, arguments: Iterable[View]) -> list[Instruction]:
    given = dict(zip(function.parameters, arguments, strict=True))
    return instantiate(function, given, site, lambda inner: inner.origin)


def steps_of(
    function: Function, site: Instruction, arguments: Iterable[View], options: CompilationOptions
) -> list[Step]:
    """The steps that a function takes on some arguments, with its calls inlined."""
    flat, pending = [], list(reversed(function.body))
    while pending:
        instruction = pending.pop()
        if instruction.kind is CALL:
            pending += reversed(_on_arguments(instruction.callees[0], instruction, instruction.operands))
        elif instruction.kind is call_host.kind:  # only its condition matters here
            when = tuple(view for name, view in instruction.named.items() if name == "when")
            flat.append(
                instruction._replace(operands=when, modes=READ * len(when), names=("when",) * len(when))
            )
        else:
            flat.append(instruction)
    body = _on_arguments(
        Function(function.name, function.parameters, simplify(flat, options)), site, arguments
    )
    return [step for instruction in body if (step := _step(instruction, options))]


def _step(instruction: Instruction, options: CompilationOptions) -> Step | None:
    kind, operands, attributes = instruction.kind, instruction.operands, instruction.attributes
    if instruction.callees or kind is call_host.kind:
        bodies = (steps_of(callee, instruction, given, options) for callee, given in instruction.calls())
        return Whole(instruction, tuple(bodies))
    if not all(view.size for view in instruction.written):
        return None
    target = operands[-1]
    if kind is COPY:
        return Map(target, operands[0])
    if kind is iota.kind:
        return Map(target, Buffer(target.dtype, target.shape, "positions").whole())
    if kind.elementwise:
        return Map(target, Operation(kind, operands[:-1], target.dtype, attributes))
    if kind in (ops.take_along_axis.kind, take_or_zero.kind):
        (table, indices, _), axis = operands, attributes["axis"]
        first = table._replace(
            shape=with_size(table.shape, axis, 1), strides=with_size(table.strides, axis, 0)
        )
        reach = table.strides[axis], table.shape[axis]
        return Map(target, Lookup(first.broadcast(target.shape), *reach, indices.broadcast(target.shape)))
    if kind in _COMBINES:
        shape = operands[0].shape
        kept = reduced_shape(shape, attributes["axis"], keepdims=True)
        if kept == shape and kind is not ops.sum.kind:  # which would make -0 a 0
            return Map(target.reshape(kept), operands[0])
        return Fold(target.reshape(kept), operands[0], shape, _COMBINES[kind])
    return _product(*operands) if kind is ops.matmul.kind else Whole(instruction)


def _product(lhs: View, rhs: View, target: View) -> Fold:
    """A matmul as a sum over the middle axis of `(*batch, rows, depth, columns)`."""
    left, right, result = matrix_shapes(lhs.shape, rhs.shape)
    shape, dtype = with_axis(result, -1, left[-1]), target.dtype.compute_dtype
    factors = lhs.reshape((*left, 1)), rhs.reshape(with_axis(right, -2))
    widened = (Operation(ops.cast.kind, (factor.broadcast(shape),), dtype) for factor in factors)
    terms = Operation(ops.mul.kind, tuple(widened), dtype)
    return Fold(target.reshape(with_axis(result, -1)), terms, shape, ops.add.kind)
