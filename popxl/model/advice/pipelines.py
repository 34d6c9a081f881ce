"""Whether the IPUs work at the same time, and what holds them back."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping

from popxl._ir import Placement
from popxl.compiler.program import Function, Origin
from popxl.model.advice.ordering import Reordering
from popxl.model.advice.room import spare_tile_bytes
from popxl.model.advice.sketch import WORTH_SAYING, Lines, Sketch, origin_of, saving
from popxl.model.memory import Memory
from popxl.model.results import Finding
from popxl.model.shares import graph_name

_BALANCED = 1.15  # the busiest IPU's work over the average


class _Work:
    """Each IPU's compute: in all, by graph, and as the number of ops of each length."""

    def __init__(self, sketch: Sketch) -> None:
        self.cycles = Counter[int]()
        self.graphs: dict[int, Counter[str]] = defaultdict(Counter)
        self.ops: dict[int, Counter[int]] = defaultdict(Counter)
        for function, steps in sketch.timing.steps.items():
            runs, name = sketch.timing.runs[function], graph_name(function)
            for work in (work for step in steps if runs and not step.barrier for work in step.works):
                if work.place.tile_set == "compute" and (cycles := work.cycles):
                    self.cycles[work.place.ipu] += cycles * runs
                    self.graphs[work.place.ipu][name] += cycles * runs
                    self.ops[work.place.ipu][cycles] += runs


def pipeline(sketch: Sketch, memory: Memory, reordering: Reordering) -> Iterator[Finding]:
    """The cause if the IPUs take turns, and else how well they are used."""
    if len(sketch.ipus[sketch.timing.layout.program.main]) < 2 or len((work := _Work(sketch)).cycles) < 2:
        return
    barriers, copies, routes = 0.0, Lines(), Counter[tuple[Placement, Placement]]()
    for function, item, runs in sketch.transfers():
        if item.step and item.step.blocking and item.step.barrier == sketch.timing.layout.places:
            barriers += item.duration * runs
            if item.is_copy:
                copies.add(origin_of(function, item), runs)
                routes[item.step.works[0].place, item.step.works[-1].place] += runs
    beside = {
        (f, item.step.position) for f, item, _ in sketch.transfers() if item.step and not item.step.blocking
    }
    if beside:  # what compute does not hide of the transfers on IO tiles
        barriers += sketch.cycles - Sketch(sketch.timing, beside).cycles
    count, total, most = len(work.cycles), work.cycles.total(), max(work.cycles.values())
    window = max(sketch.timing.cycles - barriers, most)
    causes = [cause for cause in (_own_copies(sketch), reordering.taking_turns(count)) if cause]
    yield from causes
    if total - window < WORTH_SAYING * (total - most):
        if routes and not causes:
            yield _unpipelined(sketch, memory, work, copies.largest()[0][0], routes)
        return
    message = (
        f"The {count} IPUs work at the same time, {total / window:.1f} on average. They idle for "
        f"{sketch.share(window - total / count):.0%} of the run, while the pipeline fills and drains or waits for "
        f"its slowest stage. Transfers and copies take another {sketch.share(barriers):.0%}."
    )
    yield Finding("pipeline", "note", message)
    if most > _BALANCED * total / count:
        yield _bottleneck(sketch, memory, work)


def _stage_of(origin: Origin) -> int | None:
    return origin.micro_batch.stage if origin.micro_batch else None


def _own_copies(sketch: Sketch) -> Finding | None:
    """Copies inside a pipeline's stage. Those between stages are outside the stages' graphs."""
    stages: dict[Function, int] = {}
    inside, lines = dict[tuple[Function, int], Origin](), Lines()
    between = 0.0  # the longest exchange between stages, which a moved copy would share
    copies: list[tuple[float, int]] = []
    for function, items in reversed(sketch.items.items()):
        for item in items:
            if item.call:
                stage = stages.get(function, _stage_of(origin_of(function, item)))
                if stage is not None:
                    stages[item.call.callee] = stage
            elif item.step and item.is_copy and not item.step.implicit and function in stages:
                inside[function, item.step.position] = origin = origin_of(function, item)
                lines.add(origin, item.duration * sketch.timing.runs[function])
                copies.append((item.duration, sketch.timing.runs[function]))
            elif item.is_copy:
                between = max(between, item.duration)
    if not inside:
        return None
    left = sum(max(cycles - between, 0) * runs for cycles, runs in copies)
    share = sketch.share(sketch.cycles - Sketch(sketch.timing, inside).cycles - left)
    if share < WORTH_SAYING:
        return None
    copy = lines.largest()[0][0]
    stage = next(stages[function] for (function, _), origin in inside.items() if origin == copy)
    message = (
        f"Pipeline stage {stage} waits for its own copy: {copy} is in the middle of it, and makes every IPU "
        f"wait.{lines.others()} Starting a new stage after each such copy {saving(share)}, less the longer fill."
    )
    return Finding("pipeline", "warning", message, source=str(copy.source))


def _unpipelined(
    sketch: Sketch, memory: Memory, work: _Work, copy: Origin, routes: Counter[tuple[Placement, Placement]]
) -> Finding:
    """IPUs that each need the last one's result. Only other micro-batches can keep them busy."""
    total, most, batches = work.cycles.total(), max(work.cycles.values()), max(routes.values())
    is_scheduled = _stage_of(copy) is not None
    share = sketch.share(total - most * (batches + len(routes)) / batches)
    message = (
        f"The {len(work.cycles)} IPUs take turns instead of working at the same time, since each waits for a copy "
        f"such as {copy}."
    )
    how = "A pipeline (addons.pipelined_execution, or pipelined=True in a StepPlan)"
    if is_scheduled:
        how = 'The default schedule, "grouped",' if batches > 1 else "The pipeline"
    is_short = is_scheduled and not all(spare_tile_bytes(memory, Placement(ipu)) > 0 for ipu in work.cycles)
    if share >= WORTH_SAYING and not is_short:
        message += f" {how} gives each IPU another micro-batch, and {saving(share)} if its stashes fit."
    elif (limit := sketch.share(total - most)) >= WORTH_SAYING and not is_short:
        message += f" {how} would save up to {limit:.0%} of the time, with many more micro-batches in a run."
    is_planned = any(i.origin.micro_batch for function in sketch.items for i in function.body)
    is_mistake = share >= WORTH_SAYING and not is_planned
    return Finding("pipeline", "warning" if is_mistake else "note", message, source=str(copy.source))


def _bottleneck(sketch: Sketch, memory: Memory, work: _Work) -> Finding:
    ((busiest, most),), total = work.cycles.most_common(1), work.cycles.total()
    graph, cycles = work.graphs[busiest].most_common(1)[0]
    message = (
        f"The stage on IPU {busiest} is the bottleneck: it computes for {most:,} cycles, "
        f"{most * (len(work.cycles) - 1) / (total - most):.1f} times the average of the others, and "
        f"{cycles / most:.0%} of that is in the graph {graph}."
    )
    # An op moves with all its micro-batches.
    batches = max(most / _longest_stretch(sketch, busiest), 1)
    batches = min(batches, work.ops[busiest][max(work.ops[busiest])])
    limits = {ipu: most * _share_that_fits(memory, busiest, ipu) for ipu in work.cycles}
    target, moved, share = _best_move(sketch, work, busiest, batches, limits)
    if share >= WORTH_SAYING:
        message += (
            f" Move some of its work to IPU {target}, which has the time and the memory: {moved / most:.0%} of it "
            f"{saving(share)}. popxl.tune with a popxl.Split searches for the best split."
        )
    elif _best_move(sketch, work, busiest, batches, dict.fromkeys(limits, most))[2] >= WORTH_SAYING:
        message += " No IPU with time to spare has the memory for enough of that work."
    return Finding("pipeline", "note", message, busiest)


def _best_move(
    sketch: Sketch, work: _Work, source: int, batches: float, limits: Mapping[int, float]
) -> tuple[int, float, float]:
    """The nearest IPU of those that can take the most, the cycles that go there, and the share of the run saved."""
    most = work.cycles[source]
    moves = {ipu: _movable(work.ops[source], batches, most - work.cycles[ipu], limits[ipu]) for ipu in limits}
    relief = {ipu: min(moved, most - work.cycles[ipu] - moved) for ipu, moved in moves.items()}
    target = max(relief, key=lambda ipu: (round(relief[ipu] / most, 2), -abs(ipu - source)))
    factors = {source: 1 - moves[target] / most, target: 1 + moves[target] / work.cycles[target]}
    return target, moves[target], sketch.share(sketch.gain_from(factors))


def _longest_stretch(sketch: Sketch, ipu: int) -> float:
    """The most that an IPU computes between two transfers."""
    longest = 1.0
    for items in sketch.items.values():
        stretch = 0.0
        for item in items:
            stretch = stretch + item.cycles.get(Placement(ipu), 0) if item.activity == "compute" else 0
            longest = max(longest, stretch)
    return longest


def _share_that_fits(memory: Memory, source: int, target: int) -> float:
    """How much of one IPU's work another has room for, if tensors go with the work and its scratch stays whole."""
    giver, taker = (memory.peak(Placement(ipu)) for ipu in (source, target))
    tiles = memory.layout.tiles(Placement(source)).number
    more_scratch = (giver.tile_bytes - taker.tile_bytes) - (giver.tensor_bytes - taker.tensor_bytes) / tiles
    spare = spare_tile_bytes(memory, Placement(target)) - max(more_scratch, 0)
    return max(spare, 0) * tiles / max(giver.tensor_bytes, 1)


def _movable(ops: Counter[int], batches: float, gap: float, limit: float) -> float:
    """The cycles of the whole ops that best close a gap between two IPUs, within a limit."""
    moved = 0.0
    for cycles in sorted(ops, reverse=True):
        size = cycles * min(batches, ops[cycles])
        wanted = min(round((gap - 2 * moved) / (2 * size) - 0.1), (limit - moved) // size)
        moved += min(max(wanted, 0) * size, cycles * ops[cycles])
    return moved


def implicit_moves(sketch: Sketch) -> Iterator[Finding]:
    """Ops whose operands are somewhere else."""
    lines, places = Lines(), dict[Origin, tuple[Placement, Placement]]()
    for function, item, runs in sketch.transfers():
        if item.step and item.step.implicit:
            lines.add(origin := origin_of(function, item), item.duration * runs)
            places[origin] = item.step.works[0].place, item.step.works[1].place
    if places:
        origin = lines.largest()[0][0]
        source, place = places[origin]
        message = (
            f"The {origin.kind} at {origin.source} runs on {place} but uses a tensor on {source}, so it waits for a "
            f"copy.{lines.others()} Such copies take {sketch.share(lines.total):.0%} of the run. Check the "
            "popxl.ipu and popxl.io_tiles blocks."
        )
        yield Finding("pipeline", "warning", message, place.ipu, str(origin.source))
