"""What changed from one profile to another."""

from __future__ import annotations

import os
import re
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import PurePath
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from popxl._base.durable import replace_file
from popxl.model.results import Finding, IpuProfile, ProfileData, Share
from popxl.report.wording import ShortNames, legible

if TYPE_CHECKING:
    from rich.console import RenderableType

T = TypeVar("T")

_FIGURES = re.compile(r"[\d.,]*\d( [KMG]?i?B\b)?")
_OPENING = 60  # the characters of a finding that tell what it is about


class Change(NamedTuple):
    """A figure in both profiles.

    Attributes:
        name: What it belongs to, as reports show it.
        before: The first profile's figure, or None if that has no such thing.
        after: The second's.
        code: For a line, its code.
    """

    name: str
    before: float | None
    after: float | None
    code: str = ""

    @property
    def difference(self) -> float:
        """`after` less `before`."""
        return (self.after or 0) - (self.before or 0)


class IpuChange(NamedTuple):
    """The IPU with one number in both profiles. It is None in a profile with fewer IPUs."""

    ipu: int
    before: IpuProfile | None
    after: IpuProfile | None

    @property
    def memory_by_role(self) -> dict[str, Change]:
        """The bytes of each role at the peak. If a file has no roles, all but code are `"unknown"` in both."""
        sides = [ipu.memory_by_role if ipu else {} for ipu in (self.before, self.after)]
        if any("unknown" in side for side in sides):
            sides = [s and {"code": s["code"], "unknown": sum(s.values()) - s["code"]} for s in sides]
        return {role: Change(role, sides[0].get(role), sides[1].get(role)) for role in sides[0] | sides[1]}


class FindingChange(NamedTuple):
    """A finding that is new (`before` is None), gone (`after` is None), or has other figures or words."""

    before: Finding | None
    after: Finding | None

    @property
    def status(self) -> str:
        """`"new"`, `"gone"` or `"changed"`."""
        return "new" if self.before is None else "gone" if self.after is None else "changed"


@dataclass(frozen=True, repr=False)
class Comparison:
    """What changed from one profile to another, from `Profile.compare`. It prints as tables.

    Times are seconds, so that chips with different clocks compare. Those of lines, scopes and ops are summed over
    the IPUs. Such lists have only what changed, with the largest change first.

    Attributes:
        before: The profile whose `compare` was called.
        after: The other.
        labels: What the reports call them.
    """

    before: ProfileData
    after: ProfileData
    labels: tuple[str, str] = ("Before", "After")

    @property
    def speedup(self) -> float:
        """How many times as fast a run has become. It knows nothing of the work in a run."""
        before, after = self.before.seconds, self.after.seconds
        return before / after if after else float("inf") if before else 1.0

    @property
    def ipus(self) -> list[IpuChange]:
        """Each IPU that either profile has."""
        before, after = dict(enumerate(self.before.ipus)), dict(enumerate(self.after.ipus))
        return [IpuChange(index, before.get(index), after.get(index)) for index in before | after]

    @cached_property
    def by_line(self) -> list[Change]:
        """The time of each line. A line is known by its file's name and its code, so it may have moved."""
        return self._by_source(*(_seconds(profile, profile.by_line) for profile in (self.before, self.after)))

    @cached_property
    def by_scope(self) -> list[Change]:
        """The time of each name scope."""
        return self._by_name(self.before.by_scope, self.after.by_scope)

    @cached_property
    def by_op(self) -> list[Change]:
        """The time of each kind of op."""
        return self._by_name(self.before.by_op, self.after.by_op)

    @cached_property
    def memory_by_line(self) -> list[Change]:
        """The bytes that each line holds at the IPUs' peaks."""
        totals = Counter[str](), Counter[str]()
        for total, profile in zip(totals, (self.before, self.after), strict=True):
            for t in (t for ipu in profile.ipus for t in ipu.live_at_peak if t.source):
                total[t.source] += t.nbytes
        return self._by_source(dict(totals[0]), dict(totals[1]))

    @cached_property
    def findings(self) -> list[FindingChange]:
        """The findings that differ."""

        def words(side: int, finding: Finding) -> Hashable:
            return finding.severity, *self.names[side].sentences(finding.message)

        def subject(side: int, finding: Finding) -> Hashable:
            opening = _FIGURES.sub("#", self.names[side].sentences(finding.message)[0])[:_OPENING]
            return finding.topic, finding.topic == "memory" or opening

        pairs = _paired(self.before.findings, self.after.findings, words, subject)
        return [FindingChange(a, b) for a, b in pairs if not (a and b and words(0, a) == words(1, b))]

    @cached_property
    def names(self) -> tuple[ShortNames, ShortNames]:
        """How the reports shorten each profile's paths."""
        return ShortNames(self.before), ShortNames(self.after)

    def _by_name(self, old: Sequence[Share], new: Sequence[Share]) -> list[Change]:
        before, after = _seconds(self.before, old), _seconds(self.after, new)
        return _ranked(Change(legible(n) or "(none)", before.get(n), after.get(n)) for n in before | after)

    def _by_source(self, before: dict[str, float], after: dict[str, float]) -> list[Change]:
        def code(side: int, source: str) -> Hashable:
            quote = (self.before, self.after)[side].quotes.get(source)
            return (PurePath(source.rpartition(":")[0]).name, quote) if quote else object()

        keys: list[Callable[[int, str], Hashable]] = [
            lambda side, source: (source, code(side, source)),
            code,
            lambda _, source: source,
            lambda _, source: PurePath(source).name,
            lambda side, source: (self.before, self.after)[side].quotes.get(source) or object(),
        ]
        changes = []
        for old, new in _paired(sorted(before, key=_in_order), sorted(after, key=_in_order), *keys):
            names, source = (self.names[0], old or "") if new is None else (self.names[1], new)
            figures = None if old is None else before[old], None if new is None else after[new]
            changes.append(Change(names.source(source), *figures, names.code(source)))
        return _ranked(changes)

    def summary(self) -> str:
        """The changes as text. `rich.print(comparison)` adds colour."""
        from popxl.report.terminal import plain_text

        return plain_text(self.__rich__())

    def save_html(self, path: str | os.PathLike[str], title: str | None = None) -> None:
        """Write the changes as a page, in one file that needs no network. It quotes source lines."""
        from popxl.report.page import comparison_page

        replace_file(path, comparison_page(self, title))

    def __repr__(self) -> str:
        return self.summary()

    def __rich__(self) -> RenderableType:
        from popxl.report.differences import summary

        return summary(self)

    def _repr_html_(self) -> str:
        from popxl.report.differences import headline
        from popxl.report.page import comparison_page, embedded

        return embedded(headline(self), comparison_page(self))


def _seconds(profile: ProfileData, shares: Iterable[Share]) -> dict[str, float]:
    return {share.name: share.cycles / profile.chip.clock_hz for share in shares}


def _in_order(source: str) -> tuple[str, int, str]:
    file, _, line = source.rpartition(":")
    return file, len(line), line


def _ranked(changes: Iterable[Change]) -> list[Change]:
    return sorted((change for change in changes if change.difference), key=lambda c: -abs(c.difference))


def _paired(
    before: Sequence[T], after: Sequence[T], *keys: Callable[[int, T], Hashable]
) -> list[tuple[T | None, T | None]]:
    """Pair items in order by each key in turn, which takes the side and the item. The rest pair with None."""
    left, partners = dict(enumerate(before)), dict[int, T]()
    for key in keys:
        waiting: dict[Hashable, deque[int]] = defaultdict(deque)
        for index, item in left.items():
            waiting[key(0, item)].append(index)
        for index, item in enumerate(after):
            if index not in partners and (queue := waiting.get(key(1, item))):
                partners[index] = left.pop(queue.popleft())
    return [
        *((partners.get(i), item) for i, item in enumerate(after)),
        *((item, None) for item in left.values()),
    ]
