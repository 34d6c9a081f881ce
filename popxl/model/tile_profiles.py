"""What the tiles of a program that uses `popxl.tiles` do over a run, one by one."""

from __future__ import annotations

import numpy as np

from popxl._ir import Placement
from popxl.model.clocks import Timing
from popxl.model.memory import Memory
from popxl.model.results import ComputeSet, Finding

# A compute set gets a note if its slowest tile takes so many times the mean, and it is so much of the run.
_UNEVEN, _WORTH_SAYING = 1.5, 0.05


def _on_all_tiles(values: np.ndarray, io_value: int, memory: Memory) -> tuple[int, ...]:
    return (*map(round, values.tolist()), *[io_value] * memory.layout.io_tiles)


def tile_bytes(memory: Memory, ipu: int) -> tuple[int, ...]:
    """The most that each tile holds."""
    if not memory.layout.tiled:
        return ()
    io = Placement(ipu, "io")
    on_io = memory.peak(io).tile_bytes if io in memory.always_live else 0
    return _on_all_tiles(memory.peak_by_tile(Placement(ipu)), on_io, memory)


def tile_cycles(timing: Timing, memory: Memory, ipu: int) -> tuple[int, ...]:
    """How long each tile computes and exchanges. An ordinary op keeps all of its tile set busy."""
    if not timing.layout.tiled:
        return ()
    compute = Placement(ipu)
    busy, on_io = np.zeros(timing.layout.tiles(compute).number), 0.0
    for function, body in timing.layout.functions.items():
        runs = float(timing.runs[function])
        for priced in body:
            cycles = priced.cost.compute + priced.cost.exchange
            if compute in priced.places:
                busy += runs * (priced.by_tile.busy if priced.by_tile else cycles)
            elif Placement(ipu, "io") in priced.places:
                on_io += runs * cycles
    return _on_all_tiles(busy, round(on_io), memory)


def compute_sets(timing: Timing) -> tuple[ComputeSet, ...]:
    """Each map, the costliest first."""
    found = []
    for function, body in timing.layout.functions.items() if timing.layout.tiled else ():
        for instruction, places, *_, on_tiles in body:
            if on_tiles and on_tiles.vertex:
                rows, vertex = np.asarray(instruction.attributes["tiles"]), on_tiles.vertex
                used, cycles = np.unique(rows), np.bincount(rows, vertex.cycles)
                found.append(
                    ComputeSet(
                        name=instruction.attributes["kernel"].body.id,
                        source=str(instruction.origin.source),
                        ipu=places[0].ipu,
                        tiles=len(used),
                        executions=timing.runs[function],
                        cycles=round(vertex.slowest),
                        slowest_tile=int(cycles.argmax()),
                        mean_cycles=round(cycles[used].mean()),
                        basis=vertex.basis,
                    )
                )
    return tuple(sorted(found, key=lambda each: -each.cycles * each.executions))


def imbalances(found: tuple[ComputeSet, ...], run_cycles: int) -> list[Finding]:
    """A note for each compute set whose tiles mostly wait."""
    return [
        Finding(
            "program",
            "note",
            f"The tiles.map at {each.source} is imbalanced: tile {each.slowest_tile} works the most. The slowest "
            f"takes {each.cycles:,} cycles, {each.imbalance:.1f} times the mean of its {each.tiles:,} tiles, "
            "and all wait for it. Deal the work out more evenly, as by giving each tile parts that lie far apart.",
            each.ipu,
            each.source,
        )
        for each in found
        if each.imbalance >= _UNEVEN and each.cycles * each.executions >= _WORTH_SAYING * run_cycles
    ]
