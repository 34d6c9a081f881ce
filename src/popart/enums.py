"""PopART's enums."""

from enum import Enum, auto


class DataType(Enum):
    """Element types. `popxl.dtype.as_dtype` converts them."""

    UINT8 = auto()
    INT8 = auto()
    FLOAT8_143 = auto()
    FLOAT8_152 = auto()
    UINT16 = auto()
    INT16 = auto()
    INT32 = auto()
    INT64 = auto()
    UINT32 = auto()
    UINT64 = auto()
    BOOL = auto()
    FLOAT = auto()
    FLOAT16 = auto()
    BFLOAT16 = auto()
    DOUBLE = auto()
    COMPLEX64 = auto()
    COMPLEX128 = auto()
    STRING = auto()
    UNDEFINED = auto()


class ReductionType(Enum):
    """How a loss or gradients are combined."""

    Sum = auto()
    Mean = auto()
    NoReduction = auto()


class MeanReductionStrategy(Enum):
    """When a mean divides."""

    Running = auto()
    Post = auto()


class RecomputationType(Enum):
    """Which activations are computed again in the backward pass."""

    NoRecompute = auto()
    Standard = auto()
    NormOnly = auto()
    Pipeline = auto()
    RecomputeAll = auto()


class SyntheticDataMode(Enum):
    """What stands in for a program's inputs."""

    Off = auto()
    Zeros = auto()
    RandomNormal = auto()
    RandomUniform = auto()


class SyncPattern(Enum):
    """Which IPUs synchronise together."""

    Full = auto()
    SinglePipeline = auto()
    ReplicaAndLadder = auto()


class DeviceConnectionType(Enum):
    """When a device is attached."""

    Always = auto()
    OnDemand = auto()
    Never = auto()


class DeviceSelectionCriterion(Enum):
    """Which free device is taken."""

    First = auto()
    Random = auto()
