"""The summary. All of it is built from `Text`, so that rich never reads a user's name as markup."""

from __future__ import annotations

import io
import itertools
from collections.abc import Iterable, Iterator, Sequence

from rich.console import Console, RenderableType, group
from rich.table import Table
from rich.text import Text

from popxl.model.results import ProfileData, format_bytes, format_ipus
from popxl.report import wording
from popxl.report.tile_maps import COLUMNS, TileMap, counts_from, tile_maps
from popxl.report.wording import ShortNames, percent

_WIDTH, LONGEST_CODE = 100, 40
_MOST_LINES, _MOST_OPS, _MOST_HOLDERS = 5, 5, 3
_SHADES = " .:-=+*#%@"  # from nothing to the most

VERDICT_STYLES = {"fits": "green", "marginal": "bold yellow", "does not fit": "bold red"}


def plain_text(renderable: RenderableType) -> str:
    """A summary without colour. It does not depend on the terminal."""
    text = io.StringIO()
    Console(file=text, width=_WIDTH, height=1, color_system=None, force_jupyter=False).print(renderable)
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines())


def figures_table(*headings: str) -> Table:
    """A table whose columns are all aligned to the right."""
    table = Table(box=None, pad_edge=False)
    for heading in headings:
        table.add_column(heading, justify="right", overflow="fold")
    return table


def rows_by_ipu(rows: Iterable[Sequence[str]]) -> Iterator[list[str]]:
    """Each IPU's row after its number. Neighbours that read the same share one."""
    for cells, alike in itertools.groupby(enumerate(rows), key=lambda row: row[1]):
        yield [format_ipus(index for index, _ in alike), *cells]


@group()
def summary(profile: ProfileData) -> Iterator[RenderableType]:
    """The summary, for a rich console."""
    names = ShortNames(profile)
    yield Text(
        wording.headline(profile), "bold" if profile.verdict == "fits" else VERDICT_STYLES[profile.verdict]
    )
    yield Text()
    yield _ipus(profile)
    yield Text()
    yield _roles(profile)
    yield Text()
    yield _largest(profile, names)
    if total := wording.available_cycles(profile):
        yield Text()
        yield _lines(profile, names, total)
        ops = [f"{wording.legible(s.name)} {percent(s.cycles, total)}" for s in profile.by_op[:_MOST_OPS]]
        if any(ipu.idle_cycles for ipu in profile.ipus):
            ops.append(f"and idle {wording.idle_share(profile)}")
        yield Text()
        yield Text.assemble(("By op: ", "bold"), ", ".join(ops))
    if maps := list(tile_maps(profile, wording.fullest(profile))):
        yield Text()
        yield _tile_maps(maps)
    if profile.compute_sets:
        yield Text()
        yield _compute_sets(profile, names)
    if profile.loops:
        yield Text()
        yield _loops(profile, names)
    if profile.findings:
        yield Text()
        yield _findings(profile, names)


def _ipus(profile: ProfileData) -> Table:
    times = [wording.cycles_by_activity(ipu) for ipu in profile.ipus]
    shown = [a for a in wording.ACTIVITIES if a in ("compute", "idle") or any(time[a] for time in times)]
    headings = ["IPU", *(wording.ACTIVITIES[a] for a in shown)]
    if profile.io_tiles:
        headings.append("IO busy")
    overshoots = ["Over by"] * any(ipu.overshoot_bytes for ipu in profile.ipus)
    table = figures_table(*headings, "Peak memory", "Fullest tile", *overshoots)
    for ipu, time in zip(profile.ipus, times, strict=True):
        cycles = [time[activity] for activity in shown]
        if profile.io_tiles:
            cycles.append(ipu.io_cycles)
        table.add_row(
            str(ipu.index),
            *(percent(part, profile.cycles) for part in cycles),
            format_bytes(ipu.peak_bytes),
            Text(percent(ipu.max_tile_bytes, profile.chip.tile_bytes), VERDICT_STYLES[ipu.verdict]),
            *[format_bytes(ipu.overshoot_bytes)] * bool(ipu.overshoot_bytes),
        )
    return table


def _roles(profile: ProfileData) -> Table:
    roles = wording.roles_in_use(profile)
    table = figures_table("IPU", *map(str.capitalize, roles))
    sizes = (ipu.memory_by_role for ipu in profile.ipus)
    for row in rows_by_ipu([format_bytes(size.get(role, 0)) for role in roles] for size in sizes):
        table.add_row(*row)
    return table


def _largest(profile: ProfileData, names: ShortNames) -> Text:
    ipu = wording.fullest(profile)
    lines = (
        " ".join(
            filter(
                None,
                (
                    t.role or t.kind,
                    t.source and f"at {names.source(t.source)}",
                    percent(t.nbytes, ipu.peak_bytes),
                ),
            )
        )
        for t in ipu.memory_by_line[:_MOST_HOLDERS]
    )
    return Text.assemble((f"IPU {ipu.index}'s peak: ", "bold"), ", ".join(lines) or "nothing")


def _lines(profile: ProfileData, names: ShortNames, total: int) -> Table:
    table = Table(box=None, pad_edge=False)
    table.add_column("Costliest lines", overflow="fold")
    table.add_column("Cycles", justify="right", no_wrap=True)
    table.add_column("Share", justify="right", no_wrap=True)
    table.add_column("", overflow="fold", style="dim")
    for share in profile.by_line[:_MOST_LINES]:
        table.add_row(
            Text(names.source(share.name), "cyan"),
            f"{share.cycles:,}",
            percent(share.cycles, total),
            Text(wording.legible(names.code(share.name), LONGEST_CODE)),
        )
    return table


def _tile_maps(maps: Sequence[TileMap]) -> Table:
    """Side by side, with a character for each tile."""
    table, cells = Table.grid(padding=(0, 4)), []
    for each in maps:
        table.add_column(width=COLUMNS, overflow="fold")
        shades = zip(each.values, each.shades(len(_SHADES) - 1), strict=True)
        marks = "".join("!" if value > each.limit else _SHADES[shade] for value, shade in shades)
        rows = (marks[start : start + COLUMNS] for start in range(0, len(marks), COLUMNS))
        cells.append(Text("\n".join(rows) if len(set(marks)) > 1 else f"(all tiles are at {marks[0]})"))
    table.add_row(
        *(
            Text.assemble((each.title, "bold"), f" by tile, from {_SHADES[1]} to {_SHADES[-1]}")
            for each in maps
        )
    )
    table.add_row(*(Text(each.caption) for each in maps))
    table.add_row(*cells)
    return table


def _compute_sets(profile: ProfileData, names: ShortNames) -> Table:
    table = figures_table("Compute set", "Tiles", "Runs", "Cycles", "Slowest tile", "Imbalance")
    table.columns[0].justify = "left"
    shown = profile.compute_sets[:_MOST_LINES]
    table.add_column("Counts" * any(each.basis for each in shown), overflow="fold")
    for each in shown:
        figures = (f"{number:,}" for number in (each.tiles, each.executions, each.cycles))
        where = Text(names.source(each.source), "cyan")
        table.add_row(where, *figures, str(each.slowest_tile), f"{each.imbalance:.2f}", counts_from(each))
    return table


def _loops(profile: ProfileData, names: ShortNames) -> Table:
    table = Table(box=None, pad_edge=False)
    for heading in ("While loop", "Body", "Trips", "Assumed from"):
        table.add_column(heading, justify="right" if heading == "Trips" else "left", overflow="fold")
    for loop in profile.loops:
        where, body = Text(names.source(loop.source), "cyan"), Text(names.graph(loop.name))
        table.add_row(where, body, wording.trip_count(loop), wording.trip_basis(loop))
    return table


def _findings(profile: ProfileData, names: ShortNames) -> Table:
    table = Table.grid(padding=(0, 1))
    table.add_column(no_wrap=True)
    table.add_column(overflow="fold")
    detailed = wording.fullest(profile).index
    for finding in profile.findings:
        lines = names.sentences(finding.message)
        if finding.topic == "memory" and finding.ipu != detailed:
            del lines[1:]  # one IPU's list of tensors is enough here
        label = Text(f"{finding.severity}:", "bold yellow" if finding.severity == "warning" else "bold blue")
        table.add_row(label, Text("\n".join(lines)))
    return table
