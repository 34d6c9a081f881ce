"""Removes the copies that no hazard needs."""

from __future__ import annotations

import bisect
from collections import defaultdict
from collections.abc import Iterable, Sequence

from popxl.compiler.program import COPY, READ, Instruction
from popxl.storage.overlap import may_overlap
from popxl.storage.view import Buffer, View

# Coalescing gives up on a target whose buffer is touched more often than this while the source lives.
_HORIZON = 64


def _moved(instruction: Instruction, bases: dict[Buffer, View]) -> Instruction:
    """The instruction with each buffer's elements taken from its base. The strides are known to fit."""
    return instruction.with_operands(
        [
            v if v.buffer not in bases else instruction.retargeted(v, bases[v.buffer]) or v
            for v in instruction.operands
        ]
    )


def _can_move(users: Iterable[Instruction], buffer: Buffer, base: View) -> bool:
    return base.contiguous or all(
        user.retargeted(view, base) is not None
        for user in users
        for view in user.operands
        if view.buffer is buffer
    )


def _is_idle_copy(instruction: Instruction) -> bool:
    return instruction.kind is COPY and instruction.operands[0] == instruction.operands[1]


def _is_whole_temporary(view: View) -> bool:
    return view.buffer.role == "temporary" and view.is_whole


def forward_copies(body: list[Instruction]) -> list[Instruction]:
    """Let the users of a copy use its source.

    That is safe if neither is written while the copy lives, or if the source is never used again.
    """
    if not any(instruction.kind is COPY for instruction in body):
        return body
    uses: dict[Buffer, list[int]] = defaultdict(list)
    writes: dict[Buffer, list[int]] = defaultdict(list)
    for position, instruction in enumerate(body):
        for view, mode in zip(instruction.operands, instruction.modes, strict=True):
            uses[view.buffer].append(position)
            if mode != READ:
                writes[view.buffer].append(position)
    last_use = {buffer: positions[-1] for buffer, positions in uses.items()}
    bases: dict[Buffer, View] = {}

    def forward(position: int, source: View, target: View) -> bool:
        copy, original = target.buffer, source.buffer
        if uses[copy][0] != position or not _is_whole_temporary(target):
            return False
        if _is_whole_temporary(source) and last_use[original] == position:
            writes[original] = writes[copy]
        elif (
            len(writes[copy]) > 1
            or _any_between(writes[original], position, last_use[copy])
            or not _can_move([body[user] for user in uses[copy][1:]], copy, source)
        ):
            return False
        bases[copy] = source
        last_use[original] = max(last_use[original], last_use[copy])
        return True

    kept = []
    for position, instruction in enumerate(body):
        if bases and any([view.buffer in bases for view in instruction.operands]):  # noqa: C419 (a list is faster)
            instruction = _moved(instruction, bases)
        if instruction.kind is not COPY or not (
            _is_idle_copy(instruction) or forward(position, *instruction.operands)
        ):
            kept.append(instruction)
    return kept


def _any_between(positions: Sequence[int], after: int, last: int) -> bool:
    index = bisect.bisect_right(positions, after)
    return index < len(positions) and positions[index] <= last


def coalesce_copies(body: list[Instruction]) -> list[Instruction]:
    """Compute a temporary straight into the place that it is finally copied to, if that is idle meanwhile."""
    if not any(instruction.kind is COPY for instruction in body):
        return body
    last_use = {
        view.buffer: position for position, instruction in enumerate(body) for view in instruction.operands
    }
    kept: list[Instruction] = []
    uses: dict[Buffer, list[int]] = defaultdict(list)  # positions in `kept`

    def coalesce(source: View, target: View) -> bool:
        own, others = uses[source.buffer], uses[target.buffer]
        if not own or source.buffer is target.buffer:
            return False
        since = bisect.bisect_left(others, own[0])
        if len(others) - since > _HORIZON or not _can_move(
            [kept[user] for user in own], source.buffer, target
        ):
            return False
        if not all(
            _leaves_alone(kept[other], source.buffer, target, other == own[0]) for other in others[since:]
        ):
            return False
        for user in own:
            kept[user] = _moved(kept[user], {source.buffer: target})
        others[since:] = sorted({*others[since:], *own})
        return True

    for position, instruction in enumerate(body):
        if instruction.kind is COPY:
            source, target = instruction.operands
            if (
                last_use[source.buffer] == position
                and _is_whole_temporary(source)
                and coalesce(source, target)
            ):
                continue
        for buffer in {view.buffer for view in instruction.operands}:
            uses[buffer].append(len(kept))
        kept.append(instruction)
    return [instruction for instruction in kept if not _is_idle_copy(instruction)]


def _leaves_alone(instruction: Instruction, temporary: Buffer, target: View, defines_temporary: bool) -> bool:
    """Whether an instruction is unharmed if `temporary` moves to `target`."""
    in_place = None
    if defines_temporary and instruction.kind.elementwise and instruction.operands[-1].buffer is temporary:
        in_place = instruction.retargeted(instruction.operands[-1], target)
    return all(view == in_place or not may_overlap(view, target) for view in instruction.operands)
