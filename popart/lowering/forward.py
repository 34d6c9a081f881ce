"""Converts the nodes that a session needs."""

from __future__ import annotations

from collections.abc import Collection, Iterable

import onnx
from onnx import NodeProto

import popxl
from popart.building.types import fixed_shape
from popart.lowering.micro_batch import MicroBatch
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


class _Forward:
    def __init__(self, model: OnnxModel, settings: Settings, graph: popxl.Graph) -> None:
        self._model, self._settings = model, settings
        self._downcast = settings.options.enableSupportedDataTypeCasting
        self.placement = Placement(model.proto.graph.node, settings)
        seed = popxl.graph_input((2,), popxl.uint32, "seed")
        self.batch = MicroBatch(graph, seed, settings.overlaps_stages)
        self.converter = Converter(
            model, downcast=self._downcast, training=settings.training, seed=seed, placement=False
        )

    def declare(self, shapes: InputShapeInfo) -> None:
        model, batch = self._model, self.batch
        if unknown := [name for name in shapes.getAllTensorIds() if name not in model.inputs]:
            raise CoreError(f"the InputShapeInfo has {unknown[0]!r}, but the inputs are {list(model.inputs)}")
        for name, declared in model.inputs.items():
            batch.inputs[name] = self._input(name, *_input_type(name, declared, shapes))
        has_variables = self._settings.training or not self._settings.options.constantWeights
        constants = model.needed_at_import() if has_variables else model.initializers
        for name, stored in model.initializers.items():
            if name not in constants and stored_type(stored) != onnx.TensorProto.STRING:
                batch.weights[name] = self._input(name, stored.dims, stored_type(stored))

    def _input(self, name: str, shape: Iterable[int], element_type: int) -> Tensor:
        exact, stored = element_types.numpy_type(element_type), self._model.initializers.get(name)
        is_too_wide = (
            stored is not None and exact in narrowing.SHORT and not narrowing.fits(self._model.read(stored))
        )
        t = popxl.graph_input(
            shape, element_types.tensor_dtype(exact, self._downcast and not is_too_wide), name
        )
        self.converter.bind(name, t, element_type)
        self.batch.specs[name] = t.spec
        return t

    def convert(self, nodes: list[NodeProto]) -> None:
        problems: list[UnsupportedNode] = []
        for node in nodes:
            with recording(self.batch.graph) as created:
                try:
                    self.converter.convert([node])
                except UnsupportedModelError as error:
                    problems += error.nodes
                if not problems:
                    self._separate_outputs(node, created)
                    self.placement.note(node, created)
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
                    created[-1].tags["onnx_node"] = node.name or name
                own.discard(value)
            if hasattr(value, "shape"):
                exact = value.dtype.as_numpy() if isinstance(value, Tensor) else value.dtype
                self.batch.specs[name] = TensorSpec(
                    value.shape, element_types.tensor_dtype(exact, self._downcast)
                )

    def statistics(self, nodes: list[NodeProto]) -> dict[str, Tensor]:
        """The next value of each running mean and variance. Those that no node updates are still not trained."""
        if not self._settings.training:
            return {}
        names = [name for node in nodes if node.op_type == "BatchNormalization" for name in node.input[3:]]
        weights = self.batch.weights
        return {name: weights[name] for name in names if name in weights} | self.converter.statistics


def forward_pass(
    ir: popxl.Ir,
    model: OnnxModel,
    shapes: InputShapeInfo,
    wanted: Collection[str],
    settings: Settings,
    fuse: bool,
) -> MicroBatch:
    """The staged ops that compute the wanted tensors, which become the batch's results."""
    nodes = model.proto.graph.node
    printed = [name for node in nodes if node.op_type == "PrintTensor" for name in node.output]
    graph = ir.create_empty_graph("model")
    with graph:
        forward = _Forward(model, settings, graph)
        forward.declare(shapes)
        needed = ordered_nodes(nodes, [*wanted, *printed])
        forward.convert(needed)
        batch = forward.batch
        batch.statistics, batch.has_own_seeds = forward.statistics(needed), forward.converter.has_own_seeds
        results = [
            batch.weights[name] if name in batch.weights else forward.converter[name] for name in wanted
        ]
    for t in (*results, *batch.statistics.values()):
        graph.add_output(t)
    erase_unused(graph)
    forward.placement.check_flow(batch)
    if fuse:
        fuse_patterns(graph)
    forward.placement.apply(batch)
    outputs = iter(graph.outputs)  # the edits may have replaced them
    batch.results = {name: next(outputs) for name in wanted}
    batch.statistics = {name: next(outputs) for name in batch.statistics}
    batch.gather_statistics()
    for name, t in batch.results.items():  # an int64 result is computed whole, and narrowed on the host
        downcast = settings.options.enableSupportedDataTypeCasting and name not in batch.weights
        batch.specs[name] = TensorSpec(t.shape, element_types.tensor_dtype(t.dtype.as_numpy(), downcast))
    return batch
