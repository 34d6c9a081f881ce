"""Proves that a kernel keeps to its own arrays, and checks its types."""

from __future__ import annotations

from collections.abc import Iterator

from popxl import dtypes, ops
from popxl.errors import InternalError
from popxl.loop_ir import nodes


def verify_kernel(kernel: nodes.Kernel) -> None:
    """Raise InternalError unless every index is in range, whatever the data. No kernel is printed without this."""
    for fault in _faults(kernel.body, {*kernel.operands, *kernel.arrays, *kernel.variables}):
        raise InternalError(f"a kernel {fault}:\n{kernel}")


def _faults(body: list[nodes.Statement], outer: set[object]) -> Iterator[str]:
    known = set(outer)
    for statement in body:
        for expression in nodes.expressions_in(statement):
            yield from _expression_faults(expression, known)
        if isinstance(statement, nodes.Let | nodes.Assign):
            target = statement.target
            if target.dtype is not statement.value.dtype:
                yield f"puts {statement.value.dtype.name} in {target.dtype.name}"
            if isinstance(target, nodes.Load) and target.array.role == "input":
                yield f"writes its input {target.array.name}"
            known.add(target)
        elif isinstance(statement, nodes.If | nodes.While) and statement.condition.dtype is not dtypes.bool:
            yield "has a condition that is no bool"
        for block in nodes.blocks_of(statement):
            yield from _faults(
                block, known | {statement.counter} if isinstance(statement, nodes.For) else known
            )


def _expression_faults(expression: nodes.Expression, known: set[object]) -> Iterator[str]:
    named: list[nodes.Array | nodes.Scalar | nodes.Counter] = []
    if isinstance(expression, nodes.Load | nodes.Position):
        named += [term for term, _ in expression.index.terms if isinstance(term, nodes.Counter)]
        if any(term.count < 1 for term, _ in expression.index.terms):
            yield "has an index with an empty range"
    if isinstance(expression, nodes.Load):
        named.append(array := expression.array)
        low, high = expression.index.bounds()
        if low < 0 or high >= array.size:
            yield f"may reach from {low} to {high} in {array.name}, which has {array.size} elements"
    elif isinstance(expression, nodes.Scalar):
        named.append(expression)
    elif isinstance(expression, nodes.Apply) and expression.kind is ops.where.kind:
        types = [argument.dtype for argument in expression.arguments]
        if types != [dtypes.bool, expression.dtype, expression.dtype]:
            yield "chooses with the wrong types"
    yield from (f"uses {item.name} where it does not exist" for item in named if item not in known)
