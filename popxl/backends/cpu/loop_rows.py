"""Lets a repeat use the rows of its tables in place: the engine moves such an argument on a row at each trip."""

from __future__ import annotations

import functools
from collections import defaultdict
from typing import NamedTuple

from popxl import dtypes, ops
from popxl._ir import Buffer, Constant, View
from popxl.compiler import CompilationOptions, Function, Instruction
from popxl.compiler.passes import is_same_body, simplify
from popxl.compiler.program import COPY, WRITE, copy_instruction
from popxl.ops.indexing import put_along_axis_, take_or_zero
from popxl.ops.repeat import REPEAT

_INDICES = (dtypes.int32, dtypes.uint32)  # which agree modulo 2**32


class _Index(NamedTuple):
    """A number more than the value with which a parameter starts the function, or just the number."""

    counter: Buffer | None
    offset: int


class _Indices:
    """Follows what is known of single integers through a body."""

    def __init__(self, parameters: tuple[Buffer, ...] = ()) -> None:
        self._known = {buffer: _Index(buffer, 0) for buffer in parameters}

    def of(self, view: View) -> _Index | None:
        buffer = view.buffer
        if view.size != 1 or buffer.size != 1 or buffer.dtype not in _INDICES:
            return None
        if buffer.role == "constant" and isinstance(buffer.tensor, Constant):
            return _Index(None, int(buffer.tensor.data.item()))
        return self._known.get(buffer)

    def follow(self, instruction: Instruction) -> None:
        result = self._result(instruction)
        for view in instruction.written:
            self._known.pop(view.buffer, None)
        if result is not None:
            wrapped = (result.offset + 2**31) % 2**32 - 2**31
            self._known[instruction.operands[-1].buffer] = _Index(result.counter, wrapped)

    def _result(self, instruction: Instruction) -> _Index | None:
        kind = instruction.kind
        if kind not in (COPY, ops.cast.kind, ops.add.kind, ops.sub.kind):
            return None
        first, *others = map(self.of, instruction.operands[:-1])
        if first is None or not others:
            return first
        if (second := others[0]) is None or (second.counter and (first.counter or kind is ops.sub.kind)):
            return None
        sign = -1 if kind is ops.sub.kind else 1
        return _Index(first.counter or second.counter, first.offset + sign * second.offset)


class _Table(NamedTuple):
    """A parameter of which each trip uses one row alone."""

    shape: tuple[int, ...]
    row: _Index
    step: int
    is_overwritten: bool  # whether the row is written before it is read


def _moves_row(instruction: Instruction) -> bool:
    is_write = instruction.kind is put_along_axis_.kind and instruction.attributes["combine"] == "assign"
    if not is_write and instruction.kind not in (ops.take_along_axis.kind, take_or_zero.kind):
        return False
    table, _, row = instruction.operands
    return instruction.attributes["axis"] == 0 and table.is_whole and row.shape == (1, *table.shape[1:])


def _tables_of(function: Function) -> dict[Buffer, _Table]:
    indices = _Indices(tuple(function.parameters))
    uses: dict[Buffer, set[tuple[tuple[int, ...], _Index | None]]] = defaultdict(set)
    written_first: dict[Buffer, bool] = {}
    for instruction in function.body:
        for position, view in enumerate(instruction.operands):
            if view.buffer in function.parameters:
                is_row = position == 0 and _moves_row(instruction)
                uses[view.buffer].add((view.shape, indices.of(instruction.operands[1]) if is_row else None))
                written_first.setdefault(view.buffer, instruction.kind is put_along_axis_.kind)
        indices.follow(instruction)
    tables = {}
    for buffer, ((shape, index), *others) in uses.items():
        if index and index.counter and buffer.size and not others:
            last = indices.of(index.counter.whole())
            if last and last.counter is index.counter:
                tables[buffer] = _Table(shape, index, last.offset, written_first[buffer])
    return tables


class RowStepper:
    """The pass. Loops that share a body share its new form."""

    def __init__(self, options: CompilationOptions) -> None:
        self._options = options
        self._tables_of, self._on_rows = functools.cache(_tables_of), functools.cache(self._function_on_rows)

    def __call__(self, body: list[Instruction]) -> list[Instruction]:
        """Give each repeat that has tables the attribute `rows`: by parameter, its first offset and its step."""
        if not any(instruction.kind is REPEAT for instruction in body):
            return body
        indices, stepped = _Indices(), []
        for instruction in body:
            stepped.append(self._stepped(instruction, indices) if instruction.kind is REPEAT else instruction)
            indices.follow(instruction)
        return body if is_same_body(body, stepped) else simplify(stepped, self._options)

    def _stepped(self, loop: Instruction, indices: _Indices) -> Instruction:
        (callee,), count = loop.callees, loop.attributes["count"]
        given = dict(zip(callee.parameters, loop.operands, strict=True))
        modes, rows = dict(zip(callee.parameters, loop.modes, strict=True)), {}
        for buffer, (shape, index, step, is_overwritten) in self._tables_of(callee).items():
            start = indices.of(given[index.counter]) if index.counter else None
            if start is None:
                continue
            first, size = start.offset + index.offset, buffer.size // shape[0]
            if all(0 <= row < min(shape[0], 2**31) for row in (first, first + (count - 1) * step)):
                rows[buffer] = first * size, step * size
                if is_overwritten and count == shape[0] and step:
                    modes[buffer] = WRITE
        if not rows:
            return loop
        return loop._replace(
            modes="".join(modes.values()),
            attributes={**loop.attributes, "rows": tuple(rows.get(buffer, (0, 0)) for buffer in given)},
            callees=(self._on_rows(callee, tuple(rows)),),
        )

    def _function_on_rows(self, function: Function, tables: tuple[Buffer, ...]) -> Function:
        shapes = {buffer: (1, *self._tables_of(function)[buffer].shape[1:]) for buffer in tables}
        rows = {b: Buffer(b.dtype, shape, "parameter", b.tensor) for b, shape in shapes.items()}

        def on_row(instruction: Instruction) -> Instruction:
            if not instruction.operands or instruction.operands[0].buffer not in rows:
                return instruction
            table, _, other = instruction.operands
            row, where = rows[table.buffer].whole(), (instruction.origin, instruction.placement)
            target, source = (row, other) if instruction.kind is put_along_axis_.kind else (other, row)
            return copy_instruction(target, source, *where)

        parameters = {rows.get(buffer, buffer): mode for buffer, mode in function.parameters.items()}
        return Function(function.name, parameters, simplify(list(map(on_row, function.body)), self._options))
