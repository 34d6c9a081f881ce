"""Notices the first use of a module's weights after training has left them behind.

Only while they are stale do the tensors have another class, and the modules other dicts. The first use puts all that
back before it goes on, so copies, pickles and state dicts never see any of it.
"""

from __future__ import annotations

import copy
import sys
import weakref
from collections import UserDict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Parameter
from torch.utils._pytree import tree_leaves

from poptorch.weights.classes import own_class, restore, switch

TABLES = ("_parameters", "_buffers")

# What optimisers, schedulers and `zero_grad` ask at every step. None of it depends on the values.
_PROPERTIES = ("shape", "dtype", "device", "layout", "ndim", "requires_grad", "is_leaf", "grad", "_version")
_METADATA = {getattr(Tensor, name).__get__ for name in _PROPERTIES}
_METADATA |= {Tensor.size, Tensor.dim, Tensor.numel, Tensor.__len__, Tensor.__hash__}

_watches: weakref.WeakSet[Watch] = weakref.WeakSet()


class Slot(NamedTuple):
    """Where a module holds a parameter or buffer."""

    table: dict[str, Any]
    key: str
    tensor: Tensor


def slots_of(module: torch.nn.Module) -> dict[str, Slot]:
    """The parameters and buffers of a module tree, by name. This does not count as a use."""
    return {
        f"{path}.{key}" if path else key: Slot(table, key, tensor)
        for path, _, _, table in _tables(module)
        for key, tensor in table.items()
        if tensor is not None
    }


def unwatched(table: Any) -> Any:
    """A module's own dict of parameters or buffers."""
    return table.table if isinstance(table, _StaleTable) else table


def _tables(module: torch.nn.Module) -> Iterator[tuple[str, dict[str, Any], str, Any]]:
    for path, member in module.named_modules():
        for name in TABLES:
            yield path, vars(member), name, unwatched(vars(member)[name])


class Watch:
    """Calls `on_use` at each use of a module's weights between `start` and `stop`."""

    def __init__(self, on_use: Callable[[], object]) -> None:
        self.on_use = on_use
        self.tensors: dict[int, Tensor] = {}
        self._tables: list[tuple[dict[str, Any], str]] = []

    def start(self, module: torch.nn.Module) -> None:
        """Watch the weights that the module has now."""
        _watches.add(self)
        for _, attributes, name, table in _tables(module):
            tensors = {id(tensor): tensor for _, tensor in table.items() if tensor is not None}
            self.tensors |= tensors
            if tensors and isinstance(table, dict):
                self._tables.append((attributes, name))
                attributes[name] = _StaleTable(table, weakref.ref(self))
        for tensor in self.tensors.values():
            switch(tensor, _StaleTensor)

    def stop(self) -> None:
        """Leave the module as it was."""
        for tensor in self.tensors.values():
            restore(tensor, _StaleTensor)
        for attributes, name in self._tables:
            attributes[name] = unwatched(attributes[name])
        self.tensors, self._tables = {}, []


def notice_use(values: list[Any]) -> None:
    """Bring up to date those of these values that are stale weights."""
    for watch in list(_watches):
        if any(id(value) in watch.tensors for value in values):
            watch.on_use()


def _as_plain(tensor: Any, action: Callable[[], Any]) -> Any:
    """Use a tensor in a way that would record its class."""
    notice_use([tensor])
    is_still_stale = type(tensor) is not own_class(
        tensor
    )  # the user has replaced the copy with something else
    restore(tensor, _StaleTensor)
    try:
        return action()
    finally:
        if is_still_stale:
            switch(tensor, _StaleTensor)


class _StaleTensor:
    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function not in _METADATA:
            values = tree_leaves((args, kwargs))
            notice_use(values)
            if all(type(value) is own_class(value) for value in values) and any(
                type(v) is cls.__base__ for v in values
            ):
                return function(*args, **kwargs)
        with torch._C.DisableTorchFunctionSubclass():
            return function(*args, **kwargs)

    def detach(self: Any) -> Any:
        detached = Tensor.detach(self)
        # `nn.Parameter(self)` has seen the subclass, and now demands a result of the class that the use has restored.
        is_rewrapped = sys._getframe(1).f_code is Parameter.__new__.__code__ and type(self) is Parameter
        return Parameter(detached, False) if is_rewrapped else detached

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return _as_plain(self, lambda: copy.deepcopy(self, memo))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _as_plain(self, lambda: self.__reduce_ex__(protocol))

    def __repr__(self) -> str:
        return str(_as_plain(self, lambda: repr(self)))


class _StaleTable(UserDict[str, Any]):
    """Stands for a module's dict of parameters or buffers. Asking whether it has a name is not a use."""

    def __init__(self, table: dict[str, Any], watch: weakref.ref[Watch]) -> None:
        self.table, self._watch = table, watch

    @property
    def data(self) -> dict[str, Any]:  # type: ignore[override]
        if (watch := self._watch()) is not None:
            watch.on_use()
        return self.table

    def __contains__(self, key: object) -> bool:
        return key in self.table

    def copy(self) -> Any:
        return self.data.copy()

    __copy__ = copy

    def __reduce_ex__(self, protocol: Any) -> Any:
        return type(self.table), (), None, None, iter(self.data.items())
