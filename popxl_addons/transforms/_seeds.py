"""Keeps a seed that a pipeline advances in place with its micro-batch, so that recomputed dropout repeats."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping

import popxl
from popxl import Op, Tensor, editing, ops
from popxl_addons.transforms._aliases import Aliases


def is_seed(t: Tensor) -> bool:
    """Whether a tensor has the type that random ops take."""
    return t.dtype is popxl.uint32 and t.shape == (2,)


def with_seeds_held(stages: Mapping[Op, int]) -> dict[Op, int]:
    """Make the stages after the last one that writes a shared seed read a copy, which is taken in that stage."""
    listed, held = editing.in_order(stages), dict(stages)
    aliases = Aliases(listed[0].graph.ops)
    last_writer: dict[Tensor, int] = defaultdict(int)
    for op in listed:
        for root in aliases.written_by([op]):
            if root.producer not in stages:
                last_writer[root] = max(last_writer[root], stages[op])
    for op in (op for op in listed if not op.is_view):
        for t in filter(is_seed, dict.fromkeys(op.inputs)):
            writers = [last_writer[root] for root in aliases.roots(t) if root in last_writer]
            if writers and max(writers) < stages[op]:
                with editing.inserting(before=op), editing.on_behalf_of(op), editing.beside(t):
                    copy = ops.identity(t)
                assert copy.producer is not None
                held[copy.producer] = max(writers)
                editing.replace_uses(t, copy, op)
    return held
