"""Solves a sparse system by conjugate gradients on four replicas, and stops when the residual is small.

Each replica holds a block of the matrix's rows, and the same block of every vector. The matrix is banded, so a product
needs only a halo from each of the two neighbours, which `replicated_permute` brings. The run counts the trips of the
`while_loop`, and the estimate is for that many.

    python examples/conjugate_gradients.py
"""

from typing import NamedTuple

import numpy as np

import popxl
from popxl import ops
from popxl.ops.collectives import replicated_all_reduce, replicated_permute


class Sparse(NamedTuple):
    """A square matrix with the same number of entries in each row. Zeros fill the shorter rows."""

    values: np.ndarray
    columns: np.ndarray


class Solution(NamedTuple):
    """What `solve` finds. The residual is relative to the right-hand side."""

    x: np.ndarray
    residual: float
    trips: int
    profile: popxl.Profile


def poisson(side: int) -> Sparse:
    """The five-point Laplacian of a square grid whose boundary is held at zero."""
    own = np.arange(side * side)[:, None]
    rows, columns = own // side + [0, -1, 1, 0, 0], own % side + [0, 0, 0, -1, 1]
    inside = (rows >= 0) & (rows < side) & (columns >= 0) & (columns < side)
    return Sparse(np.where(inside, [4.0, -1, -1, -1, -1], 0), np.where(inside, rows * side + columns, own))


def dot(a: popxl.Tensor, b: popxl.Tensor) -> popxl.Tensor:
    """Every replica gets the same sum, so they all leave the loop on the same trip."""
    return replicated_all_reduce(ops.sum(a * b))


def solve(
    matrix: Sparse, b: np.ndarray, tolerance: float = 1e-5, most_trips: int = 10_000, replicas: int = 4
) -> Solution:
    """Solve `matrix @ x = b`, for a matrix that is symmetric and positive definite."""
    block, rest = divmod(len(b), replicas)
    own = np.arange(len(b))[:, None]
    halo = max(int(np.abs(matrix.columns - own).max()), 1)
    if rest or halo > block:
        raise ValueError(f"{len(b)} rows with a band of {halo} do not split among {replicas} replicas")
    upwards = [(replica, replica + 1) for replica in range(replicas - 1)]

    def product(p: popxl.Tensor, values: popxl.Tensor, columns: popxl.Tensor) -> popxl.Tensor:
        before = replicated_permute(p[-halo:], upwards)  # the first replica gets zeros
        after = replicated_permute(p[:halo], [(target, source) for source, target in upwards])
        return ops.sum(values * ops.gather(ops.concat([before, p, after]), columns), axis=1)

    def is_unfinished(trips: popxl.Tensor, error: popxl.Tensor, limit: popxl.Tensor) -> popxl.Tensor:
        return ops.logical_and(ops.greater(error, limit), ops.greater(popxl.constant(most_trips), trips))

    def step(*state: popxl.Tensor) -> tuple[popxl.Tensor, ...]:
        trips, error, limit, x, r, p, values, columns = state
        q = product(p, values, columns)
        alpha = error / dot(p, q)
        r = r - alpha * q
        new_error = dot(r, r)
        return trips + 1, new_error, limit, x + alpha * p, r, r + new_error / error * p

    ir = popxl.Ir(replication=replicas)

    def by_rows(data: np.ndarray, dtype: popxl.dtype) -> popxl.Tensor:
        blocks = np.stack(np.split(data, replicas)) if replicas > 1 else data
        return popxl.variable(blocks, dtype, replica_grouping=ir.replica_grouping(group_size=1))

    with ir.main_graph:
        r, values = by_rows(b, popxl.float32), by_rows(matrix.values, popxl.float32)
        columns = by_rows(matrix.columns - own // block * block + halo, popxl.int32)  # counted from the halo
        error = dot(r, r)
        state = [
            popxl.constant(0),
            error,
            tolerance**2 * error,
            ops.init(r.shape, r.dtype),
            r,
            r,
            values,
            columns,
        ]
        condition, body = ir.create_graph(is_unfinished, *state[:3]), ir.create_graph(step, *state)
        trips, error, _, x, _, _ = ops.while_loop(condition, body, *state)
        streams = [popxl.d2h_stream(t.shape, t.dtype) for t in (x, error, trips)]
        for stream, t in zip(streams, (x, error, trips), strict=True):
            ops.host_store(stream, t)

    with popxl.Session(ir, "ipu_model") as session:
        outputs = session.run()
    solution, errors, counts = (outputs[stream].ravel() for stream in streams)
    residual = float(np.sqrt(errors[0]) / (np.linalg.norm(b) or 1))
    return Solution(solution, residual, int(counts[0]), session.profile())


def main() -> None:
    """Find the temperature of a plate that is heated at random."""
    side = 64
    solution = solve(poisson(side), np.random.default_rng(0).random(side * side))
    print(f"{side * side:,} unknowns: the residual is {solution.residual:.1e} after {solution.trips} trips\n")
    print(solution.profile)


if __name__ == "__main__":
    main()
