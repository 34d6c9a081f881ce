"""What work on one set of tiles costs, and the basic steps that all kernels are made of."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

from popxl import dtypes
from popxl.hardware.chips import Chip

WORKERS = 6
GRAIN_BYTES = 8
LEAST_TILE_BYTES = 128  # a small tensor occupies few tiles

# Code on each tile that takes part, sized by a published compile of BERT-Large.
KERNEL_CODE_BYTES = 40  # each launch: its control code and the state of its vertices
EXCHANGE_CODE_BYTES = 32  # each exchange
CODELET_BYTES = 600  # a kernel's own instructions, which all its launches share


@dataclass(frozen=True)
class Cost:
    """Cycles on the busiest tile, and memory beside the operands and results."""

    compute: float = 0
    exchange: float = 0
    sync: float = 0
    flops: int = 0
    tile_scratch: int = 0  # on the fullest tile
    scratch: int = 0  # over all tiles
    code: int = 0  # over all tiles

    @property
    def cycles(self) -> float:
        """The whole duration."""
        return self.compute + self.exchange + self.sync

    def __add__(self, later: Cost) -> Cost:
        """One after the other, so that they share their scratch memory."""
        return Cost(
            self.compute + later.compute,
            self.exchange + later.exchange,
            self.sync + later.sync,
            self.flops + later.flops,
            max(self.tile_scratch, later.tile_scratch),
            max(self.scratch, later.scratch),
            self.code + later.code,
        )


class PlanOptions(NamedTuple):
    """The partials type and the memory proportion of the products that name none."""

    partials: dtypes.dtype = dtypes.float32
    proportion: float | None = None


class Tiles(NamedTuple):
    """Some tiles of a chip, with the planner's options for matmuls and for convolutions."""

    chip: Chip
    number: int
    matmul: PlanOptions = PlanOptions()
    conv: PlanOptions = PlanOptions()

    def used_by(self, nbytes: int) -> int:
        """How many tiles a tensor of this size is spread over."""
        return max(1, min(self.number, nbytes // LEAST_TILE_BYTES))

    def share(self, nbytes: int) -> int:
        """The bytes of an evenly spread tensor on the fullest tile."""
        return -(-nbytes // (self.used_by(nbytes) * GRAIN_BYTES)) * GRAIN_BYTES

    def footprint(self, nbytes: int) -> int:
        """What a tensor adds to the fullest tile. Small ones start on different tiles, and so even out."""
        return self.share(nbytes) if nbytes >= self.number * LEAST_TILE_BYTES else -(-nbytes // self.number)

    def elements(self, count: int, dtype: dtypes.dtype) -> int:
        """The elements of an evenly spread tensor on the fullest tile."""
        return min(count, math.ceil(self.share(count * dtype.itemsize) / dtype.itemsize))

    def kernel(self, cycles: float, nbytes: int) -> Cost:
        """A kernel on the tiles that hold a tensor of this size."""
        return Cost(compute=cycles, code=KERNEL_CODE_BYTES * self.used_by(nbytes))

    def exchange(self, tile_bytes: float, nbytes: int) -> Cost:
        """An exchange in which the busiest of a tensor's tiles receives `tile_bytes`."""
        return Cost(
            exchange=tile_bytes / self.chip.exchange_bytes_per_cycle,
            sync=self.chip.sync_cycles,
            code=EXCHANGE_CODE_BYTES * self.used_by(nbytes),
        )

    def move(self, nbytes: int) -> Cost:
        """Sending a whole tensor to other tiles."""
        return self.exchange(self.share(nbytes), nbytes)

    def holding(self, nbytes: int) -> Cost:
        """Scratch memory for an evenly spread tensor."""
        return Cost(tile_scratch=self.share(nbytes), scratch=nbytes)
