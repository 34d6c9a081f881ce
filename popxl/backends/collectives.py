"""What the back ends share about exchanges, the primitives that collectives expand to."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterable, Sequence

from popxl.compiler import Instruction, Program
from popxl.errors import RunError
from popxl.ops.collectives.primitives import all_gather_rows, all_to_all_rows, receive_from

EXCHANGES = frozenset({all_gather_rows.kind, all_to_all_rows.kind, receive_from.kind})
ELSEWHERE = -1  # a member of a group that another process runs


def rendezvous_of(exchange: Instruction) -> Hashable:
    """Equal for exchanges that can complete each other: copies of one step of one collective, as inlining makes."""
    types = tuple((view.dtype, view.shape) for view in exchange.operands)
    return exchange.origin.op_id, exchange.kind, tuple(exchange.attributes.values()), types


def local_groups(exchange: Instruction, program: Program) -> list[list[int]]:
    """The exchange's groups that have members in this process, as local replica indices in rank order."""
    own = program.replica_indices
    return [
        [replica - own.start if replica in own else ELSEWHERE for replica in group]
        for group in exchange.attributes["group"].groups
        if any(replica in own for replica in group)
    ]


def disagreement(waiting: Sequence[Instruction | None], first: int = 0) -> RunError:
    """The error for a run that is stuck. Each replica from `first` on waits at an exchange, or has finished."""
    arrivals: dict[Hashable, tuple[Instruction, set[int]]] = {}
    for replica, exchange in enumerate(waiting, first):
        if exchange is not None:
            arrivals.setdefault(rendezvous_of(exchange), (exchange, set()))[1].add(replica)
    lines, awaited = [], set[int]()
    for exchange, arrived in arrivals.values():
        groups = [group for group in exchange.attributes["group"].groups if not arrived.isdisjoint(group)]
        absent = {replica for group in groups for replica in group} - arrived
        lines.append(
            f"{exchange.origin} was reached by {name_replicas(arrived)}, but not by {name_replicas(absent)}"
        )
        awaited |= absent
    if finished := [replica for replica in awaited if waiting[replica - first] is None]:
        lines.append(f"{name_replicas(finished)} ran to the end")
    return RunError(
        "the replicas disagree about a collective:\n  "
        + "\n  ".join(lines)
        + "\nAll members of a group must run the same collectives in the same order. "
        "Move the collective out of the conditional or while_loop, or give the whole group one condition"
    )


def name_replicas(replicas: Iterable[int]) -> str:
    """Such as "replicas 0-3, 6"."""
    ordered, spans = sorted(replicas), []
    for _, run in itertools.groupby(enumerate(ordered), lambda entry: entry[1] - entry[0]):
        span = [str(replica) for _, replica in run]
        spans += span if len(span) < 3 else [f"{span[0]}-{span[-1]}"]
    return f"replica{'s' * (len(ordered) > 1)} {', '.join(spans)}"
