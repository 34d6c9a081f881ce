"""The LLVM instructions of each elementwise op, on scalars and on vectors alike.

A bool is an `i1`, and a float of under 32 bits is held as its bits. What has no short exact form calls the engine's own
loop for the op, so every result has the engine's bits.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import _popxl_engine
import numpy as np
from llvmlite import ir

from popxl import dtypes, ops
from popxl._ir import OpKind
from popxl.backends.cpu.map_steps import STEPS
from popxl.dtype_sets import numeric_dtype
from popxl.dtypes import dtype as DType
from popxl.loop_ir.nodes import Apply
from popxl.ops.arithmetic import greatest, least

Value = Any  # of llvmlite, which has no type annotations

BIT, BYTE, INT, LONG, POINTER = ir.IntType(1), ir.IntType(8), ir.IntType(32), ir.IntType(64), ir.PointerType()
RUN_STEP = ir.FunctionType(ir.VoidType(), [LONG, POINTER, POINTER, POINTER, LONG])

_FLOATS = {dtypes.float32: ir.FloatType(), dtypes.float64: ir.DoubleType()}
_LARGEST_ARGUMENT = 64 * 8  # bytes of a vector
_ALIGNMENT = 64  # of an array on the stack. Unless it is told, LLVM takes a vector to be aligned to its size


def stored_type(dtype: DType) -> Value:
    """The type of an element in memory."""
    return _FLOATS.get(dtype) or ir.IntType(8 * dtype.itemsize)


def lanes_of(value: Value) -> int:
    """The length of a vector, and 0 for a scalar."""
    return value.type.count if isinstance(value.type, ir.VectorType) else 0


def with_lanes(element: Value, lanes: int) -> Value:
    """The type of a vector, or with no lanes of a scalar."""
    return ir.VectorType(element, lanes) if lanes else element


def number(value: float, dtype: DType) -> Value:
    """A scalar constant."""
    if dtype.is_floating_point and dtype not in _FLOATS:
        value = int(np.array(value, numeric_dtype(dtype)).view(f"u{dtype.itemsize}"))
    return (BIT if dtype is dtypes.bool else stored_type(dtype))(
        float(value) if dtype in _FLOATS else int(value)
    )


class Builder(ir.IRBuilder):  # type: ignore[misc]
    """llvmlite's IRBuilder, with the engine's arithmetic.

    Args:
        block: The entry block of a function.
        run_step: The engine's `RunStep`.
        converts_halves: Whether the processor has instructions to widen and round float16.
    """

    def __init__(self, block: Value, run_step: Value, converts_halves: bool) -> None:
        super().__init__(block)
        self._run_step, self._converts_halves = run_step, converts_halves
        self._slots = [self.stack(BYTE, _LARGEST_ARGUMENT) for _ in range(3)]

    def stack(self, element: Value, count: int = 1) -> Value:
        """The address of memory on the stack. Only the entry block may ask."""
        address = self.alloca(ir.ArrayType(element, count) if count > 1 else element)
        address.type, address.align = POINTER, _ALIGNMENT if count > 1 else 8
        return address

    def intrinsic(self, name: str, *arguments: Value) -> Value:
        """Call `llvm.<name>`, for an intrinsic whose result has the type of its first argument."""
        kind, lanes = arguments[0].type, lanes_of(arguments[0])
        name = f"llvm.{name}.{f'v{lanes}' * bool(lanes)}{(kind.element if lanes else kind).intrinsic_name}"
        signature = ir.FunctionType(kind, [argument.type for argument in arguments])
        return self.call(
            self.module.globals.get(name) or ir.Function(self.module, signature, name), arguments
        )

    def like(self, model: Value, value: float) -> Value:
        """A constant with the type of another value."""
        lanes = lanes_of(model)
        return model.type([model.type.element(value)] * lanes) if lanes else model.type(value)

    def compare(self, relation: str, dtype: DType, a: Value, b: Value | float) -> Value:
        """Whether `a relation b`, which is false for a NaN."""
        b = self.like(a, b) if isinstance(b, int | float) else b
        if dtype.is_floating_point:
            return self.fcmp_ordered(relation, a, b)
        return (self.icmp_signed if dtype.is_signed else self.icmp_unsigned)(relation, a, b)

    def is_nan(self, x: Value) -> Value:
        """Whether a float is a NaN."""
        return self.fcmp_unordered("uno", x, x)

    def engine_step(self, name: str, dtype: DType, result: DType, *arguments: Value) -> Value:
        """Call the engine's loop for one of its steps, on one or two arguments that are not bools."""
        lanes, loop = lanes_of(arguments[0]), _popxl_engine.step_loop(name, dtype.name, result.name)
        for slot, argument in zip(self._slots[1:], arguments, strict=False):
            self.store(argument, slot, align=_ALIGNMENT)
        self.call(self._run_step, [LONG(loop), *self._slots, LONG(lanes or 1)])
        return self.load(self._slots[0], align=_ALIGNMENT, typ=with_lanes(stored_type(result), lanes))

    def operation(self, operation: Apply, arguments: Sequence[Value]) -> Value:
        """The value of any op that the engine has a step for."""
        kind, dtype = operation.kind, operation.arguments[-1].dtype
        if kind is ops.cast.kind:
            return self.convert(arguments[0], dtype, operation.dtype)
        if kind is ops.bitcast.kind:
            bits = self.convert(arguments[0], dtype, dtypes.uint8) if dtype is dtypes.bool else arguments[0]
            return self.bitcast(bits, with_lanes(stored_type(operation.dtype), lanes_of(bits)))
        if formula := formula_of(operation):
            return formula(self, dtype, *arguments)
        return self.engine_step(STEPS[kind], dtype, operation.dtype, *arguments)

    def convert(self, x: Value, old: DType, new: DType) -> Value:
        """A cast, which rounds once."""
        if old is new:
            return x
        if old.compute_dtype is not old:
            return self.convert(self._widened(x, old), dtypes.float32, new)
        if new.compute_dtype is not new:
            rounds_twice = old is dtypes.float64 or (
                old.is_int and old.itemsize >= 4 and new is dtypes.bfloat16
            )
            if rounds_twice:
                return self._rounded(self.engine_step("round_to_odd", old, dtypes.float32, x), new)
            return self._rounded(self.convert(x, old, dtypes.float32), new)
        if new is dtypes.bool:
            return self.not_(self.compare("==", old, x, 0))
        kind = with_lanes(stored_type(new), lanes_of(x))
        if old.is_floating_point and new.is_floating_point:
            return (self.fpext if new is dtypes.float64 else self.fptrunc)(x, kind)
        if old.is_floating_point:
            return self._saturated(x, old, new)
        if new.is_floating_point:
            return (self.sitofp if old.is_signed else self.uitofp)(x, kind)
        return (self.trunc if new.itemsize < old.itemsize else self.sext if old.is_signed else self.zext)(
            x, kind
        )

    def _saturated(self, x: Value, old: DType, new: DType) -> Value:
        limits, kind = np.iinfo(new.as_numpy()), with_lanes(stored_type(new), lanes_of(x))
        whole = (self.fptosi if new.is_signed else self.fptoui)(
            x, kind
        )  # poison if out of range, but not chosen
        whole = self.select(
            self.compare("<=", old, x, float(limits.min)), self.like(whole, limits.min), whole
        )
        whole = self.select(
            self.compare(">=", old, x, float(limits.max + 1)), self.like(whole, limits.max), whole
        )
        return self.select(self.is_nan(x), self.like(whole, 0), whole)

    def _widened(self, bits: Value, dtype: DType) -> Value:
        floats = with_lanes(ir.FloatType(), lanes := lanes_of(bits))
        if dtype is dtypes.bfloat16:
            words = self.zext(bits, with_lanes(INT, lanes))
            return self.bitcast(self.shl(words, self.like(words, 16)), floats)
        if dtype is dtypes.float16 and self._converts_halves:
            return self.fpext(self.bitcast(bits, with_lanes(ir.HalfType(), lanes)), floats)
        return self.engine_step("cast", dtype, dtypes.float32, bits)

    def _rounded(self, x: Value, dtype: DType) -> Value:
        stored = with_lanes(stored_type(dtype), lanes := lanes_of(x))
        if dtype is dtypes.bfloat16:
            bits = self.bitcast(x, with_lanes(INT, lanes))
            upper = self.lshr(bits, self.like(bits, 16))
            raised = self.add(self.add(bits, self.like(bits, 0x7FFF)), self.and_(upper, self.like(bits, 1)))
            quiet = self.or_(upper, self.like(bits, 0x40))
            return self.trunc(
                self.select(self.is_nan(x), quiet, self.lshr(raised, self.like(bits, 16))), stored
            )
        if dtype is dtypes.float16 and self._converts_halves:
            return self.bitcast(self.fptrunc(x, with_lanes(ir.HalfType(), lanes)), stored)
        return self.engine_step("cast", dtypes.float32, dtype, x)


Formula = Callable[..., Value]  # of the builder, the dtype of the last argument, and the arguments


def _method(name: str) -> Formula:
    return lambda b, dtype, *arguments: getattr(b, name)(*arguments)


def _intrinsic(name: str) -> Formula:
    return lambda b, dtype, *arguments: b.intrinsic(name, *arguments)


def _relation(relation: str) -> Formula:
    return lambda b, dtype, x, y: b.compare(relation, dtype, x, y)


def _extreme(relation: str) -> Formula:
    def chosen(b: Builder, dtype: DType, x: Value, y: Value) -> Value:
        # Of two zeros, the engine keeps the first in float32, and the second in float64.
        kept, other = (x, y) if dtype is dtypes.float32 else (y, x)
        wins = b.compare(relation, dtype, other, kept)
        return b.select(b.or_(wins, b.is_nan(other)) if dtype.is_floating_point else wins, other, kept)

    return chosen


def _sign(b: Builder, dtype: DType, x: Value) -> Value:
    below = b.select(b.compare("<", dtype, x, 0), b.like(x, -1), b.like(x, 0))
    return b.select(b.compare(">", dtype, x, 0), b.like(x, 1), below)


def _division(gives_quotient: bool) -> Formula:
    def divided(b: Builder, dtype: DType, x: Value, y: Value) -> Value:
        """The processor never sees a divisor of 0, nor one of -1, which may overflow."""
        is_zero = b.compare("==", dtype, y, 0)
        negates = b.compare("==", dtype, y, -1) if dtype.is_signed else is_zero
        y = b.select(b.or_(is_zero, negates), b.like(y, 1), y)
        if not gives_quotient:
            return (b.srem if dtype.is_signed else b.urem)(x, y)
        quotient = (
            b.select(negates, b.sub(b.like(x, 0), x), b.sdiv(x, y)) if dtype.is_signed else b.udiv(x, y)
        )
        return b.select(is_zero, b.like(x, 0), quotient)

    return divided


def _shift(is_left: bool) -> Formula:
    def shifted(b: Builder, dtype: DType, x: Value, count: Value) -> Value:
        last = b.like(x, 8 * dtype.itemsize - 1)
        fits = b.icmp_unsigned("<=", count, last)
        if dtype.is_signed and not is_left:
            return b.ashr(x, b.select(fits, count, last))
        return b.select(fits, (b.shl if is_left else b.lshr)(x, count), b.like(x, 0))

    return shifted


_ON_ALL: dict[OpKind, Formula] = {
    ops.where.kind: _method("select"),
    ops.equal.kind: _relation("=="),
    ops.greater.kind: _relation(">"),
    ops.greater_equal.kind: _relation(">="),
    greatest.kind: _extreme(">"),
    least.kind: _extreme("<"),
    ops.sign.kind: _sign,
    ops.relu.kind: lambda b, dtype, x: b.select(b.compare("<", dtype, x, 0), b.like(x, 0), x),
}
_ON_FLOATS: dict[OpKind, Formula] = {
    **_ON_ALL,
    ops.add.kind: _method("fadd"),
    ops.sub.kind: _method("fsub"),
    ops.mul.kind: _method("fmul"),
    ops.div.kind: _method("fdiv"),
    ops.negate.kind: _method("fneg"),
    ops.abs.kind: _intrinsic("fabs"),
    ops.sqrt.kind: _intrinsic("sqrt"),
    ops.floor.kind: _intrinsic("floor"),
    ops.ceil.kind: _intrinsic("ceil"),
    ops.round.kind: _intrinsic("rint"),
    ops.isnan.kind: lambda b, dtype, x: b.is_nan(x),
    ops.isinf.kind: lambda b, dtype, x: b.compare("==", dtype, b.intrinsic("fabs", x), math.inf),
    ops.isfinite.kind: lambda b, dtype, x: b.compare("<", dtype, b.intrinsic("fabs", x), math.inf),
}
_ON_INTEGERS: dict[OpKind, Formula] = {
    **_ON_ALL,
    ops.add.kind: _method("add"),
    ops.sub.kind: _method("sub"),
    ops.mul.kind: _method("mul"),
    ops.div.kind: _division(gives_quotient=True),
    ops.fmod.kind: _division(gives_quotient=False),
    ops.negate.kind: lambda b, dtype, x: b.sub(b.like(x, 0), x),
    ops.abs.kind: lambda b, dtype, x: b.intrinsic("abs", x, BIT(0)) if dtype.is_signed else x,
    ops.shift_left.kind: _shift(is_left=True),
    ops.shift_right.kind: _shift(is_left=False),
    ops.bitwise_xor.kind: _method("xor"),
    **dict.fromkeys((ops.logical_and.kind, ops.bitwise_and.kind), _method("and_")),
    **dict.fromkeys((ops.logical_or.kind, ops.bitwise_or.kind), _method("or_")),
    **dict.fromkeys((ops.logical_not.kind, ops.bitwise_not.kind), _method("not_")),
    **dict.fromkeys((ops.floor.kind, ops.ceil.kind, ops.round.kind), lambda b, dtype, x: x),
}


def formula_of(operation: Apply) -> Formula | None:
    """What computes an op in line, unless it is a cast or needs the engine's loop."""
    return (_ON_FLOATS if operation.arguments[-1].dtype.is_floating_point else _ON_INTEGERS).get(
        operation.kind
    )
