"""The summary. All of it is built from `Text`, so that rich never reads a user's name as markup."""

from __future__ import annotations

import io
from collections.abc import Iterator

from rich.console import Console, RenderableType, group
from rich.table import Table
from rich.text import Text

from popxl.model.results import ProfileData, format_bytes
from popxl.report import wording
from popxl.report.wording import ShortNames, percent

_WIDTH, _LONGEST_CODE = 100, 40
_MOST_LINES, _MOST_OPS = 5, 5


def summary_text(profile: ProfileData) -> str:
    """The summary without colour. It does not depend on the terminal."""
    text = io.StringIO()
    Console(file=text, width=_WIDTH, height=1, color_system=None, force_jupyter=False).print(summary(profile))
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines())


@group()
def summary(profile: ProfileData) -> Iterator[RenderableType]:
    """The summary, for a rich console."""
    names = ShortNames(profile)
    yield Text(wording.headline(profile), "bold" if profile.fits else "bold red")
    yield Text()
    yield _ipus(profile)
    if total := sum(share.cycles for share in profile.by_line):
        yield Text()
        yield _lines(profile, names, total)
        ops = (f"{wording.legible(s.name)} {percent(s.cycles, total)}" for s in profile.by_op[:_MOST_OPS])
        yield Text()
        yield Text.assemble(("By op: ", "bold"), ", ".join(ops))
    if profile.findings:
        yield Text()
        yield _findings(profile, names)


def _ipus(profile: ProfileData) -> Table:
    times = [wording.cycles_by_activity(ipu) for ipu in profile.ipus]
    shown = [a for a in wording.ACTIVITIES if a in ("compute", "idle") or any(time[a] for time in times)]
    table = Table(box=None, pad_edge=False)
    headings = ["IPU", *(wording.ACTIVITIES[a] for a in shown)]
    if profile.io_tiles:
        headings.append("IO busy")
    for heading in (*headings, "Peak memory", "Fullest tile"):
        table.add_column(heading, justify="right", overflow="fold")
    for ipu, time in zip(profile.ipus, times, strict=True):
        cycles = [time[activity] for activity in shown]
        if profile.io_tiles:
            cycles.append(ipu.io_cycles)
        table.add_row(
            str(ipu.index),
            *(percent(part, profile.cycles) for part in cycles),
            format_bytes(ipu.peak_bytes),
            Text(percent(ipu.max_tile_bytes, profile.chip.tile_bytes), "green" if ipu.fits else "bold red"),
        )
    return table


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
            Text(wording.legible(wording.code_at(share.name), _LONGEST_CODE)),
        )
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
