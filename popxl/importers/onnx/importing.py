"""Imports a whole model as a graph."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import onnx

import popxl
from popxl import Tensor
from popxl.errors import ModelImportError
from popxl.extending import collector_paused, plain_array, release_pages, spilled
from popxl.importers.model import target_ir
from popxl.importers.onnx import analysis, element_types
from popxl.importers.onnx.converter import Converter
from popxl.importers.onnx.files import load_model, stored_type
from popxl.importers.onnx.fusion import erase_unused, fuse_patterns
from popxl.importers.onnx.imported import ImportedOnnx
from popxl.importers.onnx.input_types import InputType, check_resolved, constant_shape, input_types
from popxl.importers.onnx.node import SeedNeeded
from popxl.importers.onnx.problems import STRINGS, Unknown, UnsupportedModelError, UnsupportedNode
from popxl.importers.onnx.values import outside_graphs
from popxl.utils import Array, to_numpy

SEED_INPUT = "random_seed"

_RANDOM_IMPORTS = weakref.WeakKeyDictionary[popxl.Ir, int]()  # how many that draw random numbers each Ir has


class Import:
    """The checked arguments of an import."""

    def __init__(
        self,
        model: Any,
        input_shapes: Mapping[str, Any] | None,
        constants: Mapping[str, Any] | None,
        weights: Iterable[str] | None,
        outputs: Iterable[str] | None,
        downcast: bool | None,
    ) -> None:
        self.model, self.downcast, self.keep_bfloat16 = load_model(model, apart=True), downcast, not downcast
        graph, declared = self.model.proto.graph, self.model.inputs
        defined = {*declared, *self.model.initializers}.union(*(node.output for node in graph.node))
        self.outputs = [each.name for each in graph.output] if outputs is None else _names(outputs)
        _check_known(self.outputs, defined, "outputs", "tensor")
        self.nodes = analysis.ordered_nodes(graph.node, self.outputs)

        given = dict(constants or {})
        _check_known(given, {*declared, *self.model.initializers}, "constants", "input or initializer")
        self.inputs = input_types(declared, input_shapes)
        self.constants = {name: self._constant(name, value) for name, value in given.items()}
        self.inputs = {name: kind for name, kind in self.inputs.items() if name not in given}

        if weights is None:
            read = {name for node in self.nodes for name in analysis.names_read(node)}.union(self.outputs)
            self.weights = [
                name for name in self.model.weight_names(given) if name in read and name not in given
            ]
        else:
            self.weights = list(dict.fromkeys(_names(weights)))
            unfixed = self.model.initializers.keys() - given.keys()
            _check_known(self.weights, unfixed, "weights", "initializer")

    def _constant(self, name: str, value: Any) -> Array | None:
        if value is None:
            return None
        stored = self.model.initializers.get(name)
        element_type = self.inputs[name].element_type if stored is None else stored_type(stored)
        exact = element_types.numpy_type(element_type)
        try:
            array = plain_array(value)
            # NumPy would cast the bytes of popxl's float8, which is a structured dtype.
            array = to_numpy(array, popxl.float32) if array.dtype.names else array
            with np.errstate(invalid="ignore"):
                converted: Array = array.astype(exact)
        except (TypeError, ValueError, OverflowError) as error:
            raise ModelImportError(f"constants[{name!r}] must be an array of {exact}: {error}") from None
        is_whole = element_types.is_integer(exact) or exact == np.bool_
        if is_whole and (lost := array[converted.astype(element_types.holder(exact)) != array]).size:
            raise ModelImportError(f"constants[{name!r}] is {exact}, which cannot hold {lost[0]}")
        declared: Any = self.inputs[name].declared if stored is None else list(stored.dims)
        return converted.reshape(constant_shape(name, converted.shape, declared))

    def finish(self, ir: popxl.Ir | None, fuse: bool) -> ImportedOnnx:
        """Read the weights and build the graph."""
        strings = [name for name, kind in self.inputs.items() if kind.element_type == onnx.TensorProto.STRING]
        if strings or any(kind.shape is None for kind in self.inputs.values()):
            if problems := self.unsupported():  # these come first, since no shape would fix them
                raise UnsupportedModelError.listing(problems)
            if strings:
                raise ModelImportError(
                    f"string tensors are not supported, but the inputs {strings} hold them"
                )
            check_resolved(self.inputs)
        data = {name: self._weight_data(name) for name in self.weights}
        model = self.build(target_ir(ir), data)
        erase_unused(model.graph)
        if fuse:
            fuse_patterns(model.graph)
        return model

    def build(self, ir: popxl.Ir, weights: Mapping[str, Any]) -> ImportedOnnx:
        """The model. Inputs with no shape are `Unknown`."""
        try:
            return self._build(ir, weights, has_seed=False)
        except SeedNeeded:
            # Only converting tells whether a Dropout drops, and the seed goes before the weights.
            return self._build(ir, weights, has_seed=True)

    def _build(self, ir: popxl.Ir, weights: Mapping[str, Any], has_seed: bool) -> ImportedOnnx:
        inputs: dict[str, Tensor] = {}
        outputs: list[tuple[str, Any]] = []
        options: dict[str, Any] = {"downcast": self.downcast, "keep_bfloat16": self.keep_bfloat16}
        converter: Converter
        seed: Tensor | None = None

        def imported() -> list[Tensor]:
            nonlocal converter, seed
            values = {name: self._declare(name, kind, inputs) for name, kind in self.inputs.items()}
            if has_seed:
                seed = popxl.graph_input((2,), popxl.uint32, SEED_INPUT)
                inputs[seed.name if SEED_INPUT in inputs else SEED_INPUT] = seed
            converter = Converter(self.model, seed=seed, stream=_RANDOM_IMPORTS.get(ir, 0), **options)
            for name, value in values.items():
                element_type = None if type(value) is Unknown else self.inputs[name].element_type
                converter.bind(name, value, element_type)
            for name in self.weights:
                stored = self.model.initializers[name]
                converter[name] = self._input(name, stored.dims, stored_type(stored))
            for name, constant in self.constants.items():
                converter[name] = constant
            converter.convert(self.nodes, self.outputs)
            outputs.extend(pair for name in self.outputs for pair in _flattened(name, converter.value(name)))
            return [*(converter.as_tensor(value) for _, value in outputs), *converter.statistics.values()]

        # For bad UTF-8, protobuf gives bytes.
        imported.__qualname__ = str(self.model.proto.graph.name or "onnx")
        with collector_paused():
            graph = ir.create_graph(imported)
        if has_seed:
            _RANDOM_IMPORTS[ir] = _RANDOM_IMPORTS.get(ir, 0) + 1
        model = ImportedOnnx(
            graph, weights, [*inputs], [name for name, _ in outputs], [*converter.statistics]
        )
        model.seed_input, model.has_own_seeds = seed, converter.has_own_seeds
        return model

    def _dtype(self, exact: np.dtype[Any]) -> popxl.dtype:
        return element_types.tensor_dtype(exact, self.downcast, self.keep_bfloat16)

    def _input(self, name: str, shape: Iterable[int], element_type: int) -> Tensor:
        try:
            return popxl.graph_input(shape, self._dtype(element_types.numpy_type(element_type)), name)
        except (ModelImportError, ValueError) as error:
            raise ModelImportError(f"{name!r} cannot be imported: {error}") from None

    def _declare(self, name: str, kind: InputType, inputs: dict[str, Tensor]) -> Any:
        if kind.element_type == onnx.TensorProto.STRING:
            return STRINGS
        if kind.shape is None:
            return Unknown(at_run_time=True)
        shapes = _flattened(name, kind.shape)
        made = {label: self._input(label, shape, kind.element_type) for label, shape in shapes}
        inputs.update(made)
        return list(made.values()) if isinstance(kind.shape, list) else made[name]

    def unsupported(self) -> list[UnsupportedNode]:
        """The nodes that fail in an Ir that is then thrown away."""
        try:
            outside_graphs(lambda: self.build(popxl.Ir(), dict.fromkeys(self.weights)))
        except UnsupportedModelError as error:
            return list(error.nodes)
        return []

    def _weight_data(self, name: str) -> Array:
        array = self.model.read(self.model.initializers[name])
        data = spilled(element_types.narrowed(array, self._dtype(array.dtype)))
        release_pages(array)
        return data


def _flattened(name: str, value: Any) -> list[tuple[str, Any]]:
    """A sequence's items as `name[0]`, `name[1]` and so on. An empty optional has none."""
    if isinstance(value, list):
        return [(f"{name}[{index}]", item) for index, item in enumerate(value)]
    return [] if value is None or type(value) is Unknown else [(name, value)]


def _names(names: Iterable[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(names)


def _check_known(names: Iterable[str], known: set[str], argument: str, kind: str) -> None:
    if unknown := [name for name in names if name not in known]:
        raise ModelImportError(f"{unknown[0]!r} is among the {argument}, but the model has no such {kind}")


def unsupported_nodes(
    model: Any,
    input_shapes: Mapping[str, Any] | None = None,
    *,
    constants: Mapping[str, Any] | None = None,
    weights: Iterable[str] | None = None,
    outputs: Iterable[str] | None = None,
    downcast: bool | None = None,
) -> list[UnsupportedNode]:
    """The nodes that `from_onnx` would refuse, given the same arguments. No weight is read, and no Ir changes.

    Shapes may be left unresolved. The faults that only a shape or a dtype shows are then missed.
    """
    return Import(model, input_shapes, constants, weights, outputs, downcast).unsupported()
