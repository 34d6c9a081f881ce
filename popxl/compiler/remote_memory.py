"""Remote buffers as ordinary memory, for the back ends that have no other kind.

A function takes each buffer that it reaches as one more parameter. Every pass then sees a transfer, however
deep in a call, as a read or write of an operand, and keeps it in order like any other.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping

from popxl._ir import Buffer, Constant, Graph, RemoteBuffer, View
from popxl.compiler.emitter import gather_instruction, scatter_instruction
from popxl.compiler.program import READ, UPDATE, Function, Instruction, Program, copy_instruction
from popxl.ops.remote import ENTRY_TRANSFERS, check_offset, remote_store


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


def with_local_tables(program: Program) -> Function:
    """The entry function, with copies, gathers and scatters in place of remote loads and stores."""
    rewritten: dict[Function, _Rewriter] = {}
    for function in program.functions:
        rewritten[function] = _Rewriter(function, program, rewritten)
    return rewritten[program.main].function


class _Rewriter:
    """Rewrites one function.

    Attributes:
        function: The result.
        modes: How it uses each remote buffer, in the order of its new parameters.
    """

    def __init__(self, old: Function, program: Program, callees: Mapping[Function, _Rewriter]) -> None:
        self._program, self._callees, self._is_main = program, callees, old is program.main
        self._tables: dict[RemoteBuffer, Buffer] = {}
        self.modes: dict[RemoteBuffer, str] = {}
        body = []
        for instruction in old.body:
            if instruction.kind in ENTRY_TRANSFERS:
                body += _as_local(instruction, self._table)
            else:
                body.append(self._call_site(instruction) if instruction.callees else instruction)
        added = {} if self._is_main else {self._tables[remote]: mode for remote, mode in self.modes.items()}
        self.function = Function(old.name, {**old.parameters, **added}, body)

    def _table(self, remote: RemoteBuffer, mode: str) -> View:
        if remote not in self._tables:
            table = self._program.remote_buffers[remote]
            self._tables[remote] = table if self._is_main else Buffer(table.dtype, table.shape, "parameter")
        if self.modes.get(remote) != UPDATE:
            self.modes[remote] = mode
        return self._tables[remote].whole()

    def _call_site(self, call_site: Instruction) -> Instruction:
        calls = call_site.calls()
        done = len(call_site.operands) - sum(len(arguments) for _, arguments in calls)
        operands, modes = list(call_site.operands[:done]), call_site.modes[:done]
        for callee, arguments in calls:
            added = self._callees[callee].modes
            operands += [*arguments, *(self._table(remote, mode) for remote, mode in added.items())]
            modes += call_site.modes[done : done + len(arguments)] + "".join(added.values())
            done += len(arguments)
        callees = tuple(self._callees[callee].function for callee in call_site.callees)
        return call_site._replace(operands=tuple(operands), modes=modes, callees=callees)


def _as_local(transfer: Instruction, table_of: Callable[[RemoteBuffer, str], View]) -> list[Instruction]:
    stores, where = transfer.kind is remote_store.kind, (transfer.origin, transfer.placement)
    table = table_of(transfer.attributes["remote_buffer"], UPDATE if stores else READ)
    tensor: View = transfer.named.get("t") or transfer.results[0]
    entries, known = table.shape[0], constant_offset(transfer)
    if known is not None and 0 <= known < entries:
        entry = table.slice(0, range(known, known + 1)).reshape(tensor.shape)
        target, source = (entry, tensor) if stores else (tensor, entry)
        return [copy_instruction(target, source, *where)]

    offset = transfer.named["offset"].reshape(())
    limits = {"entries": entries, "transfer": str(transfer.origin)}
    check = Instruction(check_offset.kind, (offset,), READ, ("offset",), limits, *where)
    index, row = offset.broadcast((1,) * len(table.shape)), tensor.broadcast((1, *tensor.shape))
    if stores:
        return [check, scatter_instruction(table, index, row, *where)]
    return [check, gather_instruction(row, table, index, *where)]
