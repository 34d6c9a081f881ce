"""Makes each float16 result round as the Program's Numerics say, on back ends whose own arithmetic is IEEE 754's.

The noise of stochastic rounding is a hash of a key and the element's position. The host gives each run a key,
each call derives its callee's from its own, each trip of a loop steps it, and each rounding adds a number that
stands for its place in the graph. So no pass, fusion or thread count changes the noise.
"""

from __future__ import annotations

import dataclasses
import hashlib
from collections.abc import Iterator

import numpy as np

from popxl import dtypes, ops
from popxl._ir import Buffer, Family, Graph, Ir, OpKind, TensorSpec, View
from popxl._ir.graph import draft_graph
from popxl._ir.storage.view import Role
from popxl._ir.tensor.base import constant_in
from popxl.compiler.emitter import temporary
from popxl.compiler.numerics import Numerics
from popxl.compiler.program import READ, UPDATE, WRITE, Function, Instruction, Program, functions_under
from popxl.ops.rounding import round_to_float16
from popxl.ops.tiles import COMPUTE_SET
from popxl.utils import Array

# Stands for a key of an instruction's own, until `with_noise_keys` computes that.
NOISE_KEY = Buffer(dtypes.uint32, (), "variable").whole()

PRODUCT_FAMILIES = (Family.MATMUL, Family.CONVOLUTION)

_MULTIPLIER, _INCREMENT = 0x915F77F5, 0x9E3779B9  # of a linear congruential generator with a full period


def hashed(*numbers: int) -> int:
    """32 bits that depend on all of these."""
    return int.from_bytes(hashlib.blake2s(repr(numbers).encode(), digest_size=4).digest(), "little")


def run_key(seed: int, runs: int) -> Array:
    """What the host writes to `Program.noise_key` before the run that follows so many."""
    return np.array([hashed(seed, runs)], np.uint32)


def reads_noise_key(instruction: Instruction) -> bool:
    """Whether an instruction still needs a key of its own."""
    return any(view.buffer is NOISE_KEY.buffer for view in instruction.operands)


def rounds(instruction: Instruction) -> bool:
    """Whether an instruction computes a float16 result that may not be exact."""
    if instruction.is_exact or instruction.kind.effect or instruction.callees or not instruction.names:
        return False
    return any(view.dtype is dtypes.float16 and view.size for view in instruction.written)


def with_explicit_rounding(instruction: Instruction, numerics: Numerics) -> Iterator[Instruction]:
    """The instruction in float32, and then a `round_to_float16` for each of its float16 results."""
    key = (NOISE_KEY,) if numerics.stochastic_rounding else ()
    is_product = instruction.kind.family in PRODUCT_FAMILIES
    operands, roundings = list(instruction.operands), []
    for index, (view, mode) in enumerate(zip(instruction.operands, instruction.modes, strict=True)):
        if view.dtype is not dtypes.float16 or (mode == READ and is_product):
            continue  # a product widens its operands as it reads them
        wide = operands[index] = temporary(dtypes.float32, view.shape)
        if mode != WRITE:
            yield _beside(instruction, ops.cast.kind, {"t": view}, wide, data_type=dtypes.float32)
        if mode != READ:
            named = dict(zip(("t", "key"), (wide, *key), strict=False))
            rounding = _beside(instruction, round_to_float16.kind, named, view, overflow=numerics.overflow)
            serial = hashed(instruction.origin.serial, index)
            roundings.append(rounding._replace(origin=rounding.origin._replace(serial=serial)))
    attributes = {k: dtypes.float32 if v is dtypes.float16 else v for k, v in instruction.attributes.items()}
    yield instruction._replace(operands=tuple(operands), attributes=attributes)
    yield from roundings


def _beside(
    neighbour: Instruction, kind: OpKind, operands: dict[str, View], result: View, **attributes: object
) -> Instruction:
    modes, where = READ * len(operands) + WRITE, (neighbour.origin, neighbour.placement)
    return Instruction(kind, (*operands.values(), result), modes, tuple(operands), attributes, *where)


def _word(draft: Graph, value: int, at: Instruction, role: Role = "constant") -> Buffer:
    """A scalar uint32 that no op of the user's made."""
    spec, data = TensorSpec((), dtypes.uint32), np.array(value, np.uint32)
    return Buffer(dtypes.uint32, (), role, constant_in(draft, "noise", data, spec, at.origin.source))


def _with_key_variable(program: Program, key: Buffer) -> Program:
    assert key.tensor is not None
    return dataclasses.replace(program, variables={**program.variables, key.tensor: key}, noise_key=key)


class _KeyThreader:
    """Gives each function that rounds at random a last parameter, its key."""

    def __init__(self, ir: Ir, main: Function) -> None:
        self._draft, self._functions = draft_graph(ir, "noise"), functions_under(main)
        loops = (i for f in self._functions for i in f.body if i.kind.family is Family.REPEAT)
        self._loop_bodies = {loop.callees[0] for loop in loops}
        self.keyed: dict[Function, Function] = {}
        self.main_key = _word(self._draft, 0, main.body[0], "variable")
        for function in self._functions:
            if any(map(self._needs_key, function.body)):
                self.keyed[function] = self._with_key(function, function is main)

    def _needs_key(self, instruction: Instruction) -> bool:
        return reads_noise_key(instruction) or any(callee in self.keyed for callee in instruction.callees)

    def _with_key(self, function: Function, is_main: bool) -> Function:
        key = (self.main_key if is_main else Buffer(dtypes.uint32, (), "parameter")).whole()
        body = [new for i in function.body for new in (self._keyed(i, key) if self._needs_key(i) else [i])]
        if is_main:
            return Function(function.name, function.parameters, body)
        if function in self._loop_bodies:
            body += self._stepped(key, key, _INCREMENT, body[-1])
        mode = UPDATE if function in self._loop_bodies else READ
        return Function(function.name, {**function.parameters, key.buffer: mode}, body)

    def _keyed(self, instruction: Instruction, key: View) -> Iterator[Instruction]:
        # In the shape of an elementwise instruction, the sum fuses with it, and the engine computes it once.
        shape = instruction.operands[-1].shape if instruction.kind.elementwise else ()
        own = temporary(dtypes.uint32, shape)
        serial = _word(self._draft, hashed(instruction.origin.serial), instruction).whole()
        yield _beside(
            instruction, ops.add.kind, {"lhs": key.broadcast(shape), "rhs": serial.broadcast(shape)}, own
        )
        operands = [
            own.broadcast(v.shape) if v.buffer is NOISE_KEY.buffer else v for v in instruction.operands
        ]
        modes, end = list(instruction.modes), len(operands)
        for branch, callee in reversed(list(enumerate(instruction.callees))):
            if callee in self.keyed:
                callees_key = temporary(dtypes.uint32, ())
                yield from self._stepped(callees_key, own, 1 + branch, instruction)
                operands.insert(end, callees_key)
                modes.insert(end, UPDATE if callee in self._loop_bodies else READ)
            end -= len(callee.parameters)
        callees = tuple(self.keyed.get(callee, callee) for callee in instruction.callees)
        yield instruction._replace(operands=tuple(operands), modes="".join(modes), callees=callees)

    def _stepped(self, target: View, key: View, number: int, at: Instruction) -> list[Instruction]:
        """`target = (key + number) * multiplier`."""
        total = temporary(dtypes.uint32, ())
        return [
            _beside(at, ops.add.kind, {"lhs": key, "rhs": _word(self._draft, number, at).whole()}, total),
            _beside(
                at, ops.mul.kind, {"lhs": total, "rhs": _word(self._draft, _MULTIPLIER, at).whole()}, target
            ),
        ]


def with_noise_keys(program: Program, ir: Ir) -> Program:
    """The Program with a key of its own for each instruction that reads NOISE_KEY."""
    if not program.main.body:
        return program
    threader = _KeyThreader(ir, program.main)
    if program.main not in threader.keyed:
        return program
    return _with_key_variable(
        dataclasses.replace(program, main=threader.keyed[program.main]), threader.main_key
    )


def with_run_key(program: Program, ir: Ir) -> Program:
    """The Program with just the run's key, if anything rounds, for a back end that seeds a chip with it."""
    instructions = (instruction for function in program.functions for instruction in function.body)
    at = next((i for i in instructions if rounds(i) or i.kind is COMPUTE_SET), None)
    if at is None:
        return program
    return _with_key_variable(program, _word(draft_graph(ir, "noise"), 0, at, "variable"))
