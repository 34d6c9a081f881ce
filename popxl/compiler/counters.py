"""Counts what a run does, such as the trips of its loops, with ordinary instructions that any back end runs."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Hashable, Sequence

import numpy as np

from popxl import dtypes, ops
from popxl._base.arguments import Shape
from popxl._ir import Buffer, Graph, Ir, OpKind, TensorSpec, View
from popxl._ir.graph import draft_graph
from popxl._ir.storage.view import Role
from popxl._ir.tensor.base import constant_in
from popxl.compiler.program import READ, UPDATE, WRITE, Function, Instruction, Program, copy_instruction
from popxl.compiler.shared_buffers import Use, with_shared_buffers
from popxl.compiler.target import Executable
from popxl.ops.while_loop import WHILE
from popxl.utils import Array

# Gives the int32 counters that have a key, for an instruction to update. Each run starts them from zero.
Counter = Callable[[Hashable, Shape], View]
CountingRule = Callable[[Instruction, Counter], Sequence[Instruction]]


def filled(draft: Graph, value: int, shape: Shape, role: Role, at: Instruction) -> Buffer:
    """A buffer of int32 that no op of the user's made."""
    data, spec = np.full(shape, value, np.int32), TensorSpec(shape, dtypes.int32)
    return Buffer(dtypes.int32, shape, role, constant_in(draft, "count", data, spec, at.origin.source))


def added(total: View, amount: View, at: Instruction) -> Instruction:
    """`total += amount`, on behalf of an instruction."""
    operands = total, amount, total
    return Instruction(
        ops.add.kind, operands, READ + READ + WRITE, ("lhs", "rhs"), {}, at.origin, at.placement
    )


def with_counters(program: Program, ir: Ir, kind: OpKind, rule: CountingRule) -> Program:
    """The Program with each instruction of a kind replaced by the rule, and with the counters that it asks for."""
    if not any(i.kind is kind for function in program.functions for i in function.body):
        return program
    draft, counters, clearing = draft_graph(ir, "counters"), dict(program.counters), list[Instruction]()

    def rewrite(instruction: Instruction, use: Use) -> Sequence[Instruction]:
        def counter(key: Hashable, shape: Shape) -> View:
            if key not in counters:
                buffer = counters[key] = filled(draft, 0, shape, "variable", instruction)
                zeros = filled(draft, 0, (), "constant", instruction).whole().broadcast(shape)
                clearing.append(
                    copy_instruction(buffer.whole(), zeros, instruction.origin, instruction.placement)
                )
            return use(counters[key], UPDATE)

        return rule(instruction, counter) if instruction.kind is kind else [instruction]

    main = with_shared_buffers(program.main, rewrite)
    return dataclasses.replace(
        program,
        main=Function(main.name, main.parameters, [*clearing, *main.body]),
        variables={**program.variables, **{b.tensor: b for b in counters.values() if b.tensor is not None}},
        counters=counters,
    )


def with_trip_counters(program: Program, ir: Ir) -> Program:
    """The Program with a pair of counters for each Loop: how often it is entered, and its trips in all."""
    draft = draft_graph(ir, "counters")

    def counted(loop: Instruction, counter: Counter) -> list[Instruction]:
        pair, one = counter(loop.attributes["loop"], (2,)), filled(draft, 1, (), "constant", loop).whole()
        entries, trips = (View(pair.buffer, index, (), ()) for index in range(2))
        return [loop, added(entries, one, loop), added(trips, loop.operands[1], loop)]

    return with_counters(program, ir, WHILE, counted)


def read_counters(program: Program, executable: Executable) -> dict[Hashable, Array]:
    """What the last run counted, by key. Each array's first axis is the replica."""
    counts = {}
    for key, buffer in program.counters.items():
        rows = np.empty((program.replicas, buffer.size), np.int32)
        for replica, row in enumerate(rows):
            executable.read(buffer, replica, 0, row)
        counts[key] = rows.view(np.uint32).astype(np.int64).reshape(program.replicas, *buffer.shape)
    return counts
