"""Marks for PopVision's system traces, which are not recorded here."""

from __future__ import annotations

import contextlib
from typing import TypeVar

T = TypeVar("T")


class Channel:
    """A named channel of trace events. It records nothing."""

    def __init__(self, name: str) -> None:
        self.name = name

    def instrument(self, obj: T, *methods: str) -> T:
        """Return the object as it is."""
        return obj

    def tracepoint(self, name: str) -> contextlib.AbstractContextManager[None]:
        """A context that does nothing."""
        return contextlib.nullcontext()
