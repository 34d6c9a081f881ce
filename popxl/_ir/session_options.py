"""The settings that an Ir carries to its Sessions."""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from popxl._base.arguments import as_int
from popxl._base.enums import PascalCaseEnum
from popxl._base.hints import warn_if_misspelt
from popxl._base.source import names_user_line
from popxl._ir import option_values as values

LEAST_IO_TILES = 32
MAX_REPLICAS = 2**16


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


def _no_automatic_loss_scaling(settings: Any, what: str) -> Any:
    check = values.only(False, because="popxl scales losses in the optimisers of popxl_addons")
    check(getattr(settings, "enabled", settings), f"{what}.enabled")
    return settings


_DICTS = (values.EngineOptions, values.MatmulOptions, values.ConvolutionOptions, values.LstmOptions)

_CHECKS: dict[str, values.Check] = {
    **{kind.name: kind.checked for kind in _DICTS},
    "numIOTiles": values.count,
    "defaultBufferingDepth": values.count,
    "stochasticRoundingSeed": values.count,
    "partialsTypeMatMuls": values.one_of("", "half", "float", any_case=True),
    "enableNonStableSoftmax": values.only(False, because="popxl's softmax always subtracts the maximum"),
}

# PopART's names that an Ir lacks, and that would act on a program of Graphcore's PopXL.
_FOREIGN_CHECKS: dict[str, values.Check] = {
    "syntheticDataMode": values.only("Off", because="only popart and the addons' trainer make up inputs"),
    "accumulationFactor": values.only(
        1, because="only popart and the addons' trainer accumulate by a setting"
    ),
    "automaticLossScalingSettings": _no_automatic_loss_scaling,
}


@dataclass
class SessionOptions:
    """Options under the names that existing programs use. The manual's page on options says what each one does.

    A value that means nothing is refused, as is one that popxl could not act on as an IPU would. Any other name is
    stored and ignored, with a warning if it is nearly an option's.
    """

    enableInplaceAmbiguityChecking: bool = True
    throwIfLog2ScaleTensorNotInRange: bool = True
    groupNormStridedChannelGrouping: bool = False
    numIOTiles: int = 0
    partialsTypeMatMuls: str = ""
    enableStochasticRounding: bool = False
    stochasticRoundingSeed: int = 0
    enableFloatingPointChecks: bool = False
    engineOptions: dict[str, str] = field(default_factory=dict)
    matmulOptions: dict[str, str] = field(default_factory=dict)
    convolutionOptions: dict[str, str] = field(default_factory=dict)
    dotChecks: set[str] = field(default_factory=set)
    logDir: str = ""
    enableDistributedReplicatedGraphs: bool = False
    globalReplicationFactor: int = 1
    globalReplicaOffset: int = 0

    enableOutlining: bool = False  # only the IPU model acts on it

    # Only the Poplar back end acts on these.
    portableRandomNumbers: bool = False
    enableEngineCaching: bool = field(default_factory=lambda: bool(_cache_folder()))
    cachePath: str = field(default_factory=lambda: _cache_folder() or "session_cache")
    enablePrefetchDatastreams: bool = True
    defaultBufferingDepth: int = 1
    bufferingDepthMap: dict[str, int] = field(default_factory=dict)
    gclOptions: dict[str, str] = field(default_factory=dict)

    # Programs read or set these, and they change nothing here.
    enableStableNorm: bool = False
    enableNonStableSoftmax: bool = False
    lstmOptions: dict[str, str] = field(default_factory=dict)
    aliasZeroCopy: bool = True
    useHostCopyOps: bool = True
    enableExplicitMainLoops: bool = True
    explicitRecomputation: bool = True
    constantWeights: bool = True
    virtualGraphMode: VirtualGraphMode = VirtualGraphMode.Manual

    if not TYPE_CHECKING:  # a type checker would let any name be set

        @names_user_line
        def __setattr__(self, name: str, value: object) -> None:
            known = self.__dataclass_fields__.get(name)
            if known is None:
                warn_if_misspelt(self, name, self.__dataclass_fields__)
            elif known.type == "bool":
                value = values.flag(value, name)
            check = (_CHECKS if known else _FOREIGN_CHECKS).get(name)
            super().__setattr__(name, check(value, name) if check else value)

        def __getattribute__(self, name: str) -> object:
            value = super().__getattribute__(name)
            if isinstance(value, values.OptionDict):
                value.catch_up()
            return value


def checked_replicas(value: Any, what: str) -> int:
    """A number of replicas that an Ir can have."""
    replicas = as_int(value, what)
    if not 1 <= replicas <= MAX_REPLICAS:
        raise ValueError(f"{what} must be from 1 to {MAX_REPLICAS}, not {replicas}")
    return replicas


@dataclass
class IrOptions(SessionOptions):
    """An Ir's options, two of which are where it keeps its number of replicas."""

    enableReplicatedGraphs: bool = False
    replicatedGraphCount: int = 1

    _has_session = False

    @property
    def _replicas(self) -> int:
        return self.replicatedGraphCount if self.enableReplicatedGraphs else 1

    if not TYPE_CHECKING:

        @names_user_line
        def __setattr__(self, name: str, value: object) -> None:
            if name == "replicatedGraphCount":
                value = checked_replicas(value, name)
            replicas, old = self._replicas, vars(self).get(name)
            super().__setattr__(name, value)
            if self._has_session and self._replicas != replicas:
                super().__setattr__(name, old)
                raise RuntimeError("the replication factor cannot change once a Session has been made")
