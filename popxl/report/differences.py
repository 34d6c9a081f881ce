"""A comparison in words and in the terminal's tables. The page uses the same words."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import NamedTuple

from rich.console import RenderableType, group
from rich.table import Table
from rich.text import Text

from popxl.model.results import ProfileData, format_bytes
from popxl.report import wording
from popxl.report.comparison import Change, Comparison, FindingChange, IpuChange
from popxl.report.terminal import LONGEST_CODE, VERDICT_STYLES, figures_table, rows_by_ipu
from popxl.report.wording import legible, percent

Format = Callable[[float], str]

_MOST_ROWS = 5
_STATUS_STYLES = {"new": "bold yellow", "gone": "bold green", "changed": "bold blue"}


class Listing(NamedTuple):
    """A table of changes, and how to write its figures."""

    title: str
    changes: list[Change]
    format: Format


def listings(comparison: Comparison) -> list[Listing]:
    """The tables that have something to say. Where there are no scopes, theirs has not."""
    has_scopes = any(s.name for s in (*comparison.before.by_scope, *comparison.after.by_scope))
    found = [
        Listing("Time by line", comparison.by_line, wording.duration),
        Listing("Time by name scope", comparison.by_scope if has_scopes else [], wording.duration),
        Listing("Time by op", comparison.by_op, wording.duration),
        Listing("Memory by line", comparison.memory_by_line, format_bytes),
    ]
    return [listing for listing in found if listing.changes]


def signed(difference: float, format: Format) -> str:
    """A difference with its sign, or `0`."""
    return ("+" if difference > 0 else "-") + format(abs(difference)) if difference else "0"


def pace(comparison: Comparison) -> str:
    """How the second run's time relates to the first's."""
    before, after = comparison.before.seconds, comparison.after.seconds
    if before == after:
        return "the same time"
    if not before or not after:
        return "more time" if after else "no time"
    ratio = max(before / after, after / before)
    if ratio < 1.1:
        return f"{percent(abs(after - before), before)} {'less' if after < before else 'more'} time"
    return f"{ratio:,.2f} times as {'fast' if after < before else 'long'}"


def other_work(comparison: Comparison) -> str:
    """A reminder to follow `pace` if the runs do different amounts of work, and else `""`."""
    before, after = (
        p.replicas * sum(ipu.flops for ipu in p.ipus) for p in (comparison.before, comparison.after)
    )
    return f", for {after / before:,.3g} times the FLOPs" if before and abs(after / before - 1) > 0.01 else ""


def headline(comparison: Comparison) -> str:
    """The change in time and in the verdict."""
    before, after = comparison.before, comparison.after
    times = f"{wording.duration(before.seconds)} to {wording.duration(after.seconds)}"
    if before.verdict == after.verdict:
        verdicts = f'stays "{after.verdict}"'
    else:
        verdicts = f'goes from "{before.verdict}" to "{after.verdict}"'
    old, new = (wording.assumed_trips(profile) or "none" for profile in (before, after))
    trips = (
        wording.trips_sentence(after)
        if old == new
        else f" Trips of while loops: {old} before, and {new} after."
    )
    return f"One run goes from {times}: {pace(comparison)}{other_work(comparison)}. The verdict {verdicts}.{trips}"


def roles_shown(comparison: Comparison) -> list[str]:
    """The roles that hold anything in either profile."""
    used = {r for ipu in comparison.ipus for r, c in ipu.memory_by_role.items() if c.before or c.after}
    return [role for role in wording.ROLE_CLASSES if role in used]


def role_difference(ipu: IpuChange, role: str) -> float:
    """The bytes that a role has gained on an IPU."""
    return ipu.memory_by_role.get(role, Change(role, 0, 0)).difference


def finding_lines(comparison: Comparison, change: FindingChange) -> list[str]:
    """The first line of each form that the finding has, the newer first."""
    forms = zip(comparison.names, change, strict=True)
    return list(dict.fromkeys([names.sentences(f.message)[0] for names, f in forms if f][::-1]))


@group()
def summary(comparison: Comparison) -> Iterator[RenderableType]:
    """The comparison, for a rich console."""
    yield Text(headline(comparison), "bold")
    parts = [_overall(comparison), _memory(comparison), *map(_listed, listings(comparison))]
    for part in [*parts, _findings(comparison)] if comparison.findings else parts:
        yield Text()
        yield part


def _overall(comparison: Comparison) -> Table:
    rows: dict[str, Callable[[ProfileData], str | Text]] = {
        "Machine": lambda p: Text(wording.machine(p)),
        "One run": lambda p: f"{wording.duration(p.seconds)} ({p.cycles:,} cycles)",
        "Idle": wording.idle_share,
        "Products": wording.flop_rate,
        "Verdict": lambda p: Text(f"it {wording.verdict(p)}", VERDICT_STYLES[p.verdict]),
        "Memory": wording.fullness,
    }
    table = Table(box=None, pad_edge=False)
    for heading in ("", *comparison.labels):
        table.add_column(Text(legible(heading)), overflow="fold")
    for name, describe in rows.items():
        table.add_row(name, describe(comparison.before), describe(comparison.after))
    return table


def _memory(comparison: Comparison) -> Table:
    roles = roles_shown(comparison)
    table = figures_table("IPU", "Fullest tile", *map(str.capitalize, roles))

    def cells(ipu: IpuChange) -> list[str]:
        sides = (ipu.before, comparison.before.chip), (ipu.after, comparison.after.chip)
        tiles = (percent(side.max_tile_bytes, chip.tile_bytes) if side else "none" for side, chip in sides)
        return [" -> ".join(tiles), *(signed(role_difference(ipu, role), format_bytes) for role in roles)]

    for row in rows_by_ipu(map(cells, comparison.ipus)):
        table.add_row(*row)
    return table


def _listed(listing: Listing) -> Table:
    table = Table(box=None, pad_edge=False)
    table.add_column(listing.title, overflow="fold")
    for heading in "Before", "After", "Change":
        table.add_column(heading, justify="right", no_wrap=True)
    table.add_column("", overflow="fold", style="dim")
    for change in listing.changes[:_MOST_ROWS]:
        table.add_row(
            Text(change.name, "cyan"),
            *(
                "none" if figure is None else listing.format(figure)
                for figure in (change.before, change.after)
            ),
            Text(signed(change.difference, listing.format), "red" if change.difference > 0 else "green"),
            Text(legible(change.code, LONGEST_CODE)),
        )
    if rest := listing.changes[_MOST_ROWS:]:
        table.add_row(f"{len(rest):,} more", "", "", signed(sum(c.difference for c in rest), listing.format))
    return table


def _findings(comparison: Comparison) -> Table:
    table = Table.grid(padding=(0, 1))
    table.add_column(no_wrap=True)
    table.add_column(overflow="fold")
    for change in comparison.findings:
        latest, *earlier = finding_lines(comparison, change)
        table.add_row(Text(f"{change.status}:", _STATUS_STYLES[change.status]), Text(latest))
        for line in earlier:
            table.add_row(Text("was:"), Text(line), style="dim")
    return table
