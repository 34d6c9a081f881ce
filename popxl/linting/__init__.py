"""Checks that a program that runs here will do the same on Graphcore's PopXL."""

from __future__ import annotations

from popxl._ir import Ir
from popxl._ir.graph import callees_first
from popxl.linting.activations import overwritten_activations
from popxl.linting.extensions import extensions_used
from popxl.linting.finding import Finding
from popxl.linting.moves import implicit_moves
from popxl.linting.ordering import real_writes, unordered_accesses
from popxl.linting.transfers import mismatched_transfers


def lint(ir: Ir) -> list[Finding]:
    """What may go wrong on Graphcore's PopXL, in source order. An empty list means that nothing was found.

    It looks for accesses that nothing orders, streams whose use does not match `num_host_transfers`, operands
    on another IPU than their op, activations that are overwritten before their gradient call, and anything that
    only this implementation has.
    """
    if not isinstance(ir, Ir):
        raise TypeError(f"lint needs an Ir, not {type(ir).__name__}")
    graphs = callees_first(ir.main_graph)
    written_by = real_writes(graphs)
    findings = [*unordered_accesses(graphs, written_by), *mismatched_transfers(graphs)]
    for graph in graphs:
        findings += [
            *implicit_moves(graph),
            *extensions_used(graph),
            *overwritten_activations(graph, written_by),
        ]
    return sorted(dict.fromkeys(findings), key=lambda finding: finding.source)
