"""Appends instructions to a function, reading and writing through any view."""

from __future__ import annotations

from collections import Counter
from collections.abc import Container, Mapping, Sequence
from typing import Any

from popxl import dtypes
from popxl._base.arguments import Shape
from popxl._base.traversal import post_order
from popxl._ir import Buffer, Graph, Joined, OpKind, Placement, Tensor, TensorSpec, View
from popxl._ir.graph import draft_graph
from popxl._ir.storage.overlap import Positions, element_table, may_overlap
from popxl._ir.tensor.base import constant_in
from popxl.compiler.program import READ, UPDATE, WRITE, Function, Instruction, Origin, copy_instruction
from popxl.ops.indexing import put_along_axis_, take_along_axis


def temporary(dtype: dtypes.dtype, shape: Shape, tensor: Tensor | None = None) -> View:
    """All of a new buffer."""
    return Buffer(dtype, shape, "temporary", tensor).whole()


def gather_instruction(target: View, t: View, indices: View, origin: Origin, at: Placement) -> Instruction:
    """`target = t[indices]`, along axis 0."""
    names, modes = ("t", "indices"), READ + READ + WRITE
    return Instruction(take_along_axis.kind, (t, indices, target), modes, names, {"axis": 0}, origin, at)


def scatter_instruction(t: View, indices: View, values: View, origin: Origin, at: Placement) -> Instruction:
    """`t[indices] = values`, along axis 0."""
    names, modes = ("t", "indices", "values"), UPDATE + READ + READ
    attributes = {"axis": 0, "combine": "assign"}
    return Instruction(put_along_axis_.kind, (t, indices, values), modes, names, attributes, origin, at)


def _pieces(joined: Joined, whole: View, closed: Container[Buffer] = ()) -> list[tuple[View, View]]:
    """Each part with its place in `whole`. Nested joins are opened, so that their elements move only once."""
    pieces, pending = [], joined.places(whole)[::-1]
    while pending:
        part, place = pending.pop()
        if not part.size:
            continue
        if isinstance(part.buffer, Joined) and part == part.buffer.whole() and part.buffer not in closed:
            pending += reversed(part.buffer.places(place))
        else:
            pieces.append((part, place))
    return pieces


def _joins_to_gather(outermost: Joined, gathered: Container[Buffer]) -> list[Joined]:
    """The outermost and those within that are used twice or in part, each after the joins that it holds."""

    def nested(joined: Joined) -> list[tuple[Joined, View]]:
        parts = (part for part in joined.parts if part.size and part.buffer not in gathered)
        return [(part.buffer, part) for part in parts if isinstance(part.buffer, Joined)]

    order = post_order(outermost, lambda joined: [inner for inner, _ in nested(joined)])
    uses = [use for joined in order for use in nested(joined)]
    counts = Counter(inner for inner, _ in uses)
    needed = {inner for inner, part in uses if counts[inner] > 1 or part != inner.whole()}
    return [joined for joined in order if joined in needed or joined is outermost]


class Emitter:
    """Instructions take only views of memory, so this gathers and scatters for views of a Joined."""

    def __init__(self, graph: Graph, origin: Origin, placement: Placement) -> None:
        self.body: list[Instruction] = []
        self.graph = graph
        self.origin, self.placement = origin, placement
        self._gathered: dict[Buffer, Buffer] = {}  # valid until the next write

    def emit(
        self,
        kind: OpKind,
        operands: Sequence[View],
        modes: str,
        names: tuple[str, ...] = (),
        attributes: Mapping[str, Any] | None = None,
        callees: tuple[Function, ...] = (),
    ) -> None:
        """Append an instruction."""
        if UPDATE in modes:
            self._gathered.clear()
        self.body.append(
            Instruction(
                kind, tuple(operands), modes, names, attributes or {}, self.origin, self.placement, callees
            )
        )

    def copy(self, target: View, source: View) -> None:
        """Fill new memory."""
        self.body.append(copy_instruction(target, source, self.origin, self.placement))

    def read(self, view: View) -> View:
        """A view of memory with the same contents, not to be written."""
        if isinstance(view.buffer, Joined) and view.buffer not in self._gathered:
            for joined in _joins_to_gather(view.buffer, self._gathered):
                whole = temporary(joined.dtype, joined.shape)
                for part, place in _pieces(joined, whole, self._gathered):
                    self.copy(place, self._in_memory(part))
                self._gathered[joined] = whole.buffer
        return self._in_memory(view)

    def _in_memory(self, view: View) -> View:
        return view._replace(buffer=self._gathered.get(view.buffer, view.buffer))

    def snapshot(self, view: View, tensor: Tensor | None = None) -> View:
        """A contiguous copy with storage of its own."""
        copy = temporary(view.dtype, view.shape, tensor)
        self.copy(copy, self.read(view))
        return copy

    def write(self, target: View, source: View) -> None:
        """Overwrite a writable view. If the two overlap, the source is read in full first."""
        source = self.read(source)
        pending = [(target, self.snapshot(source) if may_overlap(target, source) else source)]
        self._gathered.clear()
        while pending:
            target, source = pending.pop()
            joined = target.buffer
            if not target.size:  # an empty part may even be a constant
                continue
            if not isinstance(joined, Joined):
                self.copy(target, source)
            elif target.size == joined.size:
                whole = temporary(joined.dtype, joined.shape)
                self.copy(target._replace(buffer=whole.buffer), source)
                pending.extend(_pieces(joined, whole))
            else:
                self._write_by_element(target, source)

    def _write_by_element(self, target: View, source: View) -> None:
        """Write part of a Joined through tables of positions, leaving the rest untouched."""
        flat = self.read(source.reshape((source.size,)))
        for buffer, numbers, positions in element_table(target):
            picked = temporary(buffer.dtype, numbers.shape)
            whole, where = buffer.whole().reshape((buffer.size,)), (self.origin, self.placement)
            self.body.append(gather_instruction(picked, flat, self._table(numbers), *where))
            self.body.append(scatter_instruction(whole, self._table(positions), picked, *where))
            self._gathered.clear()

    def _table(self, positions: Positions) -> View:
        dtype = dtypes.int32 if positions.max() < 2**31 else dtypes.int64
        draft, spec = draft_graph(self.graph.ir, self.graph.id), TensorSpec(positions.shape, dtype)
        table = constant_in(draft, "positions", positions.astype(dtype.as_numpy()), spec, self.origin.source)
        return Buffer(dtype, table.shape, "constant", table).whole()
