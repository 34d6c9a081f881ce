"""Lets `popxl profile` follow the size of a script's weights, and leave them unmade if they cannot be held."""

from __future__ import annotations

from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from popxl._ir.ir import Ir


class Watcher(Protocol):
    """What `popxl profile` provides."""

    def skips(self, nbytes: int) -> bool:
        """See `skips_values`."""

    def count(self, ir: Ir, nbytes: int) -> None:
        """Take note of a new variable."""


watchers: list[Watcher] = []


def skips_values(nbytes: int = 0) -> bool:
    """Whether no variable's value will be used, since `popxl profile` will stop the script before any run.

    Ask before making the first values of variables, with their size.
    """
    return any(watcher.skips(nbytes) for watcher in watchers)
