"""Cuts a list of ops into consecutive stages."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from popxl._ir import Graph, Tensor
from popxl._ir.tensor.spec import nbytes_of

_BISECTIONS = 20
_SLACK = 1.05  # how much slower the busiest stage may get, for cuts that copy less


class Footprints:
    """Bytes per position in a graph's list of ops.

    Attributes:
        resident: The variables, constants and inputs that are first used there, and live throughout.
        working: The results that are live during the op.
        crossing: What a cut just after the op would have to copy.
    """

    def __init__(self, graph: Graph) -> None:
        ops = graph.ops
        bases: dict[Tensor, tuple[Tensor, ...]] = {}
        first: dict[Tensor, int] = {}
        last: dict[Tensor, int] = {}
        for position, op in enumerate(ops):
            if op.aliased_inputs:
                viewed = dict.fromkeys(base for t in op.aliased_inputs for base in bases.get(t, (t,)))
                bases[op.outputs[0]] = tuple(viewed)
            for t in () if op.is_view else (*op.inputs, *op.outputs):
                for base in bases.get(t, (t,)):
                    first.setdefault(base, position)
                    last[base] = position
        returned = {base for t in graph.outputs for base in bases.get(t, (t,))}
        self.resident = [0] * len(ops)
        working, crossing = [0] * (len(ops) + 1), [0] * (len(ops) + 1)
        for t, start in first.items():
            crossing[start] += nbytes_of(t.spec)
            crossing[last[t]] -= nbytes_of(t.spec)
            if t.producer is None:
                self.resident[start] += nbytes_of(t.spec)
            else:
                working[start] += nbytes_of(t.spec)
                working[len(ops) if t in returned else last[t] + 1] -= nbytes_of(t.spec)
        self.working = list(itertools.accumulate(working[:-1]))
        self.crossing = list(itertools.accumulate(crossing[:-1]))


class Stage(NamedTuple):
    """Consecutive ops, with their cost and the most bytes that they need."""

    positions: range
    cost: float
    nbytes: int


class Cutter:
    """Finds the stages of at most `capacity` bytes whose costliest is cheapest, by bisecting on that cost."""

    def __init__(self, costs: Sequence[float], footprints: Footprints, capacity: float) -> None:
        self._costs, self._footprints, self._capacity = costs, footprints, capacity

    def fewest(self) -> list[Stage] | None:
        """As few stages as memory allows, or None if one op is too large."""
        return self._within(range(len(self._costs)), [1] * len(self._costs))

    def cut(self, shares: Sequence[float]) -> list[Stage] | None:
        """At most one stage for each share of the cost, or None if that is too few."""
        stages = self._balanced(range(len(self._costs)), [share / min(shares) for share in shares])
        unsplittable: set[Stage] = set()
        # If one op is the bottleneck, IPUs are left over. They are used to split the other stages.
        while stages and len(stages) < len(shares) and not unsplittable.issuperset(stages):
            costliest = max(set(stages) - unsplittable, key=lambda stage: (stage.cost, stage.positions.start))
            halves = self._balanced(costliest.positions, [1, 1]) or [costliest]
            if len(halves) == 1:
                unsplittable.add(costliest)
            index = stages.index(costliest)
            stages[index : index + 1] = halves
        return stages

    def _balanced(self, positions: range, shares: Sequence[float]) -> list[Stage] | None:
        if self._within(positions, shares) is None:
            return None
        total = sum(self._costs[position] for position in positions)
        budget = _SLACK * _least(total, lambda cost: self._within(positions, shares, cost))
        most = max(self._footprints.crossing, default=0)
        crossing = _least(most, lambda nbytes: self._within(positions, shares, budget, nbytes))
        return self._within(positions, shares, budget, crossing)

    def _within(
        self, positions: range, shares: Sequence[float], budget: float = math.inf, crossing: float = math.inf
    ) -> list[Stage] | None:
        stages: list[Stage] = []
        while positions:
            if len(stages) == len(shares):
                return None
            if (stage := self._longest(positions, budget * shares[len(stages)], crossing)) is None:
                return None
            stages.append(stage)
            positions = positions[len(stage.positions) :]
        return stages

    def _longest(self, positions: range, budget: float, crossing: float) -> Stage | None:
        footprints, longest = self._footprints, None
        cost, resident, working = 0.0, 0, 0
        for position in positions:
            cost += self._costs[position]
            resident += footprints.resident[position]
            working = max(working, footprints.working[position])
            if cost > budget or resident + working > self._capacity:
                break
            if footprints.crossing[position] <= crossing or position == positions[-1]:
                longest = Stage(range(positions.start, position + 1), cost, resident + working)
        return longest


def _least(high: float, attempt: Callable[[float], list[Stage] | None]) -> float:
    """The smallest limit under which an attempt succeeds, given that it does under `high`."""
    low = 0.0
    for _ in range(_BISECTIONS):
        middle = (low + high) / 2
        low, high = (middle, high) if attempt(middle) is None else (low, middle)
    return high
