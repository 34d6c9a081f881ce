"""Removes the copies that no hazard needs."""

from __future__ import annotations

import bisect
from collections import defaultdict
from collections.abc import Iterable, Sequence

from popxl._ir import Buffer, View
from popxl._ir.storage.overlap import may_overlap
from popxl.compiler.program import COPY, READ, Instruction

# Coalescing gives up on a target whose buffer is touched more often than this while the source lives.
_MAX_TARGET_USES = 128
# It also limits how often one operand moves, or a concatenation that keeps growing would take quadratic time.
_MAX_MOVES = 16


def rebased(instruction: Instruction, bases: dict[Buffer, View]) -> Instruction:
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


def _is_self_copy(instruction: Instruction) -> bool:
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
            instruction = rebased(instruction, bases)
        if instruction.kind is not COPY or not (
            _is_self_copy(instruction) or forward(position, *instruction.operands)
        ):
            kept.append(instruction)
    return kept


def _any_between(positions: Sequence[int], after: int, last: int) -> bool:
    index = bisect.bisect_right(positions, after)
    return index < len(positions) and positions[index] <= last


def coalesce_copies(body: list[Instruction]) -> list[Instruction]:
    """Compute a temporary straight into the place that it is finally copied to, if nothing uses that meanwhile."""
    if not any(instruction.kind is COPY for instruction in body):
        return body
    last_use = {
        view.buffer: position for position, instruction in enumerate(body) for view in instruction.operands
    }
    kept = _Coalescer()
    for position, instruction in enumerate(body):
        if instruction.kind is COPY:
            source, target = instruction.operands
            if (
                last_use[source.buffer] == position
                and _is_whole_temporary(source)
                and kept.move(source.buffer, target)
            ):
                continue
        kept.append(instruction)
    return [instruction for instruction in kept.finish() if not _is_self_copy(instruction)]


class _Coalescer:
    """The instructions so far. Operands are changed one by one, since a call may have thousands."""

    def __init__(self) -> None:
        self.body: list[Instruction] = []
        self.changed: dict[int, list[View]] = {}  # new operands, by position in the body
        self.uses: dict[Buffer, list[tuple[int, int]]] = defaultdict(list)  # (position, operand index)
        self.moves: dict[Buffer, int] = defaultdict(int)  # the most times that any of those uses has moved

    def append(self, instruction: Instruction) -> None:
        position = len(self.body)
        for index, view in enumerate(instruction.operands):
            self.uses[view.buffer].append((position, index))
        self.body.append(instruction)

    def move(self, temporary: Buffer, target: View) -> bool:
        """Put a temporary's elements at `target` from the start, if that harms no instruction."""
        own, others = self.uses[temporary], self.uses[target.buffer]
        if not own or temporary is target.buffer or self.moves[temporary] >= _MAX_MOVES:
            return False
        first = own[0][0]
        since = bisect.bisect_left(others, (first, 0))
        if len(others) - since > _MAX_TARGET_USES:
            return False
        moved = {}
        for use in own:
            view = self.body[use[0]].retargeted(self._operand(*use), target)
            if view is None:
                return False
            moved[use] = view
        definer = self.body[first]
        in_place = moved.get((first, len(definer.operands) - 1)) if definer.kind.elementwise else None
        for position, index in others[since:]:
            view = self._operand(position, index)
            if not (position == first and view == in_place) and may_overlap(view, target):
                return False
        for (position, index), view in moved.items():
            if position not in self.changed:
                self.changed[position] = list(self.body[position].operands)
            self.changed[position][index] = view
        others[since:] = sorted(others[since:] + own)
        self.moves[target.buffer] = max(self.moves[target.buffer], self.moves[temporary] + 1)
        return True

    def finish(self) -> list[Instruction]:
        for position, operands in self.changed.items():
            self.body[position] = self.body[position].with_operands(operands)
        return self.body

    def _operand(self, position: int, index: int) -> View:
        return self.changed.get(position, self.body[position].operands)[index]
