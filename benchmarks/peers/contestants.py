"""Each framework's entry for a workload."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from functools import partial

import numpy as np

from benchmarks.contest import OURS_HALF, Contestant, Step
from benchmarks.peers.workloads import WORKLOADS

PEERS = ("torch_eager", "torch_compile", "jax_jit")
_OPTIONS = {OURS_HALF: {"half": True}, "torch_compile": {"compiled": True}}


def _prepare(workload: str, name: str) -> Callable[[], Step]:
    w = WORKLOADS[workload]
    weights, cache, inputs = w.data()
    if name == OURS_HALF:
        inputs = [array.astype(np.float16) if array.dtype == np.float32 else array for array in inputs]
    framework = importlib.import_module(f"benchmarks.peers.on_{name.partition('_')[0]}")
    return lambda: partial(framework.build(w, weights, cache, **_OPTIONS.get(name, {})), inputs)


def contestant(workload: str, name: str) -> Contestant:
    """It is measured from NumPy weights, with the framework imported."""
    entry = Contestant(partial(_prepare, workload, name))
    return entry._replace(tolerances=(2e-2, 2e-2)) if name == OURS_HALF else entry
