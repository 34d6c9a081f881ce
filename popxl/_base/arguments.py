"""Turns the many ways to spell an argument, such as an integer or a shape, into one."""

from __future__ import annotations

import inspect
import math
import operator
import sys
from collections.abc import Callable, Iterable
from typing import Any

Shape = tuple[int, ...]

MAX_RANK = 24
MAX_ELEMENTS = 2**44

_ONLY_INT = frozenset({int})


def as_int(value: Any, what: str) -> int:
    """A Python int from any kind of integer."""
    try:
        return operator.index(value)
    except TypeError:
        raise TypeError(f"{what} must be an integer, not {value!r}") from None


def is_listed(value: Any) -> bool:
    """Whether an argument holds several values. A rank-0 array is one value."""
    return isinstance(value, Iterable) and getattr(value, "shape", None) != ()


def as_ints(values: Any, what: str) -> tuple[int, ...]:
    """A tuple of Python ints from a sequence or array of integers, or from one integer."""
    if type(values) in (tuple, list) and _ONLY_INT.issuperset(map(type, values)):
        return tuple(values)
    if not is_listed(values):
        return (as_int(values, what),)
    return tuple([as_int(value, f"each entry of {what}") for value in values])


def as_shape(values: Any, what: str = "shape") -> Shape:
    """A checked shape."""
    shape = as_ints(values, what)
    if shape and min(shape) < 0:
        raise ValueError(f"{what} cannot have a negative size, but is {shape}")
    check_size(shape)
    return shape


def check_size(shape: Shape) -> None:
    """Refuse a shape beyond the limits on rank and size."""
    if len(shape) > MAX_RANK:
        raise ValueError(f"a tensor can have at most {MAX_RANK} axes, not {len(shape)}")
    if (math.prod(shape) or math.prod(filter(None, shape))) > MAX_ELEMENTS:  # an empty tensor has strides too
        raise ValueError(f"a tensor can have at most 2**44 elements, but the shape is {shape}")


def signature_of(function: Callable[..., Any]) -> inspect.Signature:
    """The signature of a user's function, whose annotations may name what only a type checker imports."""
    if sys.version_info >= (3, 14):
        from annotationlib import Format

        return inspect.signature(function, annotation_format=Format.FORWARDREF)
    return inspect.signature(function)
