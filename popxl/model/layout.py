"""Puts a Program on a chip: where and at what cost each instruction runs."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Hashable
from typing import NamedTuple

from popxl import dtypes
from popxl._ir import Ir, OpKind, Placement, View
from popxl.compiler.kernels import put_as_copy
from popxl.compiler.legalise import Legaliser, query_of, signature_of
from popxl.compiler.options import CompilationOptions
from popxl.compiler.passes import is_same_body, simplify
from popxl.compiler.placement import BufferPlacement
from popxl.compiler.program import Function, Instruction, Program, rewrite_functions
from popxl.compiler.target import OpQuery
from popxl.compiler.tile_mapping import TileMapping
from popxl.dtype_sets import FLOAT8
from popxl.hardware.chips import Chip
from popxl.hardware.costs import CODELET_BYTES, KERNEL_CODE_BYTES, Cost, Tiles
from popxl.hardware.products import PRODUCTS, product_cost
from popxl.model import fusion, links
from popxl.model.backend import IpuCosts, costs_under, price
from popxl.model.elementwise import absorbed, as_copy, as_scalar
from popxl.model.tile_costs import TileCost, TiledCosts
from popxl.model.transposes import Orientations
from popxl.model.trips import Trips
from popxl.ops.tiles import put, tile_map

Codelet = tuple[Placement, OpKind, dtypes.dtype]


class Priced(NamedTuple):
    """An instruction on the tiles that take part: for a copy between places, the source and the destination.

    `touched` has the views that are in memory while it runs, with its result last. Only fusion changes them.
    """

    instruction: Instruction
    places: tuple[Placement, ...]
    cost: Cost
    transfer: links.Transfer | None
    operand_places: tuple[Placement, ...]
    touched: tuple[View, ...]
    by_tile: TileCost | None = None  # of an op of `popxl.tiles`


class Layout:
    """A Program with only ops that the chip has a price for, each function priced once.

    Attributes:
        placement: Where each buffer is.
        functions: The priced instructions of each function.
        code: The bytes of each function's code on each set of tiles.
        codelets: The bytes of the kernels that each function launches, which it may share with others.
        places: The sets of tiles that are used.
        notes: The Ir's.
        tiled: If the program uses `popxl.tiles`, where those tensors lie and what that costs.
        trips: Gives the count of each while loop.
    """

    def __init__(self, program: Program, ir: Ir, chip: Chip, trips: Trips | None = None) -> None:
        self.trips = trips or Trips()
        costs = costs_under(program.options, chip)
        self.chip, self.io_tiles = chip, chip.tiles - costs.tiles.number
        self._tiles = {"compute": costs.tiles, "io": costs.tiles._replace(number=self.io_tiles)}
        self.program = _expanded(program, ir, costs)
        self.ir, self.notes = ir, tuple(ir.notes)
        self._prices: dict[Hashable, tuple[Cost, links.Transfer | None]] = {}
        self.placement = BufferPlacement(self.program)
        self.tiled = None
        if mapping := TileMapping(self.program, self.placement):
            self.tiled = TiledCosts(mapping, costs.tiles, self.trips, price)
            self.program = _without_idle_puts(self.program, mapping)
        self._orientations = Orientations(self.program)
        self.functions = {function: self._priced_body(function) for function in self.program.functions}
        self.codelets = {function: self._codelets(body) for function, body in self.functions.items()}
        self.code = {function: Counter[Placement]() for function in self.functions}
        used = set(self.placement.values())
        for function, body in self.functions.items():
            for priced in body:
                for place in priced.places:
                    self.code[function][place] += priced.cost.code
                used.update(priced.places, priced.operand_places)
        self.places = tuple(sorted(used | {Placement(place.ipu) for place in used}))

    def tiles(self, *places: Placement) -> Tiles:
        """The tiles at a place, or at the smallest of several."""
        return min((self._tiles[place.tile_set] for place in places), key=lambda tiles: tiles.number)

    def _priced_body(self, function: Function) -> list[Priced]:
        fused = fusion.kernels(function.body)
        return [self._priced(i, fused.get(position, i.operands)) for position, i in enumerate(function.body)]

    def _priced(self, instruction: Instruction, touched: tuple[View, ...]) -> Priced:
        operand_places = self.placement.operand_places(instruction)
        if instruction.callees:
            return Priced(instruction, (), Cost(), None, operand_places, touched)
        places = tuple(dict.fromkeys(operand_places)) or (self.placement.actual(instruction.placement),)
        tiles, moving = self.tiles(*places), None
        if self.tiled and instruction.kind.on_tiles:
            by_tile = self.tiled.of_tile_op(instruction)
            return Priced(instruction, places, by_tile.cost, None, operand_places, touched, by_tile)
        if self.tiled and places[0].tile_set == "compute":
            number, moving = self.tiled.of_other_op(instruction, touched)
            tiles = tiles._replace(number=min(number, tiles.number))
        form = instruction
        if instruction.kind.elementwise:
            form = instruction.with_operands(map(as_scalar, instruction.operands))
        how = bool(instruction.operands) and not touched, self._orientations.transposed(instruction)
        if (found := self._prices.get(key := (signature_of(form), places, how, tiles.number))) is None:
            found = cost, transfer = self._price(query_of(form), tiles, *how)
            self._prices[key] = (
                (_outlined(cost, tiles), transfer) if self.program.options.enableOutlining else found
            )
        cost, transfer = found
        return Priced(
            instruction, places, moving + cost if moving else cost, transfer, operand_places, touched
        )

    def _price(
        self, query: OpQuery, tiles: Tiles, is_absorbed: bool, transposed: tuple[int, ...]
    ) -> tuple[Cost, links.Transfer | None]:
        if activity := links.activity_of(query):
            transfer = links.transfer(query, activity, tiles, self.program.ipus)
            return Cost(code=tiles.move(links.payload(query)).code), transfer
        if is_absorbed:
            return absorbed(query, tiles), None
        if transposed and query.definition in PRODUCTS:
            return product_cost(query, tiles, transposed), None
        return price(query, tiles) or as_copy(
            query, tiles
        ), None  # a primitive without a rule must not stop a Session

    def _codelets(self, body: list[Priced]) -> Counter[Codelet]:
        """There is one for each kind of op and type, on the tiles of its widest launch."""
        found = Counter[Codelet]()
        for instruction, places, cost, transfer, _, touched, by_tile in body:
            if cost.code and touched and not (transfer or by_tile):
                tiles = min(cost.code // KERNEL_CODE_BYTES, self.tiles(places[0]).number)
                key = places[0], instruction.kind, touched[-1].dtype
                found[key] = max(found[key], CODELET_BYTES * tiles)
        return found


def _outlined(cost: Cost, tiles: Tiles) -> Cost:
    """The cost of an op that calls the code of an earlier one like it, and so needs only one launch's own."""
    return dataclasses.replace(cost, code=min(cost.code, KERNEL_CODE_BYTES * tiles.number))


def _without_idle_puts(program: Program, mapping: TileMapping) -> Program:
    """A put of what is on its tiles already is a plain copy, which mostly vanishes."""

    def is_idle(i: Instruction) -> bool:
        is_put = i.kind is put.kind
        return (
            is_put
            and mapping.of(i.operands[0]) == i.attributes["tiles"]
            and mapping.are_together(*i.operands)
        )

    def rewrite(body: list[Instruction]) -> list[Instruction]:
        if not any(map(is_idle, body)):
            return body
        return simplify([put_as_copy(i) if is_idle(i) else i for i in body], CompilationOptions())

    return dataclasses.replace(program, main=rewrite_functions(program.main, rewrite))


def dtypes_of(program: Program) -> set[dtypes.dtype]:
    """The types that a program's instructions touch."""
    instructions = [instruction for function in program.functions for instruction in function.body]
    kernels = (i.attributes["kernel"] for i in instructions if i.kind is tile_map.kind)
    return {v.buffer.dtype for i in instructions for v in i.operands}.union(*(k.used_dtypes for k in kernels))


def _expanded(program: Program, ir: Ir, costs: IpuCosts) -> Program:
    options = CompilationOptions(backend=costs)
    legaliser = Legaliser(ir, options)

    def expand(body: list[Instruction]) -> list[Instruction]:
        expanded = legaliser.decompose(body)
        return body if is_same_body(expanded, body) else simplify(expanded, options)

    main = rewrite_functions(program.main, expand)
    if not FLOAT8.isdisjoint(dtypes_of(program)):
        legaliser.verify(main)
    return dataclasses.replace(program, main=main)
