"""The Python state that a module can reach, which a graph cannot hold: to find what a call changes, and undo it."""

from __future__ import annotations

import collections
import copy
import random
import sys
import types
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from popxl.importers.torch.origins import is_torch_file

_DEPTH = 4  # of objects and containers below a submodule
_LARGEST_ARRAY = 2**16  # a larger one is data, and too costly to copy
_MOST_CALLS = 8
_FAR = 720720 * 1000  # a count beyond any schedule, which the usual periods divide
_ABSENT = object()
_SCALARS = (type(None), bool, int, float, str, np.generic)
_GENERATORS: dict[type, tuple[Callable[[Any], Any], Callable[[Any, Any], Any]]] = {
    random.Random: (random.Random.getstate, random.Random.setstate),
    np.random.RandomState: (np.random.RandomState.get_state, np.random.RandomState.set_state),
    np.random.Generator: (lambda g: g.bit_generator.state, lambda g, s: setattr(g.bit_generator, "state", s)),
}


class _Slot(NamedTuple):
    """Something that can change, with what it held. `read` gives its entries by key."""

    name: Callable[[Any], str]
    read: Callable[[], dict[Any, Any]]
    write: Callable[[dict[Any, Any]], Any]
    held: dict[Any, Any]
    is_generator: bool = False


def _slot(name: Callable[[Any], str], read: Callable[[], dict[Any, Any]], write: Any) -> _Slot:
    return _Slot(name, read, write, read())


def _refill(container: Any, items: Any) -> None:
    container.clear()
    (container.update if isinstance(container, dict | set) else container.extend)(items)


def _is_same(old: Any, new: Any) -> bool:
    return old is new or (isinstance(old, (*_SCALARS, bytes)) and type(old) is type(new) and old == new)


def _own_slots(path: str, value: Any) -> Iterator[_Slot]:
    """The slots of one object, not counting those of the objects in it."""
    if isinstance(value, dict):
        yield _slot(lambda key: f"{path}[{key!r}]", lambda: dict(value), lambda held: _refill(value, held))
    elif isinstance(value, list | set | collections.deque):
        yield _slot(
            lambda _: path, lambda: dict(enumerate(value)), lambda held: _refill(value, held.values())
        )
    elif isinstance(value, np.ndarray):
        if value.size <= _LARGEST_ARRAY and value.flags.writeable and not value.dtype.hasobject:
            before = value.copy()
            yield _slot(lambda _: path, lambda: {0: value.tobytes()}, lambda _: np.copyto(value, before))
    elif type(value) in _GENERATORS:
        get, put = _GENERATORS[type(value)]
        state = copy.deepcopy(get(value))
        slot = _slot(lambda _: path, lambda: {0: repr(_plain(get(value)))}, lambda _: put(value, state))
        yield slot._replace(is_generator=True)
    elif isinstance(value, types.FunctionType):
        yield from _variables(value)
    elif _has_own_attributes(value):
        yield _attributes(path, vars(value))
        if isinstance(value, torch.nn.Module):
            yield from (_attributes(path, table) for table in (value._parameters, value._buffers))


def _plain(state: Any) -> Any:
    return (
        [part.tobytes() if isinstance(part, np.ndarray) else part for part in state]
        if type(state) is tuple
        else state
    )


def _attributes(path: str, table: dict[str, Any]) -> _Slot:
    return _slot(lambda key: f"{path}.{key}", lambda: dict(table), lambda held: _refill(table, held))


def _has_own_attributes(value: Any) -> bool:
    """False for loggers, locks, tensors and the like."""
    package = type(value).__module__.partition(".")[0]
    is_foreign = package in sys.stdlib_module_names or package == "torch" or isinstance(value, torch.Tensor)
    is_wanted = isinstance(value, torch.nn.Module | types.SimpleNamespace)
    return is_wanted or (not is_foreign and not isinstance(value, type) and hasattr(value, "__dict__"))


def _variables(function: Any) -> Iterator[_Slot]:
    """The globals that a function of the model names, and the variables that it closes over."""
    code, scope = function.__code__, function.__globals__
    if is_torch_file(code.co_filename) and not code.co_filename.startswith("<"):
        return
    names = [name for name in code.co_names if name in scope]
    yield _slot(str, lambda: {name: scope.get(name) for name in names}, scope.update)
    cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
    cells = {name: cell for name, cell in cells.items() if cell != types.CellType()}  # which is an empty one

    def refill(held: dict[str, Any]) -> None:
        for name, value in held.items():
            cells[name].cell_contents = value

    yield _slot(str, lambda: {name: cell.cell_contents for name, cell in cells.items()}, refill)


class Snapshot:
    """What a module, the objects and variables that it uses, and the global random generators hold now."""

    def __init__(self, module: Any) -> None:
        self._slots: list[_Slot] = []
        roots = [("np.random", np.random.mtrand._rand), ("random", random._inst)]
        for path, submodule in module.named_modules(prefix="self"):
            roots += [(path, submodule), (path, type(submodule).forward)]
        seen: dict[int, Any] = {}
        for _ in range(_DEPTH):
            found = []
            for path, value in roots:
                if isinstance(value, _SCALARS) or id(value) in seen:
                    continue
                seen[id(value)] = value
                if isinstance(value, tuple):
                    found += [(path, item) for item in value]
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
        for slot in {id(slot): slot for slot, *_ in self._changes()}.values():
            slot.write(slot.held)

    def changed(self) -> list[str]:
        """The names of what has changed since."""
        return list(dict.fromkeys(slot.name(key) for slot, key, *_ in self._changes()))

    def drawn_from(self) -> list[str]:
        """The names of the random generators that have been used since."""
        return [slot.name(key) for slot, key, *_ in self._changes() if slot.is_generator]

    def has_only_new_tensors(self) -> bool:
        """Whether each change put one tensor in the place of another."""
        return all(isinstance(v, torch.Tensor) for _, _, *values in self._changes() for v in values)

    def counters(self) -> list[_Counter]:
        """The numbers that have changed since."""
        return [
            _Counter(slot, key, new, new - old)
            for slot, key, old, new in self._changes()
            if {type(old), type(new)} <= {int, float}
        ]


class _Counter(NamedTuple):
    slot: _Slot
    key: Any
    value: float
    step: float

    def set(self, value: float) -> None:
        self.slot.write(self.slot.read() | {self.key: value})


def _watched(number: float, landmarks: set[float]) -> float:
    """A number that notes what it is compared with or divided by, also once something has been added to it."""

    def noting(name: str) -> Callable[[Any, Any], Any]:
        def method(self: Any, other: Any) -> Any:
            result = getattr(type(number), name)(self, other)
            if name in ("__add__", "__sub__"):
                return result if result is NotImplemented else _watched(result, landmarks)
            if type(other) in (int, float) and abs(other) < _FAR:
                landmarks.add(other)
            return result

        return method

    methods = {
        f"__{name}__": noting(f"__{name}__")
        for name in ("add", "sub", "mod", "eq", "ne", "lt", "le", "gt", "ge")
    }
    watched: float = type("Watched", (type(number),), methods | {"__hash__": type(number).__hash__})(number)
    return watched


def state_behind_result(
    module: Any, start: Snapshot, first: Hashable, call: Callable[[], Hashable]
) -> list[str]:
    """The state that makes a later call compute something else than the first, which came after `start`.

    `call` makes another call, and returns its fingerprint.
    """

    def differs() -> bool:
        try:
            return call() != first
        except Exception:
            return True

    def culprits() -> list[str]:
        return start.changed() or ["state outside the module"]

    for _ in range(_MOST_CALLS):
        before = Snapshot(module)
        if differs():
            return before.drawn_from() or culprits()
        if drawn := before.drawn_from():  # two draws may have the same effect by chance
            return drawn
        if before.has_only_new_tensors():
            return []
    # A count may matter only much later, as at the end of a warm-up.
    counters, landmarks = before.counters(), set[float]()
    for counter in counters:
        counter.set(_watched(counter.value, landmarks))
    if counters and differs():
        return culprits()
    for landmark in [*sorted(landmarks), _FAR] if counters else ():
        for offset in (-1, 0, 1):
            for counter in counters:
                origin = landmark if landmark != _FAR or counter.step > 0 else -landmark
                is_ahead = (origin + counter.step - counter.value) * counter.step >= 0
                counter.set(
                    type(counter.value)(origin + offset * counter.step) if is_ahead else counter.value
                )
            if differs():
                return [counter.slot.name(counter.key) for counter in counters]
    return []
