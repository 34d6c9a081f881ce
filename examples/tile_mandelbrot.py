"""The Mandelbrot set, with a patch of the image on each of the 1,472 tiles.

A tile loops over each of its points until that escapes, so the tiles stop at different times, and all wait for the
slowest. The profile shows by how much. Run it with `python examples/tile_mandelbrot.py [REPORT.html]`.
"""

from __future__ import annotations

import sys
from typing import NamedTuple

import numpy as np

import popxl
from popxl import ops, tiles


class Mandelbrot(NamedTuple):
    """A program that takes the coordinates of each pixel, and returns the steps that each takes to escape."""

    ir: popxl.Ir
    real: popxl.HostToDeviceStream
    imaginary: popxl.HostToDeviceStream
    counts: popxl.DeviceToHostStream


def points(height: int, width: int) -> tuple[np.ndarray, np.ndarray]:
    """The real and imaginary parts of each pixel, for a view of the whole set."""
    x, y = np.linspace(-2.2, 0.8, width, dtype=np.float32), np.linspace(-1.1, 1.1, height, dtype=np.float32)
    real, imaginary = np.meshgrid(x, y)
    return real, imaginary


def escape_time(a: popxl.Tensor, b: popxl.Tensor, limit: int) -> popxl.Tensor:
    """How many steps of z = z * z + c, for c = a + bi, keep z within a radius of 2."""

    def is_inside(x, y, count):
        return ops.less_equal(x * x + y * y, popxl.constant(4.0)) & ops.less(count, popxl.constant(limit))

    def step(x, y, count, a, b):
        return x * x - y * y + a, 2 * x * y + b, count + 1

    ir, state = popxl.gir(), (popxl.constant(0.0), popxl.constant(0.0), popxl.constant(0))
    return ops.while_loop(
        ir.create_graph(is_inside, *state), ir.create_graph(step, *state, a, b), *state, a, b
    )[2]


def build(
    height: int = 128, width: int = 184, limit: int = 100, rows: int = 32, columns: int = 46
) -> Mandelbrot:
    """An image that is cut into `rows` by `columns` patches, which must divide its height and its width."""
    patch = (rows, height // rows, columns, width // columns)

    def next_point(index, counts, real, imaginary):
        count = escape_time(real[index], imaginary[index], limit)
        return index + 1, ops.dynamic_update_(counts, index, count, [0], [1], True)

    def kernel(real, imaginary):
        state = popxl.constant(0), ops.init(real.shape, popxl.int32), real, imaginary
        return ops.repeat(ir.create_graph(next_point, *state), len(real), *state)[1]

    def patches(stream: popxl.HostToDeviceStream) -> tiles.Tiled:
        cut = ops.host_load(stream).reshape(patch).transpose((0, 2, 1, 3))
        return tiles.put(cut.reshape((rows * columns, -1)), range(rows * columns))

    ir = popxl.Ir()
    with ir.main_graph:
        real = popxl.h2d_stream((height, width), popxl.float32, "real")
        imaginary = popxl.h2d_stream((height, width), popxl.float32, "imaginary")
        counts = popxl.d2h_stream((height, width), popxl.int32, "counts")
        found = tiles.map(kernel, patches(real), patches(imaginary)).tensor
        joined = found.reshape((rows, columns, patch[1], patch[3])).transpose((0, 2, 1, 3))
        ops.host_store(counts, joined.reshape((height, width)))
    return Mandelbrot(ir, real, imaginary, counts)


def main() -> None:
    """Draw the set, and print the estimate, which has each tile's trips from the run."""
    ir, real, imaginary, counts = build()
    with popxl.Session(ir, "ipu_model") as session:
        image = session.run(dict(zip((real, imaginary), points(*counts.shape), strict=True)))[counts]
    for line in image[4::8, 1::3]:
        print("".join(" .:+#"[shade] for shade in np.digitize(line, [4, 8, 20, 100])))
    profile = session.profile()
    print(f"\n{profile}")
    if sys.argv[1:]:
        profile.save_html(sys.argv[1])


if __name__ == "__main__":
    main()
