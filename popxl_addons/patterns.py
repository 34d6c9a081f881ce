"""A step that PopART needs and this compiler does not."""

from __future__ import annotations

import popxl

__all__ = ["apply_pre_alias_patterns"]

_LEVELS = ("none", "no_patterns", "minimal", "default", "all")


def apply_pre_alias_patterns(ir: popxl.Ir, level: str = "default") -> None:
    """Check `level`, and leave the Ir as it is: every Session simplifies its own snapshot."""
    if level not in _LEVELS:
        raise KeyError(f"the level must be one of {', '.join(_LEVELS)}, not {level}")
