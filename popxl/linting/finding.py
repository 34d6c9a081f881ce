"""What the linter reports."""

from __future__ import annotations

from typing import Literal, NamedTuple

from popxl._base.source import SourceLine


class Finding(NamedTuple):
    """Something that runs here, but is probably a mistake, or may not do the same on Graphcore's PopXL."""

    check: Literal["hazard", "transfers", "placement", "extension", "gradient"]
    message: str
    source: SourceLine

    def __str__(self) -> str:
        return f"{self.source}: {self.check}: {self.message}"
