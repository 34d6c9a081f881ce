"""Writes the ops of `popxl.tiles`: variables that are mapped by rows, copies between them, and compute sets."""

from __future__ import annotations

import functools
import textwrap
from collections.abc import Callable, Iterator, Sequence

from popxl._ir import OpKind, View
from popxl.backends.poplar import cpp
from popxl.backends.poplar.elementwise_calls import write_copy
from popxl.backends.poplar.layouts import Layout
from popxl.backends.poplar.vertex_support import VERTEX_TARGET
from popxl.backends.poplar.vertices import fields_of, vertex_class
from popxl.backends.poplar.writer import Writer
from popxl.compiler import Instruction
from popxl.compiler.emitter import temporary
from popxl.errors import UnsupportedOpError
from popxl.loop_ir import nodes
from popxl.loop_ir.lowering import lower_compute_set
from popxl.ops.tiles import COMPUTE_SET, exchange, put


def _series(numbers: Sequence[int]) -> Iterator[tuple[int, int, int]]:
    """The first number, the count and the step of each run of evenly spaced numbers."""
    start = 0
    while start < len(numbers):
        step, end = numbers[min(start + 1, len(numbers) - 1)] - numbers[start], start + 1
        while end < len(numbers) and numbers[end] - numbers[end - 1] == step:
            end += 1
        yield numbers[start], end - start, step
        start = end


def _table(w: Writer, numbers: Sequence[int]) -> str:
    w.headers.add("tiles.h")
    return w.tables.setdefault(tuple(numbers), f"kTable{len(w.tables)}")


def table_definitions(w: Writer) -> Iterator[str]:
    """The tables of tiles and of rows that the code names."""
    for numbers, name in w.tables.items():
        parts = list(_series(numbers))
        value = (
            f"joined({cpp.braces(map(cpp.braces, parts))})"
            if 3 * len(parts) < len(numbers)
            else cpp.braces(numbers)
        )
        yield textwrap.fill(f"inline const Table {name} = {value};", 110, subsequent_indent="    ")


def _on_tiles(w: Writer, view: View, tiles: Sequence[int], graph: str, debug: str) -> str:
    return f"onTiles({graph}, {cpp.TYPES[view.dtype]}, {cpp.braces(view.shape)}, {_table(w, tiles)}, {debug})"


def tile_wishes(w: Writer) -> Iterator[Layout]:
    """A binding layout for each buffer that the IPU model counts on chosen tiles."""
    for buffer, tiles in w.tile_mapping.items():
        whole = buffer.whole()
        yield Layout(whole, whole.shape, functools.partial(_on_tiles, w, whole, tiles), is_binding=True)


def write_vertex_classes(w: Writer, instructions: Sequence[Instruction]) -> None:
    """What must come before any compute set."""
    if any(instruction.kind is COMPUTE_SET for instruction in instructions):
        w.headers.add("tiles.h")
        w.line("addVertexClasses(m.top());")


def _write_exchange(w: Writer, instruction: Instruction) -> None:
    source, target = instruction.operands
    w.copy(f"rowsAt({w.tensor(source)}, {_table(w, instruction.attributes['sources'])})", w.tensor(target))


def _write_compute_set(w: Writer, instruction: Instruction) -> None:
    """An operand that is not one block on each of the tiles goes through a variable that is."""
    function, tiles = instruction.attributes["function"], instruction.attributes["tiles"]
    if obstacle := VERTEX_TARGET.obstacle(function):
        inner, refusal = obstacle
        raise UnsupportedOpError(
            f"the poplar back end cannot run {instruction.origin}. A vertex cannot do {inner.origin}: {refusal.reason}"
        )
    blocks = [temporary(view.dtype, view.shape) for view in instruction.operands]
    kernel, rows = lower_compute_set(instruction.with_operands(blocks), VERTEX_TARGET, w.options)
    given, tensors, copied_back = dict(zip(blocks, instruction.operands, strict=True)), {}, []
    scratch = (temporary(a.dtype, (len(tiles), a.size)) for a in kernel.arrays)
    for array, block in zip((*kernel.operands, *kernel.arrays), (*rows, *scratch), strict=True):
        view = given.get(block, block)
        if array not in fields_of(kernel):
            continue
        if w.tile_mapping.of(view) == tiles and cpp.scalar_of(view) is None:
            tensors[array] = w.tensor(view)
            continue
        tensors[array] = w.local(array.name, _on_tiles(w, view, tiles, w.graph, w.debug))
        if array.role == "input":
            w.copy(w.tensor(view), tensors[array])
        elif array.role == "output":
            copied_back.append((tensors[array], view))
    if function not in w.vertices:
        name = cpp.identifier(f"Vertex{len(w.vertices)}", function.name.partition("_subgraph")[0])
        w.vertices[function] = name, vertex_class(name, kernel, cpp.describe(instruction.origin))
    fields = cpp.braces(cpp.braces((cpp.quoted(array.name), tensor)) for array, tensor in tensors.items())
    arguments = f"{cpp.quoted(w.vertices[function][0])}, {_table(w, tiles)}, {fields}"
    w.line(f"computeSet({w.graph}, prog, {arguments}, {min(nodes.work_of(kernel.body), 2**62)}, {w.debug});")
    for tensor, view in copied_back:
        w.copy(tensor, w.tensor(view))


TILE_CALLS: dict[OpKind, Callable[[Writer, Instruction], None]] = {
    put.kind: write_copy,
    exchange.kind: _write_exchange,
    COMPUTE_SET: _write_compute_set,
}
