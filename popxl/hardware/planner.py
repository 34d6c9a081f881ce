"""Splits a matmul or a convolution over tiles, as PopLibs' planner does: the fastest plan within a memory bound."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from popxl import dtypes
from popxl.dtype_sets import FLOAT8
from popxl.hardware.costs import EXCHANGE_CODE_BYTES, KERNEL_CODE_BYTES, WORKERS, Cost, Tiles
from popxl.utils import Array

DEFAULT_PROPORTION = 0.6

KERNEL_LAUNCH_CYCLES = 100
_REDUCE_LAUNCH_CYCLES = 150
_SERIAL_STEP_CYCLES = 500  # slicing the operands and placing the result, beside moving their bytes
_CODE_BYTES = 3 * (KERNEL_CODE_BYTES + EXCHANGE_CODE_BYTES)  # per tile, to arrange, multiply and sum
_WORK_LIST_BYTES = 4096  # per tile of a convolution, fitted: the runs of positions for each tap and worker
_SERIAL_SPLITS = (2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 128, 256, 1024)


class Window(NamedTuple):
    """A convolution's kernel. The left operand is then an image, whose overlapping patches are sent once."""

    size: tuple[int, ...]
    stride: tuple[int, ...]
    positions_are_rows: bool = True  # or else they are what is summed over, as in a weight gradient


class Product(NamedTuple):
    """`groups` independent products of a rows x inner and an inner x columns matrix."""

    groups: int
    rows: int
    inner: int
    columns: int
    dtype: dtypes.dtype
    partials: dtypes.dtype
    window: Window | None = None


class Plan(NamedTuple):
    """What a product costs, and how much of the inner axis a tile adds up in one go."""

    cost: Cost
    share: int


class MatrixUnit(NamedTuple):
    """It holds a block of weights, and streams rows past it."""

    inner: int
    columns: int
    row_cycles: int
    block_cycles: int

    def cycles(self, rows: Array, inner: Array, columns: Array) -> Array:
        """One tile's product. The pipeline's first three rows are part of `block_cycles`."""
        blocks = np.ceil(inner / self.inner) * np.ceil(columns / self.columns)
        per_worker = self.block_cycles + self.row_cycles * np.maximum(np.ceil(rows / WORKERS) - 3, 0)
        cycles: Array = blocks * (WORKERS * per_worker + 25 + 4 * self.columns)
        return cycles


def matrix_unit(dtype: dtypes.dtype, partials: dtypes.dtype) -> MatrixUnit | None:
    """How the matrix unit works on these types, if it does."""
    if dtype in FLOAT8:
        return MatrixUnit(32, 16, 4, 31)
    if dtype.is_floating_point and dtype.itemsize == 2:
        return MatrixUnit(16, 16 if partials.itemsize == 2 else 8, 4, 31)
    return MatrixUnit(8, 16, 8, 46) if dtype is dtypes.float32 else None


class _Splits(NamedTuple):
    """Candidate plans: what each tile gets of every axis, and into how many parts that cuts them."""

    groups: Array
    rows: Array
    inner: Array
    columns: Array
    inner_parts: Array
    column_parts: Array
    tiles: Array


class _Plans(NamedTuple):
    """The cost of each candidate."""

    compute: Array
    exchange: Array
    sync: Array
    tile_scratch: Array
    reused: Array  # the part of the scratch whose room the result takes over
    tiles: Array
    inner: Array

    @property
    def cycles(self) -> Array:
        cycles: Array = self.compute + self.exchange + self.sync
        return cycles


def _joined(plans: Iterable[_Plans]) -> _Plans:
    return _Plans(*map(np.concatenate, zip(*plans, strict=True)))


@functools.lru_cache(maxsize=1024)
def _part_counts(size: int, grain: int, limit: int) -> Array:
    """The numbers of parts worth trying for an axis: the fewest that give each size of part."""
    grains = math.ceil(size / grain)
    shares = np.ceil(grains / np.arange(1, min(grains, limit) + 1))
    return np.unique(np.ceil(grains / shares))


def _splits(product: Product, unit: MatrixUnit | None, tiles: int) -> _Splits:
    """Every way to cut groups, inner and columns. The rows take the tiles that are left."""
    inner_grain, column_grain = (unit.inner, unit.columns) if unit else (4, 1)
    by_group = _part_counts(product.groups, 1, tiles)
    by_inner = _part_counts(product.inner, inner_grain, tiles)
    by_column = _part_counts(product.columns, column_grain, tiles)
    g, k, n = np.nonzero(by_group[:, None, None] * by_inner[:, None] * by_column <= tiles)
    group_parts, inner_parts, column_parts = by_group[g], by_inner[k], by_column[n]
    parts = group_parts * inner_parts * column_parts
    rows = np.ceil(product.rows / (tiles // parts))
    return _Splits(
        groups=np.ceil(product.groups / group_parts),
        rows=rows,
        inner=np.ceil(product.inner / inner_grain / inner_parts) * inner_grain,
        columns=np.ceil(product.columns / column_grain / column_parts) * column_grain,
        inner_parts=inner_parts,
        column_parts=column_parts,
        tiles=parts * np.ceil(product.rows / rows),
    )


def _distinct_fraction(product: Product, split: _Splits) -> Array | float:
    """How much of a tile's patches is distinct data.

    Its positions lie along the kernel's longest axis. Channels are innermost, so it gets a second tap of the
    kernel only once it has all of the first, and only taps on one tile share their inputs.
    """
    if (window := product.window) is None:
        return 1.0
    positions, share = (split.rows, split.inner) if window.positions_are_rows else (split.inner, split.rows)
    channels = (product.inner if window.positions_are_rows else product.rows) / math.prod(window.size)
    size, stride = max(zip(window.size, window.stride, strict=True))
    taps = np.clip(share / channels, 1, size)
    fraction: Array = ((positions - 1) * np.minimum(stride, taps) + taps) / (positions * taps)
    return fraction


def _kernel_cycles(product: Product, unit: MatrixUnit | None, split: _Splits) -> Array:
    if unit is not None:
        cycles = unit.cycles(split.rows, split.inner, split.columns)
    else:
        per_cycle = 8 / product.partials.itemsize if product.dtype.is_floating_point else 1 / 14
        cycles = split.rows * split.columns * (split.inner / per_cycle + 2)
    total: Array = KERNEL_LAUNCH_CYCLES + split.groups * cycles
    return total


def cycles_on_one_tile(product: Product) -> float:
    """A whole product on the faster kernel, with the right operand as the weights."""
    sizes = (product.groups, product.rows, product.inner, product.columns, 1, 1, 1)
    whole = _Splits(*map(np.array, sizes))
    units = matrix_unit(product.dtype, product.partials), None
    return min(float(_kernel_cycles(product, unit, whole)) for unit in units)


def _parallel_plans(product: Product, unit: MatrixUnit | None, tiles: Tiles) -> _Plans:
    """Send the operands, multiply, and sum the partial results if the inner axis is cut."""
    split, rate = _splits(product, unit, tiles.number), tiles.chip.exchange_bytes_per_cycle
    per_inner = split.groups * split.inner * product.dtype.itemsize
    left = per_inner * split.rows * _distinct_fraction(product, split)
    right = per_inner * split.columns
    partials = split.groups * split.rows * split.columns * product.partials.itemsize
    reduces = split.inner_parts > 1
    paired = np.where(split.column_parts % 2 == 0, 2, 1)  # neighbours that receive the same data share a bus
    summing = _REDUCE_LAUNCH_CYCLES + partials / split.inner_parts / 16 * (2 * split.inner_parts + 7)
    result = partials * product.dtype.itemsize / product.partials.itemsize
    return _Plans(
        compute=_kernel_cycles(product, unit, split) + reduces * summing,
        exchange=(left / paired + right + reduces * partials) / rate,
        sync=(1 + reduces) * tiles.chip.sync_cycles,
        tile_scratch=np.maximum(left + right + partials, reduces * 2 * partials),
        reused=np.where(reduces, 0, np.minimum(left + right, result)),
        tiles=split.tiles,
        inner=split.inner,
    )


def _serial_plans(product: Product, unit: MatrixUnit | None, tiles: Tiles, axis: str, steps: int) -> _Plans:
    """Work through one axis in steps, which needs less memory and repeats the overheads."""
    part = product._replace(**{axis: math.ceil(getattr(product, axis) / steps)})
    plans = _parallel_plans(part, unit, tiles)
    if steps == 1:
        return plans
    result = tiles.share(part.groups * part.rows * part.columns * part.partials.itemsize)
    weights = tiles.share(part.groups * part.inner * part.columns * part.dtype.itemsize)
    slicing = _SERIAL_STEP_CYCLES + (result + weights) / 8
    return _Plans(
        compute=steps * (plans.compute + slicing),
        exchange=steps * plans.exchange,
        sync=steps * plans.sync,
        tile_scratch=plans.tile_scratch + weights + (result if axis == "inner" else 0),
        reused=np.zeros_like(plans.reused),
        tiles=plans.tiles,
        inner=plans.inner,
    )


def _candidates(product: Product, tiles: Tiles, steps: int) -> _Plans:
    """The plans with this many serial steps, on either kernel and with either matrix as the weights."""
    swapped = product._replace(rows=product.columns, columns=product.rows)
    return _joined(
        _serial_plans(oriented, unit, tiles, axis, steps)
        for oriented in dict.fromkeys([product] if product.window else [product, swapped])
        for unit in dict.fromkeys([matrix_unit(product.dtype, product.partials), None])
        for axis in (("columns",) if steps == 1 else ("columns", "inner"))
    )


def _search(product: Product, tiles: Tiles, bound: float) -> _Plans:
    """Candidates with ever more serial steps, until the bound no longer holds the fastest one back."""
    found, best = [], math.inf
    for steps in (1, *_SERIAL_SPLITS):
        plans = _candidates(product, tiles, steps)
        found.append(plans)
        best = min(best, plans.cycles.min(where=plans.tile_scratch <= bound, initial=math.inf))
        if best <= plans.cycles.min() or steps >= max(product.rows, product.inner, product.columns):
            break
    return _joined(found)


@functools.lru_cache(maxsize=4096)
def plan(product: Product, tiles: Tiles, proportion: float) -> Plan:
    """The fastest plan whose scratch is within a proportion of each tile's memory.

    A bound that no plan meets is doubled until one does. Zero asks for the least memory.
    """
    multiply_adds = product.groups * product.rows * product.inner * product.columns
    if not multiply_adds:
        return Plan(Cost(), 0)
    bound = proportion * tiles.chip.tile_bytes
    plans = _search(product, tiles, bound)
    least = plans.tile_scratch.min()
    while bound < least:
        bound = 2 * bound if bound > 0 else least
    best = np.argmin(np.where(plans.tile_scratch <= bound, plans.cycles, np.inf))
    compute, exchange, sync, tile_scratch, reused, used, share = (float(column[best]) for column in plans)
    tile_scratch += (_WORK_LIST_BYTES if product.window else 0) - reused
    cost = Cost(
        compute,
        exchange,
        sync,
        flops=2 * multiply_adds,
        tile_scratch=math.ceil(tile_scratch),
        scratch=math.ceil(tile_scratch * used),
        code=round(_CODE_BYTES * used),
    )
    return Plan(cost, int(share))
