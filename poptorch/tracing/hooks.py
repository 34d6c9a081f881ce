"""The functions that are called around each trace."""

from __future__ import annotations

import contextlib
from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.hooks import RemovableHandle

__all__ = ["registerPostCompileHook", "registerPreCompileHook"]

Hooks = OrderedDict[int, Callable[[], Any]]

_before: Hooks = OrderedDict()
_after: Hooks = OrderedDict()


def _register(hooks: Hooks, hook: Callable[[], Any]) -> RemovableHandle:
    if not callable(hook):
        raise RuntimeError(f"a compile hook must be callable, but is {hook!r}")
    handle = RemovableHandle(hooks)
    hooks[handle.id] = hook
    return handle


def registerPreCompileHook(hook: Callable[[], Any]) -> RemovableHandle:
    """Have a function called before any model is traced, until the handle's `remove()`."""
    return _register(_before, hook)


def registerPostCompileHook(hook: Callable[[], Any]) -> RemovableHandle:
    """Have a function called after any model is traced, even if that fails, until the handle's `remove()`."""
    return _register(_after, hook)


@contextlib.contextmanager
def compile_hooks() -> Iterator[None]:
    """Call the hooks around a block. They may add or remove hooks."""
    try:
        for hook in list(_before.values()):
            hook()
        yield
    finally:
        for hook in list(_after.values()):
            hook()
