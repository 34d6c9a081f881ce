"""Keeps track of the C++ being written: its lines, and the names of the tensors that they use."""

from __future__ import annotations

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Container, Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

from popxl import dtypes
from popxl._base.arguments import Shape
from popxl._ir import Buffer, Constant, Placement, View
from popxl.backends.poplar import cpp
from popxl.backends.poplar.branches import Branches
from popxl.backends.poplar.layouts import Layout
from popxl.compiler import CompilationOptions, Function, Instruction, Program
from popxl.compiler.placement import BufferPlacement
from popxl.compiler.tile_mapping import TileMapping
from popxl.hardware.chips import Chip
from popxl.utils import Array

_LEAST_BYTES_PER_TILE = 128  # of a linear mapping
_TILES = Chip().tiles


class HostCall(NamedTuple):
    """A `call_host`. The device sends the host the bytes of the `views`, end to end."""

    instruction: Instruction
    views: tuple[View, ...]


@dataclass(eq=False)
class Part:
    """A C++ function that adds some instructions to one graph's Sequence. Short ones compile fastest."""

    name: str
    graph: str
    imports: dict[str, str] = field(default_factory=dict)  # the declaration of each name from outside
    lines: list[str] = field(default_factory=list)
    exports: list[str] = field(default_factory=list)

    def text(self) -> str:
        """The function's definition."""
        header = [f"Sequence &prog = m.body({self.graph});", *self.imports.values()]
        blocks = ("".join(f"  {line}\n" for line in block) for block in (header, self.lines, self.exports))
        return f"void {self.name}(Model &m) {{\n" + "\n".join(filter(None, blocks)) + "}\n"


@dataclass
class _Declared:
    name: str
    part: Part
    slot: int | None = None  # in the table through which later parts get it


class Writer:
    """Declares each buffer's tensor where it is first used. A call's result keeps the layout that it comes in.

    Attributes:
        place: Where the instruction being written runs.
        debug: Its debug context, as a string literal.
        headers: Those of the runtime that only some programs include.
        constants: The data that the device is given, besides variables.
        deferred_calls: By the id of each host call that waits for the end of a branch, its number.
        spare_rows: The remote buffers that have one more row, for stores at a bad offset.
        storage: The number of each variable and remote buffer.
        streams: The number of each stream, among the inputs or among the outputs.
        layouts: Those that were chosen ahead. Any other tensor is mapped linearly.
        table_uses: For each table that has a plan, the kind and the number of rows of each lookup.
        polls: Whether while loops ask the host now and then if they may go on.
        tile_mapping: The buffers whose rows are on chosen tiles.
        tables: The name of each table of tiles or rows.
        vertices: The name and the definition of the vertex class for each kernel.
        is_training: Whether the program computes gradients.
    """

    def __init__(
        self,
        program: Program,
        placement: BufferPlacement,
        shared: Container[Buffer],
        branches: Branches,
        options: CompilationOptions,
    ) -> None:
        self.program, self.placement, self._shared = program, placement, shared
        self.options, self.tile_mapping = options, TileMapping(program, placement)
        self.tables: dict[tuple[int, ...], str] = {}
        self.vertices: dict[Function, tuple[str, str]] = {}
        self.parts: list[Part] = []
        self.polls = False
        self.place, self.debug = Placement(), '""'
        self.headers: set[str] = set()
        self.constants: list[Array] = []
        self.host_calls: list[HostCall] = []
        self.branches, self.deferred_calls = branches, dict[int, int]()
        self.spare_rows: set[Buffer] = set()
        stored = (*program.variables.values(), *program.remote_buffers.values())
        self.storage = {buffer: number for number, buffer in enumerate(stored)}
        self.streams = {s: i for streams in (program.inputs, program.outputs) for i, s in enumerate(streams)}
        self.layouts: dict[Buffer, Layout] = {}
        self.table_uses: dict[Hashable, list[tuple[str | None, int]]] = defaultdict(list)
        origins = (i.origin for function in program.functions for i in function.body)
        self.is_training = any(origin.gradient_operand is not None for origin in origins)
        self._next_tile = Counter[Placement]()
        self._declared: dict[Hashable, _Declared] = {}
        self._numbers, self._slots = itertools.count(), itertools.count()

    def line(self, text: str) -> None:
        """Add a statement."""
        self.parts[-1].lines.append(text)

    def local(self, hint: str, value: str, type: str = "Tensor") -> str:
        """Name a value for the rest of the instruction."""
        name = cpp.identifier(f"t{next(self._numbers)}", hint)
        self.line(f"{type} {name} = {value};" if value else f"{type} {name};")
        return name

    @property
    def graph(self) -> str:
        """The virtual graph of the instruction's place."""
        return self.graph_at(self.place)

    def graph_at(self, place: Placement) -> str:
        """The virtual graph of an IPU's compute tiles or IO tiles."""
        name = f"ipu{place.ipu}_io" if place.tile_set == "io" else f"ipu{place.ipu}"
        self.parts[-1].imports[name] = f"Graph &{name} = m.{place.tile_set}({place.ipu});"
        return name

    def place_of(self, view: View) -> Placement:
        """Where a view's elements are, or will be put if they are constant."""
        return self.placement.get(view.buffer, self.place)

    def is_declared(self, view: View) -> bool:
        """Whether the view's buffer has a tensor yet, or a layout that it must have."""
        layout = self.layouts.get(view.buffer)
        return self._key(view) in self._declared or (layout is not None and layout.is_binding)

    def scalar(self, value: float, dtype: dtypes.dtype, shape: Shape = ()) -> str:
        """A constant tensor that repeats one number."""
        arguments = f"{cpp.TYPES[dtype]}, {cpp.braces(shape)}, {cpp.literal(value, dtype)}"
        return f"constant({self.graph}, {arguments}, {self._first_tile(self.place, 1)})"

    def variable(self, dtype: dtypes.dtype, shape: Shape, place: Placement | None = None) -> str:
        """A new tensor that is spread evenly over the tiles of a place, from where the last one ended."""
        place, arguments = place or self.place, f"{cpp.TYPES[dtype]}, {cpp.braces(shape)}, {self.debug}"
        first = self._first_tile(place, math.prod(shape) * dtype.itemsize)
        return f"linear({self.graph_at(place)}, {arguments}, {first})"

    def cast(self, tensor: str, old: dtypes.dtype, new: dtypes.dtype) -> str:
        """A float tensor in another float type."""
        call = f"popops::cast({self.graph}, {tensor}, {cpp.TYPES[new]}, prog, {self.debug})"
        return tensor if old is new else call

    def broadcast_operand(self, view: View, full: str, axis: int) -> str:
        """A vector that is broadcast along the other axes of `full`. If it is new, it is put beside that."""
        arguments = f"{self.graph}, {full}, {cpp.TYPES[view.dtype]}, {axis}, true, {self.debug}"
        create = f"poputil::createBroadcastOperand({arguments})"
        return self.tensor(view, (view.size,), None if view.buffer in self.layouts else create)

    def tensor(self, view: View, shape: Shape | None = None, create: str | None = None) -> str:
        """A view, in another shape if one is given.

        `create` makes a tensor of that shape with a good layout. It is used if the buffer has no tensor yet.
        """
        shape = view.shape if shape is None else shape
        if (number := cpp.scalar_of(view)) is not None:
            return self.scalar(number, view.dtype, shape)
        if self._key(view) not in self._declared and (
            self.is_declared(view) or not (create and self._adopt(view, create, shape))
        ):
            self._allocate(view)
        view = view.strided_reshape(shape) or view
        return cpp.reshaped(cpp.viewed(self._name(view), view), view.shape, shape)

    def assign(self, view: View, value: str, shape: Shape | None = None) -> None:
        """Make a view hold the new tensor that a call returns, whose shape is `shape` if that is known."""
        if self.is_declared(view) or view.buffer.role == "variable" or not self._adopt(view, value, shape):
            result = self.local("result", cpp.reshaped(value, shape, view.shape))
            self.copy(result, self.tensor(view))

    def copy(self, source: str, target: str, sequence: str = "prog") -> None:
        """Add a copy between tensors."""
        self.line(f"{sequence}.add(Copy({source}, {target}, false, {self.debug}));")

    def _first_tile(self, place: Placement, nbytes: int) -> int:
        """Where a linear mapping starts. The C++ wraps it round, so a tensor that fills all tiles moves nothing."""
        first, tiles = self._next_tile[place], -(-nbytes // _LEAST_BYTES_PER_TILE)
        self._next_tile[place] += tiles if tiles < _TILES else 0
        return first

    def _allocate(self, view: View) -> None:
        buffer, place = view.buffer, self.place_of(view)
        if layout := self.layouts.get(buffer):
            self._adopt(layout.view, layout.create(self.graph_at(place), self.debug), layout.shape)
        else:
            self._declare(view, self.variable(view.dtype, buffer.shape, place))
        if buffer.role == "temporary" and buffer not in self._shared and view.size < buffer.size:
            # Poplar would keep a tensor that is only written in pieces alive throughout.
            self.line(f"prog.add(WriteUndef({self._name(view)}));")

    def _adopt(self, view: View, value: str, shape: Shape | None) -> bool:
        """Let a new tensor be the buffer's own, if the view shows all of that once."""
        order = cpp.storage_order(view)
        block = view.transpose(order)
        if not block.is_whole:
            return False
        if not view.contiguous:
            value, shape = cpp.shuffled(cpp.reshaped(value, shape, view.shape), order), block.shape
        self._declare(view, cpp.reshaped(value, shape, view.buffer.shape))
        return True

    def _key(self, view: View) -> Hashable:
        return (view.buffer, self.place) if view.buffer.role == "constant" else view.buffer

    def _declare(self, view: View, value: str) -> None:
        buffer = view.buffer
        if buffer.role == "variable":
            value = f"m.variable({self.storage[buffer]}, {value})"
        elif buffer.role == "constant" and isinstance(buffer.tensor, Constant):
            value = f"m.nextConstant({value})"
            self.constants.append(buffer.tensor.data)
        name = self.local("" if buffer.tensor is None else buffer.tensor.name, value)
        self._declared[self._key(view)] = _Declared(name, self.parts[-1])

    def _name(self, view: View) -> str:
        declared, part = self._declared[self._key(view)], self.parts[-1]
        if declared.part is not part:
            if declared.slot is None:
                declared.slot = next(self._slots)
                declared.part.exports.append(f"m.keep({declared.slot}, {declared.name});")
            part.imports[declared.name] = f"Tensor {declared.name} = m.kept({declared.slot});"
        return declared.name


def as_matrix(shape: Shape, split: int) -> Shape:
    """The axes before `split` merged into one, and the others into another."""
    return math.prod(shape[:split]), math.prod(shape[split:])
