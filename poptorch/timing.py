"""An executor's timing calls. They share the measured time of the last call evenly among its micro-batches."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from poptorch.executable import Executable

Latency = tuple[float, float, float]


class CallTimes(NamedTuple):
    """When a call began, had its inputs ready, had run, and had its results ready, by `time.perf_counter`."""

    input: float
    input_complete: float
    output: float
    output_complete: float


class Timings:
    """Each latency is the least, the greatest and the mean number of seconds for a micro-batch."""

    _executable: Executable | None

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
