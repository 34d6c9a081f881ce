"""Prints a kernel of the loop IR as a C++ vertex, in terms of the functions in `runtime/codelets.cc.in`."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from popxl import dtypes, ops
from popxl.backends.poplar import cpp
from popxl.dtype_sets import FLOAT8, numeric_dtype
from popxl.loop_ir import nodes
from popxl.loop_ir.listing import index_text
from popxl.ops.arithmetic import greatest, least

_TYPES = {
    dtypes.bool: "bool",
    dtypes.int8: "signed char",
    dtypes.int16: "short",
    dtypes.int32: "int",
    dtypes.int64: "long long",
    dtypes.uint16: "unsigned short",
    dtypes.uint32: "unsigned",
    dtypes.uint64: "unsigned long long",
    dtypes.float16: "half",
    dtypes.float32: "float",
    **dict.fromkeys((dtypes.uint8, *FLOAT8), "unsigned char"),
}

# A function's name, or an operator.
_ON_ALL = {
    ops.equal.kind: "==",
    ops.greater.kind: ">",
    ops.greater_equal.kind: ">=",
    ops.sign.kind: "sign",
    greatest.kind: "greatest",
    least.kind: "least",
}
_ARITHMETIC = {ops.add.kind: "+", ops.sub.kind: "-", ops.mul.kind: "*"}
_AS_IN_CMATH = (
    ops.abs,
    ops.sqrt,
    ops.pow,
    ops.fmod,
    ops.floor,
    ops.ceil,
    ops.exp,
    ops.log,
    ops.log2,
    ops.sin,
    ops.cos,
)
_ON_FLOATS = {
    **_ON_ALL,
    **_ARITHMETIC,
    **{
        op.kind: f"std::{op.kind.name}"
        for op in (*_AS_IN_CMATH, ops.tanh, ops.erf, ops.isnan, ops.isinf, ops.isfinite)
    },
    ops.div.kind: "/",
    ops.negate.kind: "-",
    ops.round.kind: "std::nearbyint",
}
_ON_INTEGERS = {
    **_ON_ALL,
    ops.add.kind: "plus",
    ops.sub.kind: "minus",
    ops.mul.kind: "times",
    ops.div.kind: "quotient",
    ops.fmod.kind: "modulo",
    ops.pow.kind: "power",
    ops.sqrt.kind: "root",
    ops.negate.kind: "negated",
    ops.abs.kind: "magnitude",
    ops.shift_left.kind: "shiftLeft",
    ops.shift_right.kind: "shiftRight",
    ops.bitwise_and.kind: "&",
    ops.bitwise_or.kind: "|",
    ops.bitwise_xor.kind: "^",
    ops.bitwise_not.kind: "~",
    **dict.fromkeys((ops.floor.kind, ops.ceil.kind, ops.round.kind), "+"),
}
_ON_BOOLS = {
    **_ON_ALL,
    **dict.fromkeys((ops.logical_and.kind, ops.bitwise_and.kind), "&&"),
    **dict.fromkeys((ops.logical_or.kind, ops.bitwise_or.kind), "||"),
    **dict.fromkeys((ops.logical_not.kind, ops.bitwise_not.kind), "!"),
    ops.bitwise_xor.kind: "!=",
}
# The operators that need no parentheses around an operand with one of these others: on its left, and on its right.
_TIGHTER = {"+": ("+-*/", "*/"), "-": ("+-*/", "*/"), "*": ("*/", ""), "/": ("*/", "")}


def _converted(text: str, dtype: dtypes.dtype) -> str:
    name = _TYPES[dtype]
    return f"static_cast<{name}>({text})" if " " in name else f"{name}({text})"


def _number(value: float, dtype: dtypes.dtype) -> str:
    if dtype in FLOAT8 or (dtype is dtypes.float16 and not math.isfinite(value)):
        bits = dtypes.uint8 if dtype in FLOAT8 else dtypes.uint16
        pattern = np.array(value, numeric_dtype(dtype)).view(bits.as_numpy()).item()
        return f"bitsAs<{_TYPES[dtype]}>({_number(pattern, bits)})"
    text = cpp.literal(value, dtype)
    return text if dtype.itemsize >= 4 or dtype is dtypes.bool else _converted(text, dtype)


def _index(index: nodes.Index) -> str:
    return index_text(
        index, lambda t: t.name if isinstance(t, nodes.Counter) else f"guard({t.value.name}, {t.count})"
    )


def _symbol(value: nodes.Expression) -> str:
    """What computes an expression, if it is in the tables."""
    if not isinstance(value, nodes.Apply):
        return ""
    dtype = value.arguments[-1].dtype
    if dtype in (dtypes.uint32, dtypes.uint64) and value.kind in _ARITHMETIC:
        return _ARITHMETIC[value.kind]
    table = _ON_BOOLS if dtype is dtypes.bool else _ON_INTEGERS if dtype.is_int else _ON_FLOATS
    return "?" if value.kind is ops.where.kind else table.get(value.kind, "")


def _operand(value: nodes.Expression, tighter: str = "") -> str:
    symbol, text = _symbol(value), _text(value)
    is_bare = not symbol or symbol[0].isalpha() or symbol in tighter
    return text if is_bare and not text.startswith("-") else f"({text})"


def _text(value: nodes.Expression) -> str:
    """An expression that has exactly its dtype's C++ type."""
    if isinstance(value, nodes.Number):
        return _number(value.value, value.dtype)
    if isinstance(value, nodes.Scalar):
        return value.name
    if isinstance(value, nodes.Load):
        return f"{value.array.name}[{_index(value.index)}]"
    if isinstance(value, nodes.Position):
        return _converted(_index(value.index), value.dtype)
    first, dtype, symbol = value.arguments[0], value.dtype, _symbol(value)
    if value.kind is ops.bitcast.kind:
        return f"bitsAs<{_TYPES[dtype]}>({_text(first)})"
    if value.kind is ops.cast.kind:
        is_direct = dtypes.float16 not in (first.dtype, dtype) or dtypes.float32 in (first.dtype, dtype)
        text = _text(first) if is_direct else f"float({_text(first)})"
        saturates = first.dtype.is_floating_point and dtype.is_int
        return f"saturated<{_TYPES[dtype]}>({text})" if saturates else _converted(text, dtype)
    if symbol == "?":
        return "{} ? {} : {}".format(*map(_operand, value.arguments))
    if symbol[0].isalpha():
        return f"{symbol}({', '.join(map(_text, value.arguments))})"
    if len(value.arguments) == 1:
        text = symbol + _operand(first)
    else:
        text = f" {symbol} ".join(map(_operand, value.arguments, _TIGHTER.get(symbol, ("", ""))))
    return _converted(text, dtype) if dtype.is_int and dtype.itemsize < 4 else text  # which C++ has promoted


def _lines(body: list[nodes.Statement]) -> Iterator[str]:
    for statement in body:
        if isinstance(statement, nodes.Let):
            yield f"const {_TYPES[statement.target.dtype]} {statement.target.name} = {_text(statement.value)};"
        elif isinstance(statement, nodes.Assign):
            yield f"{_text(statement.target)} = {_text(statement.value)};"
        elif isinstance(statement, nodes.For):
            name, count = statement.counter.name, statement.counter.count
            yield f"for ({'int' if count < 2**31 else 'long long'} {name} = 0; {name} < {count}; ++{name}) {{"
        elif isinstance(statement, nodes.Return):
            yield "return true;"
        else:
            yield f"{'if' if isinstance(statement, nodes.If) else 'while'} ({_text(statement.condition)}) {{"
        blocks = nodes.blocks_of(statement)
        for is_else, block in enumerate(blocks):
            yield from ["} else {"] if is_else and block else []
            yield from (f"  {line}" for line in _lines(block))
        yield from ["}"] if blocks else []


def fields_of(kernel: nodes.Kernel) -> list[nodes.Array]:
    """The arrays that are fields: the operands that have elements, and then the scratch arrays."""
    return [array for array in (*kernel.operands, *kernel.arrays) if array.size and array.role != "local"]


def vertex_class(name: str, kernel: nodes.Kernel, note: str) -> str:
    """The definition of a vertex whose fields are all contiguous."""
    fields = [
        f"  {'Input' if array.role == 'input' else 'Output'}<Vector<{_TYPES[array.dtype]}>> {array.name};"
        f"  // {array.size}{', scratch' * (array.role == 'scratch')}"
        for array in fields_of(kernel)
    ]
    own = [f"{_TYPES[a.dtype]} {a.name}[{a.size}];" for a in kernel.arrays if a.role == "local"]
    own += [f"{_TYPES[v.dtype]} {v.name} = {_number(0, v.dtype)};" for v in kernel.variables]
    body = [f"    {line}" for line in (*own, *_lines(kernel.body), "return true;")]
    header = [f"// {note}", f"class {name} : public Vertex {{", " public:"]
    return "\n".join([*header, *fields, "", "  bool compute() {", *body, "  }", "};\n"])
