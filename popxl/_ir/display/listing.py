"""Graphs as readable text."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from popxl._ir.context import Placement
from popxl._ir.op import EXCHANGE_TAG, Callee, Op
from popxl._ir.tensor.base import Constant, Tensor
from popxl._ir.tensor.variables import Variable

if TYPE_CHECKING:
    from popxl._ir.graph import Graph

_SHOWN_ELEMENTS = 4


def printable(text: str) -> str:
    """A user's name, quoted if it holds anything that would break a line of a listing."""
    return text if text.isprintable() else repr(text)


def attribute_texts(attributes: Mapping[str, Any]) -> list[str]:
    """`name=value` for each attribute that is set."""
    return [
        f"{name}={printable(repr(value))}"
        for name, value in attributes.items()
        if value is not None and not isinstance(value, Callee)
    ]


def constant_text(constant: Constant) -> str:
    """A small constant's value, or a large one's name."""
    if constant.nelms > _SHOWN_ELEMENTS or constant.data.dtype.names:
        return f"${printable(constant.name)}"
    return " ".join(str(constant.data[()]).split())


def use(t: Tensor) -> str:
    """A tensor as an operand."""
    return constant_text(t) if isinstance(t, Constant) else f"%{printable(t.name)}"


def declaration(t: Tensor) -> str:
    """A tensor with its type."""
    return f"%{printable(t.name)}: {t.spec}"


def results_text(op: Op) -> str:
    """What an op makes."""
    return ", ".join(map(declaration, op.outputs))


def arguments_text(op: Op) -> str:
    """An op's callees, operands and attributes."""
    by_ref = op.modified_inputs if op.definition.sites else ()
    arguments = [
        *(f"@{printable(graph.name)}" for graph in op.called_graphs),
        *(("&" if t in by_ref else "") + use(t) for t in op.inputs),
        *attribute_texts(op.attributes),
    ]
    return ", ".join(arguments)


def _line(op: Op) -> str:
    results = results_text(op)
    notes = [printable(op.source.short)]
    if op.placement != Placement():
        notes.append(str(op.placement))
    if op.constraints:
        notes.append("in sequence")
    if op.tag(EXCHANGE_TAG) is not None:
        notes.append(f"exchange {op.tag(EXCHANGE_TAG)}")
    applied = f"{printable(op.kind)}({arguments_text(op)})"
    return f"  {results}{' = ' if results else ''}{applied}  # {', '.join(notes)}"


def _variable_line(variable: Variable) -> str:
    entry, declared = variable.remote_entry, f"{declaration(variable)} = variable"
    if entry is not None and entry.shard is not None:
        declared += f", on the chip as {declaration(entry.shard)}"
    elif entry is not None:
        declared += f", {'sharded ' * entry.sharded}in entry {entry.offset} of {entry.buffer}"
    return f"  {declared}  # {printable(variable.source.short)}"


def signature(graph: Graph) -> str:
    """A graph's name and inputs."""
    by_ref = set(graph.by_ref_inputs)
    inputs = ", ".join(("&" if t in by_ref else "") + declaration(t) for t in graph.inputs)
    return f"graph @{printable(graph.name) or 'main'}({inputs})"


def graph_listing(graph: Graph) -> str:
    """A line per op with its types and source line. `&` marks what is passed by reference."""
    lines = [f"{signature(graph)}:"]
    lines += map(_variable_line, graph.variables)
    lines += map(_line, graph.ops)
    if graph.outputs:
        lines.append(f"  return {', '.join(map(use, graph.outputs))}")
    return "\n".join(lines)
