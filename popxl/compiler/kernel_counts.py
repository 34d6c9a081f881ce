"""Counts the loops and branches of kernels on each tile, so that the model can price a map by its slowest."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Callable, Hashable

import numpy as np

from popxl import dtypes, ops
from popxl._ir import Buffer, Family, Ir, Op, OpKind, Rule, Tensor, View, draft_graph
from popxl._ir.tensor.base import as_constant
from popxl._ir.tensor.tiled import Indices
from popxl.compiler.control_flow import Lowered
from popxl.compiler.counters import Counter, added, filled, with_counters
from popxl.compiler.emitter import temporary
from popxl.compiler.inline import instantiate
from popxl.compiler.lower import Lowering
from popxl.compiler.program import (
    READ,
    UPDATE,
    WRITE,
    Function,
    Instruction,
    Program,
    copy_instruction,
    rewrite_functions,
)
from popxl.compiler.shared_buffers import Use, with_shared_buffers
from popxl.ops.call import CALL
from popxl.ops.conditional import CONDITIONAL
from popxl.ops.indexing import sum_along_axis
from popxl.ops.tiles import Kernel, ops_within, tile_map

# For a map: the cycles that each of a row's counts adds, and last those that the row takes anyway.
Weigh = Callable[[Instruction], tuple[float, ...]]

# With a Kernel, the key of the counters that take only the slowest tile of each execution.
SLOWEST = "slowest"


def site_key(instruction: Instruction) -> Hashable:
    """What stands for a while loop or a conditional in `Kernel.counted`. It is None for any other instruction."""
    return instruction.origin.op_id if instruction.kind is CONDITIONAL else instruction.attributes.get("loop")


def holds(instruction: Instruction, is_sought: Callable[[Op], bool]) -> bool:
    """Whether an instruction is a custom op with such an op in it."""
    is_custom = instruction.kind.family is Family.CUSTOM and "call" in instruction.attributes
    return is_custom and any(map(is_sought, ops_within(instruction.attributes["call"].body)))


def opened(entry: Function, lowering: Lowering, is_chosen: Callable[[Instruction], bool]) -> Function:
    """A function whose chosen custom ops are calls of their bodies, so that what they run can be counted."""

    def as_call(custom: Instruction) -> list[Instruction]:
        function, inputs, results = lowering.lower(custom.attributes["call"].body)
        parameters, callees = function.parameters, (opened(function, lowering, is_chosen),)
        operands, modes = tuple(p.whole() for p in parameters), "".join(parameters.values())
        call = Instruction(CALL, operands, modes, (), {}, custom.origin, custom.placement, callees)
        arguments = dict(zip(inputs + results, custom.operands, strict=True))
        return instantiate(Function(function.name, parameters, [call]), arguments, custom, lambda i: i.origin)

    return rewrite_functions(
        entry, lambda body: [c for i in body for c in (as_call(i) if is_chosen(i) else [i])]
    )


def with_counts(lowered: Lowered, kernel: Kernel, at: Instruction) -> Lowered:
    """A kernel with one more result: for each site, its entries and then its trips, or the times it was true."""
    draft = draft_graph(kernel.body.ir, "counters")
    counts = Buffer(dtypes.int32, (len(kernel.counted), 2), "parameter")
    zero, one = (filled(draft, value, (), "constant", at).whole() for value in (0, 1))

    def counted(site: Instruction, use: Use) -> list[Instruction]:
        if (index := kernel.counted.get(site_key(site))) is None:
            return [site]
        entries, total = (View(use(counts, UPDATE).buffer, 2 * index + i, (), ()) for i in range(2))
        if site.kind.unbounded:
            return [site, added(entries, one, site), added(total, site.operands[1], site)]
        taken, where = temporary(dtypes.int32, ()), (site.origin, site.placement)
        attributes = {"data_type": dtypes.int32}
        cast = Instruction(ops.cast.kind, (site.operands[0], taken), READ + WRITE, ("t",), attributes, *where)
        return [cast, added(entries, one, site), added(total, taken, site), site]

    function = with_shared_buffers(lowered.function, counted)
    body = [
        copy_instruction(counts.whole(), zero.broadcast(counts.shape), at.origin, at.placement),
        *function.body,
    ]
    function = Function(function.name, {**function.parameters, counts: WRITE}, body)
    return Lowered(function, lowered.inputs, (*lowered.results, counts))


def _of_slowest_tile(counts: Tensor, weights: tuple[float, ...], tiles: Indices) -> Tensor:
    """Each row's counts and then a 1, for the rows on the slowest tile. The other rows are zeros."""
    rows, (used, numbers) = len(tiles), np.unique(tiles, return_inverse=True)
    counts = ops.concat([counts.reshape_((rows, -1)), as_constant(np.ones((rows, 1)), dtypes.int32)], 1)
    cycles = ops.sum(ops.cast(counts, dtypes.float32) * as_constant(np.array(weights), dtypes.float32), 1)
    is_shared = len(used) < rows
    tile_of_row = as_constant(numbers if is_shared else np.arange(rows), dtypes.int32)
    slowest = ops.argmax(sum_along_axis(cycles, tile_of_row, 0, len(used)) if is_shared else cycles, 0)
    return counts * ops.cast(ops.equal(tile_of_row, slowest), dtypes.int32).reshape_((rows, 1))


_OF_SLOWEST_TILE = OpKind("counts_of_slowest_tile", exact=True, expansion=Rule(_of_slowest_tile))


def _is_counted_map(op: Op) -> bool:
    return op.definition is tile_map.kind and bool(op.attributes["kernel"].counted)


def with_kernel_counters(
    program: Program, ir: Ir, lowering: Lowering, declines: Callable[[Instruction], bool], weigh: Weigh
) -> Program:
    """The Program with counters for each Kernel, by row and site. Its ops must still be whole.

    Which tile is the slowest may change from one execution to the next, so a map that can run again finds it each time.
    """

    def hides_a_map(instruction: Instruction) -> bool:
        return holds(instruction, _is_counted_map) and declines(instruction)

    if any(hides_a_map(i) for function in program.functions for i in function.body):
        program = dataclasses.replace(program, main=opened(program.main, lowering, hides_a_map))
    runs = collections.Counter[Kernel]()  # above 1 for one that may run again
    for function in program.functions:
        for i in (i for i in function.body if i.kind is tile_map.kind):
            runs[i.attributes["kernel"]] += 1 if function is program.main else 2

    def counted(at: Instruction, counter: Counter) -> list[Instruction]:
        kernel, tiles = at.attributes["kernel"], at.attributes["tiles"]
        if not kernel.counted:
            return [at]
        counts = temporary(dtypes.int32, (len(tiles), len(kernel.counted), 2))
        operands, attributes = (*at.operands, counts), {**at.attributes, "counts": True}
        body = [
            at._replace(operands=operands, modes=at.modes + WRITE, attributes=attributes),
            added(counter(kernel, counts.shape), counts, at),
        ]
        if runs[kernel] > 1:
            slowest = temporary(dtypes.int32, (len(tiles), 2 * len(kernel.counted) + 1))
            given, where = {"weights": weigh(at), "tiles": tiles}, (at.origin, at.placement)
            body.append(
                Instruction(_OF_SLOWEST_TILE, (counts, slowest), READ + WRITE, ("counts",), given, *where)
            )
            body.append(added(counter((kernel, SLOWEST), slowest.shape), slowest, at))
        return body

    return with_counters(program, ir, tile_map.kind, counted)
