"""Adds the instructions that tell the host the exponent of every float16 result, as it was before rounding.

A result that has underflowed cannot be told from a true zero, so each op that rounds also runs in float32. Nothing
else reads that copy, which is why no result changes.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator

import numpy as np

from popxl import dtypes, ops
from popxl._ir import Family, Graph, Op, OpKind, Rule, Tensor, View
from popxl._ir.graph import callees_first
from popxl._ir.op import SCALED_TAG
from popxl.compiler.emitter import temporary
from popxl.compiler.numerics import Numerics
from popxl.compiler.program import (
    READ,
    UPDATE,
    WRITE,
    Instruction,
    Origin,
    Program,
    copy_instruction,
    for_ops,
    rewrite_functions,
)
from popxl.compiler.rounding import rounds, with_explicit_rounding
from popxl.ops.composite import scalar
from popxl.ops.rounding import round_to_float16
from popxl.ops.transfers import call_host
from popxl.utils import Array

# A value's bin is its exponent as float32 stores it, except for these two.
BIAS, ZERO_BIN, NON_FINITE_BIN = 127, 0, 255

# float16's limits, as exponents: the first that it can hold, the first at full precision, and the last.
LOWEST, LOWEST_NORMAL, HIGHEST = -25, -14, 15

# For each limit, the least magnitude that rounds to the far side of it, and the bin in which that side starts.
_EDGES = (
    (2.0**-149, 1),
    (2.0**-14 - 2.0**-25, BIAS + LOWEST_NORMAL),
    (65520.0, BIAS + HIGHEST + 1),
)


# The composites that only move values, which were counted where they were made.
_MOVES = for_ops(
    True,
    ops.ipu_copy,
    ops.io_tile_copy,
    ops.init,
    ops.dynamic_slice,
    ops.dynamic_update,
    ops.dynamic_update_,
    ops.gather,
    ops.tied_gather,
    ops.groupedgather,
    ops.split,
    ops.stack,
    ops.collectives.replicated_all_gather,
)


def _bits(value: float) -> int:
    return int(np.float32(value).view(np.uint32))


def _bins(wide: Tensor, rounded: Tensor) -> Tensor:
    """Each bin is wholly on one side of every limit, since the few values that round across one are moved."""
    bits = ops.bitcast(ops.cast(wide, dtypes.float32), dtypes.uint32)
    size = ops.bitwise_and(bits, scalar(2**31 - 1, bits))
    bins = ops.shift_right(size, scalar(23, bits))
    # Half partials can overflow on the way to a sum that would fit.
    is_lost = ops.logical_not(ops.isfinite(rounded))
    edges = [(ops.greater(size, scalar(_bits(least) - 1, bits)), first) for least, first in _EDGES]
    for is_beyond, first in (*edges, (is_lost, BIAS + HIGHEST + 1)):
        bins = ops.where(is_beyond, ops.maximum(bins, scalar(first, bits)), bins)
    is_tie = ops.equal(size, scalar(_bits(2.0**LOWEST), bits))  # it rounds to even, which is zero
    return ops.cast(ops.where(is_tie, scalar(BIAS + LOWEST - 1, bits), bins), dtypes.uint8)


_BINS = OpKind("exponent_bins", exact=True, expansion=Rule(_bins))

# Gives the handler for an op, which takes the replica and the bin of each element of a result.
HandlerFor = Callable[[Origin], Callable[[int, Array], None]]


def _unrounded(instruction: Instruction) -> tuple[list[Instruction], list[View]]:
    """Instructions that overwrite nothing of the program's, and where they leave the float16 results, as float32."""
    copies, operands = [], list(instruction.operands)
    for index, (view, mode) in enumerate(zip(instruction.operands, instruction.modes, strict=True)):
        if mode != READ and view.dtype is not dtypes.float16:
            operands[index] = temporary(view.dtype, view.shape)
            if mode == UPDATE:
                copies.append(
                    copy_instruction(operands[index], view, instruction.origin, instruction.placement)
                )
    steps = list(with_explicit_rounding(instruction.with_operands(operands), Numerics()))
    wide = [step.operands[0] for step in steps if step.kind is round_to_float16.kind]
    return [*copies, *(step for step in steps if step.kind is not round_to_float16.kind)], wide


def _counted(instruction: Instruction, handler_for: HandlerFor) -> Iterator[Instruction]:
    if instruction.kind in _MOVES or not (rounds(instruction) or instruction.kind is ops.host_load.kind):
        yield instruction
        return
    results = wide = [view for view in instruction.written if view.dtype is dtypes.float16]
    if rounds(instruction) and instruction.kind.family is not Family.CUSTOM:  # which may not take float32
        before, wide = _unrounded(instruction)
        yield from before
    yield instruction
    where = instruction.origin, instruction.placement
    for unrounded, result in zip(wide, results, strict=True):
        bins, handler = temporary(dtypes.uint8, result.shape), handler_for(instruction.origin)
        yield Instruction(
            _BINS, (unrounded, result, bins), READ + READ + WRITE, ("wide", "rounded"), {}, *where
        )
        yield Instruction(call_host.kind, (bins,), READ, ("ts",), {"handler": handler}, *where)


def with_exponents(program: Program, handler_for: HandlerFor) -> Program:
    """The Program with a call to the host for each float16 tensor that it loads or rounds. Its ops must be whole."""
    main = rewrite_functions(program.main, lambda body: [c for i in body for c in _counted(i, handler_for)])
    return dataclasses.replace(program, main=main)


def scaled_ops(main: Graph) -> set[int]:
    """The ids of the ops whose results grow with the loss scale: gradients, and the sums that accumulate them."""

    def is_scaled(op: Op | None) -> bool:
        return op is not None and SCALED_TAG in op.tags

    return {
        op.id
        for graph in callees_first(main)
        for op in graph.ops
        if is_scaled(op)
        or (op.is_a(ops.var_updates.accumulate_, ops.add_) and is_scaled(op.inputs[1].producer))
    }


def loss_scales(main: Graph) -> list[Tensor]:
    """The scalar that seeds the first backward pass, if one does, and its product with a last factor of the loss."""
    first: dict[Graph, Op | None] = {}
    for graph in callees_first(main):
        found = ([op] if SCALED_TAG in op.tags else map(first.get, op.called_graphs) for op in graph.ops)
        first[graph] = next((op for each in found for op in each if op is not None), None)
    if (op := first[main]) is None:
        return []
    tensors = [op.inputs[op.tags[SCALED_TAG]], *(op.outputs if op.is_a(ops.mul) else ())]
    return [t for t in tensors if t.nelms == 1]
