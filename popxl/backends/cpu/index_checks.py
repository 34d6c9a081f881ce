"""Drops the index checks that cannot fail, and moves the rest earlier."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable

import numpy as np
from numpy.lib.stride_tricks import as_strided

from popxl._ir import Buffer, Constant, View
from popxl.compiler import Instruction
from popxl.ops.index_checks import AllowedBits, any_outside


def _without_repeats(view: View) -> View:
    shape = tuple(size if stride else 1 for size, stride in zip(view.shape, view.strides, strict=True))
    return view._replace(shape=shape)


def _is_valid_constant(view: View, allowed: AllowedBits) -> bool:
    constant = view.buffer.tensor
    if view.buffer.role != "constant" or not isinstance(constant, Constant):
        return False
    flat = np.ravel(constant.data)[view.offset :]
    return not allowed.outside(as_strided(flat, view.shape, [s * flat.itemsize for s in view.strides])).any()


def hoist_index_checks(body: list[Instruction]) -> list[Instruction]:
    """Check each value once, as soon as it exists. The fewer variables a failed run wrote, the less it undoes.

    A check is an `any_outside` and the `call_host` after it. It passes no instruction that has an effect.
    """
    if not any(instruction.kind is any_outside.kind for instruction in body):
        return body
    passed: dict[Buffer, set[Hashable]] = defaultdict(set)  # since the buffer was last written
    written_at: dict[Buffer, int] = {}
    last_effect, placed = -1, []
    instructions = enumerate(body)
    for position, instruction in instructions:
        if instruction.kind is not any_outside.kind:
            placed.append((position, instruction))
            for view in instruction.written:
                written_at[view.buffer] = position
                passed.pop(view.buffer, None)
            last_effect = position if instruction.has_effect else last_effect
            continue
        _, report = next(instructions)
        view, found = _without_repeats(instruction.operands[0]), instruction.operands[1]
        allowed = instruction.attributes["allowed"]
        key = (view.offset, view.size) if view.contiguous else view, allowed
        if key not in passed[view.buffer] and not _is_valid_constant(view, allowed):
            slot = max(last_effect, written_at.get(view.buffer, -1))
            placed += [(slot, i.with_operands([view, found])) for i in (instruction, report)]
        passed[view.buffer].add(key)
    return [instruction for _, instruction in sorted(placed, key=lambda pair: pair[0])]
