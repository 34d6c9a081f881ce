"""The schedules. Each says when the ops of a micro-batch run, and how often a micro-batch starts."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from popxl import Op, Tensor, editing, ops
from popxl.extending import has_effects, post_order
from popxl_addons.transforms._aliases import Aliases
from popxl_addons.transforms._building import nbytes_of
from popxl_addons.transforms._interleaving import interleaved
from popxl_addons.transforms._stages import Plan, Timetable

SCHEDULES: dict[str, Callable[[Plan], Timetable]] = {
    "grouped": lambda plan: plan.table,
    "interleaved": interleaved,
    "sequential": lambda plan: replace(plan.table, period=len(plan.stages)),
}
_NEGLIGIBLE_BYTES = 2**20


def timetable(plan: Plan, schedule: str) -> Timetable:
    """The timetable of a schedule, for a plan of the grouped one."""
    table = SCHEDULES[schedule](plan)
    if table.period > 1:
        table = _with_sums_in_grouped_order(table)
    return _with_views_taken_again(table)


def _with_views_taken_again(table: Timetable) -> Timetable:
    """Repeat a view, transpose or reshape in each step that reads it, so that only its base waits.

    A transposed weight then needs no stash, and a product gets its operands in one layout under every schedule.
    """
    listed, steps = editing.in_order(table.steps), dict(table.steps)
    aliases, again = Aliases(listed[0].graph.ops), defaultdict[int, dict[Tensor, Tensor]](dict)
    written = aliases.written_by(listed)

    def bases(t: Tensor, step: int) -> Sequence[Tensor]:
        maker = t.producer
        if maker is None or not maker.rearranges or steps.get(maker, step) == step:
            return ()
        is_intact = all(written.isdisjoint(aliases.roots(each)) for each in (t, *maker.inputs))
        if table.stages[steps[maker]] == table.stages[step]:  # only a cut is between them
            return maker.inputs if is_intact or maker.is_view else ()
        return maker.inputs if is_intact and nbytes_of(maker.inputs) <= nbytes_of([t]) else ()

    for op in (op for op in listed if op.family is not editing.Family.DEVICE_COPY):
        bases_here, taken = partial(bases, step=steps[op]), again[steps[op]]
        for t in filter(bases_here, dict.fromkeys(op.inputs)):
            for needed in post_order(t, bases_here):
                if needed not in taken and needed.producer and bases_here(needed):
                    with editing.inserting(before=op):
                        steps[editing.clone_ops(needed.producer, taken)[0]] = steps[op]
                taken.setdefault(needed, needed)
            editing.replace_uses(t, taken[t], op)
    return replace(table, steps=steps) if len(steps) > len(listed) else table


def _with_sums_in_grouped_order(table: Timetable) -> Timetable:
    """Hold back the later stages' terms of a sum that several stages add to, such as a tied weight's gradient.

    They then round as in the grouped schedule, and need no accumulator of their own. A term goes ahead if waiting
    would take more memory than that.
    """
    listed = editing.in_order(table.steps)
    aliases, steps = Aliases(listed[0].graph.ops), dict(table.steps)
    written, users = aliases.written_by(listed), defaultdict[Tensor, list[Op]](list)
    for op in (op for op in listed if not op.is_view):
        for root in {root for t in op.inputs for root in aliases.roots(t) & written}:
            users[root].append(op)
    for total, terms in users.items():
        is_sum = all(
            op.is_a(ops.var_updates.accumulate_, ops.add_) and aliases.written_by([op]) == {total}
            for op in terms
        )
        if total.producer in steps or not is_sum or not total.dtype.is_floating_point:
            continue
        stage_of = {op: table.stages[table.steps[op]] for op in terms}
        first = min(stage_of.values())
        start = max(steps[op] for op in terms if stage_of[op] == first)
        for op in terms:
            step = start + (stage_of[op] - first) * table.period
            if stage_of[op] > first and step > steps[op]:
                group, nbytes = _with_makers(op, steps, aliases, users)
                if nbytes * (stage_of[op] - first) <= max(nbytes_of([total]), _NEGLIGIBLE_BYTES):
                    steps |= dict.fromkeys(group, step)
    more = max(steps.values()) + 1 - len(table.stages)
    return Timetable(steps, [*table.stages, *[table.stages[-1]] * more], table.period)


def _with_makers(
    term: Op, steps: dict[Op, int], aliases: Aliases, users: dict[Tensor, list[Op]]
) -> tuple[set[Op], int]:
    """An op with as many of those that work only for it as leave the fewest bytes waiting, and those bytes."""

    def waiting(group: set[Op]) -> set[Tensor]:
        made = (t for op in group for t in op.inputs if t.producer in steps and t.producer not in group)
        return {t for t in made if any(root.producer in steps for root in aliases.roots(t))}

    def can_join(op: Op) -> bool:
        is_pure = not op.has_effect and op.channel is None and not any(map(has_effects, op.called_graphs))
        state = {root for t in op.inputs for root in aliases.roots(t) if root in users}
        return (
            is_pure
            and op.family not in (editing.Family.DEVICE_COPY, editing.Family.COLLECTIVE)
            and all(group.issuperset(t.consumers) for t in op.outputs)
            and all(root.producer in steps and {*group, op}.issuperset(users[root]) for root in state)
        )

    group, best = {term}, {term}
    while joining := {t.producer for t in waiting(group) if t.producer and can_join(t.producer)}:
        group.add(editing.in_order(joining)[-1])
        best = min(best, set(group), key=lambda each: nbytes_of(waiting(each)))
    return best, nbytes_of(waiting(best))
