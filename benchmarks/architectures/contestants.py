"""One SGD step of an architecture, on poptorch and on PyTorch."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from functools import partial
from typing import Any

from benchmarks.contest import OURS, THREADS, Contestant, Step

# Each with a learning rate at which one step moves the loss well beyond the tolerances, so a wrong gradient shows.
ARCHITECTURES = {
    "llama": 0.03,
    "bert": 0.1,
    "vit": 0.001,
    "whisper": 0.1,
    "resnet": 0.001,
    "mobilenet": 0.0001,
    "lstm": 1.0,
    "graph": 0.3,
}
PEERS = ("torch_eager", "torch_compile")


def on_poptorch(module: Any, batch: tuple[Any, ...], rate: float) -> Step:
    """The step, as a PopTorch user would write it."""
    import poptorch

    options = poptorch.Options().useIpuModel(True)
    trainer = poptorch.trainingModel(module, options, poptorch.optim.SGD(module.parameters(), rate))
    return lambda: trainer(*batch).numpy()


def _on_torch(module: Any, batch: tuple[Any, ...], rate: float, compiled: bool) -> Step:
    import torch

    torch.set_num_threads(THREADS)
    module = module.to(memory_format=torch.channels_last)
    batch = tuple(t.contiguous(memory_format=torch.channels_last) if t.ndim == 4 else t for t in batch)
    # In float16, PyTorch 2.13's fused kernel gives another result than its plain one.
    is_fused = next(module.parameters()).dtype == torch.float32
    optimiser = torch.optim.SGD(module.parameters(), rate, fused=is_fused)
    forward = torch.compile(module, dynamic=False) if compiled else module

    def step() -> Any:
        optimiser.zero_grad()
        (loss := forward(*batch)).backward()
        optimiser.step()
        return loss.detach().numpy()

    return step


def _prepare(architecture: str, name: str, dtype: str) -> Callable[[], Step]:
    import torch

    from benchmarks.architectures.models import create

    if name == OURS:
        importlib.import_module("poptorch")
    build = on_poptorch if name == OURS else partial(_on_torch, compiled=name == "torch_compile")
    return lambda: build(*create(architecture, getattr(torch, dtype)), ARCHITECTURES[architecture])


def contestant(architecture: str, name: str, dtype: str) -> Contestant:
    """It is measured from before the module is made, with the frameworks imported."""
    return Contestant(partial(_prepare, architecture, name, dtype), (0, 2e-2 if dtype == "float16" else 2e-3))
