"""Computes once what would be the same all along an axis, as with a mask that is expanded over a batch."""

from __future__ import annotations

from popxl import ops
from popxl._ir import Buffer, View
from popxl.backends.cpu.dataflow import Dataflow
from popxl.backends.cpu.map_steps import STEPS
from popxl.compiler import Instruction
from popxl.compiler.emitter import temporary
from popxl.compiler.passes.copies import rebased

_EXTREMES = (ops.max.kind, ops.min.kind)


def _repeated_axes(instruction: Instruction) -> list[int]:
    """The axes of the result along which no input varies."""
    *inputs, result = instruction.operands
    if instruction.kind not in STEPS and instruction.kind not in _EXTREMES:
        return []
    if any(0 not in view.strides or len(view.shape) != len(result.shape) for view in inputs):
        return []
    return [
        a for a, size in enumerate(result.shape) if size > 1 and not any(view.strides[a] for view in inputs)
    ]


def _first_along(view: View, axes: list[int]) -> View:
    return view._replace(shape=tuple(1 if axis in axes else size for axis, size in enumerate(view.shape)))


def narrow_broadcasts(body: list[Instruction]) -> list[Instruction]:
    """Shrink each such temporary whose readers take it broadcast for nothing."""
    flow: Dataflow | None = None
    bases: dict[Buffer, View] = {}
    narrowed = []
    for position, instruction in enumerate(body):
        if bases and any(view.buffer in bases for view in instruction.operands):
            instruction = rebased(instruction, bases)
        if instruction.operands and (axes := _repeated_axes(instruction)):
            flow, (*inputs, result) = flow or Dataflow(body), instruction.operands
            own = temporary(result.dtype, _first_along(result, axes).shape)
            base, users = own.broadcast(result.shape), flow.users(position)
            if users and flow.is_written_once(result) and all(_takes(body[p], result, base) for p in users):
                bases[result.buffer] = base
                instruction = instruction.with_operands([*(_first_along(view, axes) for view in inputs), own])
        narrowed.append(instruction)
    return narrowed


def _takes(user: Instruction, result: View, base: View) -> bool:
    views = [view for view in user.operands if view.buffer is result.buffer]
    return (user.kind in STEPS or user.kind in _EXTREMES) and all(user.retargeted(v, base) for v in views)
