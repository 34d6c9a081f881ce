"""The settings that an Ir carries to its Sessions."""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from popxl._base.enums import PascalCaseEnum
from popxl._base.hints import warn_if_misspelt

LEAST_IO_TILES = 32


def is_valid_io_tile_count(io_tiles: int) -> bool:
    """Whether an IPU can set this many tiles aside for transfers."""
    return not io_tiles or (io_tiles >= LEAST_IO_TILES and not io_tiles % 2)


class VirtualGraphMode(PascalCaseEnum):
    """How ops get their IPUs. A PopXL program always places them by hand."""

    Off = 0
    Manual = 1
    Auto = 2
    ExecutionPhases = 3


def _cache_folder() -> str:
    return os.environ.get("POPXL_CACHE_DIR") or os.environ.get("POPART_CACHE_DIR") or ""


@dataclass
class SessionOptions:
    """Options under the names that existing programs use. Any other name is stored and ignored.

    A name that is nearly an option's also gives a warning. The manual's page on options says what each one does.
    """

    enableInplaceAmbiguityChecking: bool = True
    throwIfLog2ScaleTensorNotInRange: bool = True
    groupNormStridedChannelGrouping: bool = False
    numIOTiles: int = 0
    partialsTypeMatMuls: str = ""
    enableStochasticRounding: bool = False
    stochasticRoundingSeed: int = 0
    enableFloatingPointChecks: bool = False
    dotChecks: set[str] = field(default_factory=set)
    logDir: str = ""
    enableDistributedReplicatedGraphs: bool = False
    globalReplicationFactor: int = 1
    globalReplicaOffset: int = 0

    # Only the Poplar back end acts on these.
    engineOptions: dict[str, str] = field(default_factory=dict)
    enableEngineCaching: bool = field(default_factory=lambda: bool(_cache_folder()))
    cachePath: str = field(default_factory=lambda: _cache_folder() or "session_cache")

    # Programs read or set these, and they change nothing here.
    enableStableNorm: bool = False
    aliasZeroCopy: bool = True
    useHostCopyOps: bool = True
    enableExplicitMainLoops: bool = True
    explicitRecomputation: bool = True
    constantWeights: bool = True
    virtualGraphMode: VirtualGraphMode = VirtualGraphMode.Manual

    if not TYPE_CHECKING:  # a type checker would let any name be set

        def __setattr__(self, name: str, value: object) -> None:
            if name not in self.__dataclass_fields__:
                warn_if_misspelt(self, name, self.__dataclass_fields__)
            super().__setattr__(name, value)
