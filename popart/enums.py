"""PopART's enums."""

from enum import Enum, auto

from popxl.extending import PascalCaseEnum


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


class ReductionType(PascalCaseEnum):
    """How a loss or gradients are combined."""

    Sum = auto()
    Mean = auto()
    NoReduction = auto()


class MeanReductionStrategy(PascalCaseEnum):
    """When a mean divides."""

    Running = auto()
    Post = auto()


class RecomputationType(PascalCaseEnum):
    """Which activations are computed again in the backward pass."""

    NoRecompute = auto()
    Standard = auto()
    NormOnly = auto()
    Pipeline = auto()
    RecomputeAll = auto()


class SyntheticDataMode(PascalCaseEnum):
    """What stands in for a program's inputs."""

    Off = auto()
    Zeros = auto()
    RandomNormal = auto()
    RandomUniform = auto()


class SyncPattern(PascalCaseEnum):
    """Which IPUs synchronise together."""

    Full = auto()
    SinglePipeline = auto()
    ReplicaAndLadder = auto()


class DeviceConnectionType(PascalCaseEnum):
    """When a device is attached."""

    Always = auto()
    OnDemand = auto()
    Never = auto()


class DeviceSelectionCriterion(PascalCaseEnum):
    """Which free device is taken."""

    First = auto()
    Random = auto()


class InitType(int, PascalCaseEnum):
    """What a new tensor from `aiGraphcore.init` holds."""

    NoInit = 0
    Zero = 1


class AnchorReturnTypeId(PascalCaseEnum):
    """Which of a tensor's values a run returns."""

    Final = auto()
    EveryN = auto()
    All = auto()
    Sum = auto()


class PatternsLevel(PascalCaseEnum):
    """A ready-made set of patterns."""

    NoPatterns = auto()
    Minimal = auto()
    Default = auto()
    All = auto()


class ReplicatedStreamMode(PascalCaseEnum):
    """Whether each replica has its own data for an input, or all share it."""

    Replicate = auto()
    Broadcast = auto()


class ExchangeStrategy(PascalCaseEnum):
    """When PopART would transfer an input. It changes nothing here."""

    JustInTime = auto()
    OverlapInnerLoop = auto()
    OverlapLoops = auto()
    OverlapStep = auto()


class AdamMode(PascalCaseEnum):
    """The member of the Adam family."""

    Adam = auto()
    AdamNoBias = auto()
    AdaMax = auto()
    Lamb = auto()
    LambNoBias = auto()


class WeightDecayMode(PascalCaseEnum):
    """Whether weight decay joins the step, as in AdamW, or the gradient."""

    Decay = auto()
    L2Regularization = auto()
