"""Blocks, which place ops on IPUs, and name scopes. They do nothing unless a model is being traced."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import textwrap
from collections.abc import Callable, Iterator
from typing import Any

import torch

from poptorch.errors import Error
from poptorch.tracing.state import Scope, current
from popxl.extending import as_ipu

__all__ = ["BeginBlock", "Block", "BlockFunction", "NameScope", "module_repr", "removeBlocks"]


def _checked_ipu(ipu_id: Any) -> int | None:
    try:
        return None if ipu_id is None else as_ipu(ipu_id)
    except (TypeError, ValueError):
        raise Error(f"ipu_id must be None or an integer from 0 up, not {ipu_id!r}") from None


class Block:
    """A context manager whose ops go in one block. After it no block is open, so the next op needs another.

    Args:
        user_id: Its name, for strategies. By default blocks are named "0", "1", ... as they are met.
        ipu_id: Its IPU, unless its `Stage` has one.
    """

    def __init__(self, user_id: str | None = None, ipu_id: int | None = None) -> None:
        self._user_id, self._ipu_id = user_id, _checked_ipu(ipu_id)

    @staticmethod
    def useAutoId() -> None:
        """Count the blocks that have no name from "0" again."""
        if trace := current():
            trace.restart_block_ids()

    @staticmethod
    def start(user_id: str | None = None, ipu_id: int | None = None) -> None:
        """Open a block, which lasts until the next one opens."""
        if trace := current():
            trace.open_block(user_id, _checked_ipu(ipu_id))

    def __enter__(self) -> None:
        Block.start(self._user_id, self._ipu_id)

    def __exit__(self, *_: object) -> None:
        if trace := current():
            trace.annotate(placement=None)


@dataclasses.dataclass(frozen=True)
class _BlockHook:
    """A forward pre-hook that, unlike a closure, can be pickled."""

    user_id: str | None
    ipu_id: int | None

    def __call__(self, module: Any, args: Any) -> None:
        Block.start(self.user_id, self.ipu_id)

    def __repr__(self) -> str:
        return f"BeginBlock(user_id={self.user_id}, ipu_id={self.ipu_id})"


class _Function(torch.nn.Module):  # type: ignore[misc]
    """A plain callable as a module."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.function = function

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)


def _block_hooks(module: Any) -> dict[int, _BlockHook]:
    return {key: hook for key, hook in module._forward_pre_hooks.items() if isinstance(hook, _BlockHook)}


def BeginBlock(layer_to_call: Any, user_id: str | None = None, ipu_id: int | None = None) -> Any:
    """Make each call of a module open a block, which lasts until the next one opens, and return that module.

    A plain callable is wrapped in a module first. The other arguments are those of `Block`.
    """
    hook = _BlockHook(user_id, _checked_ipu(ipu_id))
    if not isinstance(layer_to_call, torch.nn.Module):
        if not callable(layer_to_call):
            raise Error(f"BeginBlock needs a module or a callable, not {type(layer_to_call).__name__}")
        layer_to_call = _Function(layer_to_call)
    for earlier in _block_hooks(layer_to_call).values():
        raise Error(
            f"this {type(layer_to_call).__name__} has {earlier} already: call removeBlocks on it first"
        )
    layer_to_call.register_forward_pre_hook(hook)
    return layer_to_call


def BlockFunction(user_id: str | None = None, ipu_id: int | None = None) -> Callable[[Any], Any]:
    """A decorator that runs a function under `with Block(user_id, ipu_id)`."""
    block = Block(user_id, ipu_id)

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def in_block(*args: Any, **kwargs: Any) -> Any:
            with block:
                return function(*args, **kwargs)

        return in_block

    return decorate


def removeBlocks(module: Any) -> None:
    """Undo `BeginBlock` on a module and on all that it contains."""
    if not callable(getattr(module, "modules", None)):
        raise Error(f"removeBlocks needs a module, not {type(module).__name__}")
    for submodule in module.modules():
        for key in _block_hooks(submodule):
            del submodule._forward_pre_hooks[key]


@contextlib.contextmanager
def blocks_removed(module: Any) -> Iterator[bool]:
    """Undo each `BeginBlock` for the length of a with-block. It yields whether there was any."""
    kept = {each: dict(each._forward_pre_hooks) for each in module.modules() if _block_hooks(each)}
    try:
        removeBlocks(module)
        yield bool(kept)
    finally:
        for each, hooks in kept.items():
            each._forward_pre_hooks.clear()
            each._forward_pre_hooks.update(hooks)


def module_repr(m: Any) -> str:
    """A module's tree as PyTorch prints it, but with each layer listed, and each `BeginBlock` before its module."""
    if m is None:
        return "None"
    title = "".join(f"{hook} " for hook in _block_hooks(m).values()) + m._get_name()
    lines = m.extra_repr().splitlines()
    if not m._modules and len(lines) < 2:
        return f"{title}({''.join(lines)})"
    lines += [f"({name}): {module_repr(child)}" for name, child in m._modules.items()]
    return "\n".join([f"{title}(", *(textwrap.indent(line, "  ") for line in lines), ")"])


class NameScope(contextlib.AbstractContextManager[None]):
    """A context manager that adds a scope to the names of its ops, as reports and `getTensorNames` show them."""

    def __init__(self, name: str) -> None:
        if not isinstance(name, str):
            raise AssertionError(f"a NameScope's name must be a string, not {name!r}")
        self._name = name

    def __enter__(self) -> None:
        if trace := current():
            trace.annotate(scopes=(*trace.annotations.scopes, Scope(self._name, trace.editor.module_path())))

    def __exit__(self, *_: object) -> None:
        if trace := current():
            trace.annotate(scopes=trace.annotations.scopes[:-1])
