"""Compares two programs, or one under two settings, op by op."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from popxl import dtypes
from popxl._ir import DeviceToHostStream, Family, HostToDeviceStream, Ir, Stream, Tensor
from popxl._ir.graph import callees_first, ops_under
from popxl._ir.streams import streams_of
from popxl.compiler import CompilationOptions
from popxl.dtype_sets import FLOATS, numeric_dtype
from popxl.session import Session
from popxl.session.devices import DeviceInfo
from popxl.session.session import connection_of
from popxl.testing.pairing import in_model_order
from popxl.testing.parting import SIDES, Parting, Tolerance, located
from popxl.testing.running import build, host_array, set_options
from popxl.testing.tolerances import check_tolerances, epsilon, typical_size
from popxl.utils import Array, to_numpy

_STEPS = 10  # of the coarsest dtype, which two programs that round differently may be apart


class Variant:
    """A program with settings, as one side of `assert_same`.

    Args:
        program: An Ir, or a function as for `evaluate`.
        dtype: For a function, the dtype that its float arguments are cast to.
        device: As a Session's `device_desc`.
        options: As for a Session. They choose the back end and its optimisations.
        ir_options: Any of `ir.options`. An Ir has them only while it is compiled.
    """

    def __init__(
        self,
        program: Ir | Callable[..., Any],
        /,
        *,
        dtype: dtypes.DTypeLike | None = None,
        device: str | DeviceInfo = "cpu",
        options: CompilationOptions | None = None,
        **ir_options: Any,
    ) -> None:
        if not isinstance(program, Ir) and not callable(program):
            raise TypeError(f"a program is an Ir or a function of tensors, not {type(program).__name__}")
        if isinstance(program, Ir) and dtype is not None:
            raise ValueError("an Ir's dtypes are fixed: build a second Ir, or give a function")
        self.dtype = None if dtype is None else dtypes.dtype.as_dtype(dtype)
        if self.dtype is not None and self.dtype not in FLOATS:
            raise ValueError(f"dtype must be float16, bfloat16, float32 or float64, not {self.dtype.name}")
        set_options(Ir(), ir_options)  # so that a bad one is refused at this line
        self.program, self.device, self.options, self.ir_options = program, device, options, ir_options


@contextlib.contextmanager
def _with_options(ir: Ir, ir_options: Mapping[str, Any]) -> Iterator[None]:
    before = {name: copy.copy(getattr(ir.options, name)) for name in ir_options}
    try:
        set_options(ir, ir_options)
        yield
    finally:
        set_options(ir, before)


def _cast(data: Any, dtype: dtypes.dtype | None, name: str) -> Array:
    array = host_array(data, name, downcast=False)
    is_float = dtype in FLOATS and dtypes.dtype.as_dtype(array) in FLOATS
    return to_numpy(array, dtype if is_float else None, copy=False)


def _inputs_of(ir: Ir, data: Sequence[Any]) -> dict[HostToDeviceStream, Any]:
    """The data for an Ir's streams: arrays in their order, or one dict by stream or by name."""
    streams = list(streams_of(callees_first(ir.main_graph), HostToDeviceStream))
    if len(data) == 1 and isinstance(data[0], Mapping):
        given = {key.tensor_id if isinstance(key, Stream) else key: value for key, value in data[0].items()}
        given |= data[0]
        if missing := [s.tensor_id for s in streams if s.tensor_id not in given]:
            raise ValueError(f"the dict has no data for the streams {', '.join(missing)}")
        data = [given.get(stream, given[stream.tensor_id]) for stream in streams]
    if len(data) != len(streams):
        names = ", ".join(stream.tensor_id for stream in streams) or "none"
        raise TypeError(f"an Ir needs an array for each stream that it loads ({names}), but got {len(data)}")
    return {
        s: _cast(value, s.dtype, s.tensor_id) if s.dtype in FLOATS else value
        for s, value in zip(streams, data, strict=True)
    }


def _variables_on_device(session: Session) -> dict[Tensor, Array]:
    """A row for each replica. Fetching them as usual would change the Ir's own values."""
    connection = connection_of(session)
    found = {}
    for t, buffer in connection.program.variables.items():
        rows = np.empty((connection.program.replicas, buffer.size), t.dtype.as_numpy())
        for replica, row in enumerate(rows):
            connection.state.executable.read(buffer, replica, 0, row)
        found[t] = rows.view(numeric_dtype(t.dtype)).reshape(len(rows), *t.shape)
    return found


class _Run:
    """One side's outputs and final variables, and every value behind them."""

    def __init__(self, variant: Variant, data: Sequence[Any], replicas: int) -> None:
        if isinstance(variant.program, Ir):
            ir, inputs = variant.program, _inputs_of(variant.program, data)
        else:
            arrays = [_cast(given, variant.dtype, f"array {k}") for k, given in enumerate(data)]
            ir, inputs, _ = build(variant.program, arrays, replicas, False, variant.ir_options)
        self.replicas = ir.instance_replicas
        self.ops = list(ops_under(ir.main_graph))
        self.dtypes = {t.dtype for op in self.ops for t in op.outputs if epsilon(t.dtype)}
        # Watching keeps ops from being fused, so the outputs come from a run without it.
        with _with_options(ir, variant.ir_options):
            plain, watching = (
                Session(ir, variant.device, False, options=variant.options, watch=watch)
                for watch in (None, "*")
            )
        with plain:
            self.outputs = {s: array.view(numeric_dtype(s.dtype)) for s, array in plain.run(inputs).items()}
            self.variables = _variables_on_device(plain)
        with watching:
            watching.run(inputs)
        self.values = list(watching.watched.in_order())

    def scale(self, stream: DeviceToHostStream) -> float:
        """As `Parting.scale`, for what a stream carries."""
        sums = [op.inputs[0].producer for op in self.ops if op.channel is stream]
        terms = {op.inputs[0] for op in sums if op is not None and op.family is Family.REDUCTION}
        return max(
            (typical_size(e.value.astype(float), 0) for e in self.values if e.tensor in terms), default=0
        )


def _output_fault(first: _Run, second: _Run, tolerance: Tolerance) -> str | None:
    """Streams pair by name if both sides have the same names, and otherwise in order."""
    a, b = list(first.outputs), list(second.outputs)
    if len(a) != len(b):
        return f"the first has {len(a)} outputs, and the second {len(b)}"
    by_name = {stream.tensor_id: stream for stream in b}
    if by_name.keys() == {stream.tensor_id for stream in a}:
        b = [by_name[stream.tensor_id] for stream in a]
    for index, (stream, other) in enumerate(zip(a, b, strict=True)):
        x, y, scale = first.outputs[stream], second.outputs[other], first.scale(stream)
        if x.squeeze().shape != y.squeeze().shape:
            return f"output {index} has the shape {x.shape} in the first, and {y.shape} in the second"
        if tolerance.excess(x, y, scale).any():
            return f"in output {index}, {tolerance.describe(x, y, scale)}"
    return None


def _variable_fault(first: _Run, second: _Run, tolerance: Tolerance) -> str | None:
    """Variables pair if they start alike, and have the same name or no other candidate."""
    ours, theirs = (
        {e.tensor: e.value for e in run.values if e.tensor in run.variables} for run in (first, second)
    )
    by_name = {t.name: t for t in theirs}
    for t, start in ours.items():
        candidates = [by_name[t.name]] if t.name in by_name else theirs
        alike = [u for u in candidates if u.shape == t.shape and not tolerance.excess(start, theirs[u]).any()]
        if len(alike) == 1:
            a, b = (
                rows if len(rows) > 1 else rows[0]
                for rows in (first.variables[t], second.variables[alike[0]])
            )
            if tolerance.excess(a, b).any():
                return f"in the variable `{t.name}`, {tolerance.describe(a, b)}"
    return None


def _failure(first: _Run, second: _Run, tolerance: Tolerance) -> str | None:
    output_fault = _output_fault(first, second, tolerance) or _variable_fault(first, second, tolerance)
    accounts = []
    for replica in first.replicas:
        runs = [in_model_order(e for e in run.values if e.replica == replica) for run in (first, second)]
        parting = Parting(runs[0], runs[1], tolerance)
        if (output_fault or parting.is_proven) and (account := parting.first()):
            accounts.append(account)
    if accounts:
        outcome = (
            f"The results differ too: {output_fault.splitlines()[0].rstrip(':')}"
            if output_fault
            else "The results agree"
        )
        return f"the programs part at {min(accounts, key=lambda account: account[0])[1]}\n{outcome}."
    if output_fault:
        return (
            f"the results differ: {output_fault}\nNo op's result differs while all are watched. Either the programs "
            "store different tensors, or the fault is in an optimisation, such as fusion, that watching prevents."
        )
    if any((array != array).any() for array in first.outputs.values()):
        origin = next((located(e) for e in first.values if (e.value != e.value).any()), "an output")
        return f"both programs give NaN, which shows no agreement. The first NaN is where {origin}"
    return None


def assert_same(
    first: Ir | Callable[..., Any] | Variant,
    second: Ir | Callable[..., Any] | Variant,
    /,
    *arrays: Any,
    replicas: int = 1,
    rtol: float | None = None,
    atol: float | None = None,
) -> None:
    """Run two programs once on the same data, and raise an AssertionError at the first op at which they part.

    The error gives the op's line, its callers, the loop iteration or micro-batch, both values and their difference.
    The programs may differ in casts, copies, IPUs, graphs and pipelining. Where they take different ways to the same
    value, only that value counts. No variable changes. Every value of both runs is held in memory.

    Args:
        first: An Ir, a function as for `evaluate`, or a `Variant` of either.
        second: The same.
        arrays: A function's arguments, or the data for an Ir's input streams in the order that they were made. For
            two Irs it may be one dict, by stream or by the stream's name.
        replicas: For functions, as in `evaluate`.
        rtol: The difference allowed, relative to the element. The default is 1e-4. If the sides differ in dtypes or in
            `options`, it is at least ten steps of the coarsest dtype: 1e-2 for float16.
        atol: The difference allowed beyond that. The default is `rtol` of the tensor's median magnitude.
    """
    __tracebackhide__ = True
    check_tolerances(rtol, atol)
    variants = [side if isinstance(side, Variant) else Variant(side) for side in (first, second)]
    a, b = (_Run(variant, arrays, replicas) for variant in variants)
    if a.replicas != b.replicas:
        raise ValueError(
            f"the first program has {len(a.replicas)} replicas, but the second {len(b.replicas)}"
        )
    for run, side in zip((a, b), SIDES, strict=True):
        if not run.outputs and not any(op.modified_inputs for op in run.ops):
            raise ValueError(f"the {side} program stores and writes nothing, so there is nothing to compare")
    if rtol is None:
        rounds_alike = a.dtypes == b.dtypes and variants[0].options == variants[1].options
        rtol = max(
            [1e-4, *(() if rounds_alike else (_STEPS * epsilon(d) for d in (a.dtypes | b.dtypes) & FLOATS))]
        )
    with np.errstate(all="ignore"):
        failure = _failure(a, b, Tolerance(rtol, atol))
    if failure:
        raise AssertionError(failure)
