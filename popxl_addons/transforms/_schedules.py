"""The schedules. Each says when the ops of a micro-batch run, and how often a micro-batch starts."""

from __future__ import annotations

import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

from popxl import Op, Tensor, editing, ops
from popxl.extending import has_effects, post_order, user_line
from popxl_addons.transforms._aliases import Aliases, overwritten
from popxl_addons.transforms._building import nbytes_of
from popxl_addons.transforms._interleaving import interleaved
from popxl_addons.transforms._stages import Plan, Timetable, is_seed

SCHEDULES: dict[str, Callable[[Plan], Timetable]] = {
    "grouped": lambda plan: plan.table,
    "interleaved": interleaved,
    "sequential": lambda plan: replace(plan.table, period=len(plan.stages)),
}
_NEGLIGIBLE_BYTES = 2**20


def timetable(plan: Plan, schedule: str) -> Timetable:
    """The timetable of a schedule, for a plan of the grouped one."""
    shared = next(_order_dependent(plan), None) if schedule != "grouped" and plan.micro_batches > 1 else None
    table = SCHEDULES[schedule](plan)
    if table.period > 1:
        if shared:
            message = (
                f"the {schedule} schedule can give other results than the grouped one, because {shared}, and the "
                "stages run in another order. Give each stage its own, or use it in only one"
            )
            warnings.warn_explicit(message, RuntimeWarning, *user_line())
        table = _with_sums_in_grouped_order(table)
    return _with_views_taken_again(_with_weights_rearranged_again(table))


def _order_dependent(plan: Plan) -> Iterator[str]:
    """Describes what stages share in such a way that their order shows. Sums and rings do not count."""
    users, readers, writers = (defaultdict[object, set[int]](set) for _ in range(3))
    for op in (op for op in plan.ops if not op.is_view):
        stage = plan.table.steps[op]
        inner = [
            op,
            *(each for g in op.called_graphs for graph in editing.callees_first(g) for each in graph.ops),
        ]
        for each in inner:
            if each.family is editing.Family.HOST_TRANSFER:
                users[each.channel].add(stage)
        written = {root for t in overwritten(op) for root in plan.aliases.roots(t)}
        fills_ring = any(each.is_a(ops.dynamic_update_) for each in inner)
        for root in (root for t in op.inputs if plan.stage_of(t) is None for root in plan.aliases.roots(t)):
            if root not in written or is_seed(root):
                readers[root].add(stage)
            if root in written and not fills_ring:
                writers[root].add(stage)
    for stream, stages in users.items():
        if len(stages) > 1:
            yield f"the stages {min(stages)} and {max(stages)} both use {stream}"
    for t, stages in writers.items():
        for writer, reader in ((w, r) for w in sorted(stages) for r in sorted(readers[t]) if w != r):
            assert isinstance(t, Tensor)
            yield f"stage {writer} writes {t.name} (made at {t.source}), which stage {reader} reads"


def _with_weights_rearranged_again(table: Timetable) -> Timetable:
    """Where a call returns a transposed or reshaped weight for its gradient, make that again instead of stashing it."""
    listed, steps = editing.in_order(table.steps), dict(table.steps)
    aliases = Aliases(listed[0].graph.ops)
    written = {root for op in listed for t in overwritten(op) for root in aliases.roots(t)}
    for call in (op for op in listed if op.family is editing.Family.CALL):
        site = editing.site_info(call)
        callee = site.called_graph
        inside = Aliases(callee.ops)
        changed = inside.written_by(callee.ops)
        for index, t in enumerate(call.outputs):
            chain = [callee.outputs[site.parent_to_graph_output_index(index)]]
            while (maker := chain[0].producer) and maker.rearranges and len(maker.inputs) == 1:
                chain.insert(0, maker.inputs[0])
            is_intact = not any(changed & inside.roots(each) for each in chain)
            if len(chain) < 2 or chain[0] not in set(callee.inputs) or not is_intact:
                continue
            weight = site.graph_to_parent(chain[0])
            if weight.producer in steps or written & (aliases.roots(weight) | {t}):
                continue
            held = {t, *(op.outputs[0] for op in t.consumers if op.is_a(ops.identity))} - written
            for op in editing.in_order({op for each in held for op in each.consumers}):
                if steps[op] > steps[call]:
                    mapping, makers = (
                        {chain[0]: weight},
                        [each.producer for each in chain[1:] if each.producer],
                    )
                    with editing.inserting(before=op):
                        steps |= dict.fromkeys(editing.clone_ops(makers, mapping), steps[op])
                    for each in held.intersection(op.inputs):
                        editing.replace_uses(each, mapping[chain[-1]], op)
    return replace(table, steps=steps) if len(steps) > len(listed) else table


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
