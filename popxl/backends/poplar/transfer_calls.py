"""Writes what moves data: to and from the host and remote buffers, between IPUs, and between replicas."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from popxl import dtypes
from popxl._ir import View
from popxl.backends.poplar.cpp import braces
from popxl.backends.poplar.elementwise_calls import keeps_layout, write_copy
from popxl.backends.poplar.support import COLLECTIVES
from popxl.backends.poplar.writer import HostCall, Writer
from popxl.compiler import Instruction
from popxl.compiler.remote_memory import constant_offset
from popxl.ops.remote import offset_refusal

_GCL_FUNCTIONS = {
    "replicated_all_reduce": "allReduce",
    "replicated_reduce_scatter": "reduceScatter",
    "all_gather_rows": "allGather",
}


def _stream(w: Writer, instruction: Instruction) -> None:
    (t,) = instruction.operands
    name = "load" if instruction.kind.name == "host_load" else "store"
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
        name = "remoteStore" if instruction.kind.name == "remote_store" else "remoteLoad"
        program = f"m.{name}({w.graph}, {w.storage[buffer]}, {row}, {w.tensor(t)}, {w.debug})"
    if known is None or not 0 <= known < entries:
        is_inside = w.local(
            "inside", f"popops::map({w.graph}, Lt(_1, Const({entries}u)), {{{row}}}, prog, {w.debug})"
        )
        refusal = _ask_host(w, instruction, offset_refusal(entries, str(instruction.origin)), [offset])
        program = f"If({is_inside}.reshape({{}}), {program}, {refusal}, {w.debug})"
    w.line(f"prog.add({program});")


def _move(w: Writer, instruction: Instruction) -> None:
    source, target = instruction.operands
    start, end = w.home(source), w.home(target)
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
    name = _GCL_FUNCTIONS[instruction.kind.name]
    w.assign(result, f"gcl::{name}CrossReplica({', '.join(arguments)}, prog, {members}, {w.debug}, {{}})")


TRANSFER_CALLS: dict[str, Callable[[Writer, Instruction], None]] = {
    **dict.fromkeys(("host_load", "host_store"), _stream),
    "call_host": _call_host,
    **dict.fromkeys(("remote_load", "remote_load_", "remote_store"), _remote),
    **dict.fromkeys(("ipu_copy", "io_tile_copy"), _move),
    "replication_index": _replication_index,
    **dict.fromkeys(_GCL_FUNCTIONS, _collective),
}
