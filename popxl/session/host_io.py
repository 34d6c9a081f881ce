"""Checks the host's arrays for a run, and lays them out for the back end."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from popxl import dtypes
from popxl._base.arguments import Shape
from popxl._base.source import user_line
from popxl._ir import Family, Graph, Ir, Stream
from popxl._ir.graph import callees_first
from popxl._ir.op import MOST_TRIPS
from popxl.compiler import Program
from popxl.compiler.transfer_counts import count_transfers
from popxl.dtype_sets import FLOAT8, numeric_dtype
from popxl.errors import CoreError, RunError
from popxl.session.across_instances import name_some
from popxl.utils import Array, downcast_np_dtypes, to_numpy


class HostIo:
    """A host array has the shape (transfers, replicas, *stream shape), without the first two where they are 1."""

    def __init__(self, ir: Ir, program: Program, synthetic: str | None, warns: bool) -> None:
        if synthetic not in (None, "zeros", "random"):
            raise ValueError(f'synthetic_data must be "zeros", "random" or None, not {synthetic!r}')
        self._ir, self._program, self._synthetic, self._warns = ir, program, synthetic, warns
        graphs = callees_first(ir.main_graph)
        self._fewest, self._most = count_transfers(graphs, min), count_transfers(graphs, max)
        self._made_up: tuple[Shape | None, dict[Stream, Array]] = None, {}  # by the leading axes
        self._checked_for = 0  # the num_host_transfers of the last run
        self._per_transfer = (program.replicas,) * (program.replicas > 1)

    @property
    def leading(self) -> Shape:
        """The axes before a stream's own. `num_host_transfers` may change between runs."""
        transfers = self._ir.num_host_transfers
        return (transfers, *self._per_transfer) if transfers > 1 else self._per_transfer

    def inputs(self, given: Any, downcast: bool) -> list[Array]:
        """An array for each of the Program's inputs, from the caller's dict."""
        given = {} if given is None else given
        if self._synthetic is not None and isinstance(given, Mapping):
            given = {**self._synthetic_inputs(), **given}
        check_streams(given, self._program.inputs, "inputs")
        return [self._input(stream, given[stream], downcast) for stream in self._program.inputs]

    def _synthetic_inputs(self) -> dict[Stream, Array]:
        """The same arrays in every run. Random floats are standard normal; integers are 0 or 1, so valid indices."""
        if self._made_up[0] != self.leading:
            arrays: dict[Stream, Array] = {stream: self.allocate(stream) for stream in self._program.inputs}
            rng = np.random.default_rng(0)
            for stream, array in arrays.items() if self._synthetic == "random" else ():
                values = array.view(numeric_dtype(stream.dtype))
                is_whole = values.dtype.kind in "biu"
                values[...] = (
                    rng.integers(0, 2, array.shape) if is_whole else rng.standard_normal(array.shape)
                )
            self._made_up = self.leading, arrays
        return self._made_up[1]

    def outputs(self, given: Any) -> list[Array]:
        """The parts of the caller's arrays that a run fills."""
        given = {} if given is None else given
        check_streams(given, self._program.outputs, "outputs")
        return [self._output(stream, given[stream]) for stream in self._program.outputs]

    def allocate(self, stream: Stream) -> Array:
        """Zeros for all of a stream's transfers."""
        return np.zeros(self.leading + stream.shape, stream.dtype.as_numpy())

    def fitted(self, stream: Stream, array: Array) -> Array:
        """The array without any excess transfers. Raises ValueError if its shape does not fit."""
        leading = self.leading
        if array.shape == leading + stream.shape:
            return array
        transfers, split = self._ir.num_host_transfers, len(leading)
        cut = array[:transfers] if transfers > 1 and array.ndim else array
        if cut.shape[:split] != leading or _squeezed(cut.shape[split:]) != _squeezed(stream.shape):
            axes = ["num_host_transfers"] * (transfers > 1) + ["replicas"] * len(self._per_transfer)
            meaning = f": ({', '.join(axes)}, *stream.shape)" if axes else ""
            advice = self._too_few_slots() or self._extra_axis(stream, array.shape)
            raise ValueError(
                f"the array for {_described(stream)} has the shape {array.shape}, but must have "
                f"{leading + stream.shape}{meaning}{advice and f'. The cause: {advice}'}"
            )
        return cut

    def _too_few_slots(self) -> str:
        """The advice if some stream can make more transfers than `num_host_transfers`, and otherwise nothing."""
        known = ((s, count if count < MOST_TRIPS else self._fewest[s]) for s, count in self._most.items())
        stream, count = max(known, key=lambda item: item[1], default=(None, 0))
        if stream is None or count <= self._ir.num_host_transfers:
            return ""
        bound = "at least " if self._most[stream] > count else "up to " * (self._fewest[stream] < count)
        return (
            f"{_described(stream)} makes {bound}{count} transfers in a run "
            f"({_where_transferred(stream)}), but ir.num_host_transfers is {self._ir.num_host_transfers}. "
            f"Set ir.num_host_transfers = {count}, and give each host array a first axis of that size"
        )

    def _extra_axis(self, stream: Stream, shape: Shape) -> str:
        """The advice for a stack of arrays that would each fit one transfer, and otherwise nothing."""
        one = self._per_transfer + stream.shape
        if self._ir.num_host_transfers > 1 or not shape or _squeezed(shape[1:]) != _squeezed(one):
            return ""
        return (
            f"it has an extra first axis, but the stream makes one transfer in a run. Call run for each of the "
            f"{shape[0]} items, or make the transfer inside ops.repeat(graph, {shape[0]}) and set "
            f"ir.num_host_transfers = {shape[0]}"
        )

    def _input(self, stream: Stream, value: Any, downcast: bool) -> Array:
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
                f"{_described(stream)} carries {stream.dtype.name}, but its array is {given.name}. Convert the array"
            )
        return self.fitted(stream, array)

    def _output(self, stream: Stream, array: Any) -> Array:
        subject = f"the output for the stream {stream.tensor_id}"
        if not isinstance(array, np.ndarray):
            raise TypeError(f"{subject} must be a NumPy array, not {type(array).__name__}")
        cut = self.fitted(stream, array)
        if array.dtype != stream.dtype.as_numpy():
            raise ValueError(f"{subject} must be {stream.dtype.name}, not {array.dtype}")
        if not (array.flags.c_contiguous and array.flags.aligned and array.flags.writeable):
            raise CoreError(f"{subject} must be C-contiguous, aligned and writable")
        return cut

    def checked_transfers(self) -> int:
        """`num_host_transfers`. Raises RunError if a stream is certain to need more, and warns if one needs fewer."""
        transfers = self._ir.num_host_transfers
        if transfers == self._checked_for:
            return transfers
        if any(count > transfers for count in self._fewest.values()):
            raise RunError(self._too_few_slots())
        unused = [f"{s.tensor_id} makes {count}" for s, count in self._most.items() if count < transfers]
        if unused and self._warns:
            message = (
                f"num_host_transfers is {transfers}, but some streams make fewer transfers in a run: "
                f"{name_some(unused)}. Their other slots go unused, so inputs there are ignored and outputs there "
                "are not filled. num_host_transfers adds no loop: use ops.repeat. If this is meant, give the "
                "Session warn_unused_slots=False"
            )
            warnings.warn_explicit(message, RuntimeWarning, *user_line())
        self._checked_for = transfers
        return transfers


def _described(stream: Stream) -> str:
    return f"the stream {stream.tensor_id} (made at {stream.source.short})"


def _where_transferred(stream: Stream) -> str:
    """The lines of the loops around a stream's transfers or, if there are none, of the transfers themselves."""
    users, loops, transfers = set[Graph](), list[str](), list[str]()
    for graph in callees_first(stream.ir.main_graph):
        for op in graph.ops:
            if op.channel is stream or not users.isdisjoint(op.called_graphs):
                users.add(graph)
                (loops if op.family is Family.REPEAT else transfers).append(op.source.short)
    return f"{'in the loop ' * bool(loops)}at {name_some(list(dict.fromkeys(loops or transfers)))}"


def accepts(wanted: dtypes.dtype, given: dtypes.dtype) -> bool:
    """Whether a stream or variable takes an array of this dtype. bfloat16 is a float32 without its low bits."""
    return given is wanted or (given is dtypes.bfloat16 and wanted is dtypes.float32)


def _converted(stream: Stream, value: Any, dtype: dtypes.dtype | None) -> Array:
    try:
        return to_numpy(value, dtype, copy=False)
    except ValueError as error:
        raise ValueError(f"the data for {_described(stream)} is refused: {error}") from None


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
