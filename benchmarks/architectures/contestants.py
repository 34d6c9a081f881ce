"""One SGD step of an architecture, on poptorch and on PyTorch."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from functools import partial
from typing import Any

from benchmarks.contest import OURS, THREADS, Contestant, Step

ARCHITECTURES = ("llama", "bert", "vit", "whisper", "resnet", "mobilenet", "lstm", "graph")
PEERS = ("torch_eager", "torch_compile")
_RATE = 0.01


def on_poptorch(module: Any, batch: tuple[Any, ...]) -> Step:
    """The step, as a PopTorch user would write it."""
    import poptorch

    options = poptorch.Options().useIpuModel(True)
    trainer = poptorch.trainingModel(module, options, poptorch.optim.SGD(module.parameters(), _RATE))
    return lambda: trainer(*batch).numpy()


def _on_torch(module: Any, batch: tuple[Any, ...], compiled: bool) -> Step:
    import torch

    torch.set_num_threads(THREADS)
    module = module.to(memory_format=torch.channels_last)
    batch = tuple(t.contiguous(memory_format=torch.channels_last) if t.ndim == 4 else t for t in batch)
    optimiser = torch.optim.SGD(module.parameters(), _RATE, fused=True)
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
    return lambda: build(*create(architecture, getattr(torch, dtype)))


def contestant(architecture: str, name: str, dtype: str) -> Contestant:
    """It is measured from before the module is made, with the frameworks imported."""
    return Contestant(partial(_prepare, architecture, name, dtype), (2e-2 if dtype == "float16" else 1e-3, 0))
