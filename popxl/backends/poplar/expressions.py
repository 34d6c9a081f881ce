"""Elementwise instructions as `popops::expr` trees.

The trees spell out what PopLibs leaves open: NaN in a maximum, division by zero, long shifts and casts out of
range. They compute on bool, half, float and integers of at least 32 bits. Narrower ones are widened on the way
in, and wrapped on the way out.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import numpy as np

from popxl import dtypes, ops
from popxl._ir import OpKind, Tensor, View
from popxl.backends.poplar.cpp import TYPES, scalar_of
from popxl.compiler import Instruction
from popxl.dtype_sets import FLOAT8
from popxl.ops.arithmetic import greatest, least
from popxl.ops.define import OpFunction


class Number(NamedTuple):
    """A constant in an expression."""

    value: float
    dtype: dtypes.dtype


class Node(NamedTuple):
    """A class of `popops::expr` applied to arguments. `dtype` is that of the result."""

    name: str
    arguments: tuple[Expression, ...]
    dtype: dtypes.dtype


Expression: TypeAlias = Node | Number | View

_WIDER = {
    **dict.fromkeys((dtypes.int8, dtypes.int16), dtypes.int32),
    **dict.fromkeys((dtypes.uint8, dtypes.uint16, *FLOAT8), dtypes.uint32),
}
PREDICATES = {"Equal", "NotEqual", "Lt", "Gt", "Gte", "IsNaN", "IsInf", "IsFinite"}


def _apply(name: str, first: Expression, *others: Expression | float) -> Node:
    """Bare numbers take the type of the first argument."""
    rest = [other if isinstance(other, tuple) else Number(other, first.dtype) for other in others]
    return Node(name, (first, *rest), dtypes.bool if name in PREDICATES else first.dtype)


def _select(condition: Expression, if_true: Expression | float, if_false: Expression) -> Node:
    chosen = if_true if isinstance(if_true, tuple) else Number(if_true, if_false.dtype)
    return _apply("Select", chosen, if_false, condition)


def is_narrow(x: Expression) -> bool:
    """Whether it is held in an integer of 8 or 16 bits, which is good for nothing but a cast."""
    return x.dtype in _WIDER


def is_long(x: Expression) -> bool:
    """Whether it is an integer of 64 bits."""
    return x.dtype.itemsize == 8


def _as(x: Expression, dtype: dtypes.dtype) -> Expression:
    if is_long(x) and dtype in _WIDER:  # no one cast does that
        x = _as(x, _WIDER[dtype])
    return x if TYPES[x.dtype] == TYPES[dtype] else Node("Cast", (x,), dtype)


def widened(x: Expression) -> Expression:
    """The value in a type that can be computed on."""
    return _as(x, _WIDER.get(x.dtype, x.dtype))


def _operand(view: View) -> Expression:
    wide, number = widened(view), scalar_of(view)
    return wide if number is None else Number(number, wide.dtype)


def _is_float(x: Expression) -> bool:
    return x.dtype.is_floating_point


def _negate(x: Expression) -> Expression:
    return _apply("Neg", x) if x.dtype.is_signed else _apply("Sub", Number(0, x.dtype), x)


def _needs_no_guard(divisor: Expression) -> bool:
    return _is_float(divisor) or (isinstance(divisor, Number) and divisor.value > 0)


def _safe_divisor(b: Expression) -> Expression:
    """1 in place of 0, and of the -1 that would overflow the lowest integer."""
    is_unsafe = _apply("Equal", b, 0)
    return _select(_apply("Or", is_unsafe, _apply("Equal", b, -1)) if b.dtype.is_signed else is_unsafe, 1, b)


def _divide(a: Expression, b: Expression) -> Expression:
    if _needs_no_guard(b):
        return _apply("Divide", a, b)
    quotient = _apply("Divide", a, _safe_divisor(b))
    if b.dtype.is_signed:
        quotient = _select(_apply("Equal", b, -1), _negate(a), quotient)
    return _select(_apply("Equal", b, 0), 0, quotient)


def _remainder(a: Expression, b: Expression) -> Expression:
    """The stock vertex for Rem holds its quotient in 32 bits."""
    b = b if _needs_no_guard(b) else _safe_divisor(b)
    return _apply("Sub", a, _apply("Mul", _apply("Divide", a, b), b)) if is_long(a) else _apply("Rem", a, b)


def _power(base: Expression, exponent: Expression) -> Expression:
    """The one vertex for integers takes int32. It gives 0 for a negative exponent, as popxl does."""
    return _apply("Pow", *(x if _is_float(x) else _as(x, dtypes.int32) for x in (base, exponent)))


def _root(x: Expression) -> Expression:
    """For an integer, the nearest root in float32 is right or one too large."""
    if _is_float(x):
        return _apply("Sqrt", x)
    x = _as(_apply("Max", x, 0) if x.dtype.is_signed else x, dtypes.uint32)
    nearest = _apply("NearbyInt", _apply("Sqrt", _as(x, dtypes.float32)))
    root = _as(_apply("Min", nearest, 2**16 - 1), x.dtype)
    return _apply("Sub", root, _as(_apply("Gt", _apply("Square", root), x), x.dtype))


def _extreme(name: str, loses: str) -> Callable[[Expression, Expression], Expression]:
    def choose(a: Expression, b: Expression) -> Expression:
        if not _is_float(a):
            return _apply(name, a, b)
        takes_b = _apply(loses, a, b)
        if not isinstance(b, Number) or math.isnan(b.value):
            takes_b = _apply("Or", takes_b, _apply("IsNaN", b))
        return _select(takes_b, b, a)

    return choose


def _shifted(name: str, x: Expression, count: Expression) -> Expression:
    """Shr would cut 64 bits to 32, so those are shifted with their sign, whose copies are then masked off."""
    if name != "Shr" or not is_long(x):
        return _apply(name, x, count)
    if isinstance(count, Number):
        signed: Expression = Number(count.value, dtypes.int64)
        mask: Expression = Number(2 ** (64 - int(count.value)) - 1, x.dtype)
    else:
        signed = _as(count, dtypes.int64)
        mask = _apply("Sub", _apply("Shl", Number(2, x.dtype), _apply("BitwiseXor", count, 63)), 1)
    return _apply("BitwiseAnd", _as(_apply("ShrSE", _as(x, dtypes.int64), signed), x.dtype), mask)


def _shift(name: str, x: Expression, count: Expression) -> Expression:
    """A narrow integer needs no case of its own: what passes its width is wrapped away, or is its sign."""
    width = 8 * x.dtype.itemsize
    if isinstance(count, Number) and 0 <= count.value < width:
        return _shifted(name, x, count)
    inside = _apply("BitwiseAnd", count, width - 1)
    is_outside = _apply("NotEqual", inside, count)
    if name == "ShrSE":
        return _apply(name, x, _select(is_outside, width - 1, count))
    return _select(is_outside, 0, _shifted(name, x, inside))


def _log2(x: Expression) -> Expression:
    wide = _as(x, dtypes.float32)
    estimate = _apply("Mul", _apply("Log", wide), math.log2(math.e))
    whole = _apply("NearbyInt", estimate)
    return _select(_apply("Equal", _apply("Exp2", whole), wide), whole, estimate)


def _saturated(x: Expression, dtype: dtypes.dtype) -> Expression:
    x, limits = _as(x, dtypes.float32), np.iinfo(dtype.as_numpy())
    highest = float(np.nextafter(np.float32(limits.max + 1), np.float32(0)))
    inside = _apply("Clamp", _select(_apply("IsNaN", x), 0, x), limits.min, highest)
    whole = _as(_apply("Trunc", inside), _WIDER.get(dtype, dtype))
    return whole if dtype in _WIDER else _select(_apply("Gt", x, highest), limits.max, whole)


def _cast(x: Expression, dtype: dtypes.dtype) -> Expression:
    if dtype is dtypes.bool and x.dtype is not dtype:
        return _apply("NotEqual", x, 0)
    if _is_float(x) and dtype.is_int:
        return _saturated(x, dtype)
    if dtype is dtypes.float16 and x.dtype.is_int:
        return _as(x, dtypes.float32)
    return _as(x, _WIDER.get(dtype, dtype))


def _direct(**by_class: OpFunction[..., Tensor]) -> dict[OpKind, Callable[..., Expression]]:
    """The ops that one class of `popops::expr` does just as popxl defines them."""
    return {op.kind: functools.partial(_apply, name) for name, op in by_class.items()}


def _ordering(name: str) -> Callable[..., Expression]:
    return lambda *xs: _apply(name, *(_as(x, dtypes.int32) if x.dtype is dtypes.bool else x for x in xs))


def _bitwise(name: str, on_bool: str) -> Callable[..., Expression]:
    return lambda *xs: _apply(on_bool if xs[0].dtype is dtypes.bool else name, *xs)


def _rounding(name: str) -> Callable[[Expression], Expression]:
    return lambda x: _apply(name, x) if _is_float(x) else x


_FORMS: dict[OpKind, Callable[..., Expression]] = {
    **_direct(Add=ops.add, Sub=ops.sub, Mul=ops.mul),
    **_direct(Exp=ops.exp, Expm1=ops.expm1, Log=ops.log, Log1p=ops.log1p, Sin=ops.sin, Cos=ops.cos),
    **_direct(Tanh=ops.tanh, Erf=ops.erf, Sigmoid=ops.sigmoid, GeluErf=ops.geluerf),
    **_direct(Equal=ops.equal, IsNaN=ops.isnan, IsInf=ops.isinf, IsFinite=ops.isfinite),
    **_direct(And=ops.logical_and, Or=ops.logical_or, Not=ops.logical_not),
    ops.greater.kind: _ordering("Gt"),
    ops.greater_equal.kind: _ordering("Gte"),
    ops.bitwise_and.kind: _bitwise("BitwiseAnd", "And"),
    ops.bitwise_or.kind: _bitwise("BitwiseOr", "Or"),
    ops.bitwise_xor.kind: _bitwise("BitwiseXor", "NotEqual"),
    ops.bitwise_not.kind: _bitwise("BitwiseNot", "Not"),
    ops.floor.kind: _rounding("Floor"),
    ops.ceil.kind: _rounding("Ceil"),
    ops.round.kind: _rounding("NearbyInt"),
    ops.negate.kind: _negate,
    ops.abs.kind: lambda x: _apply("Abs", x) if x.dtype.is_signed else x,
    ops.sign.kind: lambda x: _apply(
        "Sub", _as(_apply("Gt", x, 0), x.dtype), _as(_apply("Lt", x, 0), x.dtype)
    ),
    ops.div.kind: _divide,
    ops.fmod.kind: _remainder,
    ops.pow.kind: _power,
    ops.sqrt.kind: _root,
    greatest.kind: _extreme("Max", loses="Lt"),
    least.kind: _extreme("Min", loses="Gt"),
    ops.shift_left.kind: lambda x, count: _shift("Shl", x, count),
    ops.shift_right.kind: lambda x, count: _shift("ShrSE" if x.dtype.is_signed else "Shr", x, count),
    ops.log2.kind: _log2,
    ops.where.kind: _select,
}

EXPRESSION_KINDS = frozenset({*_FORMS, ops.cast.kind})


def expression_of(instruction: Instruction) -> Expression:
    """The value of an instruction of one of the EXPRESSION_KINDS."""
    *operands, result = instruction.operands
    arguments, kind = map(_operand, operands), instruction.kind
    value = _cast(next(arguments), result.dtype) if kind is ops.cast.kind else _FORMS[kind](*arguments)
    return _as(value, result.dtype)


def terms_in(expression: Expression) -> list[Expression]:
    """All its parts from left to right, each before its arguments."""
    terms, pending = [], [expression]
    while pending:
        terms.append(term := pending.pop())
        if isinstance(term, Node):
            pending += term.arguments[::-1]
    return terms


def views_in(expression: Expression) -> list[View]:
    """The tensors that an expression reads, each once."""
    return list(dict.fromkeys(term for term in terms_in(expression) if isinstance(term, View)))


def size_of(expression: Expression) -> int:
    """The number of operations."""
    return 1 + sum(map(size_of, expression.arguments)) if isinstance(expression, Node) else 0


def substituted(expression: Expression, replace: Callable[[View], Expression]) -> Expression:
    """The expression with another in place of each tensor. A cast that is left with nothing to do goes."""
    if not isinstance(expression, Node):
        return replace(expression) if isinstance(expression, View) else expression
    arguments = tuple([substituted(x, replace) for x in expression.arguments])
    if expression.name == "Cast":
        return _as(arguments[0], expression.dtype)
    return expression._replace(arguments=arguments)
