"""Chooses how each buffer is laid out on its tiles, before any code is written.

A product or a lookup wants a layout for its operands, but seldom touches them first: a weight may be loaded,
updated or passed to a graph before. So each wish spreads to the buffers that are copied to or from the operand.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from popxl._base.arguments import Shape
from popxl._ir import Buffer, View
from popxl.backends.poplar.cpp import storage_order
from popxl.backends.poplar.fusion import MAP
from popxl.compiler import Instruction
from popxl.compiler.placement import BufferPlacement
from popxl.compiler.program import COPY

_LEAST_SHARED = 1024  # elements. Smaller tensors gain more from being spread about


class Layout(NamedTuple):
    """A layout for the buffer of a view.

    Attributes:
        view: The operand.
        shape: The shape that PopLibs sees it in.
        create: Given a virtual graph and a debug context, the C++ that makes a tensor of that shape.
        is_binding: Whether a call relies on it, so that the buffer cannot take the layout of what writes it.
    """

    view: View
    shape: Shape
    create: Callable[[str, str], str]
    is_binding: bool = False


def shows_all_once(view: View) -> bool:
    """Whether a view is its whole buffer, with the axes in any order."""
    return bool(view.size) and view.transpose(storage_order(view)).is_whole


def _pairs(instruction: Instruction) -> Iterator[tuple[View, View]]:
    """Views of one shape, whose elements should be on the same tiles."""
    for callee, arguments in instruction.calls():
        for argument, parameter in zip(arguments, callee.parameters, strict=True):
            yield argument.reshape(parameter.shape), parameter.whole()
    if instruction.kind in (MAP, COPY) and (result := instruction.operands[-1]).size >= _LEAST_SHARED:
        yield from ((view, result) for view in instruction.operands[:-1] if view.dtype is result.dtype)


def chosen_layouts(
    instructions: Sequence[Instruction], wishes: Iterable[Layout], placement: BufferPlacement
) -> dict[Buffer, Layout]:
    """For each buffer the first wish, binding ones before all others, or else that of the nearest with one."""
    chosen: dict[Buffer, Layout] = {}
    for wish in sorted(wishes, key=lambda wish: not wish.is_binding):
        if shows_all_once(wish.view):
            chosen.setdefault(wish.view.buffer, wish)
    neighbours: dict[Buffer, list[tuple[View, View]]] = defaultdict(list)
    for a, b in (pair for instruction in (instructions if chosen else ()) for pair in _pairs(instruction)):
        if placement.get(a.buffer) == placement.get(b.buffer) and shows_all_once(a) and shows_all_once(b):
            neighbours[a.buffer].append((a, b))
            neighbours[b.buffer].append((b, a))
    reached = list(chosen.values())
    for layout in reached:
        for own, other in neighbours[layout.view.buffer]:
            if other.buffer in chosen:
                continue
            view = other.transpose(storage_order(own)).select(*layout.view[1:])
            if view is not None and shows_all_once(view):
                chosen[other.buffer] = layout._replace(view=view, is_binding=False)
                reached.append(chosen[other.buffer])
    return chosen
