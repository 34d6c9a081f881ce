"""Returns the values of one tensor to the host."""

from __future__ import annotations

import math

import numpy as np

import popxl
from popxl import Tensor, TensorSpec, ops
from popxl.errors import CoreError
from popxl.ops.utils import cast_if_needed
from popxl_addons.trainer.plan import Output, StepPlan


class OutputStream:
    """One output of a step. The step makes it before its loops, calls `record` in them, and `finish` after them.

    Attributes:
        spec: The tensor's type.
        stream: What carries the values. A sum of integers is int64, so that none wraps unseen.
        transfers: How often each replica uses the stream in a run.
        shape: That of a run's values: (iterations, accumulation, replicas), without sizes of 1, then the tensor's.
    """

    def __init__(self, name: str, spec: TensorSpec, output: Output, ipu: int, plan: StepPlan) -> None:
        self.spec, self._output, self._ipu, self._plan = spec, output, ipu, plan
        is_sum = output.mode == "sum"
        if is_sum and spec.dtype is popxl.bool:
            raise CoreError(f"the output {name!r} is bool, so it has no sum. Cast it first")
        series = (plan.device_iterations // output.every, plan.accumulation) if output.mode == "all" else ()
        self.transfers = math.prod(series)
        replicas = popxl.gir().instance_replication_factor
        self.shape = (*(size for size in (*series, replicas) if size > 1), *spec.shape)
        carried = popxl.int64 if is_sum and spec.dtype.is_int and spec.dtype.itemsize < 8 else spec.dtype
        self.stream = popxl.d2h_stream(spec.shape, carried, name)
        self._kept: Tensor | None = None
        self._counter: Tensor | None = None
        dtype = carried.compute_dtype if is_sum else carried
        with popxl.ipu(ipu):
            if plan.synthetic_data:  # a variable, or the compiler would drop the work that nobody sees
                self._kept = popxl.variable(np.zeros(spec.shape), dtype, f"output_{name}")
                popxl.editing.set_role(self._kept, "temporaries")
            elif not series and plan.micro_batches > 1:
                self._kept = ops.init(spec.shape, dtype, f"output_{name}")
            elif output.every > 1:
                self._counter = ops.init((), popxl.uint32, f"count_{name}")

    def record(self, t: Tensor) -> None:
        """Take in the value for one micro-batch."""
        t = cast_if_needed(t, self.stream.dtype)
        if self._kept is not None and self._output.mode == "sum":
            ops.var_updates.accumulate_(self._kept, t)
        elif self._kept is not None:
            ops.var_updates.copy_var_update_(self._kept, t)
        elif self._counter is not None:
            counter = ops.increment_mod_(self._counter, 1, self._output.every)
            store = t.ir.create_graph(lambda value: ops.host_store(self.stream, value), t.spec)
            skip = t.ir.create_empty_graph("skip")
            ops.conditional(ops.equal(counter, popxl.constant(0, popxl.uint32)), store, skip, [t], [])
        else:
            ops.host_store(self.stream, t)

    def finish(self) -> None:
        """Send what was kept."""
        if self._kept is not None and not self._plan.synthetic_data:
            with popxl.ipu(self._ipu):
                ops.host_store(self.stream, cast_if_needed(self._kept, self.stream.dtype))
