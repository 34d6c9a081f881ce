"""What an executor tells of its program and its last call."""

from __future__ import annotations

import datetime

import torch

import popxl
from poptorch.errors import Error, as_poptorch_errors, require
from poptorch.executable import CallTimes, Executable
from poptorch.options import Options

Latency = tuple[float, float, float]


class Inspection:
    """The calls of a `PoplarExecutor` that change nothing.

    The timing calls share the measured time of the last call evenly among its micro-batches. A latency is the least,
    the greatest and the mean number of seconds for one.
    """

    _options: Options
    _executable: Executable | None = None

    def getTensorNames(self) -> list[str]:
        """Every name that `Options.anchorTensor` can take."""
        require(self._executable, "the model must be compiled before its tensors have names")
        return list(self._compiled("getTensorNames").program.tensor_names)

    @as_poptorch_errors()
    def getAnchoredTensor(self, short_name: str) -> torch.Tensor:
        """The value in the last call of a tensor that was anchored under this name."""
        known = list(self._options.anchored_tensors)
        require(short_name in known, f"no tensor is anchored as {short_name!r}. The options anchor {known}")
        return self._compiled("getAnchoredTensor").program.anchored(short_name)

    @property
    def ir(self) -> popxl.Ir:
        """The compiled step."""
        return self._compiled("ir").program.ir

    @as_poptorch_errors()
    def profile(self, chip: str | popxl.Chip | None = None) -> popxl.Profile:
        """The IPU model's estimate of one call, as `popxl.estimate` gives it. It runs nothing and needs no device."""
        return self._compiled("profile").program.profile(chip)

    @as_poptorch_errors()
    def cycleCount(self) -> int:
        """The IPU model's estimate of the last call's cycles on replica 0. It needs `Options.logCycleCount(True)`."""
        if not self._options._Popart.options.get("instrumentWithHardwareCycleCounter"):
            raise Error("cycle counting is off: turn it on with Options.logCycleCount(True)")
        if self._executable is None or self._executable.times is None:
            raise Error("there is no cycle count until the model has been called")
        return self._executable.program.cycles

    def compilationTime(self) -> datetime.timedelta:
        """How long tracing and compiling took."""
        return self._compiled("compilationTime").compilation_time

    def getPerfCounters(self) -> dict[str, list[list[float]]]:
        """For each of four events and each input or result, a time in seconds for each micro-batch transferred."""
        if self._executable is None:
            return {event: [[]] for event in CallTimes._fields}
        times, (micro_batches, results) = self._executable.times, self._executable.program.transfers
        inputs = [micro_batches] * len(self._executable.call.inputs)

        def spread(event: str, count: int) -> list[float]:
            if times is None:
                return []
            period, offset = times.output_complete - times.input, getattr(times, event) - times.input
            total = max(micro_batches, count)
            return [
                times.input + (((i + 1) * total // count - 1) * period + offset) / total for i in range(count)
            ]

        return {
            event: [spread(event, count) for count in (inputs if event.startswith("input") else results)]
            for event in CallTimes._fields
        }

    def getHostIpuLatency(self) -> Latency:
        """From the start of an input's transfer to its end."""
        return self._latency("input", "input_complete")

    def getComputeLatency(self) -> Latency:
        """From the end of an input's transfer to the start of a result's."""
        return self._latency("input_complete", "output")

    def getIpuHostLatency(self) -> Latency:
        """From the start of a result's transfer to its end."""
        return self._latency("output", "output_complete")

    def getLatency(self) -> Latency:
        """From the start of an input's transfer to the end of a result's."""
        return self._latency("input", "output_complete")

    def _latency(self, first: str, last: str) -> Latency:
        if self._executable is None or (times := self._executable.times) is None:
            return 0.0, 0.0, 0.0
        seconds = (getattr(times, last) - getattr(times, first)) / max(
            self._executable.program.transfers[0], 1
        )
        return seconds, seconds, seconds

    def _compiled(self, action: str) -> Executable:
        if self._executable is None:
            raise Error(f"{action} needs a compiled model: call the executor, or its compile(), first")
        return self._executable
