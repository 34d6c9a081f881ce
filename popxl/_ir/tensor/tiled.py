"""Tensors whose rows lie on known tiles."""

from __future__ import annotations

from typing import TYPE_CHECKING

import popxl
from popxl._ir.context import Context, Placement, ReplacedContext, get_current_context
from popxl._ir.placement import placement_of
from popxl._ir.tensor.base import Tensor

if TYPE_CHECKING:
    from popxl._ir.op import Op

_SHOWN = 8


class Indices(tuple[int, ...]):
    """Numbers of tiles or of rows. There may be thousands, so they print as a range, or in part."""

    __slots__ = ()

    def __repr__(self) -> str:
        if len(self) <= _SHOWN:
            return repr(list(self))
        step = self[1] - self[0]
        if step and self == tuple(steps := range(self[0], self[-1] + (1 if step > 0 else -1), step)):
            return repr(steps)
        return f"[{', '.join(map(str, self[: _SHOWN - 1]))}, ..., {self[-1]}]"


class Tiled(Tensor):
    """A tensor whose row i lies on tile `tiles[i]` of its IPU. The functions of `popxl.tiles` make them.

    It stays one as an argument of `Ir.create_graph`, and as a result of a call, a loop or a conditional.
    Any other op takes it as it takes `tensor`.

    Attributes:
        tiles: The tile of each row, as a tuple.
    """

    tiles: Indices
    _untiled: Tensor | None = None

    @property
    def tensor(self) -> Tensor:
        """An ordinary tensor with the same storage."""
        if self._untiled is None or self._untiled.erased:
            context = get_current_context()
            if context.graphs[-1:] != (self.graph,):
                context = Context((self.graph,), Placement())
            with ReplacedContext(context._replace(placement=placement_of(self) or context.placement)):
                self._untiled = popxl.ops.tiles.untiled_(self)
        return self._untiled


def tiles_of(t: object) -> Indices | None:
    """The tiles of a Tiled, and None for anything else."""
    return t.tiles if isinstance(t, Tiled) else None


def mark_tiled(t: Tensor, tiles: Indices | None) -> Tensor:
    """Make a new tensor a Tiled, if there are tiles."""
    if tiles is not None:
        t.__class__ = Tiled
        vars(t)["tiles"] = tiles
    return t


def tiles_of_result(op: Op, index: int) -> Indices | None:
    """Where the rows of a new result lie. Control flow passes on what all its callees agree on."""
    if op.definition.on_tiles:
        tiles: Indices = op._attributes["tiles"]
        return tiles
    found = {tiles_of(callee.graph._outputs[callee.outputs[index]]) for callee in op._callees()}
    return found.pop() if len(found) == 1 else None
