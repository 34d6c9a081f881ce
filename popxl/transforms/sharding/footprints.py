"""How much memory the tensors of a graph take along its list of ops."""

from __future__ import annotations

import itertools

from popxl._ir import Graph, Tensor
from popxl._ir.tensor.spec import nbytes_of


class Footprints:
    """Bytes per position in a graph's list of ops.

    Attributes:
        resident: The variables, constants and inputs that are first used there, and live throughout.
        working: The results that are live during the op.
        crossing: What a cut just after the op would have to copy.
    """

    def __init__(self, graph: Graph) -> None:
        ops = graph.ops
        bases: dict[Tensor, tuple[Tensor, ...]] = {}
        first: dict[Tensor, int] = {}
        last: dict[Tensor, int] = {}
        for position, op in enumerate(ops):
            if op.aliased_inputs:
                viewed = dict.fromkeys(base for t in op.aliased_inputs for base in bases.get(t, (t,)))
                bases[op.outputs[0]] = tuple(viewed)
            for t in () if op.is_view else (*op.inputs, *op.outputs):
                for base in bases.get(t, (t,)):
                    first.setdefault(base, position)
                    last[base] = position
        returned = {base for t in graph.outputs for base in bases.get(t, (t,))}
        self.resident = [0] * len(ops)
        working, crossing = [0] * (len(ops) + 1), [0] * (len(ops) + 1)
        for t, start in first.items():
            crossing[start] += nbytes_of(t.spec)
            crossing[last[t]] -= nbytes_of(t.spec)
            if t.producer is None:
                self.resident[start] += nbytes_of(t.spec)
            else:
                working[start] += nbytes_of(t.spec)
                working[len(ops) if t in returned else last[t] + 1] -= nbytes_of(t.spec)
        self.working = list(itertools.accumulate(working[:-1]))
        self.crossing = list(itertools.accumulate(crossing[:-1]))
