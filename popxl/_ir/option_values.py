"""Checks the values of session options, and those in their dicts, at the line that sets them."""

from __future__ import annotations

import difflib
import functools
import numbers
from collections.abc import Callable, Iterable, Mapping
from typing import Any, ClassVar

import numpy as np

from popxl._base.arguments import as_int
from popxl._base.source import names_user_line

# Takes a value and the setting's name, and returns what to store.
Check = Callable[[Any, str], Any]


def flag(value: Any, what: str) -> bool:
    """Text is refused, since "false" would count as true."""
    if value is not None and not (isinstance(value, numbers.Integral | np.bool_) and value in (0, 1)):
        raise TypeError(f"{what} must be True or False, not {value!r}")
    return bool(value)


def count(value: Any, what: str) -> int:
    """An integer that fits a uint64."""
    number = as_int(value, what)
    if not 0 <= number < 2**64:
        raise ValueError(f"{what} must be from 0 to 2**64 - 1, not {number}")
    return number


def proportion(value: float, what: str) -> float:
    """A share of a tile's memory."""
    if not 0 <= value <= 1:
        advice = f". For {value:g}%, write {value / 100:g}" if 1 < value <= 100 else ""
        raise ValueError(f"{what} must be from 0 to 1, not {value:g}{advice}")
    return float(value)


def one_of(*choices: str, any_case: bool = False) -> Check:
    """Accepts these strings."""

    def check(value: Any, what: str) -> str:
        if not isinstance(value, str) or (value.lower() if any_case else value) not in choices:
            raise ValueError(f"{what} must be one of {', '.join(map(repr, choices))}, not {value!r}")
        return value

    return check


def only(*harmless: object, because: str) -> Check:
    """For a setting that popxl does not model. Accepts just the values with which it changes no result."""

    def check(value: Any, what: str) -> Any:
        if getattr(value, "name", value) not in harmless:
            raise ValueError(f"{what} = {value!r} would change results on an IPU, but {because}")
        return value

    return check


def _written(kind: type, check: Check, value: Any, what: str) -> Any:
    """Checks a number that may be given as text."""
    try:
        number = kind(str(value))
    except ValueError:
        raise ValueError(
            f"{what} must be {'an integer' if kind is int else 'a number'}, not {value!r}"
        ) from None
    check(number, what)
    return value


class OptionDict(dict[str, Any]):
    """Options for one of Poplar's libraries. The keys in `checks` change results, and any other is only stored.

    It follows later changes to the dict that it was made from, whenever `catch_up` is called.
    """

    name: ClassVar[str]
    checks: ClassVar[Mapping[str, Check]]

    def __init__(self, given: Mapping[str, Any] | Iterable[tuple[str, Any]] = ()) -> None:
        self._given = given if isinstance(given, Mapping) else dict(given)
        self._seen: dict[str, Any] = {}
        self.catch_up()

    @classmethod
    def checked(cls, value: Any, what: str) -> OptionDict:
        """What to store for a dict that is assigned whole."""
        if not isinstance(value, Mapping):
            raise TypeError(f"{what} must be a dict, not {value!r}")
        return value if type(value) is cls else cls(value)

    def catch_up(self) -> None:
        """Take over what has changed in the user's dict."""
        now = dict(self._given)
        self.update({k: v for k, v in now.items() if k not in self._seen or self._seen[k] is not v})
        for key in self._seen.keys() - now.keys():
            self.pop(key, None)
        self._seen = now

    @names_user_line
    def update(self, other: Any = (), /, **more: Any) -> None:
        """As a dict's. One bad entry refuses them all."""
        entries = dict(other, **more)
        for key, value in entries.items():
            if not isinstance(key, str):
                raise TypeError(f"a key of {self.name} must be a string, not {key!r}")
            if key in self.checks:
                self.checks[key](value, f"{self.name}[{key!r}]")
            elif meant := self._meant_by(key):
                raise ValueError(f"{self.name} has no key {key!r}. Did you mean {meant!r}?")
            elif key.startswith("prng."):
                raise ValueError(
                    f"popxl cannot act on {self.name}[{key!r}], which would change random numbers"
                )
        super().update(entries)

    def _meant_by(self, key: str) -> str | None:
        """The key that changes results which this one misspells, or names without its group."""
        spellings = {text.lower(): known for known in self.checks for text in (known, known.split(".")[-1])}
        near = difflib.get_close_matches(key.lower(), spellings, 1, 0.85)
        return spellings[near[0]] if near else None

    def __setitem__(self, key: str, value: Any) -> None:
        self.update({key: value})

    def setdefault(self, key: str, default: Any = None, /) -> Any:
        """As a dict's."""
        if key not in self:
            self[key] = default
        return self[key]

    def __ior__(self, other: Any) -> OptionDict:  # type: ignore[override,misc]
        self.update(other)
        return self

    def __reduce__(self) -> tuple[type, tuple[dict[str, Any]]]:
        self.catch_up()
        return type(self), (dict(self),)


_SWITCH = one_of("true", "false")
_PROPORTION = functools.partial(_written, float, proportion)


class EngineOptions(OptionDict):
    """For `poplar::Engine`."""

    name = "engineOptions"
    checks: ClassVar = {
        "debug.nanOverflowMode": _SWITCH,
        "debug.floatPointOpException": _SWITCH,
        "prng.enableStochasticRounding": _SWITCH,
        "prng.seed": functools.partial(_written, int, count),
        "target.deterministicWorkers": one_of("true", "false", "portable"),
    }


class MatmulOptions(OptionDict):
    """For every matmul that does not say otherwise."""

    name = "matmulOptions"
    checks: ClassVar = {
        "partialsType": one_of("half", "float", any_case=True),
        "availableMemoryProportion": _PROPORTION,
        "disableSRForAMPVertices": only("false", because="popxl rounds products as it rounds every other op"),
        "planConstraints": only("", "{}", because="popxl's planner takes only availableMemoryProportion"),
    }


class ConvolutionOptions(MatmulOptions):
    """For every convolution that does not say otherwise."""

    name = "convolutionOptions"
    checks: ClassVar = {
        **MatmulOptions.checks,
        **dict.fromkeys(
            ("partialsType.interTile", "partialsType.interIPU"),
            only("float", because="popxl has one type for all partial sums: set 'partialsType'"),
        ),
    }


class LstmOptions(OptionDict):
    """For ONNX's recurrent operators."""

    name = "lstmOptions"
    checks: ClassVar = {
        "availableMemoryProportion": _PROPORTION,
        **dict.fromkeys(
            ("partialsType", "weightAccumulatorsType"),
            only("float", because="popxl computes recurrent layers in float32"),
        ),
    }
