"""Products with a sparse matrix that is fixed when the graph is built."""

from __future__ import annotations

from typing import Any

import popxl
from popxl import Tensor, ops
from popxl.errors import ShapeError
from popxl.extending import portable

__all__ = ["static_sparse_matmul"]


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
