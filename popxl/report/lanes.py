"""Arranges a timeline's spans for drawing: by lane, by stage, and on an axis that long loops do not swamp."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from popxl._ir import Placement
from popxl.model.results import ProfileData, Span

_FOLDED_ROOM = 0.15  # the width of all folded loops, beside 1 for the rest of the run


class Block(NamedTuple):
    """Adjacent spans that belong together: a call of a stage, transfers between stages, or a folded loop."""

    start: int
    end: int
    stage: str | None  # None for transfers
    call: int | None
    iterations: int


def lanes(profile: ProfileData) -> dict[Placement, list[Span]]:
    """The spans of every IPU's compute tiles, and of the IO tiles that have any."""
    found: dict[Placement, list[Span]] = {Placement(ipu.index): [] for ipu in profile.ipus}
    for span in profile.timeline:
        found.setdefault(Placement(span.ipu, span.tile_set), []).append(span)
    return dict(sorted(found.items()))


def _continues(before: Block, block: Block) -> bool:
    is_same_call = (before.stage, before.call) == (block.stage, block.call)
    return before.end == block.start and is_same_call and not (before.iterations or block.iterations)


def blocks(spans: Iterable[Span]) -> list[Block]:
    """The blocks of one lane. The gaps between them are its bubbles."""
    found: list[Block] = []
    for span in spans:
        is_transfer = span.kind != "compute" and span.call is None and not span.iterations
        stage = None if is_transfer else span.stage
        block = Block(span.start, span.start + span.cycles, stage, span.call, span.iterations)
        if found and _continues(found[-1], block):
            block = block._replace(start=found.pop().start)
        found.append(block)
    return found


def shortened_stretches(spans: Sequence[Span], cycles: int) -> list[tuple[int, int, float]]:
    """The start, end and drawn length of each stretch in which only folded loops run, if they take much room."""
    folded, detailed = Counter[int](), Counter[int]()
    for span in spans:
        changes = folded if span.iterations else detailed
        changes[span.start] += 1
        changes[span.start + span.cycles] -= 1
    stretches, loops, others = [], 0, 0
    for start, end in itertools.pairwise(sorted(folded.keys() | detailed.keys())):
        loops, others = loops + folded[start], others + detailed[start]
        if loops and not others:
            stretches.append((start, end))
    rest = cycles - sum(end - start for start, end in stretches)
    if not rest or cycles - rest < 2 * _FOLDED_ROOM * rest:
        return []
    length = _FOLDED_ROOM * rest / len(stretches)
    return [(start, end, length) for start, end in stretches if end - start > length]
