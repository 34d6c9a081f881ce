"""Marks matmuls for Poplar's fully-connected passes, which only the Poplar back end acts on.

The mark changes no value and no estimate.
"""

from __future__ import annotations

import popxl
from popxl.editing import callees_first
from popxl_addons.graph import GraphWithNamedArgs

__all__ = ["disable_fc_pass", "enable_fc_pass"]


def _mark(graph: popxl.Ir | popxl.Graph | GraphWithNamedArgs, enabled: bool) -> None:
    root = graph.graph if isinstance(graph, GraphWithNamedArgs) else graph
    for below in root.graphs if isinstance(root, popxl.Ir) else callees_first(root):
        for op in below.ops:
            if op.is_a(popxl.ops.matmul, popxl.ops.matmul_pow2scaled):
                op.tags["use_fc_pass"] = enabled


def disable_fc_pass(graph: popxl.Ir | popxl.Graph | GraphWithNamedArgs) -> None:
    """Set `tags["use_fc_pass"]` to False on the matmuls of an Ir, or of a graph and those that it calls."""
    _mark(graph, False)


def enable_fc_pass(graph: popxl.Ir | popxl.Graph | GraphWithNamedArgs) -> None:
    """Set `tags["use_fc_pass"]` to True on the matmuls of an Ir, or of a graph and those that it calls."""
    _mark(graph, True)
