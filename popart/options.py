"""PopART's session options."""

# ruff: noqa: RUF009 (field_of makes a dataclasses.field)

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from popart import enums
from popart import option_groups as groups
from popart.enums import MeanReductionStrategy, RecomputationType, ReductionType, SyntheticDataMode
from popart.option_groups import Fields, TensorLocation, field_of
from popxl import extending
from popxl.errors import CoreError
from popxl.extending import VirtualGraphMode, as_int, names_user_line


@dataclass
class SessionOptions(Fields, extending.SessionOptions):
    """The options of an Ir with PopART's own added, under PopART's defaults. An unknown name is refused."""

    virtualGraphMode: VirtualGraphMode = VirtualGraphMode.Off
    enableOutlining: bool = True
    enablePipelining: bool = False
    enableGradientAccumulation: bool = False
    accumulationFactor: int = 1
    enableReplicatedGraphs: bool = False
    replicatedGraphCount: int = 1
    accumulationAndReplicationReductionType: ReductionType = ReductionType.Sum
    meanAccumulationAndReplicationReductionStrategy: MeanReductionStrategy = MeanReductionStrategy.Post
    syntheticDataMode: SyntheticDataMode = SyntheticDataMode.Off
    autoRecomputation: RecomputationType = RecomputationType.NoRecompute
    enableSupportedDataTypeCasting: bool = True
    instrumentWithHardwareCycleCounter: bool = False
    enableLoadAndOffloadRNGState: bool = False
    ensureFp32LossScaleTensor: bool = False
    automaticLossScalingSettings: Any = field_of(groups.AutomaticLossScalingSettings())
    weightTensorLocationSettings: Any = field_of(groups.TensorLocationSettings())
    activationTensorLocationSettings: Any = field_of(groups.TensorLocationSettings())
    optimizerStateTensorLocationSettings: Any = field_of(groups.TensorLocationSettings())
    accumulatorTensorLocationSettings: Any = field_of(groups.TensorLocationSettings())
    tensorLocationSettingsOverride: dict[str, TensorLocation] = field_of({})
    executionPhaseSettings: Any = field_of(groups.ExecutionPhaseSettings())
    virtualGraphSplitRatios: list[float] = field_of([])

    # These steer PopART's compiler, and are only stored.
    enableFullyConnectedPass: bool = True
    rearrangeAnchorsOnHost: bool = True
    enableOutliningCopyCostPruning: bool = True
    delayVarUpdates: bool = True
    compileEngine: bool = True
    strictOpVersions: bool = True
    enableVariablesCaching: bool = True
    enableMergeExchange: bool = True
    enableConstantFoldingOfMultipleConsumers: bool = True
    separateCallOpPdfs: bool = True
    rearrangeStreamsOnHost: bool = False
    disableGradAccumulationTensorStreams: bool = False
    decomposeGradSum: bool = False
    opxAliasChecking: bool = False
    opxModifyChecking: bool = False
    groupHostSync: bool = False
    disableOptimizerStateTensorStreams: bool = False
    scheduleNonWeightUpdateGradientConsumersEarly: bool = False
    stashAllTensorsInferencePipeline: bool = False
    createImplicitPipeliningFwdOnlyProgram: bool = False
    enableEfficientOverlapIOTopoCons: bool = False
    useLoopCandidateCreator: bool = False
    exportPoplarComputationGraph: bool = False
    exportPoplarVertexGraph: bool = False
    dotOpNames: bool = False
    useHostCopyOps: bool = False
    enableExplicitMainLoops: bool = False
    explicitRecomputation: bool = False
    outlineThreshold: float = 1.0
    outlineSequenceBreakCost: float = 10000.0
    defaultPrefetchBufferingDepth: int = 1
    timeLimitScheduler: float = 1e9
    swapLimitScheduler: int = 10**9
    mergeVarUpdateMemThreshold: int = 1000000
    transitiveClosureOptimizationThreshold: int = 100000
    kahnTieBreaker: str = "greedy"
    reportOptions: dict[str, str] = field_of({})
    customCodelets: list[str] = field_of([])
    updatableNamedBuffers: list[str] = field_of([])
    hardwareInstrumentations: set[enums.Instrumentation] = field_of({enums.Instrumentation.Outer})
    subgraphCopyingStrategy: enums.SubgraphCopyingStrategy = enums.SubgraphCopyingStrategy.OnEnterAndExit
    mergeVarUpdate: enums.MergeVarUpdateType = enums.MergeVarUpdateType.Off
    batchSerializationSettings: Any = field_of(groups.BatchSerializationSettings())
    accumulateOuterFragmentSettings: Any = field_of(groups.AccumulateOuterFragmentSettings())
    replicatedCollectivesSettings: Any = field_of(groups.ReplicatedCollectivesSettings())
    experimentalSettings: Any = field_of(groups.ExperimentalSettings())

    def enableExplicitIR(self, enable: bool) -> None:
        """Set `useHostCopyOps`, `enableExplicitMainLoops` and `explicitRecomputation` together."""
        self.useHostCopyOps = self.enableExplicitMainLoops = self.explicitRecomputation = enable

    if not TYPE_CHECKING:  # a type checker would take any name for an option

        @names_user_line
        def __setattr__(self, name, value):
            if name in ("accumulationFactor", "replicatedGraphCount") and as_int(value, name) < 1:
                raise CoreError(f"{name} must be at least 1, not {value}")
            super().__setattr__(name, value)
