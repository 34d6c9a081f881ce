"""`builder.aiGraphcore`: the operators of the domain `ai.graphcore`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from onnx import AttributeProto

from popart.building.operators import Attribute, Operator, method_for, write_node
from popart.enums import InitType, ReductionType
from popxl.extending import names_user_line

if TYPE_CHECKING:
    from popart.building.builder import Builder

DOMAIN = "ai.graphcore"

_FLOAT, _INT, _INTS, _STRING = (
    AttributeProto.FLOAT,
    AttributeProto.INT,
    AttributeProto.INTS,
    AttributeProto.STRING,
)
_REDUCTIONS = {ReductionType.Sum: "Sum", ReductionType.Mean: "Mean", ReductionType.NoReduction: "None"}
_WINDOW = {"axes": Attribute(_INTS), "sizes": Attribute(_INTS)}


def _operator(op_type: str, inputs: int, outputs: int = 1, /, **attributes: Attribute) -> Operator:
    return Operator(op_type, range(inputs, inputs + 1), attributes, range(outputs, outputs + 1), DOMAIN)


def _method(op_type: str, inputs: int, outputs: int = 1, /, **attributes: Attribute) -> Callable[..., Any]:
    return method_for(op_type.lower(), _operator(op_type, inputs, outputs, **attributes))


_L1 = _operator("L1", 1, **{"lambda": Attribute(_FLOAT)}, reduction=Attribute(_STRING))
_IDENTITY_LOSS = _operator("IdentityLoss", 1, reduction=Attribute(_STRING))
_NLL = _operator(
    "Nll",
    2,
    reduction=Attribute(_STRING),
    ignoreIndex=Attribute(_INT, None),
    inputIsLogProbability=Attribute(_INT),
)
_RESHAPE = _operator("Reshape", 1, shape=Attribute(_INTS))
_PRINT = _operator("PrintTensor", 1, print_gradient=Attribute(_INT), title=Attribute(_STRING))


class AiGraphcore:
    """Graphcore's operators. Each parameter after `args` becomes the attribute of that name."""

    def __init__(self, builder: Builder) -> None:
        self.builder = builder

    atan2 = _method("Atan2", 2)
    call = method_for(
        "call",
        Operator("Call", range(2**31), {"callee": Attribute(AttributeProto.GRAPH)}, range(1, 2**31), DOMAIN),
    )
    detach = _method("Detach", 1)
    dynamicadd = _method("DynamicAdd", 3, **_WINDOW)
    dynamicslice = _method("DynamicSlice", 2, **_WINDOW, noOverlap=Attribute(_INT, 0))
    dynamicupdate = _method("DynamicUpdate", 3, **_WINDOW, noOverlap=Attribute(_INT, 0))
    dynamiczero = _method("DynamicZero", 2, **_WINDOW)
    expm1 = _method("Expm1", 1)
    fmod = _method("Fmod", 2)
    gelu = _method("Gelu", 1)
    geluerf = _method("GeluErf", 1)
    groupnormalization = _method(
        "GroupNormalization", 3, 3, num_groups=Attribute(_INT), epsilon=Attribute(_FLOAT, 1e-5)
    )
    init = _method(
        "Init", 0, shape=Attribute(_INTS), data_type=Attribute(_INT), init_type=Attribute(_INT, InitType.Zero)
    )
    log1p = _method("Log1p", 1)
    nop = _method("Nop", 1)
    remainder = _method("Remainder", 2)
    reverse = _method("Reverse", 1, dimensions=Attribute(_INTS))
    round = _method("Round", 1)
    scale = _method("Scale", 1, scale=Attribute(_FLOAT))
    scaledadd = _method("ScaledAdd", 2, scale0=Attribute(_FLOAT, 1.0), scale1=Attribute(_FLOAT, 1.0))
    subsample = _method("Subsample", 1, strides=Attribute(_INTS))
    swish = _method("Swish", 1)

    def l1loss(
        self,
        args: Sequence[str],
        lambda_: float,
        reduction: ReductionType = ReductionType.Mean,
        debugContext: str = "",
    ) -> str:
        """`lambda_ * abs(x)`, reduced."""
        return self._loss(_L1, args, reduction, {"lambda": lambda_}, debugContext)

    def nllloss(
        self,
        args: Sequence[str],
        reduction: ReductionType = ReductionType.Mean,
        ignoreIndex: int | None = None,
        inputIsLogProbability: bool = False,
        debugContext: str = "",
    ) -> str:
        """`-log(p[label])` for `args = [p, label]`, reduced. The classes are on the last axis of `p`."""
        values = {"ignoreIndex": ignoreIndex, "inputIsLogProbability": inputIsLogProbability}
        return self._loss(_NLL, args, reduction, values, debugContext)

    def identityloss(
        self, args: Sequence[str], reduction: ReductionType = ReductionType.Mean, debugContext: str = ""
    ) -> str:
        """The input, reduced."""
        return self._loss(_IDENTITY_LOSS, args, reduction, {}, debugContext)

    def reshape(self, args: str | Sequence[str], shape: Sequence[int], debugContext: str = "") -> str:
        """A reshape whose shape is an attribute."""
        return self._write(
            _RESHAPE, [args] if isinstance(args, str) else args, {"shape": shape}, debugContext
        )

    def printtensor(
        self, args: Sequence[str], print_gradient: int = 1, debugContext: str = "", title: str = ""
    ) -> str:
        """The input, which is also written to standard error."""
        return self._write(_PRINT, args, {"print_gradient": print_gradient, "title": title}, debugContext)

    @names_user_line
    def _loss(
        self,
        operator: Operator,
        args: Sequence[str],
        reduction: ReductionType,
        values: dict[str, Any],
        name: str,
    ) -> str:
        if not isinstance(reduction, ReductionType):
            raise TypeError(f"reduction must be a popart.ReductionType, not {reduction!r}")
        return self._write(operator, args, {**values, "reduction": _REDUCTIONS[reduction]}, name)

    @names_user_line
    def _write(self, operator: Operator, args: Sequence[str], values: dict[str, Any], name: str) -> str:
        return str(write_node(self.builder, operator, args, values, name))
