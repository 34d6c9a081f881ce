"""Finds the timetable in which the stages of an IPU take turns.

A copy between IPUs makes all of them wait, so a pipeline step lasts as long as its slowest piece. A backward stage
takes two or three times as long as a forward one, so it is cut into pieces that each get a step.
"""

from __future__ import annotations

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import popxl
from popxl import Op, Tensor, editing, ops
from popxl.editing import Family
from popxl.errors import UnsupportedOpError
from popxl.extending import clone_graph_body, op_costs, recording
from popxl.model import cost_model
from popxl.tensor import Constant
from popxl_addons.transforms._aliases import Aliases
from popxl_addons.transforms._building import input_like, nbytes_of
from popxl_addons.transforms._stages import Plan, Timetable

# A cut comes just before one of these, so that it parts no ops that the compiler would fuse.
_AFTER_CUT = Family.MATMUL, Family.CONVOLUTION, Family.CALL, Family.REPEAT, Family.CUSTOM
_PERIODS = range(2, 6)
_SLACKS = (*(1.03**power for power in range(1, 24)), math.inf)  # a step's length over the shortest possible
_GOOD_ENOUGH = 1.2  # times the busiest IPU's work. Beyond it, calls are opened so that they can be cut
_LARGE_CALL = 0.1  # of that work
_CALL_DEPTH = 4


class _Work(NamedTuple):
    """A stage as runs of ops that cannot be cut, with their cycles."""

    ipu: int
    runs: list[tuple[list[Op], float]]


def interleaved(plan: Plan) -> Timetable:
    """The fastest timetable with about half as many micro-batches in flight as there are stages."""
    busy = Counter(_ipu_of(stage.compute[-1]) for stage in plan.stages if stage.compute)
    if not plan.stashes or max(busy.values(), default=0) < 2:
        return plan.table  # no stash to shrink, or nothing to alternate with
    stage_of, count = dict(plan.table.steps), len(plan.stages)
    pause = _copy_cycles(plan)
    for depth in itertools.count():
        listed = editing.in_order(stage_of)
        aliases, costs = Aliases(listed[0].graph.ops), _cycles(listed)
        work = list(_work(listed, stage_of, count, aliases, costs))
        loads = defaultdict[int, float](float)
        for ipu, runs in work:
            loads[ipu] += sum(cycles for _, cycles in runs)
        most = max(loads.values())
        trials = (_fill(work, period, most / period * slack) for period in _PERIODS for slack in _SLACKS)
        best = min(trials, key=lambda trial: (trial.score(count, pause), len(trial.stages)))
        large = [op for op in listed if costs[op] > _LARGE_CALL * most and _can_open(op, aliases)]
        if best.cycles <= _GOOD_ENOUGH * most or not large or depth == _CALL_DEPTH:
            break
        for call in large:
            stage_of |= dict.fromkeys(_open(call), stage_of.pop(call))
    runs_in_order = (run for _, runs in work for run, _ in runs)
    steps = {op: step for run, step in zip(runs_in_order, best.steps, strict=True) for op in run}
    return Timetable(steps, best.stages, best.period)


class _Trial(NamedTuple):
    """The step of each run, the stage of each step, and the cycles of a period."""

    steps: list[int]
    stages: list[int]
    period: int
    cycles: float

    def score(self, count: int, pause: float) -> float:
        """Lower is better. More micro-batches in flight than half the stages must pay for themselves in speed."""
        in_flight, half = math.ceil(len(self.stages) / self.period), math.ceil(count / 2)
        if in_flight >= count:
            return math.inf
        return (self.cycles + pause * self.period) * max(1, in_flight / half)


def _fill(work: Sequence[_Work], period: int, capacity: float) -> _Trial:
    """Put each run in the first step in which its IPU has room. A stage ends before its next micro-batch starts."""
    used = [defaultdict[int, float](float) for _ in range(period)]
    steps, stages = list[int](), list[int]()
    for stage, (ipu, runs) in enumerate(work):
        step = first = len(stages)
        for _, cycles in runs:
            while step + 1 < first + period and used[step % period][ipu] > max(capacity - cycles, 0):
                step += 1
            used[step % period][ipu] += cycles
            steps.append(step)
        stages += [stage] * (step - first + 1)
    return _Trial(steps, stages, period, sum(max(loads.values(), default=0) for loads in used))


def _copy_cycles(plan: Plan) -> float:
    """About how long the copies take that end a pipeline step."""
    chip = cost_model(plan.ops[0].graph.ir).chip
    nbytes = max(sum(nbytes_of(op.inputs) for op in stage.copies) for stage in plan.stages)
    return (
        chip.sync_cycles + (chip.link_latency_seconds + nbytes / chip.link_bytes_per_second) * chip.clock_hz
    )


def cycles_by_ipu(listed: Sequence[Op]) -> dict[int, float]:
    """How long each IPU computes for one micro-batch."""
    loads = defaultdict[int, float](float)
    for op, cycles in _cycles(listed).items():
        loads[_ipu_of(op)] += cycles
    return loads


def _ipu_of(op: Op) -> int:
    """A call runs where its callee's products are, or else its first op."""
    while op.called_graphs and (inner := op.called_graphs[0].ops):
        op = next((each for each in inner if each.family in _AFTER_CUT), inner[0])
    return op.ipu


def _cycles(listed: Sequence[Op]) -> dict[Op, float]:
    """The model's cycles for each op. They are taken from a copy, since the ops' own graph is not finished."""
    ir, made = listed[0].graph.ir, {t for op in listed for t in op.outputs}
    shared = dict.fromkeys(t for op in listed for t in op.inputs if t not in made)
    with ir.create_empty_graph("micro_batch") as graph, popxl.in_sequence():
        mapping = {t: input_like(t, by_ref=True) for t in shared if not isinstance(t, Constant)}
        clones = editing.clone_ops(listed, mapping)
    try:
        costs = op_costs(graph, cost_model(ir))
        pairs = zip(listed, clones, strict=True)  # copies between IPUs wait for the end of a step
        return {op: 0 if op.family is Family.DEVICE_COPY else costs[clone] for op, clone in pairs}
    except UnsupportedOpError:  # the program may be meant for another back end
        return {op: sum(t.nelms for t in op.outputs) for op in listed}
    finally:
        editing.erase_graph(graph)


def _work(
    listed: Sequence[Op], stage_of: Mapping[Op, int], count: int, aliases: Aliases, costs: Mapping[Op, float]
) -> Iterator[_Work]:
    by_stage: list[list[Op]] = [[] for _ in range(count)]
    for op in listed:
        by_stage[stage_of[op]].append(op)
    bound = _bound_ops(listed, stage_of, aliases)
    for members in by_stage:
        runs, until = list[list[Op]](), -1
        position = {op: index for index, op in enumerate(members)}
        for index, op in enumerate(members):
            if not runs or (index > until and op.family in _AFTER_CUT):
                runs.append([])
            runs[-1].append(op)
            until = max([until, *(position[last] for last in bound.get(op, ()))])
        ipu = _ipu_of(max(members, key=costs.__getitem__)) if members else 0
        yield _Work(ipu, [(run, sum(map(costs.__getitem__, run))) for run in runs])


def _bound_ops(listed: Sequence[Op], stage_of: Mapping[Op, int], aliases: Aliases) -> dict[Op, list[Op]]:
    """For an op, the later ones of its stage that no cut may part it from.

    A micro-batch's own tensor stays in one piece until its last write. So do a stage's uses of state that other
    stages share, or theirs could come in between.
    """
    written, channels = aliases.written_by(listed), dict[popxl.Graph, set[object]]()
    uses = defaultdict[object, dict[int, list[Op]]](lambda: defaultdict(list))
    for op in listed:
        used: set[object] = {r for t in (*op.inputs, *op.outputs) for r in aliases.roots(t) & written}
        for graph in op.called_graphs:
            if graph not in channels:
                channels[graph] = {inner.channel for g in editing.callees_first(graph) for inner in g.ops}
            used |= channels[graph]
        for state in (used | {op.channel}) - {None}:
            uses[state][stage_of[op]].append(op)
    bound = defaultdict[Op, list[Op]](list)
    for state, by_stage in uses.items():
        for users in by_stage.values():
            if isinstance(state, Tensor) and state.producer in stage_of:
                bound[users[0]] += [op for op in users if state in aliases.written_by([op])]
            elif len(by_stage) > 1:
                bound[users[0]] += users[-1:]
    return bound


def _can_open(op: Op, aliases: Aliases) -> bool:
    """Whether this is a call whose ops can work on its arguments directly: none overlaps one that it writes."""
    if op.family is not Family.CALL:
        return False
    roots = Counter(root for t in op.inputs for root in aliases.roots(t))
    return all(
        aliases.is_root(t) and roots[t] == 1 and not isinstance(t, Constant) for t in op.modified_inputs
    )


def _open(call: Op) -> list[Op]:
    """As `editing.inline_call`, without the copies of by-reference arguments, which a cut would make real."""
    site, by_ref = editing.site_info(call), set(call.modified_inputs)
    given = {t: site.graph_to_parent(t) for t in site.called_graph.inputs}
    scratch = {t for t in site.called_graph.modified_inputs if given[t] not in by_ref}

    def copy(t: Tensor) -> Tensor:
        with editing.beside(t):
            return ops.identity(t)

    with editing.inserting(before=call), editing.on_behalf_of(call), recording(call.graph) as added:
        arguments = [copy(outer) if t in scratch else outer for t, outer in given.items()]
        outputs = clone_graph_body(site.called_graph, arguments)
        results = [copy(outputs[site.parent_to_graph_output_index(i)]) for i in range(len(call.outputs))]
    for op in added:
        op.tags.update(call.tags | op.tags)
    editing.replace_op(call, results)
    return added
