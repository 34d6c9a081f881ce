"""Remote buffers as ordinary memory, for the back ends that have no other kind."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable

from popxl._ir import Buffer, Constant, Graph, Ir, OpKind, RemoteBuffer, Variable, View
from popxl._ir.tensor.variables import RemoteEntry
from popxl.compiler.emitter import gather_instruction, scatter_instruction
from popxl.compiler.program import (
    READ,
    UPDATE,
    WRITE,
    Function,
    Instruction,
    Program,
    copy_instruction,
    functions_under,
)
from popxl.compiler.shared_buffers import Use, with_shared_buffers
from popxl.ops.remote import ENTRY_TRANSFERS, check_offset, remote_store

# The entries of a *lent* table may be in the host's arrays. The first kind reads one, wherever it is. The second
# follows a store, and says that the table has the entry from now on. Their operands are the table and the offset.
LOAD_ENTRY, OWN_ENTRY = OpKind("load_entry", exact=True), OpKind("own_entry", exact=True)


def remote_tables(graphs: Iterable[Graph]) -> dict[RemoteBuffer, Buffer]:
    """One replica's storage for each buffer that the graphs use, in creation order. Axis 0 counts entries."""
    used = {op.channel for graph in graphs for op in graph.ops if op.definition in ENTRY_TRANSFERS}
    return {
        remote: Buffer(remote.tensor_dtype, (remote.entries, *remote.tensor_shape), "remote")
        for remote in sorted(used, key=lambda remote: remote.remote_buffer_id)
    }


def constant_offset(transfer: Instruction) -> int | None:
    """The entry that a remote load or store moves, if that is known before the run."""
    offset: View = transfer.named["offset"]
    if offset.buffer.role == "constant" and isinstance(offset.buffer.tensor, Constant):
        return int(offset.buffer.tensor.data.flat[offset.offset])
    return None


def _remote_variables(ir: Ir) -> dict[Variable, RemoteEntry]:
    variables = (t for t in ir.main_graph.tensors if isinstance(t, Variable))
    return {v: entry for v in variables if (entry := v.remote_entry) and entry.shard is None}


def unstored_variables(program: Program, ir: Ir) -> set[Variable]:
    """The remote variables whose entries no store can reach."""
    stored: dict[RemoteBuffer, set[int | None]] = {}
    for function in functions_under(program.lowered_main) if program.remote_buffers else ():
        for store in (i for i in function.body if i.kind is remote_store.kind):
            stored.setdefault(store.attributes["remote_buffer"], set()).add(constant_offset(store))

    def is_stored(entry: RemoteEntry) -> bool:
        count = -(-(entry.length or 1) // max(1, math.prod(entry.buffer.tensor_shape)))
        return not stored.get(entry.buffer, set()).isdisjoint(
            [None, *range(entry.offset, entry.offset + count)]
        )

    return {variable for variable, entry in _remote_variables(ir).items() if not is_stored(entry)}


def tables_to_lend(program: Program, ir: Ir) -> set[RemoteBuffer]:
    """The buffers that hold a variable which is better left in its host copy: one that is mapped, or never stored."""
    unstored = unstored_variables(program, ir)
    return {
        entry.buffer
        for variable, entry in _remote_variables(ir).items()
        if 0 not in entry.buffer.tensor_shape and (variable in unstored or variable.host_copy.is_mapped)
    }


def with_local_tables(program: Program, lent: Collection[RemoteBuffer] = ()) -> Function:
    """The entry function, with copies, gathers and scatters in place of remote loads and stores."""

    def rewrite(instruction: Instruction, use: Use) -> list[Instruction]:
        if instruction.kind not in ENTRY_TRANSFERS:
            return [instruction]
        return _as_local(instruction, program, use, instruction.attributes["remote_buffer"] in lent)

    return with_shared_buffers(program.main, rewrite)


def _as_local(transfer: Instruction, program: Program, use: Use, is_lent: bool) -> list[Instruction]:
    stores, where = transfer.kind is remote_store.kind, (transfer.origin, transfer.placement)
    remote = transfer.attributes["remote_buffer"]
    table = use(program.remote_buffers[remote], UPDATE if stores else READ)
    tensor: View = transfer.named.get("t") or transfer.results[0]
    entries, known, offset = table.shape[0], constant_offset(transfer), transfer.named["offset"].reshape(())
    checks = []
    if known is not None and 0 <= known < entries:
        entry = table.slice(0, range(known, known + 1)).reshape(tensor.shape)
        move = copy_instruction(entry, tensor, *where) if stores else copy_instruction(tensor, entry, *where)
    else:
        limits = {"entries": entries, "transfer": str(transfer.origin)}
        checks.append(Instruction(check_offset.kind, (offset,), READ, ("offset",), limits, *where))
        index, row = offset.broadcast((1,) * len(table.shape)), tensor.broadcast((1, *tensor.shape))
        move = (
            scatter_instruction(table, index, row, *where)
            if stores
            else gather_instruction(row, table, index, *where)
        )
    if not is_lent:
        return [*checks, move]
    rest = ("table", "offset"), {"remote_buffer": remote}, *where
    if stores:
        return [*checks, move, Instruction(OWN_ENTRY, (table, offset), UPDATE + READ, *rest)]
    return [*checks, Instruction(LOAD_ENTRY, (table, offset, tensor), READ + READ + WRITE, *rest)]
