"""What the back ends share about the instructions at which replicas meet."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterable, Sequence

from popxl.compiler import Instruction, Program
from popxl.errors import RunError, UnsupportedOpError

EXCHANGES = frozenset({"all_gather_rows", "all_to_all_rows"})


def meeting_of(exchange: Instruction) -> Hashable:
    """Equal for exchanges that can complete each other: copies of one step of one collective, as inlining makes."""
    types = tuple((view.dtype, view.shape) for view in exchange.operands)
    return exchange.origin.op_id, exchange.kind, exchange.attributes["group"], types


def local_groups(exchange: Instruction, program: Program) -> list[list[int]]:
    """The exchange's groups in this process, as local replica indices in rank order."""
    own, groups = program.replica_indices, []
    for group in exchange.attributes["group"].groups:
        members = [replica - own.start for replica in group if replica in own]
        if 0 < len(members) < len(group):
            raise UnsupportedOpError(
                f"{exchange.origin} joins {_named(group)}, but this process runs only {_named(own)}"
            )
        if members:
            groups.append(members)
    return groups


def disagreement(waiting: Sequence[Instruction | None], program: Program) -> RunError:
    """The error for a run that is stuck. Each local replica waits at an exchange, or has finished."""
    own = program.replica_indices
    meetings: dict[Hashable, tuple[Instruction, set[int]]] = {}
    for replica, exchange in zip(own, waiting, strict=True):
        if exchange is not None:
            meetings.setdefault(meeting_of(exchange), (exchange, set()))[1].add(replica)
    lines, awaited = [], set[int]()
    for exchange, arrived in meetings.values():
        groups = [group for group in exchange.attributes["group"].groups if not arrived.isdisjoint(group)]
        absent = {replica for group in groups for replica in group} - arrived
        lines.append(f"{exchange.origin} was reached by {_named(arrived)}, but not by {_named(absent)}")
        awaited |= absent
    if finished := [replica for replica in awaited if waiting[replica - own.start] is None]:
        lines.append(f"{_named(finished)} ran to the end")
    return RunError(
        "the replicas disagree about a collective:\n  "
        + "\n  ".join(lines)
        + "\nAll members of a group must run the same collectives in the same order. "
        "Move the collective out of the conditional, or give the whole group one condition"
    )


def _named(replicas: Iterable[int]) -> str:
    """Such as "replicas 0-3, 6"."""
    ordered, spans = sorted(replicas), []
    for _, run in itertools.groupby(enumerate(ordered), lambda entry: entry[1] - entry[0]):
        span = [str(replica) for _, replica in run]
        spans += span if len(span) < 3 else [f"{span[0]}-{span[-1]}"]
    return f"replica{'s' * (len(ordered) > 1)} {', '.join(spans)}"
