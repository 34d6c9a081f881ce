"""The stencil and Mandelbrot examples, beside the same programs in parallel Numba: `python -m benchmarks.tiles`.

Both sides take and return ordinary 2-D arrays and use every core that the process may. Compiling is timed from the
Python source to the end of a first run, after the libraries are imported and have each compiled something else.
Runs are timed in alternating rounds, and the medians are compared.
"""

from __future__ import annotations

import argparse
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack

import numba
import numpy as np

import popxl
from examples import tile_mandelbrot, tile_stencil

Run = Callable[[], np.ndarray]

_PAUSE = 0.03  # seconds in which the other side's idle threads stop spinning


def numba_stencil(plate: np.ndarray, steps: int) -> np.ndarray:
    """Two grids take turns. The inner loop has no wrapping and no branch, so Numba vectorises it."""
    height, width = plate.shape
    quarter, old, new = np.float32(0.25), plate.copy(), np.empty_like(plate)
    for _ in range(steps):
        for i in numba.prange(height):
            above, row, below, out = old[(i + height - 1) % height], old[i], old[(i + 1) % height], new[i]
            out[0] = (above[0] + below[0] + row[-1] + row[1]) * quarter
            for j in range(width - 2):
                out[j + 1] = (above[j + 1] + below[j + 1] + row[j] + row[j + 2]) * quarter
            out[-1] = (above[-1] + below[-1] + row[-2] + row[0]) * quarter
        old, new = new, old
    return old


def numba_mandelbrot(real: np.ndarray, imaginary: np.ndarray, limit: int) -> np.ndarray:
    """Each point loops until it escapes, in float32. The picture is symmetric, so two threads get equal halves."""
    counts = np.empty(real.shape, np.int32)
    for i in numba.prange(real.shape[0]):
        for j in range(real.shape[1]):
            a, b, x, y, count = real[i, j], imaginary[i, j], np.float32(0), np.float32(0), 0
            while x * x + y * y <= np.float32(4) and count < limit:
                x, y, count = x * x - y * y + a, np.float32(2) * x * y + b, count + 1
            counts[i, j] = count
    return counts


def _with_numba(function: Callable[..., np.ndarray], *arguments: object) -> Run:
    compiled = numba.njit(parallel=True)(function)
    return lambda: compiled(*arguments)


def _with_popxl(stack: ExitStack, program: tuple, *arrays: np.ndarray) -> Run:
    ir, *inputs, output = program
    session, feeds = stack.enter_context(popxl.Session(ir, "cpu")), dict(zip(inputs, arrays, strict=True))
    return lambda: session.run(feeds)[output]


def _cases(stack: ExitStack, blocks: list[int]) -> Iterator[tuple[str, Callable[[], Run], Callable[[], Run]]]:
    steps, limit = 100, 200
    for block in blocks:
        plate = np.random.default_rng(0).random((32 * block, 46 * block), np.float32)
        yield (
            f"stencil, {plate.shape[0]} x {plate.shape[1]}, {steps} steps",
            lambda: _with_popxl(stack, tile_stencil.build(32, 46, block, steps), plate),  # noqa: B023
            lambda: _with_numba(numba_stencil, plate, steps),  # noqa: B023
        )
    points = tile_mandelbrot.points(512, 736)
    yield (
        f"Mandelbrot, 512 x 736, {limit} steps",
        lambda: _with_popxl(stack, tile_mandelbrot.build(512, 736, limit), *points),
        lambda: _with_numba(numba_mandelbrot, *points, limit),
    )


def _seconds(run: Run) -> float:
    time.sleep(_PAUSE)
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def main() -> None:
    """Check that the two sides agree, and print their times."""
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument(
        "--blocks", type=int, nargs="*", default=[32], help="the sides of the stencil's blocks"
    )
    parser.add_argument("--rounds", type=int, default=15)
    arguments = parser.parse_args()
    with ExitStack() as stack:
        _with_numba(lambda x: x + 1, np.ones(2))()
        _with_popxl(stack, tile_stencil.build(2, 2, 3, 1), np.ones((6, 6), np.float32))()
        print(f"{numba.get_num_threads()} threads{'':29}run: popxl    Numba  ratio   compile: popxl   Numba")
        for name, *makers in _cases(stack, arguments.blocks):
            runs, results, compiling = [], [], []
            for make in makers:
                start = time.perf_counter()
                runs.append(make())
                results.append(runs[-1]())
                compiling.append(time.perf_counter() - start)
            np.testing.assert_array_equal(*results)
            rounds = [[_seconds(run) for run in runs] for _ in range(arguments.rounds)]
            ours, theirs = (1000 * statistics.median(times) for times in zip(*rounds, strict=True))
            times = f"{ours:6.1f} ms{theirs:6.1f} ms{ours / theirs:7.2f}"
            print(f"{name:40}{times}{compiling[0]:15.2f} s{compiling[1]:6.2f} s")


if __name__ == "__main__":
    main()
