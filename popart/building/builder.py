"""The Builder."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import onnx
from onnx import AttributeProto, helper, numpy_helper

import popxl
from popart import external_weights, model_files
from popart.building.attributes import Outputs, ids_of
from popart.building.draft import Draft
from popart.building.graphcore import DOMAIN, AiGraphcore
from popart.building.marks import PLACE_ATTRIBUTES, NodeMarks
from popart.building.operators import AiOnnx, element_type, native_array
from popart.building.types import Types
from popart.building.windows import check_window
from popart.enums import ExchangeStrategy, RecomputeType, ReplicatedStreamMode
from popart.model_files import BROADCAST_KEY, OVERLAP_KEY, PathLike
from popart.tensor_info import InputSettings, TensorInfo
from popart.variable_settings import VariableSettings, store_settings, stored_settings
from popxl.errors import CoreError
from popxl.extending import names_user_line, user_line
from popxl.importers.onnx import (
    OnnxModel,
    ordered_nodes,
    plain_domain,
)

_IR_VERSION = 4
_FROM_PARENT = "from the parent graph"


def _opset(version: int) -> property:
    return property(lambda builder: builder._operators(version), doc=f"ONNX's operators in opset {version}.")


class Builder(NodeMarks):
    """Writes an ONNX model node by node, or continues one. Tensors are known by their ids, which are strings.

    Args:
        modelProtoOrFilename: A model to continue, as bytes or a path.
        opsets: The version of each domain, by default `{"ai.onnx": 10, "ai.graphcore": 1}`.
    """

    def __init__(self, modelProtoOrFilename: Any = None, opsets: Mapping[str, int] | None = None) -> None:
        if modelProtoOrFilename is None:
            proto = onnx.ModelProto(ir_version=_IR_VERSION, producer_name="popxl")
            proto.graph.name = "BuilderGraph"
        else:
            proto = model_files.load(modelProtoOrFilename)
        self._start(Draft(proto, opsets or {}), proto.graph, None)
        model = OnnxModel(proto)
        for name in model.initializers:
            self._types.add_initializer(name, model)
        for name, settings in stored_settings(proto).items():
            self._types.add_settings(name, settings)
        for declared in proto.graph.input:
            if declared.name not in model.initializers:
                self._types.add_input(declared)
        for node in ordered_nodes(proto.graph.node):
            self._register_node(node)

    def _start(self, draft: Draft, graph: onnx.GraphProto, parent: Builder | None) -> None:
        self._draft, self._graph, self._parent = draft, graph, parent
        self._types: Types = Types(None if parent is None else parent._types)
        self._producers = {}
        self._scopes: list[str] = [] if parent is None else list(parent._scopes)
        self._marks = {}

    @property
    def graph(self) -> onnx.GraphProto:
        """The graph so far."""
        return self._graph

    @property
    def aiOnnx(self) -> AiOnnx:
        """ONNX's operators in the model's opset."""
        return self._operators(self._draft.opsets[""])

    aiOnnxOpset6, aiOnnxOpset7, aiOnnxOpset8 = map(_opset, (6, 7, 8))
    aiOnnxOpset9, aiOnnxOpset10, aiOnnxOpset11 = map(_opset, (9, 10, 11))

    @property
    def aiGraphcore(self) -> AiGraphcore:
        """Graphcore's operators, which include the losses."""
        return AiGraphcore(self)

    aiGraphcoreOpset1 = aiGraphcore

    def addInputTensor(self, *args: Any, **kwargs: Any) -> str:
        """An input, with the shape of one micro-batch on one replica.

        It takes `(tensorInfo, [settings], debugContext)` or `(dataType, shape, [settings], debugContext)`.
        """
        given = list(args)
        info = kwargs.pop("tensorInfo", None) or (given.pop(0) if given else kwargs.pop("dataType", None))
        if not isinstance(info, TensorInfo):
            info = TensorInfo(info, given.pop(0) if given else kwargs.pop("shape", None))
        has_settings = bool(given) and isinstance(given[0], InputSettings)
        settings = given.pop(0) if has_settings else kwargs.pop("settings", InputSettings())
        debug_name = given.pop(0) if given else kwargs.pop("debugContext", "")
        if given or kwargs:
            raise TypeError(f"addInputTensor does not take {[*given, *kwargs][0]!r}")
        is_shared = settings.replicatedStreamMode() is ReplicatedStreamMode.Broadcast
        name = self._new_id(debug_name, "input")
        sizes = [size if size >= 0 else None for size in info.shape()]
        self._add_input(helper.make_tensor_value_info(name, element_type(info.data_type()), sizes))
        if is_shared:
            self._draft.proto.metadata_props.add(key=BROADCAST_KEY + name, value="1")
        if (
            settings.tileSet() is popxl.TileSet.IO
            and settings.exchangeStrategy() is not ExchangeStrategy.JustInTime
        ):
            self._draft.proto.metadata_props.add(key=OVERLAP_KEY + name, value="1")
        return name

    def addUntypedInputTensor(self, debugContext: str = "") -> str:
        """An input of a subgraph, whose type comes from the node that runs it."""
        if self._parent is None:
            raise CoreError(
                "only a subgraph can have an untyped input. Use addInputTensor, with -1 for a size that an "
                "InputShapeInfo is to give"
            )
        name = self._new_id(debugContext, "input")
        self._add_input(onnx.ValueInfoProto(name=name))
        return name

    def addInputTensorFromParentGraph(self, tensorId: str) -> None:
        """Declare an input under the id of a parent's tensor.

        `aiGraphcore.call` binds it by position. A branch or a loop's body reads the parent's tensor.
        """
        if self._parent is None:
            raise CoreError("the main graph has no parent. Use a builder from createSubgraphBuilder")
        self._parent._check_known(tensorId)
        self._graph.input.append(self._declaration(tensorId))
        self._graph.input[-1].doc_string = _FROM_PARENT

    def addInitializedInputTensor(
        self, initVal: Any, variableSettings: Any = None, debugContext: str = ""
    ) -> str:
        """A weight, which starts as a copy of an array. The debug name may come second.

        If the settings make several groups of replicas, the array's first axis has a value for each.
        """
        if isinstance(variableSettings, str) and not debugContext:
            variableSettings, debugContext = None, variableSettings
        settings = VariableSettings() if variableSettings is None else variableSettings
        if not isinstance(settings, VariableSettings):
            raise TypeError(f"variableSettings must be a VariableSettings, not {settings!r}")
        settings.verify()
        array = native_array(initVal)
        name = self._new_id(debugContext, "init_input")
        root = self
        while root._parent is not None:  # only the main graph's initializers are trained
            root = root._parent
        root._graph.initializer.append(numpy_helper.from_array(array, name))
        root._graph.input.append(model_files.value_info(name, array))
        root._types.add_array(name, array)
        root._types.add_settings(name, settings)
        store_settings(self._draft.proto, name, settings)
        return name

    def addOutputTensor(self, outputName: str) -> None:
        """Mark an output of the graph. Only anchors decide what a run returns."""
        self._check_known(outputName)
        self._graph.output.append(self._declaration(outputName))

    def add_node(
        self,
        op_type: str,
        inputs: Sequence[str],
        num_outputs: int = 1,
        attributes: Iterable[AttributeProto] = (),
        domain: str = "",
        debugContext: str = "",
    ) -> list[str]:
        """Add any node, and return the ids of its outputs. It warns if their types cannot be worked out."""
        for name in filter(None, inputs):
            self._check_known(name)
        attributes = list(attributes)
        if not domain:
            check_window(op_type, list(map(self._types.certain_shape, inputs)), attributes)
        node_name = self._scoped(debugContext) if debugContext else None
        outputs = [self._new_id("", f"{op_type}:{index}") for index in range(num_outputs)]
        node = self._graph.node.add(
            op_type=op_type, input=inputs, output=outputs, name=node_name, domain=domain
        )
        node.attribute.extend([*attributes, *filter(None, self._marks.values())])
        if not domain:  # a branch or a body does not list what it takes from its parents
            for graph in (each.g for each in node.attribute if each.HasField("g")):
                for declared in [each for each in graph.input if each.doc_string == _FROM_PARENT]:
                    graph.input.remove(declared)
        fault = self._register_node(node)
        if fault and self._parent is None:  # a loop's body may have types only once it is unrolled
            warnings.warn_explicit(f"a session will refuse the node {fault}", RuntimeWarning, *user_line())
        return outputs

    def customOp(
        self,
        opName: str,
        opVersion: int,
        domain: str,
        inputs: Sequence[str],
        attributes: Mapping[str, Any],
        numOutputs: int = 1,
        name: str = "",
    ) -> list[str]:
        """Add a node of any domain, and return its outputs. A `popxl.stand_in` takes the place of its C++."""
        domain = plain_domain(domain)
        if domain not in self._draft.opsets:
            self._draft.choose(domain, opVersion)
        protos = [helper.make_attribute(*attribute) for attribute in attributes.items()]
        return self.add_node(opName, inputs, numOutputs, protos, domain, name)

    def reshape_const(
        self, aiOnnx: AiOnnx, args: Sequence[str], shape: Sequence[int], debugContext: str = ""
    ) -> str:
        """A Reshape, and the Constant that holds its shape."""
        return str(
            aiOnnx.reshape([*args, aiOnnx.constant(np.array(shape, np.int64))], debugContext=debugContext)
        )

    def createSubgraphBuilder(self) -> Builder:
        """A builder for a branch, a loop's body or a callee. It can read the tensors of this one."""
        child = object.__new__(Builder)
        child._start(self._draft, onnx.GraphProto(name=self._draft.new_id("BuilderSubgraph")), self)
        return child

    def setGraphName(self, name: str) -> None:
        """Name the graph."""
        self._graph.name = name

    def getModelProto(self) -> bytes:
        """The model, serialised."""
        return model_files.serialised(self._draft.finished())

    def saveModelProto(self, filename: PathLike) -> None:
        """Write the model to a file."""
        model_files.save(self._draft.finished(), filename)

    def saveInitializersExternally(self, ids: Iterable[str], filename: PathLike) -> None:
        """Overwrite a file with these weights' data, which the model then refers to and does not hold."""
        external_weights.save_initializers(self._draft.proto, ids, filename)

    def getTensorShape(self, id: str) -> list[int]:
        """A tensor's shape."""
        return list(self._type_of(id).shape)

    def getTensorDtypeString(self, id: str) -> str:
        """NumPy's name for a tensor's element type."""
        return popxl.dtype.as_dtype(self._type_of(id).dtype).name

    def isInitializer(self, id: str) -> bool:
        """Whether a tensor is a weight."""
        return any(tensor.name == id for tensor in self._draft.proto.graph.initializer)

    def getInputTensorIds(self) -> list[str]:
        """The graph's inputs, which include the weights."""
        return [each.name for each in self._graph.input]

    def getOutputTensorIds(self) -> list[str]:
        """The graph's outputs."""
        return [each.name for each in self._graph.output]

    def getValueTensorIds(self) -> list[str]:
        """The outputs of the graph's nodes."""
        return list(self._producers)

    @contextmanager
    def nameScope(self, name: str) -> Iterator[None]:
        """Put `name/` before the ids that the block makes."""
        self._scopes.append(str(name))
        try:
            yield
        finally:
            self._scopes.pop()

    def getNameScope(self, name: str = "") -> str:
        """`name` after the open scopes, such as `"a/b/"`."""
        return self._scoped(name)

    def checkpointOutput(self, nodeOutputNames: Outputs) -> list[str]:
        """New ids for the same values, which the backward pass keeps and never computes again."""
        kept = []
        for name in ids_of(nodeOutputNames):
            source = self._producers.get(name, onnx.NodeProto())
            unset = PLACE_ATTRIBUTES - self._marks.keys()
            place = [each for each in source.attribute if each.name in unset]
            kept += self.add_node("Nop", [name], attributes=place, domain=DOMAIN)
        self.recomputeOutput(kept, RecomputeType.Checkpoint)
        return kept

    @names_user_line
    def _operators(self, version: int) -> AiOnnx:
        self._draft.choose("", version)
        return AiOnnx(self, version)

    def _scoped(self, name: str) -> str:
        if not isinstance(name, str):
            raise TypeError(f"a debug name must be a string, not {name!r}")
        return "/".join([*self._scopes, name])

    def _new_id(self, debug_name: str, default: str) -> str:
        return self._draft.new_id(self._scoped(default if debug_name == "" else debug_name))

    def _add_input(self, declared: onnx.ValueInfoProto) -> None:
        self._graph.input.append(declared)
        self._types.add_input(declared)

    def _register_node(self, node: onnx.NodeProto) -> str | None:
        self._producers.update(dict.fromkeys(filter(None, node.output), node))
        return self._types.add_node(node, self._draft.opsets)

    def _infer_again(self, changed: onnx.NodeProto) -> None:
        stale = set(changed.output)
        for node in ordered_nodes(self._graph.node):
            if any(each.HasField("g") for each in node.attribute) or stale & {*node.input, *node.output}:
                stale.update(node.output)
                self._register_node(node)
            stale.discard("")
        for declared in self._graph.output:
            if declared.name in stale:
                declared.CopyFrom(self._declaration(declared.name))

    def _declaration(self, name: str) -> onnx.ValueInfoProto:
        if not hasattr(self._types.known.get(name), "shape"):
            return onnx.ValueInfoProto(name=name)
        data_type = element_type(self.getTensorDtypeString(name))
        return helper.make_tensor_value_info(name, data_type, self.getTensorShape(name))

    def _check_known(self, name: str) -> None:
        if not isinstance(name, str) or name not in self._types:
            raise CoreError(f"the builder has no tensor {name!r}")

    def _type_of(self, name: str) -> Any:
        self._check_known(name)
        found = self._types.known.get(name)
        if not hasattr(found, "shape"):
            raise CoreError(
                f"the type of {name!r} is not known: {self._types.unknown.get(name, 'it is a sequence')}"
            )
        return found
