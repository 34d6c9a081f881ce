"""Returns the values of one tensor to the host."""

from __future__ import annotations

import math

import numpy as np

import popxl
from popart.dataflow import AnchorReturnType
from popart.enums import AnchorReturnTypeId
from popart.lowering.loops import Loops
from popart.lowering.settings import Settings
from popxl import Tensor, TensorSpec, ops
from popxl.errors import CoreError
from popxl.ops.utils import cast_if_needed


class Anchor:
    """Make it before the program's loops, call `record` in them, and `finish` after them.

    Attributes:
        stream: What carries the values.
        transfers: How often each replica uses the stream in a run.
        shape: The shape of the user's array.
        dtype: Its type. The stream's integers may be wider, so that none wraps unseen.
    """

    def __init__(
        self,
        name: str,
        spec: TensorSpec,
        dtype: popxl.dtype,
        art: AnchorReturnType,
        ipu: int,
        settings: Settings,
    ) -> None:
        self._art, self._ipu, self._settings = art, ipu, settings
        kind = art.id()
        if kind is AnchorReturnTypeId.Sum and spec.dtype is popxl.bool:
            raise CoreError(f"the anchor {name!r} is bool, so it has no Sum. Cast it first")
        self._period = art.rp() if kind is AnchorReturnTypeId.EveryN else 1
        is_series = kind in (AnchorReturnTypeId.All, AnchorReturnTypeId.EveryN)
        series = (settings.batches // self._period, settings.accumulation) if is_series else ()
        self.transfers = math.prod(series)
        self.shape = (*(size for size in (*series, settings.replicas) if size > 1), *spec.shape)
        is_sum = kind is AnchorReturnTypeId.Sum
        is_total_of_integers = is_sum and spec.dtype.is_int and spec.dtype.itemsize < 8
        carried = popxl.int64 if is_total_of_integers else spec.dtype
        self.dtype, self.stream = dtype, popxl.d2h_stream(spec.shape, carried, name)
        self._kept: Tensor | None = None
        self._counter: Tensor | None = None
        dtype = popxl.float32 if is_sum and carried is popxl.float16 else carried
        with popxl.ipu(ipu):
            if settings.is_synthetic:  # a variable, or the compiler would drop the work that nobody sees
                self._kept = popxl.variable(np.zeros(spec.shape), dtype, f"anchor_{name}")
            elif not is_series and settings.micro_batches > 1:
                self._kept = ops.init(spec.shape, dtype, f"anchor_{name}")
            elif self._period > 1:
                self._counter = ops.init((), popxl.uint32, f"count_{name}")

    def record(self, t: Tensor, loops: Loops) -> None:
        """Take in the value for one micro-batch."""
        t = cast_if_needed(t, self.stream.dtype)
        if self._kept is not None and self._art.id() is AnchorReturnTypeId.Sum:
            ops.var_updates.accumulate_(loops.inside(self._kept), t)
        elif self._kept is not None:
            ops.var_updates.copy_var_update_(loops.inside(self._kept), t)
        elif self._counter is not None:
            counter = ops.increment_mod_(loops.inside(self._counter), 1, self._period)
            store = t.ir.create_graph(lambda value: ops.host_store(self.stream, value), t.spec)
            skip = t.ir.create_empty_graph("skip")
            ops.conditional(ops.equal(counter, popxl.constant(0, popxl.uint32)), store, skip, [t], [])
        else:
            ops.host_store(self.stream, t)

    def finish(self) -> None:
        """Send what was kept."""
        if self._kept is not None and not self._settings.is_synthetic:
            with popxl.ipu(self._ipu):
                ops.host_store(self.stream, cast_if_needed(self._kept, self.stream.dtype))
