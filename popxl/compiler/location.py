"""Where a run is when it pauses for the host: the op, the calls and loops around it, and the micro-batch."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from typing import NamedTuple

from popxl._base.source import SourceLine
from popxl.compiler.program import Instruction, Origin
from popxl.ops.call import CALL
from popxl.ops.conditional import CONDITIONAL
from popxl.ops.tiles import tile_map
from popxl.ops.while_loop import WHILE

# The calls, repeats and conditionals that are under way, outermost first, each with the iteration that it is in.
CallStack = Iterable[tuple[Instruction, int]]

_MAX_LINES = 24  # of a chain of calls
# A while loop's callee makes calls of its own, and a compute set branches to repeat its rows if a check stops one.
_OWN_STEPS = {(WHILE.name, CALL.name), (tile_map.kind.name, CONDITIONAL.name)}


class CallSite(NamedTuple):
    """A call, loop, conditional or custom op that is under way.

    Attributes:
        kind: Which of them it is.
        source: Its line.
        name_scopes: The scopes that it adds to those of its callers.
        iteration: For a loop, the iteration, from 0.
        count: For a repeat, the number of iterations.
    """

    kind: str
    source: SourceLine
    name_scopes: tuple[str, ...] = ()
    iteration: int | None = None
    count: int | None = None  # type: ignore[assignment]

    def __str__(self) -> str:
        loop = "" if self.iteration is None else f"iteration {self.iteration} of "
        return f"in {loop}the {self.kind} at {self.source}{_in_scopes(self.name_scopes)}"


class Location(NamedTuple):
    """One execution of an op. No optimisation changes it.

    Attributes:
        kind: The op's kind.
        source: The op's line.
        name_scopes: The scopes of the whole chain of calls and then the op's own, outermost first.
        calls: That chain, outermost first. It leaves out the calls and loops that schedule micro-batches.
        ipu: The op's IPU, within its replica.
        replica: The global index of the replica.
        micro_batch: In a pipeline, a batch serialisation or a trainer's step, the micro-batch, from 0.
        stage: In a pipeline, the stage.
    """

    kind: str
    source: SourceLine
    name_scopes: tuple[str, ...]
    calls: tuple[CallSite, ...]
    ipu: int
    replica: int
    micro_batch: int | None = None
    stage: int | None = None

    @property
    def iterations(self) -> tuple[int, ...]:
        """The iteration of each loop of `calls`, outermost first."""
        return tuple(call.iteration for call in self.calls if call.iteration is not None)

    def describe(self, fault: str = "") -> str:
        """The op and what it did, and below that its place and its callers, innermost first."""
        place = f"on IPU {self.ipu}, replica {self.replica}"
        place += f", in micro-batch {self.micro_batch}" * (self.micro_batch is not None)
        place += f", pipeline stage {self.stage}" * (self.stage is not None)
        chain = []
        for line, repeats in itertools.groupby(map(str, reversed(self.calls))):
            count = len(list(repeats))
            chain.append(line + f", {count} deep" * (count > 1))
        if len(chain) > _MAX_LINES:
            half = _MAX_LINES // 2
            chain[half:-half] = [f"... {len(chain) - 2 * half} more, which `calls` lists"]
        head = f"the {self.kind} at {self.source}{_in_scopes(self.name_scopes)} {fault}".rstrip()
        return "\n  ".join([head, place, *chain])

    def __str__(self) -> str:
        return self.describe()


def _in_scopes(scopes: tuple[str, ...]) -> str:
    return f" (in {'/'.join(scopes)})" if scopes else ""


def _ops_of(origin: Origin) -> list[Origin]:
    """The inlined calls around an instruction, its op, and the ops within that if it is a custom op."""
    chain = [origin]
    while chain[-1].caller is not None:
        chain.append(chain[-1].caller)
    chain.reverse()
    ops = []
    for link in chain:
        ops.append(link)
        while ops[-1].inner is not None:
            ops.append(ops[-1].inner)
    return ops


def _frames(stack: CallStack) -> Iterator[tuple[Origin, int]]:
    previous: Origin | None = None
    for instruction, iteration in stack:
        *around, own = _ops_of(instruction.origin)
        for origin, trip in (*((origin, 0) for origin in around), (own, iteration)):
            is_own_call = (
                previous and previous.source == origin.source and (previous.kind, origin.kind) in _OWN_STEPS
            )
            # A loop is lowered to a loop over a call. The ops of expansions may have the ids of others.
            if not is_own_call and (
                previous is None or (origin.op_id, origin.kind) != (previous.op_id, previous.kind)
            ):
                yield origin, trip
            previous = origin


def location_of(instruction: Instruction, replica: int, stack: CallStack) -> Location:
    """Where an instruction is, given the calls that were not inlined."""
    frames = list(_frames([*stack, (instruction, 0)]))
    scopes: list[str] = []
    sites: list[CallSite] = []
    micro_batch = stage = None
    for position, (origin, iteration) in enumerate(frames, 1):
        own = origin.name_scopes[origin.inherited_scopes :] + origin.implied_scopes
        scopes += own
        if (tag := origin.micro_batch) is not None:
            micro_batch, stage = tag.first, stage if tag.stage is None else tag.stage
            loops = [index for index, site in enumerate(sites) if site.iteration is not None]
            if tag.in_loop and loops:
                micro_batch += sites.pop(loops[-1]).iteration or 0
        if position == len(frames) or tag is None or not tag.is_scaffold:
            is_loop = (origin.trips is not None or origin.kind == WHILE.name) and position < len(frames)
            sites.append(
                CallSite(origin.kind, origin.source, own, iteration if is_loop else None, origin.trips)
            )
    op = sites.pop()
    # The ops inside a library's custom op have the line of the user's call, and mean nothing to the user.
    for origin, _ in reversed(frames[:-1]):
        if origin.inner is None or not sites or sites[-1].source != op.source:
            break
        op = sites.pop()
    ipu = instruction.placement.ipu
    return Location(op.kind, op.source, tuple(scopes), tuple(sites), ipu, replica, micro_batch, stage)


# While a handler of `call_host` runs, what works out its Location.
PAUSED_AT: ContextVar[Callable[[], Location]] = ContextVar("popxl_paused_at")


def current_location() -> Location:
    """Inside a handler of `call_host`, where the run is. A handler that does not ask pays nothing."""
    find = PAUSED_AT.get(None)
    if find is None:
        raise RuntimeError("a run has a location only inside a handler of call_host")
    return find()
