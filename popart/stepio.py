"""How a session gets and returns arrays."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any


def _by_id(arrays: Mapping[str, Any], what: str) -> dict[str, Any]:
    if not isinstance(arrays, Mapping):
        raise TypeError(f"the {what} must be a dict from tensor id to array, not {type(arrays).__name__}")
    return dict(arrays)


class PyStepIO:
    """The arrays for one run, by tensor id. The outputs are filled in place."""

    def __init__(self, inputs: Mapping[str, Any], outputs: Mapping[str, Any]) -> None:
        self.inputs, self.outputs = _by_id(inputs, "inputs"), _by_id(outputs, "outputs")
        self.checks_sizes = True

    def enableRuntimeAsserts(self, enable: bool) -> None:
        """Without them an array may have any size. One that is too short is used again from its start."""
        self.checks_sizes = bool(enable)


class PyStepIOCallback:
    """Functions that a run calls for each tensor, micro-batch and replica, at the moment of the transfer.

    Args:
        input_callback: Takes an id and `prefetch`, which is always false here, and returns an array.
        input_complete_callback: Takes the id, once that array has been read.
        output_callback: Takes an id, and returns the array to fill.
        output_complete_callback: Takes the id, once that array has been filled.
    """

    def __init__(
        self,
        input_callback: Callable[[str, bool], Any],
        input_complete_callback: Callable[[str], object],
        output_callback: Callable[[str], Any],
        output_complete_callback: Callable[[str], object],
    ) -> None:
        self.input_callback, self.input_complete_callback = input_callback, input_complete_callback
        self.output_callback, self.output_complete_callback = output_callback, output_complete_callback
        for name, callback in vars(self).items():
            if not callable(callback):
                raise TypeError(f"{name} must be a function, not {callback!r}")


class PyWeightsIO:
    """Arrays by the id of their weight, for `readWeights` and `writeWeights`."""

    def __init__(self, weights: Mapping[str, Any]) -> None:
        self.arrays = _by_id(weights, "weights")
