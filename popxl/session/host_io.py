"""Checks the host's arrays for a run, and lays them out for the back end."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from popxl import dtypes
from popxl._base.arguments import Shape
from popxl._base.source import user_line
from popxl._ir import Stream
from popxl.compiler.transfer_counts import check_transfers
from popxl.dtype_sets import FLOAT8
from popxl.errors import CoreError, RunError
from popxl.session.gathering import name_some
from popxl.utils import Array, downcast_np_dtypes, to_numpy


class HostLayout:
    """A host array has the shape (transfers, replicas, *stream shape), without the first two where they are 1."""

    def __init__(self, transfers: int, replicas: int) -> None:
        self.transfers = transfers
        self.replicas = replicas
        self.leading = tuple(size for size in (transfers, replicas) if size > 1)

    def allocate(self, stream: Stream) -> Array:
        """Zeros for all of a stream's transfers."""
        return np.zeros(self.leading + stream.shape, stream.dtype.as_numpy())

    def fitted(self, stream: Stream, array: Array) -> Array:
        """The array without any excess transfers. Raises ValueError if its shape does not fit."""
        wanted = self.leading + stream.shape
        if array.shape == wanted:
            return array
        cut = array[: self.transfers] if self.transfers > 1 and array.ndim else array
        split = len(self.leading)
        if cut.shape[:split] != self.leading or _squeezed(cut.shape[split:]) != _squeezed(stream.shape):
            axes = ["num_host_transfers"] * (self.transfers > 1) + ["replicas"] * (self.replicas > 1)
            meaning = f": ({', '.join(axes)}, *stream.shape)" if axes else ""
            raise ValueError(
                f"the array for the stream {stream.tensor_id} (made at {stream._source.short}) has the shape "
                f"{array.shape}, but must have {wanted}{meaning}"
            )
        return cut

    def input_array(self, stream: Stream, value: Any, downcast: bool) -> Array:
        """A clean array of the stream's dtype. It is `value` itself where that will do."""
        dtype = stream.dtype.as_numpy()
        if (
            type(value) is np.ndarray
            and value.dtype == dtype
            and value.flags.c_contiguous
            and value.flags.aligned
        ):
            return self.fitted(stream, value)
        if not hasattr(value, "dtype") and not hasattr(value, "__dlpack__"):
            return self.fitted(stream, _converted(stream, value, stream.dtype))
        array = to_numpy(
            np.asarray(value) if isinstance(value, np.memmap) else value, downcast=False, copy=False
        )
        given = dtypes.dtype.as_dtype(array)
        if stream.dtype in FLOAT8 and array.dtype == np.uint8:
            array = array.view(dtype)
        elif downcast_np_dtypes.get(dtype, dtype) == array.dtype or accepts(stream.dtype, given):
            array = array.astype(dtype, copy=False)
        elif downcast or array.dtype == np.int64:
            array = _converted(stream, array, None)
        if array.dtype != dtype:
            raise RunError(
                f"the stream {stream.tensor_id} (made at {stream._source.short}) carries {stream.dtype.name}, "
                f"but its array is {given.name}. Convert the array"
            )
        return self.fitted(stream, array)

    def output_array(self, stream: Stream, array: Any) -> Array:
        """The part of the caller's array that a run fills."""
        subject = f"the output for the stream {stream.tensor_id}"
        if not isinstance(array, np.ndarray):
            raise TypeError(f"{subject} must be a NumPy array, not {type(array).__name__}")
        cut = self.fitted(stream, array)
        if array.dtype != stream.dtype.as_numpy():
            raise ValueError(f"{subject} must be {stream.dtype.name}, not {array.dtype}")
        if not (array.flags.c_contiguous and array.flags.aligned and array.flags.writeable):
            raise CoreError(f"{subject} must be C-contiguous, aligned and writable")
        return cut

    def check_use(self, fewest: Mapping[Stream, int], most: Mapping[Stream, int]) -> None:
        """Raise RunError if a stream is certain to run out of slots, and warn of any that can never use them all."""
        check_transfers(fewest, fewest.values(), self.transfers)
        if unused := [f"{s.tensor_id} makes {count}" for s, count in most.items() if count < self.transfers]:
            message = (
                f"num_host_transfers is {self.transfers}, but some streams make fewer transfers in a run: "
                f"{name_some(unused)}. Their other slots go unused, so inputs there are ignored and outputs there "
                "are not filled. num_host_transfers adds no loop: use ops.repeat. If this is meant, give the "
                "Session warn_unused_slots=False"
            )
            warnings.warn_explicit(message, RuntimeWarning, *user_line())


def accepts(wanted: dtypes.dtype, given: dtypes.dtype) -> bool:
    """Whether a stream or variable takes an array of this dtype. bfloat16 is a float32 without its low bits."""
    return given is wanted or (given is dtypes.bfloat16 and wanted is dtypes.float32)


def _converted(stream: Stream, value: Any, dtype: dtypes.dtype | None) -> Array:
    try:
        return to_numpy(value, dtype, copy=False)
    except ValueError as error:
        raise ValueError(
            f"the data for the stream {stream.tensor_id} (made at {stream._source.short}) is refused: {error}"
        ) from None


def _squeezed(shape: Shape) -> Shape:
    return tuple(size for size in shape if size != 1)


def check_streams(given: Any, expected: Sequence[Stream], what: str) -> None:
    """Raise ValueError unless `given` maps exactly the expected streams."""
    if not isinstance(given, dict | Mapping):
        raise TypeError(f"the {what} must be a dict from stream to array, not {type(given).__name__}")
    if len(given) == len(expected) and all(map(given.__contains__, expected)):
        return
    problems = {
        "missing": [stream for stream in expected if stream not in given],
        "not used by the program": [key for key in given if key not in expected],
    }
    listed = "; ".join(f"{problem}: {keys}" for problem, keys in problems.items() if keys)
    raise ValueError(f"the {what} do not match the program's streams. {listed[0].upper()}{listed[1:]}")
