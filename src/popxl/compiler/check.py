"""Faults of a graph that edits, or sites left incomplete, can leave behind."""

from __future__ import annotations

from popxl.errors import CoreError
from popxl.graph import Graph
from popxl.op import Op
from popxl.ops.remote import ENTRY_TRANSFERS
from popxl.tensor import Constant


def check_graph(graph: Graph) -> int:
    """Raise CoreError unless the graph can run. Returns the number of IPUs that its ops span."""
    if graph is graph.main_graph and graph.inputs:
        first = graph.inputs[0]
        raise CoreError(
            f"the main graph has the input {first.name}, made at {first.source}, but nothing can call it. "
            "Use ops.host_load or a variable"
        )
    highest = 0
    for op in graph.ops:
        for earlier in op.predecessors:
            if not earlier.precedes(op):
                raise CoreError(
                    f"the {op.kind} at {op.source} was inserted ahead of the {earlier.kind} at {earlier.source}, "
                    "which it must follow"
                )
        _check_sites(op)
        if op.definition in ENTRY_TRANSFERS:
            _check_entry(op)
        if op.definition.placements:
            highest = max(
                highest, *(place.ipu for places in op.definition.placements(op) for place in places)
            )
        highest = max(highest, op.ipu)
    return highest + 1


def _check_entry(transfer: Op) -> None:
    """A remote buffer may change after its transfers are made, so only now is it known whether they fit."""
    buffer, offset = transfer.channel, transfer.operands["offset"]
    moved = transfer.outputs[0] if transfer.outputs else transfer.operands["t"]
    if (moved.dtype, moved.shape) != (buffer.tensor_dtype, buffer.tensor_shape):
        raise CoreError(
            f"the {transfer.kind} at {transfer.source} moves {moved.spec}, but its buffer has become {buffer}"
        )
    if isinstance(offset, Constant) and not 0 <= offset.data.item() < buffer.entries:
        raise CoreError(
            f"the {transfer.kind} at {transfer.source} has the offset {offset.data.item()}, but the entries of "
            f"the buffer made at {buffer._source} are 0 to {buffer.entries - 1}. Raise its `entries`"
        )


def _check_sites(op: Op) -> None:
    for callee, arguments in op.sites:
        if len(arguments) != len(callee.graph._inputs):
            missing = ", ".join(t.name for t in callee.graph.inputs if t not in callee.inputs)
            raise CoreError(
                f"the {op.kind} at {op.source} gives {callee.graph._title} no argument for its inputs {missing}. "
                "Bind them with the site's bind_input"
            )
