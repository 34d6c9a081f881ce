"""Adds the work up: by place, and by op, line, name scope and graph."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator

from popxl._ir import Placement
from popxl.compiler.program import WRITE, Function, Origin
from popxl.model.clocks import Timing
from popxl.model.results import Share
from popxl.model.steps import Work

Totals = dict[Placement, Counter[str]]  # cycles by activity, and "flops"


def graph_name(function: Function) -> str:
    """The user's graph. One iteration of a loop counts as its body."""
    return function.name.removesuffix(".iteration").removesuffix("_while")


def _parts(work: Work) -> Iterator[tuple[str, int]]:
    yield "compute", work.compute
    yield "exchange" if work.activity == "compute" else work.activity, work.moving
    yield "sync", work.sync
    yield "flops", work.flops


def busy_cycles(totals: Counter[str]) -> int:
    """The cycles of all activities."""
    return totals.total() - totals["flops"]


def totals_by_function(timing: Timing) -> dict[Function, Totals]:
    """What each place does in one run of each function, with its callees."""
    found: dict[Function, Totals] = {}
    for function, steps in timing.steps.items():
        totals = found[function] = defaultdict(Counter)
        for step in steps:
            for work in step.works:
                own = totals[work.place]
                for name, amount in _parts(work):
                    own[name] += amount
        for call in timing.call_sites[function].values():
            for place, inner in found[call.callee].items():
                totals[place].update({name: int(amount * call.trips) for name, amount in inner.items()})
    return found


class Breakdown:
    """The cost of each of the user's ops over a whole run."""

    def __init__(self, timing: Timing) -> None:
        self._ops: dict[tuple[Function, Origin], Counter[str]] = defaultdict(Counter)
        for function, steps in timing.steps.items():
            body, runs = timing.layout.functions[function], timing.runs[function]
            for work in (work for step in steps for work in step.works if runs):
                instruction, cost = body[work.position].instruction, body[work.position].cost
                total = self._ops[function, instruction.origin]
                for name, amount in _parts(work):
                    total[name] += amount * runs
                uses = zip(instruction.operands, instruction.modes, strict=True)
                results = sum(view.nbytes for view, mode in uses if mode == WRITE)
                total["bytes"] = max(total["bytes"], cost.scratch + results)
                total["runs"] = runs

    def by(self, name_of: Callable[[Function, Origin], str]) -> tuple[Share, ...]:
        """The shares of the ops that have each name, largest first."""
        groups: dict[str, list[Counter[str]]] = defaultdict(list)
        for key, total in self._ops.items():
            groups[name_of(*key)].append(total)
        return tuple(sorted((_share(*group) for group in groups.items()), key=lambda s: (-s.cycles, s.name)))


def _share(name: str, ops: list[Counter[str]]) -> Share:
    def total(*figures: str) -> int:
        return sum(op.get(figure, 0) for figure in figures for op in ops)

    compute, exchange, sync = total("compute"), total("exchange"), total("sync")
    transfers = total("host", "remote", "collective")
    return Share(
        name=name,
        executions=total("runs"),
        cycles=compute + exchange + transfers + sync,
        compute_cycles=compute,
        exchange_cycles=exchange,
        transfer_cycles=transfers,
        sync_cycles=sync,
        flops=total("flops"),
        max_bytes=max(op["bytes"] for op in ops),
    )
