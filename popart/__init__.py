"""PopART's Python API on popxl: build an ONNX model, and run or train it in a session.

`Builder` and the sessions need the `onnx` extra, and load it when they are first used.
"""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING

from popart._internal import ir as _internal_ir  # programs reach it as popart._internal.ir
from popart.dataflow import AnchorReturnType, DataFlow
from popart.devices import DeviceManager
from popart.enums import (
    AccumulateOuterFragmentSchedule,
    AdamMode,
    AdaptiveMode,
    AnchorReturnTypeId,
    BatchSerializationBatchSchedule,
    BatchSerializationMethod,
    BatchSerializationTransformContext,
    CollectiveOperator,
    DataType,
    DeviceConnectionType,
    DeviceSelectionCriterion,
    ExchangeStrategy,
    ExecutionPhaseIOSchedule,
    ExecutionPhaseSchedule,
    GradientTensorTrackingMethod,
    InitType,
    Instrumentation,
    MeanReductionStrategy,
    MergeVarUpdateType,
    PatternsLevel,
    RecomputationType,
    RecomputeType,
    ReductionType,
    ReplicatedStreamMode,
    ScatterReduction,
    SGDAccumulatorAndMomentum,
    SubgraphCopyingStrategy,
    SyncPattern,
    SyntheticDataMode,
    VariableRetrievalMode,
    WeightDecayMode,
)
from popart.exceptions import (
    OutOfMemoryException,
    popart_exception,
    popart_internal_exception,
    popart_runtime_error,
    poplar_application_runtime_error,
    poplar_exception,
    poplar_recoverable_runtime_error,
    poplar_runtime_error,
    poplar_system_runtime_error,
    poplar_unknown_runtime_error,
    poplar_unrecoverable_runtime_error,
    poplibs_exception,
)
from popart.logger import Logger, getLogger
from popart.optimizers import SGD, Adam, Adaptive, ClipNormSettings, ConstSGD, Optimizer, OptimizerValue
from popart.option_groups import (
    AccumulateOuterFragmentSettings,
    AutomaticLossScalingSettings,
    BatchSerializationSettings,
    ExecutionPhaseSettings,
    ExperimentalSettings,
    ReplicatedCollectivesSettings,
    TensorLocation,
    TensorLocationSettings,
)
from popart.options import SessionOptions
from popart.patterns import Patterns
from popart.removed import no_export as _no_export
from popart.reserved import (
    reservedAccl1Prefix,
    reservedAccl2Prefix,
    reservedAccl3Prefix,
    reservedAcclPrefix,
    reservedAccumPrefix,
    reservedGradientPrefix,
    reservedStepPrefix,
    reservedUpdatedVarPrefix,
)
from popart.stepio import PyStepIO, PyStepIOCallback, PyWeightsIO
from popart.tensor_info import InputSettings, InputShapeInfo, TensorInfo
from popart.variable_settings import VariableSettings
from popart.versions import (
    defaultAiGraphcoreOpset,
    defaultAiOnnxOpset,
    packageHash,
    versionNumber,
    versionString,
)
from popxl import (
    ExecutionContext,
    ReplicatedTensorSharding,
    TensorStorage,
    TileSet,
)
from popxl.extending import DeviceInfo, DeviceType, VirtualGraphMode
from popxl.extending import register_library as _register_library
from popxl.ops.collectives import CommGroup, CommGroupType

__all__ = [
    "SGD",
    "AccumulateOuterFragmentSchedule",
    "AccumulateOuterFragmentSettings",
    "Adam",
    "AdamMode",
    "Adaptive",
    "AdaptiveMode",
    "AnchorReturnType",
    "AnchorReturnTypeId",
    "AutomaticLossScalingSettings",
    "BatchSerializationBatchSchedule",
    "BatchSerializationMethod",
    "BatchSerializationSettings",
    "BatchSerializationTransformContext",
    "Builder",
    "ClipNormSettings",
    "CollectiveOperator",
    "CommGroup",
    "CommGroupType",
    "ConstSGD",
    "DataFlow",
    "DataType",
    "DeviceConnectionType",
    "DeviceInfo",
    "DeviceManager",
    "DeviceSelectionCriterion",
    "DeviceType",
    "ExchangeStrategy",
    "ExecutionContext",
    "ExecutionPhaseIOSchedule",
    "ExecutionPhaseSchedule",
    "ExecutionPhaseSettings",
    "ExperimentalSettings",
    "GradientTensorTrackingMethod",
    "GraphTransformer",
    "InferenceSession",
    "InitType",
    "InputSettings",
    "InputShapeInfo",
    "Instrumentation",
    "Logger",
    "MeanReductionStrategy",
    "MergeVarUpdateType",
    "Optimizer",
    "OptimizerValue",
    "OutOfMemoryException",
    "Patterns",
    "PatternsLevel",
    "PyStepIO",
    "PyStepIOCallback",
    "PyWeightsIO",
    "RecomputationType",
    "RecomputeType",
    "ReductionType",
    "ReplicatedCollectivesSettings",
    "ReplicatedStreamMode",
    "ReplicatedTensorSharding",
    "SGDAccumulatorAndMomentum",
    "ScatterReduction",
    "SessionOptions",
    "SubgraphCopyingStrategy",
    "SyncPattern",
    "SyntheticDataMode",
    "TensorInfo",
    "TensorLocation",
    "TensorLocationSettings",
    "TensorStorage",
    "TileSet",
    "TrainingSession",
    "VariableRetrievalMode",
    "VariableSettings",
    "VirtualGraphMode",
    "WeightDecayMode",
    "defaultAiGraphcoreOpset",
    "defaultAiOnnxOpset",
    "getLogger",
    "packageHash",
    "popart_exception",
    "popart_internal_exception",
    "popart_runtime_error",
    "poplar_application_runtime_error",
    "poplar_exception",
    "poplar_recoverable_runtime_error",
    "poplar_runtime_error",
    "poplar_system_runtime_error",
    "poplar_unknown_runtime_error",
    "poplar_unrecoverable_runtime_error",
    "poplibs_exception",
    "reservedAccl1Prefix",
    "reservedAccl2Prefix",
    "reservedAccl3Prefix",
    "reservedAcclPrefix",
    "reservedAccumPrefix",
    "reservedGradientPrefix",
    "reservedStepPrefix",
    "reservedUpdatedVarPrefix",
    "versionNumber",
    "versionString",
]

_NEED_ONNX = {
    "Builder": "popart.building.builder",
    "GraphTransformer": "popart.graph_transformer",
    "InferenceSession": "popart.sessions",
    "TrainingSession": "popart.sessions",
}

if TYPE_CHECKING:
    from popart.building.builder import Builder
    from popart.graph_transformer import GraphTransformer
    from popart.sessions import InferenceSession, TrainingSession
else:

    def __getattr__(name):
        if name not in _NEED_ONNX:
            raise _no_export(name)
        _import_module("popxl.importers.onnx")  # it says how to install onnx, if that is missing
        module = _import_module(_NEED_ONNX[name])
        _register_library(module.__name__)
        return getattr(module, name)


def __dir__() -> list[str]:
    return list(__all__)


_register_library(__name__)
