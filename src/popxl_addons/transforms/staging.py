"""Finds the pipeline stages of ops that are already placed on IPUs."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

from popxl import Op, Tensor, editing
from popxl.extending import names_user_line
from popxl_addons.transforms._aliases import Aliases

__all__ = ["stages_by_placement"]


@names_user_line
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
    stages: dict[Op, int] = {}
    users: dict[Tensor, list[Op]] = defaultdict(list)  # of each written root, in order
    pinned = set()
    for op in listed:
        touched = [] if op.is_view else [r for t in op.inputs for r in aliases.roots(t) & written]
        earliest = [
            stages[t.producer] + (t.producer.kind == "ipu_copy") for t in op.inputs if t.producer in stages
        ]
        earliest += (stages[users[root][-1]] for root in touched if users[root])
        stages[op] = max(earliest, default=0)
        for root in touched:
            users[root].append(op)
            pinned.add(op)
    # Anything else waits for its first use, so that it needs no stash.
    for op in reversed(listed):
        if op not in pinned and op.kind != "ipu_copy":
            later = (stages[user] for t in op.outputs for user in t.consumers if user in stages)
            stages[op] = min(later, default=stages[op])
    for root, accesses in users.items():
        if root.producer not in stages and any(op.kind != "accumulate_" for op in accesses):
            _check_one_stage(f"{root.name} (made at {root.source}) is written in place and", accesses, stages)
    transfers: dict[object, list[Op]] = defaultdict(list)
    for op in listed:
        transfers[op.channel].append(op)
    for channel, accesses in transfers.items():
        if channel is not None and any(op.has_effect for op in accesses):
            _check_one_stage(f"{channel} is", accesses, stages)
    return stages


def _check_one_stage(subject: str, accesses: list[Op], stages: dict[Op, int]) -> None:
    spread = sorted({stages[op] for op in accesses})
    if len(spread) > 1:
        raise RuntimeError(
            f"{subject} used in the stages {', '.join(map(str, spread))}, so micro-batches would see each other's "
            "values. Give each stage its own, or choose the stages by hand"
        )
