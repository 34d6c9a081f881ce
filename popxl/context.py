"""The with-blocks that say where new ops go."""

from popxl._ir.context import (
    gcg,
    get_current_context,
    get_current_graph,
    get_ir,
    get_main_graph,
    gir,
    gmg,
    in_sequence,
    io_tiles,
    ipu,
    name_scope,
    no_backprop,
    op_debug_context,
)

__all__ = [
    "gcg",
    "get_current_context",
    "get_current_graph",
    "get_ir",
    "get_main_graph",
    "gir",
    "gmg",
    "in_sequence",
    "io_tiles",
    "ipu",
    "name_scope",
    "no_backprop",
    "op_debug_context",
]
