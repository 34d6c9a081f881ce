"""Loops whose bodies read and write the tensors around them."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import popxl
from popxl import Tensor, ops


class Loops:
    """The loops that are open."""

    def __init__(self) -> None:
        # Each body, and its input for a tensor.
        self._open: list[tuple[popxl.Graph, dict[Tensor, Tensor]]] = []

    @contextmanager
    def repeating(self, count: int, name: str) -> Iterator[None]:
        """Run the block's ops so many times. It reaches tensors from outside through `inside`."""
        if count == 1:
            yield
            return
        body, captured = popxl.gir().create_empty_graph(name), dict[Tensor, Tensor]()
        self._open.append((body, captured))
        with body:
            yield
        self._open.pop()
        ops.repeat(body, count, *map(self.inside, captured))

    def inside(self, t: Tensor) -> Tensor:
        """A tensor of the innermost loop that names the same storage."""
        if not self._open or t.graph is self._open[-1][0]:
            return t
        captured = self._open[-1][1]
        if t not in captured:
            captured[t] = popxl.graph_input(name=t.name, by_ref=True, **t.spec)
        return captured[t]
