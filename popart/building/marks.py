"""The Builder's methods that mark nodes: with their places, and with hints for the compiler."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from onnx import AttributeProto

from popart.building.attributes import NodeAttributes, Outputs, find_attribute, ids_of
from popart.building.operators import attribute_proto
from popart.enums import RecomputeType
from popart.option_groups import TensorLocation
from popxl import TensorStorage
from popxl.errors import CoreError
from popxl.extending import as_int, names_user_line
from popxl.importers.onnx import IPU_ATTRIBUTE, STAGE_ATTRIBUTE, checked_partials

PHASE_ATTRIBUTE = "__execution_phase"
PLACE_ATTRIBUTES = frozenset({IPU_ATTRIBUTE, STAGE_ATTRIBUTE, PHASE_ATTRIBUTE})
LOCATION_ATTRIBUTE = "__output_tensor_location"
RECOMPUTE_ATTRIBUTE = "__recompute_output_in_backward_pass"  # 1 for always, and 0 for never

_RECOMPUTES = {RecomputeType.Checkpoint: 0, RecomputeType.Recompute: 1, RecomputeType.Recomputed: 1}
_MATMUL_MODES = ("none", "input_channels", "output_channels", "reducing_dim")
_NUMBERS = {
    IPU_ATTRIBUTE: "virtual graph",
    STAGE_ATTRIBUTE: "pipeline stage",
    PHASE_ATTRIBUTE: "execution phase",
}


def _mark(name: str, value: Any) -> AttributeProto | None:
    """The attribute for what a user gives to a method that marks a block or a node. None clears the mark."""
    if name in _NUMBERS:
        if (number := as_int(value, f"the {_NUMBERS[name]}")) < 0:
            raise CoreError(f"the {_NUMBERS[name]} cannot be negative, but is {number}")
        return attribute_proto(name, AttributeProto.INT, number)
    if name == LOCATION_ATTRIBUTE:
        location = TensorLocation(value) if isinstance(value, TensorStorage) else value
        if not isinstance(location, TensorLocation):
            raise TypeError(f"a location must be a popart.TensorLocation, not {value!r}")
        return attribute_proto(name, AttributeProto.INTS, location.serialize())
    if not isinstance(value, RecomputeType):
        raise TypeError(f"the value must be a popart.RecomputeType, not {value!r}")
    return attribute_proto(name, AttributeProto.INT, _RECOMPUTES[value]) if value in _RECOMPUTES else None


class NodeMarks(NodeAttributes):
    """A part of `Builder`. Each mark is an attribute whose name starts with two underscores."""

    _marks: dict[str, AttributeProto | None]  # those of the open blocks

    def virtualGraph(self, nodeOutputName: Any = None, value: int | None = None) -> Any:
        """`with builder.virtualGraph(n):` puts the block's nodes on IPU n. `virtualGraph(id, n)` moves one node."""
        return self._block_or_node(IPU_ATTRIBUTE, nodeOutputName, value)

    def pipelineStage(self, nodeOutputName: Any = None, value: int | None = None) -> Any:
        """As `virtualGraph`, for the stage of a pipeline."""
        return self._block_or_node(STAGE_ATTRIBUTE, nodeOutputName, value)

    def executionPhase(self, nodeOutputName: Any = None, value: int | None = None) -> Any:
        """As `virtualGraph`, for the phase in the mode `ExecutionPhases`."""
        return self._block_or_node(PHASE_ATTRIBUTE, nodeOutputName, value)

    def recomputeOutput(self, nodeOutputName: Any = None, value: RecomputeType | None = None) -> Any:
        """As `virtualGraph`, for whether the backward pass runs a node again or keeps its outputs."""
        return self._block_or_node(RECOMPUTE_ATTRIBUTE, nodeOutputName, value)

    def outputTensorLocation(self, nodeOutputName: Any = None, value: TensorLocation | None = None) -> Any:
        """As `virtualGraph`, for where a node's outputs wait for the backward pass."""
        return self._block_or_node(LOCATION_ATTRIBUTE, nodeOutputName, value)

    def recomputeOutputInBackwardPass(
        self, nodeOutputName: Outputs, value: RecomputeType = RecomputeType.Recompute
    ) -> None:
        """Have the backward pass run a node again, so that its outputs need not be kept."""
        self.recomputeOutput(nodeOutputName, value)

    def schedulePriority(self, value: float) -> AbstractContextManager[None]:
        """A block whose nodes PopART would schedule earlier. It is only stored."""
        name = "__schedule_priority"
        return self._marking(name, attribute_proto(name, AttributeProto.FLOAT, value))

    def outlineAttributes(self, attributes: Mapping[str, str]) -> AbstractContextManager[None]:
        """A block whose nodes PopART would outline only with their like. It is only stored."""
        name = "__outline_attribute"
        outer = self._marks.get(name)
        texts = [
            *(outer.strings if outer else ()),
            *(str(each) for pair in attributes.items() for each in pair),
        ]
        return self._marking(name, attribute_proto(name, AttributeProto.STRINGS, texts))

    def setAvailableMemoryProportion(self, nodeOutputName: Outputs, availableMemoryProportion: float) -> None:
        """Limit the share of a tile that the plan of a matmul or a convolution may use."""
        if not 0 < availableMemoryProportion <= 1:
            raise CoreError(
                f"a memory proportion must be above 0 and at most 1, not {availableMemoryProportion}"
            )
        self._set(nodeOutputName, "__available_memory", AttributeProto.FLOAT, availableMemoryProportion)

    def setPartialsType(self, nodeOutputName: str, partialsType: str) -> None:
        """Say whether a float16 matmul or convolution adds up in `"FLOAT"` or `"HALF"`."""
        try:
            checked_partials(self._producer(nodeOutputName), partialsType)
        except ValueError as error:
            raise CoreError(str(error)) from None
        self._set(nodeOutputName, "__partials_type", AttributeProto.STRING, partialsType)

    def setSerializeMatMul(
        self, nodeOutputName: Outputs, mode: str, factor: int = 0, keep_precision: bool = False
    ) -> None:
        """Split a MatMul into `factor` parts.

        Only `"reducing_dim"` acts: without `keep_precision`, it rounds each part of a float16 product.
        """
        if mode not in _MATMUL_MODES:
            raise CoreError(f"the mode must be one of {', '.join(map(repr, _MATMUL_MODES))}, not {mode!r}")
        if as_int(factor, "factor") < 0:
            raise CoreError(f"the factor cannot be negative, but is {factor}")
        outputs = ids_of(nodeOutputName)
        self._set(outputs, "__serialize_matmul_mode", AttributeProto.STRING, mode)
        self._set(outputs, "__serialize_matmul_factor", AttributeProto.INT, factor)
        self._set(outputs, "__serialize_matmul_precision", AttributeProto.INT, bool(keep_precision))

    def setInplacePreferences(self, nodeOutputName: Outputs, prefs: Mapping[str, float]) -> None:
        """Rank the in-place forms of a node for PopART. It is only stored."""
        self._set(nodeOutputName, "__inplace_op_priorities", AttributeProto.FLOATS, prefs.values())
        self._set(nodeOutputName, "__inplace_op_names", AttributeProto.STRINGS, prefs.keys())

    def excludePatterns(self, nodeOutputName: Outputs, patternNames: Sequence[str]) -> None:
        """Keep PopART's patterns off a node. It is only stored."""
        self._set(nodeOutputName, "__exclude_patterns", AttributeProto.STRINGS, ids_of(patternNames))

    def setEnableConvDithering(self, nodeOutputName: Outputs, enableConvDithering: bool) -> None:
        """Let Poplar vary the tiles that a convolution starts on. It is only stored."""
        if enableConvDithering not in (0, 1):
            raise CoreError(f"enableConvDithering must be True or False, not {enableConvDithering!r}")
        self._set(nodeOutputName, "__enable_conv_dithering", AttributeProto.INT, enableConvDithering)

    def hasVirtualGraph(self) -> bool:
        """Whether a `virtualGraph` block is open."""
        return IPU_ATTRIBUTE in self._marks

    def getVirtualGraph(self, nodeOutputName: Outputs | None = None) -> int:
        """The virtual graph of a node, or of the open block."""
        return self._number(IPU_ATTRIBUTE, nodeOutputName)

    def hasPipelineStage(self) -> bool:
        """Whether a `pipelineStage` block is open."""
        return STAGE_ATTRIBUTE in self._marks

    def getPipelineStage(self, nodeOutputName: Outputs | None = None) -> int:
        """The pipeline stage of a node, or of the open block."""
        return self._number(STAGE_ATTRIBUTE, nodeOutputName)

    def hasExecutionPhase(self) -> bool:
        """Whether an `executionPhase` block is open."""
        return PHASE_ATTRIBUTE in self._marks

    def getExecutionPhase(self, nodeOutputName: Outputs | None = None) -> int:
        """The execution phase of a node, or of the open block."""
        return self._number(PHASE_ATTRIBUTE, nodeOutputName)

    def getRecomputeOutputInBackwardPass(self, nodeOutputName: Outputs) -> bool:
        """Whether a node is marked to be run again."""
        found = find_attribute(self._node(nodeOutputName), RECOMPUTE_ATTRIBUTE)
        return found is not None and bool(found.i)

    def _number(self, name: str, outputs: Outputs | None) -> int:
        found = self._marks.get(name) if outputs is None else self._attribute(name, outputs)
        if found is None:
            raise CoreError(f"no block that sets the {_NUMBERS[name]} is open")
        return int(found.i)

    @names_user_line
    def _block_or_node(self, name: str, first: Any, second: Any) -> Any:
        if first is None or second is None:
            return self._marking(name, _mark(name, second if first is None else first))
        return self._put_mark(first, name, _mark(name, second))

    @contextmanager
    def _marking(self, name: str, attribute: AttributeProto | None) -> Iterator[None]:
        outer = self._marks
        self._marks = {**outer, name: attribute}
        try:
            yield
        finally:
            self._marks = outer

    def _set(self, outputs: Outputs, name: str, kind: int, value: Any) -> None:
        self._put_mark(outputs, name, attribute_proto(name, kind, value))

    def _put_mark(self, outputs: Outputs, name: str, attribute: AttributeProto | None) -> None:
        """Set or clear an attribute of the nodes that make these tensors."""
        for node in list(map(self._producer, ids_of(outputs))):
            if (old := find_attribute(node, name)) is not None:
                node.attribute.remove(old)
            if attribute is not None:
                node.attribute.append(attribute)
