"""Checks of the ops' arguments and of what the user's functions return."""

from __future__ import annotations

from typing import Any

import torch

from poptorch.errors import Error

_NARROWED = {torch.int64: torch.int32, torch.float64: torch.float32}


def check_tensors(op: str, **named: Any) -> None:
    """Raise unless each argument is a tensor."""
    for name, value in named.items():
        if not isinstance(value, torch.Tensor):
            raise Error(f"poptorch.{op} needs a tensor as `{name}`, not {type(value).__name__}")


def check_integers(op: str, least: int | None, **named: Any) -> None:
    """Raise unless each argument is a Python integer, and at least `least`."""
    for name, value in named.items():
        if not isinstance(value, int):
            raise Error(f"poptorch.{op} needs an integer as `{name}`, not {type(value).__name__}")
        if least is not None and value < least:
            raise Error(f"`{name}` of poptorch.{op} must be at least {least}, not {value}")


def listed(value: Any, what: str) -> list[Any]:
    """A tensor or a sequence of them as a list. None is an empty one."""
    items = [] if value is None else list(value) if isinstance(value, list | tuple) else [value]
    for item in items:
        if not isinstance(item, torch.Tensor):
            raise Error(
                f"{what} must be a tensor, or a list or tuple of them, but has a {type(item).__name__}"
            )
    return items


def device_dtype(t: Any) -> Any:
    """The dtype that a tensor has on the device, though the trace may keep a wider one."""
    return _NARROWED.get(t.dtype, t.dtype)


def types_of(tensors: list[Any]) -> str:
    """The dtypes on the device and the shapes, to compare and to show."""
    return f"({', '.join(f'{device_dtype(t)}{list(t.shape)}' for t in tensors)})".replace("torch.", "")
