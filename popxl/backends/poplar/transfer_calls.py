"""Writes what moves data: to and from the host and remote buffers, between IPUs, and between replicas."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from popxl import dtypes, ops
from popxl._ir import OpKind, View
from popxl.backends.poplar.cpp import braces
from popxl.backends.poplar.elementwise_calls import keeps_layout, write_copy
from popxl.backends.poplar.support import COLLECTIVES
from popxl.backends.poplar.writer import HostCall, Writer
from popxl.compiler import Instruction
from popxl.compiler.program import for_ops
from popxl.compiler.remote_memory import constant_offset
from popxl.ops.collectives.primitives import all_gather_rows
from popxl.ops.remote import offset_refusal
from popxl.ops.transfers import call_host

_GCL_FUNCTIONS = {
    ops.collectives.replicated_all_reduce.kind: "allReduce",
    ops.collectives.replicated_reduce_scatter.kind: "reduceScatter",
    all_gather_rows.kind: "allGather",
}


def _stream(w: Writer, instruction: Instruction) -> None:
    (t,) = instruction.operands
    name = "load" if instruction.kind is ops.host_load.kind else "store"
    if t.size:
        w.line(f"m.{name}(prog, {w.streams[instruction.attributes['stream']]}, {w.tensor(t)}, {w.debug});")


def _ask_host(
    w: Writer, instruction: Instruction, handler: Callable[..., None], views: Sequence[View]
) -> str:
    """A program that sends the tensors to the host, and so has it call the handler."""
    tensors = [w.tensor(view) for view in views if view.size] or [w.scalar(0, dtypes.int32)]
    w.host_calls.append(HostCall(instruction._replace(attributes={"handler": handler}), tuple(views)))
    return f"m.hostCall({len(w.host_calls) - 1}, {braces(tensors)}, {w.debug})"


def _call_host(w: Writer, instruction: Instruction) -> None:
    named = instruction.named
    program = _ask_host(w, instruction, instruction.attributes["handler"], named["ts"])
    if "when" in named:
        program = f"If({w.tensor(named['when'], ())}, {program}, Sequence(), {w.debug})"
    w.line(f"prog.add({program});")


def _remote(w: Writer, instruction: Instruction) -> None:
    buffer = w.program.remote_buffers[instruction.attributes["remote_buffer"]]
    entries, known = buffer.shape[0], constant_offset(instruction)
    offset, t = instruction.named["offset"], instruction.named.get("t") or instruction.results[0]
    row = w.tensor(offset, (1,))
    if offset.dtype is dtypes.int32:  # a negative offset then lies beyond every row
        row += ".reinterpret(UNSIGNED_INT)"
    program = "Sequence()"
    if t.size:
        name = "remoteStore" if instruction.kind is ops.remote_store.kind else "remoteLoad"
        program = f"m.{name}({w.graph}, {w.storage[buffer]}, {row}, {w.tensor(t)}, {w.debug})"
    if known is None or not 0 <= known < entries:
        comparison = f"popops::map({w.graph}, Lt(_1, Const({entries}u)), {{{row}}}, prog, {w.debug})"
        is_inside = w.local("inside", comparison)
        refusal = _ask_host(w, instruction, offset_refusal(entries, str(instruction.origin)), [offset])
        program = f"If({is_inside}.reshape({{}}), {program}, {refusal}, {w.debug})"
    w.line(f"prog.add({program});")


def _move(w: Writer, instruction: Instruction) -> None:
    source, target = instruction.operands
    start, end = w.place_of(source), w.place_of(target)
    if start.ipu != end.ipu and start.tile_set == end.tile_set and keeps_layout(w, source, target):
        call = f"poputil::copyToIpu(m.top(), {w.tensor(source)}, prog, {end.ipu}, {w.debug})"
        w.assign(target, call, source.shape)
    else:
        write_copy(w, instruction)


def _replication_index(w: Writer, instruction: Instruction) -> None:
    call = f"popops::cast({w.graph}, replicaIndex({w.graph}), INT, prog, {w.debug})"
    w.assign(instruction.results[0], call, ())


def _collective(w: Writer, instruction: Instruction) -> None:
    (t, result), given = instruction.operands, instruction.attributes
    group = given["group"]
    if group.group_size == 1:
        return w.copy(w.tensor(t, result.shape), w.tensor(result))
    arguments = [w.graph, w.tensor(t, (t.size,))]
    if "op" in given:
        arguments.append(f"gcl::CollectiveOperator::{COLLECTIVES[given['op']][0]}")
    members = f"gcl::CommGroup{{gcl::CommGroupType::CONSECUTIVE, {group.group_size}, {group.stride}}}"
    name = _GCL_FUNCTIONS[instruction.kind]
    w.assign(result, f"gcl::{name}CrossReplica({', '.join(arguments)}, prog, {members}, {w.debug}, {{}})")


TRANSFER_CALLS: dict[OpKind, Callable[[Writer, Instruction], None]] = {
    **for_ops(_stream, ops.host_load, ops.host_store),
    **for_ops(_remote, ops.remote_load, ops.remote_load_, ops.remote_store),
    **for_ops(_move, ops.ipu_copy, ops.io_tile_copy),
    **dict.fromkeys(_GCL_FUNCTIONS, _collective),
    call_host.kind: _call_host,
    ops.replication_index.kind: _replication_index,
}
