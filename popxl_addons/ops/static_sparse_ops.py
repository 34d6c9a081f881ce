"""Products with a sparse matrix that is fixed when the graph is built."""

from __future__ import annotations

from typing import Any

import numpy as np

import popxl
from popxl import Tensor, ops
from popxl.errors import ShapeError
from popxl.extending import portable
from popxl.utils import Array

__all__ = ["dense_const_sparse_matmul", "random_sparse", "static_sparse_matmul"]


@portable()
def static_sparse_matmul(dense: Tensor, sparse: Any) -> Tensor:
    """`dense @ sparse`, for a constant SciPy sparse matrix in CSR or any other format."""
    if not hasattr(sparse, "tocoo"):
        raise TypeError(f"`sparse` must be a SciPy sparse matrix, not {type(sparse).__name__}")
    entries = sparse.tocoo()
    inner, width = entries.shape
    if dense.shape[-1:] != (inner,):
        raise ShapeError(f"the inner sizes of {dense.shape} and {entries.shape} must be equal")
    rows, columns = (popxl.constant(indices, popxl.int32) for indices in (entries.row, entries.col))
    values = popxl.constant(entries.data, dense.dtype)
    transposed = ops.sparse_matmul(values, columns, rows, dense.reshape_((-1, inner)).T_, width)
    return transposed.T.reshape_((*dense.shape[:-1], width))


def dense_const_sparse_matmul(lhs: Tensor, rhs: Any, output_cols: int) -> Tensor:
    """`static_sparse_matmul`, where `rhs` has `output_cols` columns."""
    if hasattr(rhs, "tocoo") and rhs.shape[-1] != output_cols:
        raise ShapeError(f"output_cols is {output_cols!r}, but the sparse matrix has the shape {rhs.shape}")
    return static_sparse_matmul(lhs, rhs)


def random_sparse(dense: Array, density: float = 0.5) -> Array:
    """Zero each element in place with the probability `1 - density`, but not all of them, and return the array.

    It draws from NumPy's global generator.
    """
    if not 0 <= density <= 1:
        raise ValueError(f"density must be from 0 to 1, not {density}")
    kept, candidates = np.asarray(np.random.random(dense.shape) < density), np.flatnonzero(dense)
    if candidates.size and not kept.flat[candidates].any():
        kept.flat[np.random.choice(candidates)] = True
    dense[~kept] = 0
    return dense
