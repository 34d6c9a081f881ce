"""Works out the types of a builder's tensors."""

from __future__ import annotations

import math
from collections import ChainMap
from collections.abc import Iterable, Mapping
from typing import Any

import onnx
from onnx import helper

import popxl
from popart.variable_settings import VariableSettings
from popxl import TensorSpec
from popxl.errors import ModelImportError
from popxl.importers.onnx import OnnxModel, UnsupportedModelError, infer_types, stored_type
from popxl.ops.collectives import CommGroupType

_SMALL = 64  # elements. An initializer no larger may hold a shape, so its value is kept


def fixed_shape(declared: onnx.TypeProto) -> list[int] | None:
    """The shape of a tensor whose declaration leaves no size open."""
    tensor = declared.tensor_type
    sizes = [dim.dim_value if dim.HasField("dim_value") else -1 for dim in tensor.shape.dim]
    return sizes if tensor.HasField("shape") and min(sizes, default=0) >= 0 else None


def _spec(shape: Iterable[int], element_type: int) -> TensorSpec | None:
    try:
        return TensorSpec(tuple(shape), popxl.dtype.as_dtype(helper.tensor_dtype_to_np_dtype(element_type)))
    except (ValueError, KeyError):  # such as strings
        return None


class Types:
    """The spec of each tensor of one graph, or its value if that is constant. Subgraphs see their parents'."""

    def __init__(self, parent: Types | None = None) -> None:
        self.known: ChainMap[str, Any] = ChainMap() if parent is None else parent.known.new_child()
        self.unknown: ChainMap[str, str] = ChainMap() if parent is None else parent.unknown.new_child()
        # The whole shape of each weight whose first axis is taken to be that of its groups of replicas.
        self.ungrouped: dict[str, TensorSpec] = {} if parent is None else parent.ungrouped

    def __contains__(self, name: str) -> bool:
        return name in self.known or name in self.unknown

    def certain_shape(self, name: str) -> tuple[int, ...] | None:
        """A tensor's shape, unless it is not known or may rest on a guess about groups of replicas."""
        return None if name in self.ungrouped else getattr(self.known.get(name), "shape", None)

    def add_input(self, declared: onnx.ValueInfoProto) -> None:
        """Take in an input."""
        name, shape = declared.name, fixed_shape(declared.type)
        if shape is None:
            self.unknown[name] = f"the input {name!r} has no fixed shape"
        else:
            self._add(
                name, _spec(shape, declared.type.tensor_type.elem_type), f"popxl has no dtype for {name!r}"
            )

    def add_initializer(self, name: str, model: OnnxModel) -> None:
        """Take in one of a model's initializers."""
        stored = model.initializers[name]
        spec = _spec(stored.dims, stored_type(stored))
        is_small = spec is not None and math.prod(spec.shape) <= _SMALL
        self._add(name, model.read(stored) if is_small else spec, f"popxl has no dtype for {name!r}")

    def add_array(self, name: str, array: Any) -> None:
        """Take in a new initializer."""
        spec = TensorSpec(array.shape, popxl.dtype.as_dtype(array))
        self.known[name] = array.copy() if array.size <= _SMALL else spec

    def add_settings(self, name: str, settings: VariableSettings) -> None:
        """Drop a weight's axis of groups. It is a guess, since only a session knows whether there are several."""
        whole = self.known.get(name)
        if whole is not None and settings.getSharedVariableDomain().type is not CommGroupType.All:
            spec = self.known[name] = TensorSpec(whole.shape, popxl.dtype.as_dtype(whole.dtype))
            if spec.shape and spec.shape[0] > 1:
                self.known[name], self.ungrouped[name] = TensorSpec(spec.shape[1:], spec.dtype), spec

    def add_node(self, node: onnx.NodeProto, opsets: Mapping[str, int]) -> str | None:
        """Take in a node's outputs. Returns what is wrong with the node, if its inputs are known but do not suit."""
        reason = next((self.unknown[name] for name in node.input if name in self.unknown), None)
        fault, found = None, {}
        if reason is None:
            try:
                found = infer_types(node, self.known, opsets, as_popart=True)
            except ModelImportError as error:
                nodes = error.nodes if isinstance(error, UnsupportedModelError) else ()
                reason = fault = "; ".join(map(str, nodes)) or str(error)
        if fault and (guessed := [name for name in node.input if name in self.ungrouped]):
            self.known.update({name: self.ungrouped.pop(name) for name in set(guessed)})
            return self.add_node(node, opsets)
        for name in filter(None, node.output):
            self._add(name, found.get(name), reason or f"{name!r} is not a tensor of a fixed shape")
        return fault

    def _add(self, name: str, found: Any, reason: str) -> None:
        self.known.pop(name, None)
        self.unknown.pop(name, None)
        if found is None:
            self.unknown[name] = reason
        else:
            self.known[name] = found
