"""Removes the copies around compute sets, which on a host move data that is already within reach."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Mapping

import numpy as np

from popxl._ir import Buffer, Constant, OpKind, View
from popxl.backends.cpu.kernels import NATIVE
from popxl.compiler import CompilationOptions, Function, Instruction
from popxl.compiler.emitter import temporary
from popxl.compiler.inline import instantiate
from popxl.compiler.kernels import instructions_under
from popxl.compiler.passes import simplify
from popxl.compiler.program import (
    COPY,
    READ,
    UPDATE,
    WRITE,
    copy_instruction,
    rewrite_functions,
)
from popxl.loop_ir.lowering import first_row
from popxl.ops.call import CALL
from popxl.ops.conditional import CONDITIONAL
from popxl.ops.indexing import take_or_zero
from popxl.ops.tiles import COMPUTE_SET

_LEAST_ROW = 4096  # elements, in the rows that a lone elementwise op is cut into
_LEAST_CARRY = 4096  # bytes. A smaller copy costs less than compiling a loop's body twice


def prepare_compute_sets(main: Function, own: Container[OpKind], options: CompilationOptions) -> Function:
    """The functions with a NATIVE instruction, which has no code yet, for each compute set and each `own` op."""

    def prepared(body: list[Instruction]) -> list[Instruction]:
        body = [_in_rows(i) if i.kind in own else i for i in body]
        body = [i._replace(kind=NATIVE) if i.kind is COMPUTE_SET else i for i in body]
        if options.enables("forward_copies") and any(i.kind is NATIVE for i in body):
            body = simplify([step for i in body for step in _as_copies(i) or [i]], options)
            body = simplify(_reading_through_exchanges(body), options)
        if options.enables("coalesce_copies"):
            body = [step for i in body for step in _in_pairs_of_trips(i, options) or [i]]
        return body

    return rewrite_functions(main, prepared)


def _in_rows(instruction: Instruction) -> Instruction:
    """An elementwise instruction as a compute set over its first axis, or over one row that is all of it."""
    shape = instruction.operands[-1].shape
    is_split = len(shape) > 1 and instruction.operands[-1].size >= _LEAST_ROW * shape[0] > 0
    operands = [view if is_split else view.broadcast((1, *shape)) for view in instruction.operands]
    inputs = [view for view in dict.fromkeys(operands[:-1]) if view != operands[-1]]
    buffers = {view: Buffer(view.dtype, view.shape[1:], "parameter") for view in (*inputs, operands[-1])}
    modes = READ * len(inputs) + (UPDATE if operands[-1] in operands[:-1] else WRITE)
    body = [instruction.with_operands(buffers[view].whole() for view in operands)]
    function = Function(instruction.kind.name, dict(zip(buffers.values(), modes, strict=True)), body)
    attributes = {"function": function, "tiles": range(operands[0].shape[0]), "stops": False}
    return Instruction(
        NATIVE, tuple(buffers), modes, (), attributes, instruction.origin, instruction.placement
    )


def _in_each_row(rows: View, part: View) -> View | None:
    """In each row of a view, what `part` shows of a buffer that is one row."""
    found = first_row(rows).select(*part[1:])
    return found and found._replace(
        shape=(rows.shape[0], *found.shape), strides=(rows.strides[0], *found.strides)
    )


def _as_copies(instruction: Instruction) -> list[Instruction] | None:
    """A compute set that only picks parts of its operands, as for a halo, as strided copies."""
    if instruction.kind is not NATIVE:
        return None
    function: Function = instruction.attributes["function"]
    rows, copies = dict(zip(function.parameters, instruction.operands, strict=False)), []
    for step in function.body:
        if step.kind is not COPY or not all(view.buffer in rows and view.size for view in step.operands):
            return None
        source, target = (_in_each_row(rows[view.buffer], view) for view in step.operands)
        if not (source and target):
            return None
        copies.append(copy_instruction(target, source, instruction.origin, instruction.placement))
    return copies


def _rows_taken(gather: Instruction) -> list[int] | None:
    """The rows that an instruction copies to a whole temporary, if they are constants and in range."""
    if gather.kind is not take_or_zero.kind or gather.attributes["axis"]:
        return None
    table, indices, result = gather.operands
    constant = indices.buffer.tensor
    if indices.buffer.role != "constant" or not isinstance(constant, Constant) or any(indices.strides[1:]):
        return None
    if result.buffer.role != "temporary" or not result.is_whole or not result.size:
        return None
    rows = np.ravel(constant.data)[indices.offset + indices.strides[0] * np.arange(result.shape[0])]
    is_valid = table.shape[1:] == result.shape[1:] and rows.min() >= 0 and rows.max() < table.shape[0]
    return list(rows.tolist()) if is_valid else None


def _reading_through_exchanges(body: list[Instruction]) -> list[Instruction]:
    """Let each row of a compute set read the row that an exchange would have copied for it."""
    exchanged: dict[Buffer, tuple[View, View, list[int]]] = {}
    copies_of: dict[Buffer, list[Buffer]] = defaultdict(list)
    result = []
    for instruction in body:
        for view in instruction.written:
            for stale in (view.buffer, *copies_of.pop(view.buffer, ())):
                exchanged.pop(stale, None)
        if instruction.kind is NATIVE:
            instruction = _with_sources(instruction, exchanged)
        elif rows := _rows_taken(instruction):
            table, _, copy = instruction.operands
            exchanged[copy.buffer] = table, copy, rows
            copies_of[table.buffer].append(copy.buffer)
        result.append(instruction)
    return result


def _with_sources(
    instruction: Instruction, exchanged: Mapping[Buffer, tuple[View, View, list[int]]]
) -> Instruction:
    operands, sources = list(instruction.operands), {}
    for index, view in enumerate(operands):
        if view.buffer in exchanged and view.size:
            table, copy, rows = exchanged[view.buffer]
            has_same_rows = view.shape[0] == len(rows) and view.strides[0] == copy.strides[0]
            if has_same_rows and (found := _in_each_row(table, first_row(view))):
                operands[index], sources[index] = found, rows
    return instruction._replace(
        operands=tuple(operands), attributes={**instruction.attributes, "sources": sources}
    )


def _carried_results(iteration: Function) -> list[int]:
    """The positions of the copies that replace a carried value, after its last use, by a compute set's result."""
    computed = {view.buffer for i in iteration.body if i.kind is NATIVE for view in i.written}
    writes = Counter(view.buffer for i in iteration.body for view in i.written)
    last_use = {view.buffer: position for position, i in enumerate(iteration.body) for view in i.operands}
    return [
        position
        for position, i in enumerate(iteration.body)
        if i.kind is COPY and i.operands[0].buffer in computed and all(view.is_whole for view in i.operands)
        if (carry := i.operands[1].buffer) in iteration.parameters and carry.nbytes >= _LEAST_CARRY
        if writes[carry] == 1 and last_use[carry] == position
    ]


def _like(buffers: Iterable[Buffer]) -> dict[Buffer, Buffer]:
    return {buffer: Buffer(buffer.dtype, buffer.shape, "parameter") for buffer in buffers}


def _with_carries_apart(
    iteration: Function, copies: list[int], loop: Instruction, options: CompilationOptions
) -> tuple[Function, list[Buffer]]:
    """An iteration that only reads some carried values, and has a further parameter for the next value of each."""
    body, following = list(iteration.body), _like(iteration.body[at].operands[1].buffer for at in copies)
    for position, buffer in zip(copies, following.values(), strict=True):
        source, target = body[position].operands
        body[position] = body[position].with_operands([source, target._replace(buffer=buffer)])
    modes = {
        **iteration.parameters,
        **dict.fromkeys(following, READ),
        **dict.fromkeys(following.values(), WRITE),
    }
    own = _like(modes)
    arguments = {old: new.whole() for old, new in own.items()}
    body = instantiate(Function(iteration.name, modes, body), arguments, loop, lambda inner: inner.origin)
    return Function(iteration.name, {own[p]: modes[p] for p in own}, simplify(body, options)), list(following)


def _in_pairs_of_trips(loop: Instruction, options: CompilationOptions) -> list[Instruction] | None:
    """A loop whose carried values go to a spare buffer in one trip and come back in the next, with no copy."""
    if (
        len(loop.callees) != 1
        or loop.most_trips < 4
        or not (copies := _carried_results(old := loop.callees[0]))
    ):
        return None
    if any(
        instruction.kind.effect for instruction in instructions_under(old)
    ):  # an error would name a wrong trip
        return None

    def site(function: Function, arguments: Iterable[View]) -> Instruction:
        modes, where = "".join(function.parameters.values()), (loop.origin, loop.placement)
        return Instruction(CALL, tuple(arguments), modes, (), {}, *where, (function,))

    trip, carries = _with_carries_apart(old, copies, loop, options)
    own, spare = _like(old.parameters), {carry: temporary(carry.dtype, carry.shape) for carry in carries}
    there = site(trip, [*(buffer.whole() for buffer in own.values()), *spare.values()])
    back = site(
        trip, [*(spare.get(p, own[p].whole()) for p in own), *(own[carry].whole() for carry in spare)]
    )
    if loop.kind.unbounded:  # it may end after the first trip of a pair
        sources, targets = _like(spare).values(), _like(spare).values()
        moves = [
            copy_instruction(b.whole(), a.whole(), loop.origin, loop.placement)
            for a, b in zip(sources, targets, strict=True)
        ]
        ending = Function(old.name, dict.fromkeys(sources, READ) | dict.fromkeys(targets, WRITE), moves)
        last = site(ending, [*spare.values(), *back.operands[len(own) :]])
        operands, both = (there.operands[0], *back.operands, *last.operands), (trip, ending)
        back = back._replace(
            kind=CONDITIONAL, operands=operands, modes=READ + back.modes + last.modes, callees=both
        )
    pair = Function(
        old.name, {own[p]: UPDATE if p in spare else old.parameters[p] for p in own}, [there, back]
    )
    if loop.kind.unbounded:
        return [loop._replace(callees=(pair,))]
    pairs = loop._replace(callees=(pair,), attributes={"count": loop.most_trips // 2})
    return [pairs, *[site(old, loop.operands)] * (loop.most_trips % 2)]
