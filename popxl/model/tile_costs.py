"""What the ops of `popxl.tiles` cost each tile, and what other ops pay for tensors that lie on chosen tiles."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from popxl._ir import Family, View
from popxl._ir.tensor.spec import nbytes_of
from popxl._ir.tensor.tiled import Indices
from popxl.compiler.legalise import query_of
from popxl.compiler.program import READ, Instruction
from popxl.compiler.target import OpQuery
from popxl.compiler.tile_mapping import TileMapping, required_tiles, varying_reads
from popxl.hardware.costs import EXCHANGE_CODE_BYTES, GRAIN_BYTES, KERNEL_CODE_BYTES, Cost, Tiles
from popxl.model import links
from popxl.model.elementwise import ADD, is_elementwise, rate_for
from popxl.model.trips import Trips
from popxl.model.vertices import LEAST_VERTEX_CYCLES, Price, Vertex, vertex_of
from popxl.ops.tiles import COMPUTE_SET, exchange_sum, put
from popxl.utils import Array


class TileCost(NamedTuple):
    """An instruction's cost, and each compute tile's part of it.

    Attributes:
        cost: That of the busiest tile.
        busy: The cycles in which each tile computes, sends or receives.
        scratch: Each tile's working memory.
        code: Each tile's code and vertex state.
        vertex: For a compute set, its kernel.
    """

    cost: Cost
    busy: Array
    scratch: Array
    code: Array
    vertex: Vertex | None = None

    def then(self, later: TileCost) -> TileCost:
        """One after the other, with the scratch memory of both."""
        busy, scratch, code = (first + second for first, second in zip(self[1:4], later[1:4], strict=True))
        total = self.cost + later.cost
        return _tile_cost(total, busy, scratch, code)._replace(vertex=self.vertex or later.vertex)


def _tile_cost(time: Cost, busy: Array, scratch: Array, code: Array) -> TileCost:
    sizes = int(scratch.max()), int(scratch.sum()), int(code.sum())
    return TileCost(Cost(time.compute, time.exchange, time.sync, time.flops, *sizes), busy, scratch, code)


def by_tile(of_rows: Indices | Array, amounts: Array | float, tiles: Tiles) -> Array:
    """Each tile's total, given the tile and the amount of each row."""
    where = np.asarray(of_rows, np.intp)
    return np.bincount(where, np.broadcast_to(np.asarray(amounts, float), where.shape), tiles.number)


def _exchange(sent: Array, received: Array, tiles: Tiles) -> TileCost:
    """A tile sends and receives at once, so the larger counts."""
    busy = np.maximum(sent, received) / tiles.chip.exchange_bytes_per_cycle
    time = Cost(exchange=float(busy.max()), sync=tiles.chip.sync_cycles * bool(busy.any()))
    return _tile_cost(time, busy, np.zeros_like(busy), EXCHANGE_CODE_BYTES * (busy > 0))


def _local(cycles: Array, scratch: Array | None = None) -> TileCost:
    """A small kernel, on the tiles that have work."""
    busy = cycles + LEAST_VERTEX_CYCLES * (cycles > 0)
    held = np.zeros_like(busy) if scratch is None else scratch
    return _tile_cost(Cost(compute=float(busy.max())), busy, held, KERNEL_CODE_BYTES * (busy > 0))


def _rows_moved(
    sources: Array, source_tiles: Indices, targets: Array, row_bytes: float, tiles: Tiles, copies: bool = True
) -> TileCost:
    """Row `sources[i]` goes to the tile `targets[i]`. It is sent once, however many tiles listen."""
    senders = np.asarray(source_tiles)
    stays = senders[sources] == targets
    sent = by_tile(senders[np.unique(sources[~stays])], row_bytes, tiles)
    moved = _exchange(sent, by_tile(targets[~stays], row_bytes, tiles), tiles)
    return moved.then(_local(by_tile(targets[stays], row_bytes / GRAIN_BYTES, tiles))) if copies else moved


def _evenly(nbytes: int, tiles: Tiles) -> Array:
    return np.where(np.arange(tiles.number) < tiles.used_by(nbytes), float(tiles.share(nbytes)), 0)


def price_on_tiles(query: OpQuery, tiles: Tiles, trips: Trips, price: Price) -> TileCost:
    """What an op of `popxl.tiles` costs if its operands are where it needs them. A put's is spread evenly."""
    kind, given, own = query.definition, query.attributes, query.attributes["tiles"]
    if kind is COMPUTE_SET:
        vertex = vertex_of(query, tiles, trips, price)
        busy, rows = by_tile(own, vertex.cycles, tiles), by_tile(own, 1, tiles)
        time = Cost(compute=vertex.slowest, flops=vertex.flops)
        code = (vertex.code + KERNEL_CODE_BYTES) * (rows > 0) + vertex.state * rows
        return _tile_cost(time, busy, vertex.scratch * (rows > 0), code)._replace(vertex=vertex)
    result = query.results[0]
    row_bytes = nbytes_of(result) / len(own)
    if kind is put.kind:
        return _exchange(_evenly(nbytes_of(result), tiles), by_tile(own, row_bytes, tiles), tiles)
    if kind is not exchange_sum.kind:
        return _rows_moved(
            np.asarray(given["sources"]), given["source_tiles"], np.asarray(own), row_bytes, tiles
        )
    targets = np.asarray(own)[list(given["targets"])]
    moved = _rows_moved(
        np.arange(len(targets)), given["source_tiles"], targets, row_bytes, tiles, copies=False
    )
    adding = by_tile(targets, rate_for(result.dtype, ADD) * row_bytes / result.dtype.itemsize, tiles)
    return moved.then(_local(adding, by_tile(targets[targets != given["source_tiles"]], row_bytes, tiles)))


def _distinct_bytes(view: View) -> int:
    sizes = (size for size, stride in zip(view.shape, view.strides, strict=True) if stride or not size)
    return math.prod(sizes) * view.dtype.itemsize


class TiledCosts:
    """Prices the instructions of a program that has chosen some tensors' tiles."""

    def __init__(self, mapping: TileMapping, tiles: Tiles, trips: Trips, price: Price) -> None:
        self.mapping, self._tiles, self._trips, self._price = mapping, tiles, trips, price

    def held(self, view: View) -> Array:
        """The bytes of a view on each tile. A part of a buffer is taken to be even over the rows that it spans."""
        nbytes, rows = _distinct_bytes(view), self.mapping.get(view.buffer)
        if rows is None or not nbytes:
            return _evenly(nbytes, self._tiles)
        low, high = view.extent()
        spanned = rows[low * len(rows) // view.buffer.size : (high - 1) * len(rows) // view.buffer.size + 1]
        return by_tile(np.asarray(spanned), nbytes / len(spanned), self._tiles)

    def _moved(self, view: View, rows: Indices) -> TileCost:
        """Between where a view is, and a row on each of some tiles."""
        own, row_bytes = self.mapping.of(view), view.nbytes / len(rows)
        if own is not None and len(own) == len(rows):
            return _rows_moved(np.arange(len(rows)), own, np.asarray(rows), row_bytes, self._tiles)
        return _exchange(self.held(view), by_tile(rows, row_bytes, self._tiles), self._tiles)

    def of_tile_op(self, instruction: Instruction) -> TileCost:
        """What an op of `popxl.tiles` costs, with the moves and the room for any operand that lies elsewhere."""
        if instruction.kind is put.kind:
            total = self._moved(instruction.operands[0], instruction.attributes["tiles"])
        else:
            total = price_on_tiles(query_of(instruction), self._tiles, self._trips, self._price)
        for view, mode, rows in required_tiles(instruction):
            if self.mapping.of(view) != rows:
                room = by_tile(rows, view.nbytes / len(rows), self._tiles)
                moved = self._moved(view, rows)._replace(scratch=room)
                total = moved.then(total) if mode == READ else total.then(moved)
        return total

    def of_other_op(self, instruction: Instruction, touched: tuple[View, ...]) -> tuple[int, Cost]:
        """How many tiles share an ordinary op's work, and the exchange that it needs beside its own cost.

        An elementwise op, a reduction or a transfer works where its data lies, if that all lies alike. Any other op
        works on all tiles.
        """
        tiles, kind = self._tiles, instruction.kind
        if not any(view.buffer in self.mapping for view in (*instruction.operands, *touched)):
            return tiles.number, Cost()
        is_transfer = links.activity_of(query_of(instruction)) is not None
        leaders = (
            list(instruction.operands) if is_transfer else varying_reads(instruction) or instruction.written
        )
        homes = {self.mapping.get(view.buffer) for view in leaders if view.size > 1 or not is_transfer}
        is_local = is_transfer or is_elementwise(kind) or kind.family is Family.REDUCTION
        number, elsewhere = (
            tiles.number,
            [view for view in instruction.operands if view.buffer in self.mapping],
        )
        if is_local and (is_transfer or len(homes) == 1) and (home := next(filter(None, homes), None)):
            held = max((self.held(v) for v in leaders if self.mapping.get(v.buffer) == home), key=np.sum)
            number = max(round(held.sum() / held.max()), 1) if held.any() else 1
            results = [] if is_transfer or not is_elementwise(kind) else instruction.written
            stays = [
                view in leaders or all(self.mapping.of(v) == home for v in (view, *leaders))
                for view in results
            ]
            elsewhere = results if touched and not all(stays) else []
            busiest = sum(max(view.nbytes / number, self._busiest(view)) for view in elsewhere)
        else:
            busiest = sum(map(self._busiest, elsewhere))
        nbytes = sum(map(_distinct_bytes, elsewhere))
        return number, tiles.exchange(busiest, nbytes) if busiest > tiles.share(nbytes) else Cost()

    def _busiest(self, view: View) -> float:
        return float(self.held(view).max())
