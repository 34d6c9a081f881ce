"""Edits a whole ONNX model."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import onnx
from onnx import GraphProto, NodeProto, TensorProto, helper, numpy_helper

from popart import external_weights, model_files
from popart.building.attributes import find_attribute, ids_of
from popart.building.draft import Draft
from popart.building.marks import PLACE_ATTRIBUTES
from popart.building.operators import NAMES_A_TYPE
from popart.variable_settings import stored_settings
from popxl.errors import CoreError
from popxl.extending import user_line
from popxl.importers.onnx import OnnxModel

# The attributes that can be left out, or be plain numbers, and then stand for a float32 or an int64.
_DRAWS_FLOATS = ("RandomNormal", "RandomUniform")
_PLAIN_CONSTANTS = {
    "value_float": TensorProto.FLOAT,
    "value_floats": TensorProto.FLOAT,
    "value_int": TensorProto.INT64,
    "value_ints": TensorProto.INT64,
}
# The output that ONNX makes an int64 whatever the inputs are.
_INT64_OUTPUTS = {"ArgMax": 0, "ArgMin": 0, "NonZero": 0, "Shape": 0, "Size": 0, "MaxPool": 1, "TopK": 1}
_TRAINING_MODE_OPSET = 14  # from here a batch norm has three outputs, and an attribute says that it trains


def _conversion(old: str, new: str) -> Callable[[GraphTransformer], None]:
    def convert(self: GraphTransformer) -> None:
        self._retype(getattr(TensorProto, old), getattr(TensorProto, new))

    convert.__doc__ = f"Make every {old} initializer, tensor attribute and declared type {new}."
    return convert


def _graphs(graph: GraphProto) -> Iterator[GraphProto]:
    """A graph, and those below it."""
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from _graphs(attribute.g)


def _parts(message: Any) -> Iterator[Any]:
    """A message and all within it, except the indices of sparse tensors, whose type is fixed."""
    yield message
    for field, value in () if isinstance(message, TensorProto) else message.ListFields():
        if field.message_type is not None and field.name != "indices":
            for part in [value] if hasattr(value, "ListFields") else value:
                yield from _parts(part)


def _spell_out_type(node: NodeProto, element_type: int) -> None:
    """If a node makes this type without naming it, give it the attribute that does."""
    if element_type == TensorProto.FLOAT:
        if node.op_type in _DRAWS_FLOATS and find_attribute(node, "dtype") is None:
            node.attribute.append(helper.make_attribute("dtype", element_type))
        if node.op_type == "ConstantOfShape" and find_attribute(node, "value") is None:
            node.attribute.append(
                helper.make_attribute("value", helper.make_tensor("", element_type, [1], [0]))
            )
    for attribute in node.attribute if node.op_type == "Constant" else ():
        if _PLAIN_CONSTANTS.get(attribute.name) == element_type and not attribute.ref_attr_name:
            array = np.array(
                helper.get_attribute_value(attribute), helper.tensor_dtype_to_np_dtype(element_type)
            )
            attribute.CopyFrom(helper.make_attribute("value", numpy_helper.from_array(array)))


def _converted(array: Any, name: str, element_type: int, clip: bool) -> TensorProto:
    dtype, subject = helper.tensor_dtype_to_np_dtype(element_type), repr(name) if name else "a constant"
    if dtype.kind == "i":
        limits = np.iinfo(dtype)
        clipped = np.clip(array.astype(np.int64), limits.min, limits.max)
        if not clip and (lost := array[clipped != array]).size:
            raise CoreError(f"{subject} holds {lost[0]}, which {dtype} cannot. To saturate, pass clip=True")
        array = clipped
    with np.errstate(over="ignore"):
        result = np.asarray(array.astype(dtype))
    if (np.isinf(result) != np.isinf(array)).any():
        warnings.warn_explicit(
            f"{subject} overflows {dtype}, and holds infinities", RuntimeWarning, *user_line()
        )
    return numpy_helper.from_array(result, name)


def _remove(items: Any, names: Iterable[str]) -> None:
    unwanted = set(names)
    for index in reversed([i for i, item in enumerate(items) if item.name in unwanted]):
        del items[index]


class GraphTransformer:
    """Edits a copy of a model, which is given as bytes or a path. An edit that raises changes nothing."""

    def __init__(self, modelProtoOrFilename: Any) -> None:
        self._proto = model_files.load(modelProtoOrFilename)

    def getModelProto(self) -> bytes:
        """The edited model, serialised."""
        return model_files.serialised(self._proto)

    convertFloatsToHalfs = _conversion("FLOAT", "FLOAT16")
    convertDoublesToFloats = _conversion("DOUBLE", "FLOAT")
    convertDoublesToHalfs = _conversion("DOUBLE", "FLOAT16")
    convertBFloats16ToFloat32 = _conversion("BFLOAT16", "FLOAT")
    convertINT8ToINT32 = _conversion("INT8", "INT32")
    convertUINT8ToINT32 = _conversion("UINT8", "INT32")
    convertINT16ToINT32 = _conversion("INT16", "INT32")
    convertUINT16ToINT32 = _conversion("UINT16", "INT32")

    def convertINT64ToINT32(self, clip: bool = False) -> None:
        """Make every INT64 an INT32. A value that does not fit saturates with `clip`, and else is an error.

        A Cast follows each node, such as ArgMax, that can only make an INT64.
        """
        self._retype(TensorProto.INT64, TensorProto.INT32, clip)
        draft = Draft(self._proto, {})
        for graph in list(_graphs(self._proto.graph)):
            for position, node in reversed(list(enumerate(graph.node))):
                index = _INT64_OUTPUTS.get(node.op_type, len(node.output))
                if index < len(node.output) and (name := node.output[index]):
                    node.output[index] = draft.new_id(name)
                    cast = helper.make_node("Cast", [node.output[index]], [name], to=TensorProto.INT32)
                    cast.attribute.extend(each for each in node.attribute if each.name in PLACE_ATTRIBUTES)
                    graph.node.insert(position + 1, cast)

    def convertInitializersToConstants(self, ids: Iterable[str]) -> None:
        """Replace initializers with Constant nodes, which are not trained."""
        graph, names = self._proto.graph, list(dict.fromkeys(ids_of(ids)))
        stored, grouped = {tensor.name: tensor for tensor in graph.initializer}, stored_settings(self._proto)
        for name in names:
            if name not in stored:
                raise CoreError(f"{name!r} is not an initializer of the model")
            if name in grouped:
                raise CoreError(f"{name!r} has VariableSettings, which a constant cannot have")
        model = OnnxModel(self._proto)
        for position, name in enumerate(names):
            value = numpy_helper.from_array(model.read(stored[name]), name)
            graph.node.insert(position, helper.make_node("Constant", [], [name], value=value))
        _remove(graph.initializer, names)
        _remove(graph.input, names)

    def convertAllFixedPointInitializersToConstants(self) -> None:
        """As `convertInitializersToConstants`, for the integers and booleans that have no `VariableSettings`."""
        grouped = stored_settings(self._proto)
        self.convertInitializersToConstants(
            tensor.name
            for tensor in self._proto.graph.initializer
            if helper.tensor_dtype_to_np_dtype(tensor.data_type).kind in "iub" and tensor.name not in grouped
        )

    def removeUnusedInputs(self) -> None:
        """Remove the inputs and the initializers that no node reads, and that are not outputs."""
        main = self._proto.graph
        used = {name for graph in _graphs(main) for node in graph.node for name in node.input}
        used.update(each.name for graph in _graphs(main) for each in graph.output)
        for items in (main.input, main.initializer):
            _remove(items, {each.name for each in items} - used)

    def prepareNodesForTraining(self) -> None:
        """Give every batch norm all its outputs, so that it uses and tracks the statistics of its data."""
        draft = Draft(self._proto, {})
        has_mode = draft.opsets[""] >= _TRAINING_MODE_OPSET
        for node in [node for graph in _graphs(self._proto.graph) for node in graph.node]:
            if node.op_type == "BatchNormalization":
                node.output.extend([""] * ((3 if has_mode else 5) - len(node.output)))
                node.output[:] = [
                    name or draft.new_id(f"{node.op_type}:{i}") for i, name in enumerate(node.output)
                ]
                _remove(node.attribute, ["training_mode", "is_test"])
                if has_mode:
                    node.attribute.append(helper.make_attribute("training_mode", 1))

    def saveInitializersExternally(self, ids: Iterable[str], filename: model_files.PathLike) -> None:
        """Overwrite a file with these initializers' data, which the model then refers to and does not hold."""
        external_weights.save_initializers(self._proto, ids, filename)

    def _retype(self, old: int, new: int, clip: bool = False) -> None:
        proto = onnx.ModelProto()
        proto.CopyFrom(self._proto)
        model = OnnxModel(proto)
        for part in _parts(proto):
            if isinstance(part, NodeProto):
                _spell_out_type(part, old)
            elif isinstance(part, TensorProto) and part.data_type == old:
                part.CopyFrom(_converted(model.read(part), part.name, new, clip))
            elif isinstance(part, onnx.AttributeProto) and part.name in NAMES_A_TYPE and part.i == old:
                part.i = new
            elif (
                isinstance(part, onnx.TypeProto.Tensor | onnx.TypeProto.SparseTensor)
                and part.elem_type == old
            ):
                part.elem_type = new
        self._proto = proto
