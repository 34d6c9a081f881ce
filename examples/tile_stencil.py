"""Heat spreads over a plate that is cut into a block for each of the 1,472 tiles.

At each step a tile sends its four edges to its neighbours, and then averages each cell's four neighbours. The plate's
edges wrap around. Run it with `python examples/tile_stencil.py`.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

import popxl
from popxl import ops, tiles


class Stencil(NamedTuple):
    """A program that takes a plate, and returns it some steps later."""

    ir: popxl.Ir
    plate: popxl.HostToDeviceStream
    result: popxl.DeviceToHostStream


def edges(block: popxl.Tensor) -> tuple[popxl.Tensor, ...]:
    """A block's first and last rows, and its first and last columns."""
    return block[:1], block[-1:], block[:, :1], block[:, -1:]


def average(
    block: popxl.Tensor, above: popxl.Tensor, below: popxl.Tensor, left: popxl.Tensor, right: popxl.Tensor
) -> popxl.Tensor:
    """The mean of each cell's four neighbours, of which some are in the halo."""
    tall = ops.concat([above, block, below], 0)
    wide = ops.concat([left, block, right], 1)
    return (tall[:-2] + tall[2:] + wide[:, :-2] + wide[:, 2:]) * 0.25


def build(rows: int = 32, columns: int = 46, block: int = 32, steps: int = 20) -> Stencil:
    """A plate of `rows` by `columns` blocks, each with `block` by `block` cells."""
    grid = np.arange(rows * columns).reshape(rows, columns)

    def step(blocks: tiles.Tiled) -> tiles.Tiled:
        top, bottom, first, last = tiles.map(edges, blocks)
        above = tiles.exchange(bottom, np.roll(grid, 1, 0).ravel())
        below = tiles.exchange(top, np.roll(grid, -1, 0).ravel())
        left = tiles.exchange(last, np.roll(grid, 1, 1).ravel())
        right = tiles.exchange(first, np.roll(grid, -1, 1).ravel())
        return tiles.map(average, blocks, above, below, left, right)

    ir = popxl.Ir()
    with ir.main_graph:
        shape = (rows * block, columns * block)
        plate = popxl.h2d_stream(shape, popxl.float32, "plate")
        result = popxl.d2h_stream(shape, popxl.float32, "result")
        cut = ops.host_load(plate).reshape((rows, block, columns, block)).transpose((0, 2, 1, 3))
        blocks = tiles.put(cut.reshape((grid.size, block, block)), grid.ravel())
        (blocks,) = ops.repeat(ir.create_graph(step, blocks), steps, blocks)
        joined = blocks.tensor.reshape((rows, columns, block, block)).transpose((0, 2, 1, 3))
        ops.host_store(result, joined.reshape(shape))
    return Stencil(ir, plate, result)


def main() -> None:
    """Run the stencil, compare it with NumPy, and print the estimate."""
    steps = 20
    ir, plate, result = build(steps=steps)
    heat = expected = np.random.default_rng(0).random(plate.shape, np.float32)
    for _ in range(steps):
        expected = sum(np.roll(expected, shift, axis) for axis in (0, 1) for shift in (1, -1)) / 4
    with popxl.Session(ir, "ipu_model") as session:
        error = np.abs(session.run({plate: heat})[result] - expected).max()
    print(f"After {steps} steps, the largest difference from NumPy is {error:.1e}.\n")
    print(session.profile())


if __name__ == "__main__":
    main()
