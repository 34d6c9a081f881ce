"""Edits to graphs, for writing transforms. Graphs stay editable, and a Session compiles a snapshot."""

from popxl.editing.cloning import clone_ops, inline_call, move_ops
from popxl.editing.ordering import add_constraint, inserting
from popxl.editing.rewiring import erase_ops, remove_output, rename, replace_uses

__all__ = [
    "add_constraint",
    "clone_ops",
    "erase_ops",
    "inline_call",
    "inserting",
    "move_ops",
    "remove_output",
    "rename",
    "replace_uses",
]
