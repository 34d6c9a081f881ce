"""Checks for the errors that show only once an Ir is complete."""

from __future__ import annotations

from popxl._ir import Constant, Graph, Ir, Op, Variable
from popxl._ir.tensor.variables import RemoteEntry
from popxl.errors import CoreError
from popxl.hardware.chips import Chip
from popxl.ops.remote import ENTRY_TRANSFERS
from popxl.ops.tiles import check_tiles_exist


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
        _check_arguments(op)
        if op.definition.on_tiles:
            io_tiles, subject = graph.ir.options.numIOTiles, f"the {op.kind} at {op.source}"
            check_tiles_exist(op.attributes["tiles"], Chip().tiles - io_tiles, io_tiles, subject)
        if op.definition in ENTRY_TRANSFERS:
            _check_entry(op)
        for places in op.definition.placements(op) if op.definition.placements else ():
            highest = max([highest, *(place.ipu for place in places)])
        highest = max(highest, op.ipu)
    return highest + 1


def check_variables(ir: Ir) -> None:
    """Raise CoreError unless each variable fits the final replication factor, and its remote buffer."""
    occupants: dict[RemoteEntry, Variable] = {}
    for variable in ir.main_graph.variables:
        grouping = variable.replica_grouping
        if grouping.num_replicas != ir.replication_factor:
            raise CoreError(
                f"the grouping of {variable.name}, made at {variable.source}, is of {grouping.num_replicas} "
                f"replicas, but there are {ir.replication_factor}. Set the replication factor first"
            )
        if variable.remote_entry is not None:
            _check_remote_variable(variable, variable.remote_entry)
            other = occupants.setdefault(variable.remote_entry._replace(sharded=False), variable)
            if other is not variable:
                raise CoreError(
                    f"{other.name} ({other.source}) and {variable.name} ({variable.source}) live in the same "
                    "entry of one remote buffer, so one would overwrite the other. Give each its own offset"
                )


def _check_remote_variable(variable: Variable, entry: RemoteEntry) -> None:
    subject, buffer = f"the remote variable {variable.name}, made at {variable.source},", entry.buffer
    for user in variable.consumers:
        remedy = "Load it with ops.remote_load" if entry.shard is None else "Use its shard"
        raise CoreError(f"{subject} cannot be an operand of the {user.kind} at {user.source}. {remedy}")
    if not 0 <= entry.offset < buffer.entries:
        raise CoreError(
            f"{subject} has the offset {entry.offset}, but its buffer's entries are 0 to {buffer.entries - 1}"
        )
    own, stored = variable.dtype, buffer.tensor_dtype
    if own is not stored and not (own.is_int and stored.is_int and own.itemsize == stored.itemsize):
        raise CoreError(f"{subject} is {own.name}, but its buffer holds {stored.name}")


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
            f"the buffer made at {buffer.source} are 0 to {buffer.entries - 1}. Raise its `entries`"
        )


def _check_arguments(op: Op) -> None:
    for callee, arguments in op.sites:
        if len(arguments) != len(callee.graph.inputs):
            missing = ", ".join(t.name for t in callee.graph.inputs if t not in callee.inputs)
            raise CoreError(
                f"the {op.kind} at {op.source} gives {callee.graph.title} no argument for its inputs {missing}. "
                "Bind them with the call site's bind_input"
            )
