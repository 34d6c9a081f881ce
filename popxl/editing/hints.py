"""The attributes that steer an IPU's planner. They change no value, so they can be set on an existing op."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from popxl._ir import Op, mutation
from popxl.editing.ordering import in_order
from popxl.ops.checks import as_number


def _proportion(value: Any) -> float:
    proportion = as_number(value, "a memory proportion")
    if not 0 <= proportion <= 1:
        raise ValueError(f"a memory proportion must be from 0 to 1, not {proportion}")
    return proportion


_HINTS: dict[str, Callable[[Any], Any]] = {"available_memory_proportion": _proportion}


def set_hint(op: Op, name: str, value: Any) -> None:
    """Set a hint of an op. The only one is `available_memory_proportion`, which convolutions have too.

    None restores the default. `name in op.attributes` tells whether an op has the hint.
    """
    in_order(op)
    hints = [hint for hint in _HINTS if hint in op.attributes]
    if name not in hints:
        raise ValueError(f"{op} has no hint {name!r}. Its hints are: {', '.join(hints) or 'none'}")
    mutation.set_attributes(op, {name: None if value is None else _HINTS[name](value)})
