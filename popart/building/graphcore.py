"""`builder.aiGraphcore`: the operators of the domain `ai.graphcore`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from onnx import AttributeProto

from popart.building.multiconv import inputs_of, list_attributes
from popart.building.operators import Attribute, Operator, element_type, method_for, write_node
from popart.enums import CollectiveOperator, DataType, InitType, ReductionType, ScatterReduction
from popxl.extending import names_user_line
from popxl.ops.collectives import CommGroup

if TYPE_CHECKING:
    from popart.building.builder import Builder

DOMAIN = "ai.graphcore"

Given = tuple[int, Any]  # an attribute's type, and its value or None

_FLOAT, _INT, _INTS, _STRING = (
    AttributeProto.FLOAT,
    AttributeProto.INT,
    AttributeProto.INTS,
    AttributeProto.STRING,
)
_ANY_NUMBER = 2**31
_WINDOW = {"axes": Attribute(_INTS), "sizes": Attribute(_INTS)}

# What a node calls the members of each enum, in order.
_SPELLINGS = {
    ReductionType: "Sum Mean None",
    ScatterReduction: "sum max min mul none",
    CollectiveOperator: "add mean mul min max and or square_add local",
}


def _operator(
    op_type: str, inputs: int | range, outputs: int | range = 1, /, **attributes: Attribute
) -> Operator:
    inputs, outputs = (n if isinstance(n, range) else range(n, n + 1) for n in (inputs, outputs))
    return Operator(op_type, inputs, attributes, outputs, DOMAIN)


def _method(
    op_type: str, inputs: int | range, outputs: int | range = 1, /, **attributes: Attribute
) -> Callable[..., Any]:
    return method_for(op_type.lower(), _operator(op_type, inputs, outputs, **attributes))


def _spelt(name: str, member: Any, enum: Any) -> Given:
    if not isinstance(member, enum):
        raise TypeError(f"{name} must be a popart.{enum.__name__}, not {member!r}")
    return _STRING, _SPELLINGS[enum].split()[list(enum).index(member)]


def _reduction(member: ReductionType) -> Given:
    return _spelt("reduction", member, ReductionType)


class AiGraphcore:
    """Graphcore's operators. Each parameter after `args` becomes the attribute of that name."""

    def __init__(self, builder: Builder) -> None:
        self.builder = builder

    atan2 = _method("Atan2", 2)
    batchnormalization = _method(
        "BatchNormalization", 5, range(1, 6), epsilon=Attribute(_FLOAT, 1e-5), momentum=Attribute(_FLOAT, 0.9)
    )
    bitwiseand = _method("BitwiseAnd", 2)
    bitwisenot = _method("BitwiseNot", 1)
    bitwiseor = _method("BitwiseOr", 2)
    bitwisexnor = _method("BitwiseXnor", 2)
    bitwisexor = _method("BitwiseXor", 2)
    bucketize = _method("Bucketize", 2, right=Attribute(_INT, 0))
    call = _method("Call", range(_ANY_NUMBER), range(1, _ANY_NUMBER), callee=Attribute(AttributeProto.GRAPH))
    copyvarupdate = _method("CopyVarUpdate", 2)
    ctcbeamsearchdecoder = _method(
        "CtcBeamSearchDecoder",
        2,
        3,
        blank=Attribute(_INT, 0),
        beam_width=Attribute(_INT, 100),
        top_paths=Attribute(_INT, 1),
    )
    depthtospace = _method("DepthToSpace", 1, blocksize=Attribute(_INT), mode=Attribute(_STRING, "DCR"))
    detach = _method("Detach", 1)
    dynamicadd = _method("DynamicAdd", 3, **_WINDOW)
    dynamicslice = _method("DynamicSlice", range(2, 4), **_WINDOW, noOverlap=Attribute(_INT, 0))
    dynamicupdate = _method("DynamicUpdate", 3, **_WINDOW, noOverlap=Attribute(_INT, 0))
    dynamiczero = _method("DynamicZero", 2, **_WINDOW)
    expm1 = _method("Expm1", 1)
    fmod = _method("Fmod", 2)
    gelu = _method("Gelu", 1)
    geluerf = _method("GeluErf", 1)
    groupedgather = _method("GroupedGather", 2, axis=Attribute(_INT, 0), group_size=Attribute(_INT, 1))
    groupnormalization = _method(
        "GroupNormalization", 3, 3, num_groups=Attribute(_INT), epsilon=Attribute(_FLOAT, 1e-5)
    )
    incrementmod = _method("IncrementMod", 1, increment=Attribute(_FLOAT), modulus=Attribute(_FLOAT))
    log1p = _method("Log1p", 1)
    lstm = _method("LSTM", range(2, 6), 2, outputFullSequence=Attribute(_INT, 1))
    nearbyint = _method("NearbyInt", 1)
    nop = _method("Nop", 1)
    normalize_image = method_for(
        "normalize_image", _operator("NormalizeImage", 3, scale=Attribute(_FLOAT, 1.0))
    )
    packedDataBlock = method_for(
        "packedDataBlock",
        _operator(
            "PackedDataBlock",
            range(5, _ANY_NUMBER),
            maxSequenceLengths=Attribute(_INTS),
            resultSize=Attribute(_INT),
            callbackBatchSize=Attribute(_INT),
            callback=Attribute(AttributeProto.GRAPH),
        ),
    )
    remainder = _method("Remainder", 2)
    reverse = _method("Reverse", 1, dimensions=Attribute(_INTS))
    round = _method("Round", 1)
    scale = _method("Scale", 1, scale=Attribute(_FLOAT))
    scaledadd = _method(
        "ScaledAdd", range(2, 5), scale0=Attribute(_FLOAT, 1.0), scale1=Attribute(_FLOAT, 1.0)
    )
    sequenceslice = _method("SequenceSlice", 5, zeroUnused=Attribute(_INT, 0))
    shapeddropout = _method("ShapedDropout", 1, shape=Attribute(_INTS), ratio=Attribute(_FLOAT, 0.5))
    slice = _method("Slice", 1, ends=Attribute(_INTS), starts=Attribute(_INTS), axes=Attribute(_INTS, []))
    sort = _method(
        "Sort", 1, 2, axis=Attribute(_INT, -1), descending=Attribute(_INT, 0), stable=Attribute(_INT, 0)
    )
    subsample = _method("Subsample", 1, strides=Attribute(_INTS))
    swish = _method("Swish", 1)

    # The rest have an argument that is not yet an attribute's value, or have no `debugContext` at the end.

    @names_user_line
    def abort(self, args: Sequence[str] = (), debugContext: str = "") -> None:
        """Stop each run with a `poplar_runtime_error`: always, or if the one input is not all zeros."""
        self._write(_operator("Abort", range(2), 0), args, debugContext)

    @names_user_line
    def ctcloss(
        self,
        args: Sequence[str],
        reduction: ReductionType = ReductionType.Mean,
        blank: int = 0,
        outDataType: str | DataType = "UNDEFINED",
        zeroInfinity: bool = False,
        debugContext: str = "",
    ) -> Any:
        """PyTorch's CTC loss for `args = [log_probs, targets, input_lengths, target_lengths]`."""
        is_undefined = outDataType in ("UNDEFINED", DataType.UNDEFINED)
        return self._write(
            _operator("Ctc", 4),
            args,
            debugContext,
            reduction=_reduction(reduction),
            blank=(_INT, blank),
            outDataType=(_INT, None if is_undefined else element_type(outDataType)),
            zeroInfinity=(_INT, zeroInfinity),
        )

    @names_user_line
    def identityloss(
        self, args: Sequence[str], reduction: ReductionType = ReductionType.Mean, debugContext: str = ""
    ) -> Any:
        """The input, reduced."""
        return self._write(_operator("IdentityLoss", 1), args, debugContext, reduction=_reduction(reduction))

    @names_user_line
    def init(
        self,
        shape: Sequence[int],
        data_type: Any,
        init_type: int = InitType.Zero,
        batch_axis: int | str | None = None,
        debugContext: str = "",
    ) -> Any:
        """A new tensor. `batch_axis` is a hint, and a string in its place is the `debugContext`."""
        if isinstance(batch_axis, str):
            debugContext, batch_axis = batch_axis, None
        integers = {"data_type": data_type, "init_type": init_type, "batch_axis": batch_axis}
        given = {name: (_INT, value) for name, value in integers.items()}
        return self._write(_operator("Init", 0), [], debugContext, shape=(_INTS, shape), **given)

    @names_user_line
    def l1loss(
        self,
        args: Sequence[str],
        lambda_: float,
        reduction: ReductionType = ReductionType.Mean,
        debugContext: str = "",
    ) -> Any:
        """`lambda_ * abs(x)`, reduced."""
        given = {"lambda": (_FLOAT, lambda_), "reduction": _reduction(reduction)}
        return self._write(_operator("L1", 1), args, debugContext, **given)

    @names_user_line
    def multiconv(
        self,
        args: Sequence[Sequence[str]],
        dilations: Sequence[Sequence[int]] = (),
        inDilations: Sequence[Sequence[int]] = (),
        pads: Sequence[Sequence[int]] = (),
        outPads: Sequence[Sequence[int]] = (),
        strides: Sequence[Sequence[int]] = (),
        availableMemoryProportions: Sequence[float] = (),
        partialsTypes: Sequence[str] = (),
        planType: str | None = None,
        perConvReservedTiles: int | None = None,
        cycleBackOff: float | None = None,
        enableConvDithering: Sequence[int] = (),
        debugContext: str = "",
    ) -> list[str]:
        """A convolution for each `[x, w]` or `[x, w, bias]` of `args`. Each list is empty, or has an entry for each.

        `inDilations` spreads the input out, and `outPads` pads the result before the bias is added.
        """
        inputs = inputs_of(args)
        spatial = (dilations, inDilations, pads, outPads, strides)
        hints = (availableMemoryProportions, partialsTypes, enableConvDithering)
        outputs = self._write(
            _operator("MultiConv", range(2, _ANY_NUMBER), len(args)),
            inputs,
            debugContext,
            **list_attributes(self.builder, args, spatial, hints),
            planType=(_STRING, planType),
            perConvReservedTiles=(_INT, perConvReservedTiles),
            cycleBackOff=(_FLOAT, cycleBackOff),
        )
        return [outputs] if isinstance(outputs, str) else list(outputs)

    @names_user_line
    def nllloss(
        self,
        args: Sequence[str],
        reduction: ReductionType = ReductionType.Mean,
        ignoreIndex: int | None = None,
        inputIsLogProbability: bool = False,
        debugContext: str = "",
    ) -> Any:
        """`-log(p[label])` for `args = [p, label]`, reduced. The classes are on the last axis of `p`."""
        given = {"ignoreIndex": (_INT, ignoreIndex), "inputIsLogProbability": (_INT, inputIsLogProbability)}
        return self._write(_operator("Nll", 2), args, debugContext, **given, reduction=_reduction(reduction))

    @names_user_line
    def printtensor(
        self,
        args: Sequence[str],
        print_gradient: int = 1,
        debugContext: str = "",
        title: str = "",
        summariseThreshold: int = 1000,
        edgeItems: int = 3,
        maxLineWidth: int = 75,
        digits: int = 8,
        floatFormat: int = 0,
        separator: str = " ",
        openBracket: str = "[",
        closeBracket: str = "]",
    ) -> Any:
        """The input, which is also written to standard error, as by `popxl.ops.print_tensor`.

        `floatFormat` is 0 to choose from the data, 1 for fixed, 2 for scientific, or 3 for no common format.
        """
        return self._write(
            _operator("PrintTensor", 1),
            args,
            debugContext,
            print_gradient=(_INT, print_gradient),
            title=(_STRING, title),
            summariseThreshold=(_INT, summariseThreshold),
            edgeItems=(_INT, edgeItems),
            maxLineWidth=(_INT, maxLineWidth),
            digits=(_INT, digits),
            floatFormat=(_INT, floatFormat),
            separator=(_STRING, separator),
            openBracket=(_STRING, openBracket),
            closeBracket=(_STRING, closeBracket),
        )

    @names_user_line
    def reducemedian(
        self,
        args: Sequence[str],
        axes: Sequence[int] | None = None,
        keepdims: int = 1,
        debugContext: str = "",
    ) -> Any:
        """The lower middle values, and their row-major positions on the reduced axes. None means all axes."""
        given = {"axes": (_INTS, axes), "keepdims": (_INT, keepdims)}
        return self._write(_operator("ReduceMedian", 1, 2), args, debugContext, **given)

    @names_user_line
    def replicatedallreduce(
        self,
        args: Sequence[str],
        collectiveOperator: CollectiveOperator | None = None,
        commGroup: CommGroup | None = None,
        debugContext: str = "",
    ) -> Any:
        """The input reduced over each group of replicas: by default, the sum over them all."""
        if not isinstance(commGroup, CommGroup | None):
            raise TypeError(f"commGroup must be a popart.CommGroup, not {commGroup!r}")
        member = CollectiveOperator.Add if collectiveOperator is None else collectiveOperator
        return self._write(
            _operator("ReplicatedAllReduce", 1),
            args,
            debugContext,
            collectiveOperator=_spelt("collectiveOperator", member, CollectiveOperator),
            commGroup=(_INTS, commGroup and [int(commGroup.type), commGroup.replicaGroupSize]),
        )

    @names_user_line
    def reshape(self, args: str | Sequence[str], shape: Sequence[int], debugContext: str = "") -> Any:
        """A reshape whose shape is an attribute."""
        ids = [args] if isinstance(args, str) else args
        return self._write(_operator("Reshape", 1), ids, debugContext, shape=(_INTS, shape))

    def scatterreduce(
        self,
        args: Sequence[str],
        axis_size: int,
        axis: int = -1,
        reduction: ScatterReduction = ScatterReduction.Sum,
        enable_index_broadcast: int = 1,
        debugContext: str = "",
    ) -> Any:
        """For `args = [src, index]`, entry i along `axis` reduces `src` where `index` is i. A third input joins in."""
        return self.groupedscatterreduce(
            args, axis_size, axis, reduction, 1, enable_index_broadcast, debugContext
        )

    @names_user_line
    def groupedscatterreduce(
        self,
        args: Sequence[str],
        axis_size: int,
        axis: int = -1,
        reduction: ScatterReduction = ScatterReduction.Sum,
        group_size: int = 1,
        enable_index_broadcast: int = 1,
        debugContext: str = "",
    ) -> Any:
        """A `scatterreduce` for each position of axis 0, if `group_size` is above 1."""
        return self._write(
            _operator("ScatterReduce", range(2, 4)),
            args,
            debugContext,
            axis_size=(_INT, axis_size),
            axis=(_INT, axis),
            reduction=_spelt("reduction", reduction, ScatterReduction),
            group_size=(_INT, group_size),
            enable_index_broadcast=(_INT, enable_index_broadcast),
        )

    def _write(self, operator: Operator, args: Sequence[str], debug_name: str, /, **given: Given) -> Any:
        attributes = {name: Attribute(kind) for name, (kind, _) in given.items()}
        values = {name: value for name, (_, value) in given.items() if value is not None}
        return write_node(self.builder, operator._replace(attributes=attributes), args, values, debug_name)
