"""PopART's session options."""

from __future__ import annotations

import difflib
from dataclasses import dataclass, field
from typing import Any

from popart.enums import MeanReductionStrategy, RecomputationType, ReductionType, SyntheticDataMode
from popxl import session_options
from popxl.session_options import VirtualGraphMode

_REPLACED = {
    "ignoreData": "syntheticDataMode = SyntheticDataMode.Zeros",
    "enableVirtualGraphs": "virtualGraphMode = VirtualGraphMode.Manual",
    "autoVirtualGraph": "virtualGraphMode = VirtualGraphMode.Auto",
}


@dataclass
class SessionOptions(session_options.SessionOptions):
    """The options of an Ir with PopART's own added, under PopART's defaults. An unknown name is refused."""

    virtualGraphMode: VirtualGraphMode = VirtualGraphMode.Off
    enablePipelining: bool = False
    enableGradientAccumulation: bool = False
    accumulationFactor: int = 1
    enableReplicatedGraphs: bool = False
    replicatedGraphCount: int = 1
    accumulationAndReplicationReductionType: ReductionType = ReductionType.Sum
    meanAccumulationAndReplicationReductionStrategy: MeanReductionStrategy = MeanReductionStrategy.Post
    syntheticDataMode: SyntheticDataMode = SyntheticDataMode.Off
    enableOutlining: bool = True
    outlineThreshold: float = 1.0
    autoRecomputation: RecomputationType = RecomputationType.NoRecompute
    enableFloatingPointChecks: bool = False
    enablePrefetchDatastreams: bool = True
    convolutionOptions: dict[str, str] = field(default_factory=dict)
    matmulOptions: dict[str, str] = field(default_factory=dict)
    reportOptions: dict[str, str] = field(default_factory=dict)

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in self.__dataclass_fields__:
            alternatives = (
                [_REPLACED[name]]
                if name in _REPLACED
                else difflib.get_close_matches(name, self.__dataclass_fields__, 1)
            )
            raise AttributeError(
                f"there is no option {name}" + "".join(f". Use {other}" for other in alternatives)
            )
        super().__setattr__(name, value)
