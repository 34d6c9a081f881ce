"""What all groups of options share: typed values that read as attributes, and freezing."""

from __future__ import annotations

import copy
import difflib
import numbers
from enum import Enum
from typing import Any, ClassVar, TypeVar

from poptorch.errors import require

Group = TypeVar("Group", bound="OptionsDict")


def typed(name: str, value: Any, kind: type) -> Any:
    """The value to store for an option of this type. NumPy's integers pass for Python's."""
    if kind is int and isinstance(value, numbers.Integral):
        require(not isinstance(value, bool), f"{name} must be of type int, not {value!r}")
        return int(value)
    label = f"poptorch.{kind.__name__}" if issubclass(kind, Enum) else kind.__name__
    require(isinstance(value, kind), f"{name} must be of type {label}, not {value!r}")
    return value


def flag(name: str, value: Any) -> bool:
    """A switch, which configuration files also write as 0 or 1."""
    require(value in (False, True), f"{name} must be True or False, not {value!r}")
    return bool(value)


def in_order(value: Any) -> Any:
    """The same, with its dicts sorted, so that equal settings print equally."""
    if isinstance(value, dict):
        return {key: in_order(value[key]) for key in sorted(value, key=str)}
    return value


class OptionsDict:
    """A group of options.

    A subclass lists them in `_DEFAULTS`, where a type stands for an option that exists only once it is set.
    """

    _DEFAULTS: ClassVar[dict[str, Any]] = {}
    _COUNTS: ClassVar[tuple[str, ...]] = ()  # which must be at least 1

    _values: dict[str, Any]
    _is_frozen = False

    def __init__(self) -> None:
        self._values = {name: copy.copy(v) for name, v in self._DEFAULTS.items() if not isinstance(v, type)}

    def _checked(self, name: str, value: Any) -> Any:
        if name not in self._DEFAULTS:
            raise AssertionError(self._no_option(name))
        default = self._DEFAULTS[name]
        value = typed(name, value, default if isinstance(default, type) else type(default))
        if name in self._COUNTS and value < 1:
            raise ValueError(f"{name} must be at least 1, not {value}")
        return value

    def _no_option(self, name: str) -> str:
        if name in self._DEFAULTS:
            return f"the option {name} has not been set"
        similar = difflib.get_close_matches(name, [*self._DEFAULTS, *dir(type(self))], 1)
        return f"{type(self).__name__} has no option {name!r}" + (f". Use {similar[0]}" if similar else "")

    def _store(self: Group, **values: Any) -> Group:
        self.checkIsFrozen()
        self._values.update({name: self._checked(name, value) for name, value in values.items()})
        return self

    def set(self: Group, **values: Any) -> Group:
        """Assign options by their attributes' names."""
        return self._store(**values)

    createOrSet = set

    def exists(self, option: str) -> bool:
        """Whether an option has a value."""
        return option in self._values

    def _groups(self) -> list[OptionsDict]:
        return [member for member in vars(self).values() if isinstance(member, OptionsDict)]

    def _freeze(self, frozen: bool = True) -> None:
        vars(self)["_is_frozen"] = frozen
        for group in self._groups():
            group._freeze(frozen)

    def checkIsFrozen(self, option: str | None = None) -> None:
        """Raise AttributeError if the options can no longer change."""
        if self._is_frozen:
            raise AttributeError(
                f"{option or 'options'} cannot change: the options are frozen, because a model or a DataLoader "
                "has them. Change a clone() instead"
            )

    def __getattr__(self, name: str) -> Any:
        try:
            return vars(self)["_values"][name]
        except KeyError:
            raise AttributeError(name if name.startswith("_") else self._no_option(name)) from None

    def __setattr__(self, name: str, value: Any) -> None:
        self.checkIsFrozen(name)
        # A subclass makes public attributes of its own by declaring them, or by setting them first.
        is_own = name in vars(self) or "_values" not in vars(self) or hasattr(type(self), name)
        if name.startswith("_") or (is_own and name not in self._DEFAULTS):
            super().__setattr__(name, value)
        else:
            self._store(**{name: value})

    def __deepcopy__(self: Group, memo: dict[int, Any]) -> Group:
        clone = memo[id(self)] = object.__new__(type(self))
        vars(clone).update(copy.deepcopy(vars(self), memo), _is_frozen=False)
        return clone

    def __copy__(self: Group) -> Group:
        return copy.deepcopy(self)  # a shallow copy would share its values

    def _shown(self) -> dict[str, Any]:
        return self._values

    def __repr__(self) -> str:
        shown = in_order(self._shown())
        return f"{type(self).__name__}({', '.join(f'{name}={value!r}' for name, value in shown.items())})"
