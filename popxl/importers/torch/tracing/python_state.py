"""The Python state that a module can reach, which a graph cannot hold: to find what a call changes, and undo it."""

from __future__ import annotations

import collections
import functools
import pickle
import random
import types
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from popxl.extending import is_user_module

_MAX_DEPTH = 5  # of objects and containers below a submodule
_MAX_ARRAY_SIZE = 2**16  # a larger one is data, and too costly to copy
_ABSENT = object()
_EMPTY: dict[Any, Any] = {}
_SCALARS = (type(None), bool, int, float, str, np.generic)
_GENERATORS: dict[type, tuple[Callable[[Any], Any], Callable[[Any, Any], Any]]] = {
    random.Random: (random.Random.getstate, random.Random.setstate),
    np.random.RandomState: (np.random.RandomState.get_state, np.random.RandomState.set_state),
    np.random.Generator: (lambda g: g.bit_generator.state, lambda g, s: setattr(g.bit_generator, "state", s)),
}


@dataclass(eq=False)
class _Accessors:
    """The slot of any object, by functions that reach into it."""

    name: Callable[[Any], str]
    read: Callable[[], dict[Any, Any]]
    write: Callable[[dict[Any, Any]], Any]
    is_generator: bool = False
    is_list: bool = False

    def __post_init__(self) -> None:
        self.held = self.read()


class _Table:
    """The slot of a dict, or of an object's attributes. It is small, since each submodule has a dozen empty ones."""

    __slots__ = ("_has_attributes", "_path", "_table", "held")
    is_generator = is_list = False

    def __init__(self, path: str, table: dict[Any, Any], has_attributes: bool = True) -> None:
        self._path, self._table, self._has_attributes = path, table, has_attributes
        self.held = self.read() or _EMPTY

    def name(self, key: Any) -> str:
        return f"{self._path}.{key}" if self._has_attributes else f"{self._path}[{key!r}]"

    def read(self) -> dict[Any, Any]:
        return dict(self._table)

    def write(self, entries: dict[Any, Any]) -> None:
        _refill(self._table, entries)


# Something that can change. `read` gives its entries by key, and `held` is what they were at first.
_Slot = _Accessors | _Table


def _opaque(
    path: str, digest: Callable[[], Any], restore: Callable[[], Any], is_generator: bool = False
) -> _Slot:
    """The slot of an object that has no entries, and is compared by a string or bytes."""
    return _Accessors(lambda _: path, lambda: {0: digest()}, lambda _: restore(), is_generator)


def _refill(container: Any, items: Any) -> None:
    container.clear()
    (container.update if isinstance(container, dict | set) else container.extend)(items)


def _is_same(old: Any, new: Any) -> bool:
    return old is new or (isinstance(old, (*_SCALARS, bytes)) and type(old) is type(new) and old == new)


def _own_slots(path: str, value: Any) -> Iterator[_Slot]:
    """The slots of one object, not counting those of the objects in it."""
    if isinstance(value, dict):
        yield _Table(path, value, has_attributes=False)
    elif isinstance(value, list | set | collections.deque):
        yield _Accessors(
            lambda _: path,
            lambda: dict(enumerate(value)),
            lambda held: _refill(value, held.values()),
            is_list=isinstance(value, list),
        )
    elif isinstance(value, np.ndarray):
        if value.size <= _MAX_ARRAY_SIZE and value.flags.writeable and not value.dtype.hasobject:
            yield _opaque(path, value.tobytes, functools.partial(np.copyto, value, value.copy()))
    elif type(value) is torch.Tensor:  # tracing really writes to a tensor of one element
        with torch._C.DisableTorchFunction(), torch.utils._python_dispatch._disable_current_modes():
            is_number = value.numel() == 1 and value.is_cpu and value.layout is torch.strided
            data = value.detach().as_strided((1,), (1,)).view(torch.uint8).numpy() if is_number else None
        yield from _own_slots(path, data)
    elif isinstance(value, functools._lru_cache_wrapper):  # it would keep fake tensors
        yield _opaque(path, lambda: str(value.cache_info().misses), value.cache_clear)
    elif type(value) in _GENERATORS:
        get, put = _GENERATORS[type(value)]
        restore = functools.partial(put, value, get(value))
        yield _opaque(path, lambda: pickle.dumps(get(value)), restore, is_generator=True)
    elif isinstance(value, types.FunctionType):
        yield from _variables(value)
    elif isinstance(value, type):
        if not _is_library_class(value):
            yield _named_attributes(value.__name__, value, lambda: [k for k in vars(value) if k[:2] != "__"])
    elif isinstance(value, torch.nn.Module):
        tables = vars(value), value._parameters, value._buffers
        yield from (_Table(path, table) for table in tables if isinstance(table, dict))
    elif isinstance(value, types.SimpleNamespace) or not (
        _is_library_class(type(value)) or torch.is_tensor(value)
    ):
        if hasattr(value, "__dict__"):
            yield _Table(path, vars(value))
        elif names := getattr(value, "__slots__", ()):
            yield _named_attributes(path, value, lambda: [name for name in names if hasattr(value, name)])


def _parts(value: Any) -> Sequence[Any]:
    """What an object leads to, besides what its slots hold."""
    if isinstance(value, tuple):
        return value
    if isinstance(value, staticmethod | classmethod | types.MethodType):
        return [value.__func__]
    return [
        cls
        for cls in (value if isinstance(value, type) else type(value)).__mro__
        if not _is_library_class(cls)
    ]


def _named_attributes(path: str, owner: Any, names: Callable[[], list[str]]) -> _Slot:
    """The attributes of a class, or of an object with `__slots__`."""

    def read() -> dict[str, Any]:
        return {
            name: vars(owner)[name] if isinstance(owner, type) else getattr(owner, name) for name in names()
        }

    def write(held: dict[str, Any]) -> None:
        now = read()
        for name in now.keys() - held.keys():
            delattr(owner, name)
        for name, value in held.items():
            if now.get(name, _ABSENT) is not value:
                setattr(owner, name, value)

    return _Accessors(lambda key: f"{path}.{key}", read, write)


def _is_library_class(cls: type) -> bool:
    """True for the classes of loggers, locks, tensors and the like."""
    return not is_user_module(str(cls.__module__))


def _variables(function: Any) -> Iterator[_Slot]:
    """The globals that a function of the model names, and the variables that it closes over."""
    code, scope = function.__code__, function.__globals__
    if not is_user_module(scope.get("__name__") or ""):
        return
    if names := [name for name in code.co_names if name in scope]:
        yield _Accessors(str, lambda: {name: scope.get(name) for name in names}, scope.update)
    cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
    cells = {name: cell for name, cell in cells.items() if cell != types.CellType()}  # not empty

    def refill(held: dict[str, Any]) -> None:
        for name, value in held.items():
            cells[name].cell_contents = value

    if cells:
        yield _Accessors(str, lambda: {name: cell.cell_contents for name, cell in cells.items()}, refill)


class Snapshot:
    """What a module, the objects and variables that it uses, and the global random generators hold now."""

    def __init__(self, module: Any) -> None:
        self._slots: list[_Slot] = []
        roots = [("np.random", np.random.mtrand._rand), ("random", random._inst)]
        for path, submodule in module.named_modules(prefix="self"):
            roots += [(path, submodule), *((path, cls) for cls in _parts(submodule))]
        seen = {id(table): table for m in module.modules() for table in (m._parameters, m._buffers)}
        for _ in range(_MAX_DEPTH):
            found = []
            for path, value in roots:
                if isinstance(value, _SCALARS) or id(value) in seen:
                    continue
                seen[id(value)] = value
                found += [(path, part) for part in _parts(value)]
                for slot in _own_slots(path, value):
                    self._slots.append(slot)
                    found += [(slot.name(k), v) for k, v in slot.held.items() if not isinstance(v, _SCALARS)]
            roots = found

    def _changes(self) -> Iterator[tuple[_Slot, Any, Any, Any]]:
        for slot in self._slots:
            now = slot.read()
            for key in slot.held | now:
                old, new = slot.held.get(key, _ABSENT), now.get(key, _ABSENT)
                if not _is_same(old, new):
                    yield slot, key, old, new

    def restore(self) -> None:
        """Undo the changes since."""
        for slot in dict.fromkeys(slot for slot, *_ in self._changes()):
            slot.write(slot.held)

    def redo(self, earlier: Snapshot, is_lost: Callable[[Any], bool], spoils: Callable[[Any], bool]) -> None:
        """Make again the changes from an earlier snapshot to this one, once they have been undone.

        That leaves out an entry that leads to a lost tensor, and all of an object in which that tensor spoils it.
        """
        kept = {
            (slot.name(key), key, id(value)) for slot in earlier._slots for key, value in slot.held.items()
        }
        changes: dict[_Slot, dict[Any, Any]] = collections.defaultdict(dict)
        for slot, key, held, _ in self._changes():
            if (slot.name(key), key, id(held)) not in kept:
                changes[slot][key] = held
        for slot, held in changes.items():
            lost = {key: list(filter(is_lost, _tensors_under(value))) for key, value in held.items()}
            if not any(spoils(t) for tensors in lost.values() for t in tensors):
                entries = slot.read() | {key: value for key, value in held.items() if not lost[key]}
                slot.write({key: value for key, value in entries.items() if value is not _ABSENT})

    def replaced(self) -> list[tuple[str, Any]]:
        """The name and present value of each entry that was different then."""
        return [(slot.name(key), now) for slot, key, _, now in self._changes()]

    def changed(self) -> list[str]:
        """The names of what has changed since."""
        return list(dict(self.replaced()))

    def drawn_from(self) -> list[str]:
        """The names of the random generators that have been used since."""
        return [slot.name(key) for slot, key, *_ in self._changes() if slot.is_generator]

    def has_only_new_tensors(self) -> bool:
        """Whether each change, but for draws, put one tensor in the place of another."""
        changes = (values for slot, _, *values in self._changes() if not slot.is_generator)
        return all(isinstance(value, torch.Tensor) for values in changes for value in values)

    def counters(self) -> list[Counter]:
        """The numbers that have changed since."""
        return [
            Counter(slot, key, _plain_number(new), _plain_number(new) - _plain_number(old))
            for slot, key, old, new in self._changes()
            if _is_number(old) and _is_number(new)
        ]

    def grown(self) -> list[_Slot]:
        """The lists that have become longer since."""
        return [slot for slot in self._slots if slot.is_list and len(slot.read()) > len(slot.held)]


def _tensors_under(value: Any) -> list[Any]:
    seen, level = dict[int, Any](), [value]
    for _ in range(_MAX_DEPTH):
        new = {id(each): each for each in level if id(each) not in seen and not isinstance(each, _SCALARS)}
        seen |= new
        level = [part for each in new.values() for part in _parts(each)]
        level += [v for each in new.values() for slot in _own_slots("", each) for v in slot.held.values()]
    return list(filter(torch.is_tensor, seen.values()))


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float | np.integer | np.floating) and not isinstance(value, bool)


def _plain_number(value: Any) -> Any:
    return value.item() if isinstance(value, np.generic) else value


class Counter(NamedTuple):
    """A number that a call has changed by `step`."""

    slot: _Slot
    key: Any
    value: float
    step: float

    def set(self, value: float) -> None:
        """Give it another value."""
        self.slot.write(self.slot.read() | {self.key: value})
