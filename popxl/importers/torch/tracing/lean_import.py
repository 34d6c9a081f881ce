"""Imports PyTorch's tracer without networkx, which takes over 10 MB and which only its partitioner calls."""

from __future__ import annotations

import contextlib
import functools
import importlib
import sys
import types
from typing import Any

_NAME = "networkx"
_ITS_USER = "torch._functorch._activation_checkpointing.knapsack_evaluator"


def _imported(attribute: str) -> Any:
    return getattr(importlib.import_module(_NAME), attribute)


@functools.cache
def defer_networkx() -> None:
    """Give the modules of PyTorch that import it a stand-in, which imports it when it is first used."""
    stand_in = types.ModuleType(_NAME)
    vars(stand_in)["DiGraph"] = Any  # for their annotations
    if sys.modules.setdefault(_NAME, stand_in) is stand_in:
        try:
            with contextlib.suppress(ImportError, AttributeError):  # another PyTorch may need more of it
                importlib.import_module(_ITS_USER)
        finally:
            del sys.modules[_NAME], vars(stand_in)["DiGraph"]
            vars(stand_in)["__getattr__"] = _imported
