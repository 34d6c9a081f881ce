"""Merging transfers, so that they share one synchronisation. No value changes."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from popxl.context import get_current_graph, in_sequence, io_tiles
from popxl.op import EXCHANGE_TAG, Op
from popxl.source import user_line


def _waits_for(transfer: Op, group: list[Op]) -> bool:
    """Whether a transfer cannot start until one of the group is done."""
    # A load lands in a tensor made just before it, and in a sequence that parts it from the last transfer.
    before = transfer.predecessors if transfer.outputs else [t.producer for t in transfer.inputs]
    opposed = (op for op in group if bool(op.outputs) != bool(transfer.outputs))
    return any(op in before for op in group) or any(op.channel is transfer.channel for op in opposed)


def _merge(ops: list[Op]) -> list[list[Op]]:
    """Tag each run of independent transfers as one exchange. Returns the steps that the ops now take."""
    steps: list[list[Op]] = []
    group: list[Op] = []
    for op in ops:
        if op.kind == "init":
            continue
        if not op.definition.channel:
            steps.append([op])
            group = []
            continue
        if not group or _waits_for(op, group):
            group = []
            steps.append(group)
        group.append(op)
        op.tags[EXCHANGE_TAG] = group[0].id
    return steps


@contextmanager
def _merging() -> Iterator[list[list[Op]]]:
    graph, created, steps = get_current_graph(), list[Op](), list[list[Op]]()
    hook = graph.register_op_created_hook(created.append)
    try:
        yield steps
    finally:
        graph.remove_op_created_hook(hook)
    steps += _merge(created)


@contextmanager
def merge_exchange() -> Iterator[None]:
    """Fuse the block's host, remote and code transfers into as few exchanges as possible.

    An exchange ends at any other op, and at a transfer that depends on one in it. Loads under `in_sequence()`
    depend on the op before, so nest `in_sequence(False)`.
    """
    with _merging():
        yield


@contextmanager
def io_tile_exchange(verify_overlap: bool = True) -> Iterator[None]:
    """Make the block's transfers one exchange on the IO tiles, which can overlap the compute that follows.

    With `verify_overlap`, a block that comes to more than one step raises RuntimeError.
    """
    with _merging() as steps, io_tiles(), in_sequence(False):
        yield
    if verify_overlap and len(steps) > 1:
        listed = "".join(f"\n  {step[0].kind} at {step[0].source}" for step in steps)
        raise RuntimeError(
            f"the io_tile_exchange at {user_line()} cannot overlap compute, because it takes {len(steps)} steps. "
            f"Keep only transfers that do not depend on each other in it. The steps begin with:{listed}"
        )
