"""PopART's session options."""

from __future__ import annotations

import difflib
from dataclasses import dataclass, field
from enum import Enum
from typing import TYPE_CHECKING, Any

from popart.enums import MeanReductionStrategy, RecomputationType, ReductionType, SyntheticDataMode
from popart.removed import no_attribute
from popxl import extending
from popxl.errors import CoreError
from popxl.extending import VirtualGraphMode, as_int, names_user_line


@dataclass
class SessionOptions(extending.SessionOptions):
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
    enablePrefetchDatastreams: bool = True
    reportOptions: dict[str, str] = field(default_factory=dict)
    gclOptions: dict[str, str] = field(default_factory=dict)
    enableSupportedDataTypeCasting: bool = True
    enableFullyConnectedPass: bool = True
    rearrangeAnchorsOnHost: bool = True
    rearrangeStreamsOnHost: bool = False
    enableOutliningCopyCostPruning: bool = True
    disableGradAccumulationTensorStreams: bool = False
    decomposeGradSum: bool = False
    delayVarUpdates: bool = True
    defaultBufferingDepth: int = 1
    timeLimitScheduler: float = 1e9
    swapLimitScheduler: int = 10**9

    @names_user_line
    def __setattr__(self, name: str, value: Any) -> None:
        if name not in self.__dataclass_fields__:
            raise _no_option(name)
        default = self.__dataclass_fields__[name].default
        if isinstance(default, Enum) and not isinstance(value, type(default)):
            raise TypeError(f"{name} must be a popart.{type(default).__name__}, not {value!r}")
        if name in ("accumulationFactor", "replicatedGraphCount") and (value := as_int(value, name)) < 1:
            raise CoreError(f"{name} must be at least 1, not {value}")
        super().__setattr__(name, value)

    if not TYPE_CHECKING:  # a type checker would take any name for an option

        def __getattr__(self, name):
            raise _no_option(name)


def _no_option(name: str) -> AttributeError:
    similar = difflib.get_close_matches(name, SessionOptions.__dataclass_fields__, 1)
    return no_attribute("SessionOptions", name, f". Use {similar[0]}" if similar else "")
