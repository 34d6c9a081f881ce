"""Say which tile holds what, and write the code that each tile runs. Graphcore's PopXL has no such module."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from popxl import ops
from popxl._base.arguments import as_ints, is_listed
from popxl._ir import Family, Graph, Op, Tensor, TensorSpec, get_current_context, mutation, tracing
from popxl._ir.context import changed_context
from popxl._ir.graph import callees_first
from popxl._ir.placement import placement_of
from popxl._ir.tensor.tiled import Indices, Tiled
from popxl.errors import CoreError, ShapeError
from popxl.hardware.chips import Chip
from popxl.ops import tiles as tile_ops
from popxl.ops.assign import copy_var_update_
from popxl.ops.binding import check_complete
from popxl.ops.checks import check_in_graph

__all__ = ["Tiled", "exchange", "map", "put", "replicate"]

_OUTSIDE = "Do that outside the kernel"
# Why no vertex can do an op of each family.
_BEYOND_A_TILE = {
    Family.HOST_TRANSFER: f"a tile cannot reach the host. {_OUTSIDE}",
    Family.REMOTE_TRANSFER: f"a tile cannot reach remote memory. {_OUTSIDE}",
    Family.COLLECTIVE: f"a tile cannot reach other IPUs. {_OUTSIDE}, on the result's `.tensor`",
    Family.DEVICE_COPY: f"a tile cannot reach other tiles. {_OUTSIDE}",
}
_NESTED = "a kernel runs on one tile, and sees only its own row. Use ops.repeat within it, and exchange between maps"
_CAPTURE_ADVICE = (
    "A kernel sees only its own tile's data: give each tile a copy with tiles.replicate(t, tiles), "
    "and pass that to tiles.map"
)


def _listed(values: Any, what: str, example: str) -> Indices:
    if isinstance(values, Tensor):
        raise TypeError(f"`{what}` must be known when the graph is built, so it cannot be a tensor")
    if not is_listed(values) or isinstance(values, str | set | frozenset | dict):
        raise TypeError(f"`{what}` must be a list, a range or an array, such as {example}, not {values!r}")
    values = list(values)
    if any(isinstance(value, bool | np.bool_) for value in values):
        raise TypeError(f"`{what}` must hold numbers, not bools. np.flatnonzero gives those of a mask")
    numbers = Indices(as_ints(values, f"`{what}`"))
    if not numbers:
        raise ValueError(f"`{what}` is empty")
    if min(numbers) < 0:
        raise ValueError(f"`{what}` has the entry {min(numbers)}, but they count from 0 and do not wrap")
    return numbers


def _checked_tiles(tiles: Any) -> Indices:
    numbers = _listed(tiles, "tiles", "range(1472) or [7]")
    tile_ops.check_tiles_exist(numbers, Chip().tiles, 0, "`tiles`")
    if get_current_context().placement.tile_set == "io":
        raise ValueError(
            "popxl.tiles works on the compute tiles, so it cannot be used under popxl.io_tiles()"
        )
    return numbers


def _check_tiled(value: Any, name: str) -> None:
    context = get_current_context()
    if not isinstance(value, Tiled):
        found = f"the ordinary tensor {value.name}" if isinstance(value, Tensor) else type(value).__name__
        raise TypeError(
            f"{name} must be a Tiled, not {found}. tiles.put places a tensor's rows, and tiles.replicate copies "
            "it to each tile"
        )
    check_in_graph(context.graph, tiled=value)
    place = placement_of(value) if context.checks_placement else None
    if place not in (None, context.placement):
        raise ValueError(
            f"{name} ({value.name}) is on {place}, but the current place is {context.placement}. Work on it under "
            f"popxl.ipu({value.ipu}), or move it with ops.ipu_copy and then tiles.put"
        )


def _as_tiled(t: Tensor) -> Tiled:
    assert isinstance(t, Tiled)
    return t


def put(t: Tensor, tiles: Iterable[int]) -> Tiled:
    """A copy of `t` whose row i, on axis 0, is on tile `tiles[i]` of the current IPU.

    A tile may take several rows. A variable, a constant or a host load that is put whole lives on those tiles from
    the start, and a tensor that is there already does not move.
    """
    check_in_graph(get_current_context().graph, t=t)
    numbers = _checked_tiles(tiles)
    if t.shape[:1] != (len(numbers),):
        raise ShapeError(
            f"each of the {len(numbers)} tiles takes one row of axis 0, but {t.name} is {t.spec}. "
            "Reshape it, or copy all of it to each tile with tiles.replicate"
        )
    return _as_tiled(tile_ops.put(t, numbers))


def replicate(t: Tensor, tiles: Iterable[int]) -> Tiled:
    """A copy of all of `t` on each of the tiles. The result has a new axis 0, with a row for each."""
    check_in_graph(get_current_context().graph, t=t)
    numbers = _checked_tiles(tiles)
    return _as_tiled(tile_ops.put(ops.broadcast_to(t, (len(numbers), *t.shape)), numbers))


def exchange(tiled: Tiled, sources: Iterable[int], tiles: Iterable[int] | None = None) -> Tiled:
    """A Tiled whose row i is a copy of row `sources[i]`. Sources count rows, not tiles, and may repeat.

    The result is on the operand's tiles, unless `tiles` gives another tile for each source.
    """
    _check_tiled(tiled, "the operand")
    rows = _listed(sources, "sources", "np.roll(range(n), 1)")
    targets = tiled.tiles if tiles is None else _checked_tiles(tiles)
    if len(rows) != len(targets):
        raise ShapeError(
            f"each of the result's {len(targets)} rows needs a source, but there are {len(rows)}"
        )
    if max(rows) >= len(tiled):
        raise ValueError(
            f"`sources` has the entry {max(rows)}, but the rows of {tiled.name} are 0 to {len(tiled) - 1}. "
            "A source is a row, not a tile"
        )
    return _as_tiled(tile_ops.exchange(tiled, rows, tiled.tiles, targets))


def map(fn: Callable[..., Any], *tiled: Tiled) -> Any:
    """Run `fn` on every row of the operands, each on its own tile, as one compute set.

    `fn` is traced once, with a tensor for one row of each operand. It may use any op that stays on a tile, loops,
    branches and dynamic indices among them. Its writes to an argument reach the operand only if the parameter is
    annotated with `TensorByRef`.

    Returns:
        A Tiled on the same tiles for the tensor that `fn` returns, or a tuple of them if it returns several.
    """
    if not callable(fn):
        raise TypeError(f"tiles.map takes a Python function and then its operands, not {type(fn).__name__}")
    if not tiled:
        raise TypeError("tiles.map needs at least one operand, which says what tiles it runs on")
    for position, t in enumerate(tiled):
        _check_tiled(t, f"operand {position}")
        _check_same_tiles(tiled[0], t, position)
    body, is_single = _traced(fn, [TensorSpec(t.shape[1:], t.dtype) for t in tiled])
    count, written = len(body.outputs), [t for t in body.modified_inputs if body.is_by_ref(t)]
    body.add_outputs(written)
    results = tile_ops.tile_map(tiled, tile_ops.Kernel(body), tiled[0].tiles)
    for inner, value in zip(written, results[count:], strict=True):
        copy_var_update_(tiled[body.inputs.index(inner)], value)
    return results[0] if is_single else tuple(results[:count]) or None


def _check_same_tiles(first: Tiled, other: Tiled, position: int) -> None:
    if other.tiles == first.tiles:
        return
    if len(other) == len(first):
        row = next(row for row in range(len(first)) if other.tiles[row] != first.tiles[row])
        detail = (
            f"Row {row} of one is on tile {first.tiles[row]}, and of the other on tile {other.tiles[row]}"
        )
        fix = f"tiles.exchange(b, range({len(first)}), a.tiles), or just tiles.put(b, a.tiles)"
    else:
        detail = f"One has {len(first)} rows, and the other {len(other)}"
        fix = "tiles.exchange(b, sources, a.tiles), where `sources` has the row of b that each row of a needs"
    raise ValueError(
        f"the operands of tiles.map must be on the same tiles, but a = operand 0 ({first.name}) is on {first.tiles} "
        f"and b = operand {position} ({other.name}) is on {other.tiles}. {detail}. Insert the exchange {fix}"
    )


def _traced(fn: Callable[..., Any], rows: list[TensorSpec]) -> tuple[Graph, bool]:
    """The kernel's graph, and whether `fn` returned a lone tensor."""
    context = get_current_context()
    if any(graph.capture_advice for graph in context.graphs):
        raise CoreError(f"a kernel cannot hold a tiles.map: {_NESTED}")
    bound = tracing.bind_arguments(fn, tuple(rows), {})
    body = context.graph.ir.create_empty_graph(tracing.base_name(fn))
    body.capture_advice = _CAPTURE_ADVICE
    try:
        # All of it runs on the map's tiles, wherever the graphs that it calls were traced.
        with changed_context(checks_placement=False), body:
            tracing.make_inputs(bound)
            returned = fn(*bound.args, **bound.kwargs)
            results = (
                list(returned) if isinstance(returned, list | tuple) else [returned] * (returned is not None)
            )
            check_in_graph(body, result=tuple(results))
            body.add_outputs(results)
        _check_kernel(body, len(rows), context.graph)
    except BaseException:
        mutation.discard_graph(body)
        raise
    return body, isinstance(returned, Tensor) and len(body.outputs) == 1


def _obstacle(op: Op) -> str | None:
    """Why a vertex cannot do an op."""
    if op.definition.on_tiles:
        return _NESTED
    if op.is_a(ops.replication_index):
        return "a tile does not know its replica. Pass the index in, with tiles.replicate"
    if op.definition.effect and op.family not in _BEYOND_A_TILE:
        return f"a tile can only compute its results. Return the value, and {_OUTSIDE.lower()}"
    return _BEYOND_A_TILE.get(op.family)


def _check_kernel(body: Graph, operands: int, parent: Graph) -> None:
    if len(body.inputs) > operands:
        raise CoreError(f"the kernel {body.name} has an input beside its operands. Pass each to tiles.map")
    if not body.outputs and not set(body.modified_inputs).intersection(body.by_ref_inputs):
        raise CoreError(f"the kernel {body.name} returns nothing. Return a tensor, or several")
    if parent in callees_first(body):
        raise CoreError(
            f"the kernel {body.name} calls {parent.title}, which it is in: graphs cannot be recursive"
        )
    for op in tile_ops.ops_within(body):
        if obstacle := _obstacle(op):
            raise CoreError(f"a kernel cannot hold the {op.kind} at {op.source}: {obstacle}")
        if op.graph is body and op.placement != get_current_context().placement:
            raise CoreError(
                f"the {op.kind} at {op.source} is on {op.placement}, but a kernel runs where its map is"
            )
        for callee, _ in op.sites:
            check_complete(callee.graph, callee.inputs)
