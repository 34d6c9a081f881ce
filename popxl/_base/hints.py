"""Guesses at what a user meant, for errors and warnings.

A class that is often mistaken for a tensor or a graph gives its own advice, as `_tensor_hint` or `_graph_hint`.
"""

from __future__ import annotations

import difflib
import numbers
import warnings
from collections.abc import Iterable
from typing import Any, NoReturn

from popxl._base.handle import Handle
from popxl._base.source import user_line

_ALIKE = 0.85  # enableReplicatedGraphs, a real option of PopART's, scores 0.8 against one of ours


def _wrong_type(subject: str, value: Any, hint: str) -> TypeError:
    return TypeError(f"{subject}, not {type(value).__name__}" + (f". {hint}" if hint else ""))


def tensor_hint(value: Any) -> str:
    """How to get the tensor that one of popxl's own objects or results stands for. Empty for anything else."""
    if isinstance(value, bool):
        return (
            "If it comes from `==` or `!=`, those compare tensors by identity: "
            "ops.equal and ops.not_equal compare values"
        )
    if isinstance(value, tuple | list) and any(isinstance(item, Handle) for item in value):
        if len(value) == 1:
            return "Unpack it, as in `(y,) = ops.call(...)`"
        return f"Unpack it, or pick one of its {len(value)} items"
    return getattr(type(value), "_tensor_hint", "")


def not_a_tensor(subject: str, value: Any, hint: str = "") -> TypeError:
    """The error for a value that should be a tensor: `subject`, what was given, and how to get a tensor from it.

    `subject` is a clause such as "Linear needs a tensor". A `hint` replaces the usual advice.
    """
    hint = hint or tensor_hint(value)
    if not hint and (isinstance(value, numbers.Number | tuple | list) or hasattr(type(value), "__array__")):
        hint = "popxl.constant makes one from a number or an array"
    return _wrong_type(subject, value, hint)


def not_a_graph(subject: str, value: Any) -> TypeError:
    """The error for a value that should be a graph."""
    if isinstance(value, tuple) and any(hasattr(type(item), "_graph_hint") for item in value):
        return _wrong_type(subject, value, "Unpack it, as in `factories, graph = module.create_graph(...)`")
    return _wrong_type(subject, value, getattr(type(value), "_graph_hint", ""))


class Missing:
    """An attribute that users expect but a class lacks. Reading it raises an AttributeError that gives advice."""

    def __init__(self, message: str) -> None:
        self._message = message

    def __get__(self, instance: object, owner: type) -> NoReturn:
        raise AttributeError(f"{self._message}\n  at {user_line()}")


def _letters(name: str) -> str:
    return name.replace("_", "").lower()


def warn_if_misspelt(owner: object, name: str, settings: Iterable[str]) -> None:
    """Warn if a new public attribute is nearly one of the `settings`, or is most of the start of one."""
    if name.startswith("_") or name in vars(owner) or hasattr(type(owner), name):
        return
    given, by_letters = _letters(name), {_letters(setting): setting for setting in settings}
    near = difflib.get_close_matches(given, by_letters, 1, _ALIKE)
    near += [letters for letters in by_letters if letters.startswith(given) and 2 * len(given) > len(letters)]
    if near:
        message = (
            f"{type(owner).__name__} has no setting {name}, so the value is stored and ignored. "
            f"Did you mean {by_letters[near[0]]}?"
        )
        warnings.warn_explicit(message, RuntimeWarning, *user_line())
