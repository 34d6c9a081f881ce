"""Time what a poptorch call adds to its session's run, for small models with few and with many parameters."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import nn

import poptorch
from benchmarks.timing import interleaved
from popxl.extending import run_in_order


class _Model(nn.Module):
    def __init__(self, layers: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(*(nn.Linear(8, 8) for _ in range(layers)))

    def forward(self, x: torch.Tensor, target: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        y = self.layers(x)
        return y, nn.functional.mse_loss(y, target)


def _measure(wrap: Any, layers: int) -> None:
    executor, (x, target) = wrap(_Model(layers)), torch.randn(2, 4, 8)
    executor(x, target)
    session = executor._executable.program.session
    inputs = [np.zeros(stream.shape, np.float32) for stream in session.expected_inputs()]
    outputs = list(session.create_host_outputs().values())
    calls = {"run": lambda: run_in_order(session, inputs, outputs), "call": lambda: executor(x, target)}
    if (optimizer := executor._optimizer) is not None:

        def set_rate() -> None:
            optimizer.param_groups[0]["lr"] *= 0.999
            executor.setOptimizer(optimizer)

        calls["set"] = set_rate
    us = {name: seconds * 1e6 for name, seconds in interleaved(calls).items()}
    setting = f" setOptimizer takes {us['set']:.0f} us." if "set" in us else ""
    print(
        f"{wrap.__name__}, {2 * layers} parameters: a call takes {us['call']:.0f} us, which is "
        f"{us['call'] - us['run']:.0f} us more than a bare run on ready arrays.{setting}"
    )


def main() -> None:
    """Print the times."""
    for wrap in (poptorch.inferenceModel, poptorch.trainingModel):
        for layers in (2, 150):
            _measure(wrap, layers)


if __name__ == "__main__":
    main()
