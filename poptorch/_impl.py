"""The private names of Graphcore's library that programs use."""

from __future__ import annotations

from typing import Any

from poptorch.executor import PoplarExecutor
from poptorch.tracing.state import is_tracing as isDispatchTracing
from poptorch.weights import suspend

__all__ = ["isDispatchTracing", "rewrapModelIfNecessary", "unwrapModelIfNecessary"]


def unwrapModelIfNecessary(model: Any) -> None:
    """Suspend the implicit copies to a module under training, and give it back its own class."""
    suspend(model.model if isinstance(model, PoplarExecutor) else model, True)


def rewrapModelIfNecessary(model: Any) -> None:
    """Undo `unwrapModelIfNecessary`."""
    suspend(model.model if isinstance(model, PoplarExecutor) else model, False)
