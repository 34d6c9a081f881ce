"""Chooses the layouts of temporaries: channels last for images, and for a matmul its consumer's layout."""

from __future__ import annotations

from collections import defaultdict

from popxl._ir import Buffer, View
from popxl.backends.cpu.kernels import MATMULS
from popxl.backends.cpu.sliding_windows import WINDOWS, channels_moved_last
from popxl.compiler import Instruction
from popxl.compiler.emitter import temporary
from popxl.compiler.passes.copies import coalesce_copies, rebased
from popxl.compiler.program import COPY, copy_instruction


def _has_adjacent_channels(view: View) -> bool:
    return len(view.shape) > 2 and (view.strides[1] == 1 or view.shape[1] == 1)


def _channels_last(buffer: Buffer, shape: tuple[int, ...]) -> View:
    """All of a buffer as `(N, C, *spatial)`, when it holds `(N, *spatial, C)`."""
    stored = channels_moved_last(buffer.whole().reshape(shape)).shape
    return buffer.whole().reshape(stored).transpose([0, len(shape) - 1, *range(1, len(shape) - 1)])


def _channels_last_base(image: View) -> View | None:
    """Where its buffer's elements go if an image, which may be a slice, is to have adjacent channels."""
    if len(image.shape) < 3 or not image.size or image.strides[1] <= 1 or not any(image.strides[2:]):
        return None
    size, plane = image.buffer.size, image.strides[1]
    each = image.strides[0] if image.shape[0] > 1 else size
    if each <= 0 or size % each or each % plane:
        return None
    return _channels_last(image.buffer, (size // each, each // plane, plane))


def _images(instruction: Instruction) -> tuple[View, ...]:
    window = WINDOWS.get(instruction.kind)
    if window is None:
        return ()
    return instruction.operands[: window.images] + (instruction.results if window.writes_image else ())


def keep_channels_last(body: list[Instruction]) -> list[Instruction]:
    """Permute the temporaries that hold the windows' images, and those joined to them by elementwise ops.

    A buffer stays as it is if strides could not then express some use of it, as when it is flattened.
    """
    pending = [view for instruction in body for view in _images(instruction)]
    if not pending:
        return body
    uses: dict[Buffer, list[tuple[Instruction, View]]] = defaultdict(list)
    for instruction in body:
        for view in instruction.operands:
            uses[view.buffer].append((instruction, view))
    bases: dict[Buffer, View] = {}
    while pending:
        image = pending.pop()
        base = _channels_last_base(image) if image.buffer.role == "temporary" else None
        if base is None or image.buffer not in uses:
            continue
        moved = [(user, user.retargeted(view, base)) for user, view in uses.pop(image.buffer)]
        if all(view is not None for _, view in moved):
            bases[image.buffer] = base
            for user, new in moved:
                if user.kind.elementwise and new is not None and _has_adjacent_channels(new):
                    pending += user.operands
    return [rebased(instruction, bases) for instruction in body]


def stage_channels_last(body: list[Instruction]) -> list[Instruction]:
    """Put each image that a window reads through a copy, unless its channels are adjacent already."""
    if not any(instruction.kind in WINDOWS for instruction in body):
        return body
    staged = []
    copies: dict[Buffer, dict[View, View]] = defaultdict(dict)  # valid until the original is written
    for instruction in body:
        window, operands = WINDOWS.get(instruction.kind), list(instruction.operands)
        for index, image in enumerate(operands[: window.images] if window else ()):
            if _has_adjacent_channels(image):
                continue
            if image not in copies[image.buffer]:
                copy = _channels_last(temporary(image.dtype, image.shape).buffer, image.shape)
                copies[image.buffer][image] = copy
                staged.append(copy_instruction(copy, image, instruction.origin, instruction.placement))
            operands[index] = copies[image.buffer][image]
        for view in instruction.written:
            copies.pop(view.buffer, None)
        staged.append(instruction.with_operands(operands))
    return staged


def multiply_in_place(body: list[Instruction]) -> list[Instruction]:
    """Compute a product straight into the place to which a transpose of it is copied, as with attention's heads."""
    products = {i.operands[-1].buffer for i in body if i.kind in MATMULS}

    def in_memory_order(instruction: Instruction) -> Instruction:
        if instruction.kind is not COPY or instruction.operands[0].buffer not in products:
            return instruction
        strides = instruction.operands[0].strides
        order = sorted(range(len(strides)), key=lambda axis: -strides[axis])
        source, target = (view.transpose(order) for view in instruction.operands)
        return instruction.with_operands([source, target]) if source.is_whole else instruction

    return coalesce_copies(list(map(in_memory_order, body))) if products else body
