"""A run reduced to its transfers and the compute between them, which is cheap to time again after a change."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Iterator, Mapping
from typing import NamedTuple

from popxl._base.source import SourceLine
from popxl._ir import Placement
from popxl.compiler.placement import only_fills
from popxl.compiler.program import Function, Origin
from popxl.model.clocks import CallSite, Timing
from popxl.model.results import Activity
from popxl.model.steps import Step

WORTH_SAYING = 0.05  # of the run
MOST_NAMED = 3  # lines in one finding
_MOST_KINDS_IN_A_LINE = 8


class Item(NamedTuple):
    """A transfer, a call that has transfers in it, or a stretch of compute with the calls that have none."""

    positions: list[int]
    cycles: Mapping[Placement, float]
    step: Step | None = None  # of a transfer
    call: CallSite | None = None

    @property
    def activity(self) -> Activity | None:
        """What it does, or None for a call."""
        return self.step.works[0].activity if self.step else None if self.call else "compute"

    @property
    def is_stream(self) -> bool:
        """Whether it is a transfer with the host or remote memory."""
        return self.activity in ("host", "remote")

    @property
    def is_copy(self) -> bool:
        """Whether it is a copy between IPUs."""
        return self.activity == "exchange" and len({place.ipu for place in self.cycles}) > 1

    @property
    def duration(self) -> float:
        """Its longest part."""
        return _longest(self.cycles)


def item_of(step: Step) -> Item:
    """A step that is no call."""
    cycles: dict[Placement, float] = {}
    for work in step.works:
        cycles[work.place] = cycles.get(work.place, 0) + work.cycles
    positions = list(dict.fromkeys(work.position for work in step.works))
    return Item(positions, cycles, step if step.barrier else None)


class Sketch:
    """The items of each function that has transfers, and of the main one.

    Args:
        timing: The run.
        without: Transfers to leave out, by function and `Step.position`.
    """

    def __init__(self, timing: Timing, without: Container[tuple[Function, int]] = ()) -> None:
        self.timing = timing
        self.items: dict[Function, list[Item]] = {}
        self.ipus: dict[Function, set[int]] = {}  # those that each of these works on
        self._compute: dict[Function, dict[Placement, float]] = {}  # of the other functions
        self._kinds: dict[SourceLine, set[str]] = defaultdict(set)
        for function in filter(timing.runs.get, timing.steps):
            items = self._condensed(function, without)
            if function is timing.layout.program.main or any(item.step or item.call for item in items):
                self.items[function] = items
                inner = (self.ipus.get(item.call.callee, ()) for item in items if item.call)
                self.ipus[function] = {place.ipu for item in items for place in item.cycles}.union(*inner)
            else:
                self._compute[function] = _summed(item.cycles for item in items)
            for instruction in function.body:
                self._kinds[instruction.origin.source].add(instruction.origin.kind)
        self._courses = self._courses_with({})
        self.cycles = self._courses[timing.layout.program.main].cycles

    def _condensed(self, function: Function, without: Container[tuple[Function, int]]) -> list[Item]:
        items: list[Item] = []
        for step in self.timing.steps[function]:
            if step.is_call:
                call = self.timing.call_sites[function][step.position]
                if not call.repeats:
                    continue
                if call.callee in self._compute and len(call.barrier) < 2:
                    cycles = {place: n * call.repeats for place, n in self._compute[call.callee].items()}
                    item = Item([step.position], cycles)
                else:
                    item = Item([step.position], {}, call=call)
            elif (
                (function, step.position) in without
                if step.barrier
                else only_fills(function.body[step.position])
            ):
                continue
            else:
                item = item_of(step)
            last = items[-1] if items else None
            if (
                last
                and last.activity == item.activity == "compute"
                and last.cycles.keys() == item.cycles.keys()
            ):
                last.positions.extend(item.positions)
                items[-1] = Item(last.positions, _summed([last.cycles, item.cycles]))
            else:
                items.append(item)
        return items

    def transfers(self) -> Iterator[tuple[Function, Item, int]]:
        """Each transfer, with how often it runs."""
        for function, items in self.items.items():
            yield from ((function, item, self.timing.runs[function]) for item in items if item.step)

    def is_users(self, origin: Origin) -> bool:
        """Whether the user places an op, and not a transform or a library, whose many ops all have one line."""
        return not (
            origin.micro_batch or origin.part_of or len(self._kinds[origin.source]) > _MOST_KINDS_IN_A_LINE
        )

    def share(self, cycles: float) -> float:
        """Of the run."""
        return cycles / max(self.timing.cycles, self.cycles, 1)

    def gain_from(self, factors: Mapping[int, float]) -> float:
        """The cycles saved if some IPUs' compute took so many times as long."""
        return self.cycles - self._courses_with(factors)[self.timing.layout.program.main].cycles

    def duration(self, items: Iterable[Item]) -> float:
        """How long some items take in this order."""
        return self._played(items, self._courses, {}).cycles

    def _courses_with(self, factors: Mapping[int, float]) -> dict[Function, _Course]:
        courses = {function: _scaled(cycles, factors) for function, cycles in self._compute.items()}
        for function, items in self.items.items():
            courses[function] = self._played(items, courses, factors)
        return courses

    def _played(
        self, items: Iterable[Item], callees: Mapping[Function, _Course], factors: Mapping[int, float]
    ) -> _Course:
        course = _Course(None, 0, {})
        for item in items:
            if item.call:
                course = course.then(callees[item.call.callee].repeated(item.call.repeats))
            elif item.step is None:
                course = course.then(_scaled(item.cycles, factors))
            elif item.step.blocking and len(item.step.barrier) == len(self.timing.layout.places):
                course = course.then(_Course({}, item.duration, {}))
            else:
                now = max(course.tail.get(place, 0) for place in item.step.barrier)
                waited = dict.fromkeys(item.step.barrier, now + item.duration * item.step.blocking)
                busy = {} if item.step.blocking else {place: now + n for place, n in item.cycles.items()}
                course = course._replace(tail={**course.tail, **waited, **busy})
        return course


def _summed(parts: Iterable[Mapping[Placement, float]]) -> dict[Placement, float]:
    total: dict[Placement, float] = {}
    for part in parts:
        for place, cycles in part.items():
            total[place] = total.get(place, 0) + cycles
    return total


class _Course(NamedTuple):
    """Each place's work before the first barrier of all places, the time to the last, and each one's work after."""

    head: Mapping[Placement, float] | None  # None if there is no such barrier
    middle: float
    tail: Mapping[Placement, float]

    @property
    def cycles(self) -> float:
        return _longest(self.head or {}) + self.middle + _longest(self.tail)

    def repeated(self, count: int) -> _Course:
        if self.head is None or not count:
            return _Course(None, 0, {place: cycles * count for place, cycles in self.tail.items()})
        between = _longest(_summed([self.tail, self.head]))
        return self._replace(middle=self.middle * count + between * (count - 1))

    def then(self, later: _Course) -> _Course:
        if later.head is None:
            return self._replace(tail=_summed([self.tail, later.tail]))
        between = _summed([self.tail, later.head])
        if self.head is None:
            return later._replace(head=between)
        return _Course(self.head, self.middle + _longest(between) + later.middle, later.tail)


def _longest(cycles: Mapping[Placement, float]) -> float:
    return max(cycles.values(), default=0)


def _scaled(cycles: Mapping[Placement, float], factors: Mapping[int, float]) -> _Course:
    return _Course(None, 0, {place: n * factors.get(place.ipu, 1) for place, n in cycles.items()})


def origin_of(function: Function, item: Item) -> Origin:
    """The op that takes the longest in a transfer, or else the item's first."""
    works = item.step.works if item.step else ()
    return function.body[max(works, key=lambda w: w.moving).position if works else item.positions[0]].origin


class Lines:
    """Cycles by the user's line and the kind of op."""

    def __init__(self) -> None:
        self._cycles = Counter[tuple[SourceLine, str]]()
        self._origins: dict[tuple[SourceLine, str], Origin] = {}

    def add(self, origin: Origin, cycles: float) -> None:
        """Count an op's cycles."""
        self._cycles[origin.source, origin.kind] += round(cycles)
        self._origins.setdefault((origin.source, origin.kind), origin)

    @property
    def total(self) -> int:
        """Of all lines."""
        return self._cycles.total()

    def largest(self) -> list[tuple[Origin, int]]:
        """The few to name."""
        return [(self._origins[key], cycles) for key, cycles in self._cycles.most_common(MOST_NAMED)]

    def others(self) -> str:
        """A sentence that names all but the largest, if there are any."""
        named = [str(origin) for origin, _ in self.largest()[1:]]
        if (more := len(self._cycles) - MOST_NAMED) > 0:
            named.append(f"{more:,} more")
        return f" The same goes for {listed(named)}." if named else ""


def listed(names: Iterable[str]) -> str:
    """As in `a, b and c`."""
    *first, last = names
    return f"{', '.join(first)} and {last}" if first else last


def saving(share: float) -> str:
    """How every piece of advice on time ends."""
    return f"would save about {min(share, 0.99):.0%} of the run"
