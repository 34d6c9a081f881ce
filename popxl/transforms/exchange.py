"""Merging transfers, so that they share one synchronisation. No value changes."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from contextlib import contextmanager

from popxl._ir import Op, Tensor, get_current_graph
from popxl._ir.context import in_sequence, io_tiles
from popxl._ir.graph import recording, storage_of
from popxl._ir.op import EXCHANGE_TAG
from popxl.ops import init


def _waits_for(transfer: Op, group: Collection[Op]) -> bool:
    """Whether a transfer cannot start until one of the group is done."""
    # A load lands in a tensor made just before it, and in a sequence that parts it from the last transfer.
    before = (
        transfer.predecessors if transfer.outputs else [t.producer for t in transfer.inputs if t.producer]
    )
    behind_inits = [earlier for op in before if op.is_a(init) for earlier in op.constraints]
    return any(op in group for op in (*before, *behind_inits))


def _merge(ops: list[Op]) -> list[Op]:
    """Tag each run of independent transfers as one exchange. Returns the first op of each step."""
    steps: list[Op] = []
    group: set[Op] = set()
    loaded: set[Tensor] = set()  # the storage that the group fills
    for op in ops:
        if op.is_a(init) or op.erased:
            continue
        joins = group and op.definition.channel and loaded.isdisjoint(storage_of(op.inputs))
        if not joins or _waits_for(op, group):
            steps.append(op)
            group, loaded = set(), set()
        if op.definition.channel:
            group.add(op)
            loaded |= storage_of(op.modified_inputs)
            op.tags[EXCHANGE_TAG] = steps[-1].id
    return steps


@contextmanager
def merge_exchange() -> Iterator[None]:
    """Fuse the block's host, remote and code transfers into as few exchanges as possible.

    An exchange ends at any other op, and at a transfer that depends on one in it. Loads under `in_sequence()`
    depend on the op before, so nest `in_sequence(False)`. The transfers of one exchange share their
    `tags["exchange"]`.
    """
    with recording(get_current_graph()) as created:
        yield
    _merge(created)


@contextmanager
def io_tile_exchange(verify_overlap: bool = True) -> Iterator[None]:
    """Make the block's transfers one exchange on the IO tiles, which can overlap the compute that follows.

    With `verify_overlap`, a block that comes to more than one step raises RuntimeError.
    """
    with recording(get_current_graph()) as created, io_tiles(), in_sequence(False):
        yield
    steps = _merge(created)
    if verify_overlap and len(steps) > 1:
        listed = "".join(f"\n  {step.kind} at {step.source}" for step in steps)
        raise RuntimeError(
            f"the io_tile_exchange cannot overlap compute, because it takes {len(steps)} steps. "
            f"Keep only transfers that do not depend on each other in it. The steps begin with:{listed}"
        )
