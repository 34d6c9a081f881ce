"""Fuses elementwise instructions, so that their intermediates never reach memory."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Iterator

from popxl._base.arguments import Shape
from popxl._ir import Buffer, View
from popxl._ir.storage.overlap import may_overlap
from popxl.backends.cpu.map_steps import MAP_KINDS, as_map
from popxl.compiler import Instruction
from popxl.compiler.program import COPY, READ

_MAX_MEMBERS = 160  # instructions in a group
_MAX_OPEN = 12  # groups held back at once, each of which keeps its inputs alive


def reshaped(instruction: Instruction, shape: Shape) -> Instruction | None:
    """An elementwise instruction over another shape of as many elements, if strides can express that."""
    if instruction.operands[-1].shape == shape:
        return instruction
    operands = [view.strided_reshape(shape) for view in instruction.operands]
    return None if None in operands else instruction.with_operands(filter(None, operands))


class _Group:
    """Elementwise instructions of one shape that can run in one pass."""

    def __init__(self, members: Iterable[Instruction]) -> None:
        self.members: list[Instruction] = []
        self.accesses: dict[Buffer, dict[View, bool]] = {}  # whether each view is written
        for member in members:
            self.add(member)

    @property
    def shape(self) -> Shape:
        return self.members[0].operands[-1].shape

    def add(self, member: Instruction) -> None:
        self.members.append(member)
        for view in member.operands:
            self.accesses.setdefault(view.buffer, {}).setdefault(view, False)
        self.accesses[member.operands[-1].buffer][member.operands[-1]] = True

    def conflicts(self, instruction: Instruction) -> Iterator[bool]:
        """For each access that must stay before one of the instruction's, whether it is to the very same view."""
        for view, mode in zip(instruction.operands, instruction.modes, strict=True):
            if view.buffer in self.accesses:
                for own, written in self.accesses[view.buffer].items():
                    if (written or mode != READ) and (own == view or may_overlap(own, view)):
                        yield own == view

    def in_shape(self, shape: Shape) -> _Group | None:
        if shape == self.shape:
            return self
        members = [reshaped(member, shape) for member in self.members]
        return None if None in members else _Group(filter(None, members))


class _Fuser:
    """Holds groups back until something needs their results, so that later instructions can still join.

    The open groups never conflict with each other, so they can be merged or emitted in any order.
    """

    def __init__(self, body: list[Instruction]) -> None:
        self.uses = Counter([view.buffer for instruction in body for view in instruction.operands])
        self.open: list[_Group] = []
        self.fused: list[Instruction] = []

    def take(self, instruction: Instruction) -> None:
        buffers = [view.buffer for view in instruction.operands]
        near = [group for group in self.open if not group.accesses.keys().isdisjoint(buffers)]
        needed = [group for group in near if next(group.conflicts(instruction), None) is not None]
        if instruction.kind in MAP_KINDS:
            self._join(instruction, needed)
        else:
            self.emit(needed)
            self.fused.append(instruction)

    def _join(self, instruction: Instruction, needed: list[_Group]) -> None:
        joined, size = _Group(()), instruction.operands[-1].size
        for group in needed:
            fit = None
            if math.prod(group.shape) == size and len(joined.members) + len(group.members) < _MAX_MEMBERS:
                fit = _common_shape(group, instruction, keeps_shape=bool(joined.members))
            if fit is None:
                self.emit([group])
                continue
            self.open.remove(group)
            group, instruction = fit
            if joined.members:
                for member in group.members:
                    joined.add(member)
            else:
                joined = group
        joined.add(instruction)
        self.open.append(joined)
        self.emit(self.open[:-_MAX_OPEN])

    def emit(self, groups: Iterable[_Group]) -> None:
        for group in groups:
            self.open.remove(group)
            self.fused.append(self._instruction(group.members))

    def _instruction(self, members: list[Instruction]) -> Instruction:
        if len(members) == 1:
            return members[0] if members[0].kind is COPY else as_map(members, lambda view: True)
        inside = Counter([view.buffer for member in members for view in member.operands])
        return as_map(
            members, lambda v: v.buffer.role != "temporary" or self.uses[v.buffer] > inside[v.buffer]
        )


def _common_shape(
    group: _Group, instruction: Instruction, keeps_shape: bool
) -> tuple[_Group, Instruction] | None:
    """Both in a shape in which they depend on each other element by element, or None if there is none."""
    own = instruction.operands[-1].shape
    for shape in (own,) if keeps_shape or own == group.shape else (group.shape, own):
        candidate = reshaped(instruction, shape)
        shaped = None if candidate is None else group.in_shape(shape)
        if candidate is not None and shaped is not None and all(shaped.conflicts(candidate)):
            return shaped, candidate
    return None


def fuse(body: list[Instruction]) -> list[Instruction]:
    """Replace chains of elementwise instructions by maps."""
    fuser = _Fuser(body)
    for instruction in body:
        fuser.take(instruction)
    fuser.emit(list(fuser.open))
    return fuser.fused
