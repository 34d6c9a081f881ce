"""Puts a graph's ops on their IPUs, and inserts the copies between them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from popxl import editing, ops
from popxl._ir import mutation
from popxl._ir import Constant, Graph, Op, Placement, Tensor
from popxl._ir.context import changed_context
from popxl._ir.placement import placement_of
from popxl.editing.placing import Mover
from popxl.ops.transfers import move
from popxl.transforms.sharding.storage import Homes


class Placer:
    """Each home is on the IPU of the first op that uses it. An op that writes there, or views it, follows."""

    def __init__(self, graph: Graph, mover: Mover, spread: Op | None = None) -> None:
        self._graph, self._mover, self._spread = graph, mover, spread
        self._homes = Homes([op for op in graph.ops if op is not spread])
        self._ipus: dict[Tensor, int] = {}
        self._copies: dict[Tensor, dict[tuple[Tensor, int], Tensor]] = {}  # per home, since its last write
        self._writers: dict[Tensor, Op] = {}

    def ipu_of(self, t: Tensor, default: int = 0) -> int:
        """Where a tensor is. One that is nowhere yet settles on `default`."""
        return self._ipus.setdefault(self._homes.of(t), default)

    def place(self, wanted: Mapping[Op, int]) -> None:
        """Put each op on the IPU wanted for it, unless its storage is elsewhere."""
        for op, ipu in wanted.items():
            if not op.definition.aliases:
                self._place(op, ipu)
        self._place_views(wanted)

    def place_around(self, argument_ipus: Sequence[int], result_ipus: Sequence[int]) -> None:
        """Place a graph whose `spread` op runs on several IPUs. Each other op goes where its data is."""
        site, graph_ops = self._spread, self._graph.ops
        assert site is not None
        for t, ipu in zip((*site.inputs, *site.outputs), (*argument_ipus, *result_ipus), strict=True):
            self.ipu_of(t, ipu)
        for op in graph_ops:
            if op is site:
                self._supply(op, argument_ipus)
            elif not op.definition.aliases:
                settled = (self._ipus.get(self._homes.of(t)) for t in op.inputs)
                self._place(op, next((ipu for ipu in settled if ipu is not None), 0))
        self._place_views(dict.fromkeys(graph_ops, 0))

    def return_on(self, index: int, ipu: int) -> None:
        """Make one of the graph's outputs a tensor of this IPU."""
        t = self._graph.outputs[index]
        if self.ipu_of(t, ipu) != ipu:
            with self._graph, editing.on_behalf_of(t.producer or self._graph.ops[-1]):
                mutation.set_output(self._graph, index, self._copy(t, ipu))

    def _place_views(self, wanted: Mapping[Op, int]) -> None:
        for op, ipu in wanted.items():
            if op.definition.aliases:
                self._mover.move(op, self.ipu_of(op.outputs[0], ipu))

    def _place(self, op: Op, wanted: int) -> None:
        anchors = self._homes.anchors(op)
        ipu = self.ipu_of(anchors[0], wanted) if anchors else wanted
        self._mover.move(op, ipu)
        self._supply(op, [ipu] * len(op.inputs))

    def _supply(self, op: Op, ipus: Sequence[int]) -> None:
        """Give an op copies of the operands that are not on the IPUs where it needs them."""
        operands, modified = list(op.inputs), op.modified_inputs
        for index, (t, ipu) in enumerate(zip(op.inputs, ipus, strict=True)):
            is_number = isinstance(t, Constant) and t.nelms == 1
            if self.ipu_of(t, ipu) != ipu and not is_number and t not in modified:
                with editing.inserting(before=op), editing.on_behalf_of(op):
                    operands[index] = self._copy(t, ipu)
        mutation.set_operands(op, op.input_names, operands)
        for home in dict.fromkeys(map(self._homes.of, modified)):
            # The copies are new readers, so nothing but these constraints orders them against the writes.
            earlier = [copy.producer for copy in self._copies.pop(home, {}).values()]
            editing.add_constraint(filter(None, [*earlier, self._writers.get(home)]), op)
            self._writers[home] = op

    def _copy(self, t: Tensor, ipu: int) -> Tensor:
        home = self._homes.of(t)
        copies = self._copies.setdefault(home, {})
        if (t, ipu) not in copies:
            source = (placement_of(t) or Placement())._replace(ipu=self.ipu_of(t))
            with changed_context(placement=source):
                copy = copies[t, ipu] = move(ops.ipu_copy.kind, t, source, source._replace(ipu=ipu))
            if home in self._writers and copy.producer:
                editing.add_constraint(self._writers[home], copy.producer)
        return copies[t, ipu]
