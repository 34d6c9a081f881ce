"""Puts a Program on a chip: where each buffer lives, and where and at what cost each instruction runs."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Hashable, Iterator
from typing import NamedTuple

from popxl import dtypes
from popxl._ir import Buffer, Ir, Placement
from popxl.compiler.legalise import Legaliser, query_of, signature_of
from popxl.compiler.options import CompilationOptions
from popxl.compiler.passes import is_same_body, simplify
from popxl.compiler.program import COPY, READ, Function, Instruction, Program, rewrite_functions
from popxl.compiler.target import OpQuery
from popxl.dtype_sets import FLOAT8
from popxl.model import links
from popxl.model.backend import IpuCosts, compute_tiles, price
from popxl.model.chips import Chip
from popxl.model.costs import Cost, Tiles
from popxl.model.elementwise import fused


class Priced(NamedTuple):
    """An instruction on the tiles that take part: for a copy between places, the source and the destination."""

    instruction: Instruction
    places: tuple[Placement, ...]
    cost: Cost
    transfer: links.Transfer | None
    expects: tuple[Placement | None, ...]  # where it needs each operand, if it matters


class PlacedFunction(NamedTuple):
    """A function on the chip. A parameter that is only copied has no home of its own."""

    body: list[Priced]
    homes: dict[Buffer, Placement]
    code: Counter[Placement]


class Layout:
    """A Program with only ops that the chip has a price for, each function placed and priced once."""

    def __init__(self, program: Program, ir: Ir, chip: Chip) -> None:
        compute = compute_tiles(program.options, chip)
        self.chip, self.io_tiles = chip, chip.tiles - compute.number
        self._tiles = {"compute": compute, "io": compute._replace(number=self.io_tiles)}
        costs = IpuCosts(chip, tiles=compute.number, matmul_partials=compute.matmul_partials)
        self.program = _expanded(program, ir, costs)
        self._prices: dict[Hashable, tuple[Cost, links.Transfer | None]] = {}
        self.functions: dict[Function, PlacedFunction] = {}
        for function in self.program.functions:
            self.functions[function] = self._place(function)
        used = {place for placed in self.functions.values() for p in placed.body for place in p.places}
        used.update(*(placed.homes.values() for placed in self.functions.values()))
        self.places = tuple(sorted(used | {Placement(place.ipu) for place in used}))

    def tiles(self, *places: Placement) -> Tiles:
        """The tiles at a place, or at the smallest of several."""
        if len(places) == 1:
            return self._tiles[places[0].tile_set]
        return min((self._tiles[place.tile_set] for place in places), key=lambda tiles: tiles.number)

    def _actual(self, place: Placement) -> Placement:
        """With no IO tiles set aside, the compute tiles do their work."""
        return place if self.io_tiles or place.tile_set == "compute" else Placement(place.ipu)

    def _expectations(self, instruction: Instruction) -> tuple[Placement | None, ...]:
        attributes, count = instruction.attributes, len(instruction.operands)
        if instruction.callees:
            inner = [self.functions[f].homes.get(p) for f in instruction.callees for p in f.parameters]
            return (*[None] * (count - len(inner)), *inner)
        if instruction.kind is COPY or instruction.kind.name == "init":
            return (None,) * count  # these happen wherever the data is wanted
        if instruction.kind.name in ("ipu_copy", "io_tile_copy"):
            return self._actual(attributes["source"]), self._actual(attributes["destination"])
        if instruction.kind.name.startswith("all_reduce"):
            return tuple(self._actual(instruction.placement._replace(ipu=i)) for i in attributes["ipus"]) * 2
        return (self._actual(instruction.placement),) * count

    def _place(self, function: Function) -> PlacedFunction:
        expectations = [self._expectations(instruction) for instruction in function.body]
        homes = _homes(function, expectations)
        for instruction in function.body:
            for view in instruction.operands:
                if view.buffer not in homes and view.buffer.role in ("temporary", "variable"):
                    homes[view.buffer] = self._actual(instruction.placement)
        body, code = [], Counter[Placement]()
        for instruction, expects in zip(function.body, expectations, strict=True):
            if instruction.callees:
                body.append(Priced(instruction, (), Cost(), None, expects))
                continue
            if not expects or expects[0] is None:
                known = [homes[v.buffer] for v in reversed(instruction.operands) if v.buffer in homes]
                places: tuple[Placement, ...] = (known[0] if known else self._actual(instruction.placement),)
                expects = places * len(expects)
            else:
                places = tuple({place: None for place in expects if place})
            priced = Priced(instruction, places, *self._price(instruction, places), expects)
            for place in places:
                code[place] += priced.cost.code
            body.append(priced)
        return PlacedFunction(body, homes, code)

    def _price(
        self, instruction: Instruction, places: tuple[Placement, ...]
    ) -> tuple[Cost, links.Transfer | None]:
        key = signature_of(instruction), places
        if key not in self._prices:
            query, tiles = query_of(instruction), self.tiles(*places)
            if activity := links.activity_of(query):
                transfer = links.transfer(query, activity, tiles, self.program.ipus)
                self._prices[key] = Cost(code=tiles.move(links.payload(query)).code), transfer
            else:
                # A primitive without a rule of its own must not stop a Session: it counts as a copy.
                cost = price(query, tiles) or fused(
                    [OpQuery("copy", {}, query.operands, query.results)], tiles
                )
                self._prices[key] = cost, None
        return self._prices[key]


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


def _homes(function: Function, expectations: list[tuple[Placement | None, ...]]) -> dict[Buffer, Placement]:
    """A buffer lives where it is first written or else first needed. Failing both, with what it is copied with."""
    homes: dict[Buffer, Placement] = {}
    read_at: dict[Buffer, Placement] = {}
    for instruction, expects in zip(function.body, expectations, strict=True):
        for view, mode, place in zip(instruction.operands, instruction.modes, expects, strict=True):
            if place and view.buffer.role != "constant":
                (read_at if mode == READ else homes).setdefault(view.buffer, place)
    homes = read_at | homes
    pairs = list(_copied_pairs(function, expectations))
    for first, second in (*pairs, *reversed(pairs)):
        if (first in homes) != (second in homes):
            homes[first] = homes[second] = homes.get(first) or homes[second]
    return homes


def _copied_pairs(
    function: Function, expectations: list[tuple[Placement | None, ...]]
) -> Iterator[tuple[Buffer, Buffer]]:
    """The two ends of each copy, and of each call that only passes one argument on to one result."""
    for instruction, expects in zip(function.body, expectations, strict=True):
        if instruction.kind is COPY or instruction.callees:
            free = [v.buffer for v, place in zip(instruction.operands, expects, strict=True) if place is None]
            if len(free) == 2 and all(buffer.role != "constant" for buffer in free):
                yield free[0], free[1]
