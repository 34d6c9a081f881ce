"""Edits to graphs, for writing transforms. Graphs stay editable, and a Session compiles a snapshot."""

from popxl._ir.graph import callees_first, storage_of, tagging
from popxl._ir.op import RECOMPUTED_TAG, STAGE_TAG
from popxl._ir.op_kind import Family
from popxl._ir.roles import set_role
from popxl.editing.call_sites import inline_call, site_info
from popxl.editing.cloning import beside, clone_ops, move_ops
from popxl.editing.custom import CustomOp, custom_op, expansion_of
from popxl.editing.ordering import (
    add_constraint,
    as_one_op,
    at_line,
    for_micro_batch,
    in_order,
    inserting,
    lasting_writes,
    on_behalf_of,
    scratch_arguments,
    unchecked_placement,
)
from popxl.editing.placing import set_ipu
from popxl.editing.rewiring import (
    erase_graph,
    erase_ops,
    remove_output,
    rename,
    replace_op,
    replace_uses,
    set_default_proportions,
    set_hint,
    set_partials_type,
)
from popxl.editing.stand_ins import StandIn, find_stand_in, stand_in, stand_in_advice

__all__ = [
    "RECOMPUTED_TAG",
    "STAGE_TAG",
    "CustomOp",
    "Family",
    "StandIn",
    "add_constraint",
    "as_one_op",
    "at_line",
    "beside",
    "callees_first",
    "clone_ops",
    "custom_op",
    "erase_graph",
    "erase_ops",
    "expansion_of",
    "find_stand_in",
    "for_micro_batch",
    "in_order",
    "inline_call",
    "inserting",
    "lasting_writes",
    "move_ops",
    "on_behalf_of",
    "remove_output",
    "rename",
    "replace_op",
    "replace_uses",
    "scratch_arguments",
    "set_default_proportions",
    "set_hint",
    "set_ipu",
    "set_partials_type",
    "set_role",
    "site_info",
    "stand_in",
    "stand_in_advice",
    "storage_of",
    "tagging",
    "unchecked_placement",
]
