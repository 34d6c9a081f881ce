"""Compares the arguments that are compiled in, which may be any objects and may have been changed in place."""

from __future__ import annotations

import enum
import logging
from pathlib import PurePath
from types import MemberDescriptorType, ModuleType
from typing import Any

import numpy as np
import torch

_PLAIN = frozenset({type(None), bool, int, float, str, bytes})
_OPAQUE = (enum.Enum, ModuleType, PurePath, logging.Logger)
_DEPTH = 3  # objects within objects. Deeper ones are compared with ==


def attributes_of(value: Any) -> dict[str, Any]:
    """The data that an object holds. Classes, functions and modules count as having none."""
    if type(value) in _PLAIN or callable(value) or isinstance(value, _OPAQUE):
        return {}
    found = dict(getattr(value, "__dict__", {}))
    for kind in type(value).__mro__:
        if "__slots__" in vars(kind):
            slots = (name for name, member in vars(kind).items() if isinstance(member, MemberDescriptorType))
            found |= {name: getattr(value, name) for name in slots if hasattr(value, name)}
    return found


def snapshot(value: Any, depth: int = _DEPTH) -> Any:
    """A record of a value that later changes to it leave alone."""
    if type(value) in _PLAIN:
        return value
    if isinstance(value, torch.Tensor):
        return value.detach().clone()
    if isinstance(value, np.ndarray | set | bytearray):
        return value.copy()
    if depth < 0:
        return value
    if isinstance(value, tuple | list):
        return [snapshot(item, depth - 1) for item in value]
    if isinstance(value, dict):
        return {key: snapshot(item, depth - 1) for key, item in value.items()}
    if attributes := attributes_of(value):
        return [type(value), {name: snapshot(item, depth - 1) for name, item in attributes.items()}]
    return value


def is_same(a: Any, b: Any) -> bool:
    """Whether two snapshots are of equal values. NaN equals NaN."""
    if a is b:
        return True
    if type(a) is not type(b):
        return False
    if isinstance(a, list | tuple):
        return len(a) == len(b) and all(map(is_same, a, b))
    if isinstance(a, dict):
        return a.keys() == b.keys() and all(is_same(item, b[key]) for key, item in a.items())
    if isinstance(a, torch.Tensor | np.ndarray):
        return a.shape == b.shape and a.dtype == b.dtype and bool(((a == b) | ((a != a) & (b != b))).all())
    try:
        return bool(a == b or (a != a and b != b))
    except (RuntimeError, ValueError):  # it compares arrays that it holds
        return False
