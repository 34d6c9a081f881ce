"""Which tensors of a graph must share an IPU, and how much memory they take along its list of ops."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from popxl._ir import Graph, Op, Tensor
from popxl._ir.tensor.spec import nbytes_of


class Homes:
    """Tensors share a home if one views the other, or if one op makes or overwrites both."""

    def __init__(self, ops: Sequence[Op]) -> None:
        self._parents: dict[Tensor, Tensor] = {}
        for op in ops:
            for first, second in itertools.pairwise(self.anchors(op)):
                self._parents[self.of(second)] = self.of(first)

    @staticmethod
    def anchors(op: Op) -> tuple[Tensor, ...]:
        """The tensors that must be where the op is."""
        return (*op.aliased_inputs, *op.modified_inputs, *op.outputs)

    def of(self, t: Tensor) -> Tensor:
        """The tensor that stands for all that share `t`'s home."""
        while (parent := self._parents.get(t, t)) is not t:
            grandparent = self._parents[t] = self._parents.get(parent, parent)  # halves the path
            t = grandparent
        return t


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
            for t in () if op.definition.aliases else (*op.inputs, *op.outputs):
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
