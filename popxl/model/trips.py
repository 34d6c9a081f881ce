"""How many trips the model takes each while loop to make, and why."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from fractions import Fraction
from typing import Any, TypeAlias

from popxl._base.arguments import as_int
from popxl._ir import Graph
from popxl.model.results import Finding, LoopTrips, TripBasis
from popxl.ops.while_loop import CHECKPOINT_LEVELS, Loop
from popxl.utils import Array

# One count for every loop, or counts by the body graph, its id, or the `file:line` of the loop.
TripCounts: TypeAlias = int | Mapping[Any, int]

DEFAULT_TRIPS = 1


def _count(value: Any) -> int:
    if isinstance(value, bool) or not 0 <= as_int(value, "a count in `trips`") < 2**63:
        raise ValueError(f"a count in `trips` must be a whole number from 0 to 2**63 - 1, not {value!r}")
    return int(value)


def _name(key: Any) -> str:
    if not isinstance(key, Graph | str):
        raise TypeError(f"a key of `trips` must be a loop's body graph, its id or a `file:line`, not {key!r}")
    return key.id if isinstance(key, Graph) else key


def _recomputations(trips: int) -> int:
    """How often the gradient of a loop runs its body, to get from checkpoints to the state of each trip."""
    last, span = max(trips - 1, 0), 2**CHECKPOINT_LEVELS
    near = sum((last // 2**level + 1) // 2 * (2**level - 1) for level in range(CHECKPOINT_LEVELS))
    restarts = last // span
    return int(last + near + span * restarts * (restarts + 1) // 2 - restarts)


def whole(trips: Fraction) -> int:
    """To the nearest whole number, but not 0 if there was a trip."""
    return max(int(trips + Fraction(1, 2)), 1) if trips else 0


class Trips:
    """An argument decides, then a run's counts, and failing both the default.

    Attributes:
        measured: The counters of a run by key, each with the replica as its first axis.
    """

    def __init__(
        self, given: TripCounts | None = None, measured: Mapping[Hashable, Array] | None = None
    ) -> None:
        self.measured = measured or {}
        self._for_all = None if given is None or isinstance(given, Mapping) else _count(given)
        self._by_name = {_name(k): _count(n) for k, n in given.items()} if isinstance(given, Mapping) else {}
        self._assumed: dict[Loop, LoopTrips] = {}

    def _given(self, loop: Loop) -> int | None:
        return next((self._by_name[name] for name in _names_of(loop) if name in self._by_name), self._for_all)

    def is_given(self, loop: Loop) -> bool:
        """Whether the argument has a count for a loop."""
        return self._given(loop) is not None

    def assume(self, loop: Loop, measured: tuple[int, int] | None = None) -> Fraction:
        """The mean trips of an entry to a loop. `measured` is (entries, trips), by default the busiest replica's."""
        if measured is None and loop in self.measured:
            measured = max(self.measured[loop].tolist(), key=lambda pair: pair[1])
        given, entries = self._given(loop), 0
        basis: TripBasis = "argument" if given is not None else "default" if measured is None else "run"
        if given is None and measured is not None:
            entries = int(measured[0])
            trips = Fraction(int(measured[1]), max(entries, 1))
        else:
            trips = Fraction(DEFAULT_TRIPS if given is None else given)
            for _ in range(loop.parts.count("recomputed")):
                trips = Fraction(_recomputations(whole(trips)), max(whole(trips), 1))
        self._assumed[loop] = LoopTrips(
            repr(loop), str(loop.source), whole(trips), basis, entries, float(trips)
        )
        return trips

    def assumed(self) -> tuple[LoopTrips, ...]:
        """What `assume` has given. Raises ValueError if the argument names a loop that it was not asked about."""
        if unknown := self._by_name.keys() - {name for loop in self._assumed for name in _names_of(loop)}:
            known = ", ".join(
                f"{loop.name} at {loop.source.short}" for loop in self._assumed if not loop.parts
            )
            raise ValueError(
                f"`trips` names {', '.join(map(repr, sorted(unknown)))}, but the program's while loops have "
                f"these bodies and lines: {known or 'there are none'}"
            )
        return tuple(self._assumed.values())

    def findings(self) -> list[Finding]:
        """A note for each line whose loops have the default count."""
        return [
            Finding(
                "program",
                "note",
                f"The trips of the while_loop at {source} are unknown, so the cycles are for {DEFAULT_TRIPS} trip. "
                "Give the estimate `trips=`, or take a Session's profile after it has run.",
                source=source,
            )
            for source in dict.fromkeys(t.source for t in self._assumed.values() if t.basis == "default")
        ]


def _names_of(loop: Loop) -> tuple[str, ...]:
    return loop.name, str(loop.source), loop.source.short
