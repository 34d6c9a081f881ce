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
    """When an input or an anchor is transferred. It changes no result."""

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


class SGDAccumulatorAndMomentum(PascalCaseEnum):
    """Whether SGD's accumulator and velocity are one tensor or two."""

    Combined = auto()
    Separate = auto()


class AdaptiveMode(PascalCaseEnum):
    """The rule of an `Adaptive` optimiser."""

    AdaGrad = auto()
    RMSProp = auto()
    CenteredRMSProp = auto()
    AdaDelta = auto()


class CollectiveOperator(PascalCaseEnum):
    """How `aiGraphcore.replicatedallreduce` combines the replicas' values. `Local` leaves them apart."""

    Add = auto()
    Mean = auto()
    Mul = auto()
    Min = auto()
    Max = auto()
    LogicalAnd = auto()
    LogicalOr = auto()
    SquareAdd = auto()
    Local = auto()


class ScatterReduction(PascalCaseEnum):
    """How `aiGraphcore.scatterreduce` combines the values that meet."""

    Sum = auto()
    Max = auto()
    Min = auto()
    Mul = auto()
    NoReduction = auto()


class VariableRetrievalMode(PascalCaseEnum):
    """Which replicas' values of a weight are read. `AllReduceReplicas` is not supported."""

    OnePerGroup = auto()
    AllReduceReplicas = auto()
    AllReplicas = auto()


class GradientTensorTrackingMethod(PascalCaseEnum):
    """Which gradients automatic loss scaling watches."""

    AllNonViewChangingGradientTensors = auto()
    ConvAndMatmulGradients = auto()
    GradientsOfUserSpecifiedTensors = auto()


class RecomputeType(PascalCaseEnum):
    """Whether the backward pass keeps a node's outputs, or computes them again."""

    Undefined = auto()
    Checkpoint = auto()
    Recompute = auto()
    Recomputed = auto()


class Instrumentation(PascalCaseEnum):
    """Which IPUs count cycles."""

    Outer = auto()
    Inner = auto()


class SubgraphCopyingStrategy(PascalCaseEnum):
    """When a call copies its inputs and outputs."""

    OnEnterAndExit = auto()
    JustInTime = auto()


class MergeVarUpdateType(PascalCaseEnum):
    """Which weights share an update op."""

    Off = auto()
    All = auto()
    AutoLoose = auto()
    AutoTight = auto()


class AccumulateOuterFragmentSchedule(PascalCaseEnum):
    """How the IPUs order their weight updates."""

    Scheduler = auto()
    Serial = auto()
    OverlapCycleOptimized = auto()
    OverlapMemoryOptimized = auto()


class ExecutionPhaseIOSchedule(PascalCaseEnum):
    """When a phase loads its tensors."""

    Preload = auto()
    OnDemand = auto()


class ExecutionPhaseSchedule(PascalCaseEnum):
    """How a phase orders its transfers and its computation."""

    Interleaving = auto()
    Batch = auto()
    BatchClusteredIO = auto()


class BatchSerializationTransformContext(PascalCaseEnum):
    """Whether a batch is split before autodiff or after it."""

    Fwd = Forward = 0
    Bwd = Backward = 1


class BatchSerializationMethod(PascalCaseEnum):
    """How the parts of a batch are repeated."""

    UnrollDynamic = auto()
    UnrollStatic = auto()
    Loop = auto()


class BatchSerializationBatchSchedule(PascalCaseEnum):
    """How the parts of a batch are ordered."""

    Scheduler = auto()
    Isomorphic = auto()
    OverlapOnIo = auto()
    OverlapOnCompute = auto()
