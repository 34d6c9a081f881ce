"""The names of PopART that PopXL programs use: exceptions, enums, options, devices and the logger."""

from collections.abc import Mapping
from importlib import metadata
from typing import Any

from popart._internal import ir as _internal_ir
from popart.devices import DeviceManager
from popart.enums import (
    DataType,
    DeviceConnectionType,
    DeviceSelectionCriterion,
    MeanReductionStrategy,
    RecomputationType,
    ReductionType,
    SyncPattern,
    SyntheticDataMode,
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
from popart.options import SessionOptions
from popxl.ops.collectives import CommGroup, CommGroupType
from popxl.session.devices import DeviceInfo, DeviceType
from popxl.session_options import VirtualGraphMode
from popxl.tensorlocation import (
    ExecutionContext,
    ReplicatedTensorSharding,
    TensorLocation,
    TensorStorage,
    TileSet,
)


class PyWeightsIO:
    """Weights by tensor id."""

    def __init__(self, weights: Mapping[str, Any]) -> None:
        self.arrays = dict(weights)


def versionString() -> str:
    """The version of popxl, and of the API that it implements."""
    try:
        version = metadata.version("popxl")
    except metadata.PackageNotFoundError:
        version = "from source"
    return f"3.4.0 (popxl {version})"
