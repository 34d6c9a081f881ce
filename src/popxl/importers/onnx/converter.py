"""Converts nodes into the current graph, for front ends that make the inputs and the weights themselves."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import onnx

import popxl
from popxl import Tensor, TensorSpec, editing
from popxl.errors import ModelImportError
from popxl.extending import names_user_line, recording
from popxl.importers.onnx import (
    analysis,
    element_types,
    operators,  # noqa: F401 (it registers the rules)
)
from popxl.importers.onnx.files import OnnxModel, load_model
from popxl.importers.onnx.node import Conversion
from popxl.importers.onnx.problems import UnsupportedModelError
from popxl.importers.onnx.scope import Scope
from popxl.importers.onnx.values import Value, cast, numpy_dtype, outside_graphs
from popxl.utils import Array

_TAGS = {"__pipeline_stage": "pipeline_stage", "__recompute_output_in_backward_pass": "recompute"}


class Converter:
    """Turns a model's nodes into ops of the current graph, and keeps every tensor under its ONNX name.

    Set `converter[name]` to a tensor for each input, and for each initializer that is not to be a constant. An
    array is a constant too, and is folded. After `convert`, `converter[name]` is any tensor of the model.

    Each op gets its node's name in `op.tags["onnx_node"]`. The node attributes `__pipeline_stage` and
    `__recompute_output_in_backward_pass` become the tags `"pipeline_stage"` and `"recompute"`.

    Args:
        model: Anything that `load_model` takes.
        downcast: Whether 64-bit tensors become 32-bit.
        training: Whether Dropout drops in opsets before 12, where the node itself cannot say.
        seed: A uint32 tensor of shape (2,), for the nodes that draw random numbers. Each derives its own seed.
        placement: Whether a node with the attribute `__ipu_number` goes on that IPU, and reads copies of the
            tensors that are elsewhere. Nodes without it then follow their first input.
    """

    def __init__(
        self,
        model: Any,
        *,
        downcast: bool = True,
        training: bool = False,
        seed: Tensor | None = None,
        placement: bool = True,
    ) -> None:
        self.model: OnnxModel = load_model(model)
        conversion = Conversion(self.model.path, self.model.functions, downcast, training, placement, seed)
        self._scope = Scope(conversion, self.model.opsets)
        self._scope.stored = self.model.initializers

    def __contains__(self, name: str) -> bool:
        return name in self._scope

    def __setitem__(self, name: str, value: Any) -> None:
        self.bind(name, value)

    def bind(self, name: str, value: Any, element_type: int | None = None) -> None:
        """As `converter[name] = value`. `element_type` is the ONNX type, such as bfloat16, that a tensor holds."""
        exact = element_types.numpy_type(element_type) if element_type else None
        self._scope.bind(name, self._narrowed(value), exact)

    def _narrowed(self, value: Value) -> Value:
        if isinstance(value, list):
            return [self._narrowed(item) for item in value]
        if not isinstance(value, Tensor):
            return value
        return cast(value, element_types.tensor_dtype(numpy_dtype(value), self._scope.conversion.downcast))

    @names_user_line
    def __getitem__(self, name: str) -> Tensor:
        value = self.value(name)
        if value is None or isinstance(value, list):
            raise ModelImportError(f"{name!r} is a sequence or an empty optional, not a tensor")
        return self.as_tensor(value)

    @names_user_line
    def value(self, name: str) -> Any:
        """What a name holds: a tensor, an array if it is known at import, a list of them, or None."""
        return self._scope[name]

    def as_tensor(self, value: Tensor | Array) -> Tensor:
        """A tensor as it is, or an array as a constant of the current graph."""
        return self._scope.conversion.tensor(value)

    @names_user_line
    def convert(
        self, nodes: Iterable[onnx.NodeProto] | None = None, outputs: Iterable[str] | None = None
    ) -> None:
        """Add the ops of some nodes, by default the model's. With `outputs`, only those that these names need.

        Raises:
            UnsupportedModelError: It lists every one of the nodes that cannot be converted.
        """
        graph, problems = popxl.gcg(), self._scope.conversion.problems
        problems.clear()
        listed = self.model.proto.graph.node if nodes is None else nodes
        for node in analysis.ordered_nodes(listed, outputs):
            with recording(graph) as created:
                self._scope.convert(node)
            self._label(node, created)
        if problems:
            raise UnsupportedModelError.listing(problems)

    def _label(self, node: onnx.NodeProto, created: list[popxl.Op]) -> None:
        """Name a node's tensors after its outputs, and pass its marks on to its ops."""
        if not created:
            return
        results = {t for op in created for t in op.outputs}
        for name in node.output:
            value = self._scope.values.get(name)
            if isinstance(value, Tensor) and value in results:
                results.remove(value)
                editing.rename(value, str(name))
        marks = {
            a.name: onnx.helper.get_attribute_value(a) for a in node.attribute if a.name.startswith("__")
        }
        tags = {tag: marks[mark] for mark, tag in _TAGS.items() if mark in marks}
        for op in created:
            op.tags.update(tags, onnx_node=node.name or next(iter(node.output), ""))
            if "__available_memory" in marks and "available_memory_proportion" in op.attributes:
                editing.set_hint(op, "available_memory_proportion", np.ravel(marks["__available_memory"])[0])


@names_user_line
def infer_types(
    node: onnx.NodeProto,
    inputs: Mapping[str, TensorSpec | Array],
    opsets: Mapping[str, int],
    *,
    downcast: bool = False,
) -> dict[str, TensorSpec | Array]:
    """The type of each of a node's outputs by name or, if it can be folded, its value. No graph is changed.

    A sequence is a list of types or values, among the inputs too.

    Args:
        node: The node.
        inputs: The type of each name that it reads, or the value of one that is a constant. Others are ignored,
            so one dict can serve a whole model, updated with each result.
        opsets: The version of each domain.
        downcast: Whether 64-bit tensors become 32-bit.

    Raises:
        UnsupportedModelError: The node cannot be converted with these inputs.
    """
    imports = [onnx.helper.make_opsetid(domain, version) for domain, version in opsets.items()]
    model = OnnxModel(onnx.ModelProto(opset_import=imports))

    def infer() -> dict[str, TensorSpec | Array]:
        with popxl.Ir().create_empty_graph():
            seed = popxl.graph_input((2,), popxl.uint32)
            converter = Converter(model, downcast=downcast, seed=seed, placement=False)
            for name in analysis.names_read(node):
                if name in inputs:
                    converter[name] = _stand_in(inputs[name])
            converter.convert([node])
            values = {name: converter.value(name) for name in node.output if name}
        return {name: _described(value) for name, value in values.items()}

    return outside_graphs(infer)


def _stand_in(description: Any) -> Value:
    """A value of the current graph for a type, a constant or a list of them."""
    if isinstance(description, list):
        return [_stand_in(item) for item in description]
    return popxl.graph_input(**description) if isinstance(description, TensorSpec) else description


def _described(value: Value) -> Any:
    """The inverse of `_stand_in`."""
    if isinstance(value, list):
        return [_described(item) for item in value]
    return value.spec if isinstance(value, Tensor) else value
