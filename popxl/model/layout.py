"""Puts a Program on a chip: where and at what cost each instruction runs."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Hashable
from typing import NamedTuple

from popxl import dtypes
from popxl._ir import Ir, Placement
from popxl.compiler.legalise import Legaliser, query_of, signature_of
from popxl.compiler.options import CompilationOptions
from popxl.compiler.passes import is_same_body, simplify
from popxl.compiler.placement import BufferPlacement
from popxl.compiler.program import Instruction, Program, rewrite_functions
from popxl.dtype_sets import FLOAT8
from popxl.hardware.chips import Chip
from popxl.hardware.costs import Cost, Tiles
from popxl.model import links
from popxl.model.backend import IpuCosts, costs_under, price
from popxl.model.elementwise import as_copy


class Priced(NamedTuple):
    """An instruction on the tiles that take part: for a copy between places, the source and the destination."""

    instruction: Instruction
    places: tuple[Placement, ...]
    cost: Cost
    transfer: links.Transfer | None
    operand_places: tuple[Placement, ...]


class Layout:
    """A Program with only ops that the chip has a price for, each function priced once.

    Attributes:
        placement: Where each buffer is.
        functions: The priced instructions of each function.
        code: The bytes of each function's code on each set of tiles.
        places: The sets of tiles that are used.
        notes: The Ir's.
    """

    def __init__(self, program: Program, ir: Ir, chip: Chip) -> None:
        costs = costs_under(program.options, chip)
        self.chip, self.io_tiles = chip, chip.tiles - costs.tiles.number
        self._tiles = {"compute": costs.tiles, "io": costs.tiles._replace(number=self.io_tiles)}
        self.program = _expanded(program, ir, costs)
        self.notes = tuple(ir.notes)
        self._prices: dict[Hashable, tuple[Cost, links.Transfer | None]] = {}
        self.placement = BufferPlacement(self.program)
        self.functions = {f: [self._priced(i) for i in f.body] for f in self.program.functions}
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

    def _priced(self, instruction: Instruction) -> Priced:
        operand_places = self.placement.operand_places(instruction)
        if instruction.callees:
            return Priced(instruction, (), Cost(), None, operand_places)
        places = tuple(dict.fromkeys(operand_places)) or (self.placement.actual(instruction.placement),)
        key = signature_of(instruction), places
        if key not in self._prices:
            query, tiles = query_of(instruction), self.tiles(*places)
            if activity := links.activity_of(query):
                transfer = links.transfer(query, activity, tiles, self.program.ipus)
                self._prices[key] = Cost(code=tiles.move(links.payload(query)).code), transfer
            else:  # a primitive without a rule of its own must not stop a Session
                self._prices[key] = price(query, tiles) or as_copy(query, tiles), None
        return Priced(instruction, places, *self._prices[key], operand_places)


def dtypes_of(program: Program) -> set[dtypes.dtype]:
    """The types that a program's instructions touch."""
    return {v.buffer.dtype for function in program.functions for i in function.body for v in i.operands}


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
