"""Writes poprand's draws."""

from __future__ import annotations

from collections.abc import Callable

from popxl._ir import OpKind, Placement, View
from popxl.backends.poplar.cpp import TYPES
from popxl.backends.poplar.library_ops import draw, masked
from popxl.backends.poplar.writer import Writer
from popxl.compiler import Instruction
from popxl.compiler.program import for_ops


def _draw(w: Writer, instruction: Instruction) -> None:
    """IO tiles would give other numbers, so the compute tiles draw for them."""
    named, given, result = instruction.named, instruction.attributes, instruction.results[0]
    place = Placement(w.place.ipu)
    graph, is_elsewhere = w.graph_at(place), w.place.tile_set != place.tile_set

    def operand(view: View) -> str:
        tensor = w.tensor(view, (view.size,))
        return f"fresh({graph}, {tensor}, prog, {w.debug})" if is_elsewhere else tensor

    seed, dtype = w.local("seed", operand(named["seed"])), TYPES[result.dtype]
    reference = f"drawLayout({graph}, {dtype}, {result.size}, {w.debug})"
    if instruction.kind is masked.kind:
        name, tensors, numbers = (
            "dropout",
            [operand(named["t"]), reference],
            (given["keep"], 1 / given["keep"]),
        )
    else:
        name, tensors, numbers = given["distribution"], [reference, dtype], given["parameters"]
    arguments = ", ".join([graph, f"&{seed}", "0", *tensors, *(repr(float(n)) for n in numbers)])
    call = f"poprand::{name}({arguments}, prog, {w.debug})"
    if is_elsewhere:
        w.copy(w.local("drawn", call), w.tensor(result, (result.size,)))
    else:
        w.assign(result, call, (result.size,))


RANDOM_CALLS: dict[OpKind, Callable[[Writer, Instruction], None]] = for_ops(_draw, draw, masked)
