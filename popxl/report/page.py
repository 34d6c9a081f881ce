"""The report: one HTML file that loads nothing. Its tables are made here, and its script draws the charts."""

from __future__ import annotations

import functools
import html
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jinja2

from popxl.model.results import IpuProfile, ProfileData, Share, Span, format_bytes
from popxl.report import differences, histograms, tile_maps, wording
from popxl.report.comparison import Comparison
from popxl.report.lanes import Block, blocks, lanes, shortened_stretches
from popxl.report.ranges import Ranges
from popxl.report.wording import ShortNames, legible

_MOST_SHARES, _MOST_TENSORS, _MOST_CHANGES = 20, 12, 12
_COLOURS = 10  # that page.css has for stages
_NONE = -1


class _Row(NamedTuple):
    """A row of a table of costs."""

    name: str
    code: str
    share: Share


class _Breakdown(NamedTuple):
    """A table of costs, and the shares that it has no room for."""

    title: str
    rows: list[_Row]
    others: Sequence[Share]


@functools.cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    environment.filters.update(
        bytes=format_bytes,
        legible=legible,
        percent=wording.percent,
        grouped="{:,}".format,
        duration=lambda seconds: _typeset(wording.duration(seconds)),
        typeset=_typeset,
        width=lambda part, whole: f"width:{100 * part / (whole or 1):.2f}%",
    )
    return environment


def _typeset(figure: str) -> str:
    return figure.replace("us", "\N{MICRO SIGN}s").replace("-", "\N{MINUS SIGN}")


def page(profile: ProfileData, title: str | None = None, ranges: Ranges | None = None) -> str:
    """The whole report. Without a title it is named after the file of the costliest line."""
    names = ShortNames(profile)
    if title is None:
        costliest = profile.by_line[:1]
        title = names.source(costliest[0].name).rpartition(":")[0] if costliest else "Empty program"
    return (
        _environment()
        .get_template("page.html")
        .render(
            title=str(title),
            profile=profile,
            names=names,
            wording=wording,
            breakdowns=_breakdowns(profile, names),
            most_rows=_MOST_TENSORS,
            charts=_charts(profile, names),
            ranges=ranges,
            histograms=histograms,
            tile_maps=tile_maps,
        )
    )


def comparison_page(comparison: Comparison, title: str | None = None) -> str:
    """A comparison, which needs no script."""
    return (
        _environment()
        .get_template("comparison.html")
        .render(
            title=" \N{RIGHTWARDS ARROW} ".join(comparison.labels) if title is None else str(title),
            comparison=comparison,
            differences=differences,
            wording=wording,
            format_bytes=format_bytes,
            most_rows=_MOST_CHANGES,
        )
    )


def embedded(headline: str, whole_page: str) -> str:
    """A page for a notebook. A frame keeps its styles and script apart, and the headline outlasts a sanitiser."""
    return (
        f"<p>{html.escape(headline)}</p>"
        '<iframe title="popxl report" sandbox="allow-scripts" style="width:100%;height:720px;border:0;resize:vertical" '
        f'srcdoc="{html.escape(whole_page)}"></iframe>'
    )


def _breakdowns(profile: ProfileData, names: ShortNames) -> list[_Breakdown]:
    tables: tuple[tuple[str, Sequence[Share], Callable[[str], tuple[str, str]]], ...] = (
        ("Line", profile.by_line, lambda name: (names.source(name), names.code(name))),
        ("Op", profile.by_op, lambda name: (legible(name), "")),
        ("Name scope", profile.by_scope, lambda name: (legible(name) or "(none)", "")),
        ("Graph", profile.by_graph, lambda name: (names.graph(name), "")),
    )
    return [
        _Breakdown(title, [_Row(*describe(s.name), s) for s in shares[:_MOST_SHARES]], shares[_MOST_SHARES:])
        for title, shares, describe in tables
    ]


def _numbering() -> defaultdict[Any, int]:
    """Gives each new key the next number."""
    numbers: defaultdict[Any, int] = defaultdict(lambda: len(numbers))
    return numbers


def _packed(rows: Iterable[tuple[int, ...]]) -> list[int]:
    """Rows that begin with a start and an end, as one list in which those two are a gap and a length."""
    flat, previous_end = [], 0
    for start, end, *rest in rows:
        flat += [start - previous_end, end - start, *rest]
        previous_end = end
    return flat


def _stage_numbers(drawn: Iterable[Block]) -> dict[str, int]:
    """The longest stages get the first numbers, and so colours of their own, in order of appearance."""
    cycles = Counter[str]()
    for block in drawn:
        if block.stage is not None:
            cycles[block.stage] += 0 if block.iterations else block.end - block.start
    longest = {stage for stage, spent in cycles.most_common(_COLOURS) if spent * 100 > cycles.total()}
    return {stage: number for number, stage in enumerate(sorted(cycles, key=lambda s: s not in longest))}


def _charts(profile: ProfileData, names: ShortNames) -> dict[str, Any]:
    """What `page.js` draws. Each text is stored once, and spans refer to it by number."""
    ops, sources, drawn, by_lane = _numbering(), _numbering(), [], lanes(profile)
    blocks_of = {place: blocks(spans) for place, spans in by_lane.items() if place.tile_set == "compute"}
    stages = _stage_numbers(block for lane in blocks_of.values() for block in lane)

    def op_number(span: Span) -> int:
        return ops[span.name, span.kind, sources[span.source], span.folded]

    for place, spans in by_lane.items():
        block_rows = [
            (
                block.start,
                block.end,
                _NONE if block.stage is None else stages[block.stage],
                _NONE if block.call is None else block.call,
                block.iterations,
            )
            for block in blocks_of.get(place, ())
        ]
        span_rows = [(span.start, span.start + span.cycles, op_number(span)) for span in spans]
        io = place.tile_set == "io"
        drawn.append({"ipu": place.ipu, "io": io, "blocks": _packed(block_rows), "spans": _packed(span_rows)})
    return {
        "cycles": profile.cycles,
        "clockHz": profile.chip.clock_hz,
        "activities": wording.ACTIVITIES,
        "lanes": drawn,
        "stages": [names.graph(stage) for stage in stages],
        "ops": [(legible(name), *rest) for name, *rest in ops],
        "sources": [(names.source(source), names.code(source)) for source in sources],
        "shortened": shortened_stretches(profile.timeline, profile.cycles),
        "ipus": [_memory_chart(ipu, profile) for ipu in profile.ipus],
    }


def _memory_chart(ipu: IpuProfile, profile: ProfileData) -> dict[str, Any]:
    cycles = profile.cycles
    changes = [s for i, s in enumerate(ipu.memory) if not i or s.nbytes != ipu.memory[i - 1].nbytes]
    ends = [*(sample.cycle for sample in changes[1:]), cycles]
    return {
        "name": f"IPU {ipu.index}",
        "busy": wording.percent(cycles - ipu.idle_cycles, cycles),
        "used": wording.percent(ipu.max_tile_bytes, profile.chip.tile_bytes),
        "capacity": ipu.capacity_bytes,
        "peak": ipu.peak_bytes,
        "alwaysLive": ipu.always_live_bytes,
        "levels": _packed((s.cycle, end, s.nbytes) for s, end in zip(changes, ends, strict=True)),
    }
