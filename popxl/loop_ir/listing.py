"""Kernels as readable text."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from popxl._ir.display.listing import printable
from popxl.loop_ir import nodes


def index_text(index: nodes.Index, text_of: Callable[[nodes.Counter | nodes.Guarded], str]) -> str:
    """An Index as a sum, given the text of a term."""
    parts = [
        (by, text_of(term) if abs(by) == 1 else f"{abs(by)} * {text_of(term)}") for term, by in index.terms
    ]
    parts += [(index.offset, str(abs(index.offset)))] if index.offset else []
    parts.sort(key=lambda part: part[0] < 0)
    return "".join(f" {'-' if by < 0 else '+'} {text}" for by, text in parts).removeprefix(" + ") or "0"


def _term(term: nodes.Counter | nodes.Guarded) -> str:
    return term.name if isinstance(term, nodes.Counter) else f"guard({term.value.name}, {term.count})"


def _text(value: nodes.Expression) -> str:
    if isinstance(value, nodes.Apply):
        changes_type = value.dtype is not value.arguments[-1].dtype and value.dtype.name != "bool"
        return f"{value.kind.name}{f'<{value.dtype.name}>' * changes_type}({', '.join(map(_text, value.arguments))})"
    if isinstance(value, nodes.Load):
        return f"{value.array.name}[{index_text(value.index, _term)}]"
    if isinstance(value, nodes.Position):
        return f"{value.dtype.name}({index_text(value.index, _term)})"
    return value.name if isinstance(value, nodes.Scalar) else str(value.value)


def _lines(body: list[nodes.Statement]) -> Iterator[str]:
    for statement in body:
        if isinstance(statement, nodes.Let):
            yield f"let {statement.target.name}: {statement.target.dtype.name} = {_text(statement.value)}"
        elif isinstance(statement, nodes.Assign):
            yield f"{_text(statement.target)} = {_text(statement.value)}"
        elif isinstance(statement, nodes.For):
            yield f"for {'all ' * statement.independent}{statement.counter.name} < {statement.counter.count}:"
        elif isinstance(statement, nodes.Return):
            yield "return"
        else:
            yield f"{'if' if isinstance(statement, nodes.If) else 'while'} {_text(statement.condition)}:"
        for is_else, block in enumerate(nodes.blocks_of(statement)):
            yield from ["else:"] if is_else and block else []
            yield from (f"  {line}" for line in _lines(block))


def kernel_listing(kernel: nodes.Kernel) -> str:
    """The kernel's operands, its own storage, and then a line for each statement."""
    operands, arrays = (
        [f"{a.role} {a.name}: {a.dtype.name}[{a.size}]" for a in group]
        for group in (kernel.operands, kernel.arrays)
    )
    variables = [f"variable {variable.name}: {variable.dtype.name}" for variable in kernel.variables]
    header = f"kernel @{printable(kernel.name)}({', '.join(operands)}):"
    return "\n  ".join([header, *arrays, *variables, *_lines(kernel.body)])
