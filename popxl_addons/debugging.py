"""Run-time prints that are built in only at a log level."""

from __future__ import annotations

import logging
import os
from typing import Any

import numpy as np

import popxl
from popxl import ops

__all__ = ["print_tensor", "print_text"]


def _number(level: int | str) -> int:
    name = str(level).strip().upper()
    number = int(name) if name.isdecimal() else logging.getLevelName(name)
    if not isinstance(number, int):
        raise ValueError(
            f"a log level, as in MODEL_LOG_LEVEL, is a number or a name such as DEBUG, not {level!r}"
        )
    return number


def _is_shown(level: int | str) -> bool:
    return _number(level) >= _number(os.environ.get("MODEL_LOG_LEVEL") or logging.INFO)


def print_tensor(
    t: popxl.Tensor, title: str | None = None, level: int | str = logging.DEBUG, **options: Any
) -> popxl.Tensor:
    """`ops.print_tensor` if `level` reaches the environment's `MODEL_LOG_LEVEL` (INFO if unset), or else `t`."""
    return ops.print_tensor(t, title, **options) if _is_shown(level) else t


def print_text(text: str, num: popxl.Tensor | None = None, level: int | str = "DEBUG") -> None:
    """Print `text`, and the tensor `num` if any, whenever the program gets here, under the rule of `print_tensor`."""
    if not isinstance(num, popxl.Tensor | None):
        raise TypeError(f"num must be a tensor, not {num!r}. Give a level by keyword")
    if _is_shown(level):
        ops.print_tensor(popxl.constant(np.zeros(0, np.int32)) if num is None else num, text)
