"""Checks the arrays that users give to a session."""

from __future__ import annotations

import math
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from popxl.errors import RunError
from popxl.extending import user_line
from popxl.utils import Array, downcast_np_dtypes, to_numpy

_warned: dict[Any, Any] = {}  # lets the default filter show each warning once


def check_size(subject: str, array: Array, shape: Sequence[int]) -> None:
    """Any shape with the right number of elements will do."""
    if array.size != math.prod(shape):
        raise RunError(
            f"{subject} needs {math.prod(shape)} elements, as in the shape {list(shape)}, but its array has "
            f"{array.size}, in the shape {list(array.shape)}"
        )


def readable(subject: str, value: Any, dtype: np.dtype[Any], declared: np.dtype[Any] | None = None) -> Array:
    """An array of the device's dtype. It may be given in the model's `declared` one, or as 64-bit integers."""
    try:
        array = to_numpy(
            np.asarray(value) if isinstance(value, np.memmap) else value, downcast=False, copy=False
        )
    except (TypeError, ValueError) as error:
        raise RunError(f"{subject} must be an array of {dtype}: {error}") from None
    if array.dtype == dtype:
        return array
    is_wide_integer = array.dtype.kind in "iu" and downcast_np_dtypes.get(array.dtype) == dtype
    if not is_wide_integer and (declared is None or array.dtype != declared):
        raise RunError(f"{subject} is {dtype}, but its array is {array.dtype}. Convert the array")
    narrowed = array.astype(dtype)
    if is_wide_integer:
        if (narrowed != array).any():
            raise RunError(f"{subject} is {dtype}, which cannot hold {array[narrowed != array].flat[0]}")
        message = f"{subject} is {dtype}, so its {array.dtype} array is narrowed each time"
        warnings.warn_explicit(message, RuntimeWarning, *user_line(), registry=_warned)
    return narrowed


def writable(subject: str, array: Any, *dtypes: np.dtype[Any]) -> Array:
    """An array that can be filled in place, with one of these dtypes."""
    if not isinstance(array, np.ndarray) or not array.flags.writeable:
        found = "a read-only one" if isinstance(array, np.ndarray) else type(array).__name__
        raise RunError(f"{subject} needs a writable NumPy array, not {found}")
    if array.dtype not in dtypes:
        raise RunError(f"{subject} is {dtypes[0]}, but its array is {array.dtype}")
    return array
