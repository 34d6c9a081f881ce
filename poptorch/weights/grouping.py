"""Gives `replicaGrouping` to the parameters that are reached through an executor before it is compiled."""

from __future__ import annotations

import copy
import operator
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from poptorch.enums import CommGroupType, VariableRetrievalMode
from poptorch.errors import Error
from poptorch.weights.classes import own_class, restore, switch
from poptorch.weights.stale import slots_of

_offers: Any = WeakIdKeyDictionary()


class Groupings:
    """One executor's per-replica parameters.

    Attributes:
        by_name: The type, size and retrieval mode of each.
    """

    def __init__(self, module: torch.nn.Module) -> None:
        self.module = module
        self.by_name: dict[str, tuple[CommGroupType, int, VariableRetrievalMode]] = {}

    def offer(self, value: Any) -> None:
        """Let a parameter, or those of a submodule, be grouped for this executor."""
        for parameter in value.parameters() if isinstance(value, torch.nn.Module) else [value]:
            if own_class(parameter) is torch.nn.Parameter:
                parameter.detach()  # a use, since it can have only one class if another executor has trained it
                _offers[parameter] = weakref.ref(self)
                switch(parameter, _Groupable)

    def withdraw(self) -> None:
        """Make the parameters plain again."""
        for slot in slots_of(self.module).values():
            restore(slot.tensor, _Groupable)


def _as_plain(parameter: Any, action: Callable[[], Any]) -> Any:
    restore(parameter, _Groupable)
    try:
        return action()
    finally:
        switch(parameter, _Groupable)


class _Groupable:
    def replicaGrouping(
        self: Any, comm_group_type: CommGroupType, shards: int, variable_retrieval_mode: VariableRetrievalMode
    ) -> None:
        """Say that axis 0 of this parameter holds one value for each group of `shards` replicas."""
        groupings = _offers[self]()
        slots = slots_of(groupings.module) if groupings else {}
        name = next((name for name, slot in slots.items() if slot.tensor is self), None)
        if name is None:
            raise Error(
                "replicaGrouping needs a parameter of an executor, as in executor.weight.replicaGrouping(...)"
            )
        if self.ndim == 0:
            raise Error(f"{name} is a scalar, so it has no axis 0 to hold a value for each group of replicas")
        mode = VariableRetrievalMode(variable_retrieval_mode)
        groupings.by_name[name] = CommGroupType(comm_group_type), operator.index(shards), mode

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return _as_plain(self, lambda: copy.deepcopy(self, memo))

    def __repr__(self) -> str:
        return str(_as_plain(self, lambda: repr(self)))
