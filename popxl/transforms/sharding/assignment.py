"""Moves a graph's ops to the IPUs chosen for them, keeping views and writes with their storage."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from popxl._ir import Constant, Graph, Op, Tensor
from popxl.editing.placing import Mover
from popxl.transforms.alias_sets import AliasSets


def _colocated(op: Op) -> tuple[Tensor, ...]:
    """The tensors that must be where the op is."""
    return (*op.aliased_inputs, *op.modified_inputs, *op.outputs)


class Assignment:
    """Storage is on the IPU of the first op that uses it. An op that overwrites or views it goes there too.

    `loop` is an op whose body is spread over several IPUs.
    """

    def __init__(self, graph: Graph, mover: Mover, loop: Op | None = None) -> None:
        self._graph, self._mover, self._loop = graph, mover, loop
        self._aliases = AliasSets(_colocated(op) for op in graph.ops if op is not loop)
        self._ipus: dict[Tensor, int] = {}  # by alias set

    def ipu_of(self, t: Tensor, default: int = 0) -> int:
        """Where a tensor is. One that is nowhere yet goes on `default`."""
        return self._ipus.setdefault(self._aliases.of(t), default)

    def input_ipus(self) -> dict[Tensor, int]:
        """Where the tensors with no producer are. A single number is left out, since each IPU can hold it."""
        return {
            t: self._ipus[storage]
            for t in self._graph.tensors
            if t.producer is None
            and (storage := self._aliases.of(t)) in self._ipus
            and not (isinstance(t, Constant) and t.nelms == 1)
        }

    def place(self, wanted: Mapping[Op, int]) -> None:
        """Put each op on the IPU wanted for it, unless its storage is elsewhere."""
        for op, ipu in wanted.items():
            if not op.is_view:
                self._place(op, ipu)
        self._place_views(wanted)

    def place_around_loop(self, argument_ipus: Sequence[int], result_ipus: Sequence[int]) -> None:
        """Put each op but the loop where its data is."""
        loop, graph_ops = self._loop, self._graph.ops
        assert loop is not None
        for t, ipu in zip((*loop.inputs, *loop.outputs), (*argument_ipus, *result_ipus), strict=True):
            self.ipu_of(t, ipu)
        for op in graph_ops:
            if op is not loop and not op.is_view:
                known = (self._ipus.get(self._aliases.of(t)) for t in op.inputs)
                self._place(op, next((ipu for ipu in known if ipu is not None), 0))
        self._place_views(dict.fromkeys(graph_ops, 0))

    def _place_views(self, wanted: Mapping[Op, int]) -> None:
        for op, ipu in wanted.items():
            if op.is_view:
                self._mover.move(op, self.ipu_of(op.outputs[0], ipu))

    def _place(self, op: Op, wanted: int) -> None:
        colocated = _colocated(op)
        ipu = self.ipu_of(colocated[0], wanted) if colocated else wanted
        self._mover.move(op, ipu)
        for t in op.inputs:
            self.ipu_of(t, ipu)
