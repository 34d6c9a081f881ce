"""Finds the Poplar SDK."""

from __future__ import annotations

import os
from pathlib import Path
from typing import NamedTuple


class Sdk(NamedTuple):
    """The root directory of Poplar."""

    root: Path

    @classmethod
    def enabled(cls) -> Sdk | None:
        """The SDK whose `enable` script was sourced, if any was."""
        root = os.environ.get("POPLAR_SDK_ENABLED")
        return cls(Path(root).absolute()) if root else None

    @property
    def is_present(self) -> bool:
        """Whether the directory holds Poplar's headers."""
        return (self.root / "include" / "poplar" / "Graph.hpp").is_file()


def targets_chips() -> bool:
    """False if POPXL_POPLAR_TARGET names Poplar's IPU Model or its CPU device, which ignore seeds and modes."""
    return os.environ.get("POPXL_POPLAR_TARGET", "").partition(":")[0] not in ("ipu_model", "cpu")
