"""What a module gains while it has a training executor."""

from __future__ import annotations

import gc
import weakref
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from poptorch.weights.classes import own_class, replace_class, restore, switch
from poptorch.weights.stale import TABLES, unwatched

_trainers: Any = WeakIdKeyDictionary()


def trainer_of(module: Any) -> Any:
    """A module's training executor, or None."""
    reference = _trainers.get(module) if isinstance(module, torch.nn.Module) else None
    return reference and reference()


def wrap(module: torch.nn.Module, executor: Any) -> None:
    """Make an executor the module's one trainer."""
    if trainer_of(module) is executor:
        return
    if trainer_of(module) is not None:
        gc.collect()  # the other may be unreachable, but in a cycle
        if trainer_of(module) is not None:
            raise RuntimeError(
                "this module is already wrapped by a training executor. Call destroy() on that one, or on the module"
            )
    _trainers[module] = weakref.ref(executor)
    switch(module, _UnderTraining)


def unwrap(module: torch.nn.Module, executor: Any) -> None:
    """Undo `wrap`, unless the module has another trainer by now."""
    if trainer_of(module) in (None, executor):
        _trainers.pop(module, None)
        restore(module, _UnderTraining)


def set_suspended(module: Any, suspends: bool) -> None:
    """Hide or show again what a module has gained, while it keeps its trainer."""
    if trainer_of(module) is not None:
        (restore if suspends else switch)(module, _UnderTraining)


def is_suspended(module: torch.nn.Module) -> bool:
    """Whether a module under training has its own class."""
    return type(module) is own_class(module)


def shallow_copy(module: torch.nn.Module) -> torch.nn.Module:
    """A module with the same weights, submodules and hooks, but plain attributes of its own."""
    copy: torch.nn.Module = object.__new__(own_class(module))
    vars(copy).update(vars(module), **{name: unwatched(vars(module)[name]) for name in TABLES})
    return copy


class _UnderTraining:
    def destroy(self) -> None:
        """Destroy this module's training executor."""
        if (executor := trainer_of(self)) is not None:
            executor.destroy()

    def copyWeightsToHostIfNeeded(self) -> bool:
        """Bring back the trained weights if the module lacks them, and say whether it did."""
        executor = trainer_of(self)
        return executor is not None and bool(executor.copyWeightsToHostIfNeeded())

    # Pickle and Hugging Face's models go by this, and so never learn of the subclass.
    __class__ = property(own_class, lambda self, kind: replace_class(self, kind, _UnderTraining))

    def __reduce_ex__(self, protocol: Any) -> Any:
        kind = own_class(self)
        function, arguments, *rest = kind.__reduce_ex__(self, protocol)
        return function, tuple(kind if argument is type(self) else argument for argument in arguments), *rest
