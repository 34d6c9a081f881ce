"""Writes PopLibs' lookups of rows.

A lookup without a plan brings every row to the tiles that hold row 0. So only a single row of a short table is
looked up that way, on a layout that keeps each column on one tile. A plan can share out the rows too.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import NamedTuple

from popxl import dtypes
from popxl._base.arguments import Shape
from popxl._ir import OpKind, View
from popxl.backends.poplar.cpp import TYPES, braces, option_flags
from popxl.backends.poplar.layouts import Layout
from popxl.backends.poplar.library_ops import multi_slice, multi_update_
from popxl.backends.poplar.writer import Writer
from popxl.compiler import Instruction

_TINY_BYTES = 1024  # any tile has room for such a table
_UPDATES = {"assign": ("", "none"), "sum": ("Add", "add"), "max": ("Max", "max")}  # the call, and its option


class Table(NamedTuple):
    """The sizes of a lookup, which reads or writes at some `offsets` in each group."""

    groups: int
    rows: int
    columns: int
    offsets: int

    @staticmethod
    def of(table: Shape, offsets: Shape) -> Table:
        """Those for the operands of a `multi_slice`."""
        axis = len(offsets) - 1
        groups = math.prod(table[:axis])
        return Table(groups, table[axis], math.prod(table[axis + 1 :]), math.prod(offsets) // groups)

    @property
    def is_one_short_row(self) -> bool:
        """Whether one row is wanted, and whole columns spread well enough."""
        return self.groups == self.offsets == 1 and self.rows <= max(256, 4 * self.columns)

    def grouped(self, *shape: int) -> Shape:
        """A shape, after the axis of the groups if there are several."""
        return (self.groups, *shape) if self.groups > 1 else shape


class _Lookup:
    def __init__(self, instruction: Instruction) -> None:
        self.view, self.offsets = instruction.operands[:2]
        self.combine: str | None = instruction.attributes.get("combine")
        self.table = table = Table.of(self.view.shape, self.offsets.shape)
        self.shape, dtype = table.grouped(table.rows, table.columns), self.view.dtype
        self.is_single = table.is_one_short_row and self.combine in (None, "assign")
        self.is_masked = (
            not self.combine
            and table.groups > 1
            and table.offsets == table.columns == 1
            and dtype.itemsize == 4
        )
        # No vertex moves 16-bit integers, but those for float16 only move bits.
        self.own, self.held = TYPES[dtype], TYPES[dtypes.float16 if dtype.itemsize == 2 else dtype]

    @property
    def key(self) -> Hashable:
        """Equal for lookups in the same rows of the same elements."""
        return _key(self.view, self.shape)

    def as_held(self, tensor: str) -> str:
        return tensor if self.own == self.held else f"{tensor}.reinterpret({self.held})"

    def as_own(self, tensor: str) -> str:
        return tensor if self.own == self.held else f"{tensor}.reinterpret({self.own})"

    def planning(self, w: Writer) -> tuple[str, str]:
        """The arguments of its plan, and their options. A table's reads share the plan of its first update."""
        uses = w.table_uses[self.key]
        combine = self.combine or next((combine for combine, _ in uses if combine), None)
        options = {
            "usedForSlice": None if any(not combine for combine, _ in uses) else "false",
            "usedForUpdate": None if combine else "false",
            "operationForUpdate": combine and _UPDATES[combine][1],
        }
        counts = braces(sorted({count for _, count in uses}))
        return f"{self.held}, {', '.join(map(str, self.shape))}, {counts}", option_flags(options)

    def sliceable(self, graph: str, debug: str) -> str:
        """A new table in which each column is on one tile."""
        call = f"popops::createSliceableTensor({graph}, {self.held}, {braces(self.shape)}, {{0}}, {{1}}, 0, {debug})"
        return self.as_own(call)

    def planned(self, w: Writer, graph: str, debug: str) -> str:
        """A new table that is laid out for its plan."""
        (sizes, options), groups = self.planning(w), self.table.groups
        name, count = ("GroupedSliceable", f"{groups}, ") if groups > 1 else ("Sliceable", "")
        plan = f"popops::embedding::plan({graph}, {sizes}, {options})"
        arguments = f"{self.held}, {count}{braces(self.shape[-2:])}, {{0}}, {{1}}, {plan}, {options}"
        return self.as_own(f"popops::create{name}Tensor({graph}, {arguments}, {debug})")


def _key(view: View, shape: Shape) -> Hashable:
    view = view.strided_reshape(shape) or view
    axes = tuple(axis for axis in zip(view.shape, view.strides, strict=True) if axis[0] > 1)
    return view.buffer, view.offset, axes, shape


def _single(w: Writer, lookup: _Lookup, instruction: Instruction) -> None:
    table = given = w.tensor(lookup.view, lookup.shape)
    layout = None if lookup.view.buffer in w.tile_mapping else w.layouts.get(lookup.view.buffer)
    is_laid_out = layout and layout.is_binding and _key(layout.view, layout.shape) == lookup.key
    if not is_laid_out and lookup.view.nbytes > _TINY_BYTES:
        table = w.local("table", lookup.sliceable(w.graph, w.debug))
        w.copy(given, table)
    start = f"{w.graph}, {lookup.as_held(table)}"
    tail = f"{w.tensor(lookup.offsets, (1,))}, {{0}}, {{1}}, prog, {w.debug}"
    if not lookup.combine:
        return w.assign(instruction.results[0], lookup.as_own(f"popops::dynamicSlice({start}, {tail})"))
    row = w.tensor(instruction.operands[2], (1, lookup.table.columns))
    w.line(f"popops::dynamicUpdate({start}, {lookup.as_held(row)}, {tail});")
    if table != given:
        w.copy(table, given)


def _masked(w: Writer, lookup: _Lookup, result: View) -> None:
    """One element of each group, as for a loss, needs no data to move. Summing bits keeps NaN and -0.0."""
    groups, rows = lookup.table[:2]
    positions = w.local("positions", w.variable(dtypes.uint32, (rows,)))
    w.line(f"popops::iota({w.graph}, {positions}, 0u, prog, {w.debug});")
    bits = f"{w.tensor(lookup.view, (groups, rows))}.reinterpret(INT)"
    operands = braces((bits, positions, w.tensor(lookup.offsets, (groups, 1))))
    kept = (
        f"popops::map({w.graph}, Select(_1, Const(0), Equal(_2, _3)), {operands}, prog, {w.debug}, kStepwise)"
    )
    add = "popops::ReduceParams(popops::Operation::ADD)"
    total = f"popops::reduce({w.graph}, {w.local('kept', kept)}, INT, {{1}}, {add}, prog, {w.debug})"
    w.assign(result, f"{total}.reinterpret({lookup.own})")


def _write_lookup(w: Writer, instruction: Instruction) -> None:
    if not all(view.size for view in instruction.operands):
        return None
    lookup = _Lookup(instruction)
    if lookup.is_single:
        return _single(w, lookup, instruction)
    if lookup.is_masked:
        return _masked(w, lookup, instruction.results[0])
    table, (sizes, options) = lookup.table, lookup.planning(w)
    options = w.local("options", options, "OptionFlags")
    plan = w.local("plan", f"popops::embedding::plan({w.graph}, {sizes}, {options})", "popops::SlicePlan")
    name = "popops::groupedMulti" if table.groups > 1 else "popops::multi"
    start = f"{w.graph}, {lookup.as_held(w.tensor(lookup.view, lookup.shape))}"
    offsets = w.tensor(lookup.offsets, table.grouped(table.offsets, 1))
    tail = f"{{0}}, {{1}}, prog, {plan}, {options}, {w.debug}"
    if not lookup.combine:
        return w.assign(instruction.results[0], lookup.as_own(f"{name}Slice({start}, {offsets}, {tail})"))
    rows = lookup.as_held(w.tensor(instruction.operands[2], table.grouped(table.offsets, 1, table.columns)))
    scale = f", {w.scalar(1, lookup.view.dtype)}" if lookup.combine == "sum" else ""
    return w.line(f"{name}Update{_UPDATES[lookup.combine][0]}({start}, {rows}, {offsets}{scale}, {tail});")


LOOKUP_CALLS: dict[OpKind, Callable[[Writer, Instruction], None]] = dict.fromkeys(
    (multi_slice.kind, multi_update_.kind), _write_lookup
)


def lookup_wishes(w: Writer, instructions: Iterable[Instruction]) -> Iterator[Layout]:
    """The layouts that the lookups want for their tables. It notes how each planned table is used."""
    for instruction in instructions:
        if instruction.kind not in LOOKUP_CALLS or not all(view.size for view in instruction.operands):
            continue
        lookup = _Lookup(instruction)
        is_tiny = lookup.view.nbytes <= _TINY_BYTES
        # A replica takes its shard of a weight once in a step, so the weight's own calls choose the layout.
        is_shard = not lookup.combine and lookup.table.rows <= w.program.replicas
        if lookup.is_single and not is_tiny and not is_shard:
            yield Layout(lookup.view, lookup.shape, lookup.sliceable, is_binding=True)
        elif not lookup.is_single and not lookup.is_masked:
            w.table_uses[lookup.key].append((lookup.combine, lookup.table.offsets))
            if not is_tiny:
                yield Layout(lookup.view, lookup.shape, functools.partial(lookup.planned, w))
