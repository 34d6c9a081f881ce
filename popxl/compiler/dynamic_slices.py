"""Keeps a dynamic slice or update over several axes of a transposed view as cheap as one of a plain tensor."""

from __future__ import annotations

from popxl.compiler.program import Instruction
from popxl.ops.dynamic import dynamic_slice, dynamic_update_

_DYNAMIC_OPS = (dynamic_slice.kind, dynamic_update_.kind)


def in_storage_order(instruction: Instruction) -> Instruction:
    """The same instruction, with the slice's axes in the order that they have in memory.

    Its expansion merges those axes, which in any other order takes a copy of the whole tensor.
    """
    if instruction.kind not in _DYNAMIC_OPS or len(instruction.attributes["axes"]) == 1:
        return instruction
    whole, index, window = instruction.operands
    moving = [axis for axis, stride in enumerate(whole.strides) if stride]
    outermost_first = iter(sorted(moving, key=lambda axis: -abs(whole.strides[axis])))
    order = [next(outermost_first) if stride else axis for axis, stride in enumerate(whole.strides)]
    if len(window.shape) < len(order):  # an update may leave out a leading 1
        window = window.broadcast((1, *window.shape))
    axes = tuple(map(order.index, instruction.attributes["axes"]))
    operands = whole.transpose(order), index, window.transpose(order)
    return instruction._replace(operands=operands, attributes={**instruction.attributes, "axes": axes})
