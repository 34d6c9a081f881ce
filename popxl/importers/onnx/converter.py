"""Converts nodes into the current graph, for front ends that make the inputs and the weights themselves."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import onnx

import popxl
from popxl import Op, Tensor, TensorSpec, editing, ops
from popxl.errors import ModelImportError
from popxl.extending import recording
from popxl.importers.onnx import analysis, element_types, narrowing
from popxl.importers.onnx.files import OnnxModel, load_model, stored_type
from popxl.importers.onnx.node import Conversion
from popxl.importers.onnx.padded import Padded
from popxl.importers.onnx.placement import STAGE_ATTRIBUTE, Placer
from popxl.importers.onnx.problems import UnsupportedModelError
from popxl.importers.onnx.scope import Scope
from popxl.importers.onnx.values import Value, cast, map_items, numpy_dtype, outside_graphs
from popxl.transforms import insert_ipu_copies
from popxl.utils import Array

_TAGS = {STAGE_ATTRIBUTE: editing.STAGE_TAG, "__recompute_output_in_backward_pass": "recompute"}


class Converter:
    """Turns a model's nodes into ops of the current graph, and keeps every tensor under its ONNX name.

    Set `converter[name]` to a tensor for each input, and for each initializer that is not to be a constant. An
    array is a constant too, and is folded. After `convert`, `converter[name]` is any tensor of the model.

    Each op gets its node's name in `op.tags["onnx_node"]`. The node attributes `__pipeline_stage` and
    `__recompute_output_in_backward_pass` become `op.stage` and the tag `"recompute"`.

    Args:
        model: Anything that `load_model` takes.
        downcast: As for `from_onnx`. Unless it is False, an int64 tensor whose values provably fit is int32.
        keep_bfloat16: Whether bfloat16 stays bfloat16. Otherwise it is held and computed in float32.
        training: Whether Dropout drops in opsets before 12, where the node itself cannot say.
        seed: A uint32 tensor of shape (2,), for the nodes that draw random numbers. Each derives its own seed.
        stream: Converters that are given one seed draw unrelated numbers if this differs.
        placement: Whether a node with the attribute `__ipu_number` goes on that IPU, and reads copies of the
            tensors that are elsewhere. Every op then has a stage too, as for `from_onnx`.
        as_popart: Whether to give PopART's results where they depart from ONNX's.
    """

    def __init__(
        self,
        model: Any,
        *,
        downcast: bool | None = None,
        keep_bfloat16: bool = False,
        training: bool = False,
        seed: Tensor | None = None,
        stream: int = 0,
        placement: bool = True,
        as_popart: bool = False,
    ) -> None:
        self.model: OnnxModel = load_model(model)
        path, functions = self.model.path, self.model.functions
        nodes = [*self.model.proto.graph.node, *(node for f in functions.values() for node in f.node)]
        placer = Placer(nodes) if placement else None
        conversion = Conversion(path, functions, downcast, keep_bfloat16, training, placer, seed, stream)
        conversion.as_popart = as_popart
        self._scope = Scope(conversion, self.model.opsets)
        self._scope.stored, self._scope.read = self.model.initializers, self.model.read
        self._copies: dict[Tensor, list[Op]] = {}  # between IPUs, for later calls of `convert` to reuse
        self._declared = {name: kind.tensor_type.elem_type for name, kind in self.model.inputs.items()}
        self._declared.update((name, stored_type(t)) for name, t in self.model.initializers.items())

    def __contains__(self, name: str) -> bool:
        return name in self._scope

    def __setitem__(self, name: str, value: Any) -> None:
        self.bind(name, value)

    def bind(self, name: str, value: Any, element_type: int | None = None) -> None:
        """As `converter[name] = value`. `element_type` is the ONNX type, such as int4, that a tensor holds."""
        element_type = element_type or (self._declared.get(name) if isinstance(value, Tensor) else None)
        exact = element_types.numpy_type(element_type) if element_type else None
        self._scope.bind(name, map_items(lambda item: self._conformed(item, exact), value), exact)
        if name in self.model.initializers and isinstance(value, Tensor):
            self._scope.conversion.weights[value] = name

    def separate(self, name: str) -> None:
        """Give a name a copy of its tensor, which keeps what is known at import about the elements."""
        t, elements = self[name], self._scope.conversion.elements
        self.bind(name, ops.identity(t), self.element_type(name))
        if t in elements:
            elements[self[name]] = elements[t]

    def _conformed(self, value: Value, exact: np.dtype[Any] | None) -> Value:
        """A tensor in the dtype that its type is computed in, which for a double or a bfloat16 may be float32."""
        if not isinstance(value, Tensor):
            return value
        own = np.dtype(np.float64) if exact is not None and exact == np.float64 else numpy_dtype(value)
        return cast(value, self._scope.conversion.dtype(own))

    @property
    def statistics(self) -> dict[str, Tensor]:
        """The next value of each weight that a BatchNormalization in training mode updates, by name."""
        return dict(self._scope.conversion.statistics)

    @property
    def has_own_seeds(self) -> bool:
        """Whether a node that has drawn random numbers has the attribute `seed`."""
        return any(own is not None for own in self._scope.conversion.draws)

    def element_type(self, name: str) -> int:
        """A tensor's ONNX type, which may not be that of the dtype that holds it."""
        held = numpy_dtype(self.value(name))
        return onnx.helper.np_dtype_to_tensor_dtype(self._scope.emulated_type(name) or held)

    def __getitem__(self, name: str) -> Tensor:
        value = self.value(name)
        if value is None or isinstance(value, list):
            raise ModelImportError(f"{name!r} is a sequence or an empty optional, not a tensor")
        return self.as_tensor(value)

    def has_fixed_shape(self, name: str) -> bool:
        """False for a selection such as `x[mask]`, which only later nodes can read."""
        return not isinstance(self._scope[name], Padded)

    def value(self, name: str) -> Any:
        """What a name holds: a tensor, an array if it is known at import, a list of them, or None."""
        if isinstance(value := self._scope[name], Padded):
            raise UnsupportedModelError.listing([value.refusal(repr(name))])
        return value

    def as_tensor(self, value: Tensor | Array) -> Tensor:
        """A tensor as it is, or an array as a constant of the current graph."""
        conversion = self._scope.conversion
        if conversion.downcast is not False and isinstance(value, np.ndarray) and narrowing.fits(value):
            value = value.astype(narrowing.SHORT[value.dtype].as_numpy())
        return conversion.tensor(value)

    def convert(
        self, nodes: Iterable[onnx.NodeProto] | None = None, outputs: Iterable[str] | None = None
    ) -> None:
        """Add the ops of some nodes, by default the model's. With `outputs`, only those that these names need.

        Raises:
            UnsupportedModelError: It lists every one of the nodes that cannot be converted.
        """
        graph, conversion = popxl.gcg(), self._scope.conversion
        conversion.problems.clear()
        outputs = None if outputs is None else list(outputs)
        listed = self.model.proto.graph.node if nodes is None else nodes
        added: list[Op] = []
        for node in analysis.ordered_nodes(listed, outputs):
            with recording(graph) as created:
                self._scope.convert(node)
            self._label(node, created)
            added += created
        for name in outputs or ():
            self._scope.refuse_padded([self._scope.values.get(name)], f"the output {name!r}")
        if conversion.problems:
            raise UnsupportedModelError.listing(conversion.problems)
        if conversion.spans_ipus:
            self._insert_copies(added)

    def _label(self, node: onnx.NodeProto, created: list[Op]) -> None:
        """Name a node's tensors after its outputs, and pass its attributes on to its ops."""
        if not created:
            return
        results = {t for op in created for t in op.outputs}
        for name in node.output:
            value = self._scope.values.get(name)
            if isinstance(value, Tensor) and value in results:
                results.remove(value)
                editing.rename(value, str(name))
        marks = (a for a in node.attribute if a.name.startswith("__"))
        hints = {a.name: onnx.helper.get_attribute_value(a) for a in marks}
        tags = {tag: hints[attribute] for attribute, tag in _TAGS.items() if attribute in hints}
        for op in created:
            op.tags.update(tags | op.tags, onnx_node=analysis.node_name(node))
            if "__available_memory" in hints and "available_memory_proportion" in op.attributes:
                editing.set_hint(op, "available_memory_proportion", np.ravel(hints["__available_memory"])[0])

    def _insert_copies(self, added: list[Op]) -> None:
        for callee in dict.fromkeys(graph for op in added for graph in op.called_graphs):
            insert_ipu_copies(callee)
        earlier = [copy for op in added for t in op.inputs for copy in self._copies.get(t, ())]
        for copy in insert_ipu_copies([*earlier, *added]):
            self._copies.setdefault(copy.inputs[0], []).append(copy)
            for reader in copy.outputs[0].consumers[:1]:
                copy.tags["onnx_node"] = reader.tags["onnx_node"]


def infer_types(
    node: onnx.NodeProto,
    inputs: Mapping[str, TensorSpec | Array],
    opsets: Mapping[str, int],
    *,
    downcast: bool = False,
    as_popart: bool = False,
) -> dict[str, TensorSpec | Array]:
    """The type of each of a node's outputs by name or, if it can be folded, its value. No graph is changed.

    A sequence is a list of types or values, among the inputs too. An output whose shape depends on data is left out.

    Args:
        node: The node.
        inputs: The type of each name that it reads, or the value of one that is a constant. Others are ignored,
            so one dict can serve a whole model, updated with each result.
        opsets: The version of each domain.
        downcast: Whether doubles become float32, and the int64 results that provably fit become int32.
        as_popart: As for `Converter`.

    Raises:
        UnsupportedModelError: The node cannot be converted with these inputs.
    """
    imports = [onnx.helper.make_opsetid(domain, version) for domain, version in opsets.items()]
    model = OnnxModel(onnx.ModelProto(opset_import=imports))

    def infer() -> dict[str, TensorSpec | Array]:
        with popxl.Ir().create_empty_graph():
            seed = popxl.graph_input((2,), popxl.uint32)
            converter = Converter(model, downcast=downcast, seed=seed, placement=False, as_popart=as_popart)
            for name in analysis.names_read(node):
                if name in inputs:
                    converter[name] = map_items(_stand_in, inputs[name])
            converter.convert([node])
            values = {
                name: converter.value(name)
                for name in filter(converter.has_fixed_shape, filter(None, node.output))
            }
        return {name: map_items(_described, value) for name, value in values.items()}

    return outside_graphs(infer)


def _stand_in(description: Any) -> Value:
    """A value of the current graph for a type or a constant."""
    return popxl.graph_input(**description) if isinstance(description, TensorSpec) else description


def _described(value: Value) -> Any:
    """The inverse of `_stand_in`."""
    return value.spec if isinstance(value, Tensor) else value
