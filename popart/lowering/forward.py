"""Converts the nodes that a session needs."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable
from typing import Any

import numpy as np
import onnx
from onnx import NodeProto

import popxl
from popart.building.types import fixed_shape
from popart.enums import VariableRetrievalMode
from popart.lowering import wide_loss
from popart.lowering.placement import Placement
from popart.lowering.settings import Settings
from popart.tensor_info import InputShapeInfo, as_dtype
from popart.variable_settings import stored_settings
from popxl import Op, Tensor, TensorSpec
from popxl.errors import CoreError
from popxl.extending import recording
from popxl.importers.onnx import (
    Converter,
    OnnxModel,
    UnsupportedModelError,
    UnsupportedNode,
    assigned_names,
    element_types,
    erase_unused,
    fuse_patterns,
    narrowing,
    ordered_nodes,
    stored_type,
)
from popxl.tensor import Variable
from popxl_addons.trainer import MicroBatch


def _input_type(name: str, declared: onnx.TypeProto, shapes: InputShapeInfo) -> tuple[list[int], int]:
    """An input's shape, and its ONNX element type before it is narrowed."""
    tensor = declared.tensor_type
    sizes = [dim.dim_value if dim.HasField("dim_value") else dim.dim_param or "?" for dim in tensor.shape.dim]
    if not shapes.has(name):
        shape = fixed_shape(declared)
        if shape is None or not tensor.elem_type:
            found = f": it is {sizes}" if sizes else ""
            raise CoreError(
                f"the input {name!r} has no fixed shape and type{found}. Add its TensorInfo to an "
                "InputShapeInfo, and give that to the session"
            )
        return shape, tensor.elem_type
    info = shapes.get(name)
    shape, given = info.shape(), as_dtype(info.data_type()).as_numpy()
    fixed = [(a, b) for a, b in zip(sizes, shape, strict=False) if isinstance(a, int) and a >= 0]
    if tensor.HasField("shape") and (len(sizes) != len(shape) or any(a != b for a, b in fixed)):
        raise CoreError(f"the InputShapeInfo gives {name!r} the shape {shape}, but the model has {sizes}")
    if tensor.elem_type:
        own = element_types.numpy_type(tensor.elem_type)
        if element_types.tensor_dtype(own, downcast=True) != element_types.tensor_dtype(given, downcast=True):
            raise CoreError(f"the InputShapeInfo makes {name!r} {given}, but the model has {own}")
    return shape, onnx.helper.np_dtype_to_tensor_dtype(given)


def weight_name(id: str) -> str:
    """What the trainer calls a weight. An id can be any text, but popxl_addons gives dots and wildcards a meaning."""
    return "w_" + re.sub(r"[^A-Za-z0-9]", lambda match: f"_{ord(match[0]):x}_", id)


class Forward:
    """Converts a model into a graph of a new Ir.

    Attributes:
        weights: The graph's input for each initializer that is not a constant, by id.
        specs: The type that the user sees for every tensor that is computed.
        loss: The result to minimise, which may be a wider form of the model's loss.
    """

    def __init__(self, model: OnnxModel, settings: Settings) -> None:
        self._model, self._settings = model, settings
        self._downcast = settings.options.enableSupportedDataTypeCasting
        self._graph = settings.new_ir().create_empty_graph("model")
        self._inputs: dict[str, Tensor] = {}
        self._grouped = stored_settings(model.proto)
        self._assigned = sorted(assigned_names(model.proto.graph.node))
        self.weights: dict[str, Tensor] = {}
        self.specs: dict[str, TensorSpec] = {}
        self.placement = Placement(model.proto.graph.node, settings)
        with self._graph:
            self._seed = popxl.graph_input((2,), popxl.uint32, "seed")
            self.converter = Converter(
                model,
                downcast=self._downcast,
                training=settings.training,
                seed=self._seed,
                placement=False,
                as_popart=True,
            )

    def micro_batch(
        self,
        shapes: InputShapeInfo,
        wanted: Collection[str],
        differentiated: Collection[str],
        loss: str | None,
    ) -> MicroBatch:
        """The ops that compute the wanted tensors, which become its results.

        Args:
            shapes: For the inputs that the model leaves open.
            wanted: The ids.
            differentiated: Those among them whose gradients are wanted too.
            loss: The one to minimise.
        """
        graph, nodes = self._graph, self._model.proto.graph.node
        # A fused op would take the gradient past the steps that it replaces.
        fuse = set(differentiated) <= {*self._model.initializers, *self._model.inputs}
        with graph:
            self._declare(shapes)
            needed = ordered_nodes(nodes, wanted)
            is_wide = loss is not None and self._settings.options.ensureFp32LossScaleTensor
            widened = wide_loss.last_steps(needed, str(loss), differentiated) if is_wide else set()
            self._convert(needed, differentiated, widened)
            self.loss = loss
            if loss is not None and wide_loss.wide_name(loss) in self.converter:
                self.loss = wide_loss.wide_name(loss)
                wanted = [*wanted, self.loss]
            statistics = self._statistics(needed)
            found = [self.weights[name] if name in self.weights else self.converter[name] for name in wanted]
        graph.add_outputs([*found, *statistics.values()])
        erase_unused(graph)
        self.placement.check_flow(graph)
        if fuse:
            fuse_patterns(graph)
        self.placement.shard(graph)
        outputs = iter(graph.outputs)  # the edits may have replaced them
        results = {name: next(outputs) for name in wanted}
        updates = {weight_name(id): t for id, t in zip(statistics, outputs, strict=True) if t.producer}
        for name, t in results.items():  # an int64 result is computed whole, and narrowed on the host
            downcast = self._downcast and name not in self.weights
            self.specs[name] = TensorSpec(t.shape, element_types.tensor_dtype(t.dtype.as_numpy(), downcast))
        weights = {weight_name(id): t for id, t in self.weights.items()}
        with graph.main_graph:
            variables = {weight_name(id): self._variable(id, t) for id, t in self.weights.items()}
        frozen = set(map(weight_name, statistics))
        return MicroBatch(graph, self._seed, self._inputs, weights, variables, results, updates, frozen)

    def _variable(self, id: str, t: Tensor) -> Variable:
        data = element_types.narrowed(self._model.read(self._model.initializers[id]), t.dtype)
        if id not in self._grouped:
            return popxl.variable(data, t.dtype, id)
        own, count = self._grouped[id], self._settings.all_replicas
        grouping = t.ir.replica_grouping(own.getStride(count), own.getRealGroupSize(count))
        is_all = own.getRetrievalMode() is VariableRetrievalMode.AllReplicas
        mode: Any = "all_replicas" if is_all else "one_per_group"
        return popxl.variable(data, t.dtype, id, replica_grouping=grouping, retrieval_mode=mode)

    def _declare(self, shapes: InputShapeInfo) -> None:
        model = self._model
        if unknown := [name for name in shapes.getAllTensorIds() if name not in model.inputs]:
            raise CoreError(f"the InputShapeInfo has {unknown[0]!r}, but the inputs are {list(model.inputs)}")
        for name, declared in model.inputs.items():
            self._inputs[name] = self._input(name, *_input_type(name, declared, shapes))
        has_variables = self._settings.training or not self._settings.options.constantWeights
        changing = set(model.initializers) if has_variables else {*self._assigned, *self._grouped}
        needed, replicas = model.needed_at_import() if changing else set(), self._settings.all_replicas
        for name, stored in model.initializers.items():
            shape = list(stored.dims)
            if name in self._grouped:
                shape = self._grouped[name].shapeOnReplica(shape, replicas, name)
            if name in needed and shape != stored.dims:
                raise CoreError(f"{name!r} decides a shape, so it cannot differ between replicas")
            if name in changing and name not in needed and stored_type(stored) != onnx.TensorProto.STRING:
                self.weights[name] = self._input(name, shape, stored_type(stored))

    def _input(self, name: str, shape: Iterable[int], element_type: int) -> Tensor:
        exact, stored = element_types.numpy_type(element_type), self._model.initializers.get(name)
        is_too_wide = (
            stored is not None and exact in narrowing.SHORT and not narrowing.fits(self._model.read(stored))
        )
        t = popxl.graph_input(
            shape, element_types.tensor_dtype(exact, self._downcast and not is_too_wide), name
        )
        self.converter.bind(name, t, element_type)
        self.specs[name] = t.spec
        return t

    def _convert(
        self, nodes: list[NodeProto], differentiated: Collection[str], widened: Collection[str]
    ) -> None:
        problems: list[UnsupportedNode] = []
        for node in nodes:
            with recording(self._graph) as created:
                try:
                    self.converter.convert([node])
                except UnsupportedModelError as error:
                    problems += error.nodes
                if not problems:
                    self._separate_outputs(node, created, differentiated)
                    specs = [self.specs[id] for id in node.output if id in widened and id in self.specs]
                    if any(spec.dtype is popxl.float16 for spec in specs):
                        wide_loss.convert_wide(self.converter, node)
                    self.placement.tag_ops(node, created)
        if problems:
            raise UnsupportedModelError.listing(problems)

    def _separate_outputs(self, node: NodeProto, created: list[Op], differentiated: Collection[str]) -> None:
        """A node such as Identity passes its input on, but its output needs a place and a gradient of its own."""
        own = {t for op in created for t in op.outputs}
        for name in filter(self.converter.has_fixed_shape, filter(None, node.output)):
            value = self.converter.value(name)
            if isinstance(value, Tensor):
                if value not in own:
                    self.converter.separate(name)
                    created[-1].tags["onnx_node"] = str(node.name or name)
                own.discard(value)
            elif name in differentiated and isinstance(value, np.ndarray):  # its readers must not be folded
                self.converter.bind(name, self.converter.as_tensor(value), self.converter.element_type(name))
            if hasattr(value, "shape"):
                exact = value.dtype.as_numpy() if isinstance(value, Tensor) else value.dtype
                self.specs[name] = TensorSpec(value.shape, element_types.tensor_dtype(exact, self._downcast))

    def _statistics(self, nodes: list[NodeProto]) -> dict[str, Tensor]:
        """The next value of each weight that a node updates. Running statistics are never trained anyway."""
        stored = self.converter.statistics
        if lost := [name for name in self._assigned if name not in stored]:
            raise CoreError(f"copyvarupdate can store only in an initializer, which {lost[0]!r} is not")
        if not self._settings.training:
            return {name: stored[name] for name in self._assigned}
        names = [name for node in nodes if node.op_type == "BatchNormalization" for name in node.input[3:]]
        return {name: self.weights[name] for name in names if name in self.weights} | stored
