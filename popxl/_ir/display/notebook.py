"""Graphs as HTML tables, for notebooks. Styles are inline and follow the page's own text colour."""

from __future__ import annotations

import html
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from popxl._ir.display import listing
from popxl._ir.op import Op

if TYPE_CHECKING:
    from popxl._ir.graph import Graph
    from popxl._ir.ir import Ir

_MOST_ROWS, _MOST_GRAPHS, _MOST_ROWS_IN_IR, _LONGEST_CELL = 200, 30, 40, 240
_IPU_COLOURS = "#4c6fe0", "#13998a", "#dd7420", "#8f5bd4", "#d24d86", "#5d9630", "#1b8cc4", "#a98211"
# Jupyter would typeset what lies between the dollar signs of two constants. MathJax 2 and 3 each have a class.
_NO_MATHS = "tex2jax_ignore mathjax_ignore"
_CELL = "text-align:left;padding:2px 10px"


def _text(text: str) -> str:
    return html.escape(text if len(text) <= _LONGEST_CELL else text[:_LONGEST_CELL] + "...")


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _row(cells: Iterable[str], tag: str = "td") -> str:
    return "<tr>" + "".join(f'<{tag} style="{_CELL}">{cell}</{tag}>' for cell in cells) + "</tr>"


def _op_row(op: Op) -> str:
    colour = _IPU_COLOURS[op.placement.ipu % len(_IPU_COLOURS)]
    return _row(
        [
            _text(listing.results_text(op)),
            f"<b>{_text(listing.printable(op.kind))}</b>({_text(listing.arguments_text(op))})",
            f'<b style="color:{colour};white-space:nowrap">{op.placement}</b>',
            _text(listing.printable(op.source.short)),
        ]
    )


def _left_out(items: Sequence[object], shown: int, noun: str) -> list[str]:
    return (
        [_row([f"<i>and {len(items) - shown:,} more {noun}</i>", "", "", ""])] if len(items) > shown else []
    )


def _details(graph: Graph, most_rows: int, is_open: bool) -> str:
    ops, variables = graph.ops, graph.variables
    rows = [_row(["Results", "Op", "Place", "Line"], "th")]
    for variable in variables[: most_rows // 2]:
        source = _text(listing.printable(variable.source.short))
        rows.append(_row([_text(listing.declaration(variable)), "variable", "", source]))
    rows += _left_out(variables, most_rows // 2, "variables")
    rows += map(_op_row, ops[:most_rows])
    rows += _left_out(ops, most_rows, "ops")
    if graph.outputs:
        rows.append(_row(["", f"<b>return</b> {_text(', '.join(map(listing.use, graph.outputs)))}", "", ""]))
    return (
        f'<details class="{_NO_MATHS}"{" open" if is_open else ""}>'
        f"<summary><code>{_text(listing.signature(graph))}</code> {_counted(len(ops), 'op')}</summary>"
        f'<table style="font:12px monospace">{"".join(rows)}</table></details>'
    )


def graph_html(graph: Graph) -> str:
    """A row per variable and op, up to a limit."""
    return _details(graph, _MOST_ROWS, is_open=True)


def ir_html(ir: Ir) -> str:
    """The start of each graph, with all but the main one closed."""
    graphs, replicas = ir.graphs, ir.replication_factor
    parts = [
        f"<p><b>{ir!r}</b>: {_counted(len(graphs), 'graph')}, {_counted(replicas, 'replica')}</p>",
        *(_details(graph, _MOST_ROWS_IN_IR, graph is ir.main_graph) for graph in graphs[:_MOST_GRAPHS]),
    ]
    if len(graphs) > _MOST_GRAPHS:
        parts.append(f"<p><i>and {len(graphs) - _MOST_GRAPHS:,} more graphs</i></p>")
    return f"<div>{''.join(parts)}</div>"
