"""What the kernel of a map costs on one tile, for each of its rows."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from popxl._ir import Buffer, View
from popxl.compiler.kernel_counts import SLOWEST, site_key
from popxl.compiler.kernels import instructions_under
from popxl.compiler.legalise import query_of
from popxl.compiler.program import Function, Instruction, functions_under
from popxl.compiler.target import OpQuery
from popxl.hardware.costs import CODELET_BYTES, WORKERS, Cost, Tiles
from popxl.hardware.planner import cycles_on_one_tile
from popxl.hardware.products import PRODUCTS
from popxl.model import elementwise, fusion
from popxl.model.elementwise import LAUNCH_CYCLES, absorbed, as_copy, as_scalar, is_elementwise
from popxl.model.results import TripBasis
from popxl.model.trips import Trips
from popxl.ops.indexing import take_or_zero
from popxl.ops.tiles import Kernel
from popxl.utils import Array

LEAST_VERTEX_CYCLES = 120  # starting a vertex that does next to nothing
_LOOKUP_INSTRUCTIONS = 4  # to read or write one element at a run-time index
_JUMP_CYCLES = 2 * WORKERS  # to test and to jump
_STATE_BYTES, _POINTER_BYTES = 16, 4  # of each vertex, and for each of its operands
_SCALAR_CODE_BYTES, _LOOP_CODE_BYTES = 16, 160  # of an op on one element, and of one on more

Price = Callable[[OpQuery, Tiles], Cost | None]


class Vertex(NamedTuple):
    """A kernel's cost.

    Attributes:
        cycles: For each row, in one execution on average.
        slowest: The cycles of each execution's slowest tile, on average.
        flops: Of all rows.
        scratch: The most that its temporaries take at once.
        code: Its instructions and constants, which a tile holds once.
        state: What each row adds to that.
        basis: Where the counts of its loops and branches come from, or None if data decides none.
    """

    cycles: Array
    slowest: float
    flops: int
    scratch: int
    code: int
    state: int
    basis: TripBasis | None


def _is_scalar(instruction: Instruction) -> bool:
    return all(view.size <= 1 for view in instruction.operands)


def _moves_one_element(instruction: Instruction) -> bool:
    kind, operands = instruction.kind, instruction.operands
    if kind.bounds is None and kind is not take_or_zero.kind:
        return False
    return all(view.size <= 1 for view in operands[1:]) and bool(kind.writes or instruction.results)


def _op_cycles(instruction: Instruction, is_fused: bool, tile: Tiles, price: Price) -> tuple[float, int]:
    """The cycles and flops of one op.

    A lone worker has every sixth cycle, so it gets only the work that is not worth starting all six for.
    """
    kind = instruction.kind
    query = query_of(
        instruction.with_operands(map(as_scalar, instruction.operands)) if kind.elementwise else instruction
    )
    if kind in PRODUCTS:
        product = PRODUCTS[kind](query, tile)
        return cycles_on_one_tile(
            product
        ), 2 * product.groups * product.rows * product.inner * product.columns
    if is_elementwise(kind) and _is_scalar(instruction):
        return WORKERS * elementwise.scalar_instructions(query), 0
    if _moves_one_element(instruction):
        return WORKERS * _LOOKUP_INSTRUCTIONS, 0
    if is_fused:
        return absorbed(query, tile).compute, 0
    return (price(query, tile) or as_copy(query, tile)).compute, 0


def _on_best_workers(cycles: float) -> float:
    """The cycles of work for six workers, which include their launch, if one worker may do it instead."""
    return min(cycles, WORKERS * max(cycles - LAUNCH_CYCLES, 1)) if cycles >= LAUNCH_CYCLES else cycles


def _own_work(function: Function, tile: Tiles, price: Price) -> tuple[float, int]:
    """The cycles and flops of a function, without its callees."""
    fused, total, flops = fusion.kernels(function.body), 0.0, 0
    waiting: dict[Buffer, float] = {}  # the cycles of each value that its reader's loop computes
    for position, instruction in enumerate(function.body):
        if instruction.callees:
            continue
        is_fused = fused.get(position) == () and not _is_scalar(instruction)
        cycles, more = _op_cycles(instruction, is_fused, tile, price)
        cycles += sum(waiting.pop(view.buffer, 0) for view in instruction.operands)
        if is_fused:
            waiting[instruction.operands[-1].buffer] = cycles
        else:
            is_loop = not (instruction.kind in PRODUCTS or _is_scalar(instruction))
            total, flops = total + (_on_best_workers(cycles) if is_loop else cycles), flops + more
    return total, flops


def _scratch(function: Function, of_callees: dict[Function, int]) -> int:
    fused, lives = fusion.kernels(function.body), dict[Buffer, list[int]]()
    for position, instruction in enumerate(function.body):
        touched: tuple[View, ...] = fused.get(position, instruction.operands)
        for buffer in (view.buffer for view in touched if view.buffer.role == "temporary"):
            lives.setdefault(buffer, [position, position])[1] = position
    changes = [0] * (len(function.body) + 1)
    for buffer, (first, last) in lives.items():
        changes[first] += buffer.nbytes
        changes[last + 1] -= buffer.nbytes
    levels = zip(itertools.accumulate(changes), function.body, strict=False)
    return max(
        (held + max(map(of_callees.__getitem__, i.callees), default=0) for held, i in levels), default=0
    )


def _code(instructions: list[Instruction]) -> int:
    constants = {view.buffer for i in instructions for view in i.operands if view.buffer.role == "constant"}
    sizes = (_SCALAR_CODE_BYTES if i.callees or _is_scalar(i) else _LOOP_CODE_BYTES for i in instructions)
    products = {instruction.kind for instruction in instructions}.intersection(PRODUCTS)
    return sum(sizes) + CODELET_BYTES * len(products) + sum(buffer.nbytes for buffer in constants)


def weights_of(entry: Function, kernel: Kernel, tiles: Tiles, price: Price) -> tuple[float, ...]:
    """The cycles that each count of each site adds to a row, and last those that it takes if all are zero."""
    weights, fixed = np.zeros((len(kernel.counted), 2)), dict[Function, float]()
    for function in functions_under(entry):
        fixed[function], _ = _own_work(function, tiles._replace(number=1), price)
        for site in (instruction for instruction in function.body if instruction.callees):
            first, last = fixed[site.callees[0]], fixed[site.callees[-1]]
            if not site.has_condition:
                fixed[function] += (first + _JUMP_CYCLES * (site.most_trips > 1)) * site.most_trips
            elif (index := kernel.counted.get(site_key(site))) is not None:
                is_loop = site.kind.unbounded
                weights[index] = (0, first + _JUMP_CYCLES) if is_loop else (last + _JUMP_CYCLES, first - last)
    return (*weights.ravel().tolist(), fixed[entry])


class _Counts:
    """How often each site of a kernel runs its callees: a number, or an array by sample and row.

    The samples are the replicas. If a run found each execution's slowest tile, they come again, with only its counts.

    Attributes:
        times_slowest: In that case, how often each row's tile was the slowest, by replica.
    """

    def __init__(self, kernel: Kernel, trips: Trips) -> None:
        self._sites, self._trips, self._measured = kernel.counted, trips, trips.measured.get(kernel)
        self.bases: set[TripBasis] = set()
        self.times_slowest: Array | None = None
        if self._measured is not None and (slowest := trips.measured.get((kernel, SLOWEST))) is not None:
            self.times_slowest = slowest[..., -1]
            self._measured = np.concatenate([self._measured, slowest[..., :-1].reshape(self._measured.shape)])

    def _pairs(self, site: Instruction) -> Array | None:
        index = self._sites.get(site_key(site))
        return None if self._measured is None or index is None else self._measured[:, :, index]

    def trips(self, loop: Instruction) -> Array | float:
        """The mean trips of a while loop."""
        name, pairs = loop.attributes["loop"], self._pairs(loop)
        if pairs is None or self._trips.is_given(name):
            is_measured = name in self._trips.measured
            self.bases.add("argument" if self._trips.is_given(name) else "run" if is_measured else "default")
            return float(self._trips.assume(name))
        self.bases.add("run")
        shown = pairs.reshape(-1, 2) if self.times_slowest is None else pairs[len(pairs) // 2 :].sum(axis=1)
        entries, trips = max(shown.tolist(), key=lambda pair: pair[1])
        self._trips.assume(name, (entries, trips))
        return np.asarray(pairs[..., 1] / np.maximum(pairs[..., 0], 1))

    def taken(self, conditional: Instruction) -> Array | None:
        """How much of the time a condition was true, if a run has counted that."""
        pairs = self._pairs(conditional)
        self.bases.add("default" if pairs is None else "run")
        return None if pairs is None else np.asarray(pairs[..., 1] / np.maximum(pairs[..., 0], 1))


def _slowest(cycles: Array, where: Array, times_slowest: Array | None) -> Array:
    """For each replica, the mean time of an execution, from the cycles by sample and row."""
    if times_slowest is None:
        return np.array([np.bincount(where, sample).max() for sample in cycles])
    means, when_slowest = np.split(np.broadcast_to(cycles, (2 * len(times_slowest), len(where))), 2)
    executions = (times_slowest / np.bincount(where)[where]).sum(axis=1)
    found = (times_slowest * when_slowest).sum(axis=1) / np.maximum(executions, 1)
    return np.asarray(
        np.maximum(found, _slowest(means, where, None))
    )  # an argument's trips may make another slower


def vertex_of(compute_set: OpQuery, tiles: Tiles, trips: Trips, price: Price) -> Vertex:
    """What a compute set's kernel costs. With a run's counts, it is that of the slowest replica."""
    entry, where = compute_set.attributes["function"], np.asarray(compute_set.attributes["tiles"])
    tile, counts = tiles._replace(number=1), _Counts(compute_set.attributes["kernel"], trips)
    jump = np.array([_JUMP_CYCLES, 0]).reshape(2, 1, 1)
    work: dict[Function, Array] = {}  # cycles and flops, by sample and row
    scratch: dict[Function, int] = {}
    for function in functions_under(entry):
        total = np.array(_own_work(function, tile, price)).reshape(2, 1, 1)
        for site in (instruction for instruction in function.body if instruction.callees):
            first, last = work[site.callees[0]], work[site.callees[-1]]
            if len(site.callees) > 1:
                taken = counts.taken(site)
                total = (
                    total
                    + jump
                    + (np.maximum(first, last) if taken is None else last + taken * (first - last))
                )
            elif site.kind.unbounded or site.most_trips > 1:
                total = total + (first + jump) * (
                    counts.trips(site) if site.kind.unbounded else float(site.most_trips)
                )
            else:
                total = total + first
        work[function], scratch[function] = total, _scratch(function, scratch)
    cycles, flops = np.broadcast_to(work[entry], (*work[entry].shape[:2], len(where)))
    cycles = np.maximum(cycles, LEAST_VERTEX_CYCLES)
    slowest = _slowest(cycles, where, counts.times_slowest)
    replica = min(int(slowest.argmax()), len(cycles) - 1)
    weakest: list[TripBasis] = ["default", "argument", "run"]
    return Vertex(
        cycles[replica],
        float(slowest.max()),
        round(flops[replica].sum()),
        scratch[entry],
        _code(instructions_under(entry)),
        _STATE_BYTES + _POINTER_BYTES * len(entry.parameters),
        next((basis for basis in weakest if basis in counts.bases), None),
    )
