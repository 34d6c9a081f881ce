"""What an executor has while it is compiled."""

from __future__ import annotations

import contextlib
import datetime
from collections.abc import Iterator, Sequence
from time import perf_counter
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn import Module

from poptorch.arguments import CompiledCall
from poptorch.lowering import Program
from poptorch.weights import DeviceCopy


class CallTimes(NamedTuple):
    """When a call began, had its inputs ready, had run, and had its results ready, by `time.perf_counter`."""

    input: float
    input_complete: float
    output: float
    output_complete: float


class Executable:
    """A program, the call that it is for, and its copy of the weights.

    Attributes:
        times: Those of the last call, or None before the first.
    """

    def __init__(
        self, module: Module, call: CompiledCall, program: Program, weights: DeviceCopy, seconds: float
    ) -> None:
        self._modes = [(member, member.training) for member in module.modules()]
        self.call, self.program, self.weights = call, program, weights
        self.compilation_time = datetime.timedelta(seconds=seconds)
        self.times: CallTimes | None = None

    def run(self, given: Sequence[Tensor], start: float) -> Any:
        """Run on a call's tensors, and return its result. `start` is when the call began."""
        call, weights = self.call, self.weights
        tensors = [
            t if type(t) is Tensor and t.is_contiguous() and not t.requires_grad else call.plain(t)
            for t in given
        ]
        with weights.lock:
            weights.before_run()
            ready = perf_counter()
            try:
                results, written = self.program.run(tensors)
            except BaseException:
                weights.recover()
                raise
            finally:
                weights.after_run()  # a signal handler may have read the weights meanwhile
        finished = perf_counter()
        for position, value in written.items():
            tensors[position].copy_(value)
        result = call.result(results)
        self.times = CallTimes(start, ready, finished, perf_counter())
        return result

    def detach(self) -> None:
        """Give up the device, if the program has one, without losing any training."""
        if self.weights.is_ahead:
            self.weights.fetch()
        if self.program.is_attached:
            self.program.detach()

    @contextlib.contextmanager
    def modes_restored(self) -> Iterator[None]:
        """Put each module in the mode that it was compiled in, for a while."""
        current = [(member, member.training) for member, _ in self._modes]
        try:
            for member, mode in self._modes:
                member.training = mode
            yield
        finally:
            for member, mode in current:
                member.training = mode
