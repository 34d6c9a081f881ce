"""An Ir as Graphviz text."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import quote

from popxl._base.durable import replace_file
from popxl._ir.display.listing import printable
from popxl._ir.graph import Graph

if TYPE_CHECKING:
    from popxl._ir.ir import Ir

_CHECKS_VARIABLE = "POPART_DOT_CHECKS"


def _label(*lines: str) -> str:
    """A quoted string in which the user's text stays text."""
    escaped = (
        printable(line).replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;") for line in lines
    )
    return '"' + "\\n".join(escaped) + '"'


def _cluster(graph: Graph, number: int) -> Iterator[str]:
    nodes = {t: f"t{number}_{index}" for index, t in enumerate(graph.tensors)}
    outputs = set(graph.outputs)
    yield f"  subgraph cluster_{number} {{"
    yield f"    label={_label(graph.name or 'main')};"
    for t, node in nodes.items():
        style = ", style=bold" if t.producer is None or t in outputs else ""
        yield f"    {node} [shape=ellipse{style}, label={_label(t.name, str(t.spec))}];"
    for op in graph.ops:
        lines = [op.name, *(callee.name for callee in op.called_graphs), f"{op.source.short}, {op.placement}"]
        yield f"    op{op.id} [shape=box, label={_label(*lines)}];"
        yield from (f"    {nodes[t]} -> op{op.id};" for t in op.inputs)
        yield from (f"    op{op.id} -> {nodes[t]};" for t in op.outputs)
        yield from (f"    op{earlier.id} -> op{op.id} [style=dashed];" for earlier in op.constraints)
    yield "  }"


def to_dot(ir: Ir) -> str:
    """A cluster per graph, with a box per op. Dashed edges are ordering constraints."""
    clusters = (line for number, graph in enumerate(ir.graphs) for line in _cluster(graph, number))
    return "\n".join(["digraph ir {", *clusters, "}", ""])


def checkpoint(ir: Ir, check: str, save_dir: str | os.PathLike[str] | None) -> None:
    """Write `<logDir>/<check>_all.dot` if the check is enabled. With no checks chosen anywhere, all are."""
    if _CHECKS_VARIABLE not in os.environ and not ir.options.dotChecks:
        ir.options.dotChecks = {"ALL"}
    if save_dir is not None:
        Path(save_dir).mkdir(parents=True, exist_ok=True)
        ir.options.logDir = os.fspath(save_dir)
    write_if_enabled(ir, str(check))


def write_if_enabled(ir: Ir, check: str) -> None:
    """As `checkpoint`, but only if this check has been chosen."""
    chosen = [*ir.options.dotChecks, *os.environ.get(_CHECKS_VARIABLE, "").split(":")]
    if {"ALL", check.upper()}.isdisjoint(name.upper() for name in chosen if name):
        return
    stem = "".join(quote(c, safe="") if c in "/\\" or not c.isprintable() else c for c in check)
    replace_file(Path(ir.options.logDir, f"{stem}_all.dot"), to_dot(ir))
