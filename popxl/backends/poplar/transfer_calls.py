"""Writes what moves data: to and from the host and remote buffers, between IPUs, and between replicas."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NoReturn

from popxl import dtypes, ops
from popxl._ir import OpKind, View
from popxl.backends.poplar.cpp import braces
from popxl.backends.poplar.elementwise_calls import keeps_layout, write_copy
from popxl.backends.poplar.support import COLLECTIVES
from popxl.backends.poplar.writer import HostCall, Writer
from popxl.compiler import Instruction
from popxl.compiler.program import Origin, for_ops
from popxl.compiler.remote_memory import constant_offset
from popxl.errors import RunError
from popxl.ops.collectives.primitives import all_gather_rows, all_to_all_rows, receive_from
from popxl.ops.remote import ENTRY_TRANSFERS, offset_refusal
from popxl.ops.transfers import call_host, host_reply, is_check

_EXCHANGE = OpKind("remote_exchange", effect=True)  # makes the remote transfers since the last one

_TRIPS_PER_POLL = 256

_GCL_FUNCTIONS = {
    ops.collectives.replicated_all_reduce.kind: "allReduce",
    ops.collectives.replicated_reduce_scatter.kind: "reduceScatter",
    all_gather_rows.kind: "allGather",
    all_to_all_rows.kind: "allToAll",
}


def _stream(w: Writer, instruction: Instruction) -> None:
    (t,) = instruction.operands
    name = "load" if instruction.kind is ops.host_load.kind else "store"
    if t.size:
        w.line(f"m.{name}(prog, {w.streams[instruction.attributes['stream']]}, {w.tensor(t)}, {w.debug});")


def _for_host(
    w: Writer, instruction: Instruction, handler: Callable[..., None], when: str, views: Sequence[View]
) -> str:
    """The arguments of a C++ method that has the host call the handler with the views, where `when` holds."""
    tensors = braces(w.tensor(view) for view in views if view.size)
    w.host_calls.append(HostCall(instruction._replace(attributes={"handler": handler}), tuple(views)))
    return f"{len(w.host_calls) - 1}, {when}, {tensors}, {sum(view.nbytes for view in views)}, {w.debug}"


def _call_host(w: Writer, instruction: Instruction) -> None:
    named, handler = instruction.named, instruction.attributes["handler"]
    when = w.tensor(named["when"], ()) if "when" in named else w.scalar(True, dtypes.bool)
    if is_check(handler):
        return _check(w, instruction, handler, when, named["ts"])
    arguments = _for_host(w, instruction, handler, when, named["ts"])
    if id(instruction) in w.branches.deferred:
        w.deferred_calls[id(instruction)] = len(w.host_calls) - 1
        program = f"m.deferCall({w.graph}, {arguments})"
    else:
        program = f"m.hostCall({arguments})"
        if "when" in named and w.program.replicas == 1:  # several always stream, and the host looks at `when`
            program = f"If({when}, {program}, Sequence(), {w.debug})"
    w.line(f"prog.add({program});")


def _reply(w: Writer, instruction: Instruction) -> None:
    (t,) = instruction.operands
    w.line(f"m.reply(prog, {instruction.attributes['offset']}, {w.tensor(t)}, {w.debug});")


def _refuse_disagreement(site: Instruction, meeting: Origin, replica: int) -> NoReturn:
    part = "loop" if site.kind.unbounded else "branch"
    raise RunError(
        f"the condition of {site.origin} is true on replica {replica} but false on another, and a {part} holds "
        f"{meeting}. On IPUs all replicas must reach a stream, a remote transfer or a collective together. Move it out "
        f"of the {part}, or make the condition equal with replicated_all_reduce"
    )


def _on_all_replicas(w: Writer, flag: str) -> str:
    arguments = (
        f"{w.graph}, {flag}, gcl::CollectiveOperator::LOGICAL_AND, prog, {_group(w.program.replicas, 1)}"
    )
    return w.local("agreed", f"gcl::allReduceCrossReplica({arguments}, {w.debug}, m.gclOptions())")


def _declared_equal(w: Writer, condition: str) -> str:
    condition = w.local("condition", condition)
    w.line(f"prog.add(poplar::program::AssumeEqualAcrossReplicas({condition}));")
    return condition


def _agreed(w: Writer, instruction: Instruction, view: View) -> str:
    """The scalar for a condition. Where replicas must agree, it is compared first."""
    condition = w.tensor(view, ())
    if meeting := w.branches.checked.get(id(instruction)):
        way = "leave the loop" if instruction.kind.unbounded else "take the else branch"
        w.line(f"// Replicas that disagree all {way}, and the run fails at its end.")
        agreed = _on_all_replicas(w, own := w.tensor(view, (1,)))
        differs = f"popops::map({w.graph}, NotEqual(_1, _2), {{{own}, {agreed}}}, prog, {w.debug}, kStepwise)"
        refusal = functools.partial(_refuse_disagreement, instruction, meeting.origin)
        _check(w, instruction, refusal, w.local("differs", differs), [])
        condition = f"{agreed}.reshape({{}})"
    return condition


@contextlib.contextmanager
def _apart(w: Writer, hint: str) -> Iterator[str]:
    """What the block adds to `prog` goes to a new Sequence instead, whose name it is given."""
    name = w.local(hint, "", "Sequence")
    w.line(swap := f"std::swap(prog, {name});")
    yield name
    if w.parts[-1].lines[-1] == swap:
        w.parts[-1].lines.pop()
    else:
        w.line(swap)


def _poll(w: Writer, instruction: Instruction, flag: View, trips: View) -> None:
    """Now and then, clear a loop's flag unless the host replies that the run is still wanted."""
    due = f"Equal(BitwiseAnd(_1, Const({_TRIPS_PER_POLL - 1})), Const({_TRIPS_PER_POLL - 1}))"
    due = w.local(
        "due", f"popops::map({w.graph}, {due}, {{{w.tensor(trips, (1,))}}}, prog, {w.debug}, kStepwise)"
    )
    with _apart(w, "poll") as poll:
        w.host_calls.append(HostCall(instruction, ()))
        w.line(
            f"prog.add(m.hostCall({len(w.host_calls) - 1}, {w.scalar(True, dtypes.bool)}, {{}}, 0, {w.debug}));"
        )
        reply = w.local("reply", w.variable(dtypes.bool, (1,)))
        w.line(f"m.reply(prog, 0, {reply}, {w.debug});")
        operands = braces(
            [w.tensor(flag, (1,)), _on_all_replicas(w, reply) if w.program.replicas > 1 else reply]
        )
        w.line(f"popops::mapInPlace({w.graph}, And(_1, _2), {operands}, prog, {w.debug}, kStepwise);")
    due = f"{due}.reshape({{}})"
    w.line(
        f"prog.add(If({_declared_equal(w, due) if w.program.replicas > 1 else due}, {poll}, Sequence(), {w.debug}));"
    )


def while_program(w: Writer, instruction: Instruction, body: str) -> str:
    """The `RepeatWhileTrue` of a while loop, in a form that Poplar takes under replication."""
    flag, trips = (parameter.whole() for parameter in list(instruction.callees[0].parameters)[:2])
    is_equal = id(instruction) in w.branches.checked or id(instruction) in w.branches.proved
    w.place = w.place_of(flag)
    with _apart(w, "test") as test:
        if w.polls and (is_equal or w.program.replicas == 1):  # only replicas in step can use a stream
            _poll(w, instruction, flag, trips)
        condition = _agreed(w, instruction, flag)
        condition = _declared_equal(w, condition) if is_equal else condition
    return f"RepeatWhileTrue({test}, {condition}, {body}, {w.debug})"


def write_branch(w: Writer, instruction: Instruction, branches: Sequence[str]) -> None:
    """Add the `If` of a conditional, in a form that Poplar takes under replication."""
    view, key = instruction.operands[0], id(instruction)
    w.place = w.place_of(view)
    condition = _agreed(w, instruction, view)
    if key in w.branches.checked or key in w.branches.proved:
        condition = _declared_equal(w, condition)
    program = f"If({condition}, {', '.join(branches)}, {w.debug})"
    if calls := w.branches.deferring.get(key):
        program = f"m.deferred({program}, {braces(w.deferred_calls[id(call)] for call in calls)})"
    w.line(f"prog.add({program});")


def _check(
    w: Writer, instruction: Instruction, refusal: Callable[..., None], fails: str, views: Sequence[View]
) -> None:
    is_counted = str(id(instruction) not in w.branches.apart).lower()
    arguments = _for_host(w, instruction, refusal, fails, views)
    w.line(f"prog.add(m.check({w.graph}, {is_counted}, {arguments}));")


def _remote(w: Writer, instruction: Instruction) -> None:
    buffer = w.program.remote_buffers[instruction.attributes["remote_buffer"]]
    entries, known = buffer.shape[0], constant_offset(instruction)
    offset, t = instruction.named["offset"], instruction.named.get("t") or instruction.results[0]
    row, is_store = w.tensor(offset, (1,)), instruction.kind is ops.remote_store.kind
    if offset.dtype is dtypes.int32:  # a negative offset then lies beyond every row
        row += ".reinterpret(UNSIGNED_INT)"
    if known is None or not 0 <= known < entries:
        outside = f"popops::map({w.graph}, Gte(_1, Const({entries}u)), {{{row}}}, prog, {w.debug}, kStepwise)"
        refusal = offset_refusal(entries, str(instruction.origin))
        _check(w, instruction, refusal, w.local("outside", outside), [offset])
        if is_store:  # a bad store goes to a row of its own, so that it overwrites nothing
            w.spare_rows.add(buffer)
        last = entries if is_store else entries - 1
        row = w.local(
            "row", f"popops::map({w.graph}, Min(_1, Const({last}u)), {{{row}}}, prog, {w.debug}, kStepwise)"
        )
    if t.size:
        name = "remoteStore" if is_store else "remoteLoad"
        w.line(f"m.{name}({w.graph}, prog, {w.storage[buffer]}, {row}, {w.tensor(t)}, {w.debug});")


def with_exchanges(body: Sequence[Instruction]) -> Iterator[Instruction]:
    """The instructions, with an exchange after each run of remote transfers that can be made at once."""
    last: Instruction | None = None
    taken: set[object] = set()  # the run's remote buffers, and the buffers that it loads into
    for i in (*body, None):
        is_remote = i is not None and i.kind in ENTRY_TRANSFERS
        needs = (
            {i.attributes["remote_buffer"], *(view.buffer for view in i.operands)}
            if i and is_remote
            else None
        )
        if last and (needs is None or needs & taken):
            yield last._replace(kind=_EXCHANGE, operands=(), modes="", names=())
            last, taken = None, set()
        if i and is_remote:
            last = i
            taken |= {i.attributes["remote_buffer"], *(view.buffer for view in i.written)}
        if i:
            yield i


def _group(size: int, stride: int) -> str:
    return f"gcl::CommGroup{{gcl::CommGroupType::CONSECUTIVE, {size}, {stride}}}"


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
    rows = (group.group_size,) if instruction.kind is all_to_all_rows.kind else ()
    arguments = [w.graph, w.tensor(t, (*rows, t.size // math.prod(rows)))]
    if "op" in given:
        arguments.append(f"gcl::CollectiveOperator::{COLLECTIVES[given['op']][0]}")
    members = _group(group.group_size, group.stride)
    name = _GCL_FUNCTIONS[instruction.kind]
    w.assign(
        result, f"gcl::{name}CrossReplica({', '.join(arguments)}, prog, {members}, {w.debug}, m.gclOptions())"
    )


def _permutation(w: Writer, instruction: Instruction) -> None:
    (t, result), given = instruction.operands, instruction.attributes
    pairs = (
        (group[sender], group[rank])
        for group in given["group"].groups
        for rank, sender in enumerate(given["senders"])
    )
    source = w.local("sent", w.tensor(t))
    target = w.local("received", f"{w.graph}.clone({source}, {w.debug})")
    replicas = braces(braces(pair) for pair in sorted(pairs))
    w.line(f"prog.add(poplar::program::CrossReplicaCopy({source}, {target}, {replicas}, {w.debug}));")
    w.assign(result, target, t.shape)


TRANSFER_CALLS: dict[OpKind, Callable[[Writer, Instruction], None]] = {
    **for_ops(_stream, ops.host_load, ops.host_store),
    **for_ops(_remote, ops.remote_load, ops.remote_load_, ops.remote_store),
    **for_ops(_move, ops.ipu_copy, ops.io_tile_copy),
    **dict.fromkeys(_GCL_FUNCTIONS, _collective),
    receive_from.kind: _permutation,
    _EXCHANGE: lambda w, _: w.line("m.exchange(prog);"),
    call_host.kind: _call_host,
    host_reply.kind: _reply,
    ops.replication_index.kind: _replication_index,
}
