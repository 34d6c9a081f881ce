"""Sets, IPU by IPU, how much memory the planner may give to one op. No value changes."""

from __future__ import annotations

from collections.abc import Iterable

import popxl

__all__ = ["set_available_memory_proportion_by_ipu", "set_graph_available_memory_proportion_by_ipu"]

_HINT = "available_memory_proportion"


def _set(graphs: Iterable[popxl.Graph], proportions: Iterable[float]) -> None:
    by_ipu = dict(enumerate(proportions))
    if not by_ipu or not all(0 <= proportion <= 1 for proportion in by_ipu.values()):
        raise ValueError(f"expected one or more proportions from 0 to 1, not {list(by_ipu.values())}")
    for op in (op for graph in graphs for op in graph.ops):
        if _HINT in op.attributes:
            popxl.editing.set_hint(op, _HINT, by_ipu.get(op.ipu, by_ipu[0]))


def set_graph_available_memory_proportion_by_ipu(graph: popxl.Graph, proportions: Iterable[float]) -> None:
    """Give the graph's own matmuls, convolutions, gathers and scatters the proportion listed for their IPU.

    IPUs beyond the list get its first entry.
    """
    _set([graph], proportions)


def set_available_memory_proportion_by_ipu(ir: popxl.Ir, proportions: Iterable[float]) -> None:
    """`set_graph_available_memory_proportion_by_ipu` for every graph that exists so far."""
    _set(ir.graphs, proportions)
