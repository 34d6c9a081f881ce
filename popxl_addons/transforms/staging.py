"""Finds the pipeline stages of ops that are already placed on IPUs."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

from popxl import Op, Tensor, editing, ops
from popxl_addons.transforms._aliases import Aliases
from popxl_addons.transforms._stages import is_seed

__all__ = ["stages_by_placement"]


def stages_by_placement(graph_ops: Iterable[Op]) -> dict[Op, int]:
    """Stages for `pipeline_ops`, in which each `ipu_copy` leads to the next stage.

    A model on n IPUs and its backward pass get 2n - 1 stages. A call stays whole, so inline one that spans IPUs.
    It is a RuntimeError if stages would share a stream or state that they write, as that would change results.
    """
    listed = editing.in_order(graph_ops)
    if not listed:
        return {}
    aliases = Aliases(listed[0].graph.ops)
    written = aliases.written_by(listed)
    touched = {
        op: [] if op.is_view else [root for t in op.inputs for root in aliases.roots(t) & written]
        for op in listed
    }
    users: dict[Tensor, list[Op]] = defaultdict(list)  # of each written root, in order
    for op, roots in touched.items():
        for root in roots:
            users[root].append(op)
    state = {
        root: _up_to_last_write(accesses, root, aliases) if is_seed(root) else accesses
        for root, accesses in users.items()
        if root.producer not in touched and not all(op.is_a(ops.var_updates.accumulate_) for op in accesses)
    }
    stages = _gathered(touched, state)
    # Anything else waits for its first use, so that it needs no stash.
    for op in reversed(listed):
        if not touched[op] and not op.is_a(ops.ipu_copy):
            later = (stages[user] for t in op.outputs for user in t.consumers if user in stages)
            stages[op] = min(later, default=stages[op])
    for root, accesses in state.items():
        _check_one_stage(f"{root.name} (made at {root.source}) is written in place and", accesses, stages)
    transfers: dict[object, list[Op]] = defaultdict(list)
    for op in listed:
        transfers[op.channel].append(op)
    for channel, accesses in transfers.items():
        if channel is not None and any(op.has_effect for op in accesses):
            _check_one_stage(f"{channel} is", accesses, stages)
    return stages


def _up_to_last_write(accesses: list[Op], root: Tensor, aliases: Aliases) -> list[Op]:
    """The pipeline keeps a seed with its micro-batch, so the reads that follow may be in any later stage."""
    return accesses[: 1 + max(i for i, op in enumerate(accesses) if root in aliases.written_by([op]))]


def _earliest(touched: dict[Op, list[Tensor]], floors: dict[Tensor, int]) -> dict[Op, int]:
    """The first stage that each op can be in, if a root's accesses stay in order and start from its floor."""
    stages, reached = dict[Op, int](), dict(floors)
    for op, roots in touched.items():
        operands = [
            stages[t.producer] + t.producer.is_a(ops.ipu_copy) for t in op.inputs if t.producer in stages
        ]
        stages[op] = max([0, *operands, *(reached.get(root, 0) for root in roots)])
        reached.update(dict.fromkeys(roots, stages[op]))
    return stages


def _gathered(touched: dict[Op, list[Tensor]], state: dict[Tensor, list[Op]]) -> dict[Op, int]:
    """Delay each piece of state's accesses to the stage of its last, unless that needs more stages.

    A running average, say, is scaled before the op that adds to it, by an op that waits for nothing.
    """
    stages = first = _earliest(touched, {})
    while any(stages[accesses[0]] < stages[accesses[-1]] for accesses in state.values()):
        stages = _earliest(touched, {root: stages[accesses[-1]] for root, accesses in state.items()})
        if max(stages.values()) > max(first.values()):
            return first
    return stages


def _check_one_stage(subject: str, accesses: list[Op], stages: dict[Op, int]) -> None:
    spread = sorted({stages[op] for op in accesses})
    if len(spread) > 1:
        raise RuntimeError(
            f"{subject} used in the stages {', '.join(map(str, spread))}, so micro-batches would see each other's "
            "values. Give each stage its own, or choose the stages by hand"
        )
