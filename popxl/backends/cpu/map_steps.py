"""Elementwise instructions as programs for the engine's map kernel."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import _popxl_engine

from popxl._ir import Buffer, OpKind, View
from popxl.compiler import Instruction
from popxl.compiler.program import COPY, READ, WRITE, copy_instruction
from popxl.compiler.target import OpQuery
from popxl.dtypes import dtype
from popxl.ops.arithmetic import greatest, least
from popxl.ops.casts import round_to_float8
from popxl.ops.indexing import iota

MAP = OpKind("map", elementwise=True)

_STEP_DTYPES = _popxl_engine.map_steps()
_RENAMED = {greatest.kind: "maximum", least.kind: "minimum", round_to_float8.kind: "cast"}
# Each of the engine's steps runs the built-in elementwise op of the same name.
STEPS = {kind: step for step in _STEP_DTYPES if (kind := OpKind.named(step)).elementwise} | _RENAMED
# A copy needs no step, and an iota becomes an index input.
MAP_KINDS = frozenset({*STEPS, COPY, iota.kind})

Step = tuple[str, str, tuple[int, ...]]


class MapProgram(NamedTuple):
    """Values are numbered: the inputs, then the steps."""

    inputs: int
    steps: tuple[Step, ...]
    results: tuple[int, ...]  # the value of each output

    def with_input_first(self, index: int) -> MapProgram:
        """The program for the same inputs with one moved to the front."""

        def moved(values: tuple[int, ...]) -> tuple[int, ...]:
            return tuple([0 if value == index else value + (value < index) for value in values])

        steps = tuple([(op, result, moved(arguments)) for op, result, arguments in self.steps])
        return self._replace(steps=steps, results=moved(self.results))

    def __repr__(self) -> str:
        steps = [
            f"v{self.inputs + i}={op}({', '.join(f'v{a}' for a in args)})"
            for i, (op, _, args) in enumerate(self.steps)
        ]
        return f"{{{'; '.join(steps)} -> {', '.join(f'v{value}' for value in self.results)}}}"


def runs_in_map(query: OpQuery) -> bool:
    """Whether a map can hold the op. The last operand's dtype decides whether the engine has its step."""
    if query.definition not in STEPS:
        return query.definition in MAP_KINDS
    return all(spec.dtype.name in _STEP_DTYPES[STEPS[query.definition]] for spec in query.specs[-2:-1])


def _reading_positions(instruction: Instruction, positions: dict[dtype, View]) -> Instruction:
    """An iota as a copy from a buffer that has no memory, each of whose elements is its own position."""
    (result,) = instruction.operands
    source = positions.setdefault(result.dtype, Buffer(result.dtype, result.shape, "positions").whole())
    return copy_instruction(result, source, instruction.origin, instruction.placement)


def as_map(members: Sequence[Instruction], is_kept: Callable[[View], bool]) -> Instruction:
    """One instruction for elementwise ones of one shape, storing only the results that are kept.

    Any two of their operands that overlap must be the very same view.
    """
    positions: dict[dtype, View] = {}
    members = [
        _reading_positions(member, positions) if member.kind is iota.kind else member for member in members
    ]
    inputs: dict[View, None] = {}
    written: dict[View, None] = {}
    for member in members:
        inputs.update((view, None) for view in member.operands[:-1] if view not in written)
        written[member.operands[-1]] = None
    values = {view: number for number, view in enumerate(inputs)}
    steps: list[Step] = []
    for member in members:
        *operands, result = member.operands
        if member.kind is COPY:
            values[result] = values[operands[0]]
        else:
            steps.append((STEPS[member.kind], result.dtype.name, tuple([values[view] for view in operands])))
            values[result] = len(inputs) + len(steps) - 1
    outputs = [view for view in written if is_kept(view)] or [members[-1].operands[-1]]
    program = MapProgram(len(inputs), tuple(steps), tuple([values[view] for view in outputs]))
    modes = READ * len(inputs) + WRITE * len(outputs)
    last = members[-1]
    return Instruction(MAP, (*inputs, *outputs), modes, (), {"program": program}, last.origin, last.placement)
