"""`Options._Popart`: settings by the names of PopART's session options."""

from __future__ import annotations

import copy
import difflib
from collections.abc import Mapping
from typing import Any

from poptorch._logging import logger
from poptorch.options.base import OptionsDict, typed

# A test keeps these equal to the fields of popart.SessionOptions, which this package may not import.
SESSION_OPTIONS = frozenset(
    """
    accumulateOuterFragmentSettings accumulationAndReplicationReductionType accumulationFactor
    accumulatorTensorLocationSettings activationTensorLocationSettings aliasZeroCopy autoRecomputation
    automaticLossScalingSettings batchSerializationSettings bufferingDepthMap cachePath compileEngine
    constantWeights convolutionOptions createImplicitPipeliningFwdOnlyProgram customCodelets decomposeGradSum
    defaultBufferingDepth defaultPrefetchBufferingDepth delayVarUpdates disableGradAccumulationTensorStreams
    disableOptimizerStateTensorStreams dotChecks dotOpNames enableConstantFoldingOfMultipleConsumers
    enableDistributedReplicatedGraphs enableEfficientOverlapIOTopoCons enableEngineCaching enableExplicitMainLoops
    enableFloatingPointChecks enableFullyConnectedPass enableGradientAccumulation enableInplaceAmbiguityChecking
    enableLoadAndOffloadRNGState enableMergeExchange enableNonStableSoftmax enableOutlining
    enableOutliningCopyCostPruning enablePipelining enablePrefetchDatastreams enableReplicatedGraphs
    enableStableNorm enableStochasticRounding enableSupportedDataTypeCasting enableVariablesCaching engineOptions
    ensureFp32LossScaleTensor executionPhaseSettings experimentalSettings explicitRecomputation
    exportPoplarComputationGraph exportPoplarVertexGraph gclOptions globalReplicaOffset globalReplicationFactor
    groupHostSync groupNormStridedChannelGrouping hardwareInstrumentations instrumentWithHardwareCycleCounter
    kahnTieBreaker logDir lstmOptions matmulOptions meanAccumulationAndReplicationReductionStrategy mergeVarUpdate
    mergeVarUpdateMemThreshold numIOTiles optimizerStateTensorLocationSettings opxAliasChecking opxModifyChecking
    outlineSequenceBreakCost outlineThreshold partialsTypeMatMuls rearrangeAnchorsOnHost rearrangeStreamsOnHost
    replicatedCollectivesSettings replicatedGraphCount reportOptions scheduleNonWeightUpdateGradientConsumersEarly
    portableRandomNumbers
    separateCallOpPdfs stashAllTensorsInferencePipeline stochasticRoundingSeed strictOpVersions
    subgraphCopyingStrategy swapLimitScheduler syntheticDataMode tensorLocationSettingsOverride
    throwIfLog2ScaleTensorNotInRange timeLimitScheduler transitiveClosureOptimizationThreshold updatableNamedBuffers
    useHostCopyOps useLoopCandidateCreator virtualGraphMode virtualGraphSplitRatios weightTensorLocationSettings
    """.split()  # noqa: SIM905
)
_OTHER_KEYS = frozenset(
    {"enableExplicitIR", "saveInitializersToFile", "prefetchBufferingDepthMap", "patterns", "patterns_level"}
)


class _PopartOptions(OptionsDict):
    """Settings that have no setter of their own. The dict `options` holds them, and `Precision`'s too."""

    @property
    def options(self) -> dict[str, Any]:
        """All that has been set, by key."""
        return self._values

    def set(self, key: str, value: Any) -> _PopartOptions:  # type: ignore[override]
        """Store a setting. A field of a group is written `group.field`, and an enum's member as an int."""
        self.checkIsFrozen(key)
        known = SESSION_OPTIONS | _OTHER_KEYS
        if typed("key", key, str).partition(".")[0] not in known:
            hint = "".join(f". Did you mean {name!r}?" for name in difflib.get_close_matches(key, known, 1))
            logger.warning("_Popart has no option %r, so it has no effect%s", key, hint)
        self._values[key] = copy.copy(value) if isinstance(value, dict | list | set) else value
        return self

    def _store(self, **values: Any) -> _PopartOptions:
        for key, value in values.items():
            self.set(key, value)
        return self

    def _merge(self, key: str, entries: Mapping[str, str]) -> None:
        self.set(key, {**self._values.get(key, {}), **entries})

    def setEngineOptions(self, engine_options: dict[str, str]) -> _PopartOptions:
        """Set the key `engineOptions`."""
        return self.set("engineOptions", typed("engine_options", engine_options, dict))

    def setPatterns(self, patterns: dict[str, bool], level: int = 2) -> _PopartOptions:
        """Store PopART's rewrites to use. They change nothing here."""
        return self._store(
            patterns=typed("patterns", patterns, dict), patterns_level=typed("level", level, int)
        )
