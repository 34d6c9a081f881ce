"""Hyperparameters: their ranges, and the choice of the parameters that they apply to."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable, Collection, Mapping
from fnmatch import fnmatchcase
from typing import Any, TypeAlias

from popxl import Tensor
from popxl_addons._shared import abridged

Shape: TypeAlias = tuple[int, ...]
Number: TypeAlias = float | Tensor
Settings: TypeAlias = Mapping[str, Any]

# A glob over dotted names, several of them, or a test of a name and its unsharded shape.
Selector: TypeAlias = str | Collection[str] | Callable[[str, Shape], bool]

_Range: TypeAlias = tuple[str, Callable[[float], bool]]

_NOT_NEGATIVE: _Range = ("finite and not negative", lambda value: 0 <= value < math.inf)
_POSITIVE: _Range = ("finite and above 0", lambda value: 0 < value < math.inf)
_DECAY_RATE: _Range = ("at least 0 and below 1", lambda value: 0 <= value < 1)
_FRACTION: _Range = ("from 0 to 1", lambda value: 0 <= value <= 1)
_SCALE: _Range = ("from 2**-126 to 2**127", lambda value: 2.0**-126 <= value <= 2.0**127)
_RANGES: dict[str, _Range] = {
    **dict.fromkeys(("alpha", "bin_edge", "rho", "threshold"), _FRACTION),
    "backoff_factor": ("above 0 and below 1", lambda value: 0 < value < 1),
    "beta1": _DECAY_RATE,
    "beta2": _DECAY_RATE,
    "growth_factor": ("at least 1 and below 2**127", lambda value: 1 <= value < 2.0**127),
    "initial_scale": _SCALE,
    "loss_scaling": ("finite and not 0", lambda value: 0 < abs(value) < math.inf),
    "max_norm": _POSITIVE,
    "max_weight_norm": ("at least 0", lambda value: value >= 0),
    "min_scale": _SCALE,
    "velocity_scaling": _POSITIVE,
}


def is_number(value: Any) -> bool:
    """Whether a setting is a number or a tensor, as opposed to a switch or a dtype."""
    return isinstance(value, numbers.Real | Tensor) and not isinstance(value, bool)


def is_zero(value: Number) -> bool:
    """Whether a setting is known, while the graph is built, to be 0."""
    return not isinstance(value, Tensor) and value == 0


def times(t: Tensor, factor: Number) -> Tensor:
    """`t * factor`, with no op for the number 1."""
    return t if not isinstance(factor, Tensor) and factor == 1 else t * factor


def checked_number(name: str, value: Any) -> Number:
    """A float in the setting's range, or a tensor of one element."""
    if not is_number(value):
        raise TypeError(f"{name} must be a number or a tensor, not {value!r}")
    if isinstance(value, Tensor):
        if value.nelms != 1:
            raise ValueError(f"{name} must have one element, but has the shape {value.shape}")
        return value
    if problem := range_problem(name, value):
        raise ValueError(f"{name} {problem}")
    return float(value)


def checked_constant(name: str, value: Any) -> float:
    """A float in the setting's range."""
    number = checked_number(name, value)
    if isinstance(number, Tensor):
        raise TypeError(f"{name} must be a number, not a tensor")
    return number


def range_problem(name: str, value: float) -> str | None:
    """If a number is outside a setting's range, the words that say so after the setting's name."""
    description, holds = _RANGES.get(name, _NOT_NEGATIVE)
    return None if holds(value) else f"must be {description}, not {value}"


def selected(selector: Selector | None, shapes: Mapping[str, Shape]) -> list[str]:
    """The names that the selector picks, or all for None. A glob that picks none is taken for a mistake."""
    if selector is None:
        return list(shapes)
    if callable(selector):
        return [name for name, shape in shapes.items() if selector(name, shape)]
    picked: set[str] = set()
    for glob in [selector] if isinstance(selector, str) else selector:
        matches = [glob] if glob in shapes else [name for name in shapes if fnmatchcase(name, glob)]
        if not matches:
            raise ValueError(f"{glob!r} matches no parameter. They are {abridged(shapes)}")
        picked.update(matches)
    return [name for name in shapes if name in picked]
