"""Converts the nodes that a session needs."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable

import onnx
from onnx import NodeProto

import popxl
from popart.building.types import fixed_shape
from popart.lowering.placement import Placement
from popart.lowering.settings import Settings
from popart.tensor_info import InputShapeInfo, as_dtype
from popxl import Op, Tensor, TensorSpec, ops
from popxl.errors import CoreError
from popxl.extending import recording
from popxl.importers.onnx import (
    Converter,
    OnnxModel,
    UnsupportedModelError,
    UnsupportedNode,
    element_types,
    erase_unused,
    fuse_patterns,
    narrowing,
    ordered_nodes,
    stored_type,
)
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
    """

    def __init__(self, model: OnnxModel, settings: Settings) -> None:
        self._model, self._settings = model, settings
        self._downcast = settings.options.enableSupportedDataTypeCasting
        self._graph = settings.new_ir().create_empty_graph("model")
        self._inputs: dict[str, Tensor] = {}
        self.weights: dict[str, Tensor] = {}
        self.specs: dict[str, TensorSpec] = {}
        self.placement = Placement(model.proto.graph.node, settings)
        with self._graph:
            self._seed = popxl.graph_input((2,), popxl.uint32, "seed")
            self.converter = Converter(
                model, downcast=self._downcast, training=settings.training, seed=self._seed, placement=False
            )

    def micro_batch(self, shapes: InputShapeInfo, wanted: Collection[str], fuse: bool) -> MicroBatch:
        """The ops that compute the wanted tensors, which become its results."""
        graph, nodes = self._graph, self._model.proto.graph.node
        printed = [name for node in nodes if node.op_type == "PrintTensor" for name in node.output]
        with graph:
            self._declare(shapes)
            needed = ordered_nodes(nodes, [*wanted, *printed])
            self._convert(needed)
            statistics = self._statistics(needed)
            found = [self.weights[name] if name in self.weights else self.converter[name] for name in wanted]
        graph.add_outputs([*found, *statistics.values()])
        erase_unused(graph)
        self.placement.check_flow(graph, self._inputs)
        if fuse:
            fuse_patterns(graph)
        self.placement.shard(graph)
        outputs = iter(graph.outputs)  # the edits may have replaced them
        results = {name: next(outputs) for name in wanted}
        updates = {weight_name(id): t for id, t in zip(statistics, outputs, strict=True) if t.producer}
        for name, t in results.items():  # an int64 result is computed whole, and narrowed on the host
            downcast = self._downcast and name not in self.weights
            self.specs[name] = TensorSpec(t.shape, element_types.tensor_dtype(t.dtype.as_numpy(), downcast))
        weights, variables = {}, {}
        with graph.main_graph:
            for id, t in self.weights.items():
                data = element_types.narrowed(self._model.read(self._model.initializers[id]), t.dtype)
                weights[weight_name(id)], variables[weight_name(id)] = t, popxl.variable(data, t.dtype, id)
        frozen = set(map(weight_name, statistics))
        return MicroBatch(graph, self._seed, self._inputs, weights, variables, results, updates, frozen)

    def _declare(self, shapes: InputShapeInfo) -> None:
        model = self._model
        if unknown := [name for name in shapes.getAllTensorIds() if name not in model.inputs]:
            raise CoreError(f"the InputShapeInfo has {unknown[0]!r}, but the inputs are {list(model.inputs)}")
        for name, declared in model.inputs.items():
            self._inputs[name] = self._input(name, *_input_type(name, declared, shapes))
        has_variables = self._settings.training or not self._settings.options.constantWeights
        constants = model.needed_at_import() if has_variables else model.initializers
        for name, stored in model.initializers.items():
            if name not in constants and stored_type(stored) != onnx.TensorProto.STRING:
                self.weights[name] = self._input(name, stored.dims, stored_type(stored))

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

    def _convert(self, nodes: list[NodeProto]) -> None:
        problems: list[UnsupportedNode] = []
        for node in nodes:
            with recording(self._graph) as created:
                try:
                    self.converter.convert([node])
                except UnsupportedModelError as error:
                    problems += error.nodes
                if not problems:
                    self._separate_outputs(node, created)
                    self.placement.tag_ops(node, created)
        if problems:
            raise UnsupportedModelError.listing(problems)

    def _separate_outputs(self, node: NodeProto, created: list[Op]) -> None:
        """A node such as Identity passes its input on, but its output needs a place and a gradient of its own."""
        own = {t for op in created for t in op.outputs}
        for name in filter(None, node.output):
            value = self.converter.value(name)
            if isinstance(value, Tensor):
                if value not in own:
                    self.converter.bind(name, ops.identity(value), self.converter.element_type(name))
                    created[-1].tags["onnx_node"] = str(node.name or name)
                own.discard(value)
            if hasattr(value, "shape"):
                exact = value.dtype.as_numpy() if isinstance(value, Tensor) else value.dtype
                self.specs[name] = TensorSpec(value.shape, element_types.tensor_dtype(exact, self._downcast))

    def _statistics(self, nodes: list[NodeProto]) -> dict[str, Tensor]:
        """The next value of each running mean and variance. Those that no node updates are still not trained."""
        if not self._settings.training:
            return {}
        names = [name for node in nodes if node.op_type == "BatchNormalization" for name in node.input[3:]]
        return {
            name: self.weights[name] for name in names if name in self.weights
        } | self.converter.statistics
