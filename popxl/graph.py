"""Graphs: ordered lists of ops with inputs and outputs."""

from popxl._ir.graph import Graph

__all__ = ["Graph"]
