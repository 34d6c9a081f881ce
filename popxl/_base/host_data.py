"""Reads host data of any origin as a NumPy array, without a copy where that is possible."""

from __future__ import annotations

import numbers
import sys
import warnings
from collections.abc import Iterable, Mapping, Set
from typing import Any

import numpy as np
import numpy.typing as npt

from popxl import dtypes
from popxl._base.arguments import MAX_RANK
from popxl._base.source import user_line

Array = npt.NDArray[Any]

_LARGEST_EXACT_FLOAT = 2.0**53
_CAST_ADVICE = "Use a dtype that can (ops.cast converts a tensor), or round or wrap the data with astype"

_warned: dict[Any, Any] = {}  # lets the default filter show each warning once


def as_array(data: Any, wanted: dtypes.dtype | None = None) -> Array:
    """The data as an array of numbers, with any strides and byte order.

    Types that popxl lacks, such as int4, widen exactly. The two float8 formats get their structured dtypes.
    `wanted` is the dtype that the caller will cast to. It decides how to hold Python ints that need all 64 bits.
    """
    if isinstance(data, list | tuple):
        return _from_sequence(data, wanted)
    return _from_item(data, wanted, depth=0)


def plain_array(data: Any) -> Array:
    """As `np.asarray`, keeping any dtype, but it also reads DLPack arrays and any torch tensor."""
    if hasattr(data, "__dlpack__") and not hasattr(data, "__array__"):
        return as_array(data)
    try:
        return np.asarray(data)
    except (TypeError, RuntimeError):  # torch refuses bfloat16, and tensors that need gradients
        return as_array(data)


def is_float8(array: Array) -> bool:
    """Whether the array has one of the structured dtypes that stand for float8."""
    return array.dtype in (dtypes.np_dtype_float8_143, dtypes.np_dtype_float8_152)


def cast_array(array: Array, dtype: np.dtype[Any]) -> Array:
    """A C-ordered copy in another dtype, as from `astype`, but never rounded twice."""
    if dtype.name == "bfloat16" and not np.can_cast(array.dtype, np.float32):
        # Older versions of ml_dtypes go through float32. Rounding to odd there makes that harmless.
        exact = array.real.astype(np.longdouble) if array.dtype.kind in "iu" else array.real
        array = np.array(array, np.float32)
        bits = array.view(np.uint32)
        bits[...] = (bits - (np.abs(array) > np.abs(exact))) | (array != exact)
    return array.astype(dtype, order="C")


def as_integers(array: Array, dtype: np.dtype[Any], advice: str = _CAST_ADVICE) -> Array:
    """A C-ordered copy in an integer dtype. Raises ValueError if that would change a value."""
    with np.errstate(all="ignore"):
        converted = array.real.astype(dtype, order="C")
        changed = converted != array
        if array.dtype.kind not in "biu":  # a saturated 64-bit integer compares equal to the float above it
            changed |= array.real >= np.float64(np.iinfo(dtype).max + 1)
    if changed.any():
        raise ValueError(f"{dtype} cannot hold {_first(array, changed)}. {advice}")
    return converted


def as_floats(array: Array, dtype: np.dtype[Any], is_literal: bool) -> Array:
    """A C-ordered copy in a floating dtype, with a warning if a value is lost rather than rounded.

    A finite value may become infinite, or an integer another. Only a number that was written out, which
    `is_literal`, is missed if it becomes 0: any large array has some tiny elements.
    """
    with np.errstate(all="ignore"):
        converted = cast_array(array, dtype)
        lost = np.isinf(converted)
        if lost.any():
            lost &= np.isfinite(array)
        if array.dtype.kind in "iu":
            lost |= converted.real.astype(array.dtype) != array
        elif is_literal and dtype.itemsize < 4:
            lost |= (converted == 0) & (array != 0)
    if lost.any():
        message = (
            f"{_first(array, lost)} becomes {converted[lost][0].item()} in {dtype}. "
            "Use a wider dtype (ops.cast converts a tensor), or a number that this one holds"
        )
        warnings.warn_explicit(message, RuntimeWarning, *user_line(), registry=_warned)
    return converted


def _first(array: Array, chosen: Array) -> str:
    position = tuple(map(int, np.unravel_index(np.argmax(chosen), array.shape)))
    return f"{array[position]}" + f" (at position {position})" * (array.size > 1)


def _from_sequence(items: list[Any] | tuple[Any, ...], wanted: dtypes.dtype | None) -> Array:
    """NumPy reads most nested lists at once. The rest are read item by item, which also finds their faults."""
    try:
        array = np.asarray(items)
    except (TypeError, ValueError, RuntimeError):
        return _stacked(items, wanted, depth=0)
    # NumPy holds a mixture of int64 and uint64 values as float64.
    to_integers = (wanted is None or wanted.is_int) and array.dtype == np.float64
    is_rounded = to_integers and (np.abs(array) >= _LARGEST_EXACT_FLOAT).any()
    return array if _is_supported(array) and not is_rounded else _stacked(items, wanted, depth=0)


def _from_item(data: Any, wanted: dtypes.dtype | None, depth: int) -> Array:
    torch = sys.modules.get("torch")
    if isinstance(data, int) and not isinstance(data, bool):
        return _from_int(data, wanted)
    if isinstance(data, float | complex | bool):
        return np.asarray(data)
    if torch and isinstance(data, torch.Tensor):
        return _from_torch(data, torch)
    if hasattr(data, "__array__") or hasattr(data, "__array_interface__"):
        return _from_numpy(np.asarray(data), wanted, depth)
    if hasattr(data, "__dlpack__"):
        return np.from_dlpack(data)
    if isinstance(data, numbers.Real):
        return np.asarray(float(data))
    if isinstance(data, Iterable) and not isinstance(data, str | bytes | Mapping | Set):
        items = list(data)
        return _stacked(items, wanted, depth) if depth else _from_sequence(items, wanted)
    found = "None" if data is None else f"a {type(data).__name__}"
    raise TypeError(f"host data must be numbers, nested lists of them or an array, not {found}")


def _from_int(number: int, wanted: dtypes.dtype | None) -> Array:
    if -(2**63) <= number < 2**63:
        return np.asarray(number, np.int64)
    if 0 <= number < 2**64:
        return np.asarray(number, np.uint64)
    if wanted is None or wanted.is_int:
        raise ValueError(f"{number} does not fit in 64 bits: give a floating dtype")
    return np.asarray(float(number))


def _from_torch(tensor: Any, torch: Any) -> Array:
    tensor = tensor.detach().to_dense().resolve_neg()
    if str(tensor.dtype).removeprefix("torch.") in ("bfloat16", *dtypes.FLOAT8_BY_STANDARD_NAME):
        bits = tensor.view(torch.int16 if tensor.element_size() == 2 else torch.uint8)
        return np.asarray(bits.numpy(force=True)).view(dtypes.dtype.as_dtype(tensor).as_numpy())
    if tensor.is_floating_point() and tensor.dtype not in (torch.float16, torch.float64):
        tensor = tensor.float()
    return np.asarray(tensor.numpy(force=True))


def _from_numpy(array: Array, wanted: dtypes.dtype | None, depth: int) -> Array:
    if _is_supported(array):
        return array
    if array.dtype == object:
        return _from_item(array.tolist(), wanted, depth + 1)
    float8 = dtypes.FLOAT8_BY_STANDARD_NAME.get(array.dtype.name)
    if float8 is not None:
        return array.view(float8.as_numpy())
    if array.dtype.type.__module__ != "ml_dtypes":
        found = "strings" if array.dtype.kind in "SUT" else array.dtype
        raise TypeError(f"host data must be numbers, not {found}")
    return array.astype(np.int8 if "int" in array.dtype.name else np.float32)


def _is_supported(array: Array) -> bool:
    """Whether it holds one of NumPy's own number types, bfloat16 or a structured float8."""
    if array.dtype.kind == "V":
        return is_float8(array) or array.dtype.name == "bfloat16"
    return array.dtype.kind in "biufc" and array.dtype.type.__module__ == "numpy"


def _stacked(items: Iterable[Any], wanted: dtypes.dtype | None, depth: int) -> Array:
    if depth >= MAX_RANK:
        raise ValueError(f"host data can be nested at most {MAX_RANK} deep")
    arrays = [_from_item(item, wanted, depth + 1) for item in items]
    for array in arrays:
        if array.shape != arrays[0].shape:
            raise ValueError(
                f"the host data is ragged: one list holds items of the shapes {arrays[0].shape} and {array.shape}"
            )
        if array.dtype != arrays[0].dtype and (is_float8(array) or is_float8(arrays[0])):
            raise TypeError("the host data mixes float8 with another type")
    if wanted is not None and wanted.is_int and not any(map(is_float8, arrays)):
        arrays = [as_integers(array, wanted.as_numpy()) for array in arrays]
    elif wanted is None and {array.dtype.name for array in arrays} == {"int64", "uint64"}:
        arrays = [as_integers(array, np.dtype(np.uint64)) for array in arrays]
    return np.stack(arrays) if arrays else np.zeros(0)
