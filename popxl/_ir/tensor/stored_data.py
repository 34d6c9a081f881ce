"""Turns host data into the one array that a variable or a constant keeps, with no other copy on the way."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass
from typing import Any

import numpy as np

from popxl import dtypes
from popxl._base import pages
from popxl._base.arguments import check_size
from popxl._base.host_data import Array, as_array, cast_array, is_float8
from popxl.utils import to_numpy

_LEAST_ALIGNED = 1024  # bytes. Kernels read weights faster from the start of a cache line


@dataclass(frozen=True, eq=False)
class HandedOver:
    """Host data that nobody will edit again, so that popxl can keep it with no copy, and never edits it either.

    It may be the `data` of a variable or a constant, the result of a `DeferredData`'s initialiser, or a value
    for `write_variables_data`. Any view of a mapped file will do, and its pages stay on disk until they are read.
    It is copied after all, once, unless it has the tensor's dtype, is aligned, and each group's part is C-contiguous.
    """

    array: Array

    def __init__(self, array: Any) -> None:
        vars(self)["array"] = as_array(array)

    def __repr__(self) -> str:
        return f"HandedOver[{self.array.dtype}{list(self.array.shape)}]"

    def fits(self, dtype: dtypes.dtype, has_groups: bool = False) -> bool:
        """Whether a tensor can keep it as it is."""
        part = self.array[0, ...] if has_groups and len(self.array) else self.array
        return self.array.dtype == dtype.as_numpy() and self.array.flags.aligned and part.flags.c_contiguous


def stored_dtype(array: Array, dtype: dtypes.DTypeLike | None, *options: Any) -> dtypes.dtype:
    """The dtype that `stored_copy` would give. It refuses bad options, and reads no element."""
    downcast, *scaling = options
    return dtypes.dtype.as_dtype(to_numpy(np.zeros(0, array.dtype), dtype, downcast, True, *scaling))


def stored_copy(data: Any, dtype: dtypes.DTypeLike | None, downcast: bool, *scaling: Any) -> Array:
    """As `to_numpy` with a copy, in memory from `pages.zeros` unless it is tiny. A large array goes piece by piece."""
    if isinstance(data, np.memmap):
        data = np.asarray(to_numpy(data, dtype, downcast, False, *scaling))
    if hasattr(data, "shape") and (array := as_array(data)).nbytes >= pages.PAGED_BYTES:
        check_size(array.shape)
        wanted = stored_dtype(array, dtype, downcast, *scaling).as_numpy()

        def converted(piece: Array) -> Array:
            if piece.dtype == wanted:
                return piece
            if wanted.kind in "biu" or is_float8(copy) or is_float8(piece):
                return to_numpy(piece, dtype, downcast, False, *scaling)
            with np.errstate(all="ignore"):
                cast = cast_array(piece, wanted)
                if piece.dtype.kind in "iu" or (
                    np.isinf(cast).any() and (np.isinf(cast) > np.isinf(piece)).any()
                ):
                    raise ValueError
            return cast

        copy = pages.zeros(array.shape, wanted)
        with contextlib.suppress(ValueError):  # a value may be lost, and only the whole array can tell where
            pages.copy_into(copy, array, converted, is_blank=True)
            return copy
    array = to_numpy(data, dtype, downcast, True, *scaling)
    return pages.copy_of(array) if array.nbytes >= _LEAST_ALIGNED else array
